"""Results as the inputs of other schedulers."""

import pytest

from support.product import pipeedge_file, read_yaml
from support.profiles import row, write_profile

TYPE = ["convert", "device-types", "board"]
NEW_TYPE = [*TYPE, "-dtm", 2048, "-dtb=1000"]


@pytest.fixture
def profile(shardprof):
    def write(rows=(0.5, 1e-05), **keys):
        write_profile(shardprof.folder / "profiler_results.yml", rows, **keys)

    write()
    return write


def test_a_model_is_added_and_replaced_only_when_asked(shardprof, profile):
    path = shardprof.folder / "models.yml"
    path.write_text("other: {layers: 1, note: 'yes'}\n")
    profile([row(1, shape_in=[[3, 4]], shape_out=[[5, 2], [], [7]]), row(1, memory=1e-05)])
    shardprof.run("convert", "models")
    toy = {"layers": 2, "mem_MB": [10, 1e-05], "parameters_in": 12, "parameters_out": [18, 31250]}
    assert read_yaml(path) == {"other": {"layers": 1, "note": "yes"}, "toy": toy}

    profile([1])
    assert "already exists; -f" in shardprof.error("convert", "models")
    assert read_yaml(path)["toy"] == toy
    shardprof.run("convert", "models", "-f")
    assert (read_yaml(path)["toy"]["layers"], len(read_yaml(path))) == (1, 2)


def test_a_type_gathers_a_profile_per_model_dtype_and_batch_size(shardprof, profile):
    assert "-dtb" in shardprof.error(*TYPE, "-dtm", 2048)
    assert not (shardprof.folder / "device_types.yml").exists()
    shardprof.run(*NEW_TYPE)
    assert "already exists; -f" in shardprof.error(*TYPE)
    profile([3.0, 4.0], batch_size=1)
    shardprof.run(*TYPE)
    profile([row(9, compute_time=5.0), 6.0], batch_size=1)
    shardprof.run(*NEW_TYPE, "-f")
    assert "mem_MB 2048, not 1024" in shardprof.error(*TYPE, "--dev-type-mem", 1024, "-f")

    profiles = [
        {"batch_size": 8, "dtype": "torch.float32", "time_s": [0.5, 1e-05]},
        {"batch_size": 1, "dtype": "torch.float32", "time_s": [5, 6]},
    ]
    assert read_yaml(shardprof.folder / "device_types.yml") == {
        "board": {"bw_Mbps": 1000, "mem_MB": 2048, "model_profiles": {"toy": profiles}}
    }


def test_pipeedges_files_are_extended_and_then_planned(shardprof):
    before = read_yaml(pipeedge_file("device_types.yml"))
    (shardprof.folder / "t.yml").write_text(pipeedge_file("device_types.yml").read_text())
    (shardprof.folder / "devices.yml").write_text("board: [a]")
    results = pipeedge_file("profiler_results.yml")
    shardprof.run(*NEW_TYPE, "-i", results, "-o", "t.yml")
    shardprof.run("convert", "models", "--results-yml", results)

    after = read_yaml(shardprof.folder / "t.yml")
    assert after == {**before, "board": after["board"]}
    total = sum(layer["time"] for layer in read_yaml(results)["profile_data"])
    assert shardprof.json("plan", "-T", "t.yml")["bottleneck_s"] == pytest.approx(total)


def test_a_pipedream_graph_chains_the_layers_behind_an_input(shardprof, profile):
    profile([row(0.0125, bytes_in=7), row(2e-06, name="Input -- 2", bytes_out=40, weights_bytes=0)])
    shardprof.run("convert", "pipedream")
    fields = (
        "forward_compute_time={:.6f}, backward_compute_time=0.000000, "
        "activation_size={:.1f}, parameter_size={:.1f}"
    )
    assert (shardprof.folder / "graph.txt").read_text().splitlines() == [
        "node1 -- Input -- " + fields.format(0, 7, 0),
        "node2 -- part1 -- " + fields.format(12.5, 1e6, 1e7),
        "node3 -- Layer2 Input - 2 -- " + fields.format(0.002, 40, 0),
        "\tnode1 -- node2",
        "\tnode2 -- node3",
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["convert", "models"],
        ["convert", "pipedream"],
        NEW_TYPE,
        ["plan", "profiler_results.yml", "--stages", 2],
    ],
)
def test_an_incomplete_profile_is_refused_with_its_gaps(shardprof, profile, command):
    profile([row(1), row(1, layer=3, complete=False), row(1, layer=7)], layers=7)
    assert "missing: layer 2, layers 4-6; unfinished: layer 3" in shardprof.error(*command)
    assert [path.name for path in shardprof.folder.iterdir()] == ["profiler_results.yml"]


@pytest.mark.usefixtures("profile")
@pytest.mark.parametrize("text", ["toy: [1,", "- a list", "model_name: toy", "a: {bw_Mbps: 1}"])
def test_an_output_of_another_kind_is_left_alone(shardprof, text):
    (shardprof.folder / "models.yml").write_text(text)
    assert "models.yml" in shardprof.error("convert", "models", "-f")
    assert "left as it is" in shardprof.error("convert", "pipedream", "-o", "models.yml")
    assert (shardprof.folder / "models.yml").read_text() == text


@pytest.mark.usefixtures("profile")
def test_the_results_are_not_overwritten(shardprof):
    refusal = shardprof.error("convert", "pipedream", "-o", "./profiler_results.yml", status=2)
    assert "which this command reads" in refusal
    assert read_yaml(shardprof.folder / "profiler_results.yml")["layers"] == 2
