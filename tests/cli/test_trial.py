"""What is measured to correct a plan: the trial, refined stages, and the machine's drift."""

import os
import shutil
import statistics

import pytest
from torch import nn

from support import decoders
from support.layers import CrowdedNap, Fault, LonelyNap, Nap
from support.product import read_yaml, warning
from support.profiles import cuts, write_profile, write_yaml

SMALL = ["-s", 4, "--threads", 1]
VERIFY = ["verify", "results.yml", "--oversubscribe", "--microbatches", 8]

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


def factors(row):
    return {one["stages"]: one["factor"] for one in row["factors"]}


@needs_two_cpus
@pytest.mark.alone
def test_layers_that_slow_each_other_are_found_and_cost_more_only_on_one_machine(probed):
    probed.save_layers(*(CrowdedNap(probed, 0.01) for _ in range(2)))
    probed.profile(*SMALL, "--trial")
    assert min(factors(row)[2] for row in probed.rows().values()) > 1.4

    plan = ("plan", "results.yml", "--stages", 2)
    apart = probed.json(*plan)["bottleneck_s"]
    assert probed.json(*plan, "--one-machine")["bottleneck_s"] > 1.4 * apart
    report = probed.json(*VERIFY, "--partition", "1,1,2,2")
    assert report["predicted"]["bottleneck_s"] > 1.4 * apart
    assert report["measured"]["bottleneck_s"] > 0.014


@pytest.mark.alone
def test_with_default_flags_rows_that_are_mostly_cold_starts_are_corrected(probed):
    probed.save_layers(*(LonelyNap(0.002, tag) for tag in range(4)))
    probed.run("profile", "-M", "layers", "-s", 4, *probed.profile_flags, "-o", "results.yml")
    [samples] = probed.results()["trial"]
    rounds = zip(samples["in_turn"], samples["layers"], strict=True)
    ratios = [sum(stages) / layers for stages, layers in rounds]
    assert len(ratios) >= 5
    assert statistics.median(ratios) < 0.75
    whole_s = probed.json("plan", "results.yml", "--stages", 1)["bottleneck_s"]
    assert 0.006 <= whole_s < 0.8 * sum(row["time"] for row in probed.rows().values())


def test_a_trial_is_added_to_finished_rows_once_and_times_hand_overs_by_size(shardprof):
    shardprof.save_layers(nn.Linear(4, 100_000), nn.ReLU())
    shardprof.profile(*SMALL)
    before = shardprof.rows()
    assert "factors" not in before[1]
    assert "profile with --trial" in shardprof.run(*VERIFY, "--partition", "1,1,2,2").stderr

    shardprof.profile(*SMALL, "--trial")
    assert shardprof.samples() == {layer: row["timing"]["samples"] for layer, row in before.items()}
    assert all(1 in factors(row) for row in shardprof.rows().values())
    costs = shardprof.results()["runtime"]["hand_over"]
    assert [costs[0]["bytes"], costs[-1]["bytes"]] == [1024, before[1]["bytes_out"]]
    assert costs[-1]["send_time"] > costs[0]["send_time"] > 0
    assert "already complete" in shardprof.profile(*SMALL, "--trial").stderr


@pytest.mark.parametrize(("iterations", "is_tried"), [(4, False), (5, True)])
def test_a_first_look_has_no_trial(shardprof, iterations, is_tried):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.run("profile", "-M", "layers", "-o", "results.yml", *SMALL, "-i", iterations)
    assert ("factors" in shardprof.rows()[1]) == is_tried


def test_a_trial_that_fails_keeps_the_rows(probed):
    probed.save_layers(nn.ReLU(), Fault("throw", 500))
    assert "told to throw" in warning(probed.profile(*SMALL, "--trial"), "the trial failed")
    assert [row["complete"] for row in probed.rows().values()] == [True, True]
    assert not probed.processes()


@needs_two_cpus
def test_generation_is_tried_in_both_phases(shardprof):
    decoders.save(shardprof.folder / "model", "llama")
    flags = ("-m", "./model", "-p", 8, "-n", 4, "--threads", 1, "-i", 5, "-o", "results.yml")
    shardprof.run("profile", *flags)
    tried = {(one["stages"], one["phase"], one["batch"]) for one in shardprof.rows()[2]["factors"]}
    assert tried >= {
        (stages, *workload)
        for stages in (1, 2)
        for workload in [("decode", 1), ("decode", 4), ("prefill", 1)]
    }
    report = shardprof.json("verify", "results.yml", "--stages", 2, "--microbatches", 2)
    assert list(report["errors"]) == ["ttft_s", "tpot_s"]
    assert all(errors["drift"] is not None for errors in report["errors"].values())
    refined = shardprof.json("plan", "results.yml", "--stages", 1, "--refine")
    assert list(shardprof.ranges()) == cuts(refined)


def test_refining_measures_stages_until_the_plan_is_that_of_the_true_times(probed):
    probed.save_layers(*(Nap(seconds) for seconds in (0.12, 0.04, 0.04, 0.04)))
    probed.profile(*SMALL, "-i", 3)
    results = probed.results()
    for row, time in zip(results["profile_data"], (0.12, 0.04, 0.08, 0.1), strict=True):
        row["time"] = time
    write_yaml(probed.results_path, results)
    plan = ("plan", "results.yml", "--stages", 2)
    assert cuts(probed.json(*plan)) == [(1, 2), (3, 4)]

    assert cuts(probed.json(*plan, "--refine")) == [(1, 1), (2, 4)]
    assert probed.ranges()[2, 4]["refined"]
    assert [row["time"] for row in probed.rows().values()] == [0.12, 0.04, 0.08, 0.1]
    assert cuts(probed.json(*plan)) == [(1, 1), (2, 4)]
    probed.profile(*SMALL, "-i", 3, "--force")
    assert not probed.results().get("ranges")


