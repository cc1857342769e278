"""Joining partial results."""

import pytest
import yaml

from support.product import FIXTURES, read_yaml


def row(layer, *samples, complete=True):
    return {
        "layer": layer,
        "shape_in": [[layer]],
        "shape_out": [[layer + 1]],
        "memory": 1.0,
        "time": samples[0],
        "complete": complete,
        "timing": {"samples": list(samples)},
    }


def part(shardprof, name, *rows, **changes):
    header = {"model_name": "m", "dtype": "torch.float32", "batch_size": 8, "layers": 3}
    results = {**header, "settings": {"threads": 2}, "profile_data": list(rows), **changes}
    (shardprof.folder / name).write_text(yaml.safe_dump(results))
    return name


def merge(shardprof, *parts):
    return shardprof.run("merge", *parts, "-o", "results.yml").stderr


def test_rows_are_joined_in_order_and_failures_that_were_made_good_dropped(shardprof):
    failures = [{"layer_start": n, "layer_end": n, "cause": "no"} for n in (1, 2)]
    late = part(shardprof, "late.yml", row(3, 0.3), failures=failures, board="A")
    early = part(shardprof, "early.yml", row(1, 0.1), owner="B")
    assert merge(shardprof, late, early).count("It is kept, but not used") == 2

    results = shardprof.results()
    assert list(shardprof.samples().items()) == [(1, [0.1]), (3, [0.3])]
    assert (results["failures"], results["board"], results["owner"]) == (failures[1:], "A", "B")


def test_a_row_that_got_further_wins_and_two_measurements_are_named(shardprof):
    first = part(shardprof, "a.yml", row(1, 0.1, complete=False), row(2, 0.2))
    second = part(shardprof, "b.yml", row(1, 0.1, 0.1), row(2, 0.5, 0.5))
    warnings = [line for line in merge(shardprof, first, second).splitlines() if "warning" in line]

    assert shardprof.samples() == {1: [0.1, 0.1], 2: [0.2]}
    assert warnings == [
        "warning: layer 2 is measured twice; keeping 200 ms from a.yml, not 500 ms from b.yml"
    ]


def test_an_output_that_exists_keeps_its_rows(shardprof):
    part(shardprof, "results.yml", row(1, 0.1), row(2, 0.2))
    merge(shardprof, part(shardprof, "a.yml", row(2, 0.9), row(3, 0.3)))
    assert shardprof.samples() == {1: [0.1], 2: [0.2], 3: [0.3]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 4}, "batch size: 8 in a.yml, 4 in c.yml"),
        ({"settings": {"threads": 8}}, "threads: 2 in a.yml, 8 in c.yml"),
        ({"profile_data": [{**row(2, 0.2), "shape_in": [[9]]}]}, "[[2]] in a.yml, [[9]] in c.yml"),
    ],
)
def test_a_conflict_is_named_and_nothing_written(shardprof, changes, message):
    parts = [
        part(shardprof, "a.yml", row(1, 0.1)),
        part(shardprof, "b.yml", settings={}),
        part(shardprof, "c.yml", row(3, 0.3), **changes),
    ]
    assert message in shardprof.error("merge", *parts, "-o", "results.yml")
    assert sorted(path.name for path in shardprof.folder.iterdir()) == parts


def test_a_file_merged_with_itself_is_unchanged(shardprof):
    fixture = FIXTURES / "results-v1.yml"
    assert "warning" not in merge(shardprof, fixture, fixture)
    assert shardprof.results() == read_yaml(fixture) | {"format_version": 2}
