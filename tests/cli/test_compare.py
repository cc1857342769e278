"""Comparing two results files."""

import random
import statistics

import pytest

from support.product import error_line, pipeedge_file, read_yaml
from support.profiles import row, write_generation_profile, write_profile, write_yaml


@pytest.fixture
def run(shardprof):
    """Writes a made-up run. Each process has luck of its own, which its samples do not show."""

    def write(name, seed, factors=None, layers=40, luck=0.02, drift=1, jitter=0.05, **keys):
        draw = random.Random(seed).lognormvariate
        rows = []
        for layer in range(1, layers + 1):
            true = 0.01 * (1 + layer % 4) * drift * draw(0, luck) * (factors or {}).get(layer, 1)
            samples = [true * draw(0, jitter) for _ in range(30)]
            rows.append(row(statistics.median(samples), timing={"samples": samples}))
        write_profile(shardprof.folder / name, rows, **keys)

    return write


def marked(shardprof, figure="time_s"):
    layers = shardprof.json("compare", "a.yml", "b.yml")["layers"]
    return {
        one["layer"]: one[figure]["verdict"] for one in layers if one[figure]["verdict"] != "same"
    }


@pytest.mark.parametrize("layers", [2, 4, 40])
def test_a_layer_made_30_percent_slower_is_found(shardprof, run, layers):
    run("a.yml", 1, layers=layers)
    run("b.yml", 2, {2: 1.3}, layers=layers)
    assert marked(shardprof) == {2: "slower"}
    finished = shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "10%", status=1)
    assert "the time of layer 2" in error_line(finished)
    assert "slower" in finished.stdout
    shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "50%")
    assert "faster" in shardprof.run("compare", "b.yml", "a.yml", "--fail-over", "10%").stdout


def test_reruns_raise_few_alarms_though_they_differ_by_more_than_their_samples_do(shardprof, run):
    alarms = 0
    for seed in range(10):
        run("a.yml", seed, luck=0.08, jitter=0.02)
        run("b.yml", 100 + seed, luck=0.08, jitter=0.02, drift=1.04)
        alarms += len(marked(shardprof))
    assert alarms <= 0.02 * 400


def test_a_slowdown_of_everything_is_no_drift_once_it_is_large(shardprof, run):
    run("a.yml", 1)
    run("b.yml", 2, drift=1.06)
    shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "1%")
    run("b.yml", 2, drift=1.5)
    assert len(marked(shardprof)) == 40
    assert "the time of the total" in shardprof.error(
        "compare", "a.yml", "b.yml", "--fail-over", "10%"
    )


def test_in_a_rerun_of_one_model_a_slower_machine_marks_the_total_but_no_layer(shardprof, run):
    run("a.yml", 1, settings={"model_hash": "x"})
    run("b.yml", 2, {7: 1.3}, drift=1.5, settings={"model_hash": "x"})
    assert marked(shardprof) == {7: "slower"}
    assert shardprof.json("compare", "a.yml", "b.yml")["total"]["time_s"]["verdict"] == "slower"


def test_half_of_the_layers_can_change(shardprof, run):
    run("a.yml", 1, layers=8, luck=0.01)
    run("b.yml", 2, dict.fromkeys((1, 3, 5, 7), 1.3), layers=8, luck=0.01)
    assert marked(shardprof) == dict.fromkeys((1, 3, 5, 7), "slower")


def test_a_long_tail_hides_no_large_slowdown(shardprof):
    for name, time in (("a.yml", 1.0), ("b.yml", 3.0)):
        tailed = row(time, timing={"samples": [time] * 24 + [9 * time] * 6})
        write_profile(shardprof.folder / name, [tailed] * 8)
    assert "total (+200%)" in shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "10%")
    assert "30% and pass" in shardprof.run("compare", "a.yml", "a.yml", "--fail-over", "10%").stderr


def test_memory_and_settings_are_compared(shardprof):
    write_profile(shardprof.folder / "a.yml", [1, 1, 1], settings={"threads": 2, "device": "cpu"})
    rows = [row(1, memory=10.05), row(1, memory=14.0), row(1, memory=5.0)]
    write_profile(
        shardprof.folder / "b.yml",
        rows,
        settings={"threads": 4, "device": "cpu"},
        system={"cpu": "X"},
    )
    assert marked(shardprof, "memory_bytes") == {2: "larger", 3: "smaller"}
    assert shardprof.json("compare", "a.yml", "b.yml")["differences"] == [
        {"key": "cpu", "before": "-", "after": "X"},
        {"key": "threads", "before": "2", "after": "4"},
    ]
    assert "the memory of layer 2 (+40%)" in shardprof.error(
        "compare", "a.yml", "b.yml", "--fail-over", "10%"
    )


def test_a_layer_that_has_gone_missing_fails_the_gate_and_is_in_neither_total(shardprof):
    write_profile(shardprof.folder / "a.yml", [1, 2, 4])
    write_profile(shardprof.folder / "b.yml", [1, 2], layers=3)
    report = shardprof.json("compare", "a.yml", "b.yml")
    assert (report["only_before"], report["total"]["time_s"]["before"]) == ([3], 3)
    assert "lacks layer 3" in shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "10%")


def test_models_of_other_depths_are_matched_by_name(shardprof):
    write_profile(shardprof.folder / "a.yml", [row(1, name="in"), row(2, name="out")])
    write_profile(
        shardprof.folder / "b.yml", [row(1, name="in"), row(9, name="new"), row(2, name="out")]
    )
    report = shardprof.json("compare", "a.yml", "b.yml")
    assert [(one["layer"], one["time_s"]["before"]) for one in report["layers"]] == [(1, 1), (3, 2)]
    assert (report["only_after"], report["total"]["time_s"]["verdict"]) == ([2], "slower")


