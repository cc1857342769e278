"""Equal layers share their samples under default flags, and keep their own memory."""

import statistics

import pytest
import torch
from torch import nn

from support import decoders
from support.profiles import cuts


class Repeats(nn.Module):
    """The value of a weight sets its work, so its code and shapes show nothing of that."""

    def __init__(self, count):
        super().__init__()
        self.linear = nn.Linear(256, 256)
        self.count = nn.Parameter(torch.tensor([float(count)]))

    def forward(self, x):
        for _ in range(int(self.count.sum())):
            x = torch.tanh(self.linear(x))
        return x


@pytest.mark.alone
def test_equal_layers_share_a_time_and_one_that_differs_has_its_own(shardprof):
    shardprof.save_layers(*(Repeats(96 if layer == 5 else 12) for layer in range(1, 13)))
    shardprof.quick = {}
    shardprof.profile("-s", 256, "-b", 64, "--threads", 1, "--no-trial")
    rows = shardprof.rows()
    pooled = [row for row in rows.values() if "pool" in row]
    assert len(pooled) >= 6
    assert "pool" not in rows[5]
    together = statistics.median(one for row in pooled for one in row["timing"]["samples"])
    assert [row["time"] for row in pooled] == pytest.approx([together] * len(pooled))
    assert {row["pool"]["layers"] for row in pooled} == {len(pooled)}
    assert rows[5]["time"] > 3 * together
    assert len({row["load_time"] for row in pooled}) > 1
    assert cuts(shardprof.json("plan", "results.yml", "--stages", 2))[0][1] < 6


def test_a_pooled_decoder_has_the_points_and_peaks_of_one_whose_passes_are_counted(shardprof):
    decoders.export(shardprof.folder / "layers", "llama")
    flags = ("-p", 16, "-n", 8, "--threads", 1)
    shardprof.profile(*flags, "-i", 1)
    counted = shardprof.rows()
    shardprof.results_path.unlink()
    shardprof.quick = {}
    shardprof.profile(*flags, "--max-time", 0.2)

    def peaks(row):
        return [(p["phase"], p["batch"], p["context"], p["peak_bytes"]) for p in row["points"]]

    for layer, row in shardprof.rows().items():
        assert peaks(row) == peaks(counted[layer])
        assert len(row["timing"]["samples"]) >= 5
        assert row["factors"]
    assert len(shardprof.results()["trial"][0]["layers"]) >= 5
