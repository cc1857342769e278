"""Plans against real servers: vLLM and llama-server started with the printed commands."""

import contextlib
import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from gguf_models import LLAMA_CPP, Shape, write_large_model
from harness import (
    PROGRAM,
    Argument,
    CheckError,
    against,
    json_of,
    print_heading,
    print_row,
    profile,
    stdout_of,
)
from serving import LENGTHS, save_model

_URL = "http://127.0.0.1:8000"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_RUNTIME = ("--runtime-memory", "1GB")
_QUICK = ("-i", 3, "--warmup-passes", 2, "--no-trial")
_SHARES, _REQUESTS, _START_S = (0.3, 0.6, 0.85), 60, 600
_KEYS = {"ttft_p50_s": 0.1, "ttft_p99_s": 0.25, "tpot_p50_s": 0.1, "tpot_p99_s": 0.25}
_KEYS["saturated_requests_per_s"] = 0.1
_ALONE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_SMALL = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 8}
_OTHERS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"sliding_window": 256, "sliding_window_pattern": 4},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def _ask(path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(_URL + path, data, {"Content-Type": "application/json"})
    with _DIRECT.open(request, timeout=_START_S) as reply:
        return json.loads(reply.read() or "null")


@contextlib.contextmanager
def _running(command: str, log: Path, programs: Path | None = None) -> Iterator[None]:
    path = {"PATH": f"{programs}:{os.environ['PATH']}"} if programs else {}
    with (
        log.open("w") as file,
        subprocess.Popen(
            ["bash", "-c", command],
            stdout=file,
            stderr=file,
            env={**os.environ, **_ALONE, **path},
            start_new_session=True,
        ) as process,
    ):
        try:
            yield
            if process.poll() is not None:
                raise CheckError(f"`{command}` has ended; see {log}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _serving(command: str, log: Path, programs: Path) -> Iterator[None]:
    with _running(f"{command.strip()}; echo has ended", log, programs):
        deadline = time.monotonic() + _START_S
        while time.monotonic() < deadline and not log.read_text().endswith("has ended\n"):
            with contextlib.suppress(OSError):
                _ask("/health")
                break
            time.sleep(1)
        else:
            raise CheckError(f"`{command.strip()}` does not start; see {log}")
        yield


def _text_of(model: Path, prompt: str | list[int]) -> str:
    body = {"model": str(model), "prompt": prompt, "max_tokens": 16, "temperature": 0}
    return str(_ask("/v1/completions", body | {"ignore_eos": True})["choices"][0]["text"])


def _report_loads(name: str, folder: Path, *flags: Argument) -> None:
    saved = folder / "loaded.json"
    saved.write_text(json.dumps(plan := json_of("plan", *flags, "--request-rate", "max")))
    for share in _SHARES:
        rate = ("--request-rate", share * plan["requests_per_s"], "--request-count", _REQUESTS)
        errors = json_of("verify", "--plan", saved, "--server", _URL, *rate)["errors"]
        cells = [against(f"{errors[k]:+.1%}", abs(errors[k]) <= most) for k, most in _KEYS.items()]
        print_row([name, f"{share:.0%}", *cells])


def _report_calibrated(name: str, folder: Path, *flags: Argument) -> None:
    file = folder / f"{name}-calibration.yml"
    json_of("verify", *flags, "--server", _URL, "--calibrate", file, "--request-count", 2)
    _report_loads(f"{name}, calibrated", folder, *flags, "--calibration", file)


def _load_heading() -> None:
    times = [f"{what}, {at}" for what in ("First token", "Per token") for at in ("median", "99th")]
    print_heading(["Server", "Load", *times, "Highest rate"])


def report_llama_server(folder: Path) -> None:
    shape = Shape(blocks=12, width=768, inner=2048, heads=12, kv_heads=4, vocabulary=49152)
    model, results = write_large_model(folder / "served.gguf", shape, "Q8_0"), folder / "llama.yml"
    profile(results, "-M", model, *LENGTHS, "--users", 4, "--threads", 1, "--max-time", 15)
    flags: tuple[Argument, ...] = (results, "--stages", 1, "-c", 256)
    own = stdout_of([PROGRAM, "plan", *flags, "--request-rate", "max", "--format", "llama.cpp"])
    command = f"llama-server -m {shlex.quote(str(model))} --host 127.0.0.1 --port 8000 {own}"
    _load_heading()
    with _serving(command, folder / "llama.log", LLAMA_CPP):
        _report_loads("llama-server", folder, *flags)
        _report_calibrated("llama-server", folder, *flags)


@contextlib.contextmanager
def _vllm(programs: Path, log: Path, *flags: Argument, is_even: bool = False) -> Iterator[None]:
    command = stdout_of([PROGRAM, "plan", *flags, "--format", "vllm-serve"])
    with _serving(re.sub(r"^VLLM_PP\S+", "", command) if is_even else command, log, programs):
        yield


def _report_start(name: str, programs: Path, model: Path, *flags: Argument) -> str:
    """Returns the greedy text."""
    log = model.parent / "vllm.log"
    with _vllm(programs, log, *flags):
        text = _text_of(model, "The capital of France is")
    logged = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())[0].replace(",", "")
    planned = json_of("plan", *flags, "--cuts-for", "vllm")["kv_capacity_tokens"]
    print_row([name, against(str(planned), planned == int(logged)), logged, json.dumps(text)])
    return text


def report_vllm_commands(programs: Path, folder: Path) -> None:
    model, results = save_model(folder / "served"), folder / "served.yml"
    profile(results, "-m", model, *LENGTHS, "--threads", 1, "--tensor-parallel", 2, *_QUICK)
    flags = (results, "-c", 1000, "--memory", "2GB", *_RUNTIME)
    print_heading(["Plan", "Planned cache", "Logged cache", "Greedy text"])
    texts = {
        _report_start(name, programs, model, *flags, "--stages", n, "--tensor-parallel", degree)
        for name, n, degree in (("One stage", 1, 1), ("Two stages", 2, 1), ("Two ranks", 1, 2))
    }
    if len(texts) > 1:
        raise CheckError("the texts differ")


def report_vllm_caches(programs: Path, folder: Path) -> None:
    print_heading(["Model, in two stages", "Planned cache", "Logged cache", "Greedy text"])
    for kind, sizes in _OTHERS.items():
        model, results = save_model(folder / kind, kind, **_SMALL, **sizes), folder / f"{kind}.yml"
        # On a CPU, vLLM runs recurrent blocks in no other type.
        dtype = ("--dtype", "bfloat16" if "linear_num_key_heads" in sizes else "float32")
        profile(results, "-m", model, *LENGTHS, *dtype, "--threads", 1, "--distinct", *_QUICK)
        flags = (results, "--stages", 2, "-c", 6000, "--memory", "1500MB", *_RUNTIME)
        _report_start(kind, programs, model, *flags)


def report_vllm_loads(programs: Path, folder: Path) -> None:
    model, results = save_model(folder / "served"), folder / "loaded.yml"
    profile(results, "-m", model, *LENGTHS, "--threads", 1, "--max-time", 10, "--no-trial")
    flags = (results, "--stages", 1, "--cuts-for", "vllm", *_RUNTIME, "-c", 256)
    _load_heading()
    with _vllm(programs, folder / "vllm.log", *flags):
        _report_calibrated("vLLM", folder, *flags)


def _requests_per_s(model: Path) -> float:
    """With sixteen users, each of whom sends a new prompt after each answer."""
    rates = []
    for _ in range(4):
        prompts, start = torch.randint(1000, 40_000, (32, 64)).tolist(), time.perf_counter()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda prompt: _text_of(model, prompt), prompts))
        rates.append(len(prompts) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def report_vllm_partition(programs: Path, folder: Path) -> None:
    """A busy loop takes half of the second core."""
    model = save_model(folder / "served")
    files = [folder / f"core-{core}.yml" for core in (0, 1)]
    loop = f"taskset -c 1 {shlex.quote(sys.executable)} -c 'while True: pass'"
    rates = []
    with _running(loop, folder / "loop.log"):
        for core, results in enumerate(files):
            profile(results, "-m", model, *LENGTHS, "--cpus", core, "--max-time", 10, "--no-trial")
        flags: tuple[Argument, ...] = (*files, "-c", 256, *_RUNTIME)
        for is_even in (False, True):
            with _vllm(programs, folder / "vllm.log", *flags, is_even=is_even):
                rates.append(_requests_per_s(model))
    partition = stdout_of([PROGRAM, "plan", *flags, "--format", "vllm"]).strip()
    print_heading(["Partition", "Requests a second"])
    print_row([partition, against(f"{rates[0]:.2f}", rates[0] > rates[1])])
    print_row(["Even", f"{rates[1]:.2f}"])


def report_vllm(program: Path | None, folder: Path) -> None:
    if program is None:
        print("vLLM is left out; name its program with --vllm.")
        return
    for report in (report_vllm_commands, report_vllm_caches, report_vllm_loads):
        report(program.absolute().parent, folder)
        print()
    report_vllm_partition(program.absolute().parent, folder)
