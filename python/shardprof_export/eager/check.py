"""Checks each layer by itself against a pass of the whole model."""

from collections.abc import Callable, Mapping

import torch

from shardprof_export import convert
from shardprof_export.eager.recording import Key, Recording
from shardprof_export.eager.replay import Cut, Run
from shardprof_export.eager.templates import Path
from shardprof_export.errors import describe
from shardprof_export.model import SEED

Tensors = list[torch.Tensor]
Values = dict[Key | str, Tensors]
"""What crosses each cut, and under START and END the model's inputs and outputs."""
START, END = "start", "end"


def reseed() -> None:
    """At every cut, so that a layer's dropout draws what it does in the whole model."""
    torch.manual_seed(SEED)


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def values_of(root: torch.nn.Module, run: Run, inputs: Tensors, cuts: Mapping[Key, Cut]) -> Values:
    values: Values = {START: list(map(_kept, inputs))}

    def look(key: Key, named: Mapping[Path, torch.Tensor]) -> None:
        reseed()
        found = [
            inputs[one["input"]] if "input" in one else named.get(tuple(one["path"]))
            for one in cuts[key]["values"]
        ]
        values[key] = [_kept(tensor) for tensor in found if tensor is not None]

    reseed()
    outputs = Recording(root, (), follows_data=False).run(lambda: run(inputs), (), cuts, look)
    return values | {END: list(map(_kept, outputs))}


def difference(
    run: Callable[[Tensors], Tensors], given: Tensors, wanted: Tensors, tolerance: float
) -> str:
    """Empty if it makes `wanted` of `given`."""
    try:
        actual = run([tensor.clone() for tensor in given])
    except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
        return f"the layer does not run apart ({describe(error)})"
    if len(actual) == len(wanted) and all(
        ours.requires_grad == theirs.requires_grad
        and convert.is_close(ours.detach(), theirs.detach(), tolerance)
        for ours, theirs in zip(actual, wanted, strict=True)
    ):
        return ""
    return "the layer depends on more than the tensors that cross the cut"
