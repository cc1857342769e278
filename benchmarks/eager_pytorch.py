"""How well profiles of a model's own Python predict that Python, and what they take."""

import itertools
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from generation import MODEL
from harness import (
    PROGRAM,
    against,
    error_cell,
    json_of,
    print_heading,
    print_row,
    profile,
    read_yaml,
    stdout_of,
)
from large_models import fresh_cache, peak_gigabytes, save_config

_PROMPT, _GEN, _TRAINED_TOKENS = 128, 32, 128
_EAGER = ("--runtime", "eager", "--threads", 1, "--max-time", 10)
_VIT = "google/vit-base-patch16-224"
_TRAINED = "distilbert/distilgpt2"
_HYBRID = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "head_dim": 256}
_SMALL_HYBRID = _HYBRID | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "vocab_size": 32_000,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_27B = _HYBRID | {
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "vocab_size": 248_320,
}


def _in_own_process(job: Callable[[str], dict[str, float]], source: object) -> Any:
    return json.loads(stdout_of([sys.executable, __file__, job.__name__, str(source)]))


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _load(source: str) -> Any:
    """The peak of its memory starts anew afterwards, as loading may hold a weight twice."""
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    Path("/proc/self/clear_refs").write_text("5")
    return model


def _generate(source: str) -> dict[str, float]:
    model = _load(source)
    model.generation_config.eos_token_id = None
    moments: list[float] = []
    model.register_forward_hook(lambda *_: moments.append(time.perf_counter()))
    ids = torch.randint(3, 1000, (1, _PROMPT))
    means = []
    for _ in range(5):
        moments.clear()
        model.generate(ids, max_new_tokens=_GEN, do_sample=False)
        means.append((moments[-1] - moments[0]) / (_GEN - 1))
    return {"seconds": statistics.median(means[1:]), "peak_bytes": _peak_bytes()}


def _train(source: str) -> dict[str, float]:
    model = _load(source).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    ids = torch.randint(3, 1000, (1, _TRAINED_TOKENS))
    steps = []
    for _ in range(8):
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.perf_counter() - start)
    return {"seconds": statistics.median(steps[2:]), "peak_bytes": _peak_bytes()}


def _errors(ours: list[float], theirs: list[float]) -> list[float]:
    """Each of ours against the mean of the two of theirs on either side of it."""
    return [2 * one / (theirs[n] + theirs[n + 1]) - 1 for n, one in enumerate(ours)]


def _report_against(
    label: str, predict: Callable[[], Any], real: Callable[[], Any], runs: int
) -> None:
    ours, theirs = [], [real()]
    for _ in range(runs):
        ours.append(predict())
        theirs.append(real())
    times = [one["seconds"] for one in theirs]
    own_errors = [later / earlier - 1 for earlier, later in itertools.pairwise(times)]
    memory = _errors([one["peak_bytes"] for one in ours], [one["peak_bytes"] for one in theirs])
    print_row(
        [
            label,
            f"{statistics.median(times) * 1e3:.1f} ms",
            error_cell(_errors([one["seconds"] for one in ours], times), 0.05),
            error_cell(own_errors, 1),
            against(
                f"{min(memory):+.1%} to {max(memory):+.1%}",
                -0.02 <= min(memory) <= max(memory) <= 0.05,
            ),
        ]
    )


def report_eager(runs: int, folder: Path) -> None:
    """Profiles and the library's own loop take turns."""
    results, hybrid = folder / "eager.yml", folder / "hybrid"
    config = transformers.AutoConfig.from_pretrained(save_config(hybrid, _SMALL_HYBRID))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(hybrid)

    def predicted(key: str, *flags: Any) -> dict[str, float]:
        profile(results, "--dtype", "float32", *_EAGER, *flags)
        plan = json_of(
            "plan", results, "--stages", 1, *(("--microbatches", 1) * ("--train" in flags))
        )
        return {"seconds": plan[key], "peak_bytes": plan["stages"][0]["memory_bytes"]}

    columns = ["In transformers", "Absolute error (5%)", "Of transformers against itself"]
    print_heading(["Job", *columns, "Peak memory (-2% to +5%)"])
    for label, source in (("SmolLM2-135M", MODEL), ("8 blocks of Qwen3.5-0.8B", hybrid)):
        _report_against(
            f"A token of {label}",
            lambda source=source: predicted("tpot_s", "-m", source, "-p", _PROMPT, "-n", _GEN),  # type: ignore[misc]
            lambda source=source: _in_own_process(_generate, source),  # type: ignore[misc]
            runs,
        )
    _report_against(
        "A step of training DistilGPT-2",
        lambda: predicted(
            "step_s", "-m", _TRAINED, "--train", "--seq-len", _TRAINED_TOKENS, "-b", 1
        ),
        lambda: _in_own_process(_train, _TRAINED),
        runs,
    )


