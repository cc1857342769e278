"""Sees through torch.compile, whose wrappers cannot be traced and change the modules' names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch

_T = TypeVar("_T")
_COMPILE: Callable[..., Any] = torch.compile


def unwrapped(model: _T) -> _T:
    while isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        model = model._modules["_orig_mod"]  # type: ignore[assignment]
    return model


@contextlib.contextmanager
def never_compiling() -> Iterator[None]:
    """What is given to torch.compile meanwhile runs as it is written."""

    def eager(model: Any = None, **_options: object) -> Any:
        if not isinstance(model, torch.nn.Module):
            return eager if model is None else model
        # The wrapper stays, since a checkpoint may have its name in its keys.
        wrapper = _COMPILE(model, backend="eager")
        wrapper.forward = model.__call__
        return wrapper

    with mock.patch.object(torch, "compile", eager):
        yield


def as_usual() -> contextlib.AbstractContextManager[object]:
    """Lifts `never_compiling`, as torch.cond needs torch.compile to be exported."""
    return mock.patch.object(torch, "compile", _COMPILE)


def drop_wrappers(root: torch.nn.Module) -> contextlib.ExitStack:
    """The same for compiled modules within `root`. Closing the result undoes it."""
    undo = contextlib.ExitStack()
    for module in list(root.modules()):
        if isinstance(module, torch.jit.ScriptModule) or unwrapped(module) is not module:
            continue
        for name, child in module._modules.items():
            if unwrapped(child) is not child:
                undo.callback(module._modules.__setitem__, name, child)
                module._modules[name] = unwrapped(child)
        if vars(module).get("_compiled_call_impl") is not None:
            undo.enter_context(mock.patch.object(module, "_compiled_call_impl", None))
        if written := getattr(module.forward, "_torchdynamo_orig_callable", None):
            forward = written if "forward" in vars(module) else written.__get__(module)
            undo.enter_context(mock.patch.object(module, "forward", forward))
    return undo
