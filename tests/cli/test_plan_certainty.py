"""How plans follow what corrects their sums, and how sure they are."""

import math
import random
import statistics

import pytest

from support.profiles import MB, cuts, row, write_generation_profile, write_profile, write_yaml

PLAN = ("plan", "results.yml", "--stages", 2)


def sampled(samples, **keys):
    return row(statistics.median(samples), timing={"samples": samples}, **keys)


def wavering(time, phase=0, **keys):
    return sampled([time * (1.04 if (i + phase) % 2 else 0.96) for i in range(8)], **keys)


def test_a_measured_range_takes_the_place_of_its_sum(shardprof):
    ranges = [{"layer_start": 2, "layer_end": 4, **row(1.5)}]
    write_profile(shardprof.results_path, [1, 1, 1, 1], ranges=ranges)
    plan = shardprof.json(*PLAN)
    assert cuts(plan) == [(1, 1), (2, 4)]
    assert plan["bottleneck_s"] == 1.5


def test_each_layer_has_its_own_factors_and_shares_only_while_the_other_stage_works(shardprof):
    def tried(alone, beside):
        return row(1, factors=[{"stages": 1, "factor": alone}, {"stages": 2, "factor": beside}])

    write_profile(shardprof.results_path, [tried(0.5, 2), tried(1, 1)])
    assert [stage["compute_s"] for stage in shardprof.json(*PLAN)["stages"]] == [0.5, 1]
    assert [s["compute_s"] for s in shardprof.json(*PLAN, "--one-machine")["stages"]] == [1, 1]
    write_profile(shardprof.results_path, [tried(4, 1.2), tried(2.4, 1)])
    slowest = shardprof.json(*PLAN, "--one-machine")["stages"][0]
    assert slowest["compute_s"] == pytest.approx(4 * 1.1)


def test_a_partition_of_ones_own_is_predicted_without_a_search(shardprof):
    write_profile(shardprof.results_path, [1, 1, 1, 1])
    plan = shardprof.json("plan", "results.yml", "--partition", "1,3,4,4")
    assert (cuts(plan), plan["bottleneck_s"]) == ([(1, 3), (4, 4)], 3)
    assert (plan["exact"], plan["lower_bound_s"]) == (False, None)
    assert "ends at layer 3" in shardprof.error(*PLAN, "--partition", "1,1,2,3", status=2)


