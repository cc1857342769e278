"""Steps into a model's calls of its modules, and finds the variables of their callers."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils import checkpoint

CHECKPOINT = "<checkpoint>"
"""Stands for a module's path where the model calls `torch.utils.checkpoint`."""
ARGUMENTS = ""
"""Stands for a function's name, for the arguments of the call itself."""

Arguments = dict[str | int, Any]
"""Those of a call, by position or by keyword."""
Handler = Callable[[str, Arguments, Callable[[], Any]], Any]
"""It is given a module's path, its arguments, and a function that makes the call."""

# A module that has this attribute is called through it, before any of its hooks.
_DETOUR = "_compiled_call_impl"
# The newer kind of checkpoint starts with this function. Later releases end its name in _impl.
_GENERATOR = max(name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reent"))


class Detours:
    """While a path is among them, calls of that module go to the handler."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], handler: Handler) -> None:
        self._modules, self._handler = modules, handler
        self._undo: dict[str, Callable[[], object]] = {}

    def add(self, path: str) -> None:
        if path in self._undo:
            return
        if path == CHECKPOINT:
            self._add_checkpoints()
            return
        module, handler = self._modules[path], self._handler

        def detour(*args: Any, **kwargs: Any) -> Any:
            arguments: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
            return handler(path, arguments, lambda: module._call_impl(*args, **kwargs))

        vars(module)[_DETOUR] = detour
        self._undo[path] = lambda: vars(module).pop(_DETOUR)

    def _add_checkpoints(self) -> None:
        """Both kinds keep their arguments before they call a module, so a cut precedes them."""

        def detoured(usual: Callable[..., Any]) -> Callable[..., Any]:
            def detour(*args: Any, **kwargs: Any) -> Any:
                return self._handler(
                    CHECKPOINT, dict(enumerate(args)), lambda: usual(*args, **kwargs)
                )

            return detour

        module: Any = checkpoint
        generator = getattr(module, _GENERATOR)
        setattr(module, _GENERATOR, detoured(generator))
        module.CheckpointFunction.apply = detoured(module.CheckpointFunction.apply)

        def undo() -> None:
            setattr(module, _GENERATOR, generator)
            del module.CheckpointFunction.apply

        self._undo[CHECKPOINT] = undo

    def keep_only(self, path: str | None = None) -> None:
        for other in [other for other in self._undo if other != path]:
            self._undo.pop(other)()

    @contextlib.contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.keep_only()


def enter(run: Callable[[], Any]) -> Any:
    """Calls the model. The frames that `callers` gives are those within this one."""
    return run()


def _frames() -> list[FrameType]:
    frames = []
    # In its own list, this frame would keep the model's tensors until the garbage is collected.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not enter.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def callers() -> dict[str, FrameType]:
    """The model's running functions, from the outermost, under names such as "forward 2"."""
    found, seen = {}, Counter[str]()
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        if module != torch.nn.Module.__module__ and not module.startswith(f"{__package__}."):
            seen[name := frame.f_code.co_name] += 1
            found[f"{name} {seen[name]}"] = frame
    return found


def keep_seeds_apart() -> None:
    """A checkpoint keeps the state of the CPU's generator, 5 kB, which is no activation.

    Outside PyTorch's allocator it stays out of a layer's saved bytes, as it does on a GPU.
    """
    usual = torch.get_rng_state
    torch.get_rng_state = lambda: torch.from_numpy(usual().numpy().copy())


def is_in_checkpoint() -> bool:
    return any(frame.f_globals is vars(checkpoint) for frame in _frames())
