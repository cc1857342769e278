"""Tiny models, and two ways to run the exporter on them."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from huggingface_hub import constants as hub_constants
from huggingface_hub.utils import _http

import loopback_hub
from shardprof_export import cli

ROOT = Path(__file__).parents[2]
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    path: Path

    def load(self):
        """The module and the metadata that a successful run wrote."""
        assert (self.status, self.stdout) == (0, "")
        extra = {"shardprof.json": ""}
        module = torch.jit.load(self.path, _extra_files=extra)
        return module, json.loads(extra["shardprof.json"])

    def error(self):
        """The one line that a failed run printed."""
        assert (self.status, self.stderr) == (1, "")
        (line,) = self.stdout.splitlines()
        return line


@pytest.fixture
def tiny():
    """Gives a shipped preset as a dict, shrunk to two small blocks."""

    def shrink(stem):
        preset = yaml.safe_load((ROOT / f"configs/models/{stem}.yml").read_text())
        preset["config"] |= TINY
        if "vocab_size" in preset["config"]:
            preset["config"]["vocab_size"] = 50
        return preset

    return shrink


@pytest.fixture
def arguments(tmp_path):
    def write_preset(preset, flags, output):
        path = tmp_path / "preset.yml"
        path.write_text(preset if isinstance(preset, str) else yaml.safe_dump(preset))
        return ["--preset", str(path), "-o", str(tmp_path / output), *flags]

    return write_preset


@pytest.fixture
def export(arguments, tmp_path, capfd):
    """Runs the command in this process, which saves seconds of imports."""

    def run(preset, *flags, output="model.pt"):
        capfd.readouterr()
        status = cli.main(arguments(preset, flags, output))
        return Outcome(status, *capfd.readouterr(), tmp_path / output)

    return run


@pytest.fixture
def export_source(tmp_path, capfd, monkeypatch):
    """The same for a source, with the test's folder as the working one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(source, *flags):
        capfd.readouterr()
        status = cli.main([f"--source={source}", "-o", "model.pt", *flags])
        return Outcome(status, *capfd.readouterr(), tmp_path / "model.pt")

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def save_model(tmp_path):
    """Saves a model of the named transformers class in the folder `saved`, and returns it."""

    def save(class_name, **config):
        model_class = getattr(transformers, class_name)
        torch.manual_seed(1)
        model = model_class(model_class.config_class(**config)).eval()
        model.save_pretrained(tmp_path / "saved")
        return model

    return save


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves the folder `saved`, and the hub's library does not wait between its tries."""
    (tmp_path / "saved").mkdir()
    with loopback_hub.running(tmp_path / "saved") as running:
        template = running.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub_constants, "ENDPOINT", running.address)
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: 0}))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        _http.close_session()  # It has read the proxy's variables.
        yield running
    _http.close_session()


@pytest.fixture
def no_network(tmp_path, monkeypatch):
    """Empty caches, and in place of the network a port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        monkeypatch.setattr(torch.hub, "urlopen", lambda _request: direct.open(address))
        yield tmp_path / "hub"


@pytest.fixture
def export_as_child(arguments, tmp_path):
    """Runs the command as the orchestrator does."""

    def run(preset, *flags, output="model.pt", env=None, **options):
        done = subprocess.run(
            [sys.executable, "-m", "shardprof_export", *arguments(preset, flags, output)],
            env={**os.environ, "PYTHONPATH": str(ROOT / "python"), **(env or {})},
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        return Outcome(done.returncode, done.stdout, done.stderr, tmp_path / output)

    return run