def test_a_hand_over_costs_both_ends_by_its_size_and_can_move_the_cut(shardprof):
    costs = [
        {"bytes": MB // 2, "send_time": 0.1, "receive_time": 0.05},
        {"bytes": 5 * MB // 2, "send_time": 0.5, "receive_time": 0.25},
    ]
    runtime = {"resident_bytes": 0, "hand_over": costs}
    write_profile(shardprof.results_path, [1, 1], runtime=runtime)
    stages = shardprof.json(*PLAN)["stages"]
    assert [stage["hand_over_s"] for stage in stages] == pytest.approx([0.2, 0.1])
    assert [stage["compute_s"] for stage in stages] == pytest.approx([1.2, 1.1])

    dearer = [{"bytes": MB, "send_time": 2.0, "receive_time": 0.0}]
    write_yaml(shardprof.folder / "c.yml", {"types": {"t": {"hosts": 2, "hand_over": dearer}}})
    assert cuts(shardprof.json("plan", "results.yml", "--cluster", "c.yml")) == [(1, 2)]


def test_intervals_hold_nine_in_ten_runs_of_a_machine_that_drifts(shardprof):
    draw = random.Random(0)
    held, runs = 0, 0
    for _ in range(40):
        speeds = [math.exp(draw.gauss(0, 0.05)) for _ in range(8)]
        rows = [
            sampled([speed * draw.gauss(1, 0.02) for speed in speeds for _ in range(4)])
            for _ in range(3)
        ]
        write_profile(shardprof.results_path, rows)
        low, high = shardprof.json("plan", "results.yml", "--stages", 1)["bottleneck_interval_s"]
        later = [3 * math.exp(draw.gauss(0, 0.05)) for _ in range(100)]
        held, runs = held + sum(low <= time <= high for time in later), runs + len(later)
    assert 0.85 < held / runs < 0.95


def test_each_phase_has_its_own_factors_and_their_errors(shardprof):
    write_generation_profile(shardprof.results_path, 4)
    flags = (*PLAN, "--one-machine", "--users", 4)
    plain = shardprof.json(*flags)
    results = shardprof.results()
    for one in results["profile_data"]:
        one["timing"] = {"samples": [one["time"]] * 8}
        for point in one["points"]:
            point["samples"] = [point["time"]] * 8
        one["factors"] = [{"stages": 2, "phase": "prefill", "batch": 1, "factor": 2, "error": 0.1}]
    write_yaml(shardprof.results_path, results)
    plan = shardprof.json(*flags)
    assert plan["ttft_s"] > 1.5 * plain["ttft_s"]
    deviations, least_error = 1.8946, 0.01  # Student's t for eight blocks
    for key, error in [("ttft", math.hypot(0.1, least_error)), ("tpot", least_error)]:
        high = plan[f"{key}_s"] * math.exp(deviations * error)
        assert plan[f"{key}_interval_s"][1] == pytest.approx(high, 1e-5)
    assert plan["tpot_s"] == pytest.approx(plain["tpot_s"])


def test_the_trials_samples_take_the_place_of_a_rows_own_in_the_interval(shardprof):
    write_profile(shardprof.results_path, [wavering(1)])
    expected = shardprof.json(*PLAN)["bottleneck_interval_s"]
    tried = {"stages": 1, "factor": 0.25, "samples": wavering(1)["timing"]["samples"]}
    write_profile(shardprof.results_path, [sampled([2, 6] * 4, factors=[tried])])
    assert shardprof.json(*PLAN)["bottleneck_interval_s"] == pytest.approx(expected)


def test_too_few_samples_give_no_interval(shardprof):
    write_profile(shardprof.results_path, [sampled([1.0, 1.1]), 1])
    assert shardprof.json(*PLAN)["bottleneck_interval_s"] is None
    assert "Interval" not in shardprof.run(*PLAN).stdout
    write_profile(shardprof.results_path, [wavering(1), wavering(1)])
    assert "in 90% of runs" in shardprof.run(*PLAN).stdout


def test_a_host_is_saved_where_noise_could_explain_its_gain(shardprof):
    write_profile(shardprof.results_path, [1, 0.01])
    assert len(shardprof.json(*PLAN)["stages"]) == 2
    write_profile(shardprof.results_path, [wavering(1), wavering(0.01)])
    plan = shardprof.json(*PLAN)
    assert cuts(plan) == [(1, 2)]
    assert [tie["partition"] for tie in plan["ties"]] == ["1,1,2,2"]
    assert "it takes fewer hosts" in shardprof.run(*PLAN).stderr
    write_profile(shardprof.results_path, [wavering(1), wavering(0.2)])
    assert len(shardprof.json(*PLAN)["stages"]) == 2


def test_of_two_cuts_that_cannot_be_told_apart_the_roomier_is_taken(shardprof):
    def profile(last_s):
        heavy = {"memory": 200.0, "weights_bytes": 200 * MB}
        rows = [wavering(1, **heavy), wavering(0.02, **heavy), wavering(last_s, phase=1)]
        write_profile(shardprof.results_path, rows)
        return shardprof.json(*PLAN, "--memory", "600MB")

    assert cuts(profile(1.01)) == [(1, 1), (2, 3)]
    assert "more memory free" in shardprof.run(*PLAN, "--memory", "600MB").stderr
    assert profile(1.01)["ties"][0]["partition"] == "1,2,3,3"


def test_noise_is_reported_only_where_it_could_move_a_cut(shardprof):
    def report(rows):
        write_profile(shardprof.results_path, rows)
        shardprof.run("show", "results.yml", "--html", "r.html")
        return (shardprof.folder / "r.html").read_text()

    wild = [0.6, 1.4] * 4
    assert "noisy row" not in report([sampled(wild) for _ in range(8)])
    assert "noisy row" not in report([sampled([time / 100 for time in wild]), *[1] * 7])
    assert "1 noisy row" in report([sampled(wild), *[1] * 7])
