"""Traces a model to TorchScript, keeping its modules' true names."""

import contextlib
import inspect
import keyword
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._jit_internal import _qualified_name
from torch.utils._pytree import tree_map_only

from shardprof_export import dataflow, outputs, torchscript
from shardprof_export.errors import ExportError, warn
from shardprof_export.model import Model

# Not 1, for which models and broadcasting can take a path that is wrong for other sizes.
BATCH_SIZE = 2

_T = TypeVar("_T")
_UNLOADABLE = re.compile(r"[^\w.]|(?<=\.)(?=\d)", re.ASCII)


class _Exported(torch.nn.Module):
    """Has the model's contents and the `forward` that the file should have.

    It adopts the model's children: holding the model itself would prefix every name.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        # named_children() and its kin would leave out the second name of anything shared.
        self._modules.update(model.module._modules.items())
        self._parameters.update(model.module._parameters.items())
        self._buffers.update(model.module._buffers.items())

        def forward(*tensors: torch.Tensor) -> outputs.Plain:
            result = outputs.plain(model.run(*tensors))
            if not any(outputs.leaves(result)):
                raise ExportError(
                    f"{model.name} returns no tensor; make it return one, or a tuple, list or "
                    "dict of them"
                )
            return result

        self.forward = with_arguments(forward, [item.name for item in model.inputs])


def with_arguments(forward: Callable[..., _T], names: Sequence[str]) -> Callable[..., _T]:
    """Gives it the signature after which the tracer names the graph's inputs."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    forward.__dict__["__signature__"] = inspect.Signature(
        [inspect.Parameter(_argument_name(name, index), kind) for index, name in enumerate(names)]
    )
    return forward


def _argument_name(name: str, index: int) -> str:
    """The key of a dict may be any text."""
    is_usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_usable and name != "self" else f"input_{index}_"


def named_like(base: type[_T], qualified_name: str) -> type[_T]:
    """A subclass of `base` that TorchScript records under that name, which the splitter reads."""
    module, _, name = qualified_name.rpartition(".")
    return type(name, (base,), {"__module__": module or base.__module__})


def _loadable_name(kind: type, *args: Any, **kwargs: Any) -> str:
    """A file cannot be loaded if a class's module has a name such as `3f9a` or `my-model`."""
    return _UNLOADABLE.sub("_", _qualified_name(kind, *args, **kwargs))


def _apply_inline(function: Any, /, *args: object, **kwargs: object) -> object:
    """Runs an autograd.Function's forward as plain operators: a call to Python cannot be saved."""
    if function.setup_context is torch.autograd.Function.setup_context:
        context: Any = torch.autograd.function.FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        args = (context, *args)
    with torch.no_grad():
        return function.forward(*args, **kwargs)


def _to_cpu(x: torch.Tensor) -> torch.Tensor:
    return x.cpu()


class _KeepMovesToCpu(torch.overrides.TorchFunctionMode):
    """A trace records `.cpu()` as it does a move to wherever another tensor is, which follows the
    model to a GPU. Scripted code keeps the two apart."""

    def __init__(self) -> None:
        super().__init__()
        self._to_cpu = torchscript.script(_to_cpu)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # A torch.device may have been read from a tensor, but a name was written by the author.
        target = [*args[1:2], kwargs.get("device")][0]
        names_cpu = func is torch.Tensor.to and isinstance(target, str) and target == "cpu"
        result = func(*args, **kwargs)
        return self._to_cpu(result) if func is torch.Tensor.cpu or names_cpu else result


