"""Watches one pass of a model: its calls, its operators, and where their tensors come from."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from shardprof_export.eager import calls, templates
from shardprof_export.eager.templates import Path, Template

WEIGHTS = -1
"""Among the numbers of the inputs that a value depends on, this stands for any weight."""

Key = tuple[str, int]
"""A module's path, and how often it has been called before."""

_NOT_DESCRIBED = object()


@dataclass
class Call:
    key: Key
    kind: str
    parent: "Call | None"
    begin: int
    """This and `end` count the steps before."""
    entered: int
    """This and `left` count the calls before."""
    is_in_checkpoint: bool
    end: int = 0
    left: int = 0
    output: Template = _NOT_DESCRIBED

    @property
    def path(self) -> str:
        return self.key[0]

    @property
    def is_described(self) -> bool:
        return self.output is not _NOT_DESCRIBED


@dataclass
class Flow:
    """A tensor that an operator has made, or an input."""

    born: int
    size: int
    memory: "Memory"
    readers: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Memory:
    """A storage, which several tensors may view."""

    sources: frozenset[int] = frozenset()
    steps: list[int] = field(default_factory=list)
    """These read or write it."""


@dataclass
class Step:
    operator: str
    is_custom: bool
    call: Call | None
    weights: list[torch.Tensor]
    reads: list[Flow]
    decides_by: frozenset[int]
    """The sources of the values that it hands to Python, or on which its result's size depends."""


@dataclass
class Variable:
    path: Path
    """Its function, its name, and the keys that lead from there to the tensor."""
    template: Template
    flow: Flow | None
    sources: frozenset[int]


def _flat(values: object) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in templates.tensors_in(values, depth=3))


