"""Profiling and verifying training, on real layers."""

import csv
import json
import shutil
import textwrap

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace

from support import decoders
from support.product import error_line, read_yaml, warning

QUICK = ["--train", "-i", 2, "--warmup-passes", 1, "--threads", 1]
RUN = ["--train", "--microbatches", 4, "--steps", 1, "--oversubscribe"]


def column(shardprof, key):
    return [row[key] for row in shardprof.rows().values()]


def test_rows_have_each_part_of_the_memory_apart(shardprof):
    frozen = [nn.Linear(64, 64).requires_grad_(False) for _ in range(2)]
    layers = [frozen[0], nn.Linear(64, 256, bias=False), nn.ReLU(inplace=True), nn.Dropout(0.5)]
    shardprof.save_layers(*layers, nn.Linear(256, 64), frozen[1])
    finished = shardprof.profile("-s", 64, *QUICK)

    trained = [0, 64 * 256 * 4, 0, 0, 257 * 64 * 4, 0]
    assert column(shardprof, "gradient_bytes") == trained
    assert column(shardprof, "optimizer_bytes") == [2 * size for size in trained]
    assert column(shardprof, "master_bytes") == [0] * 6
    narrow, wide = 8 * 64 * 4, 8 * 256 * 4
    # The ReLU keeps its output, dropout its mask, and the loss its probabilities and labels.
    assert column(shardprof, "saved_bytes") == [0, narrow, wide, wide, wide, narrow + 8 * 8 + 4]
    assert column(shardprof, "saved_recomputing_bytes") == [0, narrow, wide, wide, wide, narrow]
    assert column(shardprof, "gradient_out_bytes")[:2] == [0, wide]
    assert all(row["time"] > row["forward_time"] > 0 for row in shardprof.rows().values())
    assert "training with adamw" in finished.stdout
    lines = csv.DictReader(
        shardprof.run("show", "results.yml", "--format", "csv").stdout.splitlines()
    )
    assert [int(line["gradient_bytes"]) for line in lines] == trained

    assert "training with adamw in the file" in error_line(shardprof.profile("-s", 64, status=1))
    assert "sgd" in error_line(shardprof.profile("-s", 64, *QUICK, "--optimizer", "sgd", status=1))
    assert "only forward passes" in shardprof.error("convert", "models", "-i", "results.yml")


@pytest.mark.parametrize(("optimizer", "moments"), [("adamw", 2), ("sgd", 0)])
def test_mixed_precision_counts_its_float32_copy(shardprof, optimizer, moments):
    shardprof.save_layers(*(nn.Linear(32, 32, bias=False).bfloat16() for _ in range(2)))
    shardprof.profile("-s", 32, *QUICK, "--optimizer", optimizer)
    row = shardprof.rows()[1]
    figures = row["gradient_bytes"], row["master_bytes"], row["optimizer_bytes"]
    assert figures == (1024 * 2, 1024 * 4, moments * 1024 * 4)
    assert shardprof.json("verify", "results.yml", "--stages", 2, *RUN)["gradients_match"]


def test_an_output_that_two_layers_save_counts_once(shardprof):
    shardprof.save_layers(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh())
    shardprof.profile("-s", 64, *QUICK, "--mode", "individual,range", "--trial")
    (stage,) = shardprof.json("plan", "results.yml", "--stages", 1)["stages"]
    assert stage["saved_bytes"] == shardprof.ranges()[1, 4]["saved_bytes"]
    assert stage["saved_bytes"] < sum(column(shardprof, "saved_bytes"))
    assert shardprof.rows()[1]["factors"]


def test_distinct_tells_equal_layers_apart_by_what_they_train(shardprof):
    wanted = [False] * 4 + [True] * 5 + [False] * 5
    shardprof.save_layers(*(nn.Linear(16, 16).requires_grad_(one) for one in wanted))
    shardprof.profile("-s", 16, *QUICK, "--distinct")
    assert sum("same_as" in row for row in shardprof.rows().values()) >= 4
    assert [size > 0 for size in column(shardprof, "gradient_bytes")] == wanted
    assert [size > 0 for size in column(shardprof, "saved_recomputing_bytes")] == [False] * 4 + [
        True
    ] * 10


class Floors(nn.Module):
    def forward(self, x):
        return torch.floor_divide(x, 2)