def test_pipeedges_file_equals_itself(shardprof):
    path = pipeedge_file("profiler_results.yml")
    assert "0 of 48 layers" in shardprof.run("compare", path, path, "--fail-over", "0%").stdout


def test_a_limit_needs_its_percent_sign(shardprof):
    assert "10%" in shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "0.1", status=2)


@pytest.mark.parametrize(
    "key", ["peak_bytes", "peak_rss_bytes", "weights_bytes", "saved_bytes", "device_peak_bytes"]
)
def test_every_kind_of_memory_is_gated(shardprof, key):
    for name, size in (("a.yml", 2_000_000), ("b.yml", 102_000_000), ("c.yml", 2_100_000)):
        write_profile(shardprof.folder / name, [1, row(1, **{key: size}), 1])
    finished = shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "10%", status=1)
    assert f"the {key} of layer 2 (+5000%)" in error_line(finished)
    assert [key in line and "larger" in line for line in finished.stdout.splitlines()].count(
        True
    ) == 1
    assert shardprof.json("compare", "b.yml", "a.yml")["layers"][1][key]["verdict"] == "smaller"
    shardprof.run("compare", "a.yml", "c.yml", "--fail-over", "1%")


def test_a_new_leak_fails_the_gate(shardprof):
    for name, leaks in (("a.yml", False), ("b.yml", True)):
        write_profile(shardprof.folder / name, [row(1, growth_per_pass_bytes=64, leaking=leaks)])
    line = shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "10%")
    assert "growth_per_pass_bytes of layer 1 (from nothing)" in line


@pytest.mark.parametrize("drift", [0.6, 1.5, 3])
def test_drift_can_be_ignored_and_a_slower_layer_is_still_caught(shardprof, run, drift):
    gate = ["compare", "a.yml", "b.yml", "--fail-over", "10%"]
    run("a.yml", 1, settings={"model_hash": "x"})
    run("b.yml", 2, drift=drift, settings={"model_hash": "x"})
    # Three times as slow is more than a machine is suspected of.
    assert drift != 1.5 or "add --ignore-drift" in shardprof.error(*gate)
    shardprof.run(*gate, "--ignore-drift")
    run("b.yml", 2, {7: 1.3}, drift=drift, settings={"model_hash": "y"})
    assert (
        shardprof.error(*gate, "--ignore-drift")
        .partition("%: ")[2]
        .startswith("the time of layer 7")
    )


def test_the_time_of_a_small_layer_is_not_gated(shardprof, run):
    def gate(*flags, status):
        shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "10%", *flags, status=status)

    run("a.yml", 1, {4: 0.002})  # 20 us
    run("b.yml", 2, {4: 0.004})
    assert marked(shardprof) == {4: "slower"}
    gate(status=0)
    gate("--ignore-under", "0", status=1)
    run("a.yml", 1)  # 10 ms, which is 1% of the total
    run("b.yml", 2, {4: 1.5})
    for size, status in (("12ms", 1), ("20 ms", 0), ("1%", 1), ("2%", 0)):
        gate("--ignore-under", size, status=status)


def test_a_slower_layer_shows_through_rounds_that_were_slow_for_all(shardprof):
    draw = random.Random(0)
    for name, factor in (("a.yml", 1), ("b.yml", 1), ("c.yml", 1.3)):
        rounds = draw.sample([1, 1.8] * 15, 30)
        rows = []
        for layer in range(1, 13):
            own = factor if layer == 7 else 1
            samples = [own * slow * draw.uniform(0.0097, 0.0103) for slow in rounds]
            rows.append(row(statistics.median(samples), timing={"samples": samples}))
        write_profile(shardprof.folder / name, rows)
    shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "10%")
    assert "the time of layer 7 " in shardprof.error(
        "compare", "a.yml", "c.yml", "--fail-over", "10%"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"time": 6}, "the time of layers 1-2 (+200%)"),
        ({"memory": 50}, "the memory of layers 1-2"),
        ({"peak_bytes": 102_000_000}, "the peak_bytes of layers 1-2"),
    ],
)
def test_a_range_is_gated(shardprof, changes, cause):
    whole = {"layer_start": 1, "layer_end": 2, **row(2, memory=2, peak_bytes=2_000_000)}
    for name, one in (("a.yml", whole), ("b.yml", whole | changes)):
        write_profile(shardprof.folder / name, [1, 1], ranges=[one])
    assert cause in shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "10%")


def test_the_runtime_is_gated_and_a_lost_figure_is_named(shardprof):
    write_profile(shardprof.folder / "a.yml", [1])
    write_profile(shardprof.folder / "b.yml", [1], runtime={"resident_bytes": 1_000_000_000})
    finished = shardprof.run("compare", "a.yml", "b.yml", "--fail-over", "10%", status=1)
    assert "the resident_bytes of the runtime (+900%)" in error_line(finished)
    write_profile(shardprof.folder / "c.yml", [row(1, saved_bytes=1)])
    lost = shardprof.error("compare", "c.yml", "a.yml", "--fail-over", "10%")
    assert "a.yml lacks saved_bytes" in lost


def test_the_peak_at_every_point_is_gated(shardprof):
    write_generation_profile(shardprof.folder / "a.yml", 2)
    results = read_yaml(shardprof.folder / "a.yml")
    results["profile_data"][1]["points"][-1]["peak_bytes"] = 100_000_000
    write_yaml(shardprof.folder / "b.yml", results)
    line = shardprof.error("compare", "a.yml", "b.yml", "--fail-over", "10%")
    assert "the peak_bytes of layer 2 in the decode" in line
