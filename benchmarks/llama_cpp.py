"""Predictions for GGUF files beside llama-bench, and a plan beside llama.cpp's own split."""

import json
import os
import statistics
from pathlib import Path
from unittest import mock

import yaml

from gguf_models import RPC_BACKEND, Shape, quantise, rpc_server, run_tool, write_model
from harness import PROGRAM, against, json_of, print_heading, print_row, profile

_SMOL = Shape(blocks=30, width=576, inner=1536, heads=9, kv_heads=3, vocabulary=49152, is_tied=True)
_SHAPES = {
    "Dense": Shape(blocks=16, width=512, inner=1536, heads=8, vocabulary=8192),
    "Experts": Shape(blocks=12, width=512, inner=768, heads=8, vocabulary=8192, experts=8),
}
_PROMPT, _DEPTH, _TOKENS = 200, 800, 48


def _spread(errors: list[float]) -> str:
    middle = statistics.median(errors)
    return against(f"{middle:+.1%} ({min(errors):+.1%} to {max(errors):+.1%})", abs(middle) <= 0.05)


def _spreads(errors: list[tuple[float, float]]) -> list[str]:
    return [_spread([*own]) for own in zip(*errors, strict=True)]


def _bench_speed(model: Path, threads: int, is_flash: bool, *test: object) -> float:
    flags = ("-m", model, "-t", threads, "-fa", int(is_flash), "-r", 3, "-o", "json")
    (found,) = json.loads(run_tool("llama-bench", *flags, *test).stdout)
    return float(found["avg_ts"])


def _errors(model: Path, threads: int, results: Path) -> tuple[float, float]:
    """In the speed of a prompt and of generation, each with the attention that its plan takes."""
    profile(results, "-M", model, "-p", 256, "-n", 32, "--threads", threads, "--max-time", 6)
    short = json_of("plan", results, "--stages", 1, "-p", _PROMPT, "-n", 1)
    deep = json_of("plan", results, "--stages", 1, "-p", _DEPTH, "-n", _TOKENS)
    prompt = _bench_speed(model, threads, short["flash_attention"], "-p", _PROMPT, "-n", 0)
    test = ("-p", 0, "-n", _TOKENS, "-d", _DEPTH)
    tokens = _bench_speed(model, threads, deep["flash_attention"], *test)
    return _PROMPT / short["ttft_s"] / prompt - 1, deep["tokens_per_s"] / tokens - 1


def report_llama_cpp(runs: int, folder: Path) -> None:
    print_heading(["Model", "Type", "Threads", "Error in prompt speed", "In generation speed"])
    pooled = []
    for name, shape in _SHAPES.items():
        whole = write_model(folder / f"{name}.gguf", shape)
        for kind in ("F16", "Q8_0", "Q4_K_M"):
            model = whole if kind == "F16" else quantise(whole, kind)
            for threads in (1, 2):
                errors = [_errors(model, threads, folder / "llama.yml") for _ in range(runs)]
                print_row([name, kind, str(threads), *_spreads(errors)])
                pooled += errors
    print_row(["All", "", "", *_spreads(pooled)])


def _report_servers(model: Path, runs: int, folder: Path) -> None:
    """The slow server has the more memory, and is held to half of the time on its core."""
    slicer = PROGRAM.parents[1] / "tests/libtime_slice.so"
    slowly = ["env", f"LD_PRELOAD={slicer}", "SLICE_START=0", "SLICE_END=0.5"]
    with (
        mock.patch.dict(os.environ, RPC_BACKEND),
        rpc_server(["taskset", "-c", "0"]) as fast,
        rpc_server(["taskset", "-c", "1", *slowly]) as slow,
    ):
        types = {}
        for name, (address, memory) in {"slow": (slow, 400), "fast": (fast, 250)}.items():
            flags = ("-p", 32, "-n", 32, "--flash-attn", "on", "--threads", 1, "-i", 5)
            profile(folder / f"{name}.yml", "-M", model, *flags, "--rpc", address)
            types[name] = {"results": f"{name}.yml", "hosts": 1, "memory": f"{memory}MB"}
        cluster = folder / "servers.yml"
        cluster.write_text(yaml.safe_dump({"types": types}, sort_keys=False))
        own = json_of("plan", "--cluster", cluster)["split_by_memory"]["partition"]
        cuts = {"The plan": (), "llama.cpp's split by memory": ("--partition", own)}
        verdicts = [
            [
                json_of("verify", "--cluster", cluster, "--microbatches", 2, *cut)
                for cut in cuts.values()
            ]
            for _ in range(runs)
        ]
    print_heading(["Split", "-ts", "Predicted tokens/s", "Measured"])
    for name, ran in zip(cuts, zip(*verdicts, strict=True), strict=True):
        speeds = [
            statistics.median(one[side]["tokens_per_s"] for one in ran)
            for side in ("predicted", "measured")
        ]
        print_row([name, ran[0]["flags"].split()[3], *(f"{speed:.1f}" for speed in speeds)])


def report_llama_cpp_plans(runs: int, folder: Path) -> None:
    model = quantise(write_model(folder / "smol.gguf", _SMOL), "Q8_0")
    flags = ("-M", model, "-p", 512, "-n", 128)
    seconds = statistics.median(profile(folder / "smol.yml", *flags) for _ in range(runs))
    print(f"A profile of SmolLM2-135M's shape takes {against(f'{seconds:.0f} s', seconds < 60)}.\n")
    _report_servers(model, runs, folder)
