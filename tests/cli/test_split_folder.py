"""What `split` does to its output folder, and `profile` with a whole model."""

import torch
from torch import nn

from support.product import read_yaml, run_chain


def save_model(shardprof, *sizes):
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:])).eval()
    torch.jit.trace(model, torch.ones(2, sizes[0])).save(shardprof.folder / "model.pt")
    return model


def test_the_manifest_has_names_inputs_and_weights(shardprof):
    model = save_model(shardprof, 3, 4, 5)
    shardprof.run("split", "model.pt", "-o", "new/layers", "-s", 3)

    folder = shardprof.folder / "new/layers"
    layers = read_yaml(folder / "manifest.yml")["layers"]
    assert [(layer["name"], layer["weights_bytes"]) for layer in layers] == [("0", 64), ("1", 100)]
    assert [layer["inputs"][0]["shape"] for layer in layers] == [["batch", 3], ["batch", 4]]
    x = torch.randn(7, 3)
    assert torch.equal(run_chain(folder, x), model(x))


def test_a_new_split_replaces_the_old_but_a_failed_one_leaves_it(shardprof):
    save_model(shardprof, 3, 3, 3, 3)
    shardprof.run("split", "model.pt", "-o", "layers")
    shardprof.run("split", "model.pt", "-o", "layers", "--at", "2")
    before = {path.name: path.read_bytes() for path in (shardprof.folder / "layers").iterdir()}
    assert len(before) == 3

    assert "'9'" in shardprof.error("split", "model.pt", "-o", "layers", "--at", "9")
    assert {p.name: p.read_bytes() for p in (shardprof.folder / "layers").iterdir()} == before


def test_a_folder_with_other_models_is_refused(shardprof):
    save_model(shardprof, 3, 3, 3)
    assert "holds model.pt" in shardprof.error("split", "model.pt", "-o", ".")


def test_a_whole_model_is_split_once_and_again_when_it_changes(shardprof):
    save_model(shardprof, 3, 4, 5)
    command = ("-M", "model.pt", "-s", 3, "-i", 1)
    assert "splitting" in shardprof.profile(*command, "-L", 1).stderr
    assert "splitting" not in shardprof.profile(*command).stderr
    assert (shardprof.results()["model_name"], list(shardprof.rows())) == ("model.pt", [1, 2])

    save_model(shardprof, 3, 4, 5)
    assert "splitting" in shardprof.profile(*command, "-o", "other.yml").stderr
