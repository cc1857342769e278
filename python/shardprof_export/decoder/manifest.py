"""Describes a decoder's layers, under the keys of a manifest."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from shardprof_export import model_weights
from shardprof_export.archive import layer_name
from shardprof_export.decoder.anatomy import Anatomy, positions_of
from shardprof_export.decoder.check import vocabulary_of
from shardprof_export.decoder.parts import Layer, usual_names
from shardprof_export.model import Model

Entry = dict[str, Any]


def _spec(name: str, dtype: torch.dtype, *shape: int | str) -> Entry:
    return {"name": name, "dtype": str(dtype), "shape": list(shape)}


def parts_beside(module: torch.nn.Module, used: list[str], prefix: str = "") -> Iterator[str]:
    """The outermost modules and weights that do not hold any of `used`, and those themselves."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    yield from (prefix + name for name, _ in own)
    for name, child in module.named_children():
        if any(path.startswith(f"{prefix}{name}.") for path in used):
            yield from parts_beside(child, used, f"{prefix}{name}.")
        else:
            yield prefix + name


def _special_ids(anatomy: Anatomy) -> list[int]:
    config = anatomy.model.config.get_text_config(decoder=True)
    found = [getattr(config, f"{kind}_token_id", None) for kind in ("pad", "bos", "eos")]
    ids = {n for value in found for n in (value if isinstance(value, list) else [value])}
    return sorted(n for n in ids if isinstance(n, int) and 0 <= n < vocabulary_of(anatomy))


def _cache(layer: Layer) -> Entry:
    if layer.block is None:
        return {"tensors": []}
    tensors = [
        _spec(name, like.dtype, "batch", like.size(1), "context", like.size(3))
        for name, like in zip(("keys", "values"), layer.block.cache, strict=True)
    ]
    return {"tensors": tensors, **({"window": layer.block.window} if layer.block.window else {})}


def describe(source: Model, anatomy: Anatomy, layers: list[Layer], extension: str) -> Entry:
    model, hidden, stored = anatomy.model, anatomy.hidden, source.weights
    names = usual_names(model)
    weights = [{w for part in one.modules.values() for w in part.parameters()} for one in layers]
    holders = Counter(weight for own in weights for weight in own)
    later = [path for layer in layers[1:] for path in layer.modules]
    ids = _spec("input_ids", torch.int64, "batch", "tokens") | {"limit": vocabulary_of(anatomy)}
    states = _spec("hidden", hidden.dtype, "batch", "tokens", hidden.size(-1))
    logits = layers[-1].captured(hidden, torch.tensor(0))

    entries = []
    for number, (layer, own) in enumerate(zip(layers, weights, strict=True), 1):
        is_first, is_last = number == 1, number == len(layers)
        paths = list(layer.modules)
        sizes = {
            f"{path}.{inner}".rstrip("."): sum(w.nbytes for w in part.parameters(recurse=False))
            for path, module in layer.modules.items()
            for inner, part in module.named_modules()
        }
        holds = [p for p in parts_beside(model, later) if p not in later] if is_first else paths
        buffers = sum(buffer.nbytes for buffer in layer.captured.buffers())
        entries.append(
            {
                "file": layer_name(number, extension),
                "name": paths[0],
                "heaviest_module": max(sizes, key=sizes.__getitem__),
                "kind": "embedding" if is_first else "head" if is_last else "block",
                "modules": paths,
                "inputs": [ids if is_first else states],
                "outputs": [
                    _spec("logits", logits.dtype, "batch", logits.size(-1)) if is_last else states
                ],
                "weights_bytes": buffers + sum(weight.nbytes for weight in own),
                "shared_weights": dict(sorted((names[w], w.nbytes) for w in own if holders[w] > 1)),
                "referenced_bytes": stored.bytes_of(layer.captured),
                "checkpoint_files": stored.files_of(layer.captured),
                "structure": {"module": paths[0], "blocks": int(bool(layer.block)), "holds": holds},
                "cache": _cache(layer),
            }
        )
    model_weights.count(source, entries, weights)
    positions = positions_of(model.config)
    return {
        "format_version": 2,
        "model_name": source.name,
        **source.description(),
        "dtype": str(model.dtype),
        "generation": {
            **({"positions": positions} if positions else {}),
            "special_ids": _special_ids(anatomy),
        },
        "layers": entries,
    }
