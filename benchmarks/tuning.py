"""How soon `tune` answers from a file's header, and how well."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import snapshot_download

from gguf_models import LLAMA_CPP, LLAMA_SOURCES, Shape, quantise, run_tool, write_large_model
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
    run,
    stdout_of,
)
from loopback_hub import running, variables_for

_QWEN = Shape("qwen3moe", 48, 2048, 768, 32, 4, 151936, 40960, 128, 8, head_width=128)
_SHAPES = {
    "meta-llama/Llama-3.2-3B": Shape("llama", 28, 3072, 8192, 24, 8, 128256, is_tied=True),
    "allenai/OLMoE-1B-7B-0924": Shape("llama", 16, 2048, 1024, 16, 16, 50304, 4096, 64, 8),
    "ai21labs/AI21-Jamba2-3B": Shape(
        "jamba", 28, 2560, 8192, 20, 1, 65536, is_tied=True, attention_every=14
    ),
}
_KINDS = ("Q4_K_M", "Q8_0")
_PROMPT, _ANSWER = 128, 16
_LENGTHS = ("-p", _PROMPT, "-n", _ANSWER, "-c", 4096)


def _watched(folder: Path, *arguments: Argument) -> tuple[float, float, float]:
    """Returns the seconds, the peak memory of the largest process, and the most disk."""
    free_bytes = least_bytes = shutil.disk_usage(folder).free
    start = time.perf_counter()
    command = [str(word) for word in (PROGRAM, "tune", *arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            least_bytes = min(least_bytes, shutil.disk_usage(folder).free)
            time.sleep(0.02)
    if ended[1] != 0:
        raise CheckError(f"tune has ended with the status {ended[1]}")
    return time.perf_counter() - start, ended[2].ru_maxrss * 1024, free_bytes - least_bytes


def _report_speed(runs: int, folder: Path) -> None:
    served = folder / "served"
    served.mkdir(exist_ok=True)
    for kind in ("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"):
        write_large_model(served / f"Qwen3-30B-A3B-{kind}.gguf", _QWEN, kind, has_weights=False)
    # With this much memory every file fits, and so is measured.
    name, memory, rounds = "someone/Qwen3-30B-A3B-GGUF", ("--memory", "64GB"), []
    with running(served) as hub:
        variables = variables_for(hub, os.environ, folder / "hub")
        with mock.patch.dict(os.environ, variables, clear=True):
            for _ in range(runs):
                run(PROGRAM, "cache", "clear")
                hub.sent_bytes = 0
                one = (*_watched(folder, f"{name}:Q4_K_M", *memory, "-c", "32k"), hub.sent_bytes)
                again_s = run(PROGRAM, "tune", f"{name}:Q4_K_M", *memory, "-c", "8k")
                run(PROGRAM, "cache", "clear")
                rounds.append((*one, again_s, run(PROGRAM, "tune", name, *memory) / one[0]))
    seconds, memory_bytes, disk_bytes, fetched, again_s, ratio = map(
        statistics.median, zip(*rounds, strict=True)
    )
    print_heading(["For Qwen3-30B-A3B's shape", "Result"])
    print_row(["The answer for Q4_K_M", against(f"{seconds:.0f} s", seconds <= 60)])
    print_row(["Fetched", against(f"{fetched / 1e6:.1f} MB", fetched <= 30e6)])
    print_row(["Memory", against(f"{memory_bytes / 1e9:.1f} GB", memory_bytes <= 4e9)])
    print_row(["Disk", against(f"{disk_bytes / 1e9:.1f} GB", disk_bytes <= 3e9)])
    print_row(["A second question", against(f"{again_s:.2f} s", again_s < 1)])
    print_row(["Five quantisations", against(f"{ratio:.1f} times as long", ratio <= 3)])


def _bench(model: Path, flags: str, repeats: int) -> tuple[float, float]:
    """Returns llama-bench's seconds for the prompt and for a token after it."""
    words = flags.split()
    own = [word for flag in ("-fa", "-t") for word in (flag, words[words.index(flag) + 1])]

    def seconds(count: int, *lengths: Argument) -> float:
        done = run_tool("llama-bench", "-m", model, *own, *lengths, "-r", count, "-o", "jsonl")
        return float(statistics.median(json.loads(done.stdout)["samples_ns"])) / 1e9

    # The first answer after a load is slow, so the median takes several.
    answer_s = seconds(max(repeats, 5), "-p", 0, "-d", _PROMPT, "-n", _ANSWER)
    return seconds(repeats, "-p", _PROMPT, "-n", 0), answer_s / _ANSWER


