"""What terminals, logs and other programs are shown."""

import contextlib
import csv
import json
import os
import pty

import pytest
import yaml
from torch import nn

from support.product import FIXTURES
from support.profiles import row, write_profile

RESULTS = """
model_name: tiny
dtype: torch.float32
batch_size: 2
layers: 4
profile_data:
- {layer: 1, name: first, shape_in: [[1]], shape_out: [[1]], memory: 2.5, time: 0.03,
   weights_bytes: 2000000, shared_weights: {tied: 2000000}, bytes_out: 1500}
- {layer: 2, name: "=second()", shape_in: [[1]], shape_out: [[1]], memory: 3.0, time: 0.01,
   weights_bytes: 2000000, shared_weights: {tied: 2000000}, bytes_out: 8, complete: false}
failures:
- {layer_start: 3, layer_end: 3, cause: it broke}
"""


def test_the_table_has_name_time_share_memory_and_output(shardprof):
    shardprof.results_path.write_text(RESULTS)
    shardprof.env["LC_ALL"] = "C"
    assert shardprof.run("show", "results.yml").stdout == (
        "tiny: 4 layers, batch 2, torch.float32\n"
        "\n"
        "layer  name            time  share                     memory   output\n"
        "    1  first        30.0 ms  75.0%  ################  2.50 MB  1.50 kB\n"
        "    2  =second()   *10.0 ms  25.0%  #####             3.00 MB      8 B\n"
        "       total of 2   40.0 ms                           3.50 MB\n"
        "\n"
        "* Unfinished: run profile again, without --force, to finish it.\n"
        "Some layers share weights, which the total counts once.\n"
        "Not measured: layers 3-4\n"
        "Failed: layer 3: it broke\n"
    )


def test_ranges_stand_beside_their_summed_layers(shardprof):
    row = "shape_in: [[1]], shape_out: [[1]], weights_bytes: 0, bytes_out: 8"
    tied = "shared_weights: {tied: 1000000}"
    shardprof.results_path.write_text(f"""
        {{model_name: m, dtype: torch.float32, batch_size: 2, layers: 3, profile_data: [
          {{layer: 1, memory: 2, time: 0.5, compute_time: 0.03, {tied}, {row}}},
          {{layer: 2, memory: 3, time: 0.7, compute_time: 0.025, {tied}, {row}}}],
         ranges: [
          {{layer_start: 1, layer_end: 2, memory: 4.1, time: 0.6, compute_time: 0.05, {row}}},
          {{layer_start: 1, layer_end: 3, memory: 9, time: 0.9, compute_time: 0.08, {row}}}]}}
    """)
    assert (
        "range    time  compute   summed   error   memory   summed  error  output"
        "  last layer adds\n"
        "  1-2  600 ms  50.0 ms  55.0 ms  +10.0%  4.10 MB  4.00 MB  -2.4%     8 B\n"
        "  1-3  900 ms  80.0 ms                   9.00 MB                     8 B"
        "         +4.90 MB\n"
    ) in shardprof.run("show", "results.yml").stdout


def test_csv_has_the_figures_and_starts_no_formula(shardprof):
    shardprof.results_path.write_text(RESULTS)
    text = shardprof.run("show", "results.yml", "--format", "csv").stdout
    rows = [(row["name"], row["time"], row["memory"]) for row in csv.DictReader(text.splitlines())]
    assert rows == [("first", "0.03", "2.5"), ("'=second()", "0.01", "3")]


def test_a_run_ends_with_the_table_and_logs_plain_lines(shardprof):
    shardprof.save_layers(nn.ReLU(), nn.Linear(4, 4))
    finished = shardprof.profile("-s", 4, "--mode", "individual,range")

    assert finished.stdout == shardprof.run("show", "results.yml").stdout
    assert "\nlayer 2: " in finished.stderr
    assert "\x1b" not in finished.stderr + finished.stdout
    as_json = shardprof.run("show", "results.yml", "--format", "json").stdout
    assert json.loads(as_json) == json.loads(json.dumps(shardprof.results()))


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_and_colour_unless_no_color_is_set(shardprof, no_color):
    shardprof.save_layers(nn.ReLU())
    shardprof.env.update(TERM="xterm", NO_COLOR=no_color)
    ours, theirs = pty.openpty()
    process = shardprof.start_profile("-s", 4, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # how a terminal reports its end
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    shardprof.finish(process)

    assert b"\r\x1b[K[" in screen
    assert b"ETA" in screen
    assert (b"\x1b[0m" in screen) == (no_color == "")


def csv_of(shardprof, *arguments):
    printed = shardprof.run("show", *arguments, "--format", "csv").stdout
    return list(csv.DictReader(printed.splitlines()))


def test_csv_names_the_run_and_lists_operators_when_asked(shardprof):
    path = FIXTURES / "results-v1-explained.yml"
    results = yaml.safe_load(path.read_text())
    rows = [*results["profile_data"], *results["ranges"]]
    run = [results["model_name"], str(results["batch_size"]), str(results["settings"]["threads"])]
    lines = csv_of(shardprof, path)
    assert [[line[key] for key in ("model_name", "batch_size", "threads")] for line in lines] == [
        run
    ] * len(rows)

    lines = csv_of(shardprof, path, "--ops", "--memory")
    expected = [
        (op["name"], op["self_time"], row["memory_phases"]["after_load"])
        for row in rows
        for op in row.get("ops", [])
    ]
    found = [
        (one["op_name"], float(one["op_self_time"]), int(one["after_load"]))
        for one in lines
        if one["op_name"]
    ]
    assert found == expected != []


def test_the_parts_of_a_model_are_totalled(shardprof):
    names = [
        "embed",
        "encoder.layers.0",
        "encoder.layers.1",
        "encoder.norm",
        "decoder.0",
        "decoder.1",
    ]
    rows = [
        row(2**index, name=f"model.{name}", shared_weights={"w": 10**6})
        for index, name in enumerate(names)
    ]
    write_profile(shardprof.results_path, rows)
    assert shardprof.json("show", "results.yml", "--parts")["parts"] == [
        {"name": "model.encoder", "layers": [2, 3, 4], "time": 14, "memory_bytes": 28 * 10**6},
        {"name": "model.encoder.layers", "layers": [2, 3], "time": 6, "memory_bytes": 19 * 10**6},
        {"name": "model.decoder", "layers": [5, 6], "time": 48, "memory_bytes": 19 * 10**6},
    ]
    assert [line["time"] for line in csv_of(shardprof, "results.yml", "--parts")] == [
        "14",
        "6",
        "48",
    ]
    table = shardprof.run("show", "results.yml", "--parts").stdout
    assert ["model.encoder", "2-4", "14.0", "s", "22.2%", "28.0", "MB"] in map(
        str.split, table.splitlines()
    )
