"""What the benchmarks share: running the program, and printing tables."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

PROGRAM = Path(
    os.environ.get("SHARDPROF_PROGRAM", Path(__file__).resolve().parents[1] / "build/bin/shardprof")
)

Argument = str | int | Path


class CheckError(Exception):
    """A command failed, or a model is not cut or measured as it should be."""


def stdout_of(command: Sequence[Argument], cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, cwd=cwd)
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise CheckError(f"{' '.join(words[:2])} exited with {done.returncode}: {cause}")
    return done.stdout


def run(*command: Argument, cwd: Path | None = None) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    stdout_of(command, cwd)
    return time.perf_counter() - start


def json_of(*arguments: Argument) -> Any:
    return json.loads(stdout_of([PROGRAM, *arguments, "--format", "json"]))


def peak_megabytes(*arguments: Argument, every_s: float) -> float:
    """The program's own peak resident memory. A child's `ru_maxrss` would include others'."""
    command = [str(word) for word in (PROGRAM, *arguments)]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", status))])
            time.sleep(every_s)
    if process.returncode != 0:
        raise CheckError(f"{arguments[0]} exited with {process.returncode}")
    return peak * 1024 / 1e6


def shardprof(*arguments: Argument) -> float:
    return run(PROGRAM, *arguments)


def profile(results: Path, *arguments: Argument) -> float:
    """Measures from the start, into a new file."""
    results.unlink(missing_ok=True)
    return shardprof("profile", "-o", results, *arguments)


def read_yaml(path: Path) -> Any:
    return yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader)


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def against(text: str, is_met: bool) -> str:
    """A figure, marked if it misses its target."""
    return text if is_met else f"**{text} (miss)**"


def absolute_errors(errors: Iterable[float]) -> tuple[float, float]:
    """Their median and their worst. Errors of opposite signs must not cancel."""
    sizes = [abs(error) for error in errors]
    return statistics.median(sizes), max(sizes)


def error_cell(errors: Sequence[float], target: float) -> str:
    """The median absolute error, and the span of the signed ones."""
    middle, _ = absolute_errors(errors)
    return against(f"{middle:.1%} ({min(errors):+.1%} to {max(errors):+.1%})", middle <= target)
