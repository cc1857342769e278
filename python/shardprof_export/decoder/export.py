"""One export of a decoder, from its source to a folder of layers."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from shardprof_export import archive, tokens
from shardprof_export.decoder import anatomy, check, layers, manifest, scripted
from shardprof_export.decoder.parts import Layer
from shardprof_export.errors import ExportError, UntraceableError, describe, does_not_generate, warn
from shardprof_export.hf import text
from shardprof_export.model import Model
from shardprof_export.options import Options
from shardprof_export.weights import Weights


def _checked_layers(
    name: str, found: anatomy.Anatomy, capture: Callable[..., list[Layer]], weights: Weights
) -> list[Layer]:
    cause = ""
    for own_masks in (False, True):
        try:
            captured = capture(found, own_masks=own_masks)
            with weights.computing():
                cause = check.find_difference(found, captured)
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            cause = f"its layers do not run apart ({describe(error)})"
        if not cause:
            return captured
    raise anatomy.cannot_export(name, cause)


def _traced(model: Model, found: anatomy.Anatomy) -> list[Layer]:
    def trace(*given: Any, **options: Any) -> list[Layer]:
        with model.weights.computing():
            return layers.trace_layers(*given, **options)

    return _checked_layers(model.name, found, trace, model.weights)


@dataclass(frozen=True)
class Capture:
    """A decoder's layers, checked against it and ready to be written."""

    model: Model
    found: anatomy.Anatomy
    layers: list[Any]
    options: Options


def _save_traced(capture: Capture, folder: Path) -> manifest.Entry:
    weights = capture.model.weights
    with weights.computing():
        described = manifest.describe(capture.model, capture.found, capture.layers, ".pt")
    for layer, entry in zip(capture.layers, described["layers"], strict=True):
        archive.save(layer.captured, {}, folder / entry["file"], weights)
    return described


def _exported(model: Model, found: anatomy.Anatomy) -> list[Layer]:
    from shardprof_export.decoder.exported import export_layers  # noqa: PLC0415 (it takes seconds)

    return _checked_layers(model.name, found, export_layers, model.weights)


def _save_exported(capture: Capture, folder: Path) -> manifest.Entry:
    from shardprof_export.aoti import split  # noqa: PLC0415 (it takes seconds)

    weights = capture.model.weights
    with weights.computing():
        described = manifest.describe(capture.model, capture.found, capture.layers, split.EXTENSION)
    pieces = [layer.captured.piece for layer in capture.layers]
    split.write_layers(pieces, described["layers"], weights, folder)
    return described


def save_tokenizer(model: Model, folder: Path, *, trust_remote_code: bool) -> None:
    """The layers are whole without one."""
    if not model.repos:
        return
    with contextlib.suppress(ExportError, AttributeError):
        tokenizer: Any = text.load_tokenizer(
            model.repos[0], model.revision, trust_remote_code=trust_remote_code
        )
        (folder / tokens.FILE).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")


def warn_of_long_rope(model: Model) -> None:
    if switch := max(map(scripted.short_context_of, model.module.modules())):
        warn(
            f"{model.name} changes its rotary table beyond {switch} tokens; an answer that crosses "
            "that length keeps its cache here, so its later tokens can differ from those of "
            "transformers, which drops it"
        )


def refuse_other_kernels(model: Model) -> None:
    """On a GPU the library runs all its experts at once, where a trace takes them in turn."""
    if any("experts" in name and one.dim() == 3 for name, one in model.module.named_parameters()):
        raise UntraceableError(
            f"on a GPU a trace of {model.name} has other kernels for its experts"
        )


def capture_layers(model: Model, options: Options) -> Capture:
    module = model.module.eval()
    if not isinstance(module, PreTrainedModel):
        raise does_not_generate(model.name, "no decoder of transformers")
    anatomy.refuse_unsuitable(model.name, type(module), module.config)
    module.requires_grad_(False)
    with torch.no_grad():
        with model.weights.computing():
            found = anatomy.examine(model.name, module)
        captured = (_exported if options.compiles else _traced)(model, found)
    return Capture(model, found, captured, options)


def save(capture: Capture, folder: Path, warnings: list[str]) -> None:
    """Writes the layers, their manifest and the model's tokenizer into a folder that exists."""
    model, options = capture.model, capture.options
    with torch.no_grad():
        described = (_save_exported if options.compiles else _save_traced)(capture, folder)
    warn_of_long_rope(model)
    model.weights.link_into(folder)
    save_tokenizer(model, folder, trust_remote_code=options.trust_remote_code)
    described |= {"warnings": warnings, **({"model_commit": model.commit} if model.commit else {})}
    archive.save_manifest(described, folder)
