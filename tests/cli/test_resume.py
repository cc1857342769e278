"""Running again on a results file that exists."""

import shutil

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from support.layers import Fault, Gate, probes
from support.product import FIXTURES, error_line, pipeedge_file, read_yaml, wait_until


def edit(shardprof, change):
    results = shardprof.results()
    change(results)
    shardprof.results_path.write_text(yaml.safe_dump(results))


def test_finished_rows_stay_and_unfinished_ones_are_topped_up_with_no_shapes_typed(probed):
    probed.save_layers(*probes(probed, 3))
    probed.profile("-s", 4, "-L", 2, "-i", 2)
    edit(probed, lambda results: results["profile_data"][1].update(complete=False))
    before = probed.rows()
    seen = len(probed.passes())

    probed.profile("-i", 3, "--no-warmup")

    assert [seen["tag"] for seen in probed.passes()[seen:]] == [1, 2, 3, 3, 3]
    assert probed.rows()[1] == before[1]
    assert probed.samples()[2][:2] == before[2]["timing"]["samples"]
    assert [row["complete"] for row in probed.rows().values()] == [True] * 3


def test_a_complete_file_says_so_and_force_measures_the_chosen_layers_again(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", 4, "-i", 5)
    text, before = shardprof.results_path.read_text(), shardprof.rows()

    assert "already complete" in shardprof.profile().stderr
    assert shardprof.results_path.read_text() == text
    shardprof.profile("--force", "-l", 2, "-i", 2)
    assert shardprof.rows()[1] == before[1]
    assert len(shardprof.samples()[2]) == 2


def test_a_failure_under_force_costs_no_finished_row_and_is_tried_again(probed):
    gate = Gate(probed, call=4)
    probed.save_layers(nn.Sequential(gate, Fault("segfault", call=4)))
    probed.profile("-s", 4, "-i", 1, "--no-warmup")
    before = probed.rows()[1]
    process = probed.start_profile("--force", "-i", 5, "--no-warmup")
    with gate.held():
        wait_until(lambda: len(probed.samples()[1]) == 3)
        taken = probed.samples()[1]
    assert "row is from an earlier run" in probed.finish(process, 1).stdout
    assert probed.rows()[1] == {**before, "outdated": True}

    probed.profile("-i", 5, "--no-warmup")
    assert (probed.samples()[1][:3], len(probed.samples()[1])) == (taken, 5)
    assert ("outdated" in probed.rows()[1], probed.results()["failures"]) == (False, [])


def test_an_interrupted_force_is_finished_by_a_plain_run_and_renews_the_settings(probed):
    gate = Gate(probed, call=3)
    probed.save_layers(gate, nn.ReLU())
    probed.profile("-s", 4, "-i", 1, "--warmup-passes", 1)
    flags = ("-i", 4, "--no-warmup", "--memory-budget", "1B")
    process = probed.start_profile("--force", *flags)
    with gate.held():
        process.terminate()
        assert "without --force" in probed.finish(process, 130).stderr
    probed.profile(*flags)

    assert [len(samples) for samples in probed.samples().values()] == [4, 4]
    assert probed.results()["settings"]["warmup_passes"] == 0


def test_recorded_inputs_lead_past_a_layer_that_fails(probed):
    probed.save_layers(nn.ReLU(), Fault("segfault"), nn.ReLU(), nn.ReLU())
    probed.profile("-l", 3, "-L", 3, "-s", 4, "-i", 1)
    probed.profile("-s", 4, "-i", 1, status=1)
    assert list(probed.rows()) == [1, 3, 4]


def test_samples_are_not_topped_up_on_other_inputs(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), nn.ReLU())
    shardprof.profile("-s", 4, "-i", 1)
    edit(shardprof, lambda results: results["profile_data"][1].update(complete=False))
    np.save(shardprof.folder / "in.npy", np.ones((8, 4), np.float32))

    line = error_line(shardprof.profile("-l", 2, "-s", "4:int8", status=1))
    assert "types, out of layer 1: 128 in the file, 32 in this run" in line
    line = error_line(shardprof.profile("-l", 2, "--inputs", "in.npy", status=1))
    assert "were taken on other inputs" in line


def other_weights(shardprof):
    shardprof.save_layers(nn.Linear(2, 3), nn.Linear(3, 4))


def another_layer(shardprof):
    shutil.copy(shardprof.folder / "layers/layer2.pt", shardprof.folder / "layers/layer3.pt")


