"""Planning several stages for each host, from made-up figures."""

import json
import shlex
import tomllib
from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from support.profiles import MB, cuts, write_training_profile, write_yaml

PLAN = ("plan", "results.yml", "--schedule", "interleaved")


def write_blocks(shardprof, forwards_s):
    structure = [{"module": f"layers.{i}", "blocks": 1} for i in range(len(forwards_s))]
    write_training_profile(shardprof.results_path, forwards_s, structure=structure)


def passes_in_pytorch(hosts, each, microbatches, host):
    schedule = SimpleNamespace(
        n_local_stages=each,
        microbatches_per_round=hosts,
        pp_group_size=hosts,
        _n_microbatches=microbatches,
    )
    passes = ScheduleInterleaved1F1B._calculate_single_rank_operations(schedule, host)
    return [
        (one.stage_index, one.computation_type.name == "FORWARD", one.microbatch_index)
        for one in passes
        if one is not None
    ]


@pytest.mark.parametrize(("hosts", "each", "microbatches"), [(2, 2, 2), (2, 3, 8), (4, 2, 12)])
def test_the_passes_come_in_pytorchs_order_and_leave_megatrons_bubble(
    shardprof, hosts, each, microbatches
):
    write_blocks(shardprof, [1.0] * hosts * each)
    flags = ("--stages", hosts, "--stages-per-host", each, "--microbatches", microbatches)
    plan = shardprof.json(*PLAN, *flags)
    assert plan["step_s"] == 3 * (microbatches * each + hosts - 1)
    assert [stage["rank"] for stage in plan["stages"]] == list(range(hosts)) * each
    assert plan["exact"]

    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    shardprof.run("show", "results.yml", "--html", "page.html", "--plan", "plan.json")
    page = (shardprof.folder / "page.html").read_text()
    for host in range(hosts):
        passes = passes_in_pytorch(hosts, each, microbatches, host)
        places = [
            page.index(f"stage {stage + 1}, {'forward' if forward else 'backward'} {item + 1}:")
            for stage, forward, item in passes
        ]
        assert places == sorted(places)
        held = [sum(1 if one[1] else -1 for one in passes[:end]) for end in range(len(passes))]
        # Each microbatch leaves 20 MB and its output. The last stage has no output, nor its queues.
        if host < hosts - 1:
            queues = 8 * each - (2 if host == 0 else 0)
            expected = 100 + 40 * each + queues + 21 * max(held)
            assert plan["stages"][host]["memory_bytes"] == expected * MB


def test_a_host_that_would_not_fit_recomputes_and_else_the_error_offers_1f1b(shardprof):
    write_blocks(shardprof, [1.0] * 4)
    flags = ("--stages", 2, "--memory", "280MB")
    stages = shardprof.json(*PLAN, *flags)["stages"]
    assert [stage["recompute"] for stage in stages] == [True, False, True, False]
    assert "--schedule 1f1b" in shardprof.error(*PLAN, *flags, "--recompute", "never")


def test_a_slower_host_gets_fewer_layers_among_too_many_plans_to_try(shardprof):
    write_blocks(shardprof, [1.0] * 60)
    write_training_profile(shardprof.folder / "slow.yml", [2.0] * 60)
    types = {"slow": {"results": "slow.yml", "hosts": 2}, "fast": {"hosts": 2}}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    plan = shardprof.json(*PLAN, "--cluster", "c.yml", "--microbatches", 16)
    # Stages of 10 and of 5 layers all take 30 s, which gives the bubble of equal stages.
    assert plan["lower_bound_s"] <= plan["step_s"] <= 30 * (16 * 2 + 3)
    assert not plan["exact"]


def test_megatron_and_torchtitan_get_every_stage_and_the_number_of_hosts(shardprof):
    write_blocks(shardprof, [1.0] * 8)
    flags = (*PLAN, "--stages", 2, "--runtime-memory", "100MB", "--format")
    ranges = cuts(shardprof.json(*flags[:-1]))
    words = shlex.split(shardprof.run(*flags, "megatron").stdout)
    assert (words[1].count("|"), words[2:4]) == (3, ["--pipeline-model-parallel-size", "2"])
    titan = tomllib.loads(shardprof.run(*flags, "torchtitan").stdout)
    parts = titan.pop("pipeline_parallel_module_fqns_per_model_part")
    assert [sum("layers." in name for name in part) for part in parts] == [
        last - first + 1 for first, last in ranges
    ]
    assert titan == {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "Interleaved1F1B"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stages", 1], "at least 2 hosts"),
        (["--stages", 2, "--stages-per-host", 3], "can be cut into 4"),
        (["--stages", 2, "--microbatches", 3], "a multiple of the hosts"),
        (["--stages", 2, "--format", "deepspeed"], "DeepSpeed has no interleaved"),
        (["--stages", 2, "--format", "split-spec"], "pipeline_stages"),
        (["--partition", "1,1,2,2,3,4"], "each host is to have 2"),
        (["--stages", 2, "--schedule", "gpipe", "--stages-per-host", 2], "needs --schedule"),
    ],
)
def test_what_cannot_be_interleaved_is_refused(shardprof, flags, cause):
    write_blocks(shardprof, [1.0] * 4)
    assert cause in shardprof.error(*PLAN, *flags, status=2)


def test_the_hosts_follow_the_microbatches_and_the_replicas(shardprof):
    write_blocks(shardprof, [1.0] * 12)
    plan = shardprof.json(*PLAN, "--stages", 6, "--replicas", 2)
    assert (len(plan["stages"]), plan["microbatches"]) == (6, 12)
    flags = ("--stages", 3, "--microbatches", 8)
    assert len(shardprof.json(*PLAN, *flags)["stages"]) == 4
    assert "more memory" in shardprof.error(*PLAN, *flags, "--memory", "110MB")
