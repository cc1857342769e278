"""Runs shardprof as a user would."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import yaml
from torch.jit._script import script
from torch.jit._serialization import load

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("SHARDPROF_PROGRAM", ROOT / "build/bin/shardprof"))
PROBE_LIBRARY = str(ROOT / "build/tests/libprobe_ops.so")
MOCK_LIBRARY = str(ROOT / "build/tests/libmock_accelerator.so")
FIXTURES = ROOT / "tests/fixtures"
HANG_S = 600  # only turns a hang into a failure


def pipeedge_file(name):
    """A file of PipeEdge's, which its licence keeps out of this repository."""
    path = ROOT.parent / "shared/pipeedge" / name
    if not path.exists():
        pytest.skip(f"PipeEdge's {name} is not beside the checkout")
    return path


def wait_until(condition):
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def shared_files():
    """What /dev/shm holds. A killed program of any kind can leave files there, and ids recur."""
    return set(Path("/dev/shm").iterdir())


def files_left_by(pids, before):
    """Other tests run meanwhile, so a new file in /dev/shm counts only if it has one of the ids."""
    return [path for path in shared_files() - before for pid in pids if f"_{pid}_" in path.name]


def read_yaml(path):
    return yaml.load(Path(path).read_text(encoding="utf-8"), yaml.CSafeLoader)


def run_chain(folder, *inputs):
    """What the folder's layers give when Python runs them one after another."""
    value = inputs
    with torch.no_grad():
        for layer in read_yaml(folder / "manifest.yml")["layers"]:
            module = load(folder / layer["file"])
            value = module(*value) if isinstance(value, tuple) else module(value)
    return value


class Product:
    def __init__(self, folder):
        self.folder = folder
        self.results_path = folder / "results.yml"
        self.log = str(folder / "probe.jsonl")
        self.profile_flags = []
        # Each is added unless the test has a flag of its kind, as the defaults can take seconds.
        self.quick = {
            ("-i", 10): {"-i", "--max-time", "--config"},
            ("--warmup-passes", 3): {"--warmup-passes", "--no-warmup", "--config"},
            ("--no-trial",): {"--trial", "--config"},
        }
        self.wrapper = []  # a command that runs the program
        # The hub's cache would otherwise move with XDG_CACHE_HOME.
        hub = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"
        self.env = {"HF_HOME": str(hub), **os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
        self.env["SHARDPROF_LLAMA_CPP"] = str(ROOT / ".toolchain/llama-cpp")
        self._started = []

    def start(self, *arguments, **options):
        return self.start_command([*self.wrapper, PROGRAM, *arguments], **options)

    def start_command(self, command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        process = subprocess.Popen(
            [*map(str, command)], cwd=self.folder, env=self.env, encoding="utf-8", **options
        )
        self._started.append(process)
        return process

    def end_started(self):
        for process in self._started:
            with process:
                process.kill()

    @staticmethod
    def finish(process, status=0):
        out, err = process.communicate(timeout=HANG_S)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def run(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def error(self, *arguments, status=1):
        """The one line with which it refuses."""
        return error_line(self.run(*arguments, status=status))

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--format", "json").stdout)

    def start_profile(self, *arguments, **options):
        """Profiles the folder `layers`, unless the arguments name another."""
        flags = ["-M", "layers", "-o", self.results_path.name, *self.profile_flags]
        for flag, others in self.quick.items():
            flags += [] if others.intersection(arguments) else flag
        return self.start("profile", *flags, *arguments, **options)

    def profile(self, *arguments, status=0, **options):
        return self.finish(self.start_profile(*arguments, **options), status)

    def save_layers(self, *modules, name="layers"):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        for number, module in enumerate(modules, 1):
            script(module).save(folder / f"layer{number}.pt")
        return folder

    def results(self):
        return read_yaml(self.results_path)

    def rows(self):
        return {row["layer"]: row for row in self.results()["profile_data"]}

    def ranges(self):
        return {(row["layer_start"], row["layer_end"]): row for row in self.results()["ranges"]}

    def samples(self):
        """By layer; none before the first save."""
        rows = self.rows() if self.results_path.exists() else {}
        return {layer: row["timing"]["samples"] for layer, row in rows.items()}

    def processes(self):
        """The ids of the live processes that come from this product, known by their environment."""
        mark = f"XDG_CACHE_HOME={self.env['XDG_CACHE_HOME']}\0".encode()
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if mark in environment.read_bytes():
                    found.append(int(environment.parent.name))
        return found

    @contextlib.contextmanager
    def processes_seen(self):
        """Gives a set that collects the ids of the processes that live during the block."""
        seen, has_ended = set(), threading.Event()

        def collect():
            while not has_ended.wait(0.02):
                seen.update(self.processes())

        collector = threading.Thread(target=collect)
        collector.start()
        try:
            yield seen
        finally:
            has_ended.set()
            collector.join()

    def passes(self):
        """What `Probe` layers have recorded, in order."""
        log = Path(self.log)
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def answer_of_server(shardprof, command):
    """Pastes the command into a shell, and returns the llama-server's answer of four tokens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pasted = ["/bin/bash", "-c", f"exec {command} --host 127.0.0.1 --port {port}"]
    log = shardprof.folder / "server.log"
    with log.open("w") as file:
        server = shardprof.start_command(pasted, stdout=file, stderr=subprocess.STDOUT)
    body = {"prompt": "w300", "n_predict": 4, "ignore_eos": True, "return_tokens": True}
    body |= {"temperature": 0, "logit_bias": [[300, 100]]}
    opener, answer = urllib.request.build_opener(urllib.request.ProxyHandler({})), {}

    def has_answered():
        assert server.poll() is None, log.read_text(errors="replace")
        url = f"http://127.0.0.1:{port}/completion"
        with contextlib.suppress(OSError), opener.open(url, json.dumps(body).encode()) as reply:
            answer.update(json.load(reply))
        return answer

    wait_until(has_answered)
    server.terminate()
    server.wait()
    return answer


def warning(finished, word):
    """The warning with that word in it; empty if there is none."""
    lines = finished.stderr.splitlines()
    return "".join(line for line in lines if line.startswith("warning: ") and word in line)


def error_line(finished):
    errors = [line for line in finished.stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1, finished.stderr
    assert "frame #" not in finished.stderr
    assert "Traceback" not in finished.stderr
    return errors[0]
