"""Scripted stand-ins for the parts of a decoder that branch on lengths, positions or routing.

A trace keeps only the path that it saw, but keeps a call of scripted code whole.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.integrations import moe
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from shardprof_export import torchscript
from shardprof_export.decoder.anatomy import Anatomy


@torchscript.script
def _store(
    cache: torch.Tensor, new: torch.Tensor, start: torch.Tensor, window: int
) -> torch.Tensor:
    """Returns what to attend to. With a window the cache is a ring, as order does not matter."""
    position = int(start)
    tokens = new.size(2)
    if tokens == 1:
        cache.narrow(2, position % window if window > 0 else position, 1).copy_(new)
        return cache.narrow(2, 0, min(position + 1, window) if window > 0 else position + 1)
    if position != 0:
        raise ValueError("several tokens at once must be the start of a conversation")
    if 0 < window < tokens:
        cache.copy_(new.narrow(2, tokens - window, window).roll(tokens % window, 2))
    else:
        cache.narrow(2, 0, tokens).copy_(new)
    return new


@torchscript.script
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int
) -> torch.Tensor:
    """As transformers does, it gives the kernel a mask only where `is_causal` cannot say it."""
    tokens = query.size(2)
    groups = query.size(1) // key.size(1)
    if 0 < window < tokens:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device)
        return torch.nn.functional.scaled_dot_product_attention(
            query,
            key.repeat_interleave(groups, 1),
            value.repeat_interleave(groups, 1),
            mask.tril_().triu_(1 - window),
            scale=scale,
        )
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=tokens > 1, scale=scale, enable_gqa=groups > 1
    )


@torchscript.script
def by_expert(rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Multiplies each expert's rows, which end at `offs`. An expert with none is not read."""
    result = rows.new_empty(rows.size(0), weight.size(2))
    ends: list[int] = offs.long().tolist()
    first = 0
    for expert, end in enumerate(ends):
        if end > first:
            torch.mm(rows[first:end], weight[expert], out=result[first:end])
        first = end
    return result


class _Layer(DynamicLayer):
    """One block's cache, in tensors that the caller owns."""

    def __init__(self, start: torch.Tensor, window: int, tensors: tuple[torch.Tensor, ...]) -> None:
        self.is_initialized = True
        self.is_sliding = window > 0
        self._start = start
        self._window = window
        self._tensors = tensors

    def update(self, *states: Any, **_: Any) -> Any:
        pairs = zip(self._tensors, states, strict=False)
        return tuple(_store(cache, new, self._start, self._window) for cache, new in pairs)

    def get_seq_length(self) -> Any:
        return self._start

    def get_mask_sizes(self, query_length: Any) -> Any:
        """How many tokens `update` returns, and the position of the oldest."""
        end = self._start + query_length
        length = end.clamp(max=self._window).maximum(end - self._start) if self._window else end
        return length, end - length


def cache_at(
    anatomy: Anatomy, start: torch.Tensor, tensors: tuple[torch.Tensor, ...]
) -> DynamicCache:
    """For a pass in which at most one block runs, and writes to `tensors`."""
    cache = DynamicCache(config=anatomy.model.config)
    cache.layers = [_Layer(start, block.window, tensors) for block in anatomy.blocks]
    return cache


@contextlib.contextmanager
def attention_without_masks(attend: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Under a tracer transformers would make a mask for every pass, which slows attention.

    `attend` takes the query, the keys, the values and the scale, and gives [batch, tokens, ...].
    """

    def attention(_: object, *states: Any, scaling: float | None = None, **__: object) -> Any:
        query, key, value, mask = states
        if mask is not None:
            raise ValueError("the model makes a mask of its own")
        return attend(query, key, value, float(scaling or int(query.shape[-1]) ** -0.5)), None

    with (
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=attention),
        mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, sdpa=lambda **_: None),
    ):
        yield


def attending(window: int) -> Callable[..., torch.Tensor]:
    return lambda *given: _attend(*given, window).transpose(1, 2).contiguous()


def short_context_of(module: torch.nn.Module) -> int:
    """For a LongRoPE module, the last length at which it uses its short table; else 0."""
    if getattr(module, "rope_type", None) != "longrope":
        return 0
    config: Any = module.config
    return int(config.rope_parameters["original_max_position_embeddings"])


def _choosing_its_table(rotary: Any) -> Callable[..., object]:
    limit = short_context_of(rotary)
    tables = []
    for length in (limit + 1, limit):
        like = rotary.inv_freq
        rotary(like, torch.tensor([[length - 1]], device=like.device))
        tables.append(rotary.inv_freq.clone())  # Newer releases overwrite the table in place.
    plain = inspect.unwrap(type(rotary).forward)

    def forward(x: torch.Tensor, position_ids: torch.Tensor) -> object:
        table = torch.where(position_ids.max() >= limit, *tables)
        with mock.patch.dict(rotary._buffers, inv_freq=table):
            return plain(rotary, x, position_ids)

    return forward


@contextlib.contextmanager
def branches_kept(model: PreTrainedModel, experts: Callable[..., torch.Tensor]) -> Iterator[None]:
    """For the experts that a token is routed to, and the rotary table that a length chooses."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(moe, "_grouped_mm", experts))
        for part in model.modules():
            if short_context_of(part):
                stack.enter_context(mock.patch.object(part, "forward", _choosing_its_table(part)))
        yield
