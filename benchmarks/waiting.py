"""How long a user waits: for a refusal, for a sign of life, and for a plan of many layers."""

import contextlib
import itertools
import os
import pty
import random
import re
import subprocess
import time
from pathlib import Path

from harness import PROGRAM, CheckError, against, print_heading, print_row, shardprof
from made_up import save_linears

_HEAD = "model_name: m\ndtype: torch.float32\nbatch_size: 1\nlayers: {}\nprofile_data:\n"
_ROW = "- {{layer: {}, shape_in: [[4]], shape_out: [[4]], memory: 1.0, time: {}}}\n"
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _results(layers: int) -> str:
    draw = random.Random(layers).uniform
    rows = (_ROW.format(layer, draw(0.001, 0.002)) for layer in range(1, layers + 1))
    return _HEAD.format(layers) + "".join(rows)


def _cluster(results: str, types: int, hosts: int = 2) -> str:
    entry = "  t{0}: {{results: {1}, hosts: {2}, memory: {0}0GB}}\n"
    return "types:\n" + "".join(entry.format(i, results, hosts) for i in range(1, types + 1))


def _tree_megabytes(pid: int) -> float:
    """The process's own peak, and the memory that its workers have to themselves now."""
    kilobytes = 0
    pending = [(pid, "status", "VmHWM")]
    while pending:
        process, file, key = pending.pop()
        with contextlib.suppress(OSError):
            found = re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{process}/{file}").read_text())
            kilobytes += sum(map(int, found))
            children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
            pending += [(int(child), "status", "RssAnon") for child in children]
    return kilobytes * 1024 / 1e6


def _refusal(command: str, folder: Path) -> tuple[float, float]:
    """Its seconds and megabytes."""
    words = [str(PROGRAM), *command.split()]
    megabytes, start = 0.0, time.perf_counter()
    with subprocess.Popen(words, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            megabytes = max(megabytes, _tree_megabytes(process.pid))
            time.sleep(0.002)
        seconds = time.perf_counter() - start
        message = process.communicate()[1]
    if not re.search(r"limit|more than|from 1 to|from 0 to", message):
        raise CheckError(f"`{command}` did not name a limit: {message}")
    return seconds, megabytes


def _report_limits(folder: Path) -> None:
    doubling = "".join(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]\n" for i in range(40))
    span = '{{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": {}, "dur": {}}},'
    files = {
        "values.yml": "a: [" + "1," * 9_000_000 + "]",
        "deep.yml": "a: " + "[" * 65 + "]" * 65,
        "aliases.yml": "k0: &k0 [0]\n" + doubling,
        "long.yml": _results(20_001),
        "most.yml": _results(20_000),
        "gpu.yml": "settings: {device: cuda}\n" + _results(20_000),
        "few.yml": _results(4),
        "hosts.yml": _cluster("few.yml", 2, 60_000),
        "types.yml": _cluster("most.yml", 11),
        "trace.json": "[" + "".join(span.format(i, 10**6 - 2 * i) for i in range(100_001)),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    with (folder / "large.yml").open("wb") as file:
        file.truncate(129_000_000)
    save_linears(folder / "five", 5, 4)
    (folder / "many").mkdir(exist_ok=True)
    for number in range(20_001):
        (folder / f"many/{number}.pt").touch()
    commands = {
        "The size of a file": "show large.yml",
        "The values in a file": "show values.yml",
        "Nesting": "show deep.yml",
        "Aliases": "show aliases.yml",
        "Samples": "profile -M five -s 4 -i 1000000",
        "Layers in results": "show long.yml",
        "Layers in a folder": "profile -M many -s 4",
        "Hosts": "plan --cluster hosts.yml",
        "The planner's size": "plan --cluster types.yml",
        "The same on GPUs": "plan gpu.yml --stages 2",
        "The batch size": "profile -M five -s 4 -b 1000001",
        "Passes": "profile -M five -s 4 -i 1000001",
        "An input tensor": "profile -M five -s 100000,100000",
        "Nested calls in a trace": "trace trace.json",
    }
    print_heading(["Limit", "Refused after", "Memory"])
    for name, command in commands.items():
        seconds, megabytes = _refusal(command, folder)
        cells = (
            against(f"{seconds:.2f} s", seconds < 1),
            against(f"{megabytes:.0f} MB", megabytes < 200),
        )
        print_row([name, *cells])


def _longest_silence(command: str, folder: Path) -> tuple[float, float]:
    """On a terminal, and the seconds of the whole command."""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    words = [str(PROGRAM), *command.split()]
    times = [time.perf_counter()]
    with subprocess.Popen(
        words, cwd=folder, env=environment, stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while terminal.read(4096):
                times.append(time.perf_counter())
    if process.returncode != 0:
        raise CheckError(f"`{command}` exited with {process.returncode}")
    times.append(time.perf_counter())
    return max(b - a for a, b in itertools.pairwise(times)), times[-1] - times[0]


def _report_silences(folder: Path) -> None:
    (folder / "lm.yml").unlink(missing_ok=True)
    print_heading(["Command", "It takes", "Longest silence"])
    for command in (
        f"export {_LANGUAGE_MODEL} -o lm.pt",
        "split lm.pt -o lm",
        "profile -M lm -b 4 -i 3 --threads 1 -o lm.yml",
        "verify lm.yml --stages 2",
    ):
        silence, seconds = _longest_silence(command, folder)
        print_row(
            [command.split()[0], f"{seconds:.0f} s", against(f"{silence:.1f} s", silence < 5)]
        )


def _report_growth(folder: Path) -> None:
    print_heading(["Hosts", "2,000 layers", "20,000 layers", "Ratio"])
    for types, hosts in ((1, 4), (1, 64), (3, 2), (8, 4)):
        seconds = []
        for layers in (2_000, 20_000):
            (folder / "r.yml").write_text(_results(layers))
            (folder / "c.yml").write_text(_cluster("r.yml", types, hosts))
            seconds.append(min(shardprof("plan", "--cluster", folder / "c.yml") for _ in range(3)))
        ratio = seconds[1] / seconds[0]
        print_row([f"{types} x {hosts}", *(f"{s:.2f} s" for s in seconds), f"{ratio:.1f}"])


def report_waiting(folder: Path) -> None:
    for report in (_report_limits, _report_growth, _report_silences):
        report(folder)
        print()
