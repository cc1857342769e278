"""Presets against the real pretrained models."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("stem", ["vit-base", "bert-base"])
def test_export_equals_the_pretrained_model(export, stem):
    preset = yaml.safe_load((Path(__file__).parents[2] / f"configs/models/{stem}.yml").read_text())
    outcome = export(preset)
    module, metadata = outcome.load()
    outcome.path.unlink()  # pytest would keep hundreds of megabytes.

    repo = preset.get("checkpoint", {}).get("repo", preset["name"])
    model = getattr(transformers, preset["class"]).from_pretrained(repo)
    assert {key: getattr(model.config, key) for key in preset["config"]} == preset["config"]
    (described,) = metadata["inputs"]
    size = (3, *described["shape"])
    batch = torch.randint(described["limit"], size) if "limit" in described else torch.randn(size)
    with torch.no_grad():
        torch.testing.assert_close(module(batch), model(batch)[preset["output"]], atol=1e-4, rtol=0)
