"""What one layer returns is what the next one gets."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from support.layers import Probe
from support.product import error_line

BOTH_WAYS = ("--mode", "individual,range", "-b", 2, "-i", 2)


class Mixed(nn.Module):
    def forward(self, x):
        grid = torch.arange(24.0).view(2, 3, 4)
        return grid.transpose(1, 2), x.size(0), None, grid > 11, torch.arange(5, dtype=torch.int16)


class TakesMixed(nn.Module):
    def forward(self, grid, count: int, nothing: Tensor | None, mask, table):
        assert torch.equal(grid, torch.arange(24.0).view(2, 3, 4).transpose(1, 2))
        assert not grid.is_contiguous()
        assert count == 2
        assert nothing is None
        assert mask.dtype == torch.bool
        assert int(table.sum()) == 10
        return mask


def test_tensors_of_any_type_and_layout_cross_with_ints_and_none(shardprof):
    shardprof.save_layers(Mixed(), TakesMixed())
    shardprof.profile("-s", 1, *BOTH_WAYS)

    first, second = shardprof.rows().values()
    assert first["shape_out"] == second["shape_in"] == [[4, 3], [3, 4], [5]]
    assert first["bytes_out"] == second["bytes_in"] == 24 * 4 + 24 + 5 * 2


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


class Nested(nn.Module):
    def forward(self, x):
        return {"a": [x, x[:, :1]]}, (x[:, :2], 1.5)


class TakesNested(nn.Module):
    def forward(self, named: dict[str, list[Tensor]], inner: tuple[Tensor, float]):
        return named["a"][1] * inner[1], inner[0]


class TakesOneTuple(nn.Module):
    def forward(self, both: tuple[Tensor, Tensor]):
        return Pair(both[1], both[0])


class TakesPair(nn.Module):
    def forward(self, pair: Pair):
        return {"second": pair.right, "first": pair.left}


class TakesNames(nn.Module):
    def forward(self, first, second, scale: float = 2.0):
        return [first * scale, second]


def test_containers_cross_and_are_bound_as_forward_asks(shardprof):
    shardprof.save_layers(Nested(), TakesNested(), TakesOneTuple(), TakesPair(), TakesNames())
    shardprof.profile("-s", 3, *BOTH_WAYS)

    assert [row["shape_out"] for row in shardprof.rows().values()] == [
        [[3], [1], [2]],
        [[1], [2]],
        [[2], [1]],
        [[1], [2]],
        [[2], [1]],
    ]


class ChangesItsInput(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def forward(self, x):
        return torch.ops.probe.record(x, self.log, 1).add_(1).unsqueeze_(1)


@pytest.mark.parametrize("warmup", ["--warmup", "--no-warmup"])
def test_a_layer_that_changes_its_input_sees_the_same_one_on_every_pass(probed, warmup):
    probed.save_layers(ChangesItsInput(probed.log), Probe(probed.log, 2))
    probed.profile("-s", "50000:int32", warmup, *BOTH_WAYS)

    assert {(seen["tag"], seen["sum"]) for seen in probed.passes()} == {(1, 1e5), (2, 2e5)}
    assert probed.rows()[1]["shape_out"] == [[1, 50000]]


def test_arguments_that_do_not_fit_are_named(shardprof):
    shardprof.save_layers(nn.ReLU(), TakesNames())
    line = error_line(shardprof.profile("-s", 3, status=1))
    assert "layer 2 failed: forward takes (first: Tensor, second: Tensor, scale: float)" in line
    assert "is given (Tensor)" in line
