"""Models that are no preset, from source to results."""

import os

import pytest
import torch
import transformers
from torch import nn

from support.product import error_line, files_left_by, shared_files, wait_until

pytestmark = pytest.mark.own_python

MINE = """
import torch
import transformers
from torch import nn

class Counted(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), 2, 2)

def build():
    return nn.Sequential(nn.Linear(3, 4), Counted())

def words():
    return nn.Sequential(nn.Embedding(7, 3), nn.LazyLinear(2))

def stall():
    open("fifo").read()
"""


def test_a_callable_that_bakes_in_its_batch_is_traced_at_the_one_asked_for(shardprof):
    (shardprof.folder / "mine.py").write_text(MINE)
    flags = ("-s", 3, "-b", 5, "--dtype", "bfloat16", "-i", 1, "-o", "results.yml")
    shardprof.run("profile", "-m", "mine:build", *flags)
    assert (shardprof.results()["batch_size"], shardprof.results()["dtype"]) == (
        5,
        "torch.bfloat16",
    )
    assert [row["bytes_out"] for row in shardprof.rows().values()] == [5 * 4 * 2] * 2


def test_a_callable_with_an_embedding_gets_token_ids(shardprof):
    (shardprof.folder / "mine.py").write_text(MINE)
    shardprof.run("profile", "-m", "mine:words", "-s", 5, "-i", 1, "-o", "results.yml")
    (ids,) = shardprof.results()["settings"]["inputs"][1]["tensors"]
    assert (ids["dtype"], ids["limit"]) == ("torch.int64", 7)


def test_a_pt2_file_is_profiled_at_its_own_batch_size(shardprof):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))
    program = torch.export.export(model, (torch.ones(6, 3),))
    torch.export.save(program, shardprof.folder / "model.pt2")
    shardprof.profile("-M", "model.pt2", "-i", 1)

    assert shardprof.results()["batch_size"] == 6
    assert [row["shape_out"] for row in shardprof.rows().values()] == [[[4]], [[5]]]
    finished = shardprof.profile("-M", "model.pt2", "-b", 2, status=1)
    assert "only batches of 6" in error_line(finished)


def test_a_killed_export_leaves_no_process_and_nothing_in_dev_shm(shardprof):
    (shardprof.folder / "mine.py").write_text(MINE)
    os.mkfifo(shardprof.folder / "fifo")
    before = shared_files()
    process = shardprof.start("export", "mine:stall", "-s", 3, "-o", "model.pt")
    with (shardprof.folder / "fifo").open("w"):
        (python,) = set(shardprof.processes()) - {process.pid}
        process.kill()
        wait_until(lambda: not shardprof.processes())
    assert not files_left_by([python], before)


@pytest.mark.hub
def test_real_sentences_reach_a_hub_model(shardprof):
    (shardprof.folder / "text.txt").write_text("A short one.\nAnd a somewhat longer one.\nThree.\n")
    name = "distilbert/distilbert-base-uncased"
    shardprof.run("export", name, "--text", "text.txt", "--seq-len", 16, "-o", "model.pt")
    shardprof.profile("-M", "model.pt", "--inputs", "model.inputs.npz", "-i", 1)
    assert shardprof.results()["batch_size"] == 3
    assert shardprof.rows()[1]["shape_in"] == [[16], [16]]


def test_a_revision_chooses_the_commit_which_the_results_record(shardprof):
    """From the hub's local cache, as it is after two downloads."""
    cached = shardprof.folder / "hub/models--maker--tiny"
    (cached / "refs").mkdir(parents=True)
    commits = {"main": ("a" * 40, 1), "v1": ("b" * 40, 2)}
    for name, (commit, blocks) in commits.items():
        config = transformers.GPT2Config(n_layer=blocks, n_embd=8, n_head=2, vocab_size=20)
        transformers.GPT2LMHeadModel(config).save_pretrained(cached / "snapshots" / commit)
        (cached / "refs" / name).write_text(commit)
    shardprof.env.update(HF_HUB_CACHE=str(cached.parent), HF_HUB_OFFLINE="1")
    shardprof.run("profile", "-m", "maker/tiny", "--revision", "v1", "-i", 1, "-o", "results.yml")
    settings = shardprof.results()["settings"]
    assert (settings["revision"], settings["model_commit"]) == ("v1", "b" * 40)
    assert "transformer.h.1" in [row["name"] for row in shardprof.rows().values()]
