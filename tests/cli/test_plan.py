"""Planning from results files."""

import re

import pytest
import yaml

from support.product import ROOT, pipeedge_file, warning
from support.profiles import MB, cuts, row, write_profile, write_yaml

FIVE_FOUR_THREE = [12] * 5 + [15] * 4 + [20] * 3


@pytest.fixture
def profile(shardprof):
    return lambda rows, name="r.yml", **keys: write_profile(shardprof.folder / name, rows, **keys)


def memories(plan):
    return [stage["memory_bytes"] / MB for stage in plan["stages"]]


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("pt", "1,5,6,9,10,12\n"),
        ("balance", "[5,4,3]\n"),
        ("vllm", "VLLM_PP_LAYER_PARTITION=5,4,3\n"),
        ("pipeedge", "- host-0: [1, 5]\n- host-1: [6, 9]\n- host-2: [10, 12]\n"),
    ],
)
def test_each_format_spells_the_same_cut(shardprof, profile, form, expected):
    profile(FIVE_FOUR_THREE)
    assert shardprof.run("plan", "r.yml", "--stages", 3, "--format", form).stdout == expected


def test_the_table_has_each_stage_and_the_totals(shardprof, profile):
    profile([0.3, 0.1, 0.1, 0.1])
    flags = ["--stages", 2, "--memory", "200MB", "--bandwidth", "80Mbps", "--latency", "5ms"]
    lines = [
        " ".join(line.split())
        for line in shardprof.run("plan", "r.yml", *flags).stdout.splitlines()
    ]
    assert re.fullmatch(r"1 host-0 1 part1 part1 300 ms 105 ms \S+ 116 MB 84.0 MB", lines[3])
    assert re.fullmatch(r"2 host-1 2-4 part2 part4 300 ms - \S+ 135 MB 65.0 MB", lines[4])
    assert lines[6].startswith("Bottleneck 300 ms")
    assert lines[7:9] == ["Throughput 26.7 samples/s", "Latency 705 ms"]
    assert lines[9].startswith(
        "Gain 33.3% more throughput than an even split over 2 hosts (400 ms)"
    )


@pytest.mark.parametrize(("spread", "verdict"), [(0.01, "larger than"), (0.2, "within")])
def test_the_gain_is_weighed_against_the_noise(shardprof, profile, spread, verdict):
    def noisy(time):
        return row(time, timing={"samples": [time * (1 - spread), time, time * (1 + spread)]})

    profile([noisy(time) for time in (2.9, 0.3, 1.0, 1.0)])
    assert (
        f"is {verdict} the profile's noise" in shardprof.run("plan", "r.yml", "--stages", 2).stdout
    )


def test_a_tied_weight_counts_once_in_each_stage_that_holds_it(shardprof, profile):
    tied = row(1, shared_weights={"embedding": 8 * MB})
    profile([tied, row(1, peak_bytes=7 * MB), tied, tied])
    assert memories(shardprof.json("plan", "r.yml", "--stages", 1)) == [100 + 24 + 8 + 2]
    assert memories(shardprof.json("plan", "r.yml", "--stages", 2)) == [
        100 + 20 + 8 + 4,
        100 + 12 + 3 + 2,
    ]


def test_a_slow_link_moves_the_cut_to_fewer_bytes(shardprof, profile):
    profile([row(1), row(1, bytes_out=50 * MB), row(0.5, bytes_in=50 * MB), row(1.6)])
    assert cuts(shardprof.json("plan", "r.yml", "--stages", 2)) == [(1, 2), (3, 4)]
    plan = shardprof.json("plan", "r.yml", "--stages", 2, "--bandwidth", "10MB/s")
    assert (cuts(plan), plan["stages"][0]["transfer_s"]) == ([(1, 3), (4, 4)], 0.1)


def test_on_a_gpu_a_stage_copies_only_at_its_ends_and_uses_device_memory(shardprof, profile):
    layer = row(4, compute_time=1, copy_in_time=1, copy_out_time=2, device_weights_bytes=11 * MB)
    profile(
        [layer] * 4,
        settings={"device": "cuda:0"},
        system={"memory_bytes": 10 * MB, "accelerator_memory_bytes": 400 * MB},
        runtime={"resident_bytes": 100 * MB, "device_bytes": 300 * MB},
    )
    plan = shardprof.json("plan", "r.yml", "--stages", 2, "--reserve", 0)
    assert (plan["bottleneck_s"], memories(plan)) == (1 + 2 + 2, [329, 327])
    assert plan["stages"][0]["headroom_bytes"] == 71 * MB


