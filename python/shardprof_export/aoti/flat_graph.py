"""A program's graph as a line of steps, and the pieces that it can be cut into.

A step is an operation that runs where it stands. Sizes, views of weights and what follows from
sizes alone, such as a mask, are no steps: every piece that needs one makes it anew.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import floordiv, getitem
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree

from shardprof_export import outputs
from shardprof_export.aoti.program import is_free, quietly
from shardprof_export.errors import ExportError

MADE_UP_PREFIX = "constant_"

_aten: Any = torch.ops.aten
_WEIGHT_KINDS = {InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR}
_REARRANGING = {_aten.view, _aten._unsafe_view, _aten.reshape, _aten.permute, _aten.transpose}


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    tensor: torch.Tensor


def value_of(node: Node) -> Any:
    """What stood for its result while it was exported."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def expression_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _mutates(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _asks_size(node: Node) -> bool:
    return node.target is _aten.sym_size.int


def without_writes(program: ExportedProgram) -> ExportedProgram:
    """A write to a tensor would not reach a view of it on the other side of a cut."""
    modules = (m for m in program.graph_module.modules() if isinstance(m, GraphModule))
    if not any(_mutates(node) for module in modules for node in module.graph.nodes):
        return program
    with torch.no_grad(), quietly():
        functional: ExportedProgram = program.run_decompositions({})
    return functional


@dataclass(frozen=True)
class Slice:
    """Some steps as a graph of their own, which takes `inputs` and then `weights`."""

    module: GraphModule
    inputs: list[Node]
    weights: list[Weight]
    outputs: list[Node]
    """The graph gives only those that are not among the inputs."""


