"""Writing a sweep's trace and timeline, and analysing traces."""

import gzip
import json
import random

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function

from support.layers import Nap
from support.product import error_line, warning


def span(name, start, length, **keys):
    return {"ph": "X", "name": name, "ts": start, "dur": length, "pid": 1, "tid": 1, **keys}


def totals(shardprof, text, name="trace.json"):
    (shardprof.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return {op["name"]: op for op in shardprof.json("trace", name)["ops"]}


def times(operators):
    return {
        name: (op["calls"], op["cpu_time_us"], op["self_cpu_time_us"])
        for name, op in operators.items()
    }


@pytest.mark.parametrize("with_stack", [False, True])
def test_totals_match_pytorchs_key_averages(shardprof, with_stack):
    model = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.TransformerEncoderLayer(16, 2, 32))
    with profile(record_shapes=True, with_stack=with_stack) as profiler:
        for _ in range(3):
            with record_function("step"):
                model(torch.randn(4, 6, 16)).sum().backward()
    profiler.export_chrome_trace(str(shardprof.folder / "theirs.json"))
    ours = times(totals(shardprof, (shardprof.folder / "theirs.json").read_text()))

    theirs = [op for op in profiler.key_averages() if op.key.startswith(("aten::", "autograd::"))]
    assert len(theirs) > 40
    for op in theirs:
        expected = (op.count, op.cpu_time_total, op.self_cpu_time_total)
        assert ours[op.key] == pytest.approx(expected, rel=0.01, abs=0.01), op.key


EVENTS = [
    span("outer", 0, 100),
    span("inner", 10, 30),
    span("inner", 50, 20),
    span("outer", 5, 7, tid="b"),
]
MARKS = [
    {"ph": phase, "ts": time, "pid": 1, "tid": thread, **({"name": name} if name else {})}
    for phase, name, time, thread in [
        ("B", "outer", 0, 1),
        ("B", "outer", 5, 2),
        ("B", "inner", 10, 1),
        ("E", "", 12, 2),
        ("E", "", 40, 1),
        ("B", "inner", 50, 1),
        ("E", "inner", 70, 1),
        ("E", "", 100, 1),
    ]
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(
            {"other": [span("no event", 0, 1)], "traceEvents": EVENTS, "more": {"name": "x"}}
        ),
        json.dumps(EVENTS[::-1]),
        json.dumps(EVENTS)[:-1] + ",\n",
        "\ufeff" + json.dumps(MARKS, indent=1),
        gzip.compress(json.dumps({"traceEvents": MARKS}).encode(), mtime=0),
        json.dumps([{**event, "ts": f"{1790857026000000 + event['ts']}.001"} for event in EVENTS]),
    ],
    ids=["object", "unordered list", "open list", "begin and end", "gzip", "times since 1970"],
)
def test_every_form_of_a_trace_gives_the_same_totals(shardprof, text):
    assert times(totals(shardprof, text)) == {"outer": (2, 107, 57), "inner": (2, 50, 50)}


def test_a_kernels_time_goes_to_the_operator_that_launched_it(shardprof):
    def linked(name, start, length, category, link):
        return span(name, start, length, cat=category, args={"External id": link})

    events = [
        linked("sgemm_128", 500, 300, "kernel", 2),
        linked("aten::linear", 0, 50, "cpu_op", 1),
        linked("cudaLaunchKernel", 20, 5, "cuda_runtime", 2),
        linked("aten::addmm", 10, 30, "cpu_op", 2),
        linked("Memcpy HtoD", 400, 100, "gpu_memcpy", 9),
        linked("step", 400, 400, "gpu_user_annotation", 1),
    ]
    operators = totals(shardprof, json.dumps(events))
    assert {
        name: (op["device_time_us"], op["self_device_time_us"]) for name, op in operators.items()
    } == {
        "aten::linear": (300, 0),
        "aten::addmm": (300, 300),
        "cudaLaunchKernel": (0, 0),
        "sgemm_128": (300, 300),
        "Memcpy HtoD": (100, 100),
    }
    paths = shardprof.json("trace", "trace.json")["device_hot_paths"]
    shares = {path["class"]: path["share"] for path in paths}
    assert shares == pytest.approx({"matmul": 0.75, "copies": 0.25})
    assert "hot paths, device" in shardprof.run("trace", "trace.json").stdout


