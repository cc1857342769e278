"""What tracing has baked into a model is reported by name, and honest models are left in peace."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from support.product import read_yaml

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class FixedState(nn.LSTM):
    def __init__(self):
        super().__init__(4, 4, batch_first=True)

    def forward(self, x):
        state = torch.zeros(1, len(x), 4)
        return super().forward(x, (state, state))[0]


class NoisyAttention(nn.MultiheadAttention):
    def __init__(self, noise):
        super().__init__(4, 2, batch_first=True)
        self.noise = noise

    def forward(self, x):
        x = self.noise(x)
        return super().forward(x, x, x, need_weights=False)[0]


def save_around(shardprof, middle, batch_size=2, *, training=False, notes=None):
    """Traces a model whose module `1` is `middle`, and which takes inputs of shape [3, 4]."""
    middle = middle if isinstance(middle, nn.Module) else Apply(middle)
    model = nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh()).train(training)
    traced = torch.jit.trace(model, torch.randn(batch_size, 3, 4), check_trace=False)
    extra = {"shardprof.json": json.dumps(notes)} if notes else {}
    traced.save(shardprof.folder / "model.pt", _extra_files=extra)


def split(shardprof, *arguments):
    shardprof.run("split", "model.pt", "-o", "layers", *arguments)
    return read_yaml(shardprof.folder / "layers/manifest.yml")


BAKED = {
    "every size in a view": (7, lambda x: x.view(len(x), 12)),
    "a view that feeds a product": (1, lambda x: x.view(len(x), -1) @ torch.ones(12, 2)),
    "a view that runs": (2, lambda x: x.view(len(x), -1)),
    "a view of one row": (1, lambda x: x.view(len(x), -1)),
    "a view that is undone": (2, lambda x: x.view(len(x), -1).softmax(1).view(-1, 3, 4)),
    "a slice": (4, lambda x: x[: len(x)]),
    "an unrolled loop": (2, lambda x: torch.stack([x[i] * 2 for i in range(len(x))])),
    "a longer loop": (6, lambda x: torch.stack([row * 2 for row in x])),
    "zeros beside": (5, lambda x: torch.cat([torch.zeros(len(x), 1, 4), x], 1)),
    "zeros in front": (1, lambda x: torch.cat([torch.zeros(len(x), 3, 4), x])),
    "a view with the batch second": (2, lambda x: x.transpose(0, 1).reshape(3, len(x), -1)),
    "a recurrent state": (11, FixedState()),
    "zeros added": (2, lambda x: x + torch.zeros(len(x), 3, 4)),
    "zeros that one sample is broadcast to": (13, lambda x: x + torch.zeros(len(x), 1, 4)),
    "a large batch of them": (200, lambda x: torch.zeros(len(x), 1, 4) * x),
    "an expansion": (4, lambda x: x.expand(len(x), -1, -1)),
}


@pytest.mark.parametrize("case", BAKED)
def test_a_baked_batch_size_is_found(shardprof, case):
    batch_size, function = BAKED[case]
    save_around(shardprof, function, batch_size)
    manifest = split(shardprof, "-s", "3,4")
    assert manifest["fixed_batch_size"] == batch_size
    [warning] = manifest["warnings"]
    assert "module 1" in warning
    assert f"-b {batch_size}" in warning


HONEST = {
    "a mean over the batch": lambda x: x.mean(0),
    "a loss": lambda x: x.view(1, -1).square().mean(),
    "centring": lambda x: x - x.mean(0),
    "the first sample as a template": lambda x: x + torch.ones_like(x[0]),
    "the batch folded into groups": lambda x: x.view(1, -1, 4).relu().view_as(x),
    "the batch second": lambda x: x.transpose(0, 1).reshape(3, -1),
    "similarities": lambda x: x.flatten(1) @ torch.cat([x.flatten(1), torch.ones(5, 12)]).T,
    "a squeeze": lambda x: x[:, :1].squeeze().softmax(1),
    "sizes that depend on data": lambda x: x[x > 0],
    "attention with noise": NoisyAttention(lambda x: x + torch.randn_like(x)),
    "noise in a group": lambda x: (x + torch.randn_like(x)).view(1, -1, 4).relu().view_as(x),
    "tokens folded back": lambda x: x.view(-1, 4).relu().view_as(x),
    "tokens folded back, then repeated": lambda x: x.view(-1, 4).view_as(x).repeat(3, 1, 1),
    "a row for each sample": lambda x: x.view(-1, 12),
}


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_model_gets_no_warning(shardprof, case):
    save_around(shardprof, HONEST[case])
    manifest = split(shardprof, "-s", "3,4")
    assert not manifest.get("warnings")
    assert not manifest.get("fixed_batch_size")


def test_a_batch_size_that_the_exporter_declares_is_no_fault(shardprof):
    notes = {"batch_size": 5, "inputs": [{"shape": [3, 4]}]}
    save_around(shardprof, lambda x: x.view(5, 12), 5, notes=notes)
    manifest = split(shardprof)
    assert (manifest["fixed_batch_size"], manifest.get("warnings", [])) == (5, [])
    assert manifest["layers"][-1]["outputs"][0]["shape"] == ["batch", 12]


@pytest.mark.parametrize(
    ("middle", "what"),
    [
        (nn.Dropout(0.1), "dropout"),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout"),
        (nn.BatchNorm1d(3), "batch norm"),
    ],
)
def test_training_mode_is_reported_without_inputs(shardprof, middle, what):
    save_around(shardprof, middle, training=True)
    [warning] = split(shardprof)["warnings"]
    assert warning.startswith(f"{what} is fixed in training mode in 1,")


def test_running_the_model_leaves_no_mark_on_the_layers(shardprof):
    save_around(shardprof, nn.BatchNorm1d(3), training=True)
    split(shardprof, "-s", "3,4")
    whole = torch.jit.load(shardprof.folder / "model.pt").state_dict()
    layer = torch.jit.load(shardprof.folder / "layers/layer_002.pt").state_dict()
    assert torch.equal(layer["1.running_mean"], whole["1.running_mean"])


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ("3,5", "module 0 expected [2, 3, 4] but was given [2, 3, 5]"),
        ("1,4", "module 1 fails: shape '[-1, 12]'"),
        ("4,4", "module 1 fails: shape '[-1, 12]'"),
    ],
)
def test_a_wrong_shape_names_the_module(shardprof, shape, words):
    save_around(shardprof, lambda x: x.view(-1, 12))
    assert words in shardprof.error("split", "model.pt", "-o", "layers", "-s", shape)


def test_extra_rows_in_the_output_raise_a_question(shardprof):
    save_around(shardprof, lambda x: x.view(-1, 12))
    [warning] = split(shardprof, "-s", "12,4")["warnings"]
    assert "view in module 1 turns [2, 12, 4] into [8, 12]" in warning
    assert "4 rows for each sample; does -s give" in warning


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x, y):
        return self.b(self.function(self.a(x), y))


def save_pair(shardprof, function, traced, given):
    """`traced` and `given` each have the shapes of x and y, for tracing and for in.npz."""
    example = tuple(torch.randn(shape) for shape in traced)
    torch.jit.trace(Pair(function), example).save(shardprof.folder / "model.pt")
    x, y = (np.ones(shape, np.float32) for shape in given)
    np.savez(shardprof.folder / "in.npz", x=x, y=y)


@pytest.mark.parametrize(("x", "y"), [(3, 4), (4, 3), (2, 200)])
def test_arrays_that_disagree_on_the_batch_are_an_error(shardprof, x, y):
    save_pair(shardprof, torch.mul, [(2, 4), (2, 4)], [(x, 4), (y, 4)])
    error = shardprof.error("split", "model.pt", "-o", "layers", "--inputs", "in.npz")
    assert f"[{x}, 4]" in error
    assert f"[{y}, 4]" in error
    assert "check the arrays in" in error


def test_a_baked_size_is_still_found_with_a_file(shardprof):
    save_pair(shardprof, lambda x, y: (x * y).view(7, 4), [(7, 4), (7, 4)], [(3, 4), (3, 4)])
    assert split(shardprof, "--inputs", "in.npz")["fixed_batch_size"] == 7


def test_an_array_with_as_many_rows_as_samples_may_be_no_batch(shardprof):
    save_pair(shardprof, lambda x, y: y @ x + x, [(2, 5, 4), (5, 5)], [(5, 5, 4), (5, 5)])
    manifest = split(shardprof, "--inputs", "in.npz")
    assert not manifest.get("warnings")
    assert not manifest.get("fixed_batch_size")
    shapes = [spec["shape"] for spec in manifest["layers"][0]["inputs"]]
    assert shapes == [["batch", 5, 4], [5, 5]]


def test_an_array_that_is_not_resized_is_named_beside_a_baked_size(shardprof):
    save_pair(shardprof, lambda x, y: x.repeat(2, 1) * y, [(2, 4), (4, 4)], [(3, 4), (6, 4)])
    [warning] = split(shardprof, "--inputs", "in.npz")["warnings"]
    assert warning.startswith("unless the input y should grow with the batch")
