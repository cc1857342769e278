"""Cuts a model's program into layers, checks them against the model, and writes their folder."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from shardprof_export import archive, convert, model_weights, outputs, trace
from shardprof_export.aoti import layer_file, outline, program
from shardprof_export.aoti.flat_graph import FlatGraph, Slice, value_of, without_writes
from shardprof_export.aoti.piece import Piece, batch_dims, batch_symbols
from shardprof_export.cutting import Cutting
from shardprof_export.errors import ExportError, describe, warn
from shardprof_export.model import SEED, Model
from shardprof_export.weights import Weights

EXTENSION = ".pt2"

Entry = dict[str, Any]


def write_layers(
    pieces: Sequence[Piece],
    entries: Iterable[Entry],
    weights: Weights,
    folder: Path,
    structure: str = "",
) -> None:
    """`entries` are the manifest's, and `structure` is that of the last layer's outputs."""
    programs: dict[str, bytes] = {}
    for number, (piece, entry) in enumerate(zip(pieces, entries, strict=True), 1):
        label = f"layer {number} ({entry['name']})"
        if piece.key not in programs:
            try:
                programs[piece.key] = piece.saved_program()
            except Exception as error:
                raise ExportError(
                    f"{label} cannot be exported apart ({describe(error)}); cut elsewhere with "
                    "--at, or try --runtime torchscript"
                ) from error
        described = {
            "label": label,
            "graph": piece.key,
            "arguments": [asdict(argument) for argument in piece.arguments],
            "passed": sorted(piece.passed.items()),
            "weights": [
                {
                    "name": weight.name,
                    "dtype": str(weight.tensor.dtype),
                    "shape": weight.tensor.shape,
                    "strides": archive.strides_of(weight.tensor),
                }
                for weight in piece.weights
            ],
            "changes_weights": piece.changes_weights,
            "generates": "cache" in entry,
            **({"structure": structure} if structure and number == len(pieces) else {}),
        }
        records = {layer_file.PROGRAM: programs[piece.key]}
        tensors = [weight.tensor for weight in piece.weights]
        archive.save_layer(folder / entry["file"], described, records, tensors, weights)


def flatten(model: Model, batch_size: int) -> FlatGraph:
    exported = program.of_model(model, batch_size)
    try:
        exported = without_writes(exported)
    except Exception as error:
        raise ExportError(
            f"the graph of {model.name} cannot be freed of its writes to tensors "
            f"({describe(error)}){outline.place_in(str(error), exported)}; keep in buffers any "
            "tensors that a branch makes from numbers"
        ) from error
    return FlatGraph(exported)


class _Run:
    """One batch through the model and through its slices, at a size that was not exported."""

    def __init__(self, model: Model, flat: FlatGraph) -> None:
        self._model, self._flat = model, flat
        pairs = zip(model.inputs, flat.inputs, strict=True)
        batched = [value_of(node) for item, node in pairs if item.batched]
        self.batch = batch_symbols(batched)
        first = batched[0].size(0)
        fixed = (int(one.size(0)) for one in batched if not program.is_free(one.size(0)))
        self.fixed_batch_size = next(fixed, None)
        if self.fixed_batch_size:
            self.batch_size = self.fixed_batch_size
        else:
            allowed = first.node.shape_env.bound_sympy(first.node.expr)
            self.batch_size = int(max(allowed.lower, min(allowed.upper, trace.BATCH_SIZE + 1)))
        self.specs: list[list[Entry]] = []

    def _spec(self, node: Node, tensor: torch.Tensor) -> Entry:
        growing = batch_dims(value_of(node), self.batch)
        if self.fixed_batch_size:
            growing = [0] if tensor.shape[:1] == (self.fixed_batch_size,) else []
        shape: list[int | str] = list(tensor.shape)
        for dim in growing:
            factor = tensor.size(dim) // self.batch_size
            shape[dim] = "batch" if factor == 1 else f"{factor}*batch"
        return {"dtype": str(tensor.dtype), "shape": shape}

    def _are_the_models(self, values: Sequence[torch.Tensor], batch_size: int) -> bool:
        """It leaves the model's buffers as they were."""
        model = self._model
        changed = [self._flat.weights[node].tensor for node in self._flat.changed]
        before = [buffer.clone() for buffer in changed]
        torch.manual_seed(SEED)
        result = outputs.plain(model.run(*model.examples(batch_size, SEED + 1)))
        expected = [tensor.clone() for _, tensor in outputs.leaves(result)]
        for buffer, value in zip(changed, before, strict=True):
            buffer.copy_(value)
        return convert.are_close(values, expected, model)

    def _take_one_sample(self, pieces: Sequence[Piece]) -> bool:
        """Export does not look at what the model does for one."""
        values = list(self._model.examples(1, SEED + 1))
        torch.manual_seed(SEED)
        with contextlib.suppress(Exception):
            for piece in pieces:
                values = piece(*values)
            return self._are_the_models(values, 1)
        return False

    def pieces(self, slices: Sequence[Slice], names: Sequence[str]) -> list[Piece]:
        model, made = self._model, []
        values = list(model.examples(self.batch_size, SEED + 1))
        self.specs = [list(map(self._spec, self._flat.inputs, values))]
        torch.manual_seed(SEED)
        for part, name in zip(slices, names, strict=True):
            made.append(Piece.of(self._flat, part, values, self.batch, self.batch_size))
            try:
                values = made[-1](*values)
            except Exception as error:
                raise ExportError(
                    f"the layer {name} of {model.name} fails at batch size {self.batch_size} "
                    f"({describe(error)}); cut elsewhere with --at"
                ) from error
            self.specs.append(list(map(self._spec, part.outputs, values)))
        if not self._are_the_models(values, self.batch_size):
            raise ExportError(
                f"the program of {model.name} is wrong for inputs other than the exported ones, so "
                "its Python code keeps state or depends on their values; use buffers and torch.cond"
            )
        has_limit = any(one.smallest[:1] > [0] for one in made[0].arguments)
        if self.fixed_batch_size or has_limit or self._take_one_sample(made):
            return made
        warn(f"{model.name} does something else for one sample, so its layers take two or more")
        return [piece.for_several_samples() for piece in made]


