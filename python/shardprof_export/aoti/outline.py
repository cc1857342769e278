"""Outlines a program's graph, for the worker to choose its cuts."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from shardprof_export.aoti.flat_graph import MADE_UP_PREFIX, FlatGraph, tensors_of, value_of
from shardprof_export.cutting import Cutting, is_product, operator_named
from shardprof_export.errors import ExportError
from shardprof_export.model import Model

Entry = dict[str, Any]

_CONTROL_FLOW = {"cond": "If", "while_loop": "Loop", "scan": "Loop", "map_impl": "Loop"}


def _operator(node: Node) -> str:
    name = operator_named(str(getattr(node.target, "__name__", node.target)).partition(".")[0])
    return _CONTROL_FLOW.get(name, name)


def _work(node: Node) -> int:
    owner: Any = node.graph.owning_module
    parts = [getattr(owner, str(n.target)) for n in node.all_input_nodes if n.op == "get_attr"]
    if inner := [part for part in parts if isinstance(part, GraphModule)]:
        return max(sum(map(_work, part.graph.nodes)) for part in inner)
    if not isinstance(node.target, torch._ops.OpOverload):
        return 0
    return int(is_product(_operator(node)) or node.target.namespace not in {"aten", "prims"})


def _stack(node: Node) -> list[tuple[str, str, str]]:
    """The calls that it runs in, from the outermost: a key for each, its module and its class."""
    calls = node.meta.get("nn_module_stack", {}).items()
    return [(key, path, str(kind).rpartition(".")[2]) for key, (path, kind) in calls]


def place_in(message: str, program: torch.export.ExportedProgram) -> str:
    """For an error of torch's about a node, words that name its module."""
    named = re.findall(r"While executing %(\w+)", message)
    paths = (
        path for node in program.graph.nodes if node.name in named for _, path, _ in _stack(node)
    )
    return "".join(f" in the module {path}" for path in list(paths)[-1:] if path)


def _guarded_by(node: Node, flat: FlatGraph) -> list[str]:
    """The modules whose weights a branch or loop takes."""
    if _operator(node) not in _CONTROL_FLOW.values():
        return []
    names = (flat.weights[one].name for one in flat.sources_of(node) if one in flat.weights)
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))


def _calls(flat: FlatGraph, steps: list[Entry]) -> list[Entry]:
    kinds = (kind for node in flat.steps for _, path, kind in _stack(node) if not path)
    whole = {"module": "", "type": next(kinds, "model"), "parent": 0, "begin": 0, "end": len(steps)}
    calls: list[Entry] = [whole]
    running: list[tuple[str, int]] = []
    for place, node in enumerate(flat.steps):
        stack = [call for call in _stack(node) if call[1]]
        for depth, (key, path, kind) in enumerate(stack):
            if depth >= len(running) or running[depth][0] != key:
                parent = running[depth - 1][1] if depth else 0
                running[depth:] = [(key, len(calls))]
                calls.append({"module": path, "type": kind, "parent": parent, "begin": place})
            calls[running[depth][1]]["end"] = place + 1
        del running[len(stack) :]
        steps[place]["module"] = stack[-1][1] if stack else ""
        after = {"parent": running[-1][1] if running else 0, "begin": place + 1, "end": place + 1}
        calls += (
            {"module": path, "type": "", "guarded": True, **after}
            for path in _guarded_by(node, flat)
            if path not in {"", steps[place]["module"]}
        )
    return calls


def _barriers(flat: FlatGraph) -> Iterator[Entry]:
    readers: dict[Node, list[int]] = {}
    for node in (*flat.steps, flat.program.graph.output_node()):
        for source in flat.sources_of(node):
            readers.setdefault(source, []).append(flat.place.get(node, len(flat.steps) - 1))
    for source, places in readers.items():
        if source in flat.changed:
            reason = f"forward changes the buffer {flat.weights[source].name} and uses it on both "
            reason += "sides of the cut, but each layer would have its own"
            yield {"first": min(places), "last": max(places), "reason": reason}
        elif source in flat.place and (
            not isinstance(value_of(source), torch.Tensor)
            or free_unbacked_symbols(value_of(source))
        ):
            reason = "a number or a size that depends on the data is in use across the cut"
            yield {"first": max(flat.place[source], 0), "last": max(places), "reason": reason}


def _bytes_of(tensor: torch.Tensor) -> int:
    sizes = (size if isinstance(size, int) else size.node.hint or 1 for size in tensor.shape)
    return math.prod(map(int, sizes)) * tensor.element_size()


def modules_of(flat: FlatGraph) -> list[str]:
    names = (entry.fqn for entry in flat.program.module_call_graph)
    return [name for name in names if name and "@" not in name]


def _outline(flat: FlatGraph) -> Entry:
    values = [node for node in flat.place if isinstance(value_of(node), torch.Tensor)]
    numbers = {node: number for number, node in enumerate(values)}
    flows: list[Entry] = [
        {"from": flat.place[node] + 1, "size": _bytes_of(value_of(node)), "readers": []}
        for node in values
    ]
    first_reads: dict[str, int | None] = {w.name: None for w in flat.weights.values()}
    steps: list[Entry] = []
    for place, node in enumerate((*flat.steps, flat.program.graph.output_node())):
        sources = flat.sources_of(node)
        reads = [numbers[source] for source in sources if source in numbers]
        for number in reads:
            flows[number]["readers"].append(place)
        if node.op == "output":
            break
        weights = [flat.weights[s] for s in sources if s in flat.weights and tensors_of(node)]
        names = [weight.name for weight in weights if not weight.name.startswith(MADE_UP_PREFIX)]
        first_reads |= {name: place for name in names if first_reads[name] is None}
        steps.append(
            {
                "op": _operator(node),
                "work": _work(node),
                "has_weights": bool(weights),
                "weight": next(iter(names), ""),
                "reads": reads,
                "weights_bytes": sum(weight.tensor.nbytes for weight in weights),
            }
        )
    return {
        "modules": modules_of(flat),
        "calls": _calls(flat, steps),
        "barriers": list(_barriers(flat)),
        "steps": steps,
        "flows": flows,
        "weights": {k: v for k, v in first_reads.items() if not k.startswith(MADE_UP_PREFIX)},
    }


def choose_layers(flat: FlatGraph, cutting: Cutting, model: Model) -> Entry:
    if not flat.steps or not flat.outputs:
        raise ExportError("the model computes no tensor; make it return one, or several")
    return cutting.layers_of(_outline(flat), model)


def list_modules(flat: FlatGraph, cutting: Cutting) -> list[Entry]:
    """For `split --list`, each before its submodules."""
    outline = _outline(flat)
    obstacles = cutting.ask({"outline": outline})["obstacles"]
    weights = set(flat.weights.values())

    def entry(name: str) -> Entry:
        calls = [call for call in outline["calls"] if call["module"] == name]
        own = (weight for weight in weights if not name or weight.name.startswith(f"{name}."))
        return {
            "name": name,
            "type": calls[0]["type"] if calls else "",
            "weights_bytes": sum(weight.tensor.nbytes for weight in own),
            "calls": len(calls),
            "obstacle": obstacles.get(name, ""),
        }

    return [entry(name) for name in ("", *outline["modules"])]
