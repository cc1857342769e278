"""Memory by phase, leaks, and the tensors behind them."""

import pytest
import torch
from torch import nn

from support.product import warning

WIDTH = 25_000
BATCH_BYTES = 8 * WIDTH * 4


class Keeps(nn.Module):
    kept: list[torch.Tensor]

    def __init__(self, copies):
        super().__init__()
        self.kept, self.copies = [torch.zeros(1)], copies

    def forward(self, x):
        self.kept.append(x * 2 if self.copies else x)
        return x + 1


class KeepsTheLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1)

    def forward(self, x):
        self.last = x * 2
        return x + 1


def test_a_layer_that_keeps_a_tensor_on_every_call_is_leaking_and_others_are_not(shardprof):
    shardprof.save_layers(
        Keeps(copies=True), Keeps(copies=False), KeepsTheLast(), nn.Linear(WIDTH, 4)
    )
    finished = shardprof.profile("-s", WIDTH, "-i", 6)

    rows = list(shardprof.rows().values())
    assert [row["leaking"] for row in rows] == [True, True, False, False]
    growth = [row["growth_per_pass_bytes"] for row in rows]
    assert growth == pytest.approx([BATCH_BYTES, BATCH_BYTES, 0, 0], abs=2000)
    assert "leaking in layer 1" in warning(finished, "leak")
    assert "layer 3" not in warning(finished, "leak")
    assert "Leaking: layer 2" in shardprof.run("show", "results.yml").stdout


def test_what_the_allocator_merely_keeps_goes_with_the_trim(shardprof):
    shardprof.save_layers(nn.Linear(100, 100_000, bias=False))
    shardprof.profile("-s", 100, "-b", 200, "-i", 2)
    phases = shardprof.rows()[1]["memory_phases"]
    added = {name: (size - phases["before_load"]) / 1e6 for name, size in phases.items()}
    assert added["after_load"] == pytest.approx(40, abs=1)
    assert added["after_passes"] > 40 + 80
    assert added["after_release"] == pytest.approx(added["after_passes"] - 40, abs=1)
    assert 0 <= added["after_trim"] < 20
    assert "trimmed" in shardprof.run("show", "results.yml", "--memory").stdout


def test_tensors_are_listed_as_they_come_and_go(shardprof):
    shardprof.save_layers(nn.Sequential(Keeps(copies=True), nn.Linear(WIDTH, 4, bias=False)))
    finished = shardprof.profile("-s", WIDTH, "-i", 1, "--tensors")

    def listed(groups):
        return [(group["count"], group["shape"]) for group in groups]

    before, loaded, passed, released = shardprof.rows()[1]["tensors"]
    assert before["added"] == [
        {
            "bytes": BATCH_BYTES,
            "shape": [8, WIDTH],
            "dtype": "torch.float32",
            "device": "cpu",
            "count": 1,
        }
    ]
    assert listed(loaded["added"]) == [(1, [4, WIDTH]), (1, [1])]
    assert listed(passed["added"]) == [(3, [8, WIDTH]), (1, [8, 4])]
    assert listed(released["removed"]) == [(3, [8, WIDTH]), (1, [4, WIDTH]), (1, [8, 4]), (1, [1])]
    held = passed["reachable_bytes"] - BATCH_BYTES
    assert passed["allocated_bytes"] - before["allocated_bytes"] == pytest.approx(held, abs=5000)
    assert "[4, 25000]" in finished.stdout


def test_a_cumulative_sweep_shows_what_each_layer_adds(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.Linear(1000, 12_500, bias=False))
    lines = shardprof.profile("-s", 1000, "-i", 1, "--mode", "cumulative").stdout.splitlines()
    (line,) = (line for line in lines if line.lstrip().startswith("1-2"))
    assert float(line.split()[-2]) == pytest.approx(50, abs=0.3)
