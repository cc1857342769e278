"""What watching a sweep costs, how well `compare` judges, and how `trace` copes with size."""

import contextlib
import itertools
import json
import statistics
import subprocess
import time
from pathlib import Path

from accuracy import MODELS
from harness import (
    PROGRAM,
    CheckError,
    against,
    json_of,
    peak_megabytes,
    print_heading,
    print_row,
    profile,
    read_yaml,
    shardprof,
)

_TRACE_BYTES = 10**9


def _verdicts(before: Path, after: Path) -> list[str]:
    return [one["time_s"]["verdict"] for one in json_of("compare", before, after)["layers"]]


def _total_s(results: Path) -> float:
    return float(sum(row["time"] for row in read_yaml(results)["profile_data"]))


def _report_reruns(name: str, files: list[Path]) -> None:
    verdicts = [word for pair in itertools.combinations(files, 2) for word in _verdicts(*pair)]
    alarms = len(verdicts) - verdicts.count("same")
    share = alarms / len(verdicts)
    result = against(f"{alarms} of {len(verdicts)} layers marked, {share:.1%}", share < 0.05)
    print_row([f"`compare` on reruns of {name}", result, "under 5%"])


def _report_timeline(runs: int, folder: Path) -> None:
    model = ["-m", MODELS["ViT-B"], "-b", "1", "-i", "10"]
    files, ratios = [], []
    for number in range(2 * runs):
        plain, watched = (folder / f"vit-{kind}-{number}.yml" for kind in ("plain", "watched"))
        order = [(plain, []), (watched, ["--timeline"])]
        for path, flags in order if number % 2 else reversed(order):
            profile(path, *model, *flags, "--no-trial")
        files.append(plain)
        ratios.append(_total_s(watched) / _total_s(plain) - 1)
    span = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
    print_row(
        ["ViT-B's summed time with `--timeline`", f"{statistics.median(ratios):+.1%} ({span})", ""]
    )
    _report_reruns("ViT-B", files)


def _report_sampler(folder: Path) -> None:
    """Its thread's CPU time is exact, where a difference between runs drowns in their noise."""
    results = folder / "sampled.yml"
    results.unlink(missing_ok=True)
    command = [PROGRAM, "profile", "-m", MODELS["ViT-B"], "-b", "1", "--timeline", "-o", results]
    readings = []
    with subprocess.Popen(
        [str(word) for word in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                for task in Path(f"/proc/{process.pid}/task").iterdir():
                    if task.name != str(process.pid):
                        busy_s = int((task / "schedstat").read_text().split()[0]) / 1e9
                        readings.append((time.monotonic(), busy_s))
            time.sleep(0.5)
    if process.returncode != 0 or len(readings) < 2:
        raise CheckError("the timeline's thread could not be measured")
    (start, first), (end, last) = readings[0], readings[-1]
    print_row(["The timeline's thread", f"{(last - first) / (end - start):.2%} of one CPU", ""])


def _report_large_trace(folder: Path) -> None:
    path = folder / "large.json"
    event = {"ph": "X", "cat": "cpu_op", "pid": 1, "tid": 1}
    line = json.dumps(
        {**event, "name": "aten::op%d", "ts": "@", "dur": "@", "args": {"External id": "@"}}
    )
    line = line.replace('"@"', "%d") + ",\n"
    with path.open("w", encoding="utf-8") as file:
        written, count = file.write("["), 0
        while written < _TRACE_BYTES:
            count += 1
            start = 100 * (count // 4) + 10 * (3 - count % 4)  # callers come after what they call
            written += file.write(line % (count % 200, start, 20 * (count % 4) + 5, count))
    seconds = shardprof("trace", path)
    megabytes = peak_megabytes("trace", path, every_s=0.02)
    path.unlink()
    result = against(f"{megabytes:.0f} MB, {seconds:.0f} s", megabytes < 200)
    print_row([f"`trace` on 1 GB, {count / 1e6:.1f} million events", result, "200 MB"])


def report_explaining(runs: int, folder: Path) -> None:
    print_heading(["Work", "Result", "Target"])
    _report_sampler(folder)
    _report_timeline(runs, folder)
    _report_large_trace(folder)
