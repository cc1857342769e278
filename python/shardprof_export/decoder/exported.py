"""Exports a decoder's layers for AOTInductor. Blocks of one kind share a graph.

One graph serves a prompt and the tokens after it: `torch.cond` chooses the attention by the
position, and the cache is an argument that the graph writes to.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from shardprof_export.aoti import program
from shardprof_export.aoti.flat_graph import FlatGraph, Weight, value_of
from shardprof_export.aoti.piece import Piece, batch_symbols
from shardprof_export.decoder import parts, scripted
from shardprof_export.decoder.anatomy import Anatomy, Block
from shardprof_export.decoder.parts import Layer

_CONTEXT = 11

_attention: Any = torch.nn.functional.scaled_dot_product_attention
_cond: Any = torch.ops.higher_order.cond
_check: Any = torch._check


def _live(start: torch.Tensor, tokens: int, slots: int) -> Any:
    """How many tokens a pass attends to."""
    count = (start + tokens).clamp(max=slots).clamp(min=tokens).item()
    _check(count >= 1)
    return count


class _Layer(DynamicLayer):
    """One block's cache, in tensors that the caller owns. With a window it is a ring."""

    def __init__(
        self, start: torch.Tensor, window: int, tensors: tuple[torch.Tensor, ...], *, gathers: bool
    ) -> None:
        self.is_initialized = True
        self.is_sliding = window > 0
        self.start, self.window, self.tensors = start, window, tensors
        self._gathers = gathers
        self._length: Any = None
        self.returned: tuple[torch.Tensor, ...] = ()

    def update(self, *states: Any, **_: Any) -> Any:
        """Without `gathers` it returns the new states, and `attend` reads the cache."""
        self.returned = states = states[: len(self.tensors)]
        tokens, slots = states[0].size(2), self.tensors[0].size(2)
        every = torch.arange(tokens, device=states[0].device)
        is_valid = self.start * every.sum() == 0
        if not self.window:
            is_valid &= self.start + tokens <= slots
        torch._assert_async(is_valid, "a pass takes a whole prompt or one token, within the cache")
        kept = torch.sym_min(tokens, slots)
        newest = torch.arange(kept, device=every.device) + (tokens - kept)
        for cache, new in zip(self.tensors, states, strict=True):
            cache.index_copy_(2, (newest + self.start) % slots, new.index_select(2, newest))
        if not self._gathers:
            return states
        places = torch.arange(self.get_mask_sizes(tokens)[0], device=every.device)
        return tuple(
            torch.where(self.start > 0, cache[:, :, places % slots], new[:, :, places % tokens])
            for cache, new in zip(self.tensors, states, strict=True)
        )

    def get_seq_length(self) -> Any:
        return self.start

    def get_mask_sizes(self, query_length: Any) -> Any:
        """How many tokens `update` returns, and the position of the oldest."""
        if self._length is None:
            self._length = _live(self.start, query_length, self.window or 1 << 62)
        return self._length, self.start + query_length - self._length

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> Any:
        if key is not self.returned[0] or value is not self.returned[1]:
            raise ValueError("the model changes what its cache returns")
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.size(1) != key.size(1)}
        window = self.window

        def attended(*states: Any, **more: Any) -> tuple[torch.Tensor]:
            result = _attention(*states, **options, **more)
            return (result.transpose(1, 2).contiguous(),)

        def to_cache(query: Any, _key: Any, _value: Any, keys: Any, values: Any, start: Any) -> Any:
            count = _live(start, 1, keys.size(2))
            _check(count <= keys.size(2))
            return attended(query, keys.narrow(2, 0, count), values.narrow(2, 0, count))

        def within_window(*states: Any) -> Any:
            places = torch.arange(states[0].size(2), device=states[0].device)
            distance = places[:, None] - places
            return attended(*states, attn_mask=(distance >= 0) & (distance < window))

        def causally(*states: Any) -> Any:
            return attended(*states, is_causal=True)

        def to_prompt(*given: Any) -> Any:
            if not window:
                return causally(*given[:3])
            return _cond(given[0].size(2) > window, within_window, causally, given[:3])

        # A branch's operands may not be views of one tensor.
        states = tuple(
            one.clone(memory_format=torch.contiguous_format) for one in (query, key, value)
        )
        return _cond(self.start > 0, to_cache, to_prompt, (*states, *self.tensors, self.start))[0]


