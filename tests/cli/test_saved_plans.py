"""`verify --plan` runs the plan that `plan --format json` wrote, and searches for no other."""

import json

import pytest
from torch import nn

from support import decoders
from support.profiles import cuts, write_profile, write_yaml


def save(shardprof, *flags, change=lambda _plan: None):
    plan = shardprof.json("plan", *flags)
    change(plan)
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    return plan


def verify(shardprof, *flags):
    return shardprof.json("verify", "--plan", "plan.json", "--oversubscribe", *flags)


def profile_chain(shardprof, *flags, width=8):
    shardprof.save_layers(*(nn.Linear(width, width) for _ in range(4)))
    shardprof.profile("-s", width, "--threads", 1, *flags)


def test_it_runs_the_saved_stages_on_the_saved_hosts(shardprof):
    profile_chain(shardprof)
    slow = {"results": "results.yml", "hosts": ["a", "b"], "bandwidth": "1Mbps", "latency": "1s"}
    write_yaml(shardprof.folder / "c.yml", {"types": {"slow": slow}})
    plan = save(shardprof, "--cluster", "c.yml")
    (shardprof.folder / "c.yml").unlink()
    assert cuts(plan) == cuts(verify(shardprof, "--microbatches", 2)["predicted"]) == [(1, 4)]

    plan["stages"] = [
        {"host": "b", "layer_start": 1, "layer_end": 3},
        {"host": "a", "layer_start": 4, "layer_end": 4},
    ]
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    shardprof.results_path.rename(shardprof.folder / "moved.yml")
    assert "name their new place" in shardprof.error("verify", "--plan", "plan.json")
    verdict = verify(shardprof, "moved.yml", "--microbatches", 2)
    assert verdict["outputs_match"]
    assert cuts(verdict["measured"]) == [(1, 3), (4, 4)]


def test_it_keeps_the_users_the_groups_and_the_lengths(shardprof):
    decoders.export(shardprof.folder / "layers", "llama")
    shardprof.profile("-p", 8, "-n", 4, "--threads", 1, "-i", 1)
    flags = ["results.yml", "--stages", 2, "-p", 5, "-n", 3, "--users", 3]
    plan = save(shardprof, *flags, change=lambda plan: plan.update(groups=3))
    verdict = verify(shardprof, "--microbatches", 2)
    assert cuts(verdict["predicted"]) == cuts(plan)
    assert verdict["groups"] == 3
    assert [list(map(len, verdict[key])) for key in ("prompt", "tokens")] == [[5] * 3, [3] * 3]
    assert len(verify(shardprof, "--microbatches", 2, "-n", 6)["tokens"][0]) == 6


def test_it_keeps_the_schedule_and_which_stages_recompute(shardprof):
    profile_chain(shardprof, "--train")
    flags = ["--stages", 2, "--replicas", 1, "--schedule", "gpipe", "--microbatches", 3]
    plan = save(shardprof, "results.yml", *flags, "--recompute", "always")
    verdict = verify(shardprof, "--steps", 1)
    assert (verdict["schedule"], verdict["microbatches"]) == ("gpipe", 3)
    assert [s["recompute"] for s in verdict["measured"]["stages"]] == [True] * len(plan["stages"])
    assert verdict["gradients_match"]


def test_a_plan_of_another_model_is_refused(shardprof):
    profile_chain(shardprof)
    save(shardprof, "results.yml", "--stages", 2)
    shardprof.results_path.unlink()
    profile_chain(shardprof, width=16)
    assert "planned for another model" in shardprof.error("verify", "--plan", "plan.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda plan: plan.pop("stages"), "this is not the output of"),
        (lambda plan: plan["stages"][1].update(layer_start=4), "no gap or overlap"),
        (lambda plan: plan["stages"].pop(), "ends at layer 2, but the model has 4"),
        (lambda plan: plan["stages"][1].update(host="host-0"), "two stages on host-0"),
        (lambda plan: plan.pop("made_from"), "name them too"),
    ],
)
def test_a_damaged_plan_is_refused(shardprof, change, words):
    write_profile(shardprof.results_path, [1] * 4)
    save(shardprof, "results.yml", "--stages", 2, change=change)
    finished = shardprof.start("verify", "--plan", "plan.json")
    assert words in finished.communicate()[1]
    assert finished.returncode in {1, 2}
