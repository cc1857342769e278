"""Runs the profiled layer files in this process."""

import operator
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.jit._serialization import load as load_script  # 2.16 has no torch.jit.load
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from shardprof._plan import ModelPlace, Stage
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
        self,
        script: torch.jit.ScriptModule,
        *,
        sends_from: torch.device | None,
        is_last: bool,
        recomputes: bool,
    ) -> None:
        super().__init__()
        self.script = script
        self.sends_from = sends_from
        self.is_last = is_last
        self.recomputes = recomputes
        arguments = script.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        self.numbers = {i for i, item in enumerate(arguments) if str(item.type) in _NUMBERS}

    def forward(self, given: Any) -> Any:
        values = [
            value.tolist() if i in self.numbers and isinstance(value, torch.Tensor) else value
            for i, value in enumerate(given if isinstance(given, tuple) else (given,))
        ]
        if self.recomputes and torch.is_grad_enabled():
            # Stopping early raises an exception, which cannot pass through TorchScript.
            with checkpoint.set_checkpoint_early_stop(False):
                result = checkpoint.checkpoint(self._run, *values, use_reentrant=False)
        else:
            result = self._run(*values)
        if self.sends_from is None:
            return _tensors_of(result) if self.is_last else result
        return tuple(map(self._sent, result)) if isinstance(result, tuple) else self._sent(result)

    def _run(self, *values: Any) -> Any:
        # Unoptimised, it runs the operators that were profiled.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self.script(*values)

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


def _load_scripts(
    results: Results, first: int, last: int, device: torch.device | str, model: ModelPlace
) -> list[torch.jit.ScriptModule]:
    """The program checks that the model is the profiled one, and fills in the layers' weights."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"output": folder, "layer_start": first, "layer_end": last, "model_file": model}
        run("layers", results.path, *flag_words(flags), quietly=True)
        numbers = range(first, last + 1)
        return [load_script(Path(folder, f"layer_{number:03}.pt"), device) for number in numbers]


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
    results: Results, stages: Sequence[Stage], device: torch.device | str, model: ModelPlace
) -> nn.Sequential:
    """The layers of those stages, which follow one another."""
    first, last = stages[0].layer_start, stages[-1].layer_end
    for library in results.data["settings"].get("libraries", []):
        torch.ops.load_library(library)
    scripts = _load_scripts(results, first, last, device, model)
    trains = "training" in results.data
    for script in scripts if trains else ():
        script.train()
    _tie(scripts, results.rows[first - 1 : last], trains=trains)
    if torch.device(device).type != "cpu":
        for script in scripts:
            _retarget(script, torch.device(device))
    count = results.data["layers"]
    layers = (
        Layer(
            scripts[number - first],
            sends_from=torch.device(device) if number == stage.layer_end != count else None,
            is_last=number == count,
            recomputes=bool(stage.recompute),
        )
        for stage in stages
        for number in range(stage.layer_start, stage.layer_end + 1)
    )
    return nn.Sequential(*layers)


def _example(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Pipelining sends back a gradient for each that wants one."""
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def pipeline_stages(
    ranks: list[int],
    load_stage: Callable[[int], nn.Sequential],
    microbatch: Examples,
    device: torch.device | str,
    *,
    trains: bool,
) -> "list[PipelineStage]":
    from torch.distributed.pipelining import PipelineStage  # noqa: PLC0415

    if max(ranks) >= distributed.get_world_size():
        raise Error(
            f"the plan uses rank {max(ranks)}, but only {distributed.get_world_size()} were started"
        )
    members = sorted(set(ranks))
    if len(members) < len(ranks) and ranks[: len(members)] != members:
        raise Error(
            f"the stages go round the ranks {ranks[: len(members)]}, but PyTorch interleaves them "
            "in rising order; list the hosts in the plan's order, and plan again"
        )
    group = distributed.new_group(members) if len(members) < distributed.get_world_size() else None
    stages = []
    for index in (i for i, rank in enumerate(ranks) if rank == distributed.get_rank()):
        module = _Stage(load_stage(index))
        # Left to find the shapes itself, pipelining would run the stage on invalid values.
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
            examples = [_example(one, "cpu") for one in outputs]
            distributed.send_object_list([examples], ranks[index + 1])
        stage = PipelineStage(
            module, index, len(ranks), torch.device(device), inputs, outputs, group=group
        )
        stage.stage_index_to_group_rank = {i: members.index(rank) for i, rank in enumerate(ranks)}
        stages.append(stage)
    return stages
