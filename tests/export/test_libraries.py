"""Models of timm and torchvision, and names with no network."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("no_network")


@pytest.mark.parametrize(
    ("source", "build", "side"),
    [
        ("timm:test_resnet", lambda: timm.create_model("test_resnet"), 160),
        ("torchvision:squeezenet1_1", torchvision.models.squeezenet1_1, 224),
    ],
)
def test_seeded_weights_at_the_models_own_size(export_source, source, build, side):
    module, metadata = export_source(source, "--random-weights").load()
    assert metadata["inputs"] == [{"name": "x", "dtype": "torch.float32", "shape": [3, side, side]}]
    torch.manual_seed(0)
    model, images = build().eval(), torch.randn(1, 3, side, side)
    torch.testing.assert_close(module(images), model(images))


def test_a_position_table_follows_the_given_size(export_source):
    module, _ = export_source("timm:test_vit", "--random-weights", "--shape=3,32,48").load()
    assert module(torch.ones(1, 3, 32, 48)).shape == (1, 1000)


def test_a_folder_with_a_timm_checkpoint(export_source):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    Path("saved").mkdir()
    save_file(model.state_dict(), "saved/model.safetensors")
    settings = {"input_size": [3, 32, 32]}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": settings}
    Path("saved/config.json").write_text(json.dumps(config))
    module, metadata = export_source("saved").load()
    images = torch.randn(4, *metadata["inputs"][0]["shape"])
    torch.testing.assert_close(module(images), model(images))


@pytest.mark.parametrize(
    ("source", "cause", "fix"),
    [
        ("timm:test_resnet", "cannot reach the Hugging Face hub", "--random-weights"),
        ("someone/model", "cannot reach the Hugging Face hub", "--random-weights"),
        ("timm:resnt50", "timm has no model", "the nearest are resnet50,"),
        ("timm:resnet50.a1_in1", "timm has no model", "the nearest are resnet50.a1_in1k"),
        ("torchvision:resnet_50", "torchvision has no model", "the nearest are resnet50,"),
        ("google/vit-base-patch16-22", "cannot reach", "presets: google/vit-base-patch16-224"),
    ],
)
def test_what_cannot_be_had(export_source, source, cause, fix):
    line = export_source(source).error()
    assert line.startswith(cause)
    assert fix in line


def test_torchvisions_weights_cannot_be_downloaded(export_source):
    outcome = export_source("torchvision:squeezenet1_1")
    (line,) = outcome.stdout.splitlines()  # On stderr, torch has announced the download.
    assert outcome.status == 1
    assert line.startswith("cannot download the weights of torchvision:squeezenet1_1")
    assert "--random-weights" in line


def test_a_cached_repository_needs_no_network(export_source, save_model, no_network):
    save_model("BertModel", hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
    cache = no_network / "models--someone--model"
    snapshot = shutil.copytree("saved", cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("a" * 40)

    export_source("someone/model", "--dependencies=used").load()
    used = {Path(line) for line in Path("used").read_text().splitlines()}
    assert used >= {cache / "refs/main", *snapshot.iterdir(), Path(torch.version.__file__)}
    assert all(path.is_absolute() and path.is_file() for path in used)

    (snapshot / "model.safetensors").unlink()
    assert export_source("someone/model").error().startswith("cannot reach the Hugging Face hub")
    export_source("someone/model", "--random-weights").load()
