"""Plans for a model with experts, beside llama.cpp's default and beside a grid of its flags.

The test bed needs no GPU. Its "CPU" is llama.cpp with no vector instructions, and its fast device
has the usual kernels: either an RPC server on loopback, or a stand-in GPU. They take turns, so
all run on one core, which spares them the time that an idle core takes to wake.
"""

import bisect
import contextlib
import functools
import itertools
import json
import os
import random
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml

from gguf_models import (
    LLAMA_CPP,
    LLAMA_SOURCES,
    Shape,
    quantise,
    rpc_server,
    run_tool,
    stand_in_gpus,
    write_model,
)
from harness import PROGRAM, against, json_of, print_heading, print_row, profile, run

_SHAPE = Shape(blocks=16, width=512, inner=512, heads=8, experts=32, used_experts=4)
_PROMPT, _ANSWER, _CONTEXT = 32, 32, 256
_LENGTHS = ("-p", _PROMPT, "-n", _ANSWER)
_FINALISTS = 3
_MEBIBYTE = 1 << 20


@dataclass(frozen=True)
class _Device:
    results: Path
    share: float  # It has room for so much of the model.
    address: str = ""  # It is empty for the stand-in GPU.


def _build_slow_kernels(folder: Path) -> Path:
    settings = Path(__file__).resolve().parents[1] / "cmake/llama_cpp.cmake"
    without = [
        f"-DGGML_{name}=OFF" for name in ["NATIVE", "SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]
    ]
    without += [f"-DCMAKE_{language}_FLAGS=-fno-tree-vectorize" for language in ("C", "CXX")]
    run("cmake", "-G", "Ninja", "-S", LLAMA_SOURCES, "-B", folder, "-C", settings, *without)
    run("cmake", "--build", folder, "--target", "ggml-cpu")
    return folder / "bin"


def _answer_s(model: Path, flags: str, repeats: int = 2) -> float:
    """Returns the least of llama-bench's times for the prompt and the answer."""
    words = re.sub(r" (-c|-np|--cache-ram) \d+", "", flags).split()
    for index, word in enumerate(words[1:], 1):
        separator = {"-ts": "/", "--device": "/", "-ot": ";"}.get(words[index - 1], ",")
        words[index] = word.replace(",", separator).replace("--no-op-offload", "-nopo 1")
    lengths = ("-p", 0, "-n", 0, "-pg", f"{_PROMPT},{_ANSWER}", "-r", repeats, "-o", "jsonl")
    done = run_tool("llama-bench", "-m", model, *" ".join(words).split(), *lengths, "--no-warmup")
    return float(min(json.loads(done.stdout)["samples_ns"])) / 1e9


def _flags(devices: Sequence[_Device], layers: Sequence[int], on_cpu: int) -> str:
    servers = [device.address for device in devices if device.address]
    names = [f"RPC{servers.index(one.address)}" if one.address else "GPU0" for one in devices]
    return (
        f"-ngl {sum(layers)} -ts {','.join(map(str, layers))} "
        + (f"--rpc {','.join(servers)} " if servers else "")
        + f"--device {','.join(names)} --n-cpu-moe {on_cpu} -c {_CONTEXT} -fa on -t 1"
    )


@functools.cache
def _fits(model: Path, devices: tuple[_Device, ...], flags: str) -> bool:
    table = run_tool("llama-fit-params", "-m", model, *flags.split(), "--fit-print", "on").stdout
    used = [sum(map(int, line.split()[1:])) * _MEBIBYTE for line in table.splitlines()]
    size = model.stat().st_size
    return all(own <= device.share * size for own, device in zip(used, devices, strict=False))


def _most_layers(model: Path, order: tuple[_Device, ...], later: list[int], on_cpu: int) -> int:
    """Returns how many layers the first of the devices has room for, before those of the others."""

    def is_too_many(count: int) -> bool:
        moves_any = on_cpu > _SHAPE.blocks + 1 - count - sum(later)
        return not _fits(model, order, _flags(order, [count, *later], on_cpu if moves_any else 0))

    return bisect.bisect(range(1, _SHAPE.blocks + 2 - sum(later)), False, key=is_too_many)


def _grid(model: Path, devices: Sequence[_Device]) -> set[str]:
    """For each --n-cpu-moe and each order of some devices, they take all the layers that fit."""
    grid: dict[tuple[object, ...], str] = {}
    for count in range(1, len(devices) + 1):
        orders = itertools.permutations(devices, count)
        for order, on_cpu in itertools.product(orders, range(_SHAPE.blocks + 1)):
            layers: list[int] = []
            for index in reversed(range(count)):
                layers.insert(0, _most_layers(model, order[index:], layers, on_cpu))
            # More experts on the CPU are of no use unless they make room for more layers.
            if all(layers):
                grid.setdefault((order, *layers), _flags(order, layers, on_cpu))
    return set(grid.values())


def _report_case(
    name: str, model: Path, cpu: Path, devices: Sequence[_Device], runs: int, least_gain: float
) -> None:
    types: dict[str, dict[str, object]] = {"main": {"results": str(cpu), "hosts": 1}}
    for number, device in enumerate(devices):
        memory = int(device.share * model.stat().st_size)
        types[f"device{number}"] = {"results": str(device.results), "hosts": 1, "memory": memory}
    cluster = model.with_name("cluster.yml")
    cluster.write_text(yaml.safe_dump({"types": types}, sort_keys=False))
    plan = json_of("plan", "--cluster", cluster, "-c", _CONTEXT)
    grid = sorted(_grid(model, devices), key=lambda flags: _answer_s(model, flags, 1))
    default = plan["baseline"]["flags"]
    entries = [plan["flags"], default, default, *grid[:_FINALISTS]]
    rounds = []
    for number in range(3 * runs + 1):
        order = random.Random(number).sample(range(len(entries)), len(entries))
        timed = {index: _answer_s(model, entries[index]) for index in order}
        rounds.append([timed[index] for index in sorted(timed)])
    over_default, _, *over_grid = (
        statistics.median(times[index] / times[0] for times in rounds) - 1
        for index in range(1, len(entries))
    )
    scatter = statistics.median(abs(times[1] / times[2] - 1) for times in rounds)
    predicted_s = plan["ttft_s"] + _ANSWER * plan["tpot_s"]
    print_row(
        [
            name,
            against(f"{over_default:+.1%}", over_default >= least_gain),
            against(f"{min(over_grid):+.1%}", min(over_grid) >= -0.03),
            str(len(grid)),
            f"{scatter:.1%}",
            f"{predicted_s / statistics.median(times[0] for times in rounds) - 1:+.1%}",
            f"`{re.sub(r' --rpc [^ ]+| -c .*', '', plan['flags'])}`",
        ]
    )


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def _servers(kernels: Path) -> Iterator[dict[str, str]]:
    """The middling one has the fast kernels, but only half of the time on its core."""
    slicer = PROGRAM.parents[1] / "tests/libtime_slice.so"
    halved = ["env", f"LD_PRELOAD={slicer}", "SLICE_START=0", "SLICE_END=0.5"]
    with (
        rpc_server() as fast,
        rpc_server(halved) as middling,
        rpc_server(["env", f"LD_LIBRARY_PATH={kernels}"]) as slow,
    ):
        yield {"fast": fast, "middling": middling, "slow": slow}


def report_llama_cpp_placement(runs: int, folder: Path) -> None:
    kernels = _build_slow_kernels(folder / "slow")
    model = quantise(write_model(folder / "experts.gguf", _SHAPE), "Q4_0")
    variables = {
        "SHARDPROF_LLAMA_CPP": str(LLAMA_CPP),
        "LD_LIBRARY_PATH": str(kernels),
        "STAND_IN_KERNELS": str(LLAMA_CPP / "libggml-cpu.so"),
    }
    with (
        _on_one_core(),
        _servers(kernels) as servers,
        mock.patch.dict(os.environ, variables | stand_in_gpus(4096)),
    ):
        places = {name: ("--rpc", address) for name, address in servers.items()}
        for name, place in (places | {"cpu": (), "gpu": ("-d", "GPU0")}).items():
            flags = ("--threads", 1, "--flash-attn", "on", "-i", 15, *place)
            profile(folder / f"{name}.yml", "-M", model, *_LENGTHS, *flags)

        def device(name: str, share: float) -> _Device:
            return _Device(folder / f"{name}.yml", share, servers.get(name, ""))

        cases = {
            "A server holds a quarter": [device("fast", 0.25)],
            "A server holds a half": [device("fast", 0.5)],
            "A server holds three quarters": [device("fast", 0.75)],
            "Two unequal servers": [device("fast", 0.3), device("middling", 0.4)],
            "A slow second server": [device("fast", 0.8), device("slow", 1.5)],
            "A GPU holds a half": [device("gpu", 0.5)],
        }
        gains = ["Gain over the default", "Over the grid's best"]
        print_heading(["Devices", *gains, "Grid", "Scatter", "Error of the prediction", "Plan"])
        for name, devices in cases.items():
            least_gain = 0.25 if "slow" in name else -0.02
            _report_case(name, model, folder / "cpu.yml", devices, runs, least_gain)
