"""Plans for llama.cpp, against its rule for placing layers and against the program itself."""

import contextlib
import copy
import json
import random

import gguf
import numpy as np
import pytest

from gguf_models import Shape, rpc_server, write_model
from support.llama import MEBIBYTE, planned_devices, profile, value_of, write_results
from support.product import Product, error_line, read_yaml, warning
from support.profiles import write_profile, write_yaml

BLOCKS = 12


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("llama"))
    shape = Shape(blocks=BLOCKS, width=128, inner=1024, is_tied=True)
    profile(product, write_model(product.folder / "model.gguf", shape))
    return product.results()


@pytest.fixture
def servers():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(rpc_server()) for _ in range(2)]


def placed_by_rule(flags):
    """The device of each block and of the head, as llama.cpp's `load_tensors` finds it."""
    count = int(value_of(flags, "-ngl"))
    if count == 0:
        return ["cpu"] * (BLOCKS + 1)
    devices = value_of(flags, "--device").split(",")
    ends = np.array(value_of(flags, "-ts").split(","), np.float32).cumsum()
    places = np.arange(count, dtype=np.float32) / np.float32(count)
    found = np.searchsorted(ends / ends[-1], places, side="right")
    return ["cpu"] * (BLOCKS + 1 - count) + [devices[index] for index in found]


def seeded_plans(shardprof, measured, addresses, count):
    for speed in range(1, 5):
        write_results(shardprof.folder / f"cpu{speed}.yml", measured, speed / 1000)
        write_results(shardprof.folder / f"CUDA{speed}.yml", measured, speed / 4000, "CUDA0")
    for seed in range(count):
        draw = random.Random(seed)
        types = {"main": {"results": "cpu4.yml", "hosts": 1, "memory": "1GB"}}
        for number, address in enumerate(addresses):
            is_gpu = draw.random() < 0.4
            types[f"t{number}"] = {
                "results": f"{'CUDA' if is_gpu else 'cpu'}{draw.randint(1, 4)}.yml",
                "hosts": 1,
                "memory": f"{draw.uniform(3, 12)}MB",
                "bandwidth": f"{draw.choice([100, 1000])}Mbps",
            } | ({} if is_gpu else {"rpc": address})
        listed = draw.sample(sorted(types.items()), len(types))
        write_yaml(shardprof.folder / "c.yml", {"types": dict(listed)})
        yield types, shardprof.json("plan", "--cluster", "c.yml", "-c", 256)


def test_the_rule_of_llama_cpp_puts_every_layer_where_200_plans_do(shardprof, measured):
    addresses = [f"127.0.0.1:{port}" for port in (1, 2, 3, 4)]
    cuts = set()
    for types, plan in seeded_plans(shardprof, measured, addresses, 200):
        assert placed_by_rule(plan["flags"]) == planned_devices(plan)
        remote = [s for s in plan["stages"] if "rpc" in types[s["type"]]]
        assert [s["device"] for s in remote] == [f"RPC{n}" for n in range(len(remote))]
        assert value_of(plan["flags"], "--rpc") == ",".join(types[s["type"]]["rpc"] for s in remote)
        assert all(stage["headroom_bytes"] > 0 for stage in plan["stages"])
        ours, default = (one["ttft_s"] + 7 * one["tpot_s"] for one in (plan, plan["baseline"]))
        assert ours <= default * (1 + 1e-9)
        cuts.add(value_of(plan["flags"], "-ts"))
    assert len(cuts) > 50


def test_verify_runs_a_cut_on_servers_of_which_one_was_profiled(shardprof, measured, servers):
    profile(shardprof, measured["settings"]["model_path"], "--rpc", servers[0])
    assert shardprof.results()["settings"]["device"] == "RPC0"
    link = shardprof.results()["runtime"]["llama_cpp"]["device"]
    assert link["latency"] > 0
    assert not link["computes_for_cpu"]
    write_yaml(shardprof.folder / "cpu.yml", measured)
    types = {
        "main": {"results": "cpu.yml", "hosts": 2, "rpc": ["local", servers[1]]},
        "far": {"results": "results.yml", "hosts": 1},
    }
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    verify = ("verify", "--cluster", "c.yml", "--partition", "1,3,4,8,9,14", "--microbatches", 2)
    verdict = shardprof.json(*verify, "--users", 2)
    assert verdict["outputs_match"]
    assert [(p["device"], p.get("host")) for p in verdict["places"]] == [
        ("cpu", None),
        ("RPC0", servers[1]),
        ("RPC1", servers[0]),
    ]
    for predicted, found in zip(
        *(verdict[s]["stages"] for s in ("predicted", "measured")), strict=True
    ):
        assert predicted["kv_cache_bytes"] == found["kv_cache_bytes"] > 0
        assert predicted["weights_bytes"] == found["weights_bytes"]
    assert "every layer on the planned device" in shardprof.run(*verify).stdout
    assert "give its address" in shardprof.error("verify", "cpu.yml", "--stages", 2, status=2)

    with rpc_server() as gone:
        types["main"]["rpc"][1] = gone
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    assert f"answers at {gone}" in shardprof.error(*verify)


