"""Runs each fuzzer for a while: run.py BUILD_FOLDER SECONDS JOBS."""

import gzip
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import remote_headers

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROGRAM = FIXTURES.parents[1] / "build/bin/shardprof"
CALIBRATION = b"""{format_version: 1, server: vllm, model_name: m, setting: s, tensor_parallel: 1,
stages: 2, request_time: 0.01, prefill: [{size: 8, factor: 1.5}, {size: 64, factor: 2}],
decode: [{size: 1, factor: 0.8}]}"""
TRACE = b"""{"traceEvents": [
{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 2, "ts": 10.5, "dur": 9,
 "args": {"External id": 3}},
{"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 1e3, "dur": 2,
 "args": {"External id": 3}},
{"ph": "B", "name": "ProfilerStep#1", "pid": 1, "tid": "2", "ts": 1},
{"ph": "E", "pid": 1, "tid": "2", "ts": 40}]}"""


def saved(save, *arrays):
    file = io.BytesIO()
    save(file, *arrays)
    return file.getvalue()


def saved_plans():
    """Each starts with the number of its results, as plan.cpp counts them."""
    flags = {
        "released/v1/fleet/results-board.yml": ["--stages 2 --memory 1GB --bandwidth 1Gbps"],
        "results-v2.yml": ["--stages 2 --users 2", "--stages 2 --request-rate 0.1"],
        "released/v2/training.yml": ["--stages 2", "--stages 2 --schedule gpipe"],
        "released/v2/gguf.yml": ["--no-dry-run"],
    }
    return [
        bytes([number])
        + subprocess.check_output(
            [PROGRAM, "plan", FIXTURES / name, *words.split(), "--format", "json"]
        )
        for number, (name, lines) in enumerate(flags.items())
        for words in lines
    ]


def seeds():
    grid = np.arange(6).reshape(2, 3)
    return {
        "results": [path.read_bytes() for path in FIXTURES.glob("results-*")],
        "manifest": [path.read_bytes() for path in FIXTURES.glob("manifest-*")],
        "config": [
            b"model_name: &a ~/m\nmode: [*a, b]\nrandom_weights: yes\nshape_input: [[3, 4], 5x6]\n",
            b'{"model-name": "\\ud83d\\ude00", "shape_input": [3, 4]}',
            b"batch_size: [1, 4]\nlabel: {a: b}",
        ],
        "cluster": [(FIXTURES.parents[1] / "configs/clusters/example.yml").read_bytes()],
        "requests": [
            b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68+01:00,374,44\n",
            b'sep=;\r\ntime;prompt;gen\r\n0,5;"1.024";3\r\n2;7;0\r\n',
        ],
        "trace": [TRACE, gzip.compress(TRACE), TRACE[TRACE.index(b"[") : -2]],
        "plan": saved_plans(),
        "calibration": [CALIBRATION],
        "gguf_header": [remote_headers.example()],
        "typed": [b"01.5 GiB", b"1(3, 224x224):int64"],
        "arrays": [
            saved(np.save, grid.astype(">c8", order="F")),
            saved(np.savez, grid, grid > 1),
            saved(np.savez_compressed, grid),
        ],
        # CBOR: each kind of message, with fields of several types to mutate.
        "messages": [
            bytes([0x82, kind]) + fields
            for kind in range(36)
            for fields in (
                b"\x84\x01\x02\x81\x83\x61a\x81\x02\x03\x80",
                b"\x86\x61a\x61b\x80\x80\x60\x60",
            )
        ],
    }


def fuzz(build, seconds, name, examples):
    corpus = build / "corpus" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(examples):
        (corpus / f"seed-{number}").write_bytes(example)
    command = [build / "bin" / f"fuzz_{name}", corpus, f"-max_total_time={seconds}", "-timeout=10"]
    command += ["-max_len=8192", f"-artifact_prefix={build}/{name}-"]
    finished = subprocess.run(command, capture_output=True, errors="replace", check=False)
    lines = [line for line in finished.stderr.splitlines() if not re.match(r"#\d|\tNEW", line)]
    print(f"{name}:", "\n".join(lines[-1 if finished.returncode == 0 else -60 :]), flush=True)
    return finished.returncode == 0


if __name__ == "__main__":
    build, seconds, jobs = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(lambda target: fuzz(build, seconds, *target), seeds().items()))
    remote_headers.fuzz(seconds)
    sys.exit(0 if all(passed) else 1)
