"""Hosts with several devices, and the servers' commands, from made-up profiles."""

import json
import re
import shlex
import subprocess

import pytest

from support.product import read_yaml
from support.profiles import (
    MB,
    training_row,
    write_generation_profile,
    write_training_profile,
    write_yaml,
)

GPU = {
    "settings": {"device": "cuda:0", "model_source": "org/toy"},
    "runtime": {"resident_bytes": 0, "device_bytes": 0},
}
REDUCES = [{"kind": "all_reduce", "bytes": 1000, "count": 2}]


def with_shares(path, write, degrees=(2,), reduce_s=None):
    """`write` makes a degree's profile, whose blocks get that part of the weights and cache."""
    shares = []
    for degree in degrees:
        write(degree)
        shares.append(share := read_yaml(path))
        share["settings"] = share.get("settings", {}) | {"tensor_parallel": degree}
        for row in (row for row in share["profile_data"] if row["time"] > 0):
            row["collectives"] = REDUCES
            for key in {"memory", "weights_bytes", "kv_bytes_per_token"} & row.keys():
                row[key] //= degree
        if reduce_s is not None:
            times = {"bytes": 1000, "all_reduce_time": reduce_s, "all_gather_time": 0.0}
            share["runtime"] = share["runtime"] | {"collectives": [times]}
    write(1)
    write_yaml(path, read_yaml(path) | {"shares": json.loads(json.dumps(shares))})


def write_served(shardprof, blocks=8, **settings):
    path = shardprof.folder / "r.yml"
    with_shares(
        path, lambda n: write_generation_profile(path, blocks, 0.001 / n, **GPU), **settings
    )


def write_cluster(shardprof, **types):
    listed = {name: {"results": "r.yml", **keys} for name, keys in types.items()}
    write_yaml(shardprof.folder / "c.yml", {"types": listed})
    return "--cluster", "c.yml"


def commands(shardprof, server, *flags):
    """Each one's variables and flags."""
    text = shardprof.run("plan", *flags, "--format", f"{server}-serve").stdout
    found = []
    for words in filter(None, (shlex.split(line, comments=True) for line in text.splitlines())):
        named = dict(word.split("=") for word in words if "=" in word)
        found.append(
            named | {a: b for a, b in zip(words, [*words[1:], ""], strict=True) if a[:2] == "--"}
        )
    return found


@pytest.mark.parametrize(
    ("reduce_s", "degree", "token_s"), [(1e-4, 2, 8 * 0.0012), (1e-3, 1, 8 * 0.002)]
)
def test_the_degree_is_the_quickest_with_its_all_reduces(shardprof, reduce_s, degree, token_s):
    write_served(shardprof, reduce_s=reduce_s)
    plan = shardprof.json("plan", "r.yml", "--stages", 1)
    assert (plan["tensor_parallel"], plan["tpot_s"]) == (degree, pytest.approx(token_s))


def test_a_stated_rate_stands_in_for_a_measured_all_reduce(shardprof):
    write_served(shardprof, degrees=(4,))
    flags = ("plan", "r.yml", "--stages", 1, "--tensor-parallel")
    assert "has not measured the all-reduce" in shardprof.error(*flags, 4, status=2)
    assert "profile with --tensor-parallel 2" in shardprof.error(*flags, 2, status=2)
    rate = {"hosts": 1, "devices": 4, "interconnect": "15MB/s", "interconnect_latency": "50us"}
    plan = shardprof.json("plan", *write_cluster(shardprof, node=rate), "--tensor-parallel", 4)
    # In a ring, each rank sends three quarters of the 1,000 bytes twice.
    assert plan["tpot_s"] == pytest.approx(8 * (0.0005 + 2 * (50e-6 + 1500 / 15e6)))
    assert plan["stages"][0]["kv_cache_bytes"] == 8 * 250 * 200
    hosts = write_cluster(shardprof, node=rate | {"devices": 2})
    assert "no host has as many" in shardprof.error(
        "plan", *hosts, "--tensor-parallel", 4, status=2
    )


