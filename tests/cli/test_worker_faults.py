"""A worker that fails is named, and costs only what cannot do without it."""

import pytest
from torch import nn

from support.layers import Fault
from support.product import error_line

CAUSES = {
    "throw": "the probe was told to throw",
    "segfault": "crashed with signal 11",
    "kill": "killed by signal 9",
    "exit": "exited with status 3",
    "throw in a thread": "exited with status 1",
}


@pytest.mark.parametrize("spawn", ["fork", "exec"])
@pytest.mark.parametrize("what", CAUSES)
def test_the_layer_and_cause_are_reported_and_finished_layers_saved(probed, what, spawn):
    probed.save_layers(nn.ReLU(), Fault(what), nn.ReLU())
    finished = probed.profile("-s", 4, "--spawn", spawn, status=1)

    assert error_line(finished).startswith("error: layer 2 failed: ")
    assert CAUSES[what] in error_line(finished)
    assert "add -l 3" in finished.stderr
    assert [(layer, row["complete"]) for layer, row in probed.rows().items()] == [(1, True)]
    (failure,) = probed.results()["failures"]
    assert (failure["layer_start"], failure["layer_end"]) == (2, 2)
    assert CAUSES[what] in failure["cause"]


def test_a_layer_that_fails_late_has_no_row_and_the_later_ones_are_finished(probed):
    probed.save_layers(nn.ReLU(), Fault("segfault", call=6), nn.ReLU())
    probed.profile("-s", 4, status=1)
    assert {layer: row["complete"] for layer, row in probed.rows().items()} == {1: True, 3: True}


def test_a_range_names_the_layer_within_it_that_threw(probed):
    probed.save_layers(nn.ReLU(), Fault("throw"), nn.ReLU())
    line = error_line(probed.profile("-s", 4, "--mode", "range", status=1))
    assert "layers 1-3 failed: in layer 2, the probe was told to throw" in line


def test_a_wrong_shape_is_shown_and_does_not_bar_the_right_one(shardprof):
    shardprof.save_layers(nn.Linear(4, 2))
    line = error_line(shardprof.profile("-s", 5, status=1))
    assert "shapes cannot be multiplied (8x5 and 4x2) (input: float32[8, 5])" in line

    shardprof.profile("-s", 4)
    assert shardprof.results()["failures"] == []
    assert list(shardprof.rows()) == [1]
