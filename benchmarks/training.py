"""How well plans for training come true, in `verify` and in PyTorch, and how fast they are made."""

import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from accuracy import MODELS
from harness import absolute_errors, against, json_of, print_heading, print_row, profile, stdout_of
from tally import memory_cell

_TOKENS = 128
_FLAGS = {"GPT-2": ("--seq-len", _TOKENS, "-b", 1), "ViT-B": ("-b", 1), "ResNet-50": ("-b", 2)}
_STEP = ("--stages", 2, "--microbatches", 4)
_SCHEDULES = ("1f1b", "gpipe")
_MOST_ERROR, _MOST_ERROR_IN_PYTORCH = 0.10, 0.15
_MEMORY_ERRORS = (-0.02, 0.10)
_MOST_PLANNING_S = 2
_TORCHRUN = (
    *("env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", sys.executable),
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
)
_ALLOCATORS = {
    "Keeps freed memory": ("env", "MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=-1"),
    "Default": (),
}
_EXAMPLE = Path(__file__).resolve().parents[1] / "examples/training_rank.py"


def _profile(name: str, results: Path) -> None:
    profile(results, "-m", MODELS[name], "--train", *_FLAGS[name], "--threads", 1)


def _median_and_worst(errors: Sequence[float], target: float) -> list[str]:
    return [against(f"{error:.1%}", error <= target) for error in absolute_errors(errors)]


def _cells(verdicts: list[Any]) -> list[str]:
    return [
        *_median_and_worst([one["errors"]["step_s"]["total"] for one in verdicts], _MOST_ERROR),
        f"{statistics.median(abs(one['errors']['step_s']['model']) for one in verdicts):.1%}",
        memory_cell(verdicts, *_MEMORY_ERRORS),
        f"{max(one['gradient_error'] for one in verdicts):.0e}",
    ]


def report_training(names: Sequence[str], runs: int, folder: Path) -> None:
    columns = [
        "Absolute error in the step (10%): median",
        "Worst",
        "Without drift",
        "Peak RSS (-2% to +10%)",
        "Gradients",
    ]
    print_heading(["Model", "Schedule", *columns])
    for name in filter(_FLAGS.__contains__, names):
        verdicts: dict[str, list[Any]] = {schedule: [] for schedule in _SCHEDULES}
        for number in range(runs):
            results = folder / f"{name}-training-{number}.yml"
            _profile(name, results)
            for schedule, own in verdicts.items():
                own.append(json_of("verify", results, *_STEP, "--schedule", schedule))
                results.with_suffix(f".{schedule}.json").write_text(json.dumps(own[-1]))
        for schedule, own in verdicts.items():
            print_row([name, schedule, *_cells(own)])


