"""Inputs from a file, and generated ones that the model can take."""

import hashlib

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from support.layers import Probe
from support.product import error_line

GRID = np.arange(24).reshape(3, 2, 4)


class Weighted(nn.Module):
    """Records a sum in which every element's place counts."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def forward(self, x):
        places = torch.arange(x.numel()).view(x.shape)
        return torch.ops.probe.record(x.to(torch.float64) * places, self.log, 1)


@pytest.mark.parametrize(
    ("dtype", "order", "save"),
    [
        ("float32", "C", np.savez),
        ("float16", "F", np.savez_compressed),
        (">f8", "F", np.savez),
        (">i2", "C", np.savez_compressed),
        ("uint8", "F", np.save),
        ("uint32", "C", np.save),
        ("bool", "C", np.savez),
    ],
)
def test_arrays_arrive_with_their_values_type_and_batch(probed, dtype, order, save):
    array = GRID.astype(dtype, order=order)
    path = probed.folder / "my inputs"
    with path.open("wb") as file:
        save(file, array)
    probed.save_layers(Weighted(probed.log))
    probed.profile("--inputs", path.name, "-i", 1)

    assert {seen["sum"] for seen in probed.passes()} == {(array.astype(float) * GRID).sum()}
    results = probed.results()
    assert (results["batch_size"], probed.rows()[1]["bytes_in"]) == (3, array.nbytes)
    recorded = results["settings"]["inputs"][1]["sha256"]
    assert recorded == hashlib.sha256(path.read_bytes()).hexdigest()


class Arguments(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def forward(self, left, right, mask: Tensor | None = None, scale: float = 1.0):
        assert mask is None
        return torch.ops.probe.record((left - right) * scale, self.log, 1)


ONE, FIVE = np.ones((2, 1)), np.full((2, 1), 5.0)


@pytest.mark.parametrize(
    ("arrays", "total"),
    [
        ({"right": ONE, "left": FIVE}, 8),
        ({"b": ONE, "a": FIVE}, -8),
        ({"right": FIVE, "other": ONE}, -8),
        ({"scale": np.array(3), "right": ONE, "left": FIVE}, 24),
        ({"labels": ONE, "right": ONE, "left": FIVE}, 8),
    ],
)
def test_arrays_are_matched_by_name_else_by_order(probed, arrays, total):
    np.savez(probed.folder / "in.npz", **arrays)
    probed.save_layers(Arguments(probed.log))
    finished = probed.profile("--inputs", "in.npz", "-i", 1)
    assert {seen["sum"] for seen in probed.passes()} == {total}
    assert ("no argument for labels" in finished.stderr) == ("labels" in arrays)


def test_a_whole_model_takes_numpys_float64_and_resumes_with_no_file_named(shardprof):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    torch.jit.trace(model, torch.ones(2, 4)).save(shardprof.folder / "model.pt")
    np.save(shardprof.folder / "in.npy", np.ones((5, 4)))
    first = shardprof.profile("-M", "model.pt", "--inputs", "in.npy", "-L", 1, "-i", 1)
    second = shardprof.profile("-M", "model.pt", "-i", 1)

    assert "converted from torch.float64 to torch.float32" in first.stderr
    assert "splitting" not in second.stderr
    assert [row["bytes_in"] for row in shardprof.rows().values()] == [80, 60]

    np.save(shardprof.folder / "in.npy", np.zeros((5, 4)))
    assert "SHA-256" in error_line(shardprof.profile("-M", "model.pt", status=1))


class Planted:
    """Unpickling it creates a file."""

    def __reduce__(self):
        return open, ("unpickled", "w")


def flip_a_data_byte(path):
    np.savez(path, x=np.full((2, 400), 7, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"\7" * 400, b"\7" * 399 + b"\6", 1))


def cut_an_array_short(path):
    with path.open("wb") as file:
        np.save(file, np.ones((2, 400)))
        file.truncate(1000)


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda path: np.savez(path, x=np.array([Planted()])), "pickled Python objects"),
        (lambda path: np.savez(path, x=np.array(["text"])), "is no tensor type"),
        (lambda path: np.savez(path, a=ONE, b=ONE), "forward takes (input) but"),
        (lambda path: np.savez(path, x=np.ones((0, 4))), "has no samples"),
        (lambda path: np.savez(path, x=np.array([[3, 10]])), "the model takes 0 to 9"),
        (lambda path: torch.save(torch.ones(2), path), "save them with numpy.savez"),
        (flip_a_data_byte, "it is damaged"),
        (cut_an_array_short, "it is cut short"),
        (lambda _: None, "No such file"),
    ],
)
def test_a_bad_file_gets_one_line(shardprof, write, advice):
    shardprof.save_layers(nn.Embedding(10, 2))
    write(shardprof.folder / "in.npz")
    assert advice in error_line(shardprof.profile("--inputs", "in.npz", status=1))
    assert not (shardprof.folder / "unpickled").exists()


def test_a_batch_size_that_contradicts_the_file_is_wrong_usage(shardprof):
    shardprof.save_layers(nn.ReLU())
    np.savez(shardprof.folder / "in.npz", ONE)
    assert "a batch of 2" in error_line(shardprof.profile("--inputs", "in.npz", "-b", 4, status=2))


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(3, 1, _weight=torch.tensor([[1.0], [1e3], [1e6]]))
        self.kinds = nn.Embedding(1, 1, _weight=torch.zeros(1, 1))

    def forward(self, ids, kinds):
        return self.words(ids.view(-1, 50)) + self.kinds(kinds)


def test_generated_token_ids_cover_the_vocabulary_and_are_the_same_each_run(probed):
    probed.save_layers(TwoTables(), Probe(probed.log, 2))
    for _ in range(2):
        probed.profile("-s", 50, "-s", 50, "-b", 2, "-i", 1, "--force")

    (total,) = {int(seen["sum"]) for seen in probed.passes()}
    counts = [total % 1000, total // 1000 % 1000, total // 1000_000]
    assert sum(counts) == 100
    assert min(counts) > 0


def test_a_whole_model_whose_file_lacks_an_array_gets_one_line(shardprof):
    """The model's name and warnings are held while its inputs are read."""
    (shardprof.folder / "two.py").write_text(
        "import torch\n"
        "class TwoInputsAndALongName(torch.nn.Module):\n"
        "    def forward(self, first, second):\n"
        "        return (first + second).relu()\n"
    )
    shardprof.run("export", "two.py:TwoInputsAndALongName", "-s", 2, "-s", 2, "-o", "two.pt")
    np.savez(shardprof.folder / "in.npz", first=np.ones((2, 2), "f"))
    finished = shardprof.run("split", "two.pt", "--inputs", "in.npz", "-o", "parts", status=1)
    assert "forward takes (first, second) but" in error_line(finished)
