"""Keeps the attention masks that no real stage would send out of a trace.

transformers leaves out a mask that is all true or plainly causal, but not under a tracer, where it
cannot tell whether other inputs would give another. The trace itself can tell.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel, masking_utils

from shardprof_export import dataflow

type _Builder = Callable[..., torch.Tensor | None]


def _may_vary(mask: torch.Tensor | None = None) -> bool:
    return mask is not None and dataflow.is_tracing() and dataflow.depends_on_inputs(mask)


def _constant_where_possible(build: _Builder) -> _Builder:
    """For the masks that remain, such as a sliding window: a stage would keep its own copy."""

    def build_once(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        mask = build(*args, **kwargs)
        if mask is None or not dataflow.is_tracing() or _may_vary(mask):
            return mask
        with dataflow.untraced():
            first = mask[:1].clone()
            if not torch.equal(first.expand_as(mask), mask):
                return mask
        return first

    return build_once


def _constant_if_blank(value: object) -> object:
    """For models that build a mask of their own, which hides nothing, and hand it to each block."""
    if not (isinstance(value, torch.Tensor) and dataflow.is_tracing() and value.dim() == 4):
        return value
    with dataflow.untraced():
        if value.numel() == 0 or not (value == value[0, 0, 0, 0]).all():
            return value
        first = value[:1].clone()
    return first if dataflow.depends_on_shapes_alone(value) else value


def _before_block(
    _block: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    keywords = {key: _constant_if_blank(value) for key, value in kwargs.items()}
    return tuple(map(_constant_if_blank, args)), keywords


def _blocks(root: torch.nn.Module) -> set[torch.nn.Module]:
    models = (module for module in root.modules() if isinstance(module, PreTrainedModel))
    lists = (m for model in models for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    return {block for blocks in lists for block in blocks.children()}


@contextlib.contextmanager
def only_from_inputs(root: torch.nn.Module) -> Iterator[None]:
    """While this lasts, a trace of `root` computes a mask only if it depends on the inputs."""
    builders = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    constant = {name: _constant_where_possible(builders[name]) for name in ("eager", "sdpa")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(masking_utils, "is_tracing", _may_vary))
        stack.enter_context(mock.patch.dict(builders, constant))
        for block in _blocks(root):
            stack.enter_context(block.register_forward_pre_hook(_before_block, with_kwargs=True))
        yield
