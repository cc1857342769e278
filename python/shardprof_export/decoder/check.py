"""Checks a decoder's layers against the logits of the model itself."""

from collections.abc import Collection

import torch
from torch.jit._fuser import optimized_execution
from transformers import DynamicCache

from shardprof_export import convert
from shardprof_export.decoder import scripted
from shardprof_export.decoder.anatomy import Anatomy, logits_of, positions_of, replacing
from shardprof_export.decoder.parts import Layer, empty_cache
from shardprof_export.model import SEED

_STEPS = 3


def vocabulary_of(anatomy: Anatomy) -> int:
    """The ids that the model takes."""
    return int(anatomy.model.config.get_text_config(decoder=True).vocab_size)


def _first_difference(
    anatomy: Anatomy,
    layers: list[Layer],
    batch: int,
    prompt: int,
    steps: int,
    blocks: Collection[int],
) -> str:
    """Over a prompt and the tokens after it, with only those blocks. Empty if there is none."""
    model = anatomy.model
    context = min(prompt + steps, positions_of(model.config) or prompt + steps)
    prompt = min(prompt, context - 1)
    generator = torch.Generator().manual_seed(SEED)
    ids = torch.randint(vocabulary_of(anatomy), (batch, context), generator=generator)
    ids = ids.to(model.device)
    chain = [layers[0], *(layers[1 + index] for index in sorted(blocks)), layers[-1]]
    caches = [empty_cache(layer.block, batch, context) for layer in chain]
    own_cache = DynamicCache(config=model.config)
    left_out = {i: lambda _, hidden: hidden for i in range(len(anatomy.blocks)) if i not in blocks}
    for end in range(prompt, context + 1):
        start = 0 if end == prompt else end - 1
        with replacing(anatomy, left_out):
            expected = logits_of(model, own_cache, start, input_ids=ids[:, start:end])
        actual = ids[:, start:end]
        for layer, cache in zip(chain, caches, strict=True):
            actual = layer.captured(actual, torch.tensor(start), *cache)
        if not expected.isfinite().any():
            return f"the model's own logits are not finite in {model.dtype}; try --dtype float32"
        if not convert.is_close(actual, expected, convert.tolerance_for({model.dtype})):
            gap = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
            return f"at token {end} its logits would be off by {float(gap):.2g}"
    return ""


def _turning_points(anatomy: Anatomy) -> set[int]:
    """The lengths beyond which the model computes differently."""
    config = anatomy.model.config.get_text_config(decoder=True)
    lengths = {block.window for block in anatomy.blocks}
    lengths |= {scripted.short_context_of(part) for part in anatomy.model.modules()}
    lengths.add(getattr(config, "window_size", 0))
    return {n for n in lengths if isinstance(n, int) and 0 < n < (positions_of(config) or n + 1)}


def find_difference(anatomy: Anatomy, layers: list[Layer]) -> str:
    """Empty if there is none.

    Every layer runs on one short prompt. The others, at and beyond each window too, would take a
    large model minutes, so both sides run them with one block of each kind.
    """
    # With the first two, since some models alternate in ways that only long prompts show.
    kinds = {min(1, len(anatomy.blocks) - 1), *(block.kind for block in anatomy.blocks)}
    every = range(len(anatomy.blocks))
    cases: list[tuple[int, int, int, Collection[int]]] = [(2, 5, 1, every), (1, 12, _STEPS, kinds)]
    for length in sorted(_turning_points(anatomy)):
        prompts = (max(length - 1, 1), length + length // 4 + 2)
        cases += [(1, prompt, _STEPS, kinds) for prompt in prompts]
    with optimized_execution(False):
        return next(filter(None, (_first_difference(anatomy, layers, *case) for case in cases)), "")
