"""Runs the profiled layer files in this process."""

import contextlib
import operator
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.jit._serialization import load as load_script  # 2.16 has no torch.jit.load
from torch.utils._pytree import tree_leaves

from shardprof._program import Error, flag_words, run
from shardprof._results import Examples, Results

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage

_NUMBERS = {"int", "float", "bool", "number", "List[int]", "List[float]", "List[bool]"}


def _tensors_of(output: object) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Pipes return no lists or dicts."""
    if isinstance(output, torch.Tensor):
        return output
    return tuple(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))


class Layer(nn.Module):
    """Takes what the layer before gives as one argument.

    Pipes send only contiguous tensors, so numbers leave a stage as tensors and are read back.
    """

    def __init__(
        self, script: torch.jit.ScriptModule, *, sends_from: torch.device | None, is_last: bool
    ) -> None:
        super().__init__()
        self.script = script
        self.sends_from = sends_from
        self.is_last = is_last
        arguments = script.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        self.numbers = {i for i, item in enumerate(arguments) if str(item.type) in _NUMBERS}

    def forward(self, given: Any) -> Any:
        values = [
            value.tolist() if i in self.numbers and isinstance(value, torch.Tensor) else value
            for i, value in enumerate(given if isinstance(given, tuple) else (given,))
        ]
        # Unoptimised, it runs the operators that were profiled.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            result = self.script(*values)
        if self.sends_from is None:
            return _tensors_of(result) if self.is_last else result
        return tuple(map(self._sent, result)) if isinstance(result, tuple) else self._sent(result)

    def _sent(self, value: object) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.contiguous()
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, int | float) for item in items):
            raise Error(
                f"a {type(value).__name__} crosses this cut, and cannot be sent; cut elsewhere"
            )
        is_real = any(isinstance(item, float) for item in items)
        return torch.tensor(value, dtype=torch.float64 if is_real else None, device=self.sends_from)


class _Stage(nn.Module):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, *values: torch.Tensor) -> Any:
        return self.layers(values)


@contextlib.contextmanager
def _layer_files(results: Results) -> Iterator[list[Path]]:
    settings = results.data["settings"]
    model = Path(settings.get("model_path", ""))
    if "model_path" not in settings or not model.exists():
        raise Error(
            f"the model of {results.path} is not at {model}; copy it there, or profile again"
        )
    with tempfile.TemporaryDirectory() as scratch:
        if model.is_file():
            warnings.warn(
                f"all of {model} is loaded to cut it, which the plan has no room for; to load only "
                "a stage, profile the folder that `shardprof split` writes",
                stacklevel=5,
            )
            given = settings.get("inputs", {}).get("1", {})
            flags = {
                "granularity": settings.get("granularity"),
                "at": settings.get("at"),
                "load_library": settings.get("libraries"),
                "inputs": given.get("file"),
                "shape_input": given.get("shapes"),
            }
            run("split", model, f"--output={scratch}", *flag_words(flags))
            model = Path(scratch)
        files = [file for file in model.glob("*.pt") if not file.name.startswith(".")]
        if len(files) != results.data["layers"]:
            raise Error(f"{model} no longer has the layers of {results.path}; profile it again")
        yield sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.stem))


def _retarget(script: torch.jit.ScriptModule, device: torch.device) -> None:
    """Tracing bakes the CPU into the code, as the device of the tensors that it makes."""
    graph: Any = script.graph
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    for node in graph.findAllNodes("prim::Constant"):
        if node.output().type().kind() == "DeviceObjType":
            node.s_("value", str(device))
        elif node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").dim():
            node.t_("value", node.t("value").to(device))


def _tie(scripts: list[torch.jit.ScriptModule], rows: list[Any], *, trains: bool) -> None:
    """Each file has its own copy of a tied weight, but a plan counts it once.

    Gradients add up only in one parameter, which some pipes refuse to find in two layers.
    """
    seen: dict[str, torch.Tensor] = {}
    for script, row in zip(scripts, rows, strict=True):
        for name, weight in list(script.named_parameters()):
            if name not in row.get("shared_weights", {}):
                continue
            first = seen.setdefault(name, weight)
            if trains:
                holder, _, leaf = name.rpartition(".")
                setattr(operator.attrgetter(holder)(script) if holder else script, leaf, first)
            else:
                weight.data = first.data


def load(
    results: Results, first: int, ends: list[int], device: torch.device | str
) -> nn.Sequential:
    """The layers from `first` on, as far as the last of `ends`, after which stages end."""
    last = ends[-1]
    for library in results.data["settings"].get("libraries", []):
        torch.ops.load_library(library)
    with _layer_files(results) as files:
        scripts = [load_script(file, device) for file in files[first - 1 : last]]
    trains = "training" in results.data
    for script in scripts if trains else ():
        script.train()
    _tie(scripts, results.rows[first - 1 : last], trains=trains)
    if torch.device(device).type != "cpu":
        for script in scripts:
            _retarget(script, torch.device(device))
    senders = dict.fromkeys(set(ends) - {results.data["layers"]}, torch.device(device))
    layers = (
        Layer(one, sends_from=senders.get(number), is_last=number == results.data["layers"])
        for number, one in enumerate(scripts, first)
    )
    return nn.Sequential(*layers)


def _example(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Pipelining sends back a gradient for each that wants one."""
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def pipeline_stage(
    ranks: list[int],
    load_stage: Callable[[int], nn.Sequential],
    microbatch: Examples,
    device: torch.device | str,
    *,
    trains: bool,
) -> "PipelineStage | None":
    from torch.distributed.pipelining import PipelineStage  # noqa: PLC0415

    if max(ranks) >= distributed.get_world_size():
        raise Error(
            f"the plan uses rank {max(ranks)}, but only {distributed.get_world_size()} were started"
        )
    members = sorted(ranks)
    group = distributed.new_group(members) if len(ranks) < distributed.get_world_size() else None
    if distributed.get_rank() not in ranks:
        return None
    index = ranks.index(distributed.get_rank())
    module = _Stage(load_stage(index))
    # Left to find the shapes itself, pipelining would run the stage on values that are not valid.
    handed: list[Any] = [tree_leaves(microbatch)]
    if index > 0:
        distributed.recv_object_list(handed, ranks[index - 1])
    inputs = tuple(_example(tensor, device) for tensor in handed[0])
    with torch.set_grad_enabled(trains):
        result = module(*(tensor.clone() for tensor in inputs))
    outputs = tuple(
        _example(one, device) for one in (result if isinstance(result, tuple) else (result,))
    )
    if index + 1 < len(ranks):
        distributed.send_object_list([[_example(one, "cpu") for one in outputs]], ranks[index + 1])
    stage = PipelineStage(
        module, index, len(ranks), torch.device(device), inputs, outputs, group=group
    )
    stage.stage_index_to_group_rank = {i: members.index(rank) for i, rank in enumerate(ranks)}
    return stage