class FlatGraph:
    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.inputs: list[Node] = []
        self.weights: dict[Node, Weight] = {}
        self._read_arguments()
        results = program.graph.output_node().all_input_nodes
        self.outputs, self.structure = self._read_outputs()
        self.changed = self._write_buffers_back()
        self.nodes = self._live_nodes(results)
        self.steps: list[Node] = []
        self._sources: dict[Node, list[Node]] = {}
        self.place: dict[Node, int] = dict.fromkeys(self.inputs, -1)
        """For inputs, steps and the items of their results: the step that gives each."""
        for node in self.nodes:
            self._enter(node)
        self.channels_last = self._find_feature_maps()

    def _read_arguments(self) -> None:
        stored = {**self.program.constants, **self.program.state_dict}
        known: dict[object, Weight] = {}
        specs = self.program.graph_signature.input_specs
        for node, spec in zip(self.program.graph.find_nodes(op="placeholder"), specs, strict=True):
            if spec.kind in _WEIGHT_KINDS:
                tensor: Any = stored[str(spec.target)]
                is_named = spec.kind != InputKind.CONSTANT_TENSOR
                name = str(spec.target) if is_named else f"{MADE_UP_PREFIX}{len(known)}"
                # In a file, a tied weight is two tensors with one storage.
                key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
                self.weights[node] = known.setdefault(key, Weight(name, tensor))
            elif spec.kind != InputKind.USER_INPUT:
                raise ExportError(
                    f"the program holds {spec.target or node.name}, which is no tensor and cannot "
                    "be compiled into a layer; try --runtime torchscript"
                )
            elif tensors_of(node):
                self.inputs.append(node)

    def _results(self, kind: OutputKind) -> Iterator[tuple[Any, Any]]:
        values: Any = self.program.graph.output_node().args[0]
        pairs = zip(values, self.program.graph_signature.output_specs, strict=True)
        return ((value, spec.target) for value, spec in pairs if spec.kind == kind)

    def _read_outputs(self) -> tuple[list[Node], str]:
        """The tensors that the model gives, and the containers that they are in."""
        values = [value for value, _ in self._results(OutputKind.USER_OUTPUT)]
        is_tensor = [isinstance(v, Node) and bool(tensors_of(v)) for v in values]
        numbered = [torch.tensor(i) if kept else None for i, kept in enumerate(is_tensor)]
        whole = outputs.plain(_pytree.tree_unflatten(numbered, self.program.call_spec.out_spec))
        numbers, structure = _pytree.tree_flatten(whole)
        return [values[int(number)] for number in numbers], _pytree.treespec_dumps(structure)

    def _write_buffers_back(self) -> list[Node]:
        """Adds a step for each buffer that a pass changes, and returns those buffers."""
        graph, signature = self.program.graph, self.program.graph_signature
        holders = {signature.inputs_to_buffers.get(node.name): node for node in self.weights}
        changed = []
        for value, name in list(self._results(OutputKind.BUFFER_MUTATION)):
            buffer = holders[name]
            last = max(node for node in (value, *buffer.users) if node.op != "output")
            with graph.inserting_after(last):
                graph.call_function(_aten.copy_.default, (buffer, value)).meta.update(last.meta)
            changed.append(buffer)
        return changed

    def _live_nodes(self, results: Iterable[Node]) -> list[Node]:
        """With the assertions about those, which tell the compiler what sizes can be."""
        graph = self.program.graph
        live = {*results}
        for node in reversed(graph.nodes):
            if node in live or _mutates(node) or node.target is _aten._assert_async.msg:
                live |= {node, *node.all_input_nodes}

        def is_about_live(node: Node) -> bool:
            is_arithmetic = not tensors_of(node) and node.target is not _aten.item.default
            return node in live or (is_arithmetic and all(map(is_about_live, node.all_input_nodes)))

        return [n for n in graph.nodes if n in live or (self._is_check(n) and is_about_live(n))]

    @staticmethod
    def _is_check(node: Node) -> bool:
        checks = {_aten._assert_scalar.default, _aten.sym_constrain_range_for_size.default}
        return node.target in checks and any(
            free_unbacked_symbols(value_of(given)) for given in node.all_input_nodes
        )

    def _enter(self, node: Node) -> None:
        if node.op != "call_function":
            return
        if node.target is getitem and node.args[0] in self.place:
            self.place[node] = self.place[node.all_input_nodes[0]]
        elif self._is_step(node):
            self.place[node] = len(self.steps)
            self.steps.append(node)

    def _is_step(self, node: Node) -> bool:
        given = [one for one in node.all_input_nodes if tensors_of(one)]
        if _mutates(node) or _is_random(node) or node.target is _aten._assert_async.msg:
            return True
        if not tensors_of(node):
            return (
                bool(given) and not _asks_size(node) and node.target is not _aten.sym_numel.default
            )
        if not self.sources_of(node):
            return any(map(_mutates, node.users))
        is_view = getattr(node.target, "is_view", False) or node.target is getitem
        return bool(given) and (
            not is_view or len(node.all_input_nodes) > 1 or given[0] in self.place
        )

    def sources_of(self, node: Node) -> list[Node]:
        """The results, inputs and weights whose values it reads, through all that is no step."""
        if node in self._sources:
            return self._sources[node]
        found: dict[Node, None] = {}
        for given in node.all_input_nodes:
            if given in self.place or given in self.weights:
                found[given] = None
            elif not _asks_size(given) or free_unbacked_symbols(value_of(given)):
                found |= dict.fromkeys(self.sources_of(given))
        return self._sources.setdefault(node, list(found))

    def _find_feature_maps(self) -> set[Node]:
        """The compiler keeps these with their channels last. Across a cut they stay so, or every
        layer would pay for two conversions that the whole model does not make."""
        found: set[Node] = set()
        for node in self.nodes:
            packet = getattr(node.target, "overloadpacket", None)
            follows = packet not in _REARRANGING and not found.isdisjoint(node.all_input_nodes)
            if (follows or packet in {_aten.conv2d, _aten.convolution}) and any(
                tensor.dim() == 4 for tensor in tensors_of(node)
            ):
                found.add(node)
        return found

    def slices(self, starts: Sequence[int]) -> list[Slice]:
        made: list[Slice] = []
        wanted, end = self.outputs, len(self.steps)
        for begin in reversed(starts):
            made.append(_Slicer(self, begin, end, wanted).result())
            wanted, end = made[-1].inputs, begin
        return made[::-1]