def test_hosts_that_would_gain_nothing_stay_unused(shardprof, profile):
    profile([5, 1, 1, 1])
    finished = shardprof.run("plan", "r.yml", "--stages", 9, "--format", "pt")
    assert finished.stdout == "1,1,2,4\n"
    assert "uses 2 of 9 hosts" in finished.stderr


def test_a_layer_that_fits_nowhere_is_named(shardprof, profile):
    profile([1, row(1, memory=500.0), 1])
    error = shardprof.error("plan", "r.yml", "--stages", 3, "--memory", "200MB")
    assert "layer 2 (part2) needs at least 606 MB of memory, but a host has 200 MB" in error


def test_the_memory_that_is_said_to_be_needed_is_enough(shardprof, profile):
    profile([1] * 6)
    flags = ["plan", "r.yml", "--stages", 2, "--memory"]
    assert "needs 138 MB of memory each, but they have 125 MB" in shardprof.error(*flags, "125MB")
    assert memories(shardprof.json(*flags, "138MB")) == [137, 135]


def test_a_cluster_chooses_hosts_and_their_order(shardprof, profile):
    (shardprof.folder / "lab").mkdir()
    profile([1, 1, 1, 9], "lab/a.yml")
    profile([9, 9, 9, 2], "lab/b.yml")
    profile([50] * 4, "lab/c.yml")
    types = {
        "slow": {"results": "c.yml", "hosts": 2},
        "late": {"results": "b.yml", "hosts": ["x"], "bandwidth": "8Mbps", "latency": "500ms"},
        "early": {"results": "a.yml", "hosts": ["y"], "bandwidth": "1Gbps", "memory": "1GB"},
    }
    write_yaml(shardprof.folder / "lab/cluster.yml", {"types": types})
    plan = shardprof.json("plan", "--cluster", "lab/cluster.yml")
    assert [(stage["host"], stage["type"]) for stage in plan["stages"]] == [
        ("y", "early"),
        ("x", "late"),
    ]
    assert (cuts(plan), plan["latency_s"]) == ([(1, 3), (4, 4)], 3 + 1.5 + 2)
    assert cuts(shardprof.json("plan", "--cluster", "lab/cluster.yml", "--stages", 1)) == [(1, 4)]
    hosts = shardprof.run("plan", "lab/b.yml", "lab/a.yml", "--format", "pipeedge").stdout
    assert yaml.safe_load(hosts) == [{"a": [1, 3]}, {"b": [4, 4]}]


def test_the_example_cluster_works_as_it_stands(shardprof):
    plan = shardprof.json("plan", "--cluster", ROOT / "configs/clusters/example.yml")
    assert {stage["type"] for stage in plan["stages"]} == {"workstation", "board"}
    flags = ["--cluster", ROOT / "configs/clusters/example.yml", "--memory", "1GB"]
    assert warning(shardprof.run("plan", *flags), "--memory has no effect")


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"memroy": "1GB"}, "line 5: unknown key 'memroy'; did you mean memory?"),
        ({"bandwidth": 1000}, "line 5: '1000' is not a bandwidth"),
        ({"memory": 2048}, "line 5: the size 2048 needs a unit"),
        ({"latency": 2}, "line 5: '2' is not a duration"),
        ({"hosts": ["a", "a"]}, "the host a is listed twice"),
        ({"hosts": "a b"}, "hosts must be a list of names"),
        ({"hosts": 0}, "it lists no hosts"),
        ({"results": None}, "results is blank"),
        ({"results": "absent.yml"}, "absent.yml"),
    ],
)
def test_a_mistake_in_a_cluster_file_is_named(shardprof, profile, entry, complaint):
    profile([1, 1])
    write_yaml(
        shardprof.folder / "c.yml", {"types": {"t": {"results": "r.yml", "hosts": 2, **entry}}}
    )
    assert complaint in shardprof.error("plan", "--cluster", "c.yml")


@pytest.mark.parametrize(
    ("rows", "keys", "complaint"),
    [
        ([1, 1], {"batch_size": 4}, "batch size: 8 in r.yml, 4 in other.yml"),
        ([1, 1, 1], {}, "layer count"),
        ([row(1, bytes_out=2), 1], {}, "out of layer 1"),
    ],
)
def test_profiles_of_unlike_layers_are_not_combined(shardprof, profile, rows, keys, complaint):
    profile([1, 1])
    profile(rows, "other.yml", **keys)
    assert complaint in shardprof.error("plan", "r.yml", "other.yml")