def test_two_nodes_get_ranks_within_and_a_pipeline_between_where_the_model_needs_both(shardprof):
    write_served(shardprof, reduce_s=1e-6)
    node = {"hosts": ["a", "b"], "devices": 2, "memory": "30MB", "bandwidth": "10Gbps"}
    flags = (*write_cluster(shardprof, node=node), "--tensor-parallel", 2)
    first, second = commands(shardprof, "vllm", *flags)
    same = {"VLLM_PP_LAYER_PARTITION": "4,4", "CUDA_VISIBLE_DEVICES": "0,1", "--nnodes": "2"}
    same |= {"--tensor-parallel-size": "2", "--pipeline-parallel-size": "2", "--master-addr": "a"}
    same |= {"--dtype": "float32", "--max-model-len": "200", "--gpu-memory-utilization": "0.92"}
    assert first.items() >= (same | {"--node-rank": "0", "--host": "127.0.0.1"}).items()
    assert second.items() >= (same | {"--node-rank": "1", "--headless": ""}).items()
    notes = shardprof.run("plan", *flags, "--format", "vllm-serve").stderr
    assert "together, is 200 tokens" in notes
    assert "must reach the first" in notes
    assert "for CPUs" not in notes
    shardprof.run("plan", *flags, "--format", "vllm-serve", "--html", "page.html")
    page = (shardprof.folder / "page.html").read_text()
    assert "must reach the first" in page
    assert "shared by 2 devices" in page
    # A page has 16 tokens of 4 blocks, and a request takes 13 pages.
    pages = int(first["--kv-cache-memory-bytes"]) / (16 * 4 * 500)
    assert 0.92 * 30 * MB - 20.6 * MB < pages * 16 * 4 * 500 <= 0.92 * 30 * MB - 20 * MB
    plan = shardprof.json("plan", *flags, "--cuts-for", "vllm")
    assert (pages % 1, plan["kv_capacity_tokens"]) == (0, int(pages / 13 * 200))


def test_a_model_that_fits_in_few_devices_gets_replicas_with_their_own_devices_and_ports(shardprof):
    write_served(shardprof, reduce_s=1e-2)
    flags = write_cluster(shardprof, node={"hosts": ["a", "b"], "devices": 4, "memory": "60MB"})
    found = commands(shardprof, "vllm", *flags)
    assert [(one["CUDA_VISIBLE_DEVICES"], one["--port"]) for one in found] == [
        ("0,1", "8000"),
        ("2,3", "8001"),
    ] * 2
    plan = shardprof.json("plan", *flags, "--cuts-for", "vllm", "--request-rate", "max")
    assert (plan["replicas"], plan["tensor_parallel"]) == (4, 1)
    assert plan["replica_hosts"] == [["a:2", "a:3"], ["b:0", "b:1"], ["b:2", "b:3"]]
    one = shardprof.json(
        "plan",
        "r.yml",
        "--stages",
        2,
        "--tensor-parallel",
        1,
        "--memory",
        "60MB",
        "--cuts-for",
        "vllm",
        "--request-rate",
        "max",
    )
    assert plan["requests_per_s"] == pytest.approx(4 * one["requests_per_s"])
    assert len(commands(shardprof, "vllm", *flags, "--replicas", 2)) == 2
    assert "among 9 replicas" in shardprof.error("plan", *flags, "--replicas", 9, status=2)


def test_every_node_of_a_server_runs_as_many_stages_in_a_row(shardprof):
    large, small = ({"hosts": 1, "devices": n, "memory": f"{m}MB"} for n, m in ((4, 50), (2, 40)))
    flags = write_cluster(shardprof, large=large, small=small)
    flags += ("--replicas", 1, "-c", 1000, "--users", 1)
    write_served(shardprof, blocks=14, degrees=())
    hosts = [
        stage["host"] for stage in shardprof.json("plan", *flags, "--cuts-for", "vllm")["stages"]
    ]
    nodes = [host.partition(":")[0] for host in hosts]
    assert nodes in (sorted(nodes), sorted(nodes, reverse=True))
    assert nodes.count("large-0") == nodes.count("small-0") or len(set(nodes)) == 1


def test_a_plan_that_gives_up_time_per_token_for_its_prompts_says_what_it_gains(shardprof):
    path = shardprof.folder / "r.yml"
    write_generation_profile(path, 8, **GPU)
    results = read_yaml(path)
    results["profile_data"][0]["points"][0]["time"] = 0.45
    write_yaml(path, results)
    flags = ("plan", "r.yml", "--stages", 2, "--cuts-for", "vllm", "-n", 16)
    text = shardprof.run(*flags).stdout
    assert "33.3% less throughput than an even split" in text  # 6 blocks in a stage, against 4
    rates = re.search(r"that is between prompts\D+([\d.]+)\D+([\d.]+) requests/s", text)
    highest = shardprof.json(*flags, "--request-rate", "max")["requests_per_s"]
    assert float(rates[1]) == pytest.approx(highest, rel=0.1)
    assert float(rates[1]) > float(rates[2])