def _by_expert(rows: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Multiplies each expert's rows, which end at `offs`. An expert with none is not read."""
    ends = offs.long()
    firsts = torch.cat([ends.new_zeros(1), ends[:-1]])
    products = []
    for expert, count in enumerate((ends - firsts).tolist()):
        _check(count >= 0)
        own = torch.arange(count, device=rows.device) + firsts[expert]
        products.append(rows.index_select(0, own) @ weight[expert])
    return torch.cat(products).index_select(0, torch.arange(rows.size(0), device=rows.device))


@dataclass(frozen=True)
class Exported:
    """A piece with one output."""

    piece: Piece

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.piece(*tensors)[0]

    def parameters(self) -> Iterator[torch.Tensor]:
        return self.piece.parameters()

    def buffers(self) -> Iterator[torch.Tensor]:
        return self.piece.buffers()


class _Exporter:
    def __init__(self, anatomy: Anatomy, *, own_masks: bool) -> None:
        self._anatomy, self._own_masks = anatomy, own_masks
        self._layers: dict[int, _Layer] = {}  # by their windows

    def _cache_at(
        self, anatomy: Anatomy, start: torch.Tensor, tensors: tuple[torch.Tensor, ...]
    ) -> DynamicCache:
        cache = DynamicCache(config=anatomy.model.config)
        self._layers = {
            block.window: _Layer(start, block.window, tensors, gathers=self._own_masks)
            for block in anatomy.blocks
        }
        cache.layers = [self._layers[block.window] for block in anatomy.blocks]
        return cache

    def _attend(self, *given: Any) -> Any:
        return next(layer for layer in self._layers.values() if layer.returned).attend(*given)

    def _piece(
        self, forward: Callable[..., torch.Tensor], first: torch.Tensor, block: Block | None = None
    ) -> Piece:
        def untracked(*tensors: torch.Tensor) -> torch.Tensor:
            """Export's record of modules would not survive the exception that ends a layer."""
            with mock.patch.object(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl):
                return forward(*tensors)

        cache = parts.empty_cache(block, parts.BATCH, _CONTEXT)
        examples = (first, torch.tensor(0), *cache)
        free = [(0, 1), (), *[(0, 2)] * len(cache)]
        own = contextlib.nullcontext()
        with own if self._own_masks else scripted.attention_without_masks(self._attend):
            flat = FlatGraph(program.capture(self._anatomy.model, untracked, examples, free))
        if not all(map(program.is_free, value_of(flat.inputs[0]).shape[:2])):
            raise ValueError("its code fixes the batch size or the number of tokens")
        batch = batch_symbols([value_of(node) for node in flat.inputs if value_of(node).dim()])
        piece = Piece.of(flat, flat.slices([0])[0], examples, batch, parts.BATCH)
        names = parts.usual_names(self._anatomy.model)
        named = [
            replace(weight, name=names.get(weight.tensor, weight.name)) for weight in piece.weights
        ]
        return replace(piece, weights=named)

    def _later(self, index: int, block: Block | None = None) -> Piece:
        forward = parts.later(self._anatomy, index, self._cache_at)
        return self._piece(forward, parts.hidden_example(self._anatomy), block)

    def _blocks(self) -> Iterator[Layer]:
        blocks, names = self._anatomy.blocks, parts.usual_names(self._anatomy.model)
        by_kind: dict[int, tuple[Block, Piece]] = {}
        for index, block in enumerate(blocks):
            if not parts.owns_its_weights(block.path, block.module, names):
                piece = self._later(index, block)
            else:
                if block.kind not in by_kind:
                    by_kind[block.kind] = block, self._later(index, block)
                first, piece = by_kind[block.kind]
                own = (*block.module.named_parameters(), *block.module.named_buffers())
                piece = piece.with_weights(
                    {f"{first.path}.{name}": Weight(f"{block.path}.{name}", t) for name, t in own}
                )
            yield Layer(Exported(piece), {block.path: block.module}, block)

    def layers(self) -> list[Layer]:
        anatomy = self._anatomy
        with scripted.branches_kept(anatomy.model, _by_expert):
            first = self._piece(
                parts.embedding(anatomy, self._cache_at), parts.ids_example(anatomy)
            )
            with parts.dense_head(anatomy):
                head = self._later(len(anatomy.blocks))
            blocks = list(self._blocks())
        return [
            Layer(Exported(first), anatomy.before),
            *blocks,
            Layer(Exported(head), anatomy.after),
        ]


def export_layers(anatomy: Anatomy, *, own_masks: bool) -> list[Layer]:
    """With `own_masks` the model's attention runs as it is, on masks that the model makes."""
    return _Exporter(anatomy, own_masks=own_masks).layers()