def _even_split(plan: Any, results: Path) -> Any:
    """The blocks in equal numbers, as a framework divides them when it is told nothing."""
    structure = yaml.safe_load(results.read_text(encoding="utf-8"))["structure"]
    blocks = [layer["module"] for layer in structure if layer["blocks"]]
    return {**plan, "split_points": [blocks[len(blocks) // 2]]}


def _steps_in_pytorch(prefix: Sequence[str], files: Sequence[Path]) -> list[float]:
    """The median step of each plan, without its first."""
    printed = stdout_of([*prefix, *_TORCHRUN, _EXAMPLE, MODELS["GPT-2"], _TOKENS, 5, *files])
    steps = [json.loads(line) for line in printed.splitlines()]
    return [
        statistics.median([one["seconds"] for one in steps if one["plan"] == str(file)][1:])
        for file in files
    ]


def report_pipelining(runs: int, folder: Path) -> None:
    """GPT-2's plan and its even split take turns under Schedule1F1B."""
    results, files = folder / "pipelining.yml", [folder / "plan.json", folder / "even.json"]
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in _ALLOCATORS}
    for _ in range(runs):
        _profile("GPT-2", results)
        plan = json_of("plan", results, *_STEP, "--one-machine", "--cuts-for", "split-spec")
        for file, own in zip(files, (plan, _even_split(plan, results)), strict=True):
            file.write_text(json.dumps(own), encoding="utf-8")
        for name, prefix in _ALLOCATORS.items():
            plan_s, even_s = _steps_in_pytorch(prefix, files)
            found[name].append((plan["step_s"] / plan_s - 1, even_s / plan_s - 1))
    print_heading(
        [
            "Allocator",
            "Absolute error in the step (15%): median",
            "Worst",
            "Gain over an even split",
            "Least",
        ]
    )
    for name, pairs in found.items():
        errors, gains = zip(*pairs, strict=True)
        both = statistics.median(gains), min(gains)
        print_row(
            [
                name,
                *_median_and_worst(errors, _MOST_ERROR_IN_PYTORCH),
                *(against(f"{gain:+.1%}", gain > 0) for gain in both),
            ]
        )


def _write_cluster(folder: Path, layers: int, types: int, hosts: int, seed: int) -> Path:
    """Layers of about equal size, and hosts that need to recompute in the early stages."""
    draw = random.Random(seed).uniform
    model = [(draw(0.02, 0.06), int(draw(2e8, 4e8)), int(draw(1e8, 3e8))) for _ in range(layers)]
    cluster = {}
    for kind in range(types):
        speed = draw(0.7, 1.4)
        rows = []
        for number, (forward_s, weights, saved) in enumerate(model, 1):
            own_s = forward_s * speed * draw(0.95, 1.05)
            rows.append(
                {"layer": number, "shape_in": [[2**20]], "shape_out": [[2**20]]}
                | {"time": 3 * own_s, "forward_time": own_s, "backward_time": 2 * own_s}
                | {"optimizer_time": weights / 4e9, "memory": weights / 1e6, "master_bytes": 0}
                | {"gradient_bytes": weights, "optimizer_bytes": 2 * weights}
                | {"saved_bytes": saved, "peak_bytes": 2 * saved, "optimizer_peak_bytes": saved}
                | {"saved_recomputing_bytes": 2**22, "gradient_out_bytes": 2**22}
            )
        results = {"model_name": "m", "dtype": "torch.float32", "batch_size": 1, "layers": layers}
        results |= {"training": {"optimizer": "adamw"}, "runtime": {"resident_bytes": 10**8}}
        text = yaml.safe_dump({**results, "profile_data": rows})
        (folder / f"type{kind}.yml").write_text(text, encoding="utf-8")
        names = [f"h{kind}-{i}" for i in range(hosts)]
        cluster[f"t{kind}"] = {"results": f"type{kind}.yml", "hosts": names, "memory": "24GB"}
    path = folder / "cluster.yml"
    path.write_text(yaml.safe_dump({"types": cluster}), encoding="utf-8")
    return path


def report_training_planner(runs: int, folder: Path) -> None:
    print_heading(["Layers", "Types x hosts", "Schedule", "Search", "Longest time (2 s)"])
    for types, hosts in ((1, 16), (4, 4), (16, 1)):
        for schedule in (*_SCHEDULES, "interleaved"):
            seconds, plans = [], []
            for seed in range(runs):
                flags = ("--cluster", _write_cluster(folder, 128, types, hosts, seed))
                start = time.perf_counter()
                plans.append(json_of("plan", *flags, "--bandwidth=10Gbps", "--schedule", schedule))
                seconds.append(time.perf_counter() - start)
            gap = max(plan["step_s"] / plan["lower_bound_s"] - 1 for plan in plans)
            search = "exact" if all(p["exact"] for p in plans) else f"within {gap:.2%} of the best"
            taken = against(f"{max(seconds):.2f} s", max(seconds) < _MOST_PLANNING_S)
            print_row(["128", f"{types} x {hosts}", schedule, search, taken])