class Detaches(nn.Module):
    def forward(self, x):
        return x.detach()


@pytest.mark.parametrize("layer", [Floors(), Detaches()])
def test_a_layer_with_no_derivative_is_named(shardprof, layer):
    shardprof.save_layers(nn.Linear(4, 4), layer, nn.Linear(4, 4))
    line = error_line(shardprof.profile("-s", 4, *QUICK, status=1))
    assert "layer 2" in line
    assert "derivative" in line


def test_an_input_in_the_middle_is_said_to_want_a_gradient(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    assert warning(shardprof.profile("-s", 4, *QUICK, "-l", 2), "taken to want a gradient")
    assert shardprof.rows()[2]["saved_bytes"] == 8 * 4 * 4


def test_a_model_with_nothing_to_train_is_refused(shardprof):
    shardprof.save_layers(nn.Linear(4, 4).requires_grad_(False))
    assert "unfreeze a weight" in error_line(shardprof.profile("-s", 4, *QUICK, status=1))


@pytest.mark.parametrize("flags", [["-p", 4], ["--ops", 2], ["--backward"], ["--runtime", "aoti"]])
def test_flags_that_do_not_go_with_training_are_refused(shardprof, flags):
    assert "--train" in shardprof.error("profile", "-m", "any", "--train", *flags, status=2)


def test_a_scripted_model_is_cut_in_training_mode_and_a_trace_in_eval_mode_draws_a_warning(
    shardprof,
):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.Dropout(0.5), nn.BatchNorm1d(8), nn.Linear(8, 8)
    ).eval()
    script(model).save(shardprof.folder / "scripted.pt")
    trace(model, torch.ones(2, 8)).save(shardprof.folder / "traced.pt")
    assert "warning: a " not in shardprof.profile("-M", "scripted.pt", "-s", 8, *QUICK).stderr
    finished = shardprof.profile("-M", "traced.pt", "-s", 8, *QUICK, "-o", "other.yml")
    assert warning(finished, "a dropout is fixed in eval mode")
    assert warning(finished, "a batch norm is fixed in eval mode")
    saved = [
        row["saved_bytes"] for row in read_yaml(shardprof.folder / "other.yml")["profile_data"]
    ]
    assert sum(column(shardprof, "saved_bytes")) > sum(saved)


