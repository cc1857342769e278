"""Gives a transformers model its weights, pretrained or seeded."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from shardprof_export import quiet
from shardprof_export.model import SEED
from shardprof_export.options import Options


@dataclass(frozen=True)
class Loaded:
    """A model, and the names of the weights that got seeded values in place of pretrained ones."""

    module: PreTrainedModel
    missing: frozenset[str]
    mismatched: frozenset[str]


def seeded(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    torch.manual_seed(SEED)
    # Unlike a cast afterwards, this leaves rotary frequencies and the like in float32.
    module: PreTrainedModel = model_class._from_config(config, dtype=dtype)
    module.eval()
    return module


def pretrained(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    repo: str,
    options: Options,
    key_mapping: Mapping[str, str] | None = None,
) -> Loaded:
    # Otherwise loading a checkpoint in the older format asks the hub to convert the repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    quiet.transformers_progress()
    torch.manual_seed(SEED)
    loaded: Any = model_class.from_pretrained(
        repo,
        config=config,
        dtype=options.library_dtype,
        revision=options.revision or "main",
        key_mapping=key_mapping or None,
        weights_only=True,
        trust_remote_code=False,  # Here it would only fetch code for generate().
        ignore_mismatched_sizes=True,  # The caller refuses them, by name.
        output_loading_info=True,
    )
    module, report = loaded
    mismatched = frozenset(key for key, *_ in report["mismatched_keys"])
    return Loaded(module, frozenset(report["missing_keys"]), mismatched)


def listed(weights: Collection[str]) -> str:
    """The first name, and how many others there are."""
    return min(weights) + (f" and {len(weights) - 1} more" if len(weights) > 1 else "")
