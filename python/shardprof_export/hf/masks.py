"""Keeps the attention masks that no real stage would send out of a trace.

transformers leaves out a mask that is all true or plainly causal, but not under a tracer, where it
cannot tell whether other inputs would give another. The trace itself can tell. Of the masks that
remain, such as a sliding window, a stage would keep its own copy, so those become constants.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel, masking_utils

from shardprof_export import dataflow


def _may_vary(mask: torch.Tensor | None = None) -> bool:
    return mask is not None and dataflow.is_tracing() and dataflow.depends_on_inputs(mask)


def _one_sample(value: torch.Tensor) -> torch.Tensor | None:
    """A copy of the first sample, if `value` is a mask that is the same for every sample."""
    if value.dim() != 4 or not dataflow.depends_on_shapes_alone(value):
        return None
    with dataflow.untraced():
        first = value[:1].clone()
        is_mask = 0 < len(first.unique()) <= 2
        return first if is_mask and first.expand_as(value).equal(value) else None


class _Constants:
    """Replaces the masks in the arguments of blocks, which all get the same copy."""

    def __init__(self) -> None:
        # Holding the originals keeps their ids from being reused.
        self._known: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def wrap(self, forward: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(forward)
        def with_constants(*args: Any, **kwargs: Any) -> object:
            values = (*args, *kwargs.values())
            states = next((value for value in values if isinstance(value, torch.Tensor)), None)
            if states is None or not dataflow.is_tracing():
                return forward(*args, **kwargs)
            keywords = {key: self._replace(value, states) for key, value in kwargs.items()}
            return forward(*(self._replace(value, states) for value in args), **keywords)

        return with_constants

    def _replace(self, value: object, states: torch.Tensor) -> object:
        if not isinstance(value, torch.Tensor) or value is states:
            return value
        if id(value) not in self._known:
            self._known[id(value)] = (value, _one_sample(value))
        _, first = self._known[id(value)]
        if first is None:
            return value
        with dataflow.untraced():
            if len(value) == 1:
                return first
            if value.shape[:1] != states.shape[:1]:
                return value
        # Some blocks refuse a mask that only broadcasts. Expanded here, it crosses no cut.
        return first.expand(states.shape[0], -1, -1, -1)


def _blocks(root: torch.nn.Module) -> set[torch.nn.Module]:
    models = (module for module in root.modules() if isinstance(module, PreTrainedModel))
    lists = (m for model in models for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    return {block for blocks in lists for block in blocks.children()}


@contextlib.contextmanager
def only_from_inputs(root: torch.nn.Module) -> Iterator[None]:
    """While this lasts, a trace of `root` computes a mask only if it depends on the inputs."""
    constants = _Constants()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(masking_utils, "is_tracing", _may_vary))
        for block in _blocks(root):
            # A hook would run before the tracer enters the block, and so in the layer before it.
            stack.enter_context(mock.patch.object(block, "forward", constants.wrap(block.forward)))
        yield