def _errors(predicted: Any, measured: Sequence[float]) -> tuple[float, float]:
    """Returns those of the speeds, for the prompt and for a token."""
    return measured[0] / predicted["ttft_s"] - 1, measured[1] / predicted["tpot_s"] - 1


def _memory_difference(model: Path, answer: Any) -> float:
    """Returns the MiB by which the plan is above llama.cpp's buffers for the whole file."""
    flags = answer["flags"].partition(" --cache-ram")[0].split()
    once = ("-p", "a", "-n", 1, "-v", "--fit", "off", "--load-mode", "none")
    log = run_tool("llama-completion", "-m", model, *flags, *once).stderr
    loaded = sum(map(float, re.findall(r"(?:model|KV|RS|compute) buffer size = +(\S+)", log)))
    parts = ("weights_bytes", "kv_cache_bytes", "compute_buffer_bytes")
    return float(sum(stage[part] for stage in answer["stages"] for part in parts) / 2**20 - loaded)


def _llmfit_cell(name: str, kind: str, token_s: float) -> str:
    if not shutil.which("llmfit"):
        return "not on the PATH"
    plan = ["llmfit", "--json", "plan", name, "--quant", kind, "--context", "4096"]
    return f"{json.loads(stdout_of(plan))['current']['estimated_tps'] * token_s - 1:+.0%}"


def _report_accuracy(runs: int, folder: Path) -> None:
    columns = ["Shape", "Type", "Size", "Error: prompt", "Error: token", "llmfit", "Memory"]
    print_heading(columns)
    pooled, scatter, speeds = [], [], []
    for name, shape in _SHAPES.items():
        for kind in _KINDS:
            model = write_large_model(folder / f"whole-{kind}.gguf", shape, kind)
            os.sync()
            answers, measured = [], []
            for _ in range(runs):
                answers += json_of("tune", model, *_LENGTHS, "--force")["files"]
                measured.append(_bench(model, answers[-1]["flags"], 2))
            errors = list(map(_errors, answers, measured))
            pooled += errors
            scatter.append([first / last - 1 for first, last in zip(*measured[:2], strict=True)])
            token_s = statistics.median(one[1] for one in measured)
            speeds.append((token_s, statistics.median(one["tpot_s"] for one in answers)))
            print_row(
                [
                    name.partition("/")[2],
                    kind,
                    f"{model.stat().st_size / 1e9:.1f} GB",
                    *(error_cell(own, 0.07) for own in zip(*errors, strict=True)),
                    _llmfit_cell(name, kind, token_s),
                    f"{_memory_difference(model, answers[-1]):+.1f} MiB",
                ]
            )
            model.unlink()
    for title, rows in (("All", pooled), ("llama-bench against itself", scatter)):
        print_row([title, "", "", *(error_cell(own, 0.07) for own in zip(*rows, strict=True))])
    pairs = [(a, b) for a in speeds for b in speeds if a[0] < b[0]]
    print(f"\n{sum(a[1] < b[1] for a, b in pairs)} of {len(pairs)} pairs are in the right order.")


def convert_smollm2(folder: Path) -> Path:
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    model = folder / "SmolLM2.gguf"
    script = LLAMA_SOURCES / "convert_hf_to_gguf.py"
    run(sys.executable, script, source, "--outfile", model, "--outtype", "f16")
    return model


def _report_pretrained(runs: int, folder: Path) -> None:
    whole = convert_smollm2(folder)
    errors: dict[str, list[tuple[float, float]]] = {"header": [], "weights": []}
    for model in [quantise(whole, kind) for kind in _KINDS] * runs:
        from_header = json_of("tune", model, *_LENGTHS, "--force")["files"][0]
        measured = _bench(model, from_header["flags"], 7)
        attention = from_header["flags"].partition("-fa ")[2].split()[0]
        profile(folder / "smol.yml", "-M", model, *_LENGTHS, "--flash-attn", attention, "-i", 7)
        errors["header"].append(_errors(from_header, measured))
        errors["weights"].append(
            _errors(json_of("plan", folder / "smol.yml", "--stages", 1), measured)
        )
    print_heading(["Pretrained SmolLM2-135M, from its", "Error: prompt", "Error: token"])
    for source, rows in errors.items():
        print_row([source, *(error_cell(own, 0.07) for own in zip(*rows, strict=True))])


def report_tuning(runs: int, folder: Path) -> None:
    own = {"SHARDPROF_LLAMA_CPP": str(LLAMA_CPP), "XDG_CACHE_HOME": str(folder / "cache")}
    with mock.patch.dict(os.environ, own):
        for report in (_report_speed, _report_accuracy, _report_pretrained):
            report(runs, folder)
            print()
