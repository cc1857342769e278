"""Pretrained weights, from tiny checkpoints laid out like those on the hub."""

import pytest
import torch
import transformers


@pytest.fixture
def save_checkpoint(tmp_path):
    """Saves a model of the named class, and points the preset at it."""

    def save(preset, class_name, dtype=torch.float32, **changes):
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**preset["config"] | changes)).eval()
        model.to(dtype).save_pretrained(tmp_path / "checkpoint")
        preset.setdefault("checkpoint", {})["repo"] = str(tmp_path / "checkpoint")
        return model

    return save


def test_distilled_deit_uses_the_class_token_head(export, tiny, save_checkpoint):
    preset = tiny("deit-tiny")
    model = save_checkpoint(preset, "DeiTForImageClassificationWithTeacher")
    outcome = export(preset)
    images = torch.randn(3, 3, 224, 224)
    torch.testing.assert_close(outcome.load()[0](images), model(images).cls_logits)
    assert outcome.stderr == ""


def test_plain_bert_comes_out_of_a_pretraining_checkpoint(export, tiny, save_checkpoint):
    preset = tiny("bert-base")
    model = save_checkpoint(preset, "BertForPreTraining", vocab_size=70)
    module, metadata = export(preset).load()
    assert metadata["inputs"][0]["limit"] == 70
    tokens = torch.randint(70, (3, 128))
    torch.testing.assert_close(module(tokens), model.bert(tokens).pooler_output)


def test_half_precision_weights_keep_their_type(export, tiny, save_checkpoint):
    preset = tiny("vit-base")
    save_checkpoint(preset, "ViTForImageClassification", dtype=torch.float16)
    module, _ = export(preset).load()
    assert {weight.dtype for weight in module.parameters()} == {torch.float16}


def test_a_head_known_to_be_missing_is_seeded_with_a_note(export, tiny, save_checkpoint):
    preset = tiny("vit-huge")
    backbone = save_checkpoint(preset, "ViTModel", num_labels=2)
    outcome = export(preset)
    (note,) = outcome.stderr.splitlines()
    assert "no pretrained classifier" in note

    module, _ = outcome.load()
    images = torch.randn(3, 3, 224, 224)
    features = backbone(images).last_hidden_state[:, 0]
    assert module.classifier.weight.shape == (21843, 16)
    torch.testing.assert_close(module(images), features @ module.classifier.weight.T)
    again, _ = export(preset).load()
    assert torch.equal(again.classifier.weight, module.classifier.weight)


def test_any_other_missing_weight_is_an_error(export, tiny, save_checkpoint):
    preset = tiny("vit-huge")
    save_checkpoint(preset, "ViTModel")
    preset["checkpoint"]["config"]["num_hidden_layers"] = 3
    assert "lacks vit.layers.2.attention.k_proj.bias and 15 more" in export(preset).error()


def test_a_weight_of_another_shape_is_an_error(export, tiny, save_checkpoint):
    preset = tiny("vit-huge")
    save_checkpoint(preset, "ViTForImageClassification", num_labels=5)
    assert "has the wrong shape for classifier.bias" in export(preset).error()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_checkpoint_is_an_error(export, tiny, save_checkpoint, tmp_path, name):
    preset = tiny("vit-base")
    save_checkpoint(preset, "ViTForImageClassification")
    damaged = tmp_path / "checkpoint" / name
    damaged.write_bytes(damaged.read_bytes()[:100])
    start = (
        f"cannot load {damaged.parent}: " if name == "config.json" else f"{damaged} is truncated"
    )
    assert export(preset).error().startswith(start)