def _arguments_of(node: Node, copy: Callable[[Node], Node]) -> tuple[Any, Any]:
    """For a copy of it. An assertion's own message has names that differ from block to block."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy)
    if node.target is _aten._assert_scalar.default:
        return (args[0], "a size that depends on the data is out of its range"), {}
    return args, kwargs


def _renamed(module: GraphModule) -> GraphModule:
    """A branch's graph, with no names that come from the model."""
    graph, parts = Graph(), {}
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(f"operand_{len(copies)}")
        elif node.op == "get_attr":
            parts[name := f"part_{len(copies)}"] = _renamed(getattr(module, str(node.target)))
            copies[node] = graph.get_attr(name)
        elif node.target is not _aten._assert_tensor_metadata.default:
            args, kwargs = _arguments_of(node, copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    return GraphModule(parts, graph)


class _Slicer:
    """The copy depends only on what the steps do, so that equal layers get equal code."""

    def __init__(self, flat: FlatGraph, begin: int, end: int, wanted: list[Node]) -> None:
        self._flat, self._begin, self._end, self._wanted = flat, begin, end, wanted
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._weights: dict[Weight, Node] = {}
        self._parts: dict[str, GraphModule] = {}

    def _is_earlier(self, node: Node) -> bool:
        return self._flat.place.get(node, self._begin) < self._begin

    def _own_nodes(self) -> Iterator[Node]:
        def is_own(node: Node) -> bool:
            return self._begin <= self._flat.place.get(node, -1) < self._end

        for node in self._flat.nodes:
            if is_own(node) or (
                self._flat._is_check(node) and any(map(is_own, self._flat.sources_of(node)))
            ):
                yield node

    def _received(self, own: list[Node]) -> list[Node]:
        """The newest first."""
        received: dict[Node, None] = {}
        sizes: list[Node] = []
        seen: set[Node] = set()
        pending = [*self._wanted, *own]
        while pending or sizes:
            if not pending:  # Only now is it known which tensors arrive anyway.
                size = sizes.pop()
                if self._size_from(size, received) is None:
                    pending += size.all_input_nodes
            elif (node := pending.pop()) not in seen:
                seen.add(node)
                if self._is_earlier(node):
                    received[node] = None
                elif _asks_size(node):
                    sizes.append(node)
                else:
                    pending += node.all_input_nodes
        return sorted(received, key=lambda node: (-self._flat.place[node], node))

    @staticmethod
    def _size_from(size: Node, tensors: Iterable[Node]) -> tuple[Node, int, int] | None:
        """A tensor, a dimension of it that is a multiple of that size, and the factor."""
        wanted = expression_of(value_of(size))
        for tensor in tensors:
            for dim, other in enumerate(value_of(tensor).shape):
                if is_free(other):
                    factor = expression_of(other) / wanted
                    if factor.is_Integer:
                        return tensor, dim, int(factor)
        return None

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._make(node)
        return self._copies[node]

    def _make(self, node: Node) -> Node:
        graph = self._graph
        if weight := self._flat.weights.get(node):
            if weight not in self._weights:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    self._weights[weight] = graph.placeholder(f"weight_{len(self._weights)}")
            return self._weights[weight]
        if node.op == "get_attr":
            name = f"part_{len(self._parts)}"
            self._parts[name] = _renamed(getattr(self._flat.program.graph_module, str(node.target)))
            return graph.get_attr(name)
        if _asks_size(node) and (source := self._size_from(node, self._inputs)):
            tensor, dim, factor = source
            size = graph.call_function(_aten.sym_size.int, (self._copies[tensor], dim))
            return size if factor == 1 else graph.call_function(floordiv, (size, factor))
        # What arrives has the strides of its layout, with which a view may be impossible.
        is_view = node.target in {_aten.view.default, _aten._unsafe_view.default}
        target: Any = _aten.reshape.default if is_view else node.target
        args, kwargs = _arguments_of(node, self._copy)
        return graph.call_function(target, args, kwargs)

    def result(self) -> Slice:
        own = list(self._own_nodes())
        self._inputs = self._received(own) if self._begin > 0 else self._flat.inputs
        for number, node in enumerate(self._inputs):
            self._copies[node] = self._graph.placeholder(f"input_{number}")
        for node in own:
            self._copy(node)
        results = []
        for node in self._wanted:
            if node in self._inputs:
                continue
            is_last = self._end == len(self._flat.steps)
            layout = layout_of(node, self._flat, is_models=is_last)
            lay_out, options = _aten.contiguous.default, {"memory_format": layout}
            results.append(self._graph.call_function(lay_out, (self._copy(node),), dict(options)))
        self._graph.output(tuple(results))
        module = GraphModule(self._parts, self._graph)
        return Slice(module, self._inputs, list(self._weights), self._wanted)


def layout_of(node: Node, flat: FlatGraph, *, is_models: bool = False) -> torch.memory_format:
    """Of a tensor that enters or leaves a piece. The model's own outputs are plain."""
    has_channels = node in flat.channels_last and value_of(node).dim() == 4 and not is_models
    return torch.channels_last if has_channels else torch.contiguous_format
