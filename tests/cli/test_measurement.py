"""What is measured by default, what describes it, and what casts doubt on it."""

import csv
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

from support.layers import Gate, Probe, probes
from support.product import read_yaml, warning


class Naps(nn.Module):
    """Sleeps for each of the times in turn, and then for the last `cycle` of them over again."""

    def __init__(self, seconds, cycle=1):
        super().__init__()
        self.seconds = seconds
        self.cycle = cycle
        self.calls = 0

    def forward(self, x):
        if self.calls == len(self.seconds):
            self.calls -= self.cycle
        self.calls += 1
        return torch.ops.probe.nap(x, self.seconds[self.calls - 1])


class Widens(nn.Module):
    def forward(self, x):
        return x.repeat(1, 10).sum(0)


class Prints(nn.Module):
    def forward(self, x):
        print("a pass")
        return x


def test_warm_up_outlasts_slow_passes_and_the_first_is_reported_apart(probed):
    probed.save_layers(Naps([0.8, 0.4, 0.2, 0.1, 0.0]))
    probed.quick.clear()
    probed.profile("-s", 4, "-i", 3)

    row = probed.rows()[1]
    assert 6 <= row["warmup_passes"] <= 20
    assert row["first_pass_time"] >= 0.8
    assert row["load_time"] > 0
    assert row["first_pass_time"] not in row["timing"]["samples"]


def test_by_default_rounds_end_on_precision_or_the_time_limit(shardprof):
    shardprof.save_layers(nn.Linear(64, 64), nn.ReLU())
    shardprof.quick.clear()
    shardprof.profile("-s", 64)

    first, second = (row["timing"] for row in shardprof.rows().values())
    assert 10 <= len(first["samples"]) == len(second["samples"]) <= 1000
    error_s = sum(timing["ci_high"] - timing["ci_low"] for timing in (first, second)) / 2
    assert error_s <= 0.0201 * (first["p50"] + second["p50"]) or len(first["samples"]) >= 30
    for timing in (first, second):
        assert timing["min"] <= timing["ci_low"] <= timing["p50"] <= timing["ci_high"]
        assert timing["ci_level"] >= 0.95
    assert all(row["complete"] for row in shardprof.rows().values())
    assert "already complete" in shardprof.profile().stderr


def test_a_time_limit_leaves_five_samples_and_a_noisy_row_gets_advice(probed):
    probed.save_layers(Naps([0.01, 0.1], cycle=2))
    finished = probed.profile("-s", 4, "--max-time", 0.001)

    assert len(probed.samples()[1]) == 5
    assert probed.rows()[1]["complete"] is True
    assert "layer 1" in warning(finished, "noisy")
    assert "--max-time" in warning(finished, "noisy")


def test_the_advice_on_noise_can_be_followed_by_someone_who_gave_a_count(probed):
    probed.save_layers(Naps([0.001, 0.03], cycle=2))
    advice = warning(probed.profile("-s", 4, "-i", 6), "noisy")
    assert advice.endswith("with a larger -i, measure again with --force")
    probed.profile("-i", 12, "--force")
    assert len(probed.samples()[1]) == 12


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passes", torch.zeros(2))

    def forward(self, x):
        self.passes[0].add_(1)
        if self.passes[0] > 5:
            raise RuntimeError("it has run more often than it was asked to")
        return x


def test_a_layer_that_writes_to_a_buffer_runs_no_extra_passes(shardprof):
    shardprof.save_layers(Counts())
    shardprof.profile("-s", 4, "--warmup-passes", 2, "-i", 3)
    assert len(shardprof.samples()[1]) == 3


def test_a_runs_warnings_are_stored_until_its_rows_are_replaced(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.ReLU())

    def stored():
        return [text for text in shardprof.results().get("warnings", []) if "--threads" in text]

    given = warning(
        shardprof.profile("-s", 4, "-i", 1, "--cpus", min(os.sched_getaffinity(0)), "--threads", 2),
        "--threads",
    )
    assert stored() == [given.removeprefix("warning: ")]
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two threads need two CPUs")
    shardprof.profile("-i", 1, "--threads", 2, "--force", "-L", 1)
    assert stored()
    shardprof.profile("-i", 1, "--threads", 2, "--force")
    assert stored() == []


def test_short_layers_are_led_in_unless_that_could_be_seen(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.Linear(600, 600), nn.ReLU())
    # Threads that wait for a busy CPU would make the layers too long to be warned of at all.
    finished = shardprof.profile("-s", 600, "-b", 1, "-i", 30, "--threads", 1)
    assert not warning(finished, "starting cold")

    shardprof.save_layers(Prints(), Prints(), name="printing")
    flags = ["-M", "printing", "-o", "printing.yml", "--warmup-passes", 2, "-i", 5]
    assert shardprof.profile("-s", 4, *flags).stderr.count("a pass") == 2 * 7


