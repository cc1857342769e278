"""Running a plan as a pipeline under mpirun."""

import os
import subprocess
import time

import pytest
from torch import nn

from support.layers import Fault, HostGate, Joins, Nap, Noise, Probe, Varied, WritesItsInput, probes
from support.product import error_line, wait_until
from support.profiles import write_yaml

ONE_PASS = ["-s", 4, "--threads", 1, "-i", 1, "--no-warmup"]


def prepare(ranks, *layers, hosts="ab", **resources):
    """A profile taken here, and a cluster that has it for every host."""
    product = ranks.product
    product.save_layers(*layers)
    product.profile(*ONE_PASS)
    (product.folder / "out").mkdir()
    cluster = {"types": {"x": {"results": "../results.yml", "hosts": list(hosts), **resources}}}
    write_yaml(product.folder / "out/cluster.yml", cluster)


def refusal(ranks, *arguments, status=1):
    return error_line(ranks.product.finish(ranks.start_verify(*arguments), status))


def test_each_stage_runs_on_its_planned_host_and_rank_0_need_not_have_one(ranks):
    ranks.names = "abc"
    ranks.env = {"c": ["PROBE_SLOWDOWN=3"]}
    prepare(ranks, Nap(0.01), nn.ReLU(), hosts="cb", latency="1s")
    report = ranks.verify("--partition", "1,1,2,2")

    assert report["outputs_match"]
    assert [place["host"] for place in report["places"]] == ["c", "b"]
    assert report["measured"]["stages"][0]["time_s"] >= 0.03
    assert report["measured"]["bottleneck_s"] >= 0.03
    assert report["predicted"]["bottleneck_s"] == 1


def test_one_rank_does_not_run_a_clusters_plan_by_itself(ranks):
    prepare(ranks, nn.ReLU(), nn.ReLU())
    ranks.names = "a"
    assert "no rank runs on b" in refusal(ranks, "--partition", "1,1,2,2", status=2)


def test_a_busy_host_is_named(ranks):
    prepare(ranks, Nap(0.1), nn.ReLU())
    cpu = min(os.sched_getaffinity(0))
    ranks.flags["b"] = ["--cpus", cpu]
    with subprocess.Popen(["taskset", "-c", str(cpu), "sh", "-c", "while :; do :; done"]) as other:
        try:
            finished = ranks.product.finish(ranks.start_verify("--partition", "1,1,2,2"))
        finally:
            other.kill()
    assert "b: the machine was busy" in finished.stderr


def test_views_numbers_and_tensors_that_grow_cross_between_hosts(ranks):
    ranks.names = "abc"
    prepare(ranks, Varied(), WritesItsInput(), Joins(), hosts="abc")
    assert ranks.verify("--partition", "1,1,2,2,3,3")["outputs_match"]


def test_a_stage_runs_no_further_ahead_than_the_queues_of_both_hosts(ranks, probed):
    prepare(ranks, Probe(probed.log, 1), HostGate(2))
    (probed.folder / "probe.jsonl").unlink()
    gate = ranks.home("b") / "gate"
    os.mkfifo(gate)
    process = ranks.start_verify("--partition", "1,1,2,2")
    with gate.open("w"):
        # One has been through, two fill each queue, and one waits for a slot.
        wait_until(lambda: len(probed.passes()) >= 6)
        time.sleep(0.3)
        assert len(probed.passes()) == 6
    probed.finish(process)


def test_without_a_cluster_the_hosts_are_the_ranks_in_order(ranks, probed):
    prepare(ranks, *probes(probed, 3))
    flags = ["verify", "results.yml", "--microbatches", 2, "--oversubscribe", "--partition"]
    table = probed.finish(ranks.start(*flags, "1,2,3,3")).stdout
    assert [line.split()[2] for line in table.splitlines() if " time " in line] == ["a,", "b,"]
    finished = probed.finish(ranks.start(*flags, "1,1,2,2,3,3"), status=2)
    assert "only 2 ranks were started" in error_line(finished)


def test_a_planned_host_with_no_rank_is_named(ranks):
    prepare(ranks, nn.ReLU(), nn.ReLU(), hosts="az")
    assert "no rank runs on z, only on a, b" in refusal(ranks, "--partition", "1,1,2,2", status=2)


def test_stages_that_would_share_a_cpu_are_refused(ranks, probed):
    prepare(ranks, nn.ReLU(), nn.ReLU())
    flags = ["--partition", "1,1,2,2", "--cpus", min(os.sched_getaffinity(0))]
    finished = probed.finish(ranks.start("verify", "results.yml", *flags), status=1)
    assert "on a, b the profile's threads would share CPUs" in error_line(finished)


def test_outputs_that_differ_fail(ranks):
    prepare(ranks, Noise(), nn.ReLU())
    assert "do not match" in refusal(ranks, "--partition", "1,1,2,2")


@pytest.mark.parametrize(
    ("what", "stage", "cause"),
    [("throw", 1, "told to throw"), ("segfault", 2, "crashed"), ("hang", 2, "timed out after 3 s")],
)
def test_a_stage_that_fails_is_named_with_its_host(ranks, what, stage, cause):
    layers = [nn.ReLU(), nn.ReLU()]
    layers[stage - 1] = Fault(what, call=3)
    prepare(ranks, *layers)
    error = refusal(ranks, "--partition", "1,1,2,2", "--timeout", 3)
    assert f"stage {stage} (layer {stage}) on {'ab'[stage - 1]} failed" in error
    assert cause in error
    wait_until(lambda: not ranks.processes("a") and not ranks.processes("b"))
