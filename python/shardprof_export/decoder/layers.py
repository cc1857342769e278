"""Traces a decoder's layers: the embedding, each block, and the head.

Each trace runs the model's own `forward`, with the other blocks left out. So a layer makes its own
mask and rotary table from the position, and only the hidden state passes from one to the next.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from shardprof_export import torchscript, trace
from shardprof_export.decoder import scripted
from shardprof_export.decoder.anatomy import Anatomy, Block, Replacement, logits_of, replacing

# Not 1, for which models take shortcuts, and unlike the sizes that the export is checked at.
_BATCH = 3
_TOKENS = 7


@dataclass(frozen=True)
class Layer:
    script: torch.jit.ScriptModule
    modules: dict[str, torch.nn.Module]
    """The outermost ones that run in it, by path."""
    block: Block | None = None

    def empty_cache(self, batch: int, context: int) -> tuple[torch.Tensor, ...]:
        return _empty_cache(self.block, batch, context)


def _empty_cache(block: Block | None, batch: int, context: int) -> tuple[torch.Tensor, ...]:
    if block is None:
        return ()
    slots = min(context, block.window or context)
    return tuple(like.new_zeros(batch, like.size(1), slots, like.size(3)) for like in block.cache)


class _Reached(BaseException):
    """Ends the model's `forward` with a layer's output. No handler of the model's may catch it."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


def _stop_with(hidden: torch.Tensor) -> NoReturn:
    raise _Reached(hidden)


class _Holder(torch.nn.Module):
    """Holds a part of the model under the model's own names."""

    def at(self, path: str) -> tuple[torch.nn.Module, str]:
        """The module that is to have the path's last name, and that name."""
        *parents, name = path.split(".")
        holder: torch.nn.Module = self
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, _Holder())
            holder = holder.get_submodule(parent)
        return holder, name


def usual_names(model: torch.nn.Module) -> dict[torch.Tensor, str]:
    """A tied weight has its first name in every layer, by which a stage can keep one copy."""
    return {weight: name for name, weight in model.named_parameters()}


def _holding(model: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> _Holder:
    names = usual_names(model)
    root = _Holder()
    for path, module in modules.items():
        if all(names[weight].startswith(f"{path}.") for weight in module.parameters()):
            holder, name = root.at(path)
            holder.add_module(name, module)
            continue
        for weight in module.parameters():
            holder, name = root.at(names[weight])
            holder.register_parameter(name, weight)
    return root.eval()


def _drop_unused_work(script: torch.jit.ScriptModule, width: int) -> None:
    """A model may read the width of its states off its embeddings, which keeps those alive."""
    graph: Any = script.graph
    for node in graph.findAllNodes("aten::size", recurse=False):
        tensor, *dim = node.inputs()
        sizes = tensor.type().sizes()
        if dim and sizes == [_BATCH, _TOKENS, width] and dim[0].toIValue() in {-1, 2}:
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insertConstant(width))
    torch._C._jit_pass_dce(graph)


def _trace(
    anatomy: Anatomy,
    modules: dict[str, torch.nn.Module],
    forward: Callable[..., torch.Tensor],
    first: torch.Tensor,
    block: Block | None = None,
) -> Layer:
    def until_reached(*tensors: torch.Tensor) -> torch.Tensor:
        try:
            return forward(*tensors)
        except _Reached as reached:
            return reached.hidden

    root = _holding(anatomy.model, modules)
    examples = (first, torch.tensor(0), *_empty_cache(block, _BATCH, _TOKENS))
    names = ("hidden" if first.is_floating_point() else "input_ids", "start", "keys", "values")
    root.forward = trace.with_arguments(until_reached, names[: len(examples)])
    script = torchscript.trace(root, examples, check_trace=False, _store_inputs=False)
    _drop_unused_work(script, anatomy.hidden.size(-1))
    return Layer(script, modules, block)


def _embedding(anatomy: Anatomy) -> Layer:
    def forward(ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        with replacing(anatomy, {0: lambda _, entering: _stop_with(entering)}):
            cache = scripted.cache_at(anatomy, start, ())
            return logits_of(anatomy.model, cache, start, input_ids=ids)

    ids = torch.ones(_BATCH, _TOKENS, dtype=torch.int64, device=anatomy.hidden.device)
    return _trace(anatomy, anatomy.before, forward, ids)


def _later_layer(anatomy: Anatomy, index: int) -> Layer:
    """The block with that index, or after the last one the head."""
    block = anatomy.blocks[index] if index < len(anatomy.blocks) else None
    embedded: Any = anatomy.model.get_input_embeddings()
    embedded_width, width = embedded.weight.size(1), anatomy.hidden.size(-1)

    def forward(hidden: torch.Tensor, start: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        replacements: dict[int, Replacement] = dict.fromkeys(range(index), lambda *_: hidden)
        if block is not None:
            replacements[index] = lambda run, _: _stop_with(run(hidden))
        # Only its shape is used.
        like = hidden if embedded_width == width else hidden[..., :1].expand(-1, -1, embedded_width)
        with replacing(anatomy, replacements):
            cache = scripted.cache_at(anatomy, start, tensors)
            return logits_of(anatomy.model, cache, start, inputs_embeds=like)

    generator = torch.Generator().manual_seed(index)
    example = torch.randn(_BATCH, _TOKENS, width, generator=generator).to(anatomy.hidden)
    modules = anatomy.after if block is None else {block.path: block.module}
    return _trace(anatomy, modules, forward, example, block)


def trace_layers(anatomy: Anatomy, *, own_masks: bool) -> list[Layer]:
    """With `own_masks` the model's attention runs as it is, on masks that the model makes."""

    def attention(window: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if own_masks else scripted.attention_without_masks(window)

    with trace.saveable(), scripted.branches_kept(anatomy.model):
        with attention(0):
            layers = [_embedding(anatomy)]
        for index, window in enumerate([*(block.window for block in anatomy.blocks), 0]):
            with attention(window):
                layers.append(_later_layer(anatomy, index))
    return layers
