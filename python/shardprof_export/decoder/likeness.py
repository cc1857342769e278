"""Finds the blocks that do the same, so that one trace can serve them all."""

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_PLACE = re.compile(r"(^|_)(idx|index|id|number)$")


def settings_of(block: torch.nn.Module) -> list[object]:
    """What could matter at other sizes than those that were run, but not the block's number."""
    return [
        (path, type(part).__name__, name, value)
        for path, part in block.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float | str | None) and not _PLACE.search(name)
    ]


class _Log(TorchFunctionMode):
    """Each operation, and where its arguments come from."""

    def __init__(self, block: torch.nn.Module, hidden: object) -> None:
        super().__init__()
        self.entries: list[object] = settings_of(block)
        own = [("", hidden), *block.named_parameters(), *block.named_buffers()]
        self._names: dict[object, object] = {tensor: name for name, tensor in own}
        self.entries += [(name, t.shape, t.dtype) for name, t in own if isinstance(t, torch.Tensor)]

    def _describe(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, type) else repr(value)
        # One from outside, such as a rotary table, is alike only to itself.
        return self._names.get(value, _Same(value))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.entries.append((func, *map(self._describe, tree_leaves((args, kwargs)))))
        result = func(*args, **(kwargs or {}))
        for place, value in enumerate(tree_leaves(result)):
            if isinstance(value, torch.Tensor):
                self._names[value] = (len(self.entries), place)
        return result


class _Same:
    """Equal only for one tensor, which it keeps alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __hash__(self) -> int:
        return id(self._tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._tensor is self._tensor


def behaviours(blocks: Sequence[torch.nn.Module], run: Callable[[], object]) -> list[Hashable]:
    """Of each block while `run` calls it. Those with equal ones differ only in their weights."""
    found: list[Hashable] = []
    logs: list[_Log] = []

    def enter(block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        logs.append(_Log(block, args[0] if args else kwargs.get("hidden_states")))
        running.enter_context(logs[-1])

    def leave(*_: object) -> None:
        running.close()
        found.append(tuple(logs.pop().entries))

    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as running:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave))
        run()
    return found
