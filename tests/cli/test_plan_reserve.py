"""A plan leaves some of a device's memory free, unless the user has stated that memory."""

import pytest

from support.profiles import write_generation_profile, write_profile, write_yaml

GIB = 1 << 30


def write_gpu(shardprof, memory_bytes):
    write_generation_profile(
        shardprof.folder / "r.yml",
        8,
        system={"accelerator_memory_bytes": memory_bytes},
        settings={"device": "cuda:0"},
        runtime={"device_bytes": 0},
    )


def usable_bytes(shardprof, *flags):
    (stage,) = shardprof.json("plan", *flags, "--users", 1)["stages"]
    return stage["memory_bytes"] + stage["headroom_bytes"]


@pytest.mark.parametrize(
    ("memory", "flags", "usable"),
    [
        (24, [], 23),
        (2, [], 1.5),
        (24, ["--reserve", "0"], 24),
        (24, ["--reserve", "3GiB"], 21),
        (24, ["--memory", "10GiB"], 10),
        (8, ["--cuts-for", "vllm"], 7),
        (80, ["--cuts-for", "vllm"], 73.6),
        (24, ["--cuts-for", "vllm", "--memory", "10GiB"], 9.2),
        (24, ["--cuts-for", "sglang"], 24 - 3.625),
        (80, ["--cuts-for", "sglang"], 70),
    ],
)
def test_the_memory_that_a_plan_may_use(shardprof, memory, flags, usable):
    write_gpu(shardprof, memory * GIB)
    found = usable_bytes(shardprof, "r.yml", "--stages", 1, *flags)
    assert found == pytest.approx(usable * GIB, abs=2)


def test_the_memory_of_a_fleet_counts_as_detected_until_it_is_edited(shardprof):
    write_gpu(shardprof, 80 * GIB)
    for memory, usable in (("24GiB", 23), ("20GiB", 20)):
        box = {"results": "r.yml", "hosts": 1, "memory": memory, "detected_memory": "24GiB"}
        write_yaml(shardprof.folder / "c.yml", {"types": {"box": box}})
        assert usable_bytes(shardprof, "--cluster", "c.yml") == usable * GIB


def test_the_table_and_the_errors_name_the_reserve(shardprof):
    write_gpu(shardprof, 8 * GIB)
    flags = ["plan", "r.yml", "--stages", 1]
    assert "\nReserve     1.07 GB" in shardprof.run(*flags).stdout
    assert "see --reserve" in shardprof.error(*flags, "--users", 10, "-c", 100_000)
    stated = shardprof.error(*flags, "--memory", "8GB", "--reserve", "1GB", status=2)
    assert "every host's is stated" in stated


def test_the_stages_of_one_machine_share_its_cores_and_its_memory(shardprof):
    def plan(cores, memory_mb, stages):
        system = {"cores": cores, "memory_bytes": memory_mb * 10**6}
        write_profile(shardprof.results_path, [1] * 8, system=system, settings={"threads": 2})
        return ["plan", "results.yml", "--one-machine", "--reserve", 0, "--stages", stages]

    assert len(shardprof.json(*plan(4, 1000, 8))["stages"]) == 2
    assert len(shardprof.json(*plan(8, 1000, 64))["stages"]) == 4
    # Each stage takes 100 MB for its runtime, and the model's weights are 80 MB.
    tight = shardprof.json(*plan(8, 450, 4))["stages"]
    assert len(tight) == 3
    assert sum(stage["memory_bytes"] + stage["headroom_bytes"] for stage in tight) == 450 * 10**6
    assert "fewest" not in shardprof.error(*plan(8, 150, 4))
