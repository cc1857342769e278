"""Timing the backward pass."""

import torch
from torch import nn

from support.product import error_line, warning


class Floors(nn.Module):
    def forward(self, x):
        return torch.floor_divide(x, 2)


class Picks(nn.Module):
    def forward(self, x):
        return x.argmax(-1)


def test_rows_get_the_backward_time_and_what_is_saved_for_it(shardprof):
    linears = [nn.Linear(64, 256).requires_grad_(False), nn.Linear(256, 32)]
    shardprof.save_layers(nn.Tanh(), linears[0], nn.ReLU(inplace=True), linears[1], Picks())
    shardprof.profile("-s", 64, "-i", 3)
    samples = shardprof.samples()
    assert warning(shardprof.run("convert", "pipedream", "-i", "results.yml"), "--backward")
    finished = shardprof.profile("-s", 64, "-i", 3, "--backward", "--mode", "individual,range")

    rows = list(shardprof.rows().values())
    # Nothing before the first weights needs a gradient, and indices have none.
    assert [row["backward_time"] > 0 for row in rows] == [False, True, True, True, False]
    assert [row["saved_bytes"] for row in rows] == [0, 8 * 64 * 4, 8 * 256 * 4, 8 * 256 * 4, 0]
    assert "backward_time" in shardprof.ranges()[1, 5]
    assert shardprof.samples() == samples
    assert "backward" in finished.stdout

    assert not warning(shardprof.run("convert", "pipedream", "-i", "results.yml"), "--backward")
    line = (shardprof.folder / "graph.txt").read_text().splitlines()[2]
    assert f"backward_compute_time={rows[1]['backward_time'] * 1000:.6f}," in line


def test_token_ids_take_no_gradient_but_their_table_does(shardprof):
    shardprof.save_layers(nn.Identity(), nn.Embedding(10, 4))
    shardprof.profile("-s", "6:int64", "-i", 1, "--no-warmup", "--backward")
    assert shardprof.rows()[2]["backward_time"] > 0
    assert shardprof.rows()[2]["saved_bytes"] == 8 * 6 * 8


def test_a_layer_with_no_derivative_is_named_and_the_others_are_timed(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), Floors(), nn.Linear(4, 4))
    finished = shardprof.profile("-s", 4, "-i", 2, "--backward", status=1)
    assert "backward pass of layer 2" in error_line(finished)
    assert ["backward_time" in row for row in shardprof.rows().values()] == [True, False, True]


def test_frozen_weights_draw_a_warning(shardprof):
    shardprof.save_layers(torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval())))
    assert warning(shardprof.profile("-s", 4, "-i", 1, "--backward"), "as if frozen")


def test_merging_keeps_what_only_the_later_file_has(shardprof):
    shardprof.save_layers(nn.Linear(4, 4))
    shardprof.profile("-s", 4, "-i", 1)
    shardprof.profile("-s", 4, "-i", 1, "--backward", "--ops", 1, "-o", "more.yml")
    shardprof.run("merge", "more.yml", "-o", "results.yml")
    assert {"backward_time", "saved_bytes", "ops"} <= set(shardprof.rows()[1])
