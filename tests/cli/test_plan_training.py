"""Planning steps of training, from made-up figures."""

import json
import re
import shlex
import tomllib

import pytest

from support.profiles import (
    MB,
    cuts,
    training_row,
    write_profile,
    write_training_profile,
    write_yaml,
)


@pytest.fixture
def four(shardprof):
    """Four layers of 1 s forward and 2 s backward."""
    write_training_profile(shardprof.results_path, [1.0] * 4)
    return shardprof


def plan_of(shardprof, *flags):
    return shardprof.json("plan", "results.yml", "--train", *flags)


@pytest.mark.parametrize(("schedule", "held"), [("1f1b", [4, 3, 2, 1]), ("gpipe", [8] * 4)])
def test_a_step_has_its_bubble_and_early_stages_hold_more(four, schedule, held):
    plan = plan_of(four, "--stages", 4, "--microbatches", 8, "--schedule", schedule)
    assert plan["step_s"] == plan["lower_bound_s"] == (8 + 3) * 3
    assert plan["samples_per_s"] == pytest.approx(8 * 8 / 33)
    assert plan["exact"]
    assert [stage["saved_bytes"] // (20 * MB) for stage in plan["stages"]] == held
    # The runtime, the layer with its state, four queues, and each microbatch with its output.
    assert plan["stages"][1]["memory_bytes"] == (100 + 40 + 8 + 21 * held[1]) * MB


def test_gradients_cross_the_links_backwards(shardprof):
    rows = [training_row(1.0, gradient_out_bytes=3 * MB), 1.0]
    write_training_profile(shardprof.results_path, rows)
    flags = ["--stages", 2, "--microbatches", 4, "--schedule", "gpipe", "--bandwidth", "10MB/s"]
    assert plan_of(shardprof, *flags)["step_s"] == pytest.approx(5 * 3 + 0.1 + 0.3)


def test_only_the_stages_that_would_not_fit_recompute(shardprof):
    write_training_profile(shardprof.results_path, [1.0] * 4)
    flags = ["--stages", 4, "--microbatches", 8, "--memory", "200MB"]
    plan = plan_of(shardprof, *flags)
    assert [stage["recompute"] for stage in plan["stages"]] == [True, True, False, False]
    assert [stage["backward_s"] for stage in plan["stages"]] == [3, 3, 2, 2]
    assert all(
        stage["recompute"]
        for stage in plan_of(shardprof, *flags, "--recompute", "always")["stages"]
    )
    assert "--recompute auto" in shardprof.error(
        "plan", "results.yml", *flags, "--recompute", "never"
    )


def test_a_tied_weight_on_two_stages_costs_its_exchange_and_on_one_counts_once(shardprof):
    tied = training_row(
        1.0, optimizer=4.0, shared_weights={"w": 10 * MB}, shared_gradients={"w": 10 * MB}
    )
    write_training_profile(shardprof.results_path, [tied, tied])
    flags = ["--microbatches", 4, "--schedule", "gpipe", "--bandwidth", "10MB/s"]
    assert plan_of(shardprof, "--stages", 2, *flags)["step_s"] == pytest.approx(15 + 0.2 + 1 + 4)
    (alone,) = plan_of(shardprof, "--stages", 1, *flags)["stages"]
    assert (alone["optimizer_s"], alone["gradient_bytes"], alone["optimizer_bytes"]) == (
        4,
        10 * MB,
        20 * MB,
    )


def test_spare_hosts_replicate_the_pipeline_and_the_all_reduce_counts(shardprof):
    write_training_profile(shardprof.results_path, [1.0, 1.0])
    flags = ["--stages", 7, "--microbatches", 4, "--schedule", "gpipe", "--bandwidth", "10MB/s"]
    plan = plan_of(shardprof, *flags)
    assert (plan["replicas"], plan["global_batch"]) == (3, 3 * 4 * 8)
    assert plan["step_s"] == pytest.approx(15 + 0.2 + 2 * (2 / 3) * 1)
    hosts = [stage["host"] for stage in plan["stages"]]
    assert len({*hosts, *plan["replica_hosts"][0], *plan["replica_hosts"][1]}) == 6
    assert plan_of(shardprof, *flags, "--replicas", 1)["step_s"] == pytest.approx(15.2)


def test_a_global_batch_chooses_the_microbatch_size_and_the_replicas(shardprof):
    for size, seconds in ((1, 1.0), (2, 1.2), (4, 2.0), (5, 0.1)):
        write_training_profile(shardprof.folder / f"b{size}.yml", [seconds] * 2, batch_size=size)
    command = ["plan", "b1.yml", "b2.yml", "b4.yml", "b5.yml", "--stages", 2, "--global-batch", 8]
    finished = shardprof.run(*command, "--replicas", 1, "--format", "json")
    plan = json.loads(finished.stdout)
    assert (plan["batch_size"], plan["microbatches"], plan["replicas"]) == (2, 4, 1)
    assert plan["step_s"] == pytest.approx(5 * 3.6)
    assert "at batch 5, a global batch of 8 cannot be divided" in finished.stderr
    plan = shardprof.json(*command)
    assert (plan["batch_size"], plan["microbatches"], plan["replicas"]) == (4, 1, 2)
    assert "--global-batch" in shardprof.error(*command[:-2])


def test_a_partition_of_ones_own_gets_hosts_for_its_replicas_and_one_batch_size(four):
    own = ("--partition", "1,1,2,4")
    plan = plan_of(four, *own, "--replicas", 2)
    assert len({*(stage["host"] for stage in plan["stages"]), *plan["replica_hosts"][0]}) == 4
    assert re.search(r" -\d+ MB", four.run("plan", "results.yml", *own, "--memory", "110MB").stdout)
    write_training_profile(four.folder / "other.yml", [1.0] * 4, batch_size=4)
    both = ("plan", "results.yml", "other.yml", *own, "--global-batch", 64)
    assert "one batch size" in four.error(*both, status=2)


def test_the_table_and_the_report_draw_the_schedule(four):
    flags = ["--stages", 2, "--microbatches", 2]
    table = four.run("plan", "results.yml", *flags).stdout
    assert "    1  " + "f" * 16 + "." * 16 + "B" * 16 + "." * 8 + "B" * 16 in table
    assert "    2  " + "." * 8 + ("f" * 8 + "B" * 16) * 2 + "." * 16 in table
    assert "Search      exact" in table
    (four.folder / "plan.json").write_text(json.dumps(plan_of(four, *flags)))
    four.run("show", "results.yml", "--html", "page.html", "--plan", "plan.json")
    page = (four.folder / "page.html").read_text()
    assert "1F1B with 2 microbatches of 8. A step takes 18.0 s." in page
    assert "<title>stage 2, backward 2: 4.00 s</title>" in page


def test_a_model_that_cannot_fit_is_told_what_would(four):
    flags = ["--stages", 2, "--microbatches", 64, "--schedule", "gpipe", "--memory", "240MB"]
    line = four.error("plan", "results.yml", *flags)
    assert "--schedule 1f1b" in line
    assert plan_of(four, *flags, "--schedule", "1f1b")["stages"]
    more = float(line.partition("It would fit with ")[2].partition(" MB more")[0])
    assert plan_of(four, *flags, "--memory", f"{240 + more}MB")["stages"]
    four.run("plan", "results.yml", *flags, "--memory", f"{240 + 0.97 * more}MB", status=1)
    line = four.error("plan", "results.yml", "--stages", 2, "--memory", "180MB")
    assert "--optimizer sgd" in line
    assert "hosts that would do are 4" in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stages", 4, "--microbatches", 3], "at least as many microbatches as stages"),
        (["--stages", 2, "--optimizer", "sgd"], "profile with --optimizer sgd"),
        (["--stages", 2, "--global-batch", 12], "cannot be divided"),
        (["--stages", 2, "--replicas", 3], "3 replicas need"),
        (["--stages", 2, "--format", "vllm"], "are of training"),
        (["--stages", 2, "--format", "megatron", "--schedule", "gpipe"], "no GPipe"),
        (["--stages", 2, "--format", "deepspeed", "--schedule", "gpipe"], "no GPipe"),
        (["--stages", 2, "-p", 4], "are of training"),
        (["--stages", 2, "--emit", "out"], "are of training"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(four, flags, words):
    assert words in four.error("plan", "results.yml", *flags, status=2)


@pytest.mark.parametrize("flags", [["--train"], ["--microbatches", 4], ["--format", "deepspeed"]])
def test_results_without_training_figures_are_refused(shardprof, flags):
    write_profile(shardprof.results_path, [1.0, 1.0])
    assert "profile with --train" in shardprof.error(
        "plan", "results.yml", "--stages", 2, *flags, status=2
    )


@pytest.mark.parametrize("key", ["training", "gradient_bytes", "saved_bytes", "optimizer_bytes"])
def test_a_file_that_has_lost_a_figure_is_refused(four, key):
    results = four.results()
    del (results if key == "training" else results["profile_data"][1])[key]
    write_yaml(four.results_path, results)
    assert key in four.error("plan", "results.yml", "--stages", 2)


def write_decoder(shardprof, names, times):
    structure = [
        {"module": name, "blocks": int(name[-1].isdigit()), "holds": [name]} for name in names
    ]
    write_training_profile(shardprof.results_path, times, structure=structure)
    return ["plan", "results.yml", "--stages", 3, "--microbatches", 6, "--runtime-memory", "1MB"]


def test_the_formats_give_each_consumer_its_layout(shardprof):
    names = ["model.embed", *(f"model.layers.{i}" for i in range(5)), "model.norm", "head"]
    plan = write_decoder(shardprof, names, [0.8, 1.0, 1.0, 1.0, 1.0, 1.0, 0.1, 2.5])
    assert cuts(shardprof.json(*plan, "--cuts-for", "megatron")) == [(1, 3), (4, 6), (7, 8)]
    assert shlex.split(shardprof.run(*plan, "--format", "megatron").stdout) == [
        *("--pipeline-model-parallel-layout", "Et*2|t*3|L", "--pipeline-model-parallel-size", "3"),
        *("--micro-batch-size", "8", "--global-batch-size", "48"),
    ]
    assert "a global batch of 48; give" in shardprof.run(*plan, "--format", "megatron").stderr
    assert tomllib.loads(shardprof.run(*plan, "--format", "torchtitan").stdout) == {
        "pipeline_parallel_module_fqns_per_model_part": [
            ["tok_embeddings", "layers.0", "layers.1"],
            ["layers.2", "layers.3", "layers.4"],
            ["norm", "lm_head", "output"],
        ]
    }
    assert json.loads(shardprof.run(*plan, "--format", "deepspeed").stdout) == [0, 3, 6, 8]
    finished = shardprof.run(*plan, "--format", "megatron", "--memory", "200MB")
    assert "--recompute-granularity full" in finished.stdout


def test_torchtitan_is_refused_a_pipeline_with_tied_weights(shardprof):
    plan = write_decoder(shardprof, ["embed", "blocks.0", "blocks.1", "out"], [1.0] * 4)
    results = shardprof.results()
    for end in (0, -1):
        results["profile_data"][end]["shared_gradients"] = {"embed.weight": MB}
    write_yaml(shardprof.results_path, results)
    assert "tied weights, such as embed.weight" in shardprof.error(*plan, "--format", "torchtitan")
    shardprof.run(*plan, "--format", "megatron")


def test_torchtitan_gets_a_models_own_names_where_it_can_take_them(shardprof):
    plan = write_decoder(shardprof, ["embed", "blocks.0", "blocks.1", "out"], [0.1, 1.0, 1.0, 1.0])
    parts = tomllib.loads(shardprof.run(*plan, "--format", "torchtitan").stdout)
    assert parts["pipeline_parallel_module_fqns_per_model_part"] == [
        ["embed", "blocks.0"],
        ["blocks.1"],
        ["out"],
    ]


def test_idle_hosts_and_remedies_are_explained_as_they_are(four):
    flags = ["--stages", 4, "--global-batch", 16, "--replicas", 1]
    assert "1F1B needs a microbatch" in four.run("plan", "results.yml", *flags).stderr
    assert "with --global-batch it" in four.run("plan", "results.yml", "--stages", 6).stderr
    assert "--global-batch 32" in four.error("plan", "results.yml", *flags, "--memory", "180MB")
    assert plan_of(four, *flags, "--memory", "180MB", "--global-batch", 32)["stages"]


def test_on_one_machine_the_exact_plan_is_the_best_of_any_number_of_stages(shardprof):
    factors = [{"stages": count, "factor": factor} for count, factor in ((2, 1.4), (4, 3.2))]
    write_training_profile(shardprof.results_path, [training_row(1.0, factors=factors)] * 8)
    flags = ["--microbatches", 16, "--one-machine", "--stages"]
    plans = [plan_of(shardprof, *flags, count) for count in (1, 2, 3, 4)]
    steps = [plan["step_s"] for plan in plans]
    assert all(plan["exact"] for plan in plans)
    assert steps == sorted(steps, reverse=True)
    # Each of two stages has four layers of 3 s, and 16 microbatches and the bubble take 17 turns.
    assert steps[1] == pytest.approx(17 * 4 * 3 * 1.4)