def _commonest_type(pieces: Sequence[Piece]) -> str:
    sizes: Counter[str] = Counter()
    for weight in {weight for piece in pieces for weight in piece.weights}:
        if weight.tensor.is_floating_point():
            sizes[str(weight.tensor.dtype)] += weight.tensor.nbytes
    return sizes.most_common(1)[0][0] if sizes else ""


def save(
    model: Model, batch_size: int, cutting: Cutting, folder: Path, warnings: list[str]
) -> None:
    """Writes the layers, not yet compiled, and their manifest into a folder that exists."""
    flat = flatten(model, batch_size)
    plan = outline.choose_layers(flat, cutting, model)
    entries: list[Entry] = plan["layers"]
    slices = flat.slices([entry.pop("begin") for entry in entries])
    run = _Run(model, flat)
    with torch.no_grad(), model.weights.computing():
        pieces = run.pieces(slices, [entry["name"] for entry in entries])
    if run.fixed_batch_size and run.fixed_batch_size > 1 and model.batch_size is None:
        warn(
            f"the batch size {run.fixed_batch_size} is baked into {model.name}, so the export "
            "takes no other; choose it with -b, or to free it, use x.shape[0] in place of "
            "int(...), a fixed number or a loop over the samples"
        )
    for item, spec in zip(model.inputs, run.specs[0], strict=True):
        spec.update({"name": item.name} | ({"limit": item.limit} if item.limit else {}))

    holders = Counter(weight for piece in pieces for weight in piece.weights)
    for index, (entry, piece, part) in enumerate(zip(entries, pieces, slices, strict=True)):
        entry |= {
            "file": archive.layer_name(index + 1, EXTENSION),
            "inputs": run.specs[index],
            "outputs": run.specs[index + 1],
            "weights_bytes": sum(weight.tensor.nbytes for weight in piece.weights),
            "shared_weights": {w.name: w.tensor.nbytes for w in piece.weights if holders[w] > 1},
            "referenced_bytes": model.weights.bytes_of(piece),
            "checkpoint_files": model.weights.files_of(piece),
        }
        if index > 0:
            entry["structure"] |= {
                "takes_several": len(part.inputs) > 1,
                "takes_model_input": any(node in flat.inputs for node in part.inputs),
            }
    model_weights.count(model, entries, [[w.tensor for w in piece.weights] for piece in pieces])
    write_layers(pieces, entries, model.weights, folder, flat.structure)
    model.weights.link_into(folder)
    archive.save_manifest(
        {
            "format_version": 2,
            "model_name": model.name,
            "dtype": _commonest_type(pieces),
            **({"model_commit": model.commit} if model.commit else {}),
            **model.description(),
            **({"fixed_batch_size": run.fixed_batch_size} if run.fixed_batch_size else {}),
            "warnings": [*model.warnings, *warnings, *plan["warnings"]],
            "layers": entries,
        },
        folder,
    )


def save_modules(model: Model, cutting: Cutting, path: Path) -> None:
    listed = outline.list_modules(flatten(model, trace.BATCH_SIZE), cutting)
    path.write_text(json.dumps(listed), "utf-8")