def test_sglang_holds_back_ten_gibibytes_and_shares_its_cache_with_the_windows(shardprof):
    path = shardprof.folder / "r.yml"
    write_generation_profile(path, 4, **GPU)
    results = read_yaml(path)
    for row in results["profile_data"][1:4]:
        row["kv_window"] = 50
    write_yaml(path, results)
    (found,) = commands(shardprof, "sglang", "r.yml", "--stages", 1, "--memory", "80GiB")
    assert (found["--mem-fraction-static"], found["--context-length"]) == ("0.875", "206")
    room = (70 << 30) - 40 * MB
    assert int(found["--max-total-tokens"]) == pytest.approx(room / (1000 + 3 * 800), abs=100)
    plan = shardprof.json(
        "plan", "r.yml", "--stages", 1, "--memory", "80GiB", "--cuts-for", "sglang-serve"
    )
    assert plan["kv_capacity_tokens"] == int(found["--max-total-tokens"])


def test_a_plan_that_leaves_the_server_no_page_for_a_request_is_refused(shardprof):
    write_generation_profile(shardprof.folder / "r.yml", 4, **GPU)
    flags = ("r.yml", "--stages", 1, "--memory", f"{41.15 / 0.92}MB", "--format", "vllm-serve")
    assert "too few for a context of 200" in shardprof.error(
        "plan", *flags, "--max-batch-tokens", 64
    )


def test_the_users_names_stay_text_in_a_shell(shardprof):
    name = "my model's $(touch x)"
    settings = GPU["settings"] | {"model_source": name}
    write_generation_profile(shardprof.folder / "r.yml", 4, **GPU | {"settings": settings})
    flags = write_cluster(shardprof, node={"hosts": ["a;touch y", "b\ntouch z"], "memory": "30MB"})
    text = shardprof.run("plan", *flags, "--format", "vllm-serve").stdout
    script = 'vllm() { printf "%s\\n" "$@"; }\n' + text
    words = subprocess.check_output(
        ["bash", "-c", script], cwd=shardprof.folder, text=True
    ).splitlines()
    assert (words.count(name), words.count("a;touch y")) == (2, 2)
    assert not {"x", "y", "z"} & {path.name for path in shardprof.folder.iterdir()}


def test_training_takes_the_degree_that_fits_and_tells_megatron(shardprof):
    path = shardprof.folder / "r.yml"
    structure = [{"module": f"layers.{index}", "blocks": 1} for index in range(2)]

    def write(degree):
        sizes = {"gradient_bytes": 10 * MB // degree, "optimizer_bytes": 20 * MB // degree}
        rows = [training_row(0.01 / degree, saved=20 * MB // degree, **sizes)] * 2
        write_training_profile(path, rows, structure=structure, **GPU)

    with_shares(path, write, reduce_s=0.001)
    flags = write_cluster(shardprof, node={"hosts": 2, "devices": 4, "memory": "55MB"})
    plan = shardprof.json("plan", *flags, "--global-batch", 64)
    assert (plan["tensor_parallel"], len(plan["stages"]), plan["replicas"]) == (2, 2, 2)
    stage = plan["stages"][0]
    assert (stage["forward_s"], stage["recompute"]) == (pytest.approx(0.005 + 0.002), False)
    assert stage["backward_s"] == pytest.approx(0.01 + 0.002)
    line = shardprof.run("plan", *flags, "--global-batch", 64, "--format", "megatron").stdout
    assert "--tensor-model-parallel-size 2" in line
    refused = shardprof.error(
        "plan", *flags, "--tensor-parallel", 2, "--format", "deepspeed", status=2
    )
    assert "deepspeed has no tensor parallelism" in refused


def test_merging_keeps_the_shares_of_both_files(shardprof):
    for degree in (4, 2):
        write_served(shardprof, degrees=(degree,))
        (shardprof.folder / "r.yml").rename(shardprof.folder / f"{degree}.yml")
    shardprof.run("merge", "4.yml", "2.yml", "-o", "r.yml")
    shares = read_yaml(shardprof.folder / "r.yml")["shares"]
    assert [share["settings"]["tensor_parallel"] for share in shares] == [2, 4]
    assert "not measured" in shardprof.run("show", "r.yml").stdout
