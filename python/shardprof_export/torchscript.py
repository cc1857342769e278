"""TorchScript's functions, from the modules that define them.

PyTorch 2.16 still has them there, but no longer offers them as `torch.jit.script` and so on.
"""

import torch
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "offer_to_models", "save", "script", "trace"]


def offer_to_models() -> None:
    """Lets a model's own code use their usual names. Only for a process of ours."""
    for function in (load, save, script, trace):
        setattr(torch.jit, function.__name__, function)
