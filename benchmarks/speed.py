"""How long sweeps and quick commands take, and the orchestrator's memory."""

import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from accuracy import MODELS
from harness import (
    CheckError,
    against,
    peak_megabytes,
    print_heading,
    print_row,
    profile,
    read_yaml,
    run,
    shardprof,
)
from made_up import save_linears

_VIT = ("-m", MODELS["ViT-B"])
_VIT_LAYERS = 48
_ONE_PASS = ("--warmup-passes", "1", "-i", "1")
_BARE_TARGETS = {8: 1.6, 1: 3}
_PEER_TARGETS = {8: 3, 1: 7}
# OpenMP's threads spin for 0.2 s after their last work.
_SETTLE_S = 0.3


def _alternate(runs: int, *steps: Callable[[], float]) -> list[list[float]]:
    """Each step's results. They take turns, so that drift falls on all alike."""
    rounds = [[step() for step in steps] for _ in range(runs)]
    return [list(results) for results in zip(*rounds, strict=True)]


def _ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def _seconds(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} s"


def _report_sweep(batch: int, runs: int, peer: str | None, folder: Path) -> None:
    model = torch.jit.load(folder / "vit.pt")
    images = torch.randn(batch, 3, 224, 224)

    def two_passes() -> float:
        start = time.perf_counter()
        with torch.no_grad():
            model(images)
            model(images)
        seconds = time.perf_counter() - start
        time.sleep(_SETTLE_S)
        return seconds

    def ours() -> float:
        return profile(folder / "sweep.yml", *_VIT, *_ONE_PASS, "-b", batch)

    def theirs() -> float:
        output = folder / "peer.yml"
        output.unlink(missing_ok=True)
        words = shlex.split(peer or "")
        seconds = run(
            *(w.replace("{batch}", str(batch)).replace("{output}", str(output)) for w in words)
        )
        if "{output}" in str(peer) and len(read_yaml(output)["profile_data"]) != _VIT_LAYERS:
            raise CheckError(f"the peer did not profile {_VIT_LAYERS} layers")
        return seconds

    steps = [two_passes, ours, *([theirs] if peer else [])]
    _alternate(1, *steps)  # fills the caches
    bare, sweeps, *peers = _alternate(runs, *steps)
    name = f"ViT-B sweep at batch {batch}"
    cost = _ratio(sweeps, bare)
    print_row(
        [
            f"{name}, against two bare passes",
            f"{_seconds(sweeps)}, {_seconds(bare)}",
            against(f"{cost:.2f} times as long", cost <= _BARE_TARGETS[batch]),
            str(_BARE_TARGETS[batch]),
        ]
    )
    for times in peers:
        gain, target = _ratio(times, sweeps), _PEER_TARGETS[batch]
        print_row(
            [
                f"{name}, against the peer",
                f"{_seconds(sweeps)}, {_seconds(times)}",
                against(f"{gain:.1f} times as fast", gain >= target),
                str(target),
            ]
        )


def _report_scaling(flags: Sequence[str], runs: int, folder: Path) -> None:
    def sweep_of(count: int) -> Callable[[], float]:
        layers = save_linears(folder / f"{count}-layers", count, 512)
        return lambda: profile(folder / "scaling.yml", "-M", layers, "-s", 512, *flags)

    many, few = _alternate(runs, sweep_of(480), sweep_of(48))
    growth = _ratio(many, few)
    print_row(
        [
            f"480 layers against 48, `{' '.join(flags)}`",
            f"{_seconds(many)}, {_seconds(few)}",
            against(f"{growth:.1f} times as long", growth <= 12),
            "12",
        ]
    )


def _orchestrator_megabytes(results: Path) -> float:
    results.unlink(missing_ok=True)
    return peak_megabytes("profile", *_VIT, "-b", 1, "-o", results, every_s=0.02)


def _report_orchestrator(runs: int, folder: Path) -> None:
    results = folder / "default.yml"
    megabytes = statistics.median(_orchestrator_megabytes(results) for _ in range(runs))
    size = against(f"{megabytes:.0f} MB", megabytes < 50)
    print_row(["The orchestrator's peak memory on ViT-B", "", size, "50 MB"])
    for name, command in {"--help": ["--help"], "show": ["show", str(results)]}.items():
        ms = 1000 * statistics.median(shardprof(*command) for _ in range(10 * runs))
        print_row([f"`shardprof {name}`", "", against(f"{ms:.0f} ms", ms <= 50), "50 ms"])


def report_speed(runs: int, peer: str | None, folder: Path) -> None:
    print_heading(["Work", "Times", "Result", "Target"])
    shardprof("export", MODELS["ViT-B"], "-o", folder / "vit.pt")
    for batch in _PEER_TARGETS:
        _report_sweep(batch, runs, peer, folder)
    _report_scaling(_ONE_PASS, runs, folder)
    _report_scaling(("-i", "30", "--no-trial"), runs, folder)
    _report_orchestrator(runs, folder)
