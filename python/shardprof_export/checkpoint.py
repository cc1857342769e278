"""Loads pretrained weights from the Hugging Face hub or a folder, and checks that they fit."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from shardprof_export.errors import ExportError, summarise
from shardprof_export.preset import Checkpoint

_WAY_OUT = "use --random-weights, which needs no download"


def load_config(config_class: type[PreTrainedConfig], checkpoint: Checkpoint) -> PreTrainedConfig:
    """The checkpoint's own configuration, with the preset's overrides."""
    with _explain_failure(checkpoint.repo):
        # Fetched here because transformers falls back on a default configuration if there is none.
        if Path(checkpoint.repo).is_dir():
            path = Path(checkpoint.repo, CONFIG_NAME)
        else:
            path = Path(hf_hub_download(checkpoint.repo, CONFIG_NAME))
        config: PreTrainedConfig = config_class.from_json_file(path)
    config.update(checkpoint.config)
    return config


def load_weights(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, checkpoint: Checkpoint
) -> PreTrainedModel:
    """The pretrained model in float32. A missing head comes from torch's global generator."""
    # Otherwise loading a checkpoint in the older format asks the hub to convert the repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    renames = {rf"^{re.escape(old)}\.": f"{new}." for old, new in checkpoint.rename.items()}
    with _explain_failure(checkpoint.repo):
        loaded: Any = model_class.from_pretrained(
            checkpoint.repo,
            config=config,
            dtype=torch.float32,
            key_mapping=renames or None,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
    module: PreTrainedModel = loaded[0]
    report = loaded[1]
    _refuse(checkpoint, "has the wrong shape for", [key for key, *_ in report["mismatched_keys"]])
    missing = set(report["missing_keys"])
    head = {key for key in missing if key.rpartition(".")[0] == checkpoint.missing_head}
    _refuse(checkpoint, "lacks", missing - head)
    if head:
        print(
            f"note: {checkpoint.repo} has no pretrained {checkpoint.missing_head}, "
            "so that module has seeded random weights",
            file=sys.stderr,
        )
    return module


def _refuse(checkpoint: Checkpoint, problem: str, weights: Collection[str]) -> None:
    if weights:
        others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
        raise ExportError(
            f"the checkpoint {checkpoint.repo} {problem} {min(weights)}{others}; "
            f"correct `class` or `checkpoint` in the preset, or {_WAY_OUT}"
        )


@contextlib.contextmanager
def _explain_failure(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(f"{_diagnose(repo, error)}, or {_WAY_OUT}") from error


def _diagnose(repo: str, error: BaseException) -> str:
    """The cause and a fix. The libraries wrap the telling exception in vaguer ones."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    for cause in chain:
        if isinstance(cause, hub_errors.HfHubHTTPError):
            status = cause.response.status_code
            if status in {401, 403, 404}:
                return (
                    f"{repo} is not on the Hugging Face hub or not open to you (HTTP {status}); "
                    "check the name and HF_TOKEN"
                )
    if any(isinstance(cause, hub_errors.LocalEntryNotFoundError) for cause in chain):
        return (
            f"cannot reach the Hugging Face hub, and {repo} is not in its local cache; "
            "check the network and HF_HUB_OFFLINE"
        )
    return f"cannot load {repo}: {summarise(error)}; download it again"
