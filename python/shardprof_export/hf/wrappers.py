"""Finds the names that wrappers, such as DDP or torch.compile, left in a checkpoint's keys."""

import contextlib
import copy
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from huggingface_hub import errors
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.utils import WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from shardprof_export.errors import ExportError
from shardprof_export.hf import hub, shards

# These can wrap any module of a model. No model has a module of its own with such a name.
_INNER = r"\b(?:_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\."
_SAMPLED_KEYS = 500


def _stored_keys(repo: str, revision: str | None) -> Collection[str]:
    """Empty if there is no checkpoint, which transformers will report."""
    if found := shards.find(repo, revision):
        return found.files
    if index := hub.read_optional_json(repo, WEIGHTS_INDEX_NAME, revision):
        return list(index["weight_map"])
    with contextlib.suppress(FileNotFoundError, errors.EntryNotFoundError):
        path = hub.fetch(repo, WEIGHTS_NAME, revision)
        return list(modeling_utils.load_state_dict(path, "meta", weights_only=True))
    return ()


def _outer_prefix(module: PreTrainedModel, keys: list[str]) -> str:
    """Of the prefixes that most keys have, the one without which the model knows the most."""
    changes = get_model_conversion_mapping(module)
    renamings: Any = [change for change in changes if not isinstance(change, WeightConverter)]
    converters = [change for change in changes if isinstance(change, WeightConverter)]
    names = module.state_dict()

    def is_known(key: str) -> bool:
        rename = core_model_loading.rename_source_key
        return rename(key, renamings, converters, module.base_model_prefix, names)[0] in names

    counts = Counter(key[: dot.end()] for key in keys for dot in re.finditer(r"\.", key))
    prefixes = ["", *sorted(prefix for prefix, count in counts.items() if 2 * count > len(keys))]
    sample = keys[:: len(keys) // _SAMPLED_KEYS + 1]
    return max(prefixes, key=lambda one: sum(is_known(key.removeprefix(one)) for key in sample))


def outline(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel | None:
    """The model with no values at all. None if its code needs some."""
    with contextlib.suppress(Exception), torch.device("meta"):
        return model_class(copy.deepcopy(config))
    return None


def key_mapping(
    module: PreTrainedModel | None,
    repo: str,
    revision: str | None,
    found: shards.Shards | None,
) -> dict[str, str]:
    """The renamings that remove them, for transformers to apply one after another."""
    if module is None:
        return {}
    keys = sorted(found.files if found else _stored_keys(repo, revision))
    adapted = [key for key in keys if ".lora_A" in key]
    if adapted and not any("lora" in name for name in module.state_dict()):
        raise ExportError(
            f"the checkpoint {repo} holds LoRA weights, such as {adapted[0]}, for which its model "
            "has no place; save the adapter with PEFT's save_pretrained, or merge it first"
        )
    # A renaming replaces only one match, so each takes a key's start up to its last wrapper.
    starts = {match[0] for key in keys if (match := re.match(f".*{_INNER}", key))}
    mapping = {f"^{re.escape(s)}": re.sub(_INNER, "", s) for s in sorted(starts, reverse=True)}
    if prefix := _outer_prefix(module, [re.sub(_INNER, "", key) for key in keys]):
        mapping[f"^{re.escape(prefix)}"] = ""
    return mapping
