"""Exports against the real pretrained models."""

from pathlib import Path

import numpy as np
import pytest
import timm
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


@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
def test_timm_checkpoint(export_source, source):
    module, _ = export_source(source).load()
    model, images = timm.create_model("resnet18.a1_in1k", True).eval(), torch.randn(4, 3, 224, 224)
    torch.testing.assert_close(module(images), model(images))


@pytest.mark.parametrize(
    ("repo", "class_name"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_real_sentences(export_source, repo, class_name):
    sentences = ["A short one.", "This sentence has a few more words in it."]
    Path("text.txt").write_text("\n".join(sentences))
    outcome = export_source(repo, "--text=text.txt", "--inputs-output=inputs.npz", "--seq-len=16")
    module, _ = outcome.load()
    outcome.path.unlink()

    with np.load("inputs.npz") as file:
        inputs = {name: torch.from_numpy(file[name]) for name in file}
    words = inputs["input_ids"][0][inputs["attention_mask"][0] == 1]
    assert (
        words.tolist() == transformers.AutoTokenizer.from_pretrained(repo)(sentences[0]).input_ids
    )
    model = getattr(transformers, class_name).from_pretrained(repo)
    torch.testing.assert_close(module(**inputs), model(**inputs).logits, atol=1e-3, rtol=0)


def test_a_padded_image_gets_its_mask(export_source):
    repo = "facebook/detr-resnet-50"
    images = [
        np.random.default_rng(0).integers(255, size=(*size, 3), dtype=np.uint8)
        for size in ((96, 160), (160, 96))
    ]
    given = transformers.AutoImageProcessor.from_pretrained(repo)(
        images, do_resize=False, return_tensors="pt"
    )
    np.savez("inputs.npz", **given)
    outcome = export_source(repo, "--inputs=inputs.npz")
    module, _ = outcome.load()
    outcome.path.unlink()
    expected = transformers.DetrForObjectDetection.from_pretrained(repo)(**given).logits
    torch.testing.assert_close(module(**given)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "source", ["distilbert/distilgpt2", "timm:resnet18.a1_in1k", "timm/resnet18.a1_in1k"]
)
def test_the_commit_is_recorded_and_can_be_asked_for(export_source, source):
    commit = export_source(source).load()[1]["commit"]
    assert len(commit) == 40
    outcome = export_source(source, f"--revision={commit}")
    assert outcome.load()[1]["commit"] == commit
    outcome.path.unlink()
    assert "revision no-such-tag" in export_source(source, "--revision=no-such-tag").error()
