"""How long profiles take under default flags, and whether the README's own commands come true."""

import statistics
from collections.abc import Callable
from pathlib import Path

from accuracy import MODELS
from generation import MODEL, TIMES
from harness import (
    PROGRAM,
    Argument,
    against,
    error_cell,
    json_of,
    print_heading,
    print_row,
    profile,
    read_yaml,
    run,
)
from large_models import fresh_cache
from tally import Tally, interval_cells

_PROMPT, _GEN = 512, 128
_MOST_CONVERSATIONS = 4


def _ratio_cell(ratios: list[float], most: float) -> str:
    middle = statistics.median(ratios)
    return against(f"{middle:.2f} ({min(ratios):.2f} to {max(ratios):.2f})", middle <= most)


def report_readme(runs: int, flags: list[Argument], folder: Path) -> None:
    """Every other profile starts with an empty cache, and so exports the model first."""
    results = folder / "readme.yml"
    command = ("-m", MODEL, "-p", _PROMPT, "-n", _GEN, *flags)
    tallies = {key: Tally(key, 0.05) for key in TIMES}
    ratios: dict[str, list[float]] = {"with its export": [], "of a cached model": []}
    scatter: dict[str, list[float]] = {key: [] for key in TIMES}
    starts = []
    for _ in range((runs + 1) // 2):
        with fresh_cache(folder):
            for found in ratios.values():
                seconds = profile(results, *command)
                verify: list[Argument] = ["verify", results, "--stages", 2, "--no-original"]
                verdict, again = json_of(*verify), json_of(*verify)
                measured = verdict["measured"]
                found.append(seconds / (measured["ttft_s"] + (_GEN - 1) * measured["tpot_s"]))
                for key, tally in tallies.items():
                    tally.verdicts.append(verdict)
                    scatter[key].append(again["measured"][key] / measured[key] - 1)
            starts.append(profile(results, *command, "-L", 1, "-i", 1, "--no-warmup"))
    print_heading(["Figure", "Result", "Target"])
    for name, found in ratios.items():
        cell = _ratio_cell(found, _MOST_CONVERSATIONS)
        print_row([f"The profile {name}, over its conversation", cell, str(_MOST_CONVERSATIONS)])
    for key, tally in tallies.items():
        print_row([f"{TIMES[key]}: error", error_cell(tally.errors("total"), 0.05), "5%"])
        print_row([f"{TIMES[key]}: one run against the next", error_cell(scatter[key], 0.05), ""])
        print_row([f"{TIMES[key]}: intervals", ", ".join(interval_cells([tally])), "80%, ±10%"])
    start = statistics.median(starts)
    print_row(["A cached model's first finished row", against(f"{start:.2f} s", start <= 1), "1 s"])


def report_default_sweep(runs: int, other: Path | None, folder: Path) -> None:
    """`other` is a build to take turns with."""
    results = folder / "default.yml"
    model = ("-m", MODELS["ViT-B"])

    def timer(program: Path) -> Callable[[], float]:
        def seconds(*flags: Argument) -> float:
            results.unlink(missing_ok=True)
            return run(program, "profile", "-o", results, *model, *flags)

        seconds("-L", 1, "-i", 1)  # fills the cache
        return seconds

    ours, theirs, errors = [], [], []
    for _ in range(runs):
        if other:
            theirs.append(timer(other)())
        ours.append(timer(PROGRAM)())
        profile(results, *model, "--mode", "individual,range")
        found = read_yaml(results)
        summed = sum(row["time"] for row in found["profile_data"])
        errors.append(summed / found["ranges"][0]["time"] - 1)
    print_heading(["Figure", "Result", "Target"])
    print_row(["A default profile of ViT-B", f"{statistics.median(ours):.1f} s", ""])
    if other:
        ratios = [one / two for one, two in zip(ours, theirs, strict=True)]
        print_row(["The same, over the other build's", _ratio_cell(ratios, 0.5), "0.5"])
    print_row(["Its sum against the whole model", error_cell(errors, 0.03), "3%"])
