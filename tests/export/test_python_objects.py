"""Models from the user's own code."""

import sys
from pathlib import Path

import pytest
import torch

CODE = """
import sys
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.table = nn.Embedding(11, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.Dropout(), nn.Linear(width, 2))

    def forward(self, ids, offset):
        return self.body(self.table(ids.long()[:, 1:]) + offset[:, None])

    def features(self, ids):
        return self.table(ids)

class Gate(nn.Module):
    def forward(self, x):
        return x + 1 if bool(x[0, 0] > 0) else x - 1

class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

net = Net()
layer = nn.Linear(4, 4)
hidden = {"layer": nn.Sequential(nn.Linear(4, 4), nn.Dropout())}
number = 3

def build(): return Net()
def half(): return nn.Linear(4, 4).half()
def scripted(): return torch.jit.script(Gate())
def encoder(): return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
def broken(): return 1 / 0
def leaves(): sys.exit(3)
def uses_layer(x): return layer(x).relu()
def uses_hidden(x): return hidden["layer"](x)
def sign(x): return Sign.apply(x)
def in_place(x): return x.add_(1)
def nested(x): return x + 1, None, [x, x * 2], {"a": x, "b": (x, x * 3)}
def nothing(x): return None
def baked(x): return x.reshape(len(x), 2, 2)
def looped(x): return torch.stack([x[i] * 2 for i in range(x.shape[0])])
def single(x): return x.view(1, 4)
def by_value(x): return x * float(x.sum())
def rarely(x): return x + 1 if x.max() < 100 else x
"""
NET = ("--shape=5:torch.int32", "--shape=4")


@pytest.fixture(autouse=True)
def code(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/mine.py").write_text(CODE)
    (tmp_path / "pkg/2nd-try.py").write_text("from mine import Net")


@pytest.mark.parametrize(
    "source", ["pkg.mine:Net", "pkg.mine:build", "pkg.mine:net", "pkg/2nd-try.py:Net"]
)
def test_a_class_a_builder_or_an_instance_is_seeded(export_source, source):
    outcome = export_source(source, *NET)
    module, metadata = outcome.load()
    assert outcome.stderr == ""
    assert metadata["inputs"] == [
        {"name": "ids", "dtype": "torch.int32", "shape": [5], "limit": 11},
        {"name": "offset", "dtype": "torch.float32", "shape": [4]},
    ]
    net_class = sys.modules["mine" if "/" in source else "pkg.mine"].Net
    torch.manual_seed(0)
    inputs = (torch.arange(20).view(4, 5) % 11, torch.ones(4, 4))
    torch.testing.assert_close(module(*inputs), net_class().eval()(*inputs))


@pytest.mark.parametrize("name", ["uses_layer", "uses_hidden", "sign", "in_place"])
def test_a_function_is_measured_itself(export_source, name):
    module, _ = export_source(f"pkg.mine:{name}", "--shape=4").load()
    x = torch.randn(5, 4)
    torch.testing.assert_close(module(x.clone()), getattr(sys.modules["pkg.mine"], name)(x))


def test_the_modules_of_a_function_or_method_keep_their_names(export_source):
    assert (
        "layer.weight" in export_source("pkg.mine:uses_layer", "--shape=4").load()[0].state_dict()
    )
    module, _ = export_source("pkg.mine:net.features", "--shape=4:int64").load()
    assert "table.weight" in module.state_dict()


def test_an_operator(export_source):
    module, _ = export_source("torch:matmul", "--shape=2,3", "--shape=3,4").load()
    assert module(torch.ones(5, 2, 3), torch.ones(5, 3, 4)).shape == (5, 2, 4)


def test_containers_of_outputs(export_source):
    x = torch.ones(1, 4)
    expected = (x + 1, [x, x * 2], {"a": x, "b.0": x, "b.1": x * 3})
    torch.testing.assert_close(export_source("pkg.mine:nested", "--shape=4").load()[0](x), expected)


def test_a_scripted_module_keeps_its_branches(export_source):
    module, metadata = export_source("pkg.mine:scripted", "--shape=1").load()
    assert metadata["inputs"][0]["name"] == "x"
    assert [module(torch.tensor([[x]])).item() for x in (2.0, -2.0)] == [3, -3]


def test_torchs_own_encoder_layer_calls_its_modules(export_source):
    module, _ = export_source("pkg.mine:encoder", "--shape=3,4").load()
    assert module.inlined_graph.findAllNodes("aten::layer_norm")


@pytest.mark.parametrize(("flags", "dtype"), [([], "float16"), (["--dtype=float32"], "float32")])
def test_the_type_is_the_models_own_unless_given(export_source, flags, dtype):
    module, metadata = export_source("pkg.mine:half", "--shape=4", *flags).load()
    assert metadata["inputs"][0]["dtype"] == str(module.weight.dtype) == f"torch.{dtype}"


def test_one_module_of_a_model(export_source):
    module, metadata = export_source("pkg.mine:Net#body", *NET).load()
    assert module.original_name == "Sequential"
    assert metadata["inputs"] == [{"name": "input", "dtype": "torch.float32", "shape": [4, 4]}]


@pytest.mark.parametrize(("name", "size"), [("baked", 2), ("looped", 2), ("single", 1)])
def test_a_fixed_batch_size_is_reported_and_recorded(export_source, name, size):
    outcome = export_source(f"pkg.mine:{name}", "--shape=4")
    assert outcome.load()[1]["batch_size"] == size
    assert f"batch size {size}" in outcome.stderr


def test_a_branch_that_the_check_does_not_take_is_reported(export_source):
    outcome = export_source("pkg.mine:rarely", "--shape=4")
    outcome.load()
    assert f"mine.py:{len(CODE.splitlines())} branches on the values" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["pkg.mine:Net"], "give -s once for each input"),
        (["pkg.mine:Net", "--shape=4"], "takes (ids, offset), but -s gives 1 input;"),
        (["pkg.mine:layer", "--shape=5"], "fails on input 5:float32 (RuntimeError: mat1 and mat2"),
        (["pkg.mine:layer", "--seq-len=5"], "drop --seq-len"),
        (["pkg.mine:biuld", "--shape=4"], "the nearest are build"),
        (["pkg.yours:Net", "--shape=4"], "PYTHONPATH"),
        (["pkg/yours.py:Net", "--shape=4"], "there is no file pkg/yours.py"),
        (["pkg/mine.py"], "as pkg/mine.py:NAME"),
        (["pkg.mine:number", "--shape=4"], "gives a value of type int"),
        (["pkg.mine:broken", "--shape=4"], "mine.py:37: division by zero"),
        (["pkg.mine:leaves", "--shape=4"], "SystemExit"),
        (["pkg.mine:nothing", "--shape=4"], "returns no tensor"),
        (["pkg.mine:by_value", "--shape=4"], "wrong for inputs other than the traced ones"),
        (["torch.nn:Linear", "--shape=4"], "needs the arguments in_features, out_features"),
    ],
)
def test_wrong_request(export_source, arguments, expected):
    assert expected in export_source(*arguments).error()
    assert not Path("model.pt").exists()