def test_peak_bytes_is_what_a_pass_holds_at_once(shardprof):
    shardprof.save_layers(nn.ReLU(inplace=True), nn.Linear(100, 250_000), Widens())
    shardprof.profile("-s", 100, "-b", 4, "--mode", "individual,range", "-i", 2)

    rows = shardprof.rows()
    assert [row["peak_bytes"] for row in rows.values()] == [0, 4_000_000, 50_000_000]
    assert shardprof.ranges()[1, 3]["peak_bytes"] == pytest.approx(54e6, abs=4e6)
    idle = rows[1]["peak_rss_bytes"]
    assert rows[2]["peak_rss_bytes"] - idle == pytest.approx(105e6, abs=25e6)
    assert rows[3]["peak_rss_bytes"] - idle == pytest.approx(58e6, abs=25e6)
    assert shardprof.results()["runtime"]["resident_bytes"] > idle


def test_the_memory_of_tiny_layers_adds_up(shardprof):
    shardprof.save_layers(*[nn.Linear(64, 64) for _ in range(10)])
    shardprof.profile("-s", 64, "--mode", "individual,range", "-i", 1)

    rows = shardprof.rows().values()
    assert all(row["memory"] * 1e6 >= row["weights_bytes"] for row in rows)
    whole = shardprof.ranges()[1, 10]["memory"]
    assert sum(row["memory"] for row in rows) == pytest.approx(whole, rel=0.25)