def test_a_small_gpu_gets_the_last_layers_that_fit_and_the_cpu_the_first(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured, 0.01)
    write_results(shardprof.folder / "gpu.yml", measured, 0.001, "CUDA1")
    types = {
        "gpu": {"results": "gpu.yml", "hosts": 1, "memory": "9MB"},
        "cpu": {"results": "cpu.yml", "hosts": 1},
    }
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    plan = shardprof.json("plan", "--cluster", "c.yml", "-c", 32)
    count = int(value_of(plan["flags"], "-ngl"))
    assert 0 < plan["stages"][1]["headroom_bytes"] < 1.1e6  # less than a block
    assert plan["tpot_s"] == pytest.approx(0.001 * count + 0.01 * (14 - count))
    finished = shardprof.run("plan", "--cluster", "c.yml", "-c", 32, "--format", "llama.cpp")
    expected = f"-ngl {count} -ts {count} --device CUDA1 -c 32 -np 1 -fa on -t 1 --cache-ram 8192\n"
    assert finished.stdout == expected
    assert "llama.cpp's own default, as we estimate it," in finished.stderr
    assert warning(finished, "lends a GPU")

    alone = ("plan", "gpu.yml", "--format", "llama.cpp", "--memory")
    assert shardprof.run(*alone, "1GB").stdout.startswith("-ngl 13 -ts 13 --device CUDA1 ")
    assert "more memory" in shardprof.error(*alone, "9MB")


def test_a_server_pays_for_its_input_and_its_output_and_the_best_cut_is_found(shardprof, measured):
    write_results(shardprof.folder / "slow.yml", measured, 0.004)
    write_results(shardprof.folder / "fast.yml", measured, 0.001)
    link = {"bandwidth": "1MB/s", "latency": "1ms", "hosts": 1}
    types = {
        "main": {"results": "slow.yml", "hosts": 1},
        "large": {"results": "slow.yml", "rpc": "127.0.0.1:1", "memory": "1GB", **link},
        "small": {"results": "fast.yml", "rpc": "127.0.0.1:2", "memory": "12MB", **link},
    }
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    plan = shardprof.json("plan", "--cluster", "c.yml", "--users", 2, "-c", 32)
    count = int(value_of(plan["flags"], "-ngl"))
    assert value_of(plan["flags"], "--rpc") == "127.0.0.1:2"
    assert value_of(plan["flags"], "-c") == "64"
    compute_s = 0.001 * count + 0.004 * (14 - count)
    # Each token brings its hidden state, and its row of the mask for a whole step of the cache.
    input_s = (4 * 128 + 2 * 256) / 1e6
    assert plan["tpot_s"] == pytest.approx(2 * (compute_s + input_s + 4 * 2048 / 1e6) + 0.002)
    prompt_s = 24 * (compute_s + input_s) + 4 * 2048 / 1e6 + 0.002
    assert plan["ttft_s"] == pytest.approx(2 * prompt_s)
    assert plan["baseline"]["partition"] == "1,1,2,14"


def test_flash_attention_is_chosen_by_the_context(shardprof, measured):
    write_results(
        shardprof.folder / "r.yml",
        measured,
        0.001,
        without_flash=lambda point: 0.2 if point["context"] > 2000 else 1.5,
    )
    plan = ("plan", "r.yml", "--format", "llama.cpp")
    for lengths, best in (
        (("-p", 8, "-c", 32), "on"),
        (("-p", 2, "-n", 4000), "off"),
        (("-p", 2, "-n", 64, "-c", 4000), "off"),
        (("-p", 2, "-n", 64), "on"),
    ):
        assert value_of(shardprof.run(*plan, *lengths).stdout, "-fa") == best
    assert "-fa off" in shardprof.run(*plan, "--flash-attn", "off").stdout


