"""Finds a decoder's blocks and caches, and runs a part of it through the model's own `forward`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shardprof_export.decoder import likeness
from shardprof_export.errors import UntraceableError, UsageError, does_not_generate
from shardprof_export.options import Options

_PROBE_TOKENS = 2


@dataclass(frozen=True)
class Block:
    path: str
    module: torch.nn.Module
    cache: tuple[torch.Tensor, torch.Tensor]
    """Examples of its keys and values, as [batch, heads, tokens, width]."""
    window: int
    """The tokens that it attends to and keeps; 0 for all."""
    extra_outputs: int | None
    """How many values follow the hidden state in the tuple that it returns, if it returns one."""
    kind: int
    """The index of the first block that differs from it only in its weights."""


@dataclass(frozen=True)
class Anatomy:
    model: PreTrainedModel
    before: dict[str, torch.nn.Module]
    """The outermost modules with parameters that run before the first block, by path."""
    blocks: list[Block]
    after: dict[str, torch.nn.Module]
    hidden: torch.Tensor
    """An example of what enters a block."""


def positions_of(config: PreTrainedConfig) -> int:
    """The longest context that the model is made for; 0 if it names none."""
    text = config.get_text_config(decoder=True)
    keys = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    found = (getattr(text, key, None) for key in keys)
    return next((value for value in found if isinstance(value, int) and value > 0), 0)


def cannot_export(name: str, cause: str) -> UntraceableError:
    return UntraceableError(f"{name} cannot be exported for generation: {cause}")


def _cache_argument(kind: type[PreTrainedModel]) -> str:
    """Releases of transformers differ in its name. It is empty if the model takes no cache."""
    parameters = inspect.signature(kind.forward).parameters
    return next((name for name in ("past_key_values", "cache") if name in parameters), "")


def refuse_unsuitable(name: str, kind: type[PreTrainedModel], config: PreTrainedConfig) -> None:
    if not kind.can_generate():
        raise does_not_generate(name, f"a {kind.__name__}")
    if getattr(config, "is_encoder_decoder", False):
        raise cannot_export(name, "it has an encoder")
    types = set(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())
    others = ", ".join(sorted(types - {"full_attention", "sliding_attention"}))
    # Newer releases of transformers have no such mark, and name those layers in `layer_types`.
    is_stateful = getattr(kind, "_is_stateful", False)
    if is_stateful or not _cache_argument(kind):
        raise cannot_export(
            name,
            f"it has state-space or recurrent layers{f' ({others})' if others else ''}, whose "
            "state is no cache of keys and values",
        )
    if others:
        raise cannot_export(name, f"it has {others} layers, whose state is not supported")


def vet(name: str, options: Options, kind: type[PreTrainedModel], config: PreTrainedConfig) -> None:
    """Refuses what it can before any weights are loaded."""
    if not (options.runtime == "eager" and kind.can_generate()):
        refuse_unsuitable(name, kind, config)
    positions = positions_of(config)
    if 0 < positions < options.context:
        raise UsageError(
            f"a context of {options.context} tokens is beyond the {positions} positions of {name}; "
            "lower -p, -n or -c"
        )


def logits_of(
    model: PreTrainedModel, cache: DynamicCache, start: torch.Tensor | int, **given: torch.Tensor
) -> torch.Tensor:
    """Those of the last token. `given` is either `input_ids` or `inputs_embeds`."""
    (tokens,) = given.values()
    optional = {
        "position_ids": (torch.arange(tokens.shape[1], device=tokens.device) + start)[None],
        "logits_to_keep": 1,
    }
    accepted = inspect.signature(model.forward).parameters
    arguments = {key: value for key, value in optional.items() if key in accepted}
    caching = {_cache_argument(type(model)): cache, "use_cache": True}
    logits: torch.Tensor = model(**given, **arguments, **caching).logits
    return logits[:, -1]


@dataclass(frozen=True)
class _Call:
    path: str
    module: torch.nn.Module
    began: int
    ended: int
    first_input: object
    output: object


def _calls_during(model: torch.nn.Module, run: Callable[[], object]) -> list[_Call]:
    """In the order in which they began."""
    calls: list[_Call] = []
    open_calls: list[int] = []
    clock = iter(range(1 << 62))
    with contextlib.ExitStack() as hooks:
        for path, part in model.named_modules():

            def leave(module: Any, args: Any, kwargs: Any, output: Any, path: str = path) -> None:
                first = args[0] if args else kwargs.get("hidden_states")
                calls.append(_Call(path, module, open_calls.pop(), next(clock), first, output))

            enter = part.register_forward_pre_hook(lambda *_: open_calls.append(next(clock)))
            hooks.enter_context(enter)
            hooks.enter_context(part.register_forward_hook(leave, with_kwargs=True))
        run()
    return sorted(calls, key=lambda call: call.began)


def _outermost(calls: list[_Call]) -> dict[str, torch.nn.Module]:
    found: dict[str, torch.nn.Module] = {}
    for call in calls:
        is_within = any(call.path.startswith(f"{path}.") for path in found)
        if not is_within and next(call.module.parameters(), None) is not None:
            found[call.path] = call.module
    return found


def _block_calls(model: PreTrainedModel, calls: list[_Call], count: int) -> list[_Call]:
    for members in model.modules():
        if isinstance(members, torch.nn.ModuleList) and len(members) == count:
            own = [call for call in calls if call.module in members]
            if [call.module for call in own] == list(members):
                return own
    return []


def examine(name: str, model: PreTrainedModel) -> Anatomy:
    """By two short passes."""
    cache = DynamicCache(config=model.config)
    ids = torch.ones(1, _PROBE_TOKENS, dtype=torch.int64, device=model.device)
    calls = _calls_during(model, lambda: logits_of(model, cache, 0, input_ids=ids))
    block_calls = _block_calls(model, calls, len(cache.layers))
    if not block_calls or not isinstance(hidden := block_calls[0].first_input, torch.Tensor):
        raise cannot_export(name, "it has no list of blocks that each keep one cache")
    behaviours = likeness.behaviours(
        [call.module for call in block_calls],
        lambda: logits_of(model, DynamicCache(config=model.config), 0, input_ids=ids),
    )
    blocks: list[Block] = []
    kinds: dict[object, int] = {}
    for call, layer, behaviour in zip(block_calls, cache.layers, behaviours, strict=True):
        keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
        if type(layer) not in {DynamicLayer, DynamicSlidingWindowLayer} or not (
            isinstance(keys, torch.Tensor) and isinstance(values, torch.Tensor) and keys.dim() == 4
        ):
            raise cannot_export(name, f"{call.path} keeps no plain cache of keys and values")
        window = getattr(layer, "sliding_window", 0)
        if window >= (positions_of(model.config) or window + 1):
            window = 0
        extra = len(call.output) - 1 if isinstance(call.output, tuple) else None
        kind = kinds.setdefault((behaviour, window), len(blocks))
        blocks.append(Block(call.path, call.module, (keys, values), window, extra, kind))
    return Anatomy(
        model,
        _outermost([call for call in calls if call.ended < block_calls[0].began]),
        blocks,
        _outermost([call for call in calls if call.began > block_calls[-1].ended]),
        hidden,
    )


Replacement = Callable[[Callable[[torch.Tensor], torch.Tensor], torch.Tensor], torch.Tensor]
"""Gives a block's hidden state, from a function that runs the block and from what enters it."""


def _replaced(block: Block, replacement: Replacement) -> Callable[..., object]:
    original = block.module.forward

    def forward(*args: Any, **kwargs: Any) -> object:
        def run(hidden: torch.Tensor) -> torch.Tensor:
            output = original(hidden, *args[1:], **kwargs)
            result: torch.Tensor = output if block.extra_outputs is None else output[0]
            return result

        result = replacement(run, args[0] if args else kwargs.pop("hidden_states"))
        return result if block.extra_outputs is None else (result, *[None] * block.extra_outputs)

    return forward


@contextlib.contextmanager
def replacing(anatomy: Anatomy, replacements: Mapping[int, Replacement]) -> Iterator[None]:
    """The model makes each block's masks and positions as ever, but these take its place."""
    with contextlib.ExitStack() as stack:
        for index, replacement in replacements.items():
            block = anatomy.blocks[index]
            stack.enter_context(
                mock.patch.object(block.module, "forward", _replaced(block, replacement))
            )
        yield
