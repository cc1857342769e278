"""Making a plan, handing it to its consumers, and verifying it."""

import hashlib
import html
import json
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from shardprof._program import Error, UsageError, flag_words, run
from shardprof._results import Examples, Results

if TYPE_CHECKING:
    import torch
    from torch.distributed.pipelining import PipelineStage, SplitPoint

ModelPlace: TypeAlias = str | os.PathLike[str] | None

_CONSUMERS = {
    "split-spec",
    "device-map",
    "vllm",
    "vllm-serve",
    "sglang",
    "sglang-serve",
    "balance",
    "megatron",
    "torchtitan",
    "deepspeed",
}
_FILES = ("cluster", "requests", "calibration")


@dataclass(frozen=True)
class Stage:
    """Consecutive layers on one host. Layers count from 1, and `layer_end` is included."""

    host: str
    type: str
    rank: int
    """The host's place among all that were offered, from 0."""
    device: int | str
    """A GPU's number or "cpu", where the hosts are the devices of one machine."""
    layer_start: int
    layer_end: int
    name_start: str
    name_end: str
    time_s: float
    compute_s: float
    transfer_s: float
    memory_bytes: int
    headroom_bytes: int | None
    kv_cache_bytes: int | None = None
    """Only in generation."""
    recompute: bool | None = None
    """Only in training: whether it keeps only each layer's input."""


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


class Plan:
    """The best partition. It is made by `plan`."""

    def __init__(self, files: Sequence[str], flags: Mapping[str, object]) -> None:
        self._files = files
        self._flags = flags
        self._others: dict[str, Plan] = {}
        self._contents: dict[Path, bytes] = {}
        self.data: dict[str, Any] = json.loads(self.format("json"))
        """All that `plan --format json` prints."""
        # Later commands must plan from the same figures, and write nothing again.
        once = {"refine", "emit", "emit_from"}
        self._flags = {name: value for name, value in flags.items() if name not in once}
        sources = (*self.data["results"].values(), *map(flags.get, _FILES))
        self._contents = {Path(file): _digest(Path(file)) for file in sources if file}
        self.stages = [
            Stage(**{item.name: stage.get(item.name) for item in fields(Stage)})
            for stage in self.data["stages"]
        ]
        self.bottleneck_s: float = self.data["bottleneck_s"]
        self.samples_per_s: float = self.data["samples_per_s"]
        self.latency_s: float = self.data["latency_s"]
        self.tensor_parallel: int = self.data.get("tensor_parallel", 1)
        # These are None for a forward pass.
        self.ttft_s: float | None = self.data.get("ttft_s")
        self.tpot_s: float | None = self.data.get("tpot_s")
        self.tokens_per_s: float | None = self.data.get("tokens_per_s")
        self.sustained_tokens_per_s: float | None = self.data.get("sustained_tokens_per_s")
        self.requests_per_s: float | None = self.data.get("requests_per_s")
        self.max_context: int | None = self.data.get("max_context")
        self.replicas: int | None = self.data.get("replicas")
        # These are None unless the plan is for requests that arrive.
        self.ttft_p50_s: float | None = self.data.get("ttft_p50_s")
        self.ttft_p99_s: float | None = self.data.get("ttft_p99_s")
        self.tpot_p50_s: float | None = self.data.get("tpot_p50_s")
        self.tpot_p99_s: float | None = self.data.get("tpot_p99_s")
        # And these are None except in training.
        self.step_s: float | None = self.data.get("step_s")
        self.microbatches: int | None = self.data.get("microbatches")

    def format(self, name: str) -> str:
        """What `plan --format NAME` prints."""
        if name in _CONSUMERS:
            self._made_for(name.removesuffix("-serve"))
        return self._run("plan", format=name)

    def balance(self) -> list[int]:
        """The number of layers in each stage, for a pipe that divides `sequential()`."""
        return [stage.layer_end - stage.layer_start + 1 for stage in self.stages]

    def device_map(self) -> dict[str, int | str]:
        """For accelerate's `dispatch_model`, or for `from_pretrained`."""
        return dict(self._made_for("device-map")["device_map"])

    def split_spec(self) -> "dict[str, SplitPoint]":
        """For `torch.distributed.pipelining.pipeline`."""
        from torch.distributed.pipelining import SplitPoint  # noqa: PLC0415

        return dict.fromkeys(self._made_for("split-spec")["split_points"], SplitPoint.BEGINNING)

    def stage_ranks(self) -> list[int]:
        """The rank that must build each stage of `split_spec()`."""
        return [stage["rank"] for stage in self._made_for("split-spec")["stages"]]

    def sequential(
        self,
        stage: int | None = None,
        device: "torch.device | str" = "cpu",
        *,
        model_file: ModelPlace = None,
    ) -> "torch.nn.Sequential":
        """The profiled layers of a stage, counted from 0, or of all. No others are loaded.

        Each layer takes a tensor or a tuple, so pipes that divide a `Sequential` can run them.
        `model_file` names the model or its layers if they have moved.
        """
        from shardprof import _layers  # noqa: PLC0415 (it imports torch, which takes seconds)

        if "tpot_s" in self.data:
            raise UsageError("a decoder's layers each need a cache, so no Sequential can run them")
        chosen = self.stages if stage is None else [self.stages[stage]]
        results = Results(self.data["results"][chosen[0].type])
        return _layers.load(results, chosen, device, model_file)

    def pipeline_stage(
        self,
        microbatch: Examples,
        device: "torch.device | str" = "cpu",
        *,
        model_file: ModelPlace = None,
    ) -> "PipelineStage | None":
        """This rank's stage, for a schedule of `torch.distributed.pipelining`.

        Every rank must call it. One that the plan does not use gets None. `microbatch` is an
        example of the model's inputs, and only the first stage reads it.
        """
        if self.data.get("schedule") == "interleaved":
            raise UsageError("this plan gives a rank several stages; call pipeline_stages()")
        return next(iter(self.pipeline_stages(microbatch, device, model_file=model_file)), None)

    def pipeline_stages(
        self,
        microbatch: Examples,
        device: "torch.device | str" = "cpu",
        *,
        model_file: ModelPlace = None,
    ) -> "list[PipelineStage]":
        """All of this rank's stages, as `ScheduleInterleaved1F1B` takes them."""
        from shardprof import _layers  # noqa: PLC0415

        return _layers.pipeline_stages(
            [stage.rank for stage in self.stages],
            lambda index: self.sequential(index, device, model_file=model_file),
            microbatch,
            device,
            trains="step_s" in self.data,
        )

    def _made_for(self, consumer: str) -> dict[str, Any]:
        """A consumer can cut in fewer places, and needs more memory."""
        if self._flags.get("cuts_for") == consumer:
            return self.data
        if consumer in self._others:
            return self._others[consumer].data
        self._check_files()
        other = self._others[consumer] = Plan(self._files, {**self._flags, "cuts_for": consumer})
        mine, theirs = ([(s.host, s.layer_end) for s in one.stages] for one in (self, other))
        if mine != theirs:
            warnings.warn(
                f"the {consumer} has other stages than this plan, ending at {theirs}; "
                f"plan with cuts_for={consumer!r} to see them",
                stacklevel=3,
            )
        return other.data

    def _check_files(self) -> None:
        for file, digest in self._contents.items():
            if not file.is_file() or _digest(file) != digest:
                raise Error(f"{file} has changed since this plan was made; plan again")

    def _run(self, command: str, /, **flags: object) -> str:
        """Each command plans anew, from the same files."""
        self._check_files()
        return run(command, *self._files, *flag_words({**self._flags, **flags}))

    def __str__(self) -> str:
        return self.format("table")

    def __repr__(self) -> str:
        stages = (f"{one.layer_start}-{one.layer_end} on {one.host}" for one in self.stages)
        return f"<shardprof.Plan: {', '.join(stages)}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@dataclass(frozen=True)
