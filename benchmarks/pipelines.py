"""How well `verify` bears out the plans for a forward pass on one machine."""

import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from accuracy import MODELS
from harness import Argument, against, json_of, print_heading, print_row, profile
from made_up import save_layers, save_linears
from tally import COLUMNS, Runs, Tally, interval_cells, memory_cell

# Layers, their width, and the batch.
MADE_UP = {"tiny": (20, 256, 8), "large": (24, 2048, 1)}
_UNEVEN_WIDTHS = (256, 2048, 512, 1024, 1024, 256, 256, 3072, 256, 768, 1536, 128)
_MOST_LOSS = 0.02
_LEAST_GAIN = 0.05  # for which the even split is run too


def _span(values: Sequence[float]) -> str:
    return f"{min(values):+.1%} to {max(values):+.1%}"


def _model_flags(name: str, flags: Sequence[str], folder: Path) -> list[Argument]:
    if name in MODELS:
        return ["-m", MODELS[name], *flags]
    count, width, batch = MADE_UP[name]
    return ["-M", save_linears(folder / name, count, width), "-s", width, *flags, "-b", batch]


def _tally_of(name: str, runs: Runs, flags: Sequence[str], folder: Path) -> Tally:
    model = _model_flags(name, flags, folder)
    tally = Tally("bottleneck_s", 0.05, 0.10)
    for number in runs.until_settled([tally]):
        results = folder / f"{name}-pipeline-{number}.yml"
        profile(results, *model, "--threads", 1)
        gain = json_of("plan", results, "--stages", 2, "--one-machine")["even_split"]["gain"]
        baseline = ["--against", "even"] if gain > _LEAST_GAIN else []
        tally.verdicts.append(json_of("verify", results, "--stages", 2, *baseline))
        results.with_suffix(".json").write_text(json.dumps(tally.verdicts[-1]))
    return tally


def _other_cells(tally: Tally) -> list[str]:
    predicted_gains, gains = [], []
    for run in tally.verdicts:
        for even in run.get("against", []):
            predicted_s = run["predicted"]["bottleneck_s"]
            predicted_gains.append(even["predicted"]["bottleneck_s"] / predicted_s - 1)
            gains.append(even["gain"])
    return [
        memory_cell(tally.verdicts, -0.03, 0.10),
        *(
            f"{statistics.median(own):+.1%} ({_span(own)})" if own else ""
            for own in (predicted_gains, gains)
        ),
    ]


def report_pipelines(names: Sequence[str], runs: Runs, flags: Sequence[str], folder: Path) -> None:
    print_heading(["Model", *COLUMNS])
    tallies = {}
    for name in names:
        tallies[name] = _tally_of(name, runs, flags, folder)
        print_row([name, *tallies[name].cells()])
    print_row(["All", *[""] * 5, *interval_cells(list(tallies.values()))])
    print()
    print_heading(
        ["Model", "Peak RSS (-3% to +10%)", "Gain over an even split: predicted", "Measured"]
    )
    for name, tally in tallies.items():
        print_row([name, *_other_cells(tally)])


def _baselines_by_speed(results: Path, ours: str, others: list[str], *flags: Argument) -> list[Any]:
    baselines = [f"--against={other}" for other in others]
    run = json_of("verify", results, "--partition", ours, *baselines, *flags)
    return sorted(run["against"], key=lambda baseline: baseline["gain"])


def report_cuts(runs: int, folder: Path) -> None:
    """Every two-stage cut runs in turns with the plan."""
    sizes = itertools.pairwise(_UNEVEN_WIDTHS)
    layers = save_layers(folder / "uneven", [torch.nn.Linear(*size) for size in sizes])
    last = len(_UNEVEN_WIDTHS) - 1
    results = folder / "uneven.yml"
    cuts, losses, gaps = [], [], []
    for _ in range(runs):
        profile(results, "-M", layers, "-s", _UNEVEN_WIDTHS[0], "-b", 32, "--threads", 1)
        plan = json_of("plan", results, "--stages", 2, "--one-machine")
        cuts.append(plan["stages"][0]["layer_end"])
        ours, *others = (
            f"1,{cut},{cut + 1},{last}" for cut in sorted(range(1, last), key=cuts[-1].__ne__)
        )
        best = _baselines_by_speed(results, ours, others, "--microbatches", 100)[:2]
        # The fastest of many short runs is partly the luckiest, so the best two run again.
        gaps.append(
            _baselines_by_speed(results, ours, [one["partition"] for one in best])[0]["gain"]
        )
        losses.append(max(1 / (1 + gaps[-1]) - 1, 0))
    print_heading(
        ["Runs", "Cuts chosen", "Behind the fastest: median (2%)", "Worst", "The best other cut"]
    )
    print_row(
        [
            *(str(runs), ", ".join(map(str, sorted(set(cuts))))),
            *(
                against(f"{loss:.1%}", loss <= _MOST_LOSS)
                for loss in (statistics.median(losses), max(losses))
            ),
            _span(gaps),
        ]
    )
