"""`plan` in place of PipeEdge's sched-pipeline."""

import pytest
import yaml

from support.product import pipeedge_file, warning
from support.profiles import cuts, write_yaml

MEGA = 2**20


@pytest.fixture
def files(shardprof):
    """Four layers of 10 MB that pass on 1 MB of float32 per batch, and two hosts."""

    def write(memory=100, bandwidth=8, dtype="torch.float32", hosts=None, out=4):
        elements = MEGA // 8 // 4
        model = {"layers": 4, "mem_MB": [10] * 4, "parameters_in": elements}
        profile = {"dtype": dtype, "batch_size": 8, "time_s": [0.3, 0.1, 0.1, 0.1]}
        board = {"mem_MB": memory, "bw_Mbps": bandwidth, "model_profiles": {"m": [profile]}}
        for name, content in {
            "models": {"m": {**model, "parameters_out": [elements] * out}},
            "device_types": {"board": board, "idle": {**board, "model_profiles": None}},
            "devices": hosts or {"board": ["a", "b"]},
        }.items():
            write_yaml(shardprof.folder / f"{name}.yml", content)

    return write


@pytest.mark.parametrize(("size", "optimum"), [("base", 1.54876), ("large", 5.04283)])
def test_the_published_tables_give_the_optimum(shardprof, size, optimum):
    paths = [pipeedge_file(f"{name}.yml") for name in ("models", "device_types", "devices")]
    flags = ["-M", paths[0], "-T", paths[1], "-D", paths[2], "-m", f"google/vit-{size}-patch16-224"]
    plan = shardprof.json("plan", *flags)
    assert plan["bottleneck_s"] == pytest.approx(optimum, abs=5e-6)
    assert yaml.safe_load(shardprof.run("plan", *flags).stdout) == [
        {stage["host"]: [stage["layer_start"], stage["layer_end"]]} for stage in plan["stages"]
    ]


def test_it_prints_a_host_list(shardprof, files):
    files(bandwidth=80)
    assert shardprof.run("plan", "-m", "m").stdout == "- a: [1, 1]\n- b: [2, 4]\n"


@pytest.mark.parametrize(
    ("dtype", "seconds"),
    [("float32", 0.25), ("float16", 0.125), ("bfloat16", 0.125), ("int8", 0.0625), ("double", 0.5)],
)
def test_a_transfer_takes_the_size_of_the_dtype(shardprof, files, dtype, seconds):
    files(bandwidth=32, dtype=f"torch.{dtype}")
    plan = shardprof.json("plan", "-m", "m", "-d", f"torch.{dtype}")
    assert [stage["transfer_s"] for stage in plan["stages"]] == [seconds, 0]


def test_memory_must_be_strictly_more_than_weights_and_buffers(shardprof, files):
    files(memory=26)
    assert "no plan fits" in shardprof.error("plan", "-m", "m")
    plan = shardprof.json("plan", "-m", "m", "-i", 1)
    assert [stage["memory_bytes"] / MEGA for stage in plan["stages"]] == [20 + 1 + 3, 20 + 2 + 3]
    assert cuts(shardprof.json("plan", "-m", "m", "--buffers-out", 1)) == [(1, 2), (3, 4)]


def test_a_short_list_of_outputs_repeats_and_a_long_one_is_refused(shardprof, files):
    files(out=1, bandwidth=80)
    assert warning(shardprof.run("plan", "-m", "m"), "repeats")
    files(out=5)
    assert "5 entries for 4 layers" in shardprof.error("plan", "-m", "m")


def test_a_type_without_a_profile_is_skipped_but_an_undefined_one_is_an_error(shardprof, files):
    files(hosts={"idle": ["x"], "board": ["a"]})
    finished = shardprof.run("plan", "-m", "m")
    assert finished.stdout == "- a: [1, 4]\n"
    assert warning(finished, "idle is skipped")
    files(hosts={"bored": ["x"], "board": ["a"]})
    assert "no type bored; it has board" in shardprof.error("plan", "-m", "m")


def test_what_the_files_lack_is_named(shardprof, files):
    assert "there is no models.yml" in shardprof.error("plan")
    files()
    assert "no model n; it has m" in shardprof.error("plan", "-m", "n")
    assert "batch size 4" in shardprof.error("plan", "-m", "m", "-b", 4)
