"""Measuring a few of the layers that do the same, on one host and on several."""

import csv
import io

import pytest
from torch import nn

from support.product import MOCK_LIBRARY, read_yaml, warning
from support.profiles import cuts

QUICK = ("-s", 8, "-b", 2, "-i", 3, "--threads", 1)


def linears(count):
    return [nn.Linear(8, 8) for _ in range(count)]


def sources(rows):
    return {layer: row["same_as"] for layer, row in rows.items() if "same_as" in row}


def test_a_few_of_each_class_are_measured_and_every_view_says_which(shardprof):
    shardprof.save_layers(*linears(10), nn.Linear(8, 3), nn.Linear(3, 8), nn.Linear(8, 8))
    table = shardprof.profile(*QUICK, "--distinct", "--ops", 2).stdout
    rows = shardprof.rows()
    assert sources(rows) == {5: 2, 6: 3, 7: 4, 8: 2, 9: 3, 10: 4, 13: 2}
    for layer, source in sources(rows).items():
        assert rows[layer]["name"] == f"layer{layer}"
        for key in ("time", "memory", "weights_bytes", "flops", "shape_out"):
            assert rows[layer][key] == rows[source][key]
    assert "same as" in table
    assert "Measured: layers 1-4, layers 11-12." in table
    lines = csv.DictReader(
        io.StringIO(shardprof.run("show", "results.yml", "--format", "csv").stdout)
    )
    assert [line["same_as"] for line in lines][3:6] == ["", "2", "3"]
    shardprof.run("show", "results.yml", "--html", "report.html")
    assert "layer 5 (layer5), same as 2" in (shardprof.folder / "report.html").read_text()
    assert cuts(shardprof.json("plan", "results.yml", "--stages", 3))[-1][1] == 13

    shardprof.profile(*QUICK, "-o", "full.yml")
    compared = shardprof.json("compare", "full.yml", "results.yml")["layers"]
    assert [one.get("same_as") for one in compared[3:5]] == [None, {"after": 2}]
    assert "B same as" in shardprof.run("compare", "full.yml", "results.yml").stdout
    shardprof.run("merge", "results.yml", "full.yml", "-o", "merged.yml")
    assert not any(
        "same_as" in row for row in read_yaml(shardprof.folder / "merged.yml")["profile_data"]
    )


def test_a_layer_of_the_same_code_on_another_shape_or_with_another_setting_is_measured(shardprof):
    pools = [nn.AvgPool1d(2) for _ in range(3)]
    shardprof.save_layers(*pools, nn.LeakyReLU(0.1), nn.LeakyReLU(0.2), nn.ReLU(), nn.ReLU())
    shardprof.profile("-s", "4,64", "--distinct")
    assert sources(shardprof.rows()) == {7: 6}


def test_copies_stay_until_all_layers_are_asked_for_and_follow_their_source(shardprof):
    shardprof.save_layers(*linears(6))
    shardprof.profile(*QUICK, "--distinct", "-L", 2)
    assert sources(shardprof.rows()) == {2: 1}
    shardprof.profile(*QUICK, "--distinct")
    before = shardprof.rows()
    assert sources(before) == {4: 2, 5: 3, 6: 2}
    assert "already complete" in shardprof.profile(*QUICK).stderr
    assert shardprof.rows() == before

    shardprof.profile(*QUICK, "--force", "-l", 2, "-L", 2)
    rows = shardprof.rows()
    assert rows[4]["timing"] == rows[2]["timing"] != before[2]["timing"]
    shardprof.profile(*QUICK, "--no-distinct")
    assert not sources(shardprof.rows())
    assert shardprof.rows()[3] == before[3]
    shardprof.profile(*QUICK, "--force", "--distinct")
    assert sources(shardprof.rows()).keys() == {4, 5, 6}


@pytest.mark.parametrize(("setting", "copies"), [("distinct: true", 1), ("no_distinct: true", 0)])
def test_a_config_file_takes_either_flag(shardprof, setting, copies):
    shardprof.save_layers(*linears(2))
    (shardprof.folder / "sweep.yml").write_text(setting)
    shardprof.profile(*QUICK, "--config", "sweep.yml")
    assert len(sources(shardprof.rows())) == copies


def test_a_fleet_sends_and_measures_only_the_few(ranks, probed):
    probed.save_layers(*(nn.Linear(4, 4) for _ in range(20)), nn.ReLU())
    ranks.fleet("--type", "x", "--distinct")
    rows = ranks.rows("x")
    assert sources(rows).keys() == set(range(5, 21))
    theirs = {layer for layer, row in rows.items() if row.get("measured_on") == "b"}
    assert theirs
    received = {path.name for path in ranks.home("b").glob("cache/shardprof/*/layers/*.pt")}
    assert received == {f"layer{layer}.pt" for layer in {1, *theirs}}


def test_a_host_that_is_too_small_for_a_layer_says_so_and_is_planned_around(ranks, probed):
    (probed.folder / "mock").mkdir()
    probed.env.update(MOCK_FOLDER=str(probed.folder / "mock"), MOCK_BYTES=str(30 * 10**6))
    probed.save_layers(nn.Linear(4, 4096), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4))
    ranks.flags["b"] = ["-d", "mock:0", "--load-library", MOCK_LIBRARY]
    finished = ranks.fleet("--type", "a=large", "--type", "b=small")
    assert warning(finished, "small is too small for layer 2")
    assert list(ranks.rows("small")) == [1, 3, 4]
    assert not list(ranks.home("b").glob("cache/shardprof/*/layers/layer2.pt"))

    # However much memory it is said to have, nothing tells how fast it would be.
    more = ("--add", "4:small,memory=1TB")
    stages = probed.json("plan", "--cluster", "out/cluster.yml", *more)["stages"]
    assert [s["type"] for s in stages if s["layer_start"] <= 2 <= s["layer_end"]] == ["large"]
