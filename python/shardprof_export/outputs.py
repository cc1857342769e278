"""Reduces what a model returns to what a trace can return."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import torch

Plain: TypeAlias = torch.Tensor | tuple["Plain", ...] | list[torch.Tensor] | dict[str, torch.Tensor]


def plain(value: object) -> Plain:
    """Keeps tensors and numbers, in the same containers as far as TorchScript has a type for them.

    Its lists and dicts hold one type. So a nested list becomes a tuple, and a nested dict becomes
    flat, with keys such as `aux.0`.
    """
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, bool | int | float):
        return torch.tensor(value)
    if isinstance(value, Mapping) and hasattr(value, "to_tuple"):
        return _main_fields(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(leaves({key: plain(item) for key, item in value.items()})) or ()
    if not isinstance(value, tuple | list):
        return ()
    items = [item for item in map(plain, value) if isinstance(item, torch.Tensor) or item]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    return tensors if isinstance(value, list) and 0 < len(tensors) == len(items) else tuple(items)


def leaves(value: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor within `value`, with the keys and indices that lead to it."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))


def _main_fields(output: Mapping[str, object]) -> Plain:
    """The predictions in an output of transformers, or else its features.

    It also repeats states from the middle of the model, which would cross every later cut.
    """
    tensors = {key: item for key, item in output.items() if isinstance(item, torch.Tensor)}
    keys = [key for key in tensors if "logits" in key or key.startswith("pred")]
    keys = keys or [key for i, key in enumerate(tensors) if i == 0 or key == "pooler_output"]
    if not keys:
        return plain(dict(output))
    return tensors[keys[0]] if len(keys) == 1 else tuple(tensors[key] for key in keys)
