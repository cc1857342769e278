"""Predictions for GGUF files beside llama-bench."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from gguf_models import LLAMA_CPP, Shape, quantise, write_model
from harness import (
    PROGRAM,
    Argument,
    CheckError,
    against,
    error_cell,
    json_of,
    print_heading,
    print_row,
    profile,
)

_SMOL = Shape(blocks=30, width=576, inner=1536, heads=9, kv_heads=3, vocabulary=49152, is_tied=True)
_SHAPES = {
    "Dense": Shape(blocks=10, width=512, inner=1536, heads=8, vocabulary=8192),
    "Experts": Shape(blocks=6, width=512, inner=256, heads=8, vocabulary=8192, experts=8),
}
_PROMPT, _DEPTH, _TOKENS = 200, 800, 8
_BENCH = LLAMA_CPP / "llama-bench"
_PROMPTS_A_TURN, _MOST_TURNS = 5, 200


def _spreads(errors: list[tuple[float, float]]) -> list[str]:
    return [error_cell(own, 0.05) for own in zip(*errors, strict=True)]


def _signal_all(pid: int, number: signal.Signals) -> None:
    """To the process and to all that it has started."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        files = list(Path(f"/proc/{pid}/task").glob("*/children"))
        children = [int(child) for file in files for child in file.read_text().split()]
        os.kill(pid, number)
        for child in children:
            _signal_all(child, number)


@contextlib.contextmanager
def _running(*command: Argument) -> Iterator[subprocess.Popen[str]]:
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as one:
        try:
            yield one
        finally:
            if one.poll() is None:
                _signal_all(one.pid, signal.SIGKILL)


def _next_test(bench: subprocess.Popen[str]) -> float:
    """The seconds for each token. It is stopped between two tests, where its clock is off."""
    bench.send_signal(signal.SIGCONT)
    line = bench.stdout.readline() if bench.stdout else ""
    if not line:
        raise CheckError("llama-bench has failed")
    bench.send_signal(signal.SIGSTOP)
    test = json.loads(line)
    return float(test["avg_ns"] / 1e9 / (test["n_prompt"] + test["n_gen"]))


def _take_turn(sweep: subprocess.Popen[str], seconds: float) -> bool:
    """False if it has ended. A profile drops the pass in which it was stopped."""
    _signal_all(sweep.pid, signal.SIGCONT)
    try:
        if sweep.wait(seconds) != 0:
            raise CheckError(f"profile exited with {sweep.returncode}")
    except subprocess.TimeoutExpired:
        _signal_all(sweep.pid, signal.SIGSTOP)
    return sweep.returncode is None


def _errors(model: Path, threads: int, results: Path) -> tuple[float, float]:
    """In the speed of a prompt and of generation. The programs take turns on the same CPUs."""
    pinned = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads])))
    bench = (*pinned, _BENCH, "-m", model, "-t", threads, "-fa", "on", "-r", 1, "-o", "jsonl")
    tests = (
        ("-n", 0, "-p", ",".join([str(_PROMPT)] * _MOST_TURNS)),
        ("-p", 0, "-d", _DEPTH, "-n", ",".join([str(_TOKENS)] * _MOST_TURNS)),
    )
    flags = ("-M", model, "-p", 256, "-n", 32, "--threads", threads, "--flash-attn", "on", "-i", 7)
    own = ("--llama-cpp", LLAMA_CPP, "--no-trial", "-o", results)
    results.unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        peers, first, turns = [], [], []
        for test in tests:
            peers.append(stack.enter_context(_running(*bench, *test)))
            first.append(_next_test(peers[-1]))
        turn_s = _PROMPTS_A_TURN * _PROMPT * first[0]
        sweep = stack.enter_context(_running(*pinned, PROGRAM, "profile", *flags, *own))
        while _take_turn(sweep, turn_s):
            turns.append([_next_test(peer) for peer in peers])
    prompt_s, token_s = map(statistics.mean, zip(*turns, strict=True))
    results.with_suffix(".json").write_text(json.dumps(turns))
    short = json_of("plan", results, "--stages", 1, "-p", _PROMPT, "-n", 1)
    deep = json_of("plan", results, "--stages", 1, "-p", _DEPTH, "-n", _TOKENS)
    return _PROMPT * prompt_s / short["ttft_s"] - 1, deep["tokens_per_s"] * token_s - 1


def _report_profile_time(runs: int, folder: Path) -> None:
    model = quantise(write_model(folder / "smol.gguf", _SMOL), "Q8_0")
    flags = ("-M", model, "-p", 512, "-n", 128, "--llama-cpp", LLAMA_CPP)
    seconds = statistics.median(profile(folder / "smol.yml", *flags) for _ in range(runs))
    print(f"\nA profile of SmolLM2-135M's shape takes {against(f'{seconds:.0f} s', seconds < 60)}.")


def report_llama_cpp(runs: int, folder: Path) -> None:
    print_heading(["Model", "Type", "Threads", "Absolute error: prompt speed", "Generation speed"])
    pooled = []
    for name, shape in _SHAPES.items():
        whole = write_model(folder / f"{name}.gguf", shape)
        for kind in ("F16", "Q8_0", "Q4_K_M"):
            model = whole if kind == "F16" else quantise(whole, kind)
            for threads in (1, 2):
                files = [folder / f"{name}-{kind}-{threads}-{run}.yml" for run in range(runs)]
                errors = [_errors(model, threads, results) for results in files]
                print_row([name, kind, str(threads), *_spreads(errors)])
                pooled += errors
    print_row(["All", "", "", *_spreads(pooled)])
    _report_profile_time(runs, folder)