def test_results_of_another_machine_or_without_their_model_cannot_be_refined(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile(*SMALL)
    results = shardprof.results()
    results["system"]["cpu"] = "another"
    write_yaml(shardprof.results_path, results)
    refine = ("plan", "results.yml", "--stages", 1, "--refine")
    assert "another machine" in shardprof.error(*refine)
    write_profile(shardprof.results_path, [1, 1])
    assert "model is not on this machine" in shardprof.error(*refine)


@pytest.mark.parametrize("part", ["measured_on", "cpu_quota"])
def test_a_like_host_of_another_name_or_quota_is_not_refined_here(shardprof, part):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile(*SMALL)
    results = shardprof.results()
    if part == "cpu_quota":
        results["settings"]["cpu_quota"] = 0.25
    else:
        for row in results["profile_data"]:
            row["measured_on"] = "elsewhere"
    write_yaml(shardprof.results_path, results)
    assert "another machine" in shardprof.error("plan", "results.yml", "--stages", 1, "--refine")


def test_the_users_ranges_follow_refined_ones_and_outlive_them(probed):
    probed.save_layers(*(Nap(0.01) for _ in range(6)))
    probed.profile(*SMALL, "-i", 3, "--ranges", "1-2,1-4")
    shutil.copy(probed.results_path, probed.folder / "before.yml")
    probed.env["PROBE_SLOWDOWN"] = "4"
    plan = probed.json("plan", "results.yml", "--stages", 2, "--refine")
    assert cuts(plan) == [(1, 3), (4, 6)]
    low, high = plan["bottleneck_interval_s"]
    assert high > 2 * low
    results = probed.results()
    results["profile_data"][0]["timing"]["samples"][0] *= 2
    write_yaml(probed.folder / "other.yml", results)
    probed.run("merge", "before.yml", "other.yml", "-o", "merged.yml")
    assert len(read_yaml(probed.folder / "merged.yml")["ranges"]) == 2

    probed.profile(*SMALL, "-i", 3, "--ranges", "1-3")
    probed.profile(*SMALL, "-i", 3, "--force", "-l", 6)
    assert sorted(probed.ranges()) == [(1, 2), (1, 3), (1, 4)]


def test_a_trial_that_covers_only_some_layers_or_cannot_run_is_named(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())
    shardprof.profile(*SMALL, "--trial")
    again = shardprof.profile(*SMALL, "--trial", "--force", "-L", 1)
    assert "--trial needs all the single layers" in again.stderr
    assert "no trial for 1 of" in shardprof.run("plan", "results.yml", "--stages", 1).stderr
    results = shardprof.results()
    results["profile_data"][1]["factors"][0]["factor"] = 0
    write_yaml(shardprof.folder / "zero.yml", results)
    assert "above 0" in shardprof.error("plan", "zero.yml", "--stages", 1)
    shardprof.profile(*SMALL, "--no-trial", "--force")
    assert "trial" not in shardprof.results()["settings"]


@pytest.mark.alone
def test_only_what_the_reference_shows_is_blamed_on_the_machine(probed):
    probed.save_layers(Nap(0.01), Nap(0.01))
    probed.profile(*SMALL)
    flags = (*VERIFY, "--partition", "1,1,2,2")
    assert probed.json(*flags)["errors"]["bottleneck_s"]["drift"] is None

    probed.profile(*SMALL, "--trial", "--force")
    probed.env["PROBE_SLOWDOWN"] = "30"
    errors = probed.json(*flags)["errors"]["bottleneck_s"]
    assert errors["model"] < -0.8 < errors["drift"]
    assert (1 + errors["drift"]) * (1 + errors["model"]) == pytest.approx(1 + errors["total"])

    del probed.env["PROBE_SLOWDOWN"]
    results = probed.results()
    results["runtime"]["reference_time"] /= 100
    write_yaml(probed.results_path, results)
    assert probed.json(*flags)["errors"]["bottleneck_s"]["drift"] < -0.9
    probed.profile(*SMALL, "--force", "-L", 1)
    assert "reference_time" not in probed.results()["runtime"]


def test_the_measured_time_is_the_median_of_the_rounds_which_are_shown_too(probed):
    probed.save_layers(Nap(0.002), Nap(0.002))
    probed.profile(*SMALL)
    flags = [*VERIFY[:-1], 40, "--partition", "1,1,2,2"]
    report = probed.json(*flags)
    rounds = report["measured"]["samples"]["bottleneck_s"]
    assert (report["microbatches"], len(rounds)) == (40, 5)
    assert report["measured"]["bottleneck_s"] == statistics.median(rounds) >= 0.002
    assert "with a mean of" in probed.run(*flags).stdout


def test_other_partitions_take_turns_with_the_plan(probed):
    probed.save_layers(Nap(0.06), *(Nap(0.02) for _ in range(3)))
    probed.profile(*SMALL, "-i", 3)
    flags = [*VERIFY, "--partition", "1,1,2,4", "--against", "even", "--against", "1,4"]
    report = probed.json(*flags)
    even, whole = report["against"]
    assert [even["partition"], whole["partition"]] == ["1,2,3,4", "1,4"]
    assert even["measured"]["bottleneck_s"] >= 0.08
    assert whole["measured"]["bottleneck_s"] >= 0.12
    plan_s = report["measured"]["bottleneck_s"]
    assert whole["gain"] == pytest.approx(whole["measured"]["bottleneck_s"] / plan_s - 1)
    assert "--against ends at layer 3" in probed.error(*flags, "--against", "1,3", status=2)
