"""Files written by torch.export.save."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.act = nn.ReLU()
        self.scale = torch.full((4,), 0.5)

    def forward(self, x):
        return self.act(self.linear(self.act(x))).to(torch.float32) * self.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, times, *, offset):
        x = self.table(ids) * times + offset
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(x)}


IDS, OFFSET = torch.arange(15).view(3, 5) % 9, torch.ones(3, 5, 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, path = Net().eval(), tmp_path_factory.mktemp("program") / "net.pt2"
    torch.export.save(torch.export.export(net, (IDS, 2), {"offset": OFFSET}), path)
    return net, path


def test_keeps_the_modules_the_output_and_the_batch_size(export_source, saved):
    net, path = saved
    outcome = export_source(path)
    module, metadata = outcome.load()
    assert outcome.stderr == ""
    assert metadata == {
        "name": "net",
        "inputs": [
            {"name": "ids", "dtype": "torch.int64", "shape": [5], "limit": 9},
            {"name": "offset", "dtype": "torch.float32", "shape": [5, 4]},
        ],
        "batch_size": 3,
    }
    torch.testing.assert_close(module(IDS, OFFSET), net(IDS, 2, offset=OFFSET))
    assert dict(module.named_modules())["blocks.1"].original_name == "Block"
    assert module.head.weight.data_ptr() == module.table.weight.data_ptr()


def test_another_type(export_source, saved):
    module, _ = export_source(saved[1], "--dtype=bfloat16").load()
    assert module(IDS, OFFSET.bfloat16())["logits"].dtype == torch.bfloat16
    assert module.head.weight.data_ptr() == module.table.weight.data_ptr()


def test_an_output_class_need_not_be_importable(export_source):
    @dataclasses.dataclass
    class Scores:
        low: torch.Tensor
        high: torch.Tensor

    class Scorer(nn.Module):
        def forward(self, x):
            return Scores(x - 1, x + 1)

    torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")
    torch.export.save(torch.export.export(Scorer(), (OFFSET,)), "scorer.pt2")
    torch.utils._pytree._deregister_pytree_node(Scores)
    module, _ = export_source("scorer.pt2").load()
    torch.testing.assert_close(module(OFFSET), (OFFSET - 1, OFFSET + 1))


def test_dynamic_shapes_are_left_to_the_compiler(export_source):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(nn.ReLU(), (OFFSET,), dynamic_shapes=shapes)
    torch.export.save(program, "dynamic.pt2")
    error = export_source("dynamic.pt2").error()
    assert "has dynamic shapes (in input)" in error
    assert "add --runtime aoti" in error


def test_wrong_request(export_source, saved):
    assert "takes only ids 5:int64 and" in export_source(saved[1], "--shape=6").error()
    assert "leave out --random-weights" in export_source(saved[1], "--random-weights").error()
    assert "No such file" in export_source("absent.pt2").error()
    Path("short.pt2").write_bytes(saved[1].read_bytes()[:2000])
    assert "damaged or not a torch.export program" in export_source("short.pt2").error()
    torch.save({}, "weights.pt2")
    assert "damaged or not a torch.export program" in export_source("weights.pt2").error()
