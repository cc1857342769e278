"""Tells the weights that a checkpoint may lack from those without which it is another model."""

import inspect
import re
from collections.abc import Set

from transformers import PreTrainedModel

# These replace the masked parts of an input in pretraining, and fine-tuned checkpoints drop them.
_FOR_PRETRAINING = (r"\bmasked_spec_embed$", r"\bmask_token$")


def settle(module: PreTrainedModel, missing: Set[str]) -> set[str]:
    """Removes a pooler that the model was saved without, and returns the names that it needs."""
    tensors = module.state_dict()
    pooler = {name for name in tensors if name.startswith("pooler.")}
    if pooler and pooler <= missing and "add_pooling_layer" in _options_of(module):
        module.register_module("pooler", None)
        missing = missing - pooler
    optional = (*_FOR_PRETRAINING, *(module._keys_to_ignore_on_load_missing or ()))
    return {
        name
        for name in missing
        # A model's own code fills in its indices and counters.
        if tensors[name].is_floating_point() and not any(re.search(p, name) for p in optional)
    }


def _options_of(module: PreTrainedModel) -> Set[str]:
    return inspect.signature(type(module).__init__).parameters.keys()
