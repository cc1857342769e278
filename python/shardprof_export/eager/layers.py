"""Gives each stretch between two cuts its weights, and writes the layers and their manifest."""

import contextlib
import hashlib
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardprof_export import archive, model_weights
from shardprof_export.decoder.likeness import settings_of
from shardprof_export.eager import recipe
from shardprof_export.eager.recording import Call, Recording
from shardprof_export.eager.stage import Program
from shardprof_export.eager.templates import Template
from shardprof_export.errors import ExportError
from shardprof_export.model import Model

Entry = dict[str, Any]

EXTENSION = ".pte"


@dataclass
class Layer:
    passes: Entry
    """What `stage.Entry` describes."""
    listed: Entry
    """Its keys in the manifest, but for those of its file and its weights."""
    weights: dict[torch.Tensor, None] = field(default_factory=dict)
    """It is a set that keeps its order."""
    work: list[object] = field(default_factory=list)
    """What tells it from layers that do something else."""

    def parameters(self) -> Iterable[torch.Tensor]:
        return self.weights

    def buffers(self) -> Iterable[torch.Tensor]:
        return ()


def outermost(recording: Recording, first: int, end: int) -> list[Call]:
    """The calls that lie wholly between those two, which are counted as calls are."""
    found: list[Call] = []
    for call in recording.calls[first:end]:
        if call.left <= end and (not found or found[-1].left <= call.entered):
            found.append(call)
    return found


def take_weights(
    layers: Sequence[Layer], starts: Sequence[Call], recording: Recording, program: Program
) -> None:
    """A layer has what it reads, and all of each module that runs wholly within it, such as the
    experts that no token has gone to. `starts` are the calls that begin the later layers."""
    known = set(recipe.weights_of(program).values())
    steps = [call.begin for call in starts]
    operators: list[set[str]] = [set() for _ in layers]
    for place, step in enumerate(recording.steps):
        index = bisect_right(steps, place)
        layers[index].weights |= dict.fromkeys(step.weights)
        operators[index].add(step.operator)
    bounds = [0, *(call.entered for call in starts), len(recording.calls)]
    for index, layer in enumerate(layers):
        layer.work.append(sorted(operators[index]))
        for call in outermost(recording, bounds[index], bounds[index + 1]):
            if call.path in recording.weighted:
                module = program.modules[call.path]
                own = (*module.parameters(), *module.buffers())
                layer.weights |= dict.fromkeys(tensor for tensor in own if tensor in known)
                layer.work.append(settings_of(module))


def spec_of(value: Template, *, batch_first: bool = False) -> Entry | None:
    """As a manifest has it. None if a size is no multiple of the batch or of the tokens."""
    shape: list[int | str] = []
    for size in value["shape"]:
        if isinstance(size, int):
            shape.append("batch" if batch_first and not shape and size == 1 else size)
        elif size["plus"] == 0 and size["most"] is None and size["times"] > 0:
            shape.append(size["of"] if size["times"] == 1 else f"{size['times']}*{size['of']}")
        else:
            return None
    return {"dtype": value["dtype"], "shape": shape}


def _write(
    layer: Layer, names: Mapping[torch.Tensor, str], record: str, model: Model, path: Path
) -> None:
    weights = [
        {
            "name": names[weight],
            "dtype": str(weight.dtype),
            "shape": weight.shape,
            "strides": archive.strides_of(weight),
        }
        for weight in layer.weights
    ]
    trained = [names[weight] for weight in layer.weights if model.trains and weight.requires_grad]
    shapes = [(str(one.dtype), one.shape, names[one] in trained) for one in layer.weights]
    described = {
        "graph": hashlib.sha256(json.dumps([layer.work, shapes]).encode()).hexdigest()[:32],
        "arguments": [{**one, "channels_last": False} for one in layer.listed["inputs"]],
        "passed": [],
        "weights": weights,
        "changes_weights": False,
        "trained": trained,
    }
    records = {
        recipe.MODEL_RECORD: record,
        recipe.LAYER_RECORD: json.dumps(layer.passes),
    }
    archive.save_layer(path, described, records, list(layer.weights), model.weights)


def save(model: Model, program: Program, layers: Sequence[Layer], folder: Path) -> Entry:
    """Writes their files, and returns their manifest."""
    names = {weight: name for name, weight in recipe.weights_of(program).items()}
    held = Counter(weight for layer in layers for weight in layer.weights)
    if odd := next((w for w in held if w.layout != torch.strided or w.is_quantized), None):
        raise ExportError(f"{names[odd]} of {model.name} is packed, and runs only in a trace")
    whole = {**program.described, "recipe": recipe.of(model), "names": list(names.values())}
    record = json.dumps(whole | ({"degree": model.division.ranks.degree} if model.division else {}))
    entries = []
    types: Counter[str] = Counter()
    for number, layer in enumerate(layers, 1):
        own = [weight for weight in layer.weights if not names[weight].startswith(recipe.PROMPT)]
        for weight in own:
            types[str(weight.dtype)] += weight.nbytes * weight.is_floating_point()
        entries.append(
            {
                "file": archive.layer_name(number, EXTENSION),
                **layer.listed,
                "weights_bytes": sum(weight.nbytes for weight in own),
                "shared_weights": dict(sorted((names[w], w.nbytes) for w in own if held[w] > 1)),
                "checkpoint_files": model.weights.files_of(layer),
            }
        )
    with model.division.whole_again() if model.division else contextlib.nullcontext():
        for layer, entry in zip(layers, entries, strict=True):
            entry["referenced_bytes"] = model.weights.bytes_of(layer)
            _write(layer, names, record, model, folder / entry["file"])
    model_weights.count(model, entries, [layer.weights for layer in layers])
    model.weights.link_into(folder)
    kernels = {}
    if model.has_kernels:  # Its scales may outweigh all that has the type that it computes in.
        types = Counter([str(model.module.dtype)])
        kernels["kernels"] = whole["recipe"]["quantizer"]["settings"]["quant_method"]
    return kernels | {
        "format_version": 2,
        "model_name": model.name,
        "dtype": types.most_common(1)[0][0] if +types else "",
        **({"model_commit": model.commit} if model.commit else {}),
        **model.description(),
        "layers": entries,
    }