def _decides(operator: Any, given: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if isinstance(operator, torch._ops.HigherOrderOperator):  # It is torch.cond, or the like.
        return given
    if operator.__name__.startswith("index"):
        return [tensor for tensor in given[1:] if tensor.dtype == torch.bool]
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return given if tags & set(operator.tags) else ()


class Recording(TorchDispatchMode):
    """Without `follows_data` it has only the calls, and takes a fraction of the time."""

    supports_higher_order_operators = True

    def __init__(
        self, root: torch.nn.Module, weights: Collection[torch.Tensor], *, follows_data: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.by_key: dict[Key, Call] = {}
        self.steps: list[Step] = []
        self.flows: list[Flow] = []
        self.inputs: list[Flow] = []
        self.variables: dict[Key, list[Variable]] = {}
        self._modules = dict(root.named_modules())
        self._weights = {id(weight) for weight in weights}
        self.weighted = {
            path
            for path, module in self._modules.items()
            if any(id(one) in self._weights for one in (*module.parameters(), *module.buffers()))
        }
        self._follows_data = follows_data
        self._flows = WeakIdKeyDictionary()
        self._memories = WeakIdKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._running: Call | None = None
        self._watched: Collection[Key] = ()
        self._look: Callable[[Key, Mapping[Path, torch.Tensor]], None] | None = None

    def memory_of(self, tensor: torch.Tensor) -> Memory:
        holder = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        found: Memory = self._memories.setdefault(holder, Memory())
        return found

    def _note(self, name: str, read: Sequence[torch.Tensor], decides: Sequence[Any]) -> Step:
        weights = [tensor for tensor in read if id(tensor) in self._weights]
        for weight in weights:
            self.memory_of(weight).sources |= {WEIGHTS}
        reads = [self._flows[tensor] for tensor in read if tensor in self._flows]
        for flow in reads:
            flow.readers.append(len(self.steps))
        for tensor in read:
            self.memory_of(tensor).steps.append(len(self.steps))
        step = Step(name, False, self._running, weights, reads, self._sources_of(decides))
        self.steps.append(step)
        return step

    def _sources_of(self, tensors: Sequence[torch.Tensor]) -> frozenset[int]:
        return frozenset().union(*(self.memory_of(tensor).sources for tensor in tensors))

    def _add_flow(self, tensor: torch.Tensor) -> Flow:
        flow = Flow(len(self.steps), tensor.numel() * tensor.element_size(), self.memory_of(tensor))
        self._flows[tensor] = flow
        self.flows.append(flow)
        return flow

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.__name__.partition(".")[0]
        takes_only_shape = name.startswith("new_") or name.endswith("_like")
        read = [] if takes_only_shape else list(_flat((args, kwargs)))
        step = self._note(name, read, _decides(operator, read))
        step.is_custom = operator.namespace not in {"aten", "prims", "profiler"}
        sources = self._sources_of(read)
        for tensor in _flat(result):
            memory = self.memory_of(tensor)
            memory.sources |= sources
            memory.steps.append(len(self.steps) - 1)
            if tensor not in self._flows and id(tensor) not in self._weights:
                self._add_flow(tensor)
        return result

    @contextlib.contextmanager
    def _following_data(self) -> Iterator[None]:
        """The dispatcher sees neither these methods, nor what an autograd.Function is given."""

        def noting(name: str) -> Callable[..., object]:
            usual = getattr(torch.Tensor, name)

            def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> object:
                self._note(name, [tensor], [tensor])
                return usual(tensor, *args, **kwargs)

            return method

        base: Any = torch.autograd.function._SingleLevelFunction

        def apply(kind: Any, *args: Any, **kwargs: Any) -> object:
            self._note("apply", list(_flat(args)), ())
            usual: Any = super(base, kind)
            return usual.apply(*args, **kwargs)

        with (
            mock.patch.multiple(torch.Tensor, tolist=noting("tolist"), numpy=noting("numpy")),
            mock.patch.object(base, "apply", classmethod(apply), create=True),
            self,
        ):
            yield

    def _note_variables(self, key: Key, arguments: calls.Arguments) -> None:
        scopes: dict[str, object] = {calls.ARGUMENTS: arguments}
        scopes |= {name: dict(one.f_locals) for name, one in reversed(calls.callers().items())}
        named = dict(templates.tensors_in(scopes, depth=5))
        self.variables[key] = [
            Variable(
                path,
                templates.describe(tensor, {}),
                self._flows.get(tensor),
                self.memory_of(tensor).sources,
            )
            for path, tensor in named.items()
        ]
        if self._look:
            self._look(key, named)

    def _handle(self, path: str, arguments: calls.Arguments, proceed: Callable[[], Any]) -> Any:
        key = (path, self._counts[path])
        self._counts[path] += 1
        kind = type(self._modules.get(path)).__name__
        is_within = calls.is_in_checkpoint()
        call = Call(key, kind, self._running, len(self.steps), len(self.calls), is_within)
        self.calls.append(call)
        self.by_key[key] = call
        if key in self._watched:
            self._note_variables(key, arguments)
        if path == calls.CHECKPOINT:
            call.end, call.left = call.begin, len(self.calls)
            return proceed()
        self._running = call
        try:
            output = proceed()
        finally:
            self._running = call.parent
            call.end, call.left = len(self.steps), len(self.calls)
        if path in self.weighted:
            self._note_output(call, arguments, output)
        return output

    def _note_output(self, call: Call, arguments: calls.Arguments, output: object) -> None:
        """A layer that leaves the module out has none of the values that it makes."""
        given = {id(value): key for key, value in arguments.items()}
        parts = [one for _, one in templates.parts_of(output) if id(one) not in given]
        for tensor in _flat(parts or output):
            flow = self._flows.get(tensor)
            if flow is not None and flow.born > call.begin:
                flow.memory.sources |= {WEIGHTS}
            elif flow is None and self._follows_data and id(tensor) not in given:
                self._add_flow(tensor).memory.sources |= {WEIGHTS}
        with contextlib.suppress(templates.IndescribableError):
            call.output = templates.describe(output, given)

    def run(
        self,
        model: Callable[[], Any],
        inputs: Sequence[torch.Tensor],
        watched: Collection[Key] = (),
        look: Callable[[Key, Mapping[Path, torch.Tensor]], None] | None = None,
    ) -> Any:
        """At each of the `watched` calls it notes the variables, and shows them to `look`."""
        self._watched, self._look = watched, look
        for number, tensor in enumerate(inputs):
            self.inputs.append(self._add_flow(tensor))
            self.memory_of(tensor).sources = frozenset({number})
        detours = calls.Detours(self._modules, self._handle)
        following = self._following_data() if self._follows_data else contextlib.nullcontext()
        with detours.undone_afterwards(), following:
            for path, module in self._modules.items():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    detours.add(path)
            detours.add(calls.CHECKPOINT)
            result = calls.enter(model)
        for tensor in _flat(result):
            if tensor in self._flows:
                self._flows[tensor].readers.append(len(self.steps))
        return result