class Verification:
    """What a plan did when it ran. docs/formats.md describes the figures."""

    outputs_match: bool | None
    """None for a `server`, whose outputs are not compared."""
    predicted: dict[str, Any]
    measured: dict[str, Any]
    data: dict[str, Any] = field(repr=False)
    """All that `verify --format json` prints."""
    gradients_match: bool | None = None
    """Only in training."""
    original_matches: bool | None = None
    """None if the model that the layers were made from was not compared with them."""


def plan(
    results: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (), **flags: object
) -> Plan:
    """Plans for `stages` equal hosts, for a host for each of several results, or a `cluster`."""
    if "format" in flags:
        raise UsageError("a plan has every format; call its format() for one")
    listed = [results] if isinstance(results, str | os.PathLike) else results
    flags |= {name: Path(str(flags[name])).absolute() for name in _FILES if flags.get(name)}
    return Plan([str(Path(one).absolute()) for one in listed], flags)


def _run_verify(plan: Plan, flags: Mapping[str, object]) -> str:
    """It runs the plan's own stages, unless the flags ask for others."""
    if flags.keys() & {"partition", "emitted", "stages", "add", "cluster"}:
        limits = {"max_ttft", "max_tpot", "max_latency"} & plan._flags.keys()
        chosen = {key: plan.data.get(key) for key in ("users", "context") if limits}
        return plan._run("verify", **{**dict.fromkeys(limits), **chosen, **flags})
    plan._check_files()
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as saved:
        json.dump(plan.data, saved)
        saved.flush()
        return run("verify", *flag_words({"plan": saved.name, **flags}))


def verify(plan: Plan, **flags: object) -> Verification:
    """Runs the plan as a pipeline on this machine. Wrong outputs are a result, not an exception."""
    if {"buffers_in", "buffers_out"} & plan._flags.keys():
        raise UsageError(
            "verify runs queues of two batches; plan without buffers_in and buffers_out"
        )
    try:
        output = _run_verify(plan, {**flags, "format": "json"})
    except Error as error:
        if not error.output:
            raise
        warnings.warn(str(error), stacklevel=2)
        output = error.output
    data = json.loads(output)
    return Verification(
        data.get("outputs_match"),
        data["predicted"],
        data["measured"],
        data,
        data.get("gradients_match"),
        data.get("original_matches"),
    )
