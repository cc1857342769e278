"""How well the rows of single layers predict measured ranges, and each other."""

import itertools
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness import CheckError, against, print_heading, print_row, profile, read_yaml
from made_up import save_linears

MODELS = {
    "ViT-B": "google/vit-base-patch16-224",
    "BERT": "google-bert/bert-base-uncased",
    "GPT-2": "openai-community/gpt2",
    "ResNet-50": "timm:resnet50.a1_in1k",
}
_RANDOM_RANGES = 10
_SHORTEST_RANGE = 4

Results = dict[str, Any]
Row = dict[str, Any]


def _random_ranges(layers: int, seed: int) -> str:
    spans = itertools.combinations(range(1, layers + 1), 2)
    allowed = [(a, b) for a, b in spans if _SHORTEST_RANGE <= b - a + 1 < layers]
    return ",".join(f"{a}-{b}" for a, b in random.Random(seed).sample(allowed, _RANDOM_RANGES))


def _time(row: Row) -> float:
    return float(row["compute_time" if "compute_time" in row else "time"])


def _mean_time(row: Row) -> float:
    """Means add up under any noise, so what is left between them is the method's own bias."""
    return float(statistics.mean(row["timing"].get("compute_samples", row["timing"]["samples"])))


def _layers_in(results: Results, span: Row) -> list[Row]:
    return list(results["profile_data"][span["layer_start"] - 1 : span["layer_end"]])


def _stage_time(rows: Sequence[Row], time: Callable[[Row], float]) -> float:
    """Their sum, less what a GPU overlaps; see docs/gpu.md."""
    host = device = 0.0
    for row in rows:
        if "device_time" in row:
            device = max(device + min(row["device_time"], time(row)), host + time(row))
            host += min(row["launch_time"], time(row))
        else:
            host = device = device + time(row)
    return device


def time_errors(results: Results, time: Callable[[Row], float] = _time) -> list[float]:
    """Of the summed layers against each range, as shares of the range."""
    return [
        _stage_time(_layers_in(results, span), time) / time(span) - 1 for span in results["ranges"]
    ]


def memory_errors(results: Results) -> list[tuple[float, bool]]:
    """The same for memory, each with whether it is within 1%, or 0.1 MB a layer."""
    errors = []
    for span in results["ranges"]:
        rows = _layers_in(results, span)
        shared = [item for row in rows for item in row["shared_weights"].items()]
        repeated = sum(size for _, size in shared) - sum(dict(shared).values())
        error = abs(sum(row["memory"] for row in rows) - repeated / 1e6 - span["memory"])
        errors.append((error / span["memory"], error <= max(span["memory"] / 100, len(rows) / 10)))
    return errors


def spreads(results: Results) -> list[float]:
    """The coefficient of variation within each set of three or more layers that are alike."""
    alike = defaultdict(list)
    for row in results["profile_data"]:
        kind = re.sub(r"\d+", "", row["name"])
        alike[kind, row["weights_bytes"], str(row["shape_in"]), str(row["shape_out"])].append(row)
    sets = [list(map(_time, rows)) for rows in alike.values() if len(rows) >= 3]
    return [statistics.stdev(times) / statistics.mean(times) for times in sets]


def share_difference(first: Results, second: Results) -> float:
    """The median, over the layers, of how much a layer's share of the total differs."""

    def shares(results: Results) -> list[float]:
        times = list(map(_time, results["profile_data"]))
        return [time / sum(times) for time in times]

    pairs = zip(shares(first), shares(second), strict=True)
    return statistics.median(abs(a - b) / ((a + b) / 2) for a, b in pairs)


def _cells(runs: Sequence[Results]) -> list[str]:
    def cell(values: Sequence[float], target: float) -> str:
        middle = statistics.median(values)
        return against(f"{middle:.1%}", middle <= target)

    errors = [[abs(error) for error in time_errors(run)] for run in runs]
    worst = max(map(max, errors))
    memory = [error for run in runs for error in memory_errors(run)]
    whole = [
        abs(error)
        for run in runs
        for span, error in zip(run["ranges"], time_errors(run), strict=True)
        if (span["layer_start"], span["layer_end"]) == (1, run["layers"])
    ]
    return [
        cell(whole, 0.03),
        cell(list(map(statistics.median, errors)), 0.03),
        against(f"{worst:.1%}", worst <= 0.10),
        f"{statistics.median(e for run in runs for e in time_errors(run, _mean_time)):+.1%}",
        cell([max(spreads(run)) for run in runs], 0.05),
        cell(list(itertools.starmap(share_difference, itertools.combinations(runs, 2))), 0.05),
        against(f"{max(memory)[0]:.1%}", all(is_within for _, is_within in memory)),
    ]


def report_models(names: Sequence[str], runs: int, flags: Sequence[str], folder: Path) -> None:
    print_heading(
        [
            *("Model", "Time: whole model (3%)", "Median of all ranges (3%)"),
            *(
                "Worst range of any run (10%)",
                "Bias, by means",
                "Spread of the least even identical layers (5%)",
            ),
            *("Share, run to run (5%)", "Memory: worst range (1%, or 0.1 MB a layer)"),
        ]
    )
    for name in names:
        model = ["-m", MODELS[name], *flags, "--no-trial"]
        profile(folder / "count.yml", *model, "-L", 1, "-i", 1, "--no-warmup")
        layers = read_yaml(folder / "count.yml")["layers"]
        measured = []
        for seed in range(runs):
            path = folder / f"{name}-{seed}.yml"
            ranges = _random_ranges(layers, seed)
            profile(path, *model, "--mode", "individual,range", "--ranges", ranges)
            measured.append(read_yaml(path))
            if any("group" in row for row in measured[-1]["ranges"]):
                raise CheckError(f"{name} and its ranges do not fit in memory together; lower -b")
        print_row([name, *_cells(measured)])


def report_short_layers(runs: int, folder: Path) -> None:
    print_heading(
        [
            "20 layers, batch 8",
            "A layer",
            "Bias of the sum against the whole",
            "Median absolute error of all ranges",
            "The same bias with `--no-warmup`",
        ]
    )
    results = folder / "short.yml"
    for width in (16, 256, 1536):
        layers = save_linears(folder / f"linear-{width}", 20, width)
        sweep = ["-M", str(layers), "-s", str(width), "--mode", "individual,range", "--no-trial"]
        times: list[float] = []
        errors: list[float] = []
        all_errors: list[float] = []
        cold_errors: list[float] = []
        for seed in range(runs):
            profile(results, *sweep, "--no-warmup")
            cold_errors += time_errors(read_yaml(results))
            profile(results, *sweep)
            errors += time_errors(read_yaml(results))
            times += map(_time, read_yaml(results)["profile_data"])
            profile(results, *sweep, "--ranges", _random_ranges(20, seed))
            all_errors += map(abs, time_errors(read_yaml(results)))
        print_row(
            [
                f"`Linear({width}, {width})`",
                f"{statistics.median(times) * 1e6:.0f} us",
                f"{statistics.median(errors):+.0%}",
                f"{statistics.median(all_errors):.0%}",
                f"{statistics.median(cold_errors):+.0%}",
            ]
        )