def test_without_a_context_the_flags_have_the_longest_that_fits(shardprof, measured):
    write_results(shardprof.folder / "r.yml", measured, 0.001)
    flags = ("plan", "r.yml", "--stages", 1, "--flash-attn", "on")
    assert value_of(shardprof.json(*flags, "--users", 2)["flags"], "-c") == str(2 * Shape.positions)
    memory = shardprof.json(*flags, "-c", 2048)["stages"][0]["memory_bytes"] + 1000
    tight = shardprof.json(*flags, "--memory", memory)["flags"]
    assert (value_of(tight, "-c"), value_of(tight, "--cache-ram")) == ("2048", "0")
    roomy = shardprof.json(*flags, "-c", 2048, "--memory", memory + 100 * MEBIBYTE)["flags"]
    assert value_of(roomy, "--cache-ram") == "100"


def test_a_longer_context_is_found_where_a_shorter_one_takes_more_memory(shardprof, measured):
    results = copy.deepcopy(measured)
    for buffer in results["profile_data"][1]["compute_buffers"]:
        buffer["bytes"] += 10**9 * (buffer["context"] == 512)
    write_results(shardprof.folder / "r.yml", results, 0.001)
    plan = shardprof.json("plan", "r.yml", "--stages", 1, "-c", 1024, "--memory", "500MB")
    assert plan["max_context"] == Shape.positions


def test_a_plan_keeps_to_the_devices_and_users_that_llama_cpp_takes(shardprof, measured):
    write_results(shardprof.folder / "r.yml", measured, 0.001)
    flags = ("plan", "r.yml", "--stages", 1, "-c", 32)
    assert "at most 256 users" in shardprof.error(*flags, "--users", 257, status=2)
    assert shardprof.json(*flags, "--max-tpot", "1000s")["users"] == 256

    deep = copy.deepcopy(measured)
    first, block, *_, head = deep["profile_data"]
    rows = [first, *[block | {"memory": 1000.0}] * 15, head]
    deep["profile_data"] = [copy.deepcopy(row) | {"layer": n} for n, row in enumerate(rows, 1)]
    write_results(shardprof.folder / "r.yml", deep | {"layers": len(rows)}, 0.001)
    servers = {"hosts": [f"127.0.0.1:{port}" for port in range(1, 16)], "memory": "1.5GB"}
    for memory, status in (("1.5GB", 0), ("500MB", 1)):
        types = {"main": {"hosts": 1, "memory": memory}, "far": servers}
        write_yaml(shardprof.folder / "c.yml", {"types": types})
        shardprof.run("plan", "r.yml", "--cluster", "c.yml", "-c", 32, status=status)


def test_blocks_that_share_a_cache_stay_on_one_device(shardprof, measured):
    structure = [{"blocks": 1} | ({"cache_of": 6} if 8 <= n < 14 else {}) for n in range(1, 15)]
    write_results(shardprof.folder / "cpu.yml", measured | {"structure": structure}, 0.01)
    write_results(shardprof.folder / "gpu.yml", measured | {"structure": structure}, 0.001, "CUDA0")
    gpu = {"results": "gpu.yml", "hosts": 1, "memory": "9MB"}
    types = {"gpu": gpu, "cpu": {"results": "cpu.yml", "hosts": 1}}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    plan = shardprof.json("plan", "--cluster", "c.yml", "-c", 32)
    assert plan["stages"][1]["layer_start"] == 14
    assert plan["baseline"]["tpot_s"] is None
    verify = ("verify", "--cluster", "c.yml", "--partition", "1,9,10,14")
    assert "parts blocks from the cache" in shardprof.error(*verify, status=2)


def test_a_file_whose_metadata_has_changed_is_another_model(shardprof):
    model = write_model(shardprof.folder / "model.gguf", Shape(blocks=1, experts=4))
    profile(shardprof, model)
    reader = gguf.GGUFReader(model, "r+")
    used = reader.get_field("llama.expert_used_count")
    used.parts[used.data[0]][0] = 4
    reader.data.flush()
    assert "hash of the metadata" in error_line(profile(shardprof, model, status=1))
    assert "hash of the metadata" in shardprof.error("verify", "results.yml", "--stages", 1)


def test_the_longest_context_of_a_file_does_not_depend_on_the_quicker_attention(
    shardprof, measured
):
    write_results(shardprof.folder / "on.yml", measured, 0.001)
    write_results(shardprof.folder / "off.yml", measured, 0.001, without_flash=lambda _: 0.2)
    one_host = ("--stages", 1, "--flash-attn", "on", "-c", 2048)
    memory = (
        shardprof.json("plan", "on.yml", *one_host)["stages"][0]["memory_bytes"] + 3.1 * MEBIBYTE
    )
    on, off = shardprof.json("compare", "on.yml", "off.yml", "--memory", int(memory))["files"]
    assert (on["flash_attention"], off["flash_attention"]) == (True, False)
    assert on["max_context"] == off["max_context"] == 2048


