"""What each correction does for the error, and how that compares with another build.

Runs are recorded first. The estimators then work offline, on the trial's raw samples: each writes
its factors into a copy of the results, and `plan` predicts the partition that had been run.
"""

import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from accuracy import MODELS
from generation import MODEL
from harness import PROGRAM, Argument, json_of, print_heading, print_row, read_yaml, stdout_of
from made_up import save_linears

CORRECTIONS = ("stages against layers", "outliers", "sharing", "waiting", "hand-overs")
_PERIODS = 8


def _cases(folder: Path) -> dict[str, tuple[list[Argument], list[list[Argument]]]]:
    """The flags of each profile, and those of each run of it."""
    one: list[Argument] = ["--threads", 1]
    decoder: list[Argument] = ["-m", MODEL, "--dtype", "float32", "-p", 32, "-n", 8]
    return {
        "Tiny": (["-M", save_linears(folder / "tiny", 20, 256), "-s", 256, "-b", 8, *one], [[]]),
        "Large": (
            ["-M", save_linears(folder / "large", 24, 2048), "-s", 2048, "-b", 1, *one],
            [[]],
        ),
        "ResNet-50": (["-m", MODELS["ResNet-50"], "-b", 1, *one], [[]]),
        "Training": (
            ["-m", "timm:resnet18.a1_in1k", "--train", "-b", 1, *one],
            [["--microbatches", 4]],
        ),
        "SmolLM2": ([*decoder, *one], [["--users", 1], ["--users", 4]]),
    }


def _profile(program: Path, results: Path, flags: list[Argument]) -> Any:
    """Like the runs, it is kept if an earlier call has left it in the folder."""
    if not results.exists():
        stdout_of([program, "profile", "-o", results, *flags])
    return read_yaml(results)


def _verdicts(results: Path, runs: list[list[Argument]]) -> Any:
    file = results.with_suffix(".json")
    if not file.exists():
        verify: list[Argument] = ["verify", results, "--stages", 2, "--no-original"]
        file.write_text(json.dumps([json_of(*verify, *run) for run in runs]), encoding="utf-8")
    return json.loads(file.read_text(encoding="utf-8"))


def _ratio(times: list[Any], others: list[Any]) -> float:
    """The median over the periods of their median ratio. Each round is a time or a list of them."""
    sums = [np.array([np.sum(one) for one in rounds]) for rounds in (times, others)]
    ratios = sums[0] / sums[1]
    periods = np.arange(len(ratios)) * min(_PERIODS, len(ratios)) // len(ratios)
    return statistics.median(float(np.median(ratios[periods == one])) for one in set(periods))


def _factor_without(correction: str, factor: dict[str, Any], trial: list[Any]) -> float:
    """A factor is the product of a ratio of samples and of the outliers, or of the waiting."""
    key = max(factor["stages"], 2), factor.get("phase"), factor.get("batch")
    [own] = (one for one in trial if (one["stages"], one.get("phase"), one.get("batch")) == key)
    if factor["stages"] == 1:
        ratio = _ratio(own["in_turn"], own["layers"])
        parts = {"stages against layers": ratio, "outliers": factor["factor"] / ratio}
    else:
        ratio = _ratio(own["at_once"], own["in_turn"])
        parts = {"sharing": ratio, "waiting": factor["factor"] / ratio}
    return float(np.prod([part for name, part in parts.items() if name != correction]))


def _without(correction: str, results: dict[str, Any]) -> dict[str, Any]:
    factors = [
        {**one, "factor": _factor_without(correction, one, results["trial"])}
        for one in results["profile_data"][0]["factors"]
    ]
    rows = [{**row, "factors": factors} for row in results["profile_data"]]
    left_out = "hand_over" if correction == "hand-overs" else None
    runtime = {key: value for key, value in results["runtime"].items() if key != left_out}
    return {**results, "profile_data": rows, "runtime": runtime}


def _in_two_groups(factors: list[Any]) -> list[Any]:
    """Keeps the factors of a batch of 2, and makes one of 4 too slow to be planned."""
    found = [one for one in factors if one["batch"] != 4]
    small = {one["stages"]: one["factor"] for one in found if one["phase"] == "decode"}
    for large in (one for one in factors if one["batch"] == 4):
        between = (2 * small[large["stages"]] + large["factor"]) / 3
        found += [{**large, "batch": 2, "factor": between}, {**large, "factor": 10}]
    return found


def _errors(
    results: dict[str, Any], verdict: Any, flags: list[Argument], scratch: Path
) -> Iterator[tuple[str, float]]:
    """Those results predict the stages, and the groups of users, that have run."""
    if verdict.get("groups") == 2:
        rows = [
            {**row, "factors": _in_two_groups(row["factors"])} for row in results["profile_data"]
        ]
        results = {**results, "profile_data": rows}
    scratch.write_text(json.dumps(results), encoding="utf-8")
    stages = verdict["predicted"]["stages"]
    partition = ",".join(f"{one['layer_start']},{one['layer_end']}" for one in stages)
    plan = json_of("plan", scratch, "--partition", partition, "--one-machine", *flags)
    users = f", {len(verdict['prompt'])} at once" if "prompt" in verdict else ""
    for key in verdict["errors"]:
        time = {"ttft_s": ", first token", "tpot_s": ", per token"}.get(key, "")
        yield users + time, abs(plan[key] / verdict["measured"][key] - 1)


def report_corrections(runs: int, other: Path | None, folder: Path) -> None:
    """`other` is another build's program. Its profile follows each run, as ours precedes it."""
    table: dict[str, dict[str, list[float]]] = {}
    cases = _cases(folder)
    for number, (name, (flags, run_flags)) in itertools.product(range(runs), cases.items()):
        file = folder / f"{name}-corrections-{number}.yml"
        variants = {"With all": _profile(PROGRAM, file, flags)}
        verdicts = _verdicts(file, run_flags)
        variants |= {f"Without {one}": _without(one, variants["With all"]) for one in CORRECTIONS}
        if other:
            variants["The other build"] = _profile(other, file.with_suffix(".other.yml"), flags)
        for variant, results in variants.items():
            for verdict, own in zip(verdicts, run_flags, strict=True):
                for time, error in _errors(results, verdict, own, folder / "variant.yml"):
                    table.setdefault(name + time, {}).setdefault(variant, []).append(error)
    print_heading(["Median absolute error", *next(iter(table.values()))])
    for line, errors in table.items():
        print_row([line, *(f"{statistics.median(own):.1%}" for own in errors.values())])
