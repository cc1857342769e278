"""What it takes to plan models larger than the machine, and how true `--distinct` is."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch.jit._serialization import load

from accuracy import MODELS
from generation import MODEL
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
    read_yaml,
    run,
)

_SMOL = "HuggingFaceTB/SmolLM2-360M"
_LENGTHS = ("-p", 32, "-n", 8)
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-70B": _LLAMA
    | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
    | {"num_attention_heads": 64, "vocab_size": 128256},
    "Mixtral-8x7B": _LLAMA
    | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 8}
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "vocab_size": 32000},
}
_SMALL = _LLAMA | {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}


def save_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _resident_bytes(pid: int) -> int:
    """Of a process and its descendants."""
    with contextlib.suppress(OSError):
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(_resident_bytes(int(child)) for child in children)
    return 0


def peak_gigabytes(*command: Argument) -> float:
    words = [str(word) for word in command]
    peak = 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode != 0:
        raise CheckError(f"{' '.join(words[:2])} exited with {process.returncode}")
    return peak / 1e9


def fresh_cache(folder: Path) -> contextlib.AbstractContextManager[object]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache"))


def _report_shape(name: str, other: Path | None, folder: Path) -> None:
    model, results = save_config(folder / name, SHAPES[name]), folder / f"{name}.yml"
    results.unlink(missing_ok=True)
    flags = ("--random-weights", "--dtype", "bfloat16", *_LENGTHS)
    start = time.perf_counter()
    with fresh_cache(folder):
        memory = peak_gigabytes(PROGRAM, "profile", "-m", model, *flags, "-o", results)
    stages = json_of("plan", results, "--stages", 8, "--memory", "24GB")["stages"]
    seconds = time.perf_counter() - start
    disk = sum(path.lstat().st_size for path in (results, *(folder / "cache").rglob("*")))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(model)
        bare: Any = transformers.AutoModelForCausalLM.from_config(config)
    summed = sum(row["weights_bytes"] for row in read_yaml(results)["profile_data"])
    gap = summed - 2 * sum(weight.numel() for weight in bare.parameters())
    share = ""
    if other:
        results.unlink()
        with fresh_cache(folder):
            ratio = seconds / run(other, "profile", "-m", model, *flags, "-o", results)
        share = against(f"{ratio:.2f}", ratio <= 1 / 3)
    print_row(
        [
            name,
            against(f"{summed:,} bytes, {gap:+} from its parameters", gap == 0),
            against(f"{seconds:.0f} s", seconds < 600),
            share,
            against(f"{memory:.1f} GB", memory <= 6),
            against(f"{disk / 1e6:.0f} MB", disk < 12e9),
            str(len(stages)),
        ]
    )


def _report_export(folder: Path) -> None:
    imports = peak_gigabytes(sys.executable, "-c", "from transformers import LlamaForCausalLM")
    whole, layers = folder / "smol.pt", folder / "smol"
    peak = max(
        peak_gigabytes(PROGRAM, "export", _SMOL, "-o", whole),
        peak_gigabytes(PROGRAM, "split", whole, "-o", layers),
    )
    ids = torch.randint(1000, (1, 128), generator=torch.Generator().manual_seed(0))
    value: Any = ids
    with torch.no_grad():
        for layer in sorted(layers.glob("*.pt")):
            module: Any = load(layer)
            value = module(*value) if isinstance(value, tuple) else module(value)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(_SMOL, dtype=torch.float32)
        gap = float((value - model(ids).logits).abs().max())
    whole.unlink()
    shutil.rmtree(layers)
    more = against(f"{peak - imports:.2f} GB", peak - imports <= 0.8)
    print_row(["Exporting and splitting SmolLM2-360M, beyond the imports", more, "0.8 GB"])
    print_row(["Its chained layers' logits differ by", against(f"{gap:.1g}", gap < 1e-3), ""])


def _sums(results: Path, *flags: Argument) -> dict[str, float]:
    profile(results, *flags, "--no-trial")
    rows = read_yaml(results)["profile_data"]
    sums = {figure: sum(row[figure] for row in rows) for figure in ("time", "memory")}
    if "points" in rows[0]:
        sums["prefill"] = sum(row["points"][0]["time"] for row in rows)
    return sums


def _report_distinct(name: str, flags: tuple[Argument, ...], pairs: int, folder: Path) -> None:
    """Each run of `--distinct` lies between two full sweeps, so that steady drift cancels."""
    results = folder / "distinct.yml"
    sums = [
        _sums(results, *flags, "--distinct" if turn % 2 else "--no-distinct")
        for turn in range(2 * pairs + 1)
    ]
    for figure in sums[0]:
        most = 0.01 if figure == "memory" else 0.03
        times = [one[figure] for one in sums]
        errors = [2 * times[i] / (times[i - 1] + times[i + 1]) - 1 for i in range(1, len(times), 2)]
        scatter = statistics.median(abs(b / a - 1) for a, b in itertools.pairwise(times[::2]))
        bias = statistics.median(errors)
        cells = [error_cell(errors, most), f"{bias:+.1%}", f"{scatter:.1%}", f"{most:.0%}"]
        print_row([f"{name}: summed {figure}", *cells])


def _report_scaling(runs: int, folder: Path) -> None:
    def seconds_for(blocks: int) -> float:
        model = save_config(folder / f"{blocks}-blocks", _SMALL | {"num_hidden_layers": blocks})
        flags = ("--random-weights", "--distinct", *_LENGTHS, "-i", 10)
        with fresh_cache(folder):
            return profile(folder / "scaling.yml", "-m", model, *flags)

    growth = statistics.median(seconds_for(80) / seconds_for(8) for _ in range(runs))
    text = against(f"{growth:.2f} times as long", growth <= 1.5)
    print_row(["80 blocks against 8, with nothing cached", text, "1.5"])


def report_large_shapes(names: Sequence[str], other: Path | None, folder: Path) -> None:
    columns = ["Time", "Over the other build's", "Memory", "Disk", "Stages of 24 GB"]
    print_heading(["Shape", "Weights", *columns])
    for name in names:
        _report_shape(name, other, folder)


def report_distinct(pairs: int, folder: Path) -> None:
    print_heading(["`--distinct`", "Error", "Bias", "A full sweep against the next", "Target"])
    smol = ("-m", MODEL, "--dtype", "float32", *_LENGTHS)
    _report_distinct("SmolLM2-135M", smol, pairs, folder)
    _report_distinct("ViT-B", ("-m", MODELS["ViT-B"], "-b", 1), pairs, folder)


def report_light_exports(runs: int, folder: Path) -> None:
    print_heading(["Figure", "Result", "Target"])
    _report_export(folder)
    _report_scaling(runs, folder)