def test_each_host_is_reached_as_its_entry_says_and_what_is_unclear_is_named(shardprof, measured):
    write_results(shardprof.folder / "cpu.yml", measured, 0.01)
    write_results(shardprof.folder / "gpu.yml", measured, 0.001, "CUDA0")
    newer = {**measured, "system": {**measured["system"], "llama_cpp": "99999"}}
    write_results(shardprof.folder / "newer.yml", newer, 0.001)

    def plan(other, **main):
        types = {"other": {"hosts": 1, **other}, "main": {"results": "cpu.yml", "hosts": 1, **main}}
        write_yaml(shardprof.folder / "c.yml", {"types": types})
        return ("plan", "--cluster", "c.yml", "--format", "llama.cpp")

    for unnamed in ({}, {"rpc": "unknown"}):
        command = plan({"results": "newer.yml", **unnamed}, rpc="local")
        assert "reaches other-0 through an rpc-server" in shardprof.error(*command, status=2)
        assert shardprof.json(*command[:-2])["flags"] is None
        assert "\nFlags       none yet" in shardprof.run(*command[:-2]).stdout
    finished = shardprof.run(*plan({"results": "newer.yml", "hosts": ["127.0.0.1:7"]}))
    assert value_of(finished.stdout, "--rpc") == "127.0.0.1:7"
    assert "99999" in warning(finished, "another llama.cpp")
    linked = plan({"results": "gpu.yml", "latency": "1ms"})
    assert warning(shardprof.run(*linked), "a link but no address")
    both = plan({"results": "cpu.yml", "rpc": "local"}, rpc="local")
    assert "two CPUs are `local`" in shardprof.error(*both)


def test_results_of_other_runtimes_or_settings_do_not_mix(shardprof, measured):
    write_profile(shardprof.folder / "torch.yml", [0.1] * 4)
    write_yaml(shardprof.folder / "a.yml", measured)
    assert "not of llama.cpp" in shardprof.error(
        "plan", "torch.yml", "--format", "llama.cpp", status=2
    )
    assert "nothing of vllm" in shardprof.error(
        "plan", "a.yml", "--stages", 2, "--format", "vllm", status=2
    )
    other = read_yaml(shardprof.folder / "a.yml")
    other["settings"]["micro_batch"] = 64
    write_yaml(shardprof.folder / "b.yml", other)
    assert "--ubatch-size: 512" in shardprof.error("plan", "a.yml", "b.yml")


@pytest.mark.parametrize(
    ("rpc", "advice"),
    [
        ("a:1", "an address for each host"),
        (["a:1", "a:1"], "listed twice"),
        (["a", "b:1"], "such as 192.168.1.7:50052"),
        (["a:1", "$(b):1"], "not an rpc-server's address"),
    ],
)
def test_a_slip_in_an_address_is_named(shardprof, rpc, advice):
    types = {"t": {"results": "r.yml", "hosts": 2, "rpc": rpc}}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    assert advice in shardprof.error("plan", "--cluster", "c.yml")


def test_a_plan_counts_the_outliers_that_no_layers_median_shows(shardprof, measured):
    """In each pass, one more layer takes twice as long as it usually does."""
    results = copy.deepcopy(measured)
    for row in results["profile_data"]:
        samples = [0.002 if row["layer"] == slow else 0.001 for slow in (2, 3, 4)]
        row["time"], row["timing"]["samples"] = 0.001, samples
        for point in row["points"]:
            point["time"], point["samples"] = 0.001, samples
    (shardprof.folder / "outliers.yml").write_text(json.dumps(results))
    plan = shardprof.json("plan", "outliers.yml", "--stages", 1)
    assert plan["tpot_s"] == pytest.approx(0.001 * (BLOCKS + 3))
    assert plan["ttft_s"] == pytest.approx(0.001 * (BLOCKS + 3))


def test_an_interval_comes_from_the_samples_of_the_attention_that_is_taken(shardprof, measured):
    results = copy.deepcopy(measured)
    for row in results["profile_data"]:
        row["time"], row["timing"]["samples"] = 0.001, [0.001] * 3
        for point in row["points"]:
            samples = [0.0009, 0.001, 0.0011] if "without_flash_attention" in point else [0.001] * 3
            point["time"], point["samples"] = 0.001, samples
    (shardprof.folder / "varying.yml").write_text(json.dumps(results))
    for attention, is_wide in (("on", False), ("off", True)):
        plan = shardprof.json("plan", "varying.yml", "--stages", 1, "--flash-attn", attention)
        for low, high in (plan["ttft_interval_s"], plan["tpot_interval_s"]):
            assert (high > 1.2 * low) == is_wide
