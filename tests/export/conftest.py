"""Tiny presets, and two ways to run the exporter on them."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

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
