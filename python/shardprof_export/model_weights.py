"""Counts each layer's weights as the user's model has them, where its file has others.

The worker does the same for the layers that it cuts from a trace.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardprof_export.model import Model

Entry = dict[str, Any]


def _identity(tensor: torch.Tensor) -> object:
    """A runtime may hold a weight as another tensor with the same memory."""
    return (tensor.data_ptr(), tensor.numel()) if tensor.layout == torch.strided else id(tensor)


def _weights_of(entry: Entry) -> Entry:
    blank = {"bytes": entry["weights_bytes"], "unused_bytes": 0, "shared": {}}
    found: Entry = entry.setdefault("model_weights", blank)
    return found


def holder_of(name: str, entries: Sequence[Entry]) -> Entry:
    """The layer that has that module or weight."""

    def holds_it(entry: Entry) -> bool:
        return any(
            f"{name}.".startswith(f"{held}.") for held in entry["structure"].get("holds", ())
        )

    return next(filter(holds_it, entries), entries[0])


def count(model: Model, entries: Sequence[Entry], held: Sequence[Iterable[torch.Tensor]]) -> None:
    """Completes a manifest's entries, given the weights that each one's file has."""
    quantised = model.quantised.bytes_by_weight if model.quantised else {}
    by_layer = [set(map(_identity, weights)) for weights in held]
    seen = set()
    for name, weight in model.module.named_parameters():
        if (identity := _identity(weight)) in seen:
            continue
        seen.add(identity)
        users = [entry for entry, own in zip(entries, by_layer, strict=True) if identity in own]
        size = quantised.get(weight, weight.nbytes)
        if not users:
            unused = _weights_of(holder_of(name, entries))
            unused["bytes"] += size
            unused["unused_bytes"] += size
        for entry in users if weight in quantised else ():
            _weights_of(entry)["bytes"] += size - weight.nbytes
            if name in entry["shared_weights"]:
                _weights_of(entry)["shared"][name] = size
