"""Finds out how a checkpoint stores its weights, without loading them."""

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, constants, errors

from shardprof_export.hf import hub, shards
from shardprof_export.hf.shards import FLOATING, Header
from shardprof_export.options import Options

_PICKLE_FILE = "pytorch_model.bin"
# These say where a config came from, or how its model is to be used, and change no layer.
_INCIDENTAL_KEYS = {
    *("_name_or_path", "_commit_hash", "transformers_version", "dtype", "torch_dtype"),
    *("_diffusers_version", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
}


def config_hash(raw: Mapping[str, Any]) -> str:
    """Of the content of a config.json. It tells one model from another on any machine."""

    def essential(part: object) -> object:
        if not isinstance(part, Mapping):
            return part
        return {key: essential(value) for key, value in part.items() if key not in _INCIDENTAL_KEYS}

    return hashlib.sha256(json.dumps(essential(raw), sort_keys=True).encode()).hexdigest()[:32]


def headers_of(repo: str, options: Options) -> Mapping[str, Header]:
    """By key, of all its tensors. Empty if they are not known; no weights are downloaded."""
    if Path(repo).is_dir():
        found = shards.find(repo, None)
        return found.headers if found and found.headers.keys() >= found.files.keys() else {}
    if options.random_weights or constants.HF_HUB_OFFLINE:
        return {}
    with contextlib.suppress(errors.NotASafetensorsRepoError):
        files = HfApi().get_safetensors_metadata(repo, revision=options.revision).files_metadata
        return {
            key: Header(tensor.dtype, tensor.shape)
            for file in files.values()
            for key, tensor in file.tensors.items()
        }
    return {}


def commonest_type(headers: Mapping[str, Header]) -> torch.dtype | None:
    """Of the floating-point types that a model can compute in, the one with the most bytes."""
    sizes: Counter[torch.dtype] = Counter()
    for header in headers.values():
        if header.dtype in FLOATING:
            sizes[FLOATING[header.dtype]] += header.nbytes
    return sizes.most_common(1)[0][0] if sizes else None


def type_of_pickle(repo: str, revision: str | None, file: str = _PICKLE_FILE) -> torch.dtype | None:
    """None if there is no such file, or one that the model's library will refuse."""
    index = hub.read_optional_json(repo, f"{file}.index.json", revision)
    name = min(index["weight_map"].values()) if index else file
    with contextlib.suppress(Exception):
        stored = torch.load(hub.fetch(repo, name, revision), "meta", weights_only=True)
        floating = (t for t in stored.values() if t.dtype in FLOATING.values())
        largest: torch.Tensor = max(floating, key=torch.Tensor.numel)
        return largest.dtype
    return None


def _type_of_files(repo: str, options: Options) -> torch.dtype | None:
    """It fetches at most one file, which a model with its pretrained weights needs anyway."""
    if options.random_weights and not Path(repo).is_dir():
        return None
    found = shards.find(repo, options.revision)
    return commonest_type(found.some_headers()) if found else type_of_pickle(repo, options.revision)


def configured_type(config: Any) -> torch.dtype | None:
    """The type that a config of transformers names, for the whole model or for its text."""
    named = (getattr(part, "dtype", None) for part in (config, config.get_text_config()))
    types = (getattr(torch, name, None) if isinstance(name, str) else name for name in named)
    return next((dtype for dtype in types if dtype in FLOATING.values()), None)


def in_stored_type(options: Options, repo: str, configured: torch.dtype | None = None) -> Options:
    """Unless the user has chosen a type. As in transformers and vLLM, the config's comes first."""
    return replace(options, dtype=options.dtype or configured or _type_of_files(repo, options))
