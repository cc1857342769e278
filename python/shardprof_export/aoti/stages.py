"""Compiles several layers together into one package, which holds their weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.utils import _pytree

from shardprof_export.aoti import compiler, program
from shardprof_export.aoti.layer_file import Argument, LayerFile, passing_on


def _holding(
    layers: Sequence[LayerFile], shared: Sequence[str]
) -> tuple[torch.nn.Module, list[list[str]]]:
    """A module with the layers' weights, and the names there of each layer's."""
    holder, names = torch.nn.Module(), []
    known: dict[object, str] = {}
    for number, layer in enumerate(layers):
        own = []
        for entry, tensor in zip(
            layer.description["weights"], compiler.weights_of(layer), strict=True
        ):
            key = entry["name"] if entry["name"] in shared else (number, entry["name"])
            if key not in known:
                known[key] = f"weight_{len(known)}"
                holder.register_buffer(known[key], tensor)
            own.append(known[key])
        names.append(own)
    return holder, names


def compile_stage(
    layers: Sequence[LayerFile],
    shared: Sequence[str],
    device: str,
    path: Path,
    what: str,
    metadata: Mapping[str, str],
) -> None:
    """Of a decoder it takes the input, the position, and then the cache of each layer in turn."""
    holder, names = _holding(layers, shared)
    graphs = {layer.graph: layer.program().graph_module for layer in layers}
    generates = layers[0].description["generates"]
    arguments: list[Argument] = list(layers[0].arguments)
    if generates:
        arguments += [cache for layer in layers[1:] for cache in layer.arguments[2:]]

    def run(*tensors: torch.Tensor) -> object:
        values, state = (list(tensors[:1]), list(tensors[1:])) if generates else (list(tensors), [])
        for layer, own in zip(layers, names, strict=True):
            if generates:
                values += [state[0], *(state.pop(1) for _ in layer.arguments[2:])]
            given = [one.laid_out(t) for one, t in zip(layer.arguments, values, strict=True)]
            results = graphs[layer.graph](*given, *(getattr(holder, name) for name in own))
            values = passing_on(results, given, layer.passed)
        # Whatever carries them to the next stage need not keep their strides.
        values = [value.contiguous() for value in values]
        if structure := layers[-1].description.get("structure"):
            return _pytree.tree_unflatten(values, _pytree.treespec_loads(structure))
        return values[0] if len(values) == 1 else tuple(values)

    examples = [one.empty(one.example).contiguous() for one in arguments]
    free = [one.free_dims for one in arguments]
    exported = program.capture(holder, run, examples, free)
    compiler.compile_package(
        exported, arguments, examples, device, path, what, metadata, generates=generates
    )
