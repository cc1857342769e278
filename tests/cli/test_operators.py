"""Each row's operators and FLOPs, and the model's hot paths."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from support.layers import Fault
from support.product import error_line

ONE_PASS = ["-i", 1, "--no-warmup"]


class Attention(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x[:, :, :5], x[:, :, :5])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.LayerNorm(8), nn.Linear(8, 4096), nn.GELU()])
        self.down = nn.Conv1d(4096, 8, 1)

    def forward(self, x):
        y = x
        for part in self.parts:
            y = part(y)
        return x + self.down(y.transpose(1, 2)).transpose(1, 2)


def by_name(row):
    return {op["name"]: op for op in row["ops"]}


@pytest.mark.parametrize("shape", [(96,), (5, 96)])
def test_a_linear_has_the_flops_of_the_formula(shardprof, shape):
    shardprof.save_layers(nn.Linear(96, 1024))
    finished = shardprof.profile("-s", ",".join(map(str, shape)), "-b", 64, "--ops", 2)

    row = shardprof.rows()[1]
    rows = 64 * (5 if len(shape) == 2 else 1)
    assert row["flops"] == 2 * rows * 96 * 1024
    assert row["gflops_per_s"] == pytest.approx(row["flops"] / row["time"] / 1e9)
    first, second = row["ops"]
    assert first["self_time"] >= second["self_time"]
    assert all(op["total_time"] >= op["self_time"] for op in row["ops"])
    product = by_name(row)["aten::addmm"]
    assert (product["calls"], product["flops"]) == (1, row["flops"])
    assert product["input_shapes"] == [[1024], [rows, 96], [96, 1024]]
    assert "matrix products" in finished.stdout
    assert "profiler_start" not in finished.stderr + finished.stdout


def test_convolutions_and_attention_have_their_flops(shardprof):
    convolutions = [
        nn.Conv2d(4, 6, (3, 5), stride=2, padding=1, dilation=(2, 1), groups=2),
        nn.ConvTranspose2d(6, 4, 3, stride=2),
    ]
    shardprof.save_layers(*convolutions, Attention())
    shardprof.profile("-s", "4,17,19", "-b", 2, *ONE_PASS, "--ops", 99)

    x, expected = torch.randn(2, 4, 17, 19), []
    for layer in convolutions:
        with FlopCounterMode(display=False) as counter:
            x = layer(x)
        expected.append(counter.get_total_flops())
    rows = shardprof.rows().values()
    assert [row["flops"] for row in rows] == [*expected, 2 * 2 * x.numel() * 5]
    for row, kind in zip(rows, ("convolution", "convolution", "attention"), strict=True):
        assert sum(op["flops"] for op in row["ops"]) == row["flops"]
        assert kind in row["op_classes"]
        assert sum(row["op_classes"].values()) == pytest.approx(
            sum(op["self_time"] for op in row["ops"])
        )
        assert not {"forward", "shardprof::mark"} & set(by_name(row))


class Nested(nn.Module):
    """The interpreter's stack holds other values below each operator's arguments."""

    def forward(self, x, w, kernel):
        image = x.view(1, 1, 8, 16)
        return torch.addmm(x[0, :4], x, w).sum() + functional.conv2d(image, kernel).sum()


def test_an_operator_has_only_its_own_arguments(shardprof):
    example = (torch.randn(8, 16), torch.randn(16, 4), torch.randn(8, 1, 3, 3))
    shardprof.save_layers(torch.jit.trace(Nested(), example))
    np.savez(shardprof.folder / "x.npz", *(tensor.numpy() for tensor in example))
    shardprof.profile("--inputs", "x.npz", *ONE_PASS, "--ops", 99)
    row = shardprof.rows()[1]
    assert row["flops"] == 2 * 8 * 16 * 4 + 2 * 6 * 14 * 8 * 9
    assert by_name(row)["aten::_convolution"]["input_shapes"] == [[1, 1, 8, 16], [8, 1, 3, 3]]


@pytest.mark.parametrize("source", ["folder", "whole model"])
def test_an_operator_names_the_module_that_called_it(shardprof, source):
    if source == "folder":
        shardprof.save_layers(Block(), Block())
        model, prefix = "layers", ""
    else:
        traced = torch.jit.trace(nn.Sequential(Block(), Block()).eval(), torch.randn(2, 3, 8))
        traced.save(shardprof.folder / "model.pt")
        model, prefix = "model.pt", "1."
    shardprof.profile("-M", model, "-s", "3,8", *ONE_PASS, "--ops", 99)
    modules = {name: op["module"] for name, op in by_name(shardprof.rows()[2]).items()}
    assert modules["aten::native_layer_norm"] == prefix + "parts.0"
    assert modules["aten::gelu"] == prefix + "parts.2"
    assert modules["aten::_convolution"] == prefix + "down"


def test_operators_are_added_to_finished_rows_without_timing_them_again(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), nn.Linear(4, 4))
    flags = ["-s", 4, "--mode", "individual,range"]
    shardprof.profile(*flags)
    samples = shardprof.samples()
    assert "--ops" in shardprof.run("show", "results.yml", "--ops").stderr
    for count in (1, 3):
        shardprof.profile(*flags, "--ops", count)
        assert [len(row["ops"]) for row in shardprof.rows().values()] == [count] * 2
    assert shardprof.ranges()[1, 2]["flops"] == 2 * shardprof.rows()[1]["flops"]
    assert shardprof.samples() == samples
    assert "already complete" in shardprof.profile(*flags, "--ops", 2).stderr
    assert " 1-2  aten::" in shardprof.run("show", "results.yml", "--ops").stdout

    shardprof.profile(*flags, "--force")
    assert not {"ops", "flops", "op_classes"} & set(shardprof.rows()[1])


def test_a_layer_that_fails_under_inspection_costs_only_its_own_operators(probed):
    probed.save_layers(Fault("segfault", 5), nn.ReLU())
    finished = probed.profile("-s", 4, *ONE_PASS, "--ops", 1, status=1)
    assert "inspection of layer 1" in error_line(finished)
    assert ["ops" in row for row in probed.rows().values()] == [False, True]
