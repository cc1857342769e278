"""Keeps the attention masks that no real stage would send out of a trace.

transformers leaves out a mask that is all true or plainly causal, but not under a tracer, where it
cannot tell whether other inputs would give another. The trace itself can tell.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import masking_utils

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


@contextlib.contextmanager
def only_from_inputs() -> Iterator[None]:
    """While this lasts, a trace computes a mask only if it depends on the model's inputs."""
    builders = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    constant = {name: _constant_where_possible(builders[name]) for name in ("eager", "sdpa")}
    with (
        mock.patch.object(masking_utils, "is_tracing", _may_vary),
        mock.patch.dict(builders, constant),
    ):
        yield
