"""Plans for hosts that the user does not have yet."""

import re

import pytest

from support.product import read_yaml
from support.profiles import write_generation_profile, write_profile, write_yaml


@pytest.fixture
def boards(shardprof):
    """Twelve layers, of which a board holds three."""
    write_profile(shardprof.folder / "r.yml", [0.1] * 12)
    board = {"results": "r.yml", "hosts": 2, "memory": "140MB", "bandwidth": "1Gbps"}
    write_yaml(shardprof.folder / "c.yml", {"types": {"board": board}})
    return board


def test_added_hosts_are_those_of_a_type_that_is_like_another(shardprof, boards):
    added = shardprof.json("plan", "--cluster", "c.yml", "--add", "1:board, memory=170 MB")
    assert {s["host"]: s["layer_end"] - s["layer_start"] + 1 for s in added["stages"]} == {
        "board-0": 3,
        "board-1": 3,
        "new-board-0": 6,
    }
    assert added["stages"][0]["transfer_s"] == pytest.approx(0.008)
    like = {"like": "board", "hosts": 1, "memory": "170MB"}
    write_yaml(shardprof.folder / "like.yml", {"types": {"board": boards, "new-board": like}})
    assert shardprof.json("plan", "--cluster", "like.yml") == added

    del boards["results"]
    write_yaml(shardprof.folder / "like.yml", {"types": {"board": boards, "new-board": like}})
    assert shardprof.json("plan", "r.yml", "--cluster", "like.yml") == added


@pytest.mark.usefixtures("boards")
def test_hosts_are_added_to_those_that_stages_counts(shardprof):
    plan = shardprof.json("plan", "r.yml", "--stages", 2, "--add", "2,bandwidth=8Gbps")
    assert sorted(s["type"] for s in plan["stages"]) == ["host", "host", "new-host", "new-host"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("board", "a number of hosts"),
        ("0:board", "a number of hosts"),
        ("2:desk", "one of the types board"),
        ("2:board,memroy=1GB", "memory"),
        ("2:board,memory=8", "needs a unit"),
        ("2:board,8GB", "has no value"),
    ],
)
@pytest.mark.usefixtures("boards")
def test_a_slip_in_what_is_added_is_named(shardprof, text, advice):
    assert advice in shardprof.error("plan", "--cluster", "c.yml", "--add", text, status=2)


def test_a_type_must_be_like_one_above_it(shardprof, boards):
    types = {"board": boards, "big": {"like": "bord", "hosts": 1}}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    assert "a type above this one: board" in shardprof.error("plan", "--cluster", "c.yml")


@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("memory", ["125MB", "140MB", "170MB"])
@pytest.mark.usefixtures("boards")
def test_no_fit_names_the_fewest_hosts_that_do(shardprof, generates, memory):
    if generates:
        write_generation_profile(shardprof.folder / "r.yml", 12)
    plan = ("plan", "r.yml", "--memory", memory, "--stages")
    fewest = int(re.search(r"would do are (\d+)$", shardprof.error(*plan, 1))[1])
    shardprof.run(*plan, fewest)
    shardprof.run(*plan, fewest - 1, status=1)


def test_no_fit_on_a_cluster_says_what_to_allow_or_to_add(shardprof, boards):
    types = {"board": boards, "desk": {**boards, "hosts": 0, "memory": "170MB"}}
    write_yaml(
        shardprof.folder / "c.yml", {"types": {**types, "desk": {**types["desk"], "hosts": 1}}}
    )
    assert shardprof.error("plan", "--cluster", "c.yml", "--stages", 1).endswith("--stages 3")
    types = {"board": {**boards, "hosts": 1}, "desk": {**types["desk"], "hosts": 1}}
    write_yaml(shardprof.folder / "c.yml", {"types": types})
    advice = shardprof.error("plan", "--cluster", "c.yml").split()[-2:]
    assert advice[0] == "--add"
    assert advice[1].startswith("1:")
    shardprof.run("plan", "--cluster", "c.yml", *advice)
    advice = shardprof.error("plan", "--cluster", "c.yml", "--stages", 2).split()[-4:]
    shardprof.run("plan", "--cluster", "c.yml", *advice)
    assert "fewest" not in shardprof.error("plan", "r.yml", "--stages", 2, "--memory", "105MB")


def test_no_plan_puts_a_layer_where_it_could_not_be_measured(shardprof):
    for name, layer in {"a": 2, "b": 3}.items():
        write_profile(shardprof.folder / f"{name}.yml", [0.1] * 4)
        results = read_yaml(shardprof.folder / f"{name}.yml")
        del results["profile_data"][layer - 1]
        failure = {"layer_start": layer, "layer_end": layer, "cause": "large", "too_large": True}
        write_yaml(shardprof.folder / f"{name}.yml", results | {"failures": [failure]})
    error = shardprof.error("plan", "a.yml", "b.yml", "--stages", 1)
    assert "too small to measure it (a for layer 2, b for layer 3)" in error
    assert error.endswith("--stages 2")
    stages = shardprof.json("plan", "a.yml", "b.yml")["stages"]
    assert [(stage["type"], stage["layer_end"]) for stage in stages] == [("b", 2), ("a", 4)]
