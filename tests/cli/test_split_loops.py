"""A scripted loop is cut if the model alone decides how often it runs."""

import pytest
import torch
from torch import nn

from support.product import read_yaml, run_chain


class Counted(nn.Module):
    def __init__(self, trips):
        super().__init__()
        self.stem, self.block, self.trips = nn.Linear(4, 4), nn.Linear(4, 4), trips

    def forward(self, x):
        x = self.stem(x)
        i = 0
        while i < self.trips:
            x = self.block(x).tanh() + i
            i += 1
        return x


class Broken(Counted):
    def forward(self, x):
        x = self.stem(x)
        for i in range(1000):
            x = self.block(x).tanh()
            if i + 1 == self.trips:
                break
        return x


class Converging(Counted):
    def forward(self, x):
        x = self.stem(x)
        i = 0
        while i < self.trips:
            x = self.block(x).tanh()
            i += 1
            if bool(x.sum() > 0):
                break
        return x


def split(shardprof, model):
    torch.jit.script(model).save(shardprof.folder / "model.pt")
    shardprof.run("split", "model.pt", "-o", "layers", "-s", "4")
    x = torch.randn(5, 4)
    torch.testing.assert_close(run_chain(shardprof.folder / "layers", x), model(x))
    return read_yaml(shardprof.folder / "layers/manifest.yml")


@pytest.mark.parametrize("kind", [Counted, Broken])
def test_a_loop_with_a_known_end_is_cut(shardprof, kind):
    manifest = split(shardprof, kind(3))
    assert [layer["name"] for layer in manifest["layers"]] == ["stem", "block", "block", "block"]
    assert not manifest.get("warnings")


@pytest.mark.parametrize(("kind", "trips"), [(Counted, 513), (Converging, 3)])
def test_a_long_loop_or_one_that_data_ends_stays_whole(shardprof, kind, trips):
    manifest = split(shardprof, kind(trips))
    assert len(manifest["layers"]) <= 2
    [warning] = manifest["warnings"]
    assert "before block: a branch or loop" in warning
