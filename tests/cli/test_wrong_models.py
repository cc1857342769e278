"""A file that is no TorchScript model is named for what it is, with the way forward."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from support.layers import Fault

MODEL = nn.Linear(300, 300)


def save_npz(path):
    with path.open("wb") as file:
        np.savez(file, **{"Transformer/encoder_norm/bias": np.ones(3)})


def save_half(path):
    torch.jit.script(MODEL).save(path)
    path.write_bytes(path.read_bytes()[:100_000])


WRONG = {
    "state_dict": (lambda path: torch.save(MODEL.state_dict(), path), "is a state_dict or pickled"),
    "pickled": (lambda path: torch.save(MODEL, path), "torch.jit.trace"),
    "legacy": (
        lambda path: torch.save(MODEL, path, _use_new_zipfile_serialization=False),
        "is a state_dict or pickled",
    ),
    "safetensors": (
        lambda path: safetensors.torch.save_file(MODEL.state_dict(), path),
        "is a safetensors file",
    ),
    "onnx": (lambda path: path.write_bytes(b"\x08\x08\x12\x07pytorch\x1a\x032.1"), "ONNX model"),
    "npz": (save_npz, "For PipeEdge's weights"),
    "truncated": (save_half, "is a truncated or damaged archive"),
    "empty": (lambda path: path.touch(), "is empty"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_profile_and_split_say_what_the_file_is(shardprof, kind):
    write, advice = WRONG[kind]
    write(shardprof.folder / "model.pt")
    line = shardprof.error("profile", "-M", "model.pt", "-s", 300)
    assert line.startswith("error: model.pt ")
    assert advice in line
    assert shardprof.error("split", "model.pt", "-o", "layers") == line
    assert [path.name for path in shardprof.folder.iterdir()] == ["model.pt"]


def test_an_unknown_operator_is_named_and_its_library_can_be_loaded(probed):
    torch.jit.script(nn.Sequential(nn.ReLU(), Fault("throw", 0))).save(probed.folder / "model.pt")
    line = probed.error("profile", "-M", "model.pt", "-s", 3)
    assert "unknown operator or class probe::fault; give the library" in line

    probed.profile("-M", "model.pt", "-s", 3, "-i", 1)
    assert list(probed.rows()) == [1, 2]


def test_without_python_export_names_the_way_forward(shardprof):
    shardprof.env["SHARDPROF_PYTHON"] = "no-such-python"
    line = shardprof.error("export", "timm:resnet18", "-o", "model.pt")
    assert "there is no no-such-python; set SHARDPROF_PYTHON" in line
    assert list(shardprof.folder.iterdir()) == []