TIED = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(9)
            self.inner, self.outer = nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, x):
            return x + self.outer(self.inner(self.norm(x)).relu_())

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.table = nn.Embedding(50, 16)
            self.blocks = nn.Sequential(Block(), Block(), Block())
            self.blocks[1].inner.requires_grad_(False)
            self.head = nn.Linear(16, 50, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(self.blocks(self.table(ids)))
"""


def first_step_in_python(ids, microbatches):
    """The loss and the norm of the gradients, with the inputs and labels of the manual."""
    scope = {}
    exec(textwrap.dedent(TIED), scope)
    model, total = scope["Tied"]().train(), 0
    for number in range(microbatches):
        logits = model(ids.roll(number, -1)).flatten(0, 1)
        labels = (7919 * torch.arange(len(logits)) + number) % 50
        loss = nn.functional.cross_entropy(logits, labels) / microbatches
        loss.backward()
        total += loss.item()
    gradients = [w.grad.flatten() for w in model.parameters() if w.requires_grad]
    return total, torch.cat(gradients).norm().item()


def test_gradients_through_three_stages_are_those_of_pytorch_here_and_on_three_hosts(ranks):
    shardprof = ranks.product
    (shardprof.folder / "tied.py").write_text(textwrap.dedent(TIED))
    ids = torch.randint(50, (3, 9), generator=torch.Generator().manual_seed(0))
    np.savez(shardprof.folder / "ids.npz", ids=ids.numpy())
    shardprof.run("export", "tied.py:Tied", "--inputs", "ids.npz", "--train", "-o", "tied.pt")
    model = ["-M", "tied.pt", "--inputs", "ids.npz", "--granularity", "sublayer"]
    assert "add --train" in error_line(shardprof.profile(*model, status=2))
    ranks.names = "abc"
    shardprof.finish(ranks.start("fleet", *model, *QUICK, "-o", "out", "--type", "x"))
    results = "out/results-x.yml"
    last = read_yaml(shardprof.folder / results)["layers"]

    flags = ["--partition", f"1,1,2,{last - 1},{last},{last}", *RUN, "--format", "json"]
    commands = [
        shardprof.start("verify", results, *flags),
        shardprof.start("verify", results, *flags, "--schedule", "gpipe", "--recompute", "always"),
        ranks.start("verify", "--cluster", "out/cluster.yml", *flags, "--steps", 2),
    ]
    verdicts = [json.loads(shardprof.finish(command).stdout) for command in commands]
    interleaved = ("--schedule", "interleaved", "--stages-per-host", 3, "--microbatches", 4)
    plan = shardprof.json("plan", "--cluster", "out/cluster.yml", *interleaved)
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    for start in shardprof.start, ranks.start:
        command = start("verify", "--plan", "plan.json", *RUN[3:], "--format", "json")
        verdicts.append(json.loads(shardprof.finish(command).stdout))
    assert [len(verdict["measured"]["stages"]) for verdict in verdicts] == [3, 3, 3, 6, 6]
    assert [place["host"] for place in verdicts[-1]["places"]] == ["a", "b"] * 3
    loss, norm = first_step_in_python(ids, 4)
    for verdict in verdicts:
        assert verdict["gradients_match"]
        assert verdict["gradient_error"] < 1e-5
        assert (verdict["loss"], verdict["gradient_norm"]) == pytest.approx((loss, norm), rel=1e-5)
        assert min(verdict["predicted"]["step_s"], verdict["measured"]["step_s"]) > 0


def test_a_hub_model_trains_with_its_dropout_and_its_tied_head(shardprof):
    decoders.save(shardprof.folder / "gpt2", "gpt2", vocab_size=1024)
    shardprof.run("profile", "-m", "gpt2", "--seq-len", 8, "-b", 2, *QUICK, "-o", "results.yml")
    shutil.copy(shardprof.results_path, shardprof.folder / "copy.yml")
    rows = shardprof.rows()
    tied = {"transformer.wte.weight": 1024 * 32 * 4}
    assert rows[1]["shared_gradients"] == rows[len(rows)]["shared_gradients"] == tied
    # Of the tokens, their positions, and dropout's mask.
    assert rows[1]["saved_bytes"] >= 2 * 8 * 32 * 4
    flags = ["--stages", 3, "--recompute", "always", "--against", "even"]
    table = shardprof.run("verify", "results.yml", *RUN, *flags).stdout
    assert "backward, recomputing" in table
    assert "gradients of one more match the unsplit model's" in table
    assert "as many microbatches" in shardprof.error(
        "verify", "results.yml", "--partition", "1,1,2,2,3,6", "--microbatches", 2, status=2
    )
    shardprof.run("compare", "results.yml", "copy.yml")
    finished = shardprof.run("plan", "results.yml", "--stages", 2, "--format", "megatron")
    assert "for Python and its libraries" in finished.stderr
    assert finished.stdout.startswith("--pipeline-model-parallel-layout 'E")


class Counts(nn.Module):
    """Scales by how often it has run."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x * x * self.calls.clone()


def test_a_weight_that_two_stages_of_one_host_share_is_added_up_there(shardprof):
    (shardprof.folder / "twice.py").write_text(
        "from torch import nn\n"
        "def twice():\n"
        "    layers = [nn.Linear(8, 8) for _ in range(6)]\n"
        "    layers[2].weight = layers[3].weight = layers[0].weight\n"
        "    layers[5].weight = layers[1].weight\n"
        "    return nn.Sequential(*layers)\n"
    )
    shardprof.run("profile", "-m", "twice.py:twice", "-s", 8, *QUICK, "-o", "results.yml")
    flags = ("--schedule", "interleaved", "--partition", "1,1,2,2,3,3,4,6", "--against", "even")
    verdict = shardprof.json("verify", "results.yml", *RUN, *flags)
    assert verdict["gradients_match"]
    assert verdict["against"][0]["partition"] == "1,2,3,4,5,5,6,6"


def test_wrong_gradients_are_a_failure(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), Counts(), nn.Linear(4, 4))
    shardprof.profile("-s", 4, *QUICK)
    flags = ["--partition", "1,2,3,3", *RUN, "--recompute", "always", "--format", "json"]
    finished = shardprof.run("verify", "results.yml", *flags, status=1)
    assert "do not match the unsplit model's" in error_line(finished)
    assert json.loads(finished.stdout)["gradients_match"] is False
