"""Traces a decoder's layers: the embedding, each block, and the head.

Each trace runs the model's own `forward`, with the other blocks left out. So a layer makes its own
mask and rotary table from the position, and only the hidden state passes from one to the next.
Blocks of one kind share a trace.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.jit._recursive import wrap_cpp_module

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


def _owns_its_weights(path: str, module: torch.nn.Module, names: dict[torch.Tensor, str]) -> bool:
    return all(names[weight].startswith(f"{path}.") for weight in module.parameters())


def _holding(model: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> _Holder:
    names = usual_names(model)
    root = _Holder()
    for path, module in modules.items():
        if _owns_its_weights(path, module, names):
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
    root: torch.nn.Module,
    forward: Callable[..., torch.Tensor],
    first: torch.Tensor,
    block: Block | None = None,
) -> torch.jit.ScriptModule:
    def until_reached(*tensors: torch.Tensor) -> torch.Tensor:
        try:
            return forward(*tensors)
        except _Reached as reached:
            return reached.hidden

    examples = (first, torch.tensor(0), *_empty_cache(block, _BATCH, _TOKENS))
    names = ("hidden" if first.is_floating_point() else "input_ids", "start", "keys", "values")
    root.forward = trace.with_arguments(until_reached, names[: len(examples)])
    script: torch.jit.ScriptModule = torchscript.trace(
        root, examples, check_trace=False, _store_inputs=False
    )
    return script


def _hidden_example(anatomy: Anatomy) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    width = anatomy.hidden.size(-1)
    return torch.randn(_BATCH, _TOKENS, width, generator=generator).to(anatomy.hidden)


def _embedding(anatomy: Anatomy) -> Layer:
    def forward(ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        with replacing(anatomy, {0: lambda _, entering: _stop_with(entering)}):
            cache = scripted.cache_at(anatomy, start, ())
            return logits_of(anatomy.model, cache, start, input_ids=ids)

    ids = torch.ones(_BATCH, _TOKENS, dtype=torch.int64, device=anatomy.hidden.device)
    script = _trace(_holding(anatomy.model, anatomy.before), forward, ids)
    _drop_unused_work(script, anatomy.hidden.size(-1))
    return Layer(script, anatomy.before)


def _trace_later(anatomy: Anatomy, index: int, root: torch.nn.Module) -> torch.jit.ScriptModule:
    """The block with that index, or after the last one the head. `root` holds its weights."""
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

    script = _trace(root, forward, _hidden_example(anatomy), block)
    _drop_unused_work(script, width)
    return script


def _head(anatomy: Anatomy) -> Layer:
    """PyTorch multiplies the last token's slice as a matrix only if the weight takes gradients, as
    the model's own does. Otherwise it copies the weight in 16 bits, and takes 70 times as long."""

    def densely(_: object, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return (given[0].clone(memory_format=torch.contiguous_format), *given[1:])

    output: Any = anatomy.model.get_output_embeddings()
    with output.register_forward_pre_hook(densely) if output else contextlib.nullcontext():
        root = _holding(anatomy.model, anatomy.after)
        return Layer(_trace_later(anatomy, len(anatomy.blocks), root), anatomy.after)


def _with_contents_of(block: torch.nn.Module) -> _Holder:
    root = _Holder()
    root._modules.update(block._modules)
    root._parameters.update(block._parameters)
    root._buffers.update(block._buffers)
    return root.eval()


def _with_weights_of(script: torch.jit.ScriptModule, block: torch.nn.Module) -> torch.nn.Module:
    """A copy of the trace of a block of the same kind."""
    with contextlib.ExitStack() as stack:
        for tensor in (*script.parameters(), *script.buffers()):
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.new_empty(0)  # or it would be copied too
        twin: torch.nn.Module = wrap_cpp_module(copy.deepcopy(script._c))
    for named in (block.named_parameters, block.named_buffers):
        for path, tensor in named(remove_duplicate=False):
            *parents, name = path.split(".")
            setattr(functools.reduce(getattr, parents, twin), name, tensor)
    return twin


def _under_its_name(anatomy: Anatomy, block: Block, inner: torch.nn.Module) -> Layer:
    root = _Holder()
    holder, name = root.at(block.path)
    holder.add_module(name, inner)
    script = _trace(root.eval(), inner, _hidden_example(anatomy), block)
    return Layer(script, {block.path: block.module}, block)


def trace_layers(anatomy: Anatomy, *, own_masks: bool) -> list[Layer]:
    """With `own_masks` the model's attention runs as it is, on masks that the model makes."""

    def attention(window: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if own_masks else scripted.attention_without_masks(window)

    model, names = anatomy.model, usual_names(anatomy.model)
    by_kind: dict[int, torch.jit.ScriptModule] = {}

    def block_layer(index: int, block: Block) -> Layer:
        modules = {block.path: block.module}
        if not _owns_its_weights(block.path, block.module, names):
            return Layer(_trace_later(anatomy, index, _holding(model, modules)), modules, block)
        if block.kind not in by_kind:
            by_kind[block.kind] = _trace_later(anatomy, index, _with_contents_of(block.module))
        return _under_its_name(anatomy, block, _with_weights_of(by_kind[block.kind], block.module))

    with trace.saveable(), scripted.branches_kept(model):
        with attention(0):
            first, head = _embedding(anatomy), _head(anatomy)
        blocks = []
        for index, block in enumerate(anatomy.blocks):
            with attention(block.window):
                blocks.append(block_layer(index, block))
    return [first, *blocks, head]
