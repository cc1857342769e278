"""How `profile` runs layers: processes, order, modes and what a row holds."""

import statistics
from pathlib import Path

import pytest
import torch
from torch import nn

from support.layers import Gate, Probe, probes


@pytest.mark.parametrize("spawn", ["fork", "exec"])
def test_each_range_runs_in_a_process_of_its_own(probed, spawn):
    probed.save_layers(*probes(probed, 3))
    process = probed.start_profile("-s", 4, "--mode", "individual,cumulative", "--spawn", spawn)
    probed.finish(process)

    layers_of = {}
    for seen in probed.passes():
        layers_of.setdefault(seen["pid"], set()).add(seen["tag"])
    assert sorted(map(sorted, layers_of.values())) == [[1], [1, 2], [1, 2, 3], [2], [3]]
    (parent,) = {seen["parent"] for seen in probed.passes()}
    assert process.pid not in layers_of
    assert (parent == process.pid) == (spawn == "exec")


def test_idle_workers_are_stopped_and_the_primed_process_has_no_threads(probed):
    gate = Gate(probed, call=1)
    probed.save_layers(Probe(probed.log, 1), gate)
    process = probed.start_profile("-s", 4)
    with gate.held():
        (idle,) = probed.passes()
        assert "State:\tT" in Path(f"/proc/{idle['pid']}/status").read_text()
        assert "Threads:\t1\n" in Path(f"/proc/{idle['parent']}/status").read_text()
    probed.finish(process)


def test_passes_are_interleaved_without_autograd_on_the_threads_asked_for(probed):
    probed.save_layers(*probes(probed, 3))
    probed.profile("-s", 4, "-i", 4, "--warmup-passes", 2, "--threads", 3)

    assert [seen["tag"] for seen in probed.passes()] == [1, 2, 3] * 6
    assert {(seen["grad"], seen["threads"]) for seen in probed.passes()} == {(0, 3)}
    assert [len(row["timing"]["samples"]) for row in probed.rows().values()] == [4, 4, 4]


@pytest.mark.parametrize(
    ("flags", "passes"), [(["--no-warmup", "-i", 7], 7), (["-w", "--warmup-passes", 5, "-i", 1], 6)]
)
def test_the_number_of_passes_follows_the_flags(probed, flags, passes):
    probed.save_layers(*probes(probed, 1))
    probed.profile("-s", 4, *flags)
    assert len(probed.passes()) == passes


def test_a_small_budget_keeps_one_worker_alive_at_a_time(probed):
    probed.save_layers(*probes(probed, 3))
    finished = probed.profile("-s", 4, "-i", 2, "--warmup-passes", 1, "--memory-budget", "1kB")

    # Layer 1 is also the reference of the later groups.
    turns = [tag for tag in (1, 2, 1, 3, 1) for _ in range(3)]
    assert [seen["tag"] for seen in probed.passes()] == turns
    assert finished.stderr.count("more than the memory budget") == 1


def test_layers_before_the_start_run_once_to_make_its_input(probed):
    folder = probed.save_layers(*probes(probed, 4))
    files = ", ".join(f"{{file: layer{number}.pt}}" for number in (2, 3, 4))
    (folder / "manifest.yml").write_text(
        f"layers: [{{file: layer1.pt, inputs: [{{dtype: int64, shape: [batch, 5]}}]}}, {files}]"
    )
    probed.profile("-l", 3, "-L", 3, "-b", 2, "-i", 2, "--no-warmup")

    assert [(seen["tag"], seen["sum"]) for seen in probed.passes()] == [
        (1, 10),
        (2, 20),
        (3, 30),
        (3, 30),
    ]
    assert list(probed.rows()) == [3]


def test_a_row_describes_its_layer(shardprof):
    shardprof.save_layers(nn.Linear(1000, 2000), nn.Linear(2000, 3))
    shardprof.profile("-s", "7,1000", "-b", 2, "-i", 5)

    results = shardprof.results()
    header = [results[key] for key in ("model_name", "dtype", "batch_size", "layers")]
    assert header == ["layers", "torch.float32", 2, 2]
    row = results["profile_data"][0]
    assert (row["name"], row["shape_in"], row["shape_out"]) == ("layer1", [[7, 1000]], [[7, 2000]])
    assert (row["bytes_in"], row["bytes_out"]) == (56_000, 112_000)
    assert row["weights_bytes"] == 8_008_000
    assert row["memory"] == pytest.approx(8.008, abs=0.1)
    assert row["time"] == statistics.median(row["timing"]["samples"]) > 0
    assert row["complete"] is True


@pytest.mark.parametrize(
    ("mode", "layers", "ranges"),
    [
        ("range", [], [(2, 4)]),
        ("cumulative", [], [(2, 2), (2, 3), (2, 4)]),
        ("individual,range", [2, 3, 4], [(2, 4)]),
    ],
)
def test_modes_fill_their_own_lists(shardprof, mode, layers, ranges):
    shardprof.save_layers(*[nn.Linear(size, size + 1, bias=False) for size in range(1, 6)])
    shardprof.profile("-l", 2, "-L", 4, "-s", 2, "--mode", mode, "-i", 1)

    assert (list(shardprof.rows()), list(shardprof.ranges())) == (layers, ranges)
    whole = shardprof.ranges()[2, 4]
    assert (whole["shape_in"], whole["shape_out"]) == ([[2]], [[5]])
    assert whole["weights_bytes"] == 4 * (2 * 3 + 3 * 4 + 4 * 5)


def test_layer_files_are_taken_in_natural_order(shardprof):
    folder = shardprof.save_layers(*[nn.Linear(size, size + 1) for size in range(1, 12)])
    (folder / "._layer1.pt").write_text("left by another system")
    shardprof.profile("-s", 1, "-i", 1)
    assert [row["name"] for row in shardprof.rows().values()] == [f"layer{n}" for n in range(1, 12)]


def test_a_layer_saved_in_training_mode_runs_in_eval_mode(probed):
    probed.save_layers(nn.Dropout(1.0).train(), Probe(probed.log, 2))
    probed.profile("-s", 50, "-i", 1)
    assert probed.passes()[0]["sum"] != 0


def test_generated_inputs_take_the_models_dtype(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.Linear(4, 4).to(torch.bfloat16))
    shardprof.profile("-s", 4, "-b", 1, "-i", 1)
    assert shardprof.results()["dtype"] == "torch.bfloat16"
    assert shardprof.rows()[1]["bytes_in"] == 8


def test_dtype_is_the_models_when_inputs_are_token_ids(shardprof):
    shardprof.save_layers(nn.Embedding(10, 3))
    shardprof.profile("-s", "5:int64", "-i", 1)
    assert shardprof.results()["dtype"] == "torch.float32"
    assert shardprof.rows()[1]["shape_out"] == [[5, 3]]


def test_an_existing_file_is_extended(shardprof):
    shardprof.save_layers(nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 5))
    shardprof.profile("-l", 3, "-s", 4, "-i", 2)
    third = shardprof.rows()[3]
    shardprof.profile("-L", 2, "-s", 2, "-i", 2)

    assert list(shardprof.rows()) == [1, 2, 3]
    assert shardprof.rows()[3] == third


def test_times_of_microseconds_are_floats_to_pyyaml(shardprof):
    shardprof.save_layers(nn.Identity())
    shardprof.profile("-s", 1, "-i", 50)
    timing = shardprof.rows()[1]["timing"]
    assert {type(value) for value in [*timing.pop("samples"), *timing.values()]} == {float}