def test_several_groups_report_their_drift(shardprof):
    shardprof.save_layers(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    finished = shardprof.profile("-s", 4, "--memory-budget", "1kB")

    groups = [row["group"] for row in shardprof.rows().values()]
    assert [(group["number"], group["reference_layer"]) for group in groups] == [
        (1, 1),
        (2, 1),
        (3, 1),
    ]
    times = [group["reference_time"] for group in groups]
    assert times[0] == shardprof.rows()[1]["time"]
    drift = max(times) / min(times) - 1
    assert f"Drift between 3 groups of workers: {drift:.1%}" in finished.stdout
    assert bool(warning(finished, "drifted")) == (drift > 0.05)

    shardprof.profile("--force")
    assert ["group" in row for row in shardprof.rows().values()] == [False] * 3


def test_chosen_ranges_are_measured_with_the_layers(shardprof):
    shardprof.save_layers(*[nn.Linear(size, size + 1) for size in range(1, 6)])
    shardprof.profile("-s", 1, "--ranges", "2-4,3-5", "--ranges", 4, "-i", 1)

    shapes = {span: (row["shape_in"], row["shape_out"]) for span, row in shardprof.ranges().items()}
    assert shapes == {(2, 4): ([[2]], [[5]]), (3, 5): ([[3]], [[6]]), (4, 4): ([[4]], [[5]])}
    assert "layers 1-5" in shardprof.profile("--ranges", "4-6", status=2).stderr


def test_the_file_says_what_it_was_measured_on_and_with(shardprof):
    shardprof.save_layers(nn.ReLU())
    shardprof.env.update(OMP_PROC_BIND="false", HF_TOKEN="secret")
    shardprof.profile("-s", 4, "--max-time", 0.01, "--memory-budget", "1GB")

    system, settings = shardprof.results()["system"], shardprof.results()["settings"]
    assert system["cores"] == os.cpu_count()
    assert system["cpu_capability"] == torch.backends.cpu.get_cpu_capability()
    assert system["libtorch"] == torch.__version__.split("+")[0]
    assert all(system[key] for key in ("cpu", "memory_bytes", "os", "blas"))
    assert "accelerator" not in system
    assert (settings["iterations"], settings["max_time"]) == ("auto", 0.01)
    assert settings["memory_budget_bytes"] == 10**9
    assert settings["environment"]["OMP_PROC_BIND"] == "false"
    assert "secret" not in shardprof.results_path.read_text()

    shardprof.env["OMP_PROC_BIND"] = "true"
    assert "OMP_PROC_BIND=false" in warning(shardprof.profile("--mode", "range"), "environment")
    assert warning(shardprof.profile("--force"), "environment")  # the range stays
    shardprof.profile("-s", 4, "-o", "other.yml")
    merged = shardprof.run("merge", "results.yml", "other.yml", "-o", "both.yml")
    assert "OMP_PROC_BIND=true} in other.yml" in warning(merged, "environment")
    assert not warning(shardprof.profile("--force", "--mode", "individual,range"), "environment")
    assert shardprof.results()["settings"]["environment"]["OMP_PROC_BIND"] == "true"


@pytest.mark.parametrize("how", ["--cpus", "taskset"])
def test_threads_follow_the_cpus_that_are_allowed(probed, how):
    cpu = max(os.sched_getaffinity(0))
    probed.save_layers(Probe(probed.log, 1))
    probed.env.pop("OMP_NUM_THREADS", None)
    probed.wrapper = ["taskset", "-c", str(cpu)] if how == "taskset" else []
    probed.profile("-s", 4, "-i", 1, *(["--cpus", cpu] if how == "--cpus" else []))

    assert {(seen["threads"], seen["cpu"]) for seen in probed.passes()} == {(1, cpu)}
    settings = probed.results()["settings"]
    assert (settings["threads"], settings["cpus"]) == (1, str(cpu))


def test_a_busy_machine_and_too_many_threads_get_advice(probed):
    cpu = min(os.sched_getaffinity(0))
    probed.save_layers(Naps([0.1]))
    spin = f"import os\nos.sched_setaffinity(0, [{cpu}])\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as other:
        try:
            finished = probed.profile("-s", 4, "--cpus", cpu, "--threads", 2, "-i", 3)
        finally:
            other.kill()
    assert "--cpus" in warning(finished, "busy")
    assert "--threads" in warning(finished, "2 threads")


def test_labels_are_kept_and_never_contradicted(shardprof):
    shardprof.save_layers(nn.ReLU())
    shardprof.profile("-s", 4, "--label", "precision=1.0", "--label", "note=a=b, c")
    (shardprof.folder / "more.yml").write_text("label: {unit: token}")
    assert "unit=token" in shardprof.profile("--config", "more.yml").stdout

    labels = {"precision": "1.0", "note": "a=b, c", "unit": "token"}
    assert shardprof.results()["settings"]["labels"] == labels
    refused = shardprof.profile("--label", "precision=int8", status=1)
    assert "label precision: 1.0 in the file, int8 in this run" in refused.stderr


def test_each_batch_size_gets_a_file(probed):
    probed.save_layers(*probes(probed, 1))
    probed.profile("-s", 5, "-b", "1,4,16", "-i", 1)

    assert not probed.results_path.exists()
    for size in (1, 4, 16):
        results = read_yaml(probed.folder / f"results-b{size}.yml")
        assert (results["batch_size"], results["profile_data"][0]["bytes_in"]) == (size, 20 * size)

    (probed.folder / "results-b4.yml").unlink()
    (probed.folder / "sizes.yml").write_text("{batch_size: [1, 4, 16], iterations: 1}")
    assert probed.profile("-s", 5, "--config", "sizes.yml").stderr.count("already complete") == 2
    assert read_yaml(probed.folder / "results-b4.yml")["batch_size"] == 4


def test_an_interrupted_force_names_the_files_that_it_has_not_reached(probed):
    gate = Gate(probed, call=1)
    probed.save_layers(gate)
    process = probed.start_profile("-s", 5, "-b", "1,4", "--force")
    with gate.held():
        process.send_signal(signal.SIGINT)
        advice = probed.finish(process, 130).stderr
    assert "without --force to resume, and with it for -b 4 -o results-b4.yml" in advice


def test_a_batch_size_that_fails_does_not_stop_the_others(shardprof):
    shardprof.save_layers(nn.Unflatten(0, (2, 2)))
    shardprof.profile("-s", 5, "-b", "3,4", status=1)
    assert read_yaml(shardprof.folder / "results-b3.yml")["failures"]
    assert read_yaml(shardprof.folder / "results-b4.yml")["profile_data"]


def test_csv_has_the_peak_and_the_interval(shardprof):
    shardprof.save_layers(nn.Linear(4, 4))
    shardprof.profile("-s", 4)
    (line,) = csv.DictReader(
        shardprof.run("show", "results.yml", "--format", "csv").stdout.splitlines()
    )
    assert (line["peak_bytes"], line["compute_time"]) == ("128", "")
    assert float(line["ci_high"]) == shardprof.rows()[1]["timing"]["ci_high"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cpus", "8000"], "cannot be used"),
        (["--cpus", "0,8000"], "cannot be used"),
        (["--cpus", "all"], "0-3,8"),
        (["--label", "precision"], "precision=int8"),
        (["--max-time", "0"], "above 0"),
        (["--max-time", "5", "-i", "3"], "excludes"),
        (["--ranges", "4-2"], "1-12"),
        (["-b", "1,,4"], "whole number"),
        (["-b", "1,4", "--inputs", "x.npz"], "one size"),
    ],
)
def test_a_wrong_flag_is_explained(shardprof, flags, words):
    assert words in shardprof.error("profile", "-M", "layers", *flags, status=2)