def test_more_events_than_fit_in_memory_are_sorted_on_disk(shardprof):
    pairs = 600_000
    line = '{{"ph":"X","name":"{}","ts":{},"dur":{},"pid":1,"tid":1}}'.format
    lines = [
        line(name, 10 * i + at, length)
        for i in range(pairs)
        for name, at, length in (("a", 0, 8), ("b", 1, 3))
    ]
    random.Random(0).shuffle(lines)
    found = times(totals(shardprof, "[" + ",".join(lines) + "]"))
    assert found == {"a": (pairs, 8 * pairs, 5 * pairs), "b": (pairs, 3 * pairs, 3 * pairs)}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "empty"),
        (b"layers: 3", "not valid JSON at byte"),
        (b'{"layers": 3}', "no traceEvents"),
        (json.dumps({"traceEvents": EVENTS}).encode()[:90], "cut short"),
        (json.dumps(EVENTS).encode()[:90], "cut short"),
        (gzip.compress(json.dumps(EVENTS).encode(), mtime=0)[:-20], "damaged or cut short"),
    ],
)
def test_what_is_no_whole_trace_is_refused(shardprof, content, complaint):
    (shardprof.folder / "bad").write_bytes(content)
    assert complaint in shardprof.error("trace", "bad")


def test_events_that_cannot_be_timed_are_counted_in_a_warning(shardprof):
    events = [span("good", 0, 1), span("bad", 0, -1), span("bad", None, 1), MARKS[3], MARKS[0]]
    assert list(totals(shardprof, json.dumps(events))) == ["good"]
    lines = warning(shardprof.run("trace", "trace.json"), "left out")
    assert all(part in lines for part in ("2 events with no valid", "1 end with", "1 event that"))


def test_a_sweeps_trace_has_each_workers_phases_and_operators_and_the_counters(probed):
    probed.save_layers(nn.Linear(4, 4), Nap(0.05))
    probed.profile("-s", 4, "-i", 4, "--warmup-passes", 1, "--trace", "out/sweep.json", "--ops", 9)

    events = json.loads((probed.folder / "out/sweep.json").read_text())["traceEvents"]
    names = {
        event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"
    }
    timed, *_, inspected = (
        [event for event in events if event["pid"] == pid and event["ph"] == "X"]
        for pid, name in names.items()
        if name.startswith("layer 2 ")
    )
    assert [event["name"] for event in timed] == ["load", "warm-up", *["pass"] * 4, "release"]
    phase, nap = inspected
    assert (phase["name"], nap["name"]) == ("inspect", "probe::nap")
    assert phase["ts"] < nap["ts"] < nap["ts"] + nap["dur"] < phase["ts"] + phase["dur"]
    assert {event["name"] for event in events if event["ph"] == "C"} == {
        "CPU",
        "worker memory",
        "system memory",
    }

    operators = {op["name"]: op for op in probed.json("trace", "out/sweep.json")["ops"]}
    assert "pass" not in operators
    recorded = probed.rows()[1]["ops"]
    assert "aten::addmm" in [op["name"] for op in recorded]
    for op in recorded:
        assert operators[op["name"]]["self_cpu_time_us"] == pytest.approx(
            op["self_time"] * 1e6, abs=0.01
        )


def test_the_timeline_says_whose_turn_it_was(probed):
    probed.save_layers(nn.Identity(), Nap(0.4))
    finished = probed.profile("-s", 4, "-i", 2, "--no-warmup", "--timeline")
    timeline = probed.results()["timeline"]
    moments = [
        dict(zip(timeline, values, strict=True)) for values in zip(*timeline.values(), strict=True)
    ]
    napping = [at for at in moments if (at["layer_start"], at["phase"]) == (2, "pass")]
    assert len(napping) >= 2
    assert all(1e7 < at["process_bytes"] < at["system_bytes"] for at in napping[:2])
    assert timeline["time"] == sorted(timeline["time"])
    assert "the largest worker" in finished.stdout


def test_the_trace_cannot_replace_the_results(shardprof):
    refused = shardprof.profile("--trace", "./results.yml", status=2)
    assert "which this command reads" in error_line(refused)