def _sweep_of_vit(results: Path, runtime: str, *flags: Any) -> tuple[float, float, list[int]]:
    """The seconds that it takes, the sum of its rows, and their weights."""
    seconds = profile(results, "-m", _VIT, "--runtime", runtime, *flags)
    rows = read_yaml(results)["profile_data"]
    return seconds, sum(row["time"] for row in rows), [row["weights_bytes"] for row in rows]


def report_eager_sweeps(runs: int, folder: Path) -> None:
    results = folder / "eager-sweep.yml"
    for runtime in ("torchscript", "eager"):  # This fills the cache.
        profile(results, "-m", _VIT, "--runtime", runtime, "-i", 1, "-L", 1)
    traced, eager = [_sweep_of_vit(results, "torchscript")], []
    for _ in range(runs):
        eager.append(_sweep_of_vit(results, "eager"))
        traced.append(_sweep_of_vit(results, "torchscript"))
    print_heading(["Figure", "Result"])
    apart = max(abs(a / b - 1) for a, b in zip(eager[0][2], traced[0][2], strict=True))
    print_row(
        [
            "ViT-B: a row's weights against TorchScript's (1%)",
            against(f"{apart:.2%}", apart <= 0.01),
        ]
    )
    sums = _errors([one[1] for one in eager], [one[1] for one in traced])
    print_row(["ViT-B: the sum of the rows against TorchScript's (5%)", error_cell(sums, 0.05)])
    ratio = 1 + statistics.median(_errors([one[0] for one in eager], [one[0] for one in traced]))
    print_row(
        ["ViT-B: the sweep's time over TorchScript's (2)", against(f"{ratio:.2f}", ratio <= 2)]
    )


def _forward_vit(source: str) -> dict[str, float]:
    model = transformers.AutoModelForImageClassification.from_pretrained(source)
    batch, passes = torch.randn(8, 3, 224, 224), []
    for _ in range(7):
        start = time.perf_counter()
        with torch.no_grad():
            model(batch)
        passes.append(time.perf_counter() - start)
    return {"seconds": statistics.median(passes[2:])}


def report_eager_allocator(runs: int, folder: Path) -> None:
    """A worker for TorchScript keeps the memory that it frees, and Python by default does not."""
    results = folder / "eager-allocator.yml"
    keeping = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
    quick = ("-i", 5, "--warmup-passes", 2, "--no-trial")
    to_python, to_trace = [], []
    for _ in range(runs):
        real_s = _in_own_process(_forward_vit, _VIT)["seconds"]
        to_python.append(_sweep_of_vit(results, "eager", *quick)[1] / real_s - 1)
        with mock.patch.dict(os.environ, keeping):
            eager_s = _sweep_of_vit(results, "eager", *quick)[1]
        to_trace.append(eager_s / _sweep_of_vit(results, "torchscript", *quick)[1] - 1)
    print_heading(["Figure", "Result"])
    print_row(["ViT-B: the sum against the whole model in Python", error_cell(to_python, 0.05)])
    print_row(["ViT-B: against TorchScript's, under its allocator", error_cell(to_trace, 0.05)])


def report_eager_large(folder: Path) -> None:
    results = folder / "eager-27B.yml"
    results.unlink(missing_ok=True)
    print_heading(["Figure", "Result"])
    flags = ("--random-weights", "--dtype", "bfloat16", "-p", 32, "-n", 8, "-o", results)
    start = time.perf_counter()
    with fresh_cache(folder):
        memory = peak_gigabytes(PROGRAM, "profile", "-m", save_config(folder / "27B", _27B), *flags)
    json_of("plan", results, "--stages", 4, "--memory", "24GB")
    seconds = time.perf_counter() - start
    print_row(
        [
            "Qwen3.5-27B's shape: from its config to a plan (180 s)",
            against(f"{seconds:.0f} s", seconds <= 180),
        ]
    )
    print_row(["Qwen3.5-27B's shape: memory (8 GB)", against(f"{memory:.1f} GB", memory <= 8)])


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (_generate, _train, _forward_vit)}
    print(json.dumps(jobs[sys.argv[1]](sys.argv[2])))
