"""What an exported file holds and computes."""

import pytest
import torch
import transformers


@pytest.mark.parametrize("stem", ["vit-base", "deit-tiny", "bert-base", "bert-base-cola"])
def test_computes_what_the_model_does_at_any_batch_size(export, tiny, stem):
    preset = tiny(stem)
    module, metadata = export(preset, "--random-weights").load()

    model_class = getattr(transformers, preset["class"])
    model = model_class(model_class.config_class(**preset["config"])).eval()
    # Fails unless every weight has its true name.
    assert model.load_state_dict(module.state_dict(), strict=False).missing_keys == []
    (described,) = metadata["inputs"]
    for batch_size in (1, 5):
        size = (batch_size, *described["shape"])
        batch = torch.randint(50, size) if "limit" in described else torch.randn(size)
        output = module(batch)
        assert not output.requires_grad
        torch.testing.assert_close(output, model(batch)[preset["output"]])


def test_describes_an_image_model(export, tiny):
    module, metadata = export(tiny("vit-base"), "--random-weights").load()
    assert metadata == {
        "name": "google/vit-base-patch16-224",
        "inputs": [{"name": "pixel_values", "dtype": "torch.float32", "shape": [3, 224, 224]}],
        "cuts": [
            "vit.layers.0.attention.o_proj",
            "vit.layers.0.layernorm_after",
            "vit.layers.0.mlp.fc2",
            "vit.layers.1",
            "vit.layers.1.attention.o_proj",
            "vit.layers.1.layernorm_after",
            "vit.layers.1.mlp.fc2",
        ],
    }
    assert [item.name for item in module.forward.schema.arguments] == ["self", "pixel_values"]
    assert not any(child.training for child in module.modules())


@pytest.mark.parametrize(("flags", "tokens"), [([], 128), (["--seq-len", "512"], 512)])
def test_describes_token_ids(export, tiny, flags, tokens):
    module, metadata = export(tiny("bert-base"), "--random-weights", *flags).load()
    assert metadata["inputs"] == [
        {"name": "input_ids", "dtype": "torch.int64", "shape": [tokens], "limit": 50}
    ]
    assert module(torch.full((3, tokens), 49)).shape == (3, 16)


def test_two_offline_runs_silently_write_the_same_bytes(export_as_child, tiny):
    first, second = (
        export_as_child(
            tiny("bert-base-cola"),
            "--random-weights",
            output=f"{n}.pt",
            env={"PYTHONHASHSEED": n, "OMP_NUM_THREADS": n, "HF_HUB_OFFLINE": "1"},
        )
        for n in "12"
    )
    assert [(run.status, run.stdout, run.stderr) for run in (first, second)] == [(0, "", "")] * 2
    assert first.path.read_bytes() == second.path.read_bytes()


def test_replaces_the_output_and_leaves_nothing_else(export, tiny, tmp_path):
    (tmp_path / "model.pt").write_text("an older export")
    export(tiny("vit-base"), "--random-weights").load()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "preset.yml"]
