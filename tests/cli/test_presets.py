"""Presets from name to results: export, split, the cache and PipeEdge's layers."""

import math

import pytest
import torch
import transformers

from support.product import pipeedge_file, read_yaml, run_chain

DEIT = "facebook/deit-tiny-distilled-patch16-224"
VIT = "google/vit-base-patch16-224"
QUICK = ("-b", 2, "-i", 1, "--no-warmup")


def test_a_preset_is_exported_once_offline_and_has_pipeedges_layers(shardprof):
    shardprof.env["HF_HUB_OFFLINE"] = "1"
    (shardprof.folder / "profile.py").write_text("raise SystemExit('shadowed a module')")
    command = ("profile", "-m", DEIT, "--random-weights", "-o", "results.yml", *QUICK)
    shardprof.run(*command, "-l", 5, "-L", 8)
    assert list(shardprof.rows()) == [5, 6, 7, 8]

    shardprof.env["SHARDPROF_PYTHON"] = "no-such-python"
    shardprof.run(*command)

    hidden, wide = [198, 192], [198, 768]
    expected = [[hidden, hidden], [hidden], [wide, hidden], [hidden]] * 12
    assert [row["shape_out"] for row in shardprof.rows().values()] == [*expected[:-1], [[1000]]]
    assert shardprof.rows()[2]["name"] == "deit.layers.0.attention.o_proj"
    assert len(list((shardprof.folder / "cache/shardprof").iterdir())) == 1


@pytest.mark.hub
def test_vit_b_has_pipeedges_output_sizes_and_its_memory_adds_up(shardprof):
    published = read_yaml(pipeedge_file("models.yml"))[VIT]["parameters_out"]
    shardprof.run("profile", "-m", VIT, "-o", "results.yml", *QUICK)

    rows = shardprof.rows().values()
    assert [sum(map(math.prod, row["shape_out"])) for row in rows] == published
    weights = sum(row["weights_bytes"] for row in rows)
    assert weights == 4 * 86_567_656
    assert sum(row["memory"] for row in rows) * 1e6 == pytest.approx(weights, rel=0.02)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader", "make_input", "output"),
    [
        (VIT, "ViTForImageClassification", lambda: torch.randn(5, 3, 224, 224), "logits"),
        ("bert-base-uncased", "BertModel", lambda: torch.randint(30522, (5, 128)), "pooler_output"),
    ],
)
def test_chained_layers_give_the_hub_models_output(shardprof, name, loader, make_input, output):
    shardprof.run("export", name, "-o", "model.pt")
    shardprof.run("split", "model.pt", "-o", "layers")
    torch.manual_seed(0)
    x = make_input()
    with torch.no_grad():
        expected = getattr(transformers, loader).from_pretrained(name).eval()(x)[output]

    assert len(list((shardprof.folder / "layers").glob("*.pt"))) == 48
    torch.testing.assert_close(
        run_chain(shardprof.folder / "layers", x), expected, atol=1e-4, rtol=0
    )
