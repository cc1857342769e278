"""Running a plan as a pipeline."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from torch import nn

from support.layers import Fault, Gate, Joins, Nap, Noise, Probe, Varied, WritesItsInput, probes
from support.product import error_line, wait_until, warning
from support.profiles import cuts, write_profile, write_yaml

VERIFY = ["verify", "results.yml", "--microbatches", 4]
TWO_STAGES = [*VERIFY, "--partition", "1,1,2,2", "--oversubscribe"]
ONE_PASS = ["-s", 4, "--threads", 1, "-i", 1, "--no-warmup"]

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@needs_two_cpus
def test_each_stage_is_a_process_on_its_own_cpu_and_gets_every_microbatch(probed):
    probed.save_layers(*probes(probed, 3))
    probed.profile(*ONE_PASS)
    (probed.folder / "probe.jsonl").unlink()
    report = probed.json(*VERIFY, "--partition", "1,2,3,3")

    assert report["outputs_match"]
    assert cuts(report["measured"]) == cuts(report["predicted"]) == [(1, 2), (3, 3)]
    streamed = probed.passes()[: 3 * (5 + 4 + 3)]  # the stages then run alone, and in a chain
    by_layer = [[one for one in streamed if one["tag"] == tag] for tag in (1, 2, 3)]
    assert [len(passes) for passes in by_layer] == [5 + 4 + 3] * 3
    first, second, third = ({(one["pid"], one["cpu"]) for one in passes} for passes in by_layer)
    assert first == second
    assert [len(set(values)) for values in zip(*first, *third, strict=True)] == [2, 2]
    assert {(one["threads"], one["grad"]) for one in streamed} == {(1, 0)}


def test_the_slowest_stage_sets_the_measured_pace_whatever_was_predicted(probed):
    probed.save_layers(Nap(0.01), Nap(0.05), nn.Linear(4, 2_000_000))
    probed.profile(*ONE_PASS, "-b", 1)
    results = probed.results()
    for layer, time in zip(results["profile_data"], (2.0, 1.0, 1.5), strict=True):
        layer["time"] = time
    write_yaml(probed.results_path, results)
    report = probed.json(*VERIFY, "--stages", 2, "--oversubscribe")

    predicted, measured = report["predicted"], report["measured"]
    assert [stage["time_s"] for stage in predicted["stages"]] == [2, 2.5]
    assert predicted["bottleneck_s"] == 2.5
    light, heavy = measured["stages"]
    assert light["time_s"] >= 0.01
    assert min(heavy["time_s"], measured["bottleneck_s"]) >= 0.05
    assert heavy["peak_rss_bytes"] > light["peak_rss_bytes"] + 40e6
    assert heavy["peak_rss_bytes"] == pytest.approx(
        predicted["stages"][1]["peak_rss_bytes"], rel=0.25
    )


def test_a_stage_runs_no_further_ahead_than_its_queue(probed):
    gate = Gate(probed, call=2)
    probed.save_layers(Probe(probed.log, 1), gate)
    probed.profile(*ONE_PASS)
    (probed.folder / "probe.jsonl").unlink()
    process = probed.start(*TWO_STAGES)
    with gate.held():
        # The second is held, the third waits in the other slot, and the fourth for a slot.
        wait_until(lambda: len(probed.passes()) >= 4)
        process.send_signal(signal.SIGINT)
        probed.finish(process, 130)
    assert len(probed.passes()) == 4
    assert not probed.processes()


def test_views_numbers_changing_sizes_and_writes_cross_the_queues(shardprof):
    shardprof.save_layers(Varied(), WritesItsInput(), Joins())
    shardprof.profile(*ONE_PASS)
    finished = shardprof.run(*VERIFY, "--partition", "1,1,2,2,3,3", "--oversubscribe")
    assert "3 more match the unsplit chain's" in finished.stdout
    for word in ("predicted", "measured", "peak RSS", "throughput"):
        assert word in finished.stdout


def test_outputs_that_differ_fail_the_run_but_keep_its_figures(shardprof):
    shardprof.save_layers(Noise(), nn.ReLU())
    shardprof.profile(*ONE_PASS)
    finished = shardprof.run(*TWO_STAGES, "--format", "json", status=1)
    assert "do not match the unsplit chain's" in error_line(finished)
    assert not json.loads(finished.stdout)["outputs_match"]


@pytest.mark.parametrize(
    ("stage", "fault", "cause"),
    [
        (1, "kill", "signal 9"),
        (2, "segfault", "signal 11"),
        (3, "throw", "told to throw"),
        (2, "hang", "timed out"),
    ],
)
def test_a_dead_stage_ends_the_run_and_is_named(probed, stage, fault, cause):
    probed.save_layers(*(Fault(fault, 5) if i == stage else nn.ReLU() for i in (1, 2, 3)))
    probed.profile(*ONE_PASS)
    timeout = ["--timeout", 3] if fault == "hang" else []
    error = probed.error(*VERIFY, "--partition", "1,1,2,2,3,3", "--oversubscribe", *timeout)
    assert f"stage {stage} (layer {stage})" in error
    assert cause in error
    assert not probed.processes()


@needs_two_cpus
def test_too_few_cores_are_refused_with_the_way_to_profile(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile(*ONE_PASS, "--threads", 2)
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    flags = [*VERIFY, "--partition", "1,1,2,2", "--cpus", cpus]
    error = shardprof.error(*flags)
    assert "4 cores" in error
    assert "--threads 1" in error
    assert warning(shardprof.run(*flags, "--oversubscribe"), "oversubscribed")


def test_a_whole_model_is_cut_as_it_was_and_may_have_moved(shardprof):
    def save(name):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        torch.jit.script(model).save(shardprof.folder / name)

    save("model.pt")
    np.save(shardprof.folder / "x.npy", np.arange(12, dtype="f").reshape(3, 4))
    shardprof.profile("-M", "model.pt", "--at", "3", "--inputs", "x.npy", "--threads", 1)
    shutil.rmtree(shardprof.folder / "cache")
    assert shardprof.json(*TWO_STAGES)["outputs_match"]

    (shardprof.folder / "model.pt").rename(shardprof.folder / "moved.pt")
    (shardprof.folder / "x.npy").rename(shardprof.folder / "y.npy")
    assert "its new place with -M" in shardprof.error(*TWO_STAGES, "--inputs", "y.npy")
    assert "give them with --inputs" in shardprof.error(*TWO_STAGES, "-M", "moved.pt")
    moved = [*TWO_STAGES, "--inputs", "y.npy", "-M"]
    assert shardprof.json(*moved, "moved.pt")["outputs_match"]
    save("other.pt")
    assert "model hash" in shardprof.error(*moved, "other.pt")


@pytest.mark.parametrize("partition", ["1,1,3,3", "1,2,2,2", "2,2", "1,1,2", "1,1", "1,3", "1-2"])
def test_a_partition_must_cover_each_layer_once(shardprof, partition):
    write_profile(shardprof.results_path, [1, 1])
    assert "partition" in shardprof.error(*VERIFY, "--partition", partition, status=2)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100_000, 256)
        self.head = nn.Linear(256, 100_000, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def test_a_stage_never_holds_a_tied_weight_twice(shardprof):
    torch.jit.trace(Tied(), torch.ones(2, 1, dtype=torch.long)).save(shardprof.folder / "m.pt")
    shardprof.profile("-M", "m.pt", "--at", "head", "-s", "1:int64", "--threads", 1, "-i", 1)
    report = shardprof.json(*VERIFY, "--stages", 1)
    predicted, measured = (report[side]["stages"][0] for side in ("predicted", "measured"))
    assert measured["peak_rss_bytes"] == pytest.approx(predicted["peak_rss_bytes"], abs=25e6)


def test_outputs_that_are_all_nan_prove_nothing(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.Threshold(1e9, float("nan")))
    shardprof.profile(*ONE_PASS)
    assert "only NaN" in shardprof.error(*TWO_STAGES)
