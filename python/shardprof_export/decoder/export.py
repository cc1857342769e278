"""One export of a decoder, from its source to a folder of layers."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from shardprof_export import archive, tokens
from shardprof_export.decoder import anatomy, check, layers, manifest, scripted
from shardprof_export.errors import ExportError, describe, does_not_generate, warn
from shardprof_export.hf import text
from shardprof_export.model import Model

MANIFEST_FILE = "manifest.json"


def _checked_layers(name: str, found: anatomy.Anatomy) -> list[layers.Layer]:
    cause = ""
    for own_masks in (False, True):
        try:
            traced = layers.trace_layers(found, own_masks=own_masks)
            cause = check.find_difference(found, traced)
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            cause = f"its layers do not run apart ({describe(error)})"
        if not cause:
            return traced
    raise anatomy.cannot_export(name, cause)


def _save_tokenizer(model: Model, folder: Path, *, trust_remote_code: bool) -> None:
    """The layers are whole without one."""
    with contextlib.suppress(ExportError, AttributeError):
        tokenizer: Any = text.load_tokenizer(
            model.repos[0], model.revision, trust_remote_code=trust_remote_code
        )
        (folder / tokens.FILE).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")


def save(model: Model, folder: Path, warnings: list[str], *, trust_remote_code: bool) -> None:
    """Writes the layers, their manifest and the model's tokenizer into a folder that exists."""
    module = model.module.eval()
    if not isinstance(module, PreTrainedModel):
        raise does_not_generate(model.name, "no decoder of transformers")
    anatomy.refuse_unsuitable(model.name, type(module), module.config)
    module.requires_grad_(False)
    with torch.no_grad(), model.weights.computing():
        found = anatomy.examine(model.name, module)
        traced = _checked_layers(model.name, found)
        described = manifest.describe(model.name, found, traced, model.weights)
    if switch := max(map(scripted.short_context_of, module.modules())):
        warn(
            f"{model.name} changes its rotary table beyond {switch} tokens; an answer that crosses "
            "that length keeps its cache here, so its later tokens can differ from those of "
            "transformers, which drops it"
        )
    for number, layer in enumerate(traced, 1):
        archive.save(layer.script, {}, folder / manifest.file_name(number), model.weights)
    model.weights.link_into(folder)
    if model.repos:
        _save_tokenizer(model, folder, trust_remote_code=trust_remote_code)
    described |= {"warnings": warnings, **({"model_commit": model.commit} if model.commit else {})}
    # A path in it need not be UTF-8.
    content = os.fsencode(json.dumps(described, ensure_ascii=False)).decode(errors="replace")
    (folder / MANIFEST_FILE).write_text(content, "utf-8")