def recorded(*path, value):
    def change(results):
        for key in path[:-1]:
            results = results[key]
        results[path[-1]] = value

    return lambda shardprof: edit(shardprof, change)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (None, ["-m", "other"], "model name: layers in the file, other in this run"),
        (None, ["-b", 3], "batch size: 8 in the file, 3 in this run"),
        (None, ["--threads", 2, "--force"], "threads: 1 in the file, 2 in this run"),
        (None, ["-s", "5,2"], "torch.float32[batch, 2] in the file, torch.float32[batch, 5, 2] in"),
        (None, ["-l", 2, "-s", "5,3"], "out of layer 1: [[3]] in the file, [[5, 3]] in this run"),
        (other_weights, [], "model hash: "),
        (another_layer, [], "layer count: 2 in the file, 3 in this run"),
        (recorded("dtype", value="torch.float16"), [], "float16 in the file, torch.float32 in"),
        (recorded("settings", "device", value="cuda:0"), [], "cuda:0 in the file, cpu in this run"),
        (recorded("system", "cpu", value="Z80"), [], "CPU: Z80 in the file"),
        (recorded("format_version", value=3), [], "format_version 3 is newer"),
    ],
)
def test_other_measurements_are_refused_and_the_file_untouched(shardprof, change, flags, message):
    shardprof.save_layers(nn.Linear(2, 3), nn.Linear(3, 4))
    shardprof.profile("-s", 2, "-L", 1, "-i", 1, "--threads", 1)
    if change:
        change(shardprof)
    text = shardprof.results_path.read_text()
    assert message in error_line(shardprof.profile("--threads", 1, *flags, status=1))
    assert shardprof.results_path.read_text() == text


def test_outputs_that_do_not_fit_a_later_row_are_refused(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-l", 2, "-s", 3, "-i", 1)
    assert "[[3]] in the file, [[4]] in" in error_line(shardprof.profile("-s", 4, status=1))
    assert list(shardprof.rows()) == [2]


def test_the_same_model_saved_again_elsewhere_resumes(shardprof):
    layers = nn.Linear(2, 3), nn.Linear(3, 4)
    shardprof.save_layers(*layers)
    shardprof.save_layers(*layers, name="moved")
    shardprof.profile("-s", 2, "-L", 1, "-i", 1)
    shardprof.profile("-M", "moved", "-m", "layers", "-l", 2, "-s", 3, "-i", 1)
    assert list(shardprof.rows()) == [1, 2]


def test_unknown_keys_are_kept_at_every_level(shardprof):
    def places(results):
        row = results["profile_data"][0]
        settings = results["settings"]
        return [results, results["system"], settings, settings["inputs"][1], row, row["timing"]]

    note = {"yes": [1, "1", 1e-5, None, True, {"a: b": "no"}], 7: "多"}
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", 4, "-L", 1, "-i", 1)
    edit(shardprof, lambda results: [place.update(mine=note) for place in places(results)])
    shardprof.profile("-i", 1, "--force")
    assert [place["mine"] for place in places(shardprof.results())] == [note] * 6


PIPEEDGE = """batch_size: 8
dtype: torch.int64
layers: 2
model_name: layers
profile_data:
- layer: 1
  memory: 25.026560000000018
  shape_in:
  - [5]
  shape_out: &id001
  - [5, 3]
  time: 0.08479976654052734
"""


def test_pipeedges_file_for_a_text_model_is_extended(shardprof):
    shardprof.save_layers(nn.Embedding(10, 3), nn.Linear(3, 2))
    shardprof.results_path.write_text(PIPEEDGE)
    assert "memory includes the runtime's overhead" in shardprof.profile("-i", 1).stdout

    assert shardprof.results()["dtype"] == "torch.float32"
    assert shardprof.rows()[1] == yaml.safe_load(PIPEEDGE)["profile_data"][0]
    assert shardprof.rows()[2]["shape_out"] == [[5, 2]]


def test_pipeedges_file_cut_within_a_time_is_refused(shardprof):
    shardprof.results_path.write_text(PIPEEDGE[: PIPEEDGE.index("8479")])
    assert "line 12: the file is damaged" in shardprof.error("show", "results.yml")


def test_pipeedges_own_results_are_shown(shardprof):
    path = pipeedge_file("profiler_results.yml")
    total = sum(row["memory"] for row in read_yaml(path)["profile_data"])
    assert f"{total:.0f} MB" in shardprof.run("show", path).stdout


class Head(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return torch.matmul(x, self.weight.t()).flatten(0, 1)


def test_a_folder_with_a_version_1_manifest_is_profiled(shardprof):
    embedding = nn.Embedding(100, 4)
    folder = shardprof.save_layers(embedding, Head(embedding.weight))
    shutil.copy(FIXTURES / "manifest-v1.yml", folder / "manifest.yml")
    finished = shardprof.profile("--mode", "individual,range", "-i", 1)

    assert "warning: the batch size 2 is baked into head" in finished.stderr
    assert (shardprof.results()["batch_size"], shardprof.rows()[2]["shape_out"]) == (2, [[5, 100]])
    assert shardprof.ranges()[1, 2]["weights_bytes"] == 1600
    assert "only batches of 2" in error_line(shardprof.profile("-b", 3, status=1))
