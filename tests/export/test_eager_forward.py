"""Eager layers for forward passes and training, against the whole model's outputs and gradients."""

import gc
import json
import weakref
from dataclasses import replace

import pytest
import torch

from shardprof_export import compiled, sources
from shardprof_export.cutting import Cutting
from shardprof_export.eager import forward, recipe
from shardprof_export.errors import recording_warnings
from shardprof_export.options import Options, Shape
from shardprof_export.weights import Weights
from support import eager, tiny_models
from support.product import PROGRAM

CUTTING = Cutting(str(PROGRAM.with_name("shardprof-worker")))
BASE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

class Attach(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient, gradient.new_ones(())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.offset = nn.Parameter(torch.randn(8))

    def forward(self, x):
"""
LOOP = "x = self.first(x)\nfor block in self.blocks:\n    {}\nreturn self.head(x)"
BODIES = {
    "checkpoint": LOOP.format("x = checkpoint(block, x, use_reentrant=False)"),
    "reentrant": LOOP.format("x = checkpoint(block, x, use_reentrant=True)"),
    "own backward": LOOP.format("x = Attach.apply(block(x), (x * self.offset).sum())"),
    "in place": LOOP.format("x = block(x)\n    x += self.offset"),
    "skips": """x, kept = self.first(x), []
for block in self.blocks:
    kept.append(x)
    x = block(x)
return self.head(x + kept[0] * kept[2])""",
    "input's values": """scale = 2.0 if x.sum() > 0 else 3.0
x = self.first(x)
for block in self.blocks:
    x = block(x) * scale
return self.head(x)""",
}


def cut(folder, body, *, trains=False):
    """The model, its manifest and its warnings."""
    lines = "".join(f"        {line}\n" for line in body.splitlines())
    (folder / "net.py").write_text(BASE + lines)
    source = f"{folder / 'net.py'}:Net"
    options = Options(shapes=(Shape((4,)),), runtime="eager", trains=trains)
    model = sources.load(source, options)
    model = replace(model, loaded_by=recipe.loading(model, source, None, options))
    with recording_warnings(show=False) as warnings:
        return model.module, forward.save(model, None, CUTTING, folder), warnings


def each_alone(manifest, folder):
    return [eager.Stage([folder / layer["file"]], is_trusted=True) for layer in manifest["layers"]]


@pytest.mark.parametrize("name", BODIES)
def test_the_layers_give_the_outputs_and_the_gradients_of_the_whole(name, tmp_path):
    module, manifest, _ = cut(tmp_path, BODIES[name], trains=True)
    assert sum(layer["kind"] == "block" for layer in manifest["layers"]) == 4
    stages = each_alone(manifest, tmp_path)
    weights = [
        dict(zip(one.trained, one.call("start_training", [], copies=False), strict=True))
        for one in stages
    ]
    for sign in (1, -1):
        x = sign * torch.rand(5, 4)
        values = [x]
        for stage in stages:
            values = stage.call("forward_layer", values, 0, trains=True)
        expected = module(x)
        torch.testing.assert_close(values, [expected])
        values[0].square().sum().backward()
        expected.square().sum().backward()
    for name, weight in module.named_parameters():
        ours = [own[name].grad for own in weights if name in own]
        torch.testing.assert_close(sum(ours) if ours else None, weight.grad)


def test_only_what_is_used_later_crosses_a_cut(tmp_path):
    layers = cut(tmp_path, BODIES["skips"])[1]["layers"]
    assert [len(layer["inputs"]) for layer in layers] == [1, 1, 2, 2, 3, 1]
    assert all(spec["shape"] == ["batch", 8] for layer in layers[1:] for spec in layer["inputs"])


def test_a_cut_is_not_offered_across_a_number_that_comes_from_the_activations(tmp_path):
    body = """x = self.blocks[0](self.first(x))
scale = x.abs().max().item()
x = self.blocks[2](self.blocks[1](x)) / scale
return self.head(self.blocks[3](x))"""
    module, manifest, warnings = cut(tmp_path, body)
    assert [layer["name"] for layer in manifest["layers"]] == [
        "first",
        "blocks.0",
        "blocks.3",
        "head",
    ]
    assert "no cut was made before blocks.1" in warnings[0]
    values = [x := torch.randn(7, 4)]
    for stage in each_alone(manifest, tmp_path):
        values = stage.call("forward", values)
    torch.testing.assert_close(values, [module(x).detach()])


def test_a_pass_leaves_no_tensor_for_the_garbage_collector(tmp_path):
    """It would count among the bytes that a layer saves."""
    manifest = cut(tmp_path, BODIES["skips"])[1]
    stage = eager.Stage([tmp_path / manifest["layers"][3]["file"]], is_trusted=True)
    gc.disable()
    try:
        outputs = stage.call("forward", [torch.randn(2, 8), torch.randn(2, 8)], copies=False)
        kept = [weakref.ref(one) for one in outputs]
        del outputs
        assert [one() for one in kept] == [None] * 3
    finally:
        gc.enable()


RARE = "x = self.first(x)\nfor block in self.blocks[:3]:\n    x = block(x)\n{}\nreturn self.head(x)"


@pytest.mark.parametrize(
    "branch",
    [
        "x = self.blocks[3](x) if x.abs().max() > 100 else x",
        "x = torch.cond(x.abs().max() > 100, self.blocks[3], torch.clone, (x,))",
    ],
)
def test_a_branch_that_the_export_has_not_taken_has_its_weights(branch, tmp_path):
    with compiled.never_compiling():
        module, manifest, _ = cut(tmp_path, RARE.format(branch))
        values = [x := torch.full((3, 4), 1e4)]
        for stage in each_alone(manifest, tmp_path):
            values = stage.call("forward", values)
        with torch.no_grad():
            torch.testing.assert_close(values, [module(x)])


def test_a_branch_into_another_layer_is_an_error(tmp_path):
    manifest = cut(tmp_path, RARE.format("x = self.blocks[0](x) if x.abs().max() > 100 else x"))[1]
    (file,) = (one["file"] for one in manifest["layers"] if one["name"] == "blocks.2")
    with pytest.raises(AssertionError, match=r"calls blocks\.0\.up here"):
        eager.Stage([tmp_path / file], is_trusted=True).call("forward", [torch.full((3, 8), 1e4)])


def test_a_config_that_turns_checkpointing_on_does_so_in_a_worker(tmp_path):
    tiny_models.build("llama").save_pretrained(tmp_path / "saved")
    path = tmp_path / "saved/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"gradient_checkpointing": True}))
    model = sources.load(str(path.parent), Options(runtime="eager", trains=True, seq_len=8))
    model = replace(model, trains=True, weights=Weights())
    first = forward.save(model, None, CUTTING, tmp_path)["layers"][0]
    stage = eager.Stage([tmp_path / first["file"]])
    stage.call("start_training", [])
    ids = torch.randint(100, (2, 8))
    (hidden,) = stage.call("forward_layer", [ids], 0, trains=True)
    torch.testing.assert_close(hidden, model.module.model.embed_tokens(ids))


def test_a_worker_runs_no_code_that_a_layer_names_unless_it_is_allowed_to(tmp_path):
    manifest = cut(tmp_path, BODIES["skips"])[1]
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    with pytest.raises(AssertionError, match="add --trust-remote-code"):
        eager.Stage([tmp_path / manifest["layers"][0]["file"]])
    assert not (tmp_path / "mark").exists()
