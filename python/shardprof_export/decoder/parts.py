"""A decoder's layers as functions: the embedding, each block, and the head.

Each runs the model's own `forward`, with the other blocks left out. So a layer makes its own mask
and rotary table from the position, and only the hidden state passes from one to the next.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from transformers import DynamicCache

from shardprof_export.decoder.anatomy import Anatomy, Block, Replacement, logits_of, replacing
from shardprof_export.weights import Holder

# Not 1, for which models take shortcuts, and unlike the sizes that the export is checked at.
BATCH = 3
TOKENS = 7

CacheAt = Callable[[Anatomy, torch.Tensor, tuple[torch.Tensor, ...]], DynamicCache]
"""Makes the cache for a pass from that position, in which one block writes to those tensors."""


class Captured(Holder, Protocol):
    """A layer as a runtime holds it. It takes its input, a position and its cache."""

    def __call__(self, *tensors: torch.Tensor) -> Any: ...


@dataclass(frozen=True)
class Layer:
    captured: Captured
    modules: dict[str, torch.nn.Module]
    """The outermost ones that run in it, by path."""
    block: Block | None = None


def empty_cache(block: Block | None, batch: int, context: int) -> tuple[torch.Tensor, ...]:
    if block is None:
        return ()
    slots = min(context, block.window or context)
    return tuple(like.new_zeros(batch, like.size(1), slots, like.size(3)) for like in block.cache)


def usual_names(model: torch.nn.Module) -> dict[torch.Tensor, str]:
    """A tied weight has its first name in every layer, by which a stage can keep one copy."""
    return {weight: name for name, weight in model.named_parameters()}


def owns_its_weights(path: str, module: torch.nn.Module, names: dict[torch.Tensor, str]) -> bool:
    return all(names[weight].startswith(f"{path}.") for weight in module.parameters())


def ids_example(anatomy: Anatomy) -> torch.Tensor:
    return torch.ones(BATCH, TOKENS, dtype=torch.int64, device=anatomy.hidden.device)


def hidden_example(anatomy: Anatomy) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    width = anatomy.hidden.size(-1)
    return torch.randn(BATCH, TOKENS, width, generator=generator).to(anatomy.hidden)


class _Reached(BaseException):
    """Ends the model's `forward` with a layer's output. No handler of the model's may catch it."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


def _stop_with(hidden: torch.Tensor) -> NoReturn:
    raise _Reached(hidden)


def _until_reached(
    anatomy: Anatomy,
    replacements: dict[int, Replacement],
    cache: DynamicCache,
    start: torch.Tensor,
    **given: torch.Tensor,
) -> torch.Tensor:
    try:
        with replacing(anatomy, replacements):
            return logits_of(anatomy.model, cache, start, **given)
    except _Reached as reached:
        return reached.hidden


def embedding(anatomy: Anatomy, cache_at: CacheAt) -> Callable[..., torch.Tensor]:
    def forward(ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        stop: dict[int, Replacement] = {0: lambda _, entering: _stop_with(entering)}
        return _until_reached(anatomy, stop, cache_at(anatomy, start, ()), start, input_ids=ids)

    return forward


def later(anatomy: Anatomy, index: int, cache_at: CacheAt) -> Callable[..., torch.Tensor]:
    """The block with that index, or after the last one the head."""
    embedded: Any = anatomy.model.get_input_embeddings()
    embedded_width, width = embedded.weight.size(1), anatomy.hidden.size(-1)

    def forward(hidden: torch.Tensor, start: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        replacements: dict[int, Replacement] = dict.fromkeys(range(index), lambda *_: hidden)
        if index < len(anatomy.blocks):
            replacements[index] = lambda run, _: _stop_with(run(hidden))
        # Only its shape is used.
        like = hidden if embedded_width == width else hidden[..., :1].expand(-1, -1, embedded_width)
        cache = cache_at(anatomy, start, tensors)
        return _until_reached(anatomy, replacements, cache, start, inputs_embeds=like)

    return forward


def dense_head(anatomy: Anatomy) -> contextlib.AbstractContextManager[object]:
    """PyTorch multiplies the last token's slice as a matrix only if the weight takes gradients, as
    the model's own does. Otherwise it copies the weight in 16 bits, and takes 70 times as long."""

    def densely(_: object, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return (given[0].clone(memory_format=torch.contiguous_format), *given[1:])

    output: Any = anatomy.model.get_output_embeddings()
    return output.register_forward_pre_hook(densely) if output else contextlib.nullcontext()
