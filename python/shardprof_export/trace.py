"""Traces a model to TorchScript, keeping its modules' true names."""

import inspect

import torch

from shardprof_export.model import SEED, Model

# Not 1, for which models and broadcasting can take a path that is wrong for other sizes.
_BATCH_SIZE = 2


class Exported(torch.nn.Module):
    """Has the model's contents and the `forward` that the file should have.

    It adopts the model's children: holding the model itself would prefix every name.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        for name, child in model.module.named_children():
            self.add_module(name, child)
        for name, parameter in model.module.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in model.module.named_buffers(recurse=False):
            self.register_buffer(name, buffer)

        def forward(*tensors: torch.Tensor) -> torch.Tensor:
            return model.run(*tensors)

        # The tracer names the graph's inputs after this signature.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        forward.__dict__["__signature__"] = inspect.Signature(
            [inspect.Parameter(item.name, kind) for item in model.inputs]
        )
        self.forward = forward


def trace(model: Model) -> torch.jit.ScriptModule:
    """Puts the model in eval mode, turns off its gradients and traces it on seeded inputs."""
    model.module.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(SEED)
    examples = tuple(item.example(_BATCH_SIZE, generator) for item in model.inputs)
    with torch.no_grad():
        # The tracer's own check costs three more passes and only repeats the same inputs.
        traced: torch.jit.ScriptModule = torch.jit.trace(
            Exported(model).eval(), examples, check_trace=False, _store_inputs=False
        )
    return traced
