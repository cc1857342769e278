"""Traces a decoder's layers to TorchScript. Blocks of one kind share a trace."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module

from shardprof_export import torchscript, trace
from shardprof_export.decoder import parts, scripted
from shardprof_export.decoder.anatomy import Anatomy, Block
from shardprof_export.decoder.parts import Layer, owns_its_weights, usual_names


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


def _holding(model: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> _Holder:
    names = usual_names(model)
    root = _Holder()
    for path, module in modules.items():
        if owns_its_weights(path, module, names):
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
        if dim and sizes == [parts.BATCH, parts.TOKENS, width] and dim[0].toIValue() in {-1, 2}:
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insertConstant(width))
    torch._C._jit_pass_dce(graph)


def _trace(
    root: torch.nn.Module,
    forward: Callable[..., torch.Tensor],
    first: torch.Tensor,
    block: Block | None = None,
) -> torch.jit.ScriptModule:
    examples = (first, torch.tensor(0), *parts.empty_cache(block, parts.BATCH, parts.TOKENS))
    names = ("hidden" if first.is_floating_point() else "input_ids", "start", "keys", "values")

    def run(*given: torch.Tensor) -> torch.Tensor:
        return forward(*given)  # which may be a module, and must not be adopted

    root.forward = trace.with_arguments(run, names[: len(examples)])
    script: torch.jit.ScriptModule = torchscript.trace(
        root, examples, check_trace=False, _store_inputs=False
    )
    return script


def _embedding(anatomy: Anatomy) -> Layer:
    forward = parts.embedding(anatomy, scripted.cache_at)
    script = _trace(_holding(anatomy.model, anatomy.before), forward, parts.ids_example(anatomy))
    _drop_unused_work(script, anatomy.hidden.size(-1))
    return Layer(script, anatomy.before)


def _trace_later(anatomy: Anatomy, index: int, root: torch.nn.Module) -> torch.jit.ScriptModule:
    """The block with that index, or after the last one the head. `root` holds its weights."""
    block = anatomy.blocks[index] if index < len(anatomy.blocks) else None
    forward = parts.later(anatomy, index, scripted.cache_at)
    script = _trace(root, forward, parts.hidden_example(anatomy), block)
    _drop_unused_work(script, anatomy.hidden.size(-1))
    return script


def _head(anatomy: Anatomy) -> Layer:
    with parts.dense_head(anatomy):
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
    script = _trace(root.eval(), inner, parts.hidden_example(anatomy), block)
    return Layer(script, {block.path: block.module}, block)


def trace_layers(anatomy: Anatomy, *, own_masks: bool) -> list[Layer]:
    """With `own_masks` the model's attention runs as it is, on masks that the model makes."""

    def attention(window: int) -> contextlib.AbstractContextManager[None]:
        if own_masks:
            return contextlib.nullcontext()
        return scripted.attention_without_masks(scripted.attending(window))

    model, names = anatomy.model, usual_names(anatomy.model)
    by_kind: dict[int, torch.jit.ScriptModule] = {}

    def block_layer(index: int, block: Block) -> Layer:
        modules = {block.path: block.module}
        if not owns_its_weights(block.path, block.module, names):
            return Layer(_trace_later(anatomy, index, _holding(model, modules)), modules, block)
        if block.kind not in by_kind:
            by_kind[block.kind] = _trace_later(anatomy, index, _with_contents_of(block.module))
        return _under_its_name(anatomy, block, _with_weights_of(by_kind[block.kind], block.module))

    with trace.saveable(), scripted.branches_kept(model, scripted.by_expert):
        with attention(0):
            first, head = _embedding(anatomy), _head(anatomy)
        blocks = []
        for index, block in enumerate(anatomy.blocks):
            with attention(block.window):
                blocks.append(block_layer(index, block))
    return [first, *blocks, head]
