"""Asks a trace in progress where a tensor comes from."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from shardprof_export.errors import is_users_file

# The tracer has no public interface for any of this.
_tracer: Any = torch._C

_READ_ONLY_THE_SHAPE = {
    f"aten::{name}"
    for name in (
        *("size", "numel", "new_empty", "new_full", "new_ones", "new_zeros"),
        *("empty_like", "full_like", "ones_like", "zeros_like"),
    )
}
_VIEWS = {
    f"aten::{name}"
    for name in ("narrow", "permute", "reshape", "select", "slice", "transpose", "view")
}


def is_tracing() -> bool:
    return _tracer._get_tracing_state() is not None


def _writers(value: torch.Value) -> Iterator[torch.Node]:
    """The tracer does not link a tensor to what is written through a view of it."""
    for use in value.uses():
        if use.offset == 0 and use.user.kind().endswith("_"):
            yield use.user
        elif use.offset == 0 and use.user.kind() in _VIEWS:
            yield from _writers(use.user.output())


def _ancestors(tensor: torch.Tensor) -> Iterator[torch.Value]:
    """Everything whose values, and not only whose shape, can change `tensor`."""
    pending: list[torch.Value] = [_tracer._get_value_trace(tensor)]
    seen = set()
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        yield value
        for node in (value.node(), *_writers(value)):
            if node.kind() not in _READ_ONLY_THE_SHAPE:
                pending.extend(node.inputs())


def depends_on_inputs(tensor: torch.Tensor) -> bool:
    return any(
        value.node().kind() == "prim::Param" and value.type().kind() == "TensorType"
        for value in _ancestors(tensor)
    )


def depends_on_shapes_alone(tensor: torch.Tensor) -> bool:
    """False if the inputs or any weight can change it."""
    kinds = {"prim::Param", "prim::TracedAttr"}
    return not any(value.node().kind() in kinds for value in _ancestors(tensor))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """What is computed here enters the trace as a constant."""
    state = _tracer._get_tracing_state()
    _tracer._set_tracing_state(None)
    try:
        yield
    finally:
        _tracer._set_tracing_state(state)


@contextlib.contextmanager
def branches_on_inputs() -> Iterator[list[str]]:
    """Collects the lines of the user's code that choose a path by the values of the inputs.

    The tracer's own warning does not tell those from the many harmless checks of shapes.
    """
    places: list[str] = []
    original = torch.Tensor.__bool__

    def record(tensor: torch.Tensor) -> bool:
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        if caller and is_tracing() and is_users_file(caller.f_code.co_filename):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            if place not in places and depends_on_inputs(tensor):
                places.append(place)
        return original(tensor)

    with mock.patch.object(torch.Tensor, "__bool__", record):
        yield places
