"""Signals, hangs and the loss of the primed process, in the middle of a sweep."""

import os
import signal

import pytest
from torch import nn

from support.layers import Fault, Gate, Probe
from support.product import error_line, wait_until

FLAGS = ("-s", 4, "-i", 5, "--warmup-passes", 1)


def lengths(product):
    return {layer: len(samples) for layer, samples in product.samples().items()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_every_finished_pass_and_says_how_to_resume(probed, number):
    gate = Gate(probed, call=4)
    probed.save_layers(nn.ReLU(), gate)
    process = probed.start_profile(*FLAGS)
    with gate.held():
        process.send_signal(number)
        assert "Run the same command again" in probed.finish(process, 130).stderr
    saved = probed.samples()
    assert (lengths(probed), probed.processes()) == ({1: 3, 2: 2}, [])
    assert not any(row["complete"] for row in probed.rows().values())

    probed.profile(*FLAGS)
    assert lengths(probed) == {1: 5, 2: 5}
    assert probed.samples()[1][:3] == saved[1]


def test_passes_are_saved_and_failures_printed_while_a_later_pass_goes_on(probed):
    gate = Gate(probed, call=4)
    probed.save_layers(nn.ReLU(), Fault("segfault", call=3), gate)
    process = probed.start_profile(*FLAGS)
    with gate.held():
        assert any(line.startswith("error: layer 2 failed") for line in process.stderr)
        wait_until(lambda: lengths(probed) == {1: 3, 3: 2})
        assert len(probed.results()["failures"]) == 1
    probed.finish(process, 1)


def test_the_pass_during_which_the_run_is_suspended_is_taken_again(probed):
    gate = Gate(probed, call=3)
    probed.save_layers(Probe(probed.log, 1), nn.Sequential(gate, Probe(probed.log, 2)))
    process = probed.start_profile(*FLAGS, process_group=0)
    with gate.held():
        others = {*probed.processes()} - {process.pid}
        assert others
        assert all(os.getpgid(pid) != process.pid for pid in others)
        os.killpg(process.pid, signal.SIGTSTP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        os.killpg(process.pid, signal.SIGCONT)
    probed.finish(process)

    assert [seen["tag"] for seen in probed.passes()] == [1, 2] * 6 + [2]
    assert lengths(probed) == {1: 5, 2: 5}


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("hang", "the worker timed out after 3 s"),
        ("kill parent", "the primed process was killed by signal 9"),
        ("stop parent", "the primed process timed out after 3 s"),
    ],
)
def test_a_hang_or_the_loss_of_the_primed_process_costs_one_layer(probed, what, cause):
    probed.save_layers(nn.ReLU(), Fault(what, call=3), nn.ReLU())
    finished = probed.profile(*FLAGS, "--timeout", 3, status=1)
    assert error_line(finished).startswith(f"error: layer 2 failed: {cause}")
    assert (lengths(probed), probed.processes()) == ({1: 5, 3: 5}, [])


def test_two_runs_on_one_file_keep_each_others_rows(probed):
    gates = [Gate(probed, call=3, name=name) for name in ("first", "second")]
    probed.save_layers(*gates)
    runs = [probed.start_profile(*FLAGS, "-l", layer, "-L", layer) for layer in (1, 2)]
    with gates[0].held(), gates[1].held():
        wait_until(lambda: lengths(probed) == {1: 1, 2: 1})
    for run in runs:
        probed.finish(run)
    assert lengths(probed) == {1: 5, 2: 5}