class _KeepNoGrad(torch.overrides.TorchFunctionMode):
    """A trace does not record `torch.no_grad()`, so what is used under it is detached."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_attribute = getattr(func, "__name__", "") in {"__get__", "__set__", "requires_grad_"}
        if torch.is_grad_enabled() or is_attribute:
            return func(*args, **kwargs)
        originals: dict[int, torch.Tensor] = {}

        def detached(tensor: torch.Tensor) -> torch.Tensor:
            alias = tensor.detach() if tensor.requires_grad else tensor
            originals[id(alias)] = tensor
            return alias

        args, kwargs = tree_map_only(torch.Tensor, detached, (args, kwargs))
        result = func(*args, **kwargs)
        # An operator that returns its argument leaves it in the graph.
        return originals.get(id(result), result)


@contextlib.contextmanager
def with_empty_graph() -> Iterator[None]:
    """Meanwhile autograd builds its graph, but saves no tensors in it."""
    saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda kept: kept)
    with torch.enable_grad(), saving_nothing:
        yield


@contextlib.contextmanager
def _as_in_training() -> Iterator[None]:
    with with_empty_graph(), _KeepNoGrad():
        yield


@contextlib.contextmanager
def _hooks_within(module: torch.nn.Module) -> Iterator[None]:
    """The tracer enters a module only for `forward`, so its hooks would count as its caller's."""
    with_hooks: Callable[..., object] = module._call_impl

    def call(*args: object, **kwargs: object) -> object:
        state: Any = torch._C._get_tracing_state()
        name = (torch.jit._trace._trace_module_map or {}).get(module)
        if state is None or name is None:
            return with_hooks(*args, **kwargs)
        state.push_scope(name)
        try:
            return with_hooks(*args, **kwargs)
        finally:
            state.pop_scope()

    with (
        mock.patch.object(module, "_call_impl", call),
        mock.patch.object(module, "_slow_forward", module.forward),
    ):
        yield


@contextlib.contextmanager
def saveable() -> Iterator[None]:
    """What is traced meanwhile can be saved, and loaded without Python."""
    inline: Any = classmethod(_apply_inline)
    with (
        mock.patch("torch._jit_internal._qualified_name", _loadable_name),
        # `Function.apply` calls this one, also through a name that was bound to it earlier.
        mock.patch.object(torch.autograd.function._SingleLevelFunction, "apply", inline),
    ):
        yield


@contextlib.contextmanager
def _cuttable(module: torch.nn.Module) -> Iterator[None]:
    """Steers the libraries away from what would spoil the file or its cuts."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(saveable())
        stack.enter_context(_KeepMovesToCpu())
        # The fast path runs a whole nn.TransformerEncoderLayer as one operator.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        # Whatever the source, since a user's own model may be built on transformers.
        if "transformers.masking_utils" in sys.modules:
            from shardprof_export.hf import masks  # noqa: PLC0415

            stack.enter_context(masks.only_from_inputs(module))
        for part in module.modules():
            has_hooks = part._forward_pre_hooks or part._forward_hooks
            if has_hooks and not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(_hooks_within(part))
            # The tracer refuses these, though a forward pass never runs them.
            for hooks in filter(None, (part._backward_hooks, part._backward_pre_hooks)):
                stack.enter_context(mock.patch.dict(hooks, clear=True))
        yield


def trace(model: Model, batch_size: int = BATCH_SIZE) -> torch.jit.ScriptModule:
    """On seeded inputs. Unless the model trains, this sets eval mode and freezes its weights."""
    model.set_mode()
    for parameter in () if model.trains else model.module.parameters():
        parameter.requires_grad_(False)
    original = type(model.module)
    root = named_like(_Exported, f"{original.__module__}.{original.__name__}")(model)
    root.training = model.trains
    gradients = _as_in_training() if model.trains else torch.no_grad()
    with gradients, _cuttable(model.module), dataflow.branches_on_inputs() as branches:
        # The tracer's own check costs three more passes and only repeats the same inputs.
        traced: torch.jit.ScriptModule = torchscript.trace(
            root, model.examples(batch_size), check_trace=False, strict=False, _store_inputs=False
        )
    for place in branches:
        warn(
            f"{place} branches on the values of the inputs, and the trace keeps only the path "
            "that it saw; return torch.jit.script(model) to keep both"
        )
    return traced