def test_a_problem_past_the_exact_size_gets_a_bound_and_says_so(shardprof, profile):
    types = {}
    for number in range(12):
        profile([(1 + number / 7) * (1 + layer % 5) for layer in range(96)], f"{number}.yml")
        types[f"t{number}"] = {"results": f"{number}.yml", "hosts": 3}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    plan = shardprof.json("plan", "--cluster", "c.yml")
    assert not plan["exact"]
    assert plan["lower_bound_s"] <= plan["bottleneck_s"] <= 1.05 * plan["lower_bound_s"]
    assert "too large to search exactly" in shardprof.run("plan", "--cluster", "c.yml").stdout


def test_vllm_plans_between_blocks_and_pays_for_the_ends(shardprof, profile):
    # Embeddings, four blocks in halves, and a head. The free optimum, 4|6, rounds to 1,3 or 2,2.
    structure = [
        {"blocks": 0},
        *[{"blocks": 1}, {"blocks": 0, "mid_block": True}] * 4,
        {"blocks": 0},
    ]
    profile([9, 1, 1, 1, 1, 1, 1, 1, 1, 3], structure=structure)
    flags = ["plan", "r.yml", "--stages", 2]
    assert shardprof.run(*flags, "--format", "pt").stdout == "1,2,3,10\n"
    assert shardprof.run(*flags, "--format", "vllm").stdout.endswith("=1,3\n")
    assert cuts(shardprof.json(*flags, "--cuts-for", "vllm")) == [(1, 3), (4, 10)]
    profile([1, 1, 1, 1, 1, 1, 1, 1, 1, 30], structure=structure)
    assert shardprof.run(*flags, "--format", "vllm").stdout.endswith("=3,1\n")


def test_without_a_recorded_structure_blocks_are_counted_by_name(shardprof, profile):
    names = ["embed", "h.0", "h.0.mlp", "h.1", "h.1.mlp", "h.2", "h.2.mlp", "norm"]
    profile([row(time, name=name) for time, name in zip([1] * 7 + [4], names, strict=True)])
    finished = shardprof.run("plan", "r.yml", "--stages", 2, "--format", "vllm")
    assert finished.stdout.endswith("=2,1\n")
    assert "check that it has 3" in warning(finished, "names")
    assert "modules" in shardprof.error("plan", "r.yml", "--stages", 2, "--format", "device-map")


def test_pipeedges_own_profile_can_be_planned(shardprof):
    flags = ["plan", pipeedge_file("profiler_results.yml"), "--stages", 3]
    plan = shardprof.json(*flags, "--cuts-for", "vllm", "--bandwidth", "1GB/s")
    assert plan["stages"][0]["transfer_s"] == pytest.approx(8 * 197 * 768 * 4 / 1e9)
    finished = shardprof.run(*flags, "--format", "vllm")
    assert sum(map(int, finished.stdout.partition("=")[2].split(","))) == 12
    assert warning(finished, "only a guess")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["r.yml", "--stages", "0"], "whole number from 1"),
        (["r.yml", "--stages", "2", "-b", "4"], "is for PipeEdge's files"),
        (["r.yml", "--stages", "2", "--bandwidth", "1000"], "is not a bandwidth"),
        (["r.yml", "--stages", "2", "--format", "vllm", "--cuts-for", "split-spec"], "contradicts"),
        (["--memory", "2GB"], "needs a results file"),
    ],
)
def test_wrong_usage_exits_with_2(shardprof, profile, flags, advice):
    profile([1, 1])
    assert advice in shardprof.error("plan", *flags, status=2)


def test_a_gpus_stage_overlaps_launching_with_running(shardprof):
    def layer(launch, device):
        alone = max(launch, device) + 1
        return row(alone, compute_time=alone, launch_time=launch, device_time=device)

    def stages(rows, count):
        write_profile(shardprof.results_path, rows, settings={"device": "cuda:0"})
        return shardprof.json("plan", "results.yml", "--stages", count)["stages"]

    # The device has the long layer to get through while the host launches the short ones.
    assert stages([layer(1, 20), *[layer(4, 1)] * 4], 1)[0]["compute_s"] == 21 + 4
    assert stages([*[layer(4, 1)] * 4, layer(1, 20)], 1)[0]["compute_s"] == 16 + 21
    # So the best cut is not the one that evens out the sums.
    halves = stages([layer(1, 20), *[layer(4, 1)] * 10], 2)
    assert [(stage["layer_end"], stage["compute_s"]) for stage in halves] == [(5, 25), (11, 25)]
