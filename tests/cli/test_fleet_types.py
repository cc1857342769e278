"""Which hosts of a fleet share a results file."""

import os
import shutil

import pytest
from torch import nn

from support.layers import Nap
from support.product import error_line, warning

pytestmark = pytest.mark.alone  # hosts are told apart by their times

ONE_CPU = ["--cpus", min(os.sched_getaffinity(0))]


def test_a_slow_host_is_noticed_and_the_plan_gives_it_less_and_runs(ranks, probed):
    ranks.env["b"] = ["PROBE_SLOWDOWN=5"]
    ranks.flags = {name: [*ONE_CPU, "--machine", name] for name in "ab"}
    probed.save_layers(*(Nap(0.004) for _ in range(8)))
    finished = ranks.fleet()

    assert "b takes" in warning(finished, "longer than a")
    fast, slow = (host["type"] for host in ranks.output("hosts.yml")["hosts"])
    assert slow == f"{fast}-b"
    assert {row["measured_on"] for row in ranks.rows(fast).values()} == {"a"}
    assert min(row["time"] for row in ranks.rows(slow).values()) >= 0.02
    plan = probed.json("plan", "--cluster", "out/cluster.yml")
    work = {
        stage["host"]: stage["layer_end"] - stage["layer_start"] + 1 for stage in plan["stages"]
    }
    assert work["a"] > work["b"]

    report = ranks.verify()
    assert report["outputs_match"]
    assert [place["host"] for place in report["places"]] == list(work)
    times = dict(
        zip(work, (stage["time_s"] for stage in report["measured"]["stages"]), strict=True)
    )
    assert times["b"] >= 0.02 * work["b"]

    # Alone, it is still not taken for the fast one.
    ranks.names = "b"
    shutil.copytree(probed.folder / "out", ranks.home("b") / "out")
    probed.save_layers(*(Nap(0.004) for _ in range(8)), name="b/layers")
    assert f"results-{slow}.yml is already complete" in ranks.fleet().stderr


def test_settings_tell_types_apart_and_a_given_type_joins_them_with_a_warning(ranks, probed):
    probed.save_layers(nn.ReLU(), nn.ReLU())
    ranks.flags["b"] = ["--threads", 2]
    ranks.fleet()
    types = ranks.output("cluster.yml")["types"].values()
    assert [ranks.output(one["results"])["settings"]["threads"] for one in types] == [1, 2]

    finished = ranks.fleet("--type", "a=same", "--type", "b=same")
    assert "a and b are both of the type same" in warning(finished, "settings differ")
    assert list(ranks.output("cluster.yml")["types"]) == ["same"]


def test_the_rows_of_a_host_that_is_given_another_type_are_measured_again(ranks, probed):
    ranks.env["b"] = ["PROBE_SLOWDOWN=5"]
    probed.save_layers(*(Nap(0.004) for _ in range(4)))
    assert warning(ranks.fleet("--type", "x"), "give it another --type")
    own = {layer: row for layer, row in ranks.rows("x").items() if row["measured_on"] == "a"}
    assert len(own) == 2

    ranks.flags["b"] = ["--type", "b=y"]
    assert "measuring 2 layers of x" in ranks.fleet("--type", "x").stderr
    assert [row["measured_on"] for row in ranks.rows("x").values()] == list("aaaa")
    assert own.items() <= ranks.rows("x").items()
    ranks.flags["a"] = ["--type", "b=z"]
    assert "makes b both z and y" in error_line(ranks.fleet(status=2))


def test_a_slow_newcomer_does_not_inherit_a_lone_hosts_times(ranks, probed):
    probed.save_layers(*(Nap(0.004) for _ in range(4)))
    ranks.names = "a"
    ranks.fleet()
    probed.save_layers(*(Nap(0.004) for _ in range(4)), name=ranks.home("b") / "layers")
    (ranks.home("b") / "out").symlink_to(probed.folder / "out")

    ranks.names = "b"
    ranks.env["b"] = ["PROBE_SLOWDOWN=5"]
    assert "b takes" in warning(ranks.fleet(), "longer than a")
    (slow,) = ranks.output("cluster.yml")["types"]
    assert min(row["time"] for row in ranks.rows(slow).values()) >= 0.02
