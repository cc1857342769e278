"""Plans that place experts and choose llama.cpp's settings, against llama.cpp's own loads."""

import itertools
import json
import os
import random
import re
import subprocess

import pytest

from gguf_models import Shape, quantise, rpc_server, stand_in_gpus, write_model
from support.llama import (
    MEBIBYTE,
    buffer_bytes,
    gpu_trial,
    log_of_run,
    logged_devices,
    planned_devices,
    profile,
    value_of,
    write_results,
)
from support.product import Product, warning
from support.profiles import write_yaml

BLOCKS = 8
SHAPE = Shape(blocks=BLOCKS, width=128, inner=512, experts=8, vocabulary=512)
REAL_PLANS = int(os.environ.get("SHARDPROF_REAL_PLANS", "12"))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Has the profiles of a model with experts on the CPU and on a stand-in GPU."""
    product = Product(tmp_path_factory.mktemp("experts"))
    product.env |= stand_in_gpus(1024)
    model = write_model(product.folder / "model.gguf", SHAPE)
    found = {}
    for device in ("cpu", "GPU0"):
        profile(product, model, "-d", device, "-p", 1024, "-i", 1)
        found[device] = product.results()
        product.results_path.unlink()
    return found


def write_cluster(shardprof, **types):
    hosts = {name: {"results": f"{name}.yml", "hosts": 1} | own for name, own in types.items()}
    write_yaml(shardprof.folder / "c.yml", {"types": hosts})


def plan_of(shardprof, *flags):
    return shardprof.json("plan", "--cluster", "c.yml", *flags)


def answer_s(one, gen):
    return one["ttft_s"] + (gen - 1) * one["tpot_s"]


def overridden(log):
    return set(re.findall(r"tensor (\S+) .* buffer type overridden to (\S+)", log))


def taken_bytes(log, device):
    return sum(buffer_bytes(log, kind, device) for kind in ("model", "KV", "compute", "output"))


def test_the_trial_finds_how_llama_cpp_works_with_a_device(measured):
    assert "device" not in measured["cpu"]["runtime"]["llama_cpp"]
    device = measured["GPU0"]["runtime"]["llama_cpp"]["device"]
    assert device["computes_for_cpu"] is device["overlaps"] is device["host_buffer"] is True


def test_by_default_the_trial_compares_threads_micro_batches_and_repacking(shardprof):
    model = quantise(write_model(shardprof.folder / "m.gguf", Shape(blocks=2)), "Q4_0")
    shardprof.run("profile", "-M", model, "-o", "results.yml", "-p", 600, "-n", 4, "-i", 1)
    results = shardprof.results()
    tried = results["runtime"]["llama_cpp"]["alternatives"]
    assert [one["micro_batch"] for one in tried if "micro_batch" in one] == [128, 600]
    fewer = {(one["phase"], one["threads"]) for one in tried if "threads" in one}
    half = results["settings"]["threads"] // 2
    assert half == 0 or {("prefill", half), ("decode", half)} <= fewer
    is_repacked = "REPACK model buffer" in log_of_run(model, "")
    assert sum("without_repacking" in one for one in tried) == 2 * is_repacked


def test_seeded_plans_load_as_planned_and_take_their_memory(shardprof, measured):
    model = measured["cpu"]["settings"]["model_path"]
    sizes_tried = [{"phase": "prefill", "micro_batch": n, "factor": 1.1} for n in (128, 1024)]
    tried = {"alternatives": sizes_tried}
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, is_here=True, trial=tried)
    seen = set()
    with rpc_server() as address:
        for seed in range(REAL_PLANS):
            draw = random.Random(seed)
            sizes = {name: draw.randint(6, 30) for name in ("GPU0", "GPU1", "far")}
            for name in sizes:
                is_gpu = name != "far"
                write_results(
                    shardprof.folder / f"{name}.yml",
                    measured["GPU0" if is_gpu else "cpu"],
                    draw.uniform(0.0005, 0.005),
                    name if is_gpu else "cpu",
                    experts=draw.uniform(0.2, 0.8),
                    trial=tried | (gpu_trial(draw.choice([1e8, 1e11])) if is_gpu else {}),
                )
            hosts = {name: {"memory": size * MEBIBYTE} for name, size in sizes.items()}
            hosts["far"] |= {"rpc": address, "bandwidth": "10Gbps"}
            write_cluster(
                shardprof, cpu={}, **dict(draw.sample(sorted(hosts.items()), seed % 3 + 1))
            )
            gpus = stand_in_gpus(sizes["GPU0"], sizes["GPU1"])
            shardprof.env |= gpus
            lengths = ("-p", draw.choice([16, 100, 1000]), "-c", draw.choice([1024, 2048]))
            plan = plan_of(shardprof, *lengths, "-n", 24, "--users", draw.choice([1, 1, 2]))
            assert plan["memory_from"] == "dry run"
            # The GPUs refuse more than their memory. A mapped file would count the devices' share.
            log = log_of_run(model, plan["flags"] + " --load-mode none", gpus)
            assert logged_devices(log) == planned_devices(plan), seed
            for stage in plan["stages"]:
                name = {"cpu": "(?:CPU|GPU_Host)", "RPC0": "RPC0"}.get(
                    stage["device"], stage["device"]
                )
                taken = taken_bytes(log, name)
                assert taken <= stage["memory_bytes"] <= taken + 6 * MEBIBYTE, seed
                assert stage["headroom_bytes"] > 0
                logged = buffer_bytes(log, "model", name)
                assert stage["weights_bytes"] == pytest.approx(logged, abs=0.03 * MEBIBYTE), seed
            if plan["baseline"]["tpot_s"] and plan["flash_attention"]:
                assert answer_s(plan, 24) <= answer_s(plan["baseline"], 24) * (1 + 1e-9), seed
            seen |= {"--n-cpu-moe", "-ot", "--rpc", "-ub"} & set(plan["flags"].split())
    assert len(seen) == 4


def test_the_baseline_is_what_llama_cpp_loads_when_it_is_told_nothing(shardprof, measured):
    model = measured["cpu"]["settings"]["model_path"]
    gpus = stand_in_gpus(1024 + 20)
    shardprof.env |= gpus
    on_gpu = json.loads(json.dumps(measured["GPU0"]))
    on_gpu["system"]["accelerator_memory_bytes"] = (1024 + 20) * MEBIBYTE
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, is_here=True)
    write_results(shardprof.folder / "gpu.yml", on_gpu, 0.001, "GPU0", trial=gpu_trial())
    baseline = shardprof.json("plan", "cpu.yml", "gpu.yml", "-c", 2048)["baseline"]
    assert baseline["from"] == "llama.cpp"
    ours = log_of_run(model, baseline["flags"], gpus)
    own = log_of_run(model, "--device GPU0 -c 2048 --fit-target 1025", gpus)
    assert overridden(ours) == overridden(own) != set()
    assert logged_devices(ours) == logged_devices(own)
    assert not set(baseline["flags"]) & set("\"'\\|()*")


def test_a_plan_is_no_slower_than_any_of_a_grid_and_never_slower_with_more_memory(
    shardprof, measured
):
    """With a prompt too short to be lent a GPU, a placement's time is the sum of its parts'."""
    rows = measured["GPU0"]["profile_data"]
    cache = rows[1]["kv_bytes_per_token"] * 256
    buffer = max(row["compute_buffers"][0]["bytes"] for row in rows[1:])
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, experts=0.6)
    trial = gpu_trial(detour_time=0.0005)
    write_results(shardprof.folder / "gpu.yml", measured["GPU0"], 0.001, "GPU0", trial=trial)
    before_s = 1
    for memory in range(4 * MEBIBYTE, 32 * MEBIBYTE, MEBIBYTE * 3 // 2):
        best_s = 0.01 * (BLOCKS + 2)
        for blocks, with_experts in itertools.combinations_with_replacement(
            range(BLOCKS, -1, -1), 2
        ):
            taken = blocks * (rows[1]["weights_bytes"] + cache) + rows[-1]["weights_bytes"] + buffer
            if taken - (blocks - with_experts) * rows[1]["expert_bytes"] < memory:
                on_gpu = 0.001 * (with_experts + 1) + (blocks - with_experts) * (0.0005 + 0.0005)
                on_cpu = 0.01 * (1 + BLOCKS - blocks) + 0.006 * (blocks - with_experts)
                best_s = min(best_s, on_gpu + on_cpu)
        write_cluster(shardprof, cpu={}, gpu={"memory": memory})
        plan = plan_of(shardprof, "-p", 1, "-n", 200, "-c", 256, "--ubatch-size", 512)
        assert best_s - 0.006 < plan["tpot_s"] <= min(best_s * (1 + 1e-6), before_s * (1 + 1e-9))
        before_s = plan["tpot_s"]


def test_a_slow_device_holds_experts_but_leaves_attention_to_the_quick_one(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.1)
    for name, token_s in (("GPU0", 0.001), ("GPU1", 0.01)):
        write_results(shardprof.folder / f"{name}.yml", measured["GPU0"], token_s, name)
    write_cluster(shardprof, cpu={}, GPU0={"memory": "16MB"}, GPU1={"memory": "1GB"})
    plan = plan_of(shardprof, "-p", 8, "-c", 256)
    _, *devices = plan["stages"]
    (slow,) = (stage for stage in devices if stage["device"] == "GPU1")
    assert slow["layer_start"] == slow["layer_end"]
    assert slow["expert_bytes"] > 3 * measured["cpu"]["profile_data"][1]["expert_bytes"]
    assert "exps=GPU1" in plan["flags"]
    assert plan["tpot_s"] < plan["baseline"]["tpot_s"] - 0.01
    for line in (plan["flags"], '$(echo "$0")'):
        words = subprocess.check_output(["bash", "-c", f"printf '%s ' {line}", plan["flags"]])
        assert words.decode().split() == plan["flags"].split()


def test_a_gpu_computes_the_cpus_part_of_a_prompt_if_copying_is_worth_it(shardprof, measured):
    block = measured["cpu"]["profile_data"][1]
    measured = json.loads(json.dumps(measured))
    for row in (*measured["cpu"]["profile_data"], *measured["GPU0"]["profile_data"]):
        row.pop("experts", None)  # The blocks are whole, or the GPU would take their experts.
    larger = {"alternatives": [{"phase": "prefill", "micro_batch": 1024, "factor": 1}]}
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, trial=larger)
    write_cluster(shardprof, cpu={}, gpu={"memory": "1GB"})

    def plan(bytes_per_s, *flags):
        trial = gpu_trial(bytes_per_s) | larger
        write_results(shardprof.folder / "gpu.yml", measured["GPU0"], 0.001, "GPU0", trial=trial)
        return plan_of(shardprof, "--partition", "1,3,4,10", "-p", 1024, "-c", 1100, *flags)

    quick = plan(1e15, "--ubatch-size", 512)
    assert quick["ttft_s"] == pytest.approx(1024 * (0.01 + 9 * 0.001), rel=1e-3)
    slow, whole = plan(1e6, "--ubatch-size", 512), plan(1e6)
    assert value_of(whole["flags"], "-ub") == "1024"
    # The second micro-batch copies both of the CPU's blocks in again.
    assert slow["ttft_s"] - whole["ttft_s"] == pytest.approx(
        2 * block["weights_bytes"] / 1e6, rel=0.1
    )
    crawling = plan(1e5)
    assert "--no-op-offload" in crawling["flags"]
    assert "--no-op-offload" not in slow["flags"]
    assert "--ubatch-size 2048" in shardprof.error(
        "plan", "--cluster", "c.yml", "-p", 2048, "--ubatch-size", 2048, status=2
    )


def test_gpus_overlap_micro_batches_and_keep_copies_of_the_inputs(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 1e-7)
    write_cluster(shardprof, cpu={"memory": "1GB"}, GPU0={"memory": "1GB"}, GPU1={"memory": "1GB"})
    plans = {}
    for overlaps in (True, False):
        trial = gpu_trial(overlaps=overlaps, detour_time=10)
        for name in ("GPU0", "GPU1"):
            write_results(
                shardprof.folder / f"{name}.yml", measured["GPU0"], 0.001, name, trial=trial
            )
        plans[overlaps] = plan_of(shardprof, "--partition", "1,1,2,6,7,10", "-p", 1024, "-c", 2048)
    assert plans[False]["ttft_s"] == pytest.approx(1024 * 0.009, rel=1e-3)
    assert plans[True]["ttft_s"] == pytest.approx(512 * (2 * 0.005 + 0.004), rel=1e-3)
    with_copies, plain = (plans[key]["stages"][1]["compute_buffer_bytes"] for key in (True, False))
    assert with_copies - plain >= 3 * 512 * 2048 * 2


def test_threads_are_chosen_for_each_phase_and_a_server_gets_its_command(shardprof, measured):
    results = json.loads(json.dumps(measured["cpu"]))
    results["settings"]["threads"] = 8
    tried = [
        {"phase": "decode", "threads": 4, "factor": 0.5},
        {"phase": "prefill", "threads": 4, "factor": 1.8},
        {"phase": "decode", "threads": 16, "factor": 1.2},
        {"phase": "prefill", "threads": 16, "factor": 0.8},
        {"phase": "decode", "without_repacking": True, "factor": 3},
    ]
    write_results(shardprof.folder / "cpu.yml", results, 0.01, trial={"alternatives": tried})
    alone = shardprof.json("plan", "cpu.yml", "--stages", 1, "-p", 10, "-n", 100)
    assert (value_of(alone["flags"], "-t"), value_of(alone["flags"], "-tb")) == ("4", "16")
    assert (alone["ttft_s"], alone["tpot_s"]) == pytest.approx((10 * 0.1 * 0.8, 0.1 * 0.5))
    assert (value_of(alone["baseline"]["flags"], "-t"), alone["baseline"]["tpot_s"]) == (
        "8",
        pytest.approx(0.1),
    )
    write_cluster(shardprof, cpu={"hosts": 2, "rpc": ["local", "10.1.2.3:50052"], "memory": "20MB"})
    asked = ("plan", "--cluster", "c.yml", "-p", 10, "-n", 100, "-c", 256, "--no-dry-run")
    plan = shardprof.json(*asked)
    command = "ggml-rpc-server -H 10.1.2.3 -p 50052 -t 4 -d CPU"
    assert [server["command"] for server in plan["servers"]] == [command]
    assert command in shardprof.run(*asked, "--format", "llama.cpp").stderr
    main, server = (stage["compute_s"] for stage in plan["stages"])
    assert main + server / 3 == pytest.approx(0.1 * 0.5)


def test_verify_runs_the_saved_plan_in_llama_server_in_turns_with_the_default(shardprof, measured):
    shardprof.env |= stand_in_gpus(64, 64)
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, is_here=True)
    for name, token_s in (("GPU0", 0.001), ("GPU1", 0.1)):
        trial = gpu_trial()
        write_results(
            shardprof.folder / f"{name}.yml", measured["GPU0"], token_s, name, trial=trial
        )
    write_cluster(shardprof, cpu={}, GPU0={"memory": "18MB"}, GPU1={"memory": "60MB"})
    plan = plan_of(shardprof, "-p", 40, "-n", 8, "-c", 256)
    assert "--n-cpu-moe" in plan["flags"]
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    verdict = shardprof.json("verify", "--plan", "plan.json", "--microbatches", 2)
    assert verdict["outputs_match"]
    assert verdict["flags"] == plan["flags"]
    assert verdict["baseline"]["flags"] == plan["baseline"]["flags"] != plan["flags"]
    assert len(verdict["baseline"]["measured"]["samples"]["tpot_s"]) == 2
    for stage, found in zip(plan["stages"], verdict["measured"]["stages"], strict=True):
        for key in ("weights_bytes", "kv_cache_bytes", "compute_buffer_bytes"):
            assert stage[key] == pytest.approx(found[key], abs=0.011 * MEBIBYTE)

    shardprof.env |= stand_in_gpus(8, 64)
    error = shardprof.error("verify", "--plan", "plan.json")
    assert "out of memory" in error


def test_a_saved_plans_own_settings_do_not_become_the_defaults(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01)
    plan = shardprof.json("plan", "cpu.yml", "--stages", 1, "-p", 8, "-n", 4, "--flash-attn", "off")
    assert [value_of(one["flags"], "-fa") for one in (plan, plan["baseline"])] == ["off", "on"]
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    # The results name a file that has moved, so the dry runs too must take this one.
    model = ("-M", measured["cpu"]["settings"]["model_path"])
    verdict = shardprof.json("verify", "--plan", "plan.json", *model, "--microbatches", 2)
    assert (verdict["flags"], verdict["baseline"]["flags"]) == (
        plan["flags"],
        plan["baseline"]["flags"],
    )


def test_a_plan_counts_on_no_more_than_a_gpu_has_free(shardprof, measured):
    model = measured["cpu"]["settings"]["model_path"]
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, is_here=True)
    write_results(shardprof.folder / "gpu.yml", measured["GPU0"], 0.001, "GPU0", trial=gpu_trial())
    gpus = stand_in_gpus(16)
    shardprof.env |= gpus
    asked = ("-p", 8, "-c", 256, "--format", "llama.cpp")
    done = shardprof.run("plan", "cpu.yml", "gpu.yml", "--reserve", 0, *asked)
    assert warning(done, "less free than when it was profiled")
    assert 8 * MEBIBYTE < taken_bytes(log_of_run(model, done.stdout, gpus), "GPU0") < 16 * MEBIBYTE
    write_cluster(shardprof, cpu={}, gpu={"memory": "1GB"})
    assert warning(shardprof.run("plan", "--cluster", "c.yml", *asked), "would not load now")


def test_two_small_servers_always_get_a_plan_a_baseline_and_flags_to_paste(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.1, is_here=True)
    for name, token_s in (("quick", 0.001), ("slow", 0.01)):
        write_results(shardprof.folder / f"{name}.yml", measured["cpu"], token_s)
    asked = ("-p", 8, "-n", 200, "-c", 256)
    with rpc_server() as first, rpc_server() as second:
        for size in range(14, 18):
            quick, slow = {"memory": f"{size}MB", "rpc": first}, {"memory": "17MB", "rpc": second}
            write_cluster(shardprof, cpu={}, quick=quick, slow=slow)
            plan = plan_of(shardprof, *asked)
            assert plan["baseline"]["fits"] is not False
            assert min(stage["headroom_bytes"] for stage in plan["stages"]) > 0
        table = shardprof.run("plan", "--cluster", "c.yml", *asked).stdout
    line = re.search(r"^Flags +(.*)", table, re.MULTILINE)[1]
    assert "RPC0[" in line
    pasted = subprocess.check_output(["bash", "-O", "failglob", "-c", f"printf '%s ' {line}"])
    assert pasted.decode().split() == plan["flags"].split()


def test_a_server_with_several_devices_and_an_odd_device_are_named(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured["cpu"], 0.01, is_here=True)
    write_results(shardprof.folder / "far.yml", measured["GPU0"], 0.001, "GPU0")
    variables = [f"{name}={value}" for name, value in stand_in_gpus(64, 64).items()]
    with rpc_server(["env", *variables], "GPU0,GPU1") as address:
        write_cluster(shardprof, cpu={}, far={"rpc": address, "memory": "1GB"})
        assert "offers several devices" in shardprof.error("plan", "--cluster", "c.yml")
    write_results(shardprof.folder / "far.yml", measured["GPU0"], 0.001, "GPU0; echo")
    assert "is not a device of llama.cpp" in shardprof.error("plan", "--cluster", "c.yml")
