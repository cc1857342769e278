"""What a fleet's run keeps when a rank dies, and how it names other faults."""

import os
import signal

import pytest
from torch import nn

from support.layers import Fault, HostGate
from support.product import FIXTURES, HANG_S, error_line, wait_until

# Past the passes in which hosts are compared.
LONG = ["--type", "x", "-i", 50, "--warmup-passes", 0]
HELD = 45


def start_and_hold(ranks, host, *flags):
    """Returns once the others' rows and that host's first samples are gathered."""
    ranks.product.save_layers(*(HostGate(HELD) for _ in range(6)))
    os.mkfifo(ranks.home(host) / "gate")
    process = ranks.start_fleet(*LONG, *flags)

    def is_held():
        assert process.poll() is None, process.communicate()
        counts = [len(row["timing"]["samples"]) for row in ranks.rows("x").values()]
        return sorted(counts) == [HELD - 1] * 3 + [50] * 3

    wait_until(is_held)
    return process


@pytest.mark.parametrize("machines", ["one", "two"])
@pytest.mark.parametrize("victim", "ab")
def test_a_killed_rank_loses_no_gathered_row_and_the_same_command_resumes(ranks, victim, machines):
    if machines == "two":
        ranks.flags = {name: ["--machine", name] for name in "ab"}
    process = start_and_hold(ranks, victim if machines == "two" else "b")
    gathered = ranks.rows("x")
    os.kill(ranks.pid(victim), signal.SIGKILL)
    process.communicate(timeout=HANG_S)
    assert process.returncode != 0
    assert ranks.rows("x") == gathered
    wait_until(lambda: not ranks.processes("a") and not ranks.processes("b"))

    for gate in ranks.product.folder.rglob("gate"):
        gate.unlink()
    assert "measuring 3 layers" in ranks.fleet(*LONG).stderr
    resumed = ranks.rows("x")
    assert resumed.keys() == gathered.keys()
    for layer, row in resumed.items():
        before = gathered[layer]
        assert row == before or not before["complete"]
        assert (row["complete"], row["measured_on"]) == (True, before["measured_on"])
        assert row["timing"]["samples"][: HELD - 1] == before["timing"]["samples"][: HELD - 1]
    assert ranks.output("devices.yml") == {"x": ["a", "b"]}


def test_a_frozen_rank_is_named_after_the_timeout(ranks):
    ranks.product.save_layers(HostGate(HELD))
    os.mkfifo(ranks.home("b") / "gate")
    process = ranks.start_fleet(*LONG, "--type", "b=y", "--timeout", 5)
    with (ranks.home("b") / "gate").open("w"):
        os.kill(ranks.pid("b"), signal.SIGSTOP)
        finished = ranks.product.finish(process, status=1)
    assert "error: b has said nothing for 10 s" in finished.stderr
    assert ranks.rows("x")[1]["complete"]


def test_a_failed_layer_is_recorded_with_its_host_and_the_others_are_kept(ranks, probed):
    probed.save_layers(nn.ReLU(), Fault("segfault"))
    finished = ranks.fleet("--type", "x", status=1)
    assert "error: b: layer 2 failed: the worker crashed" in finished.stderr
    assert list(ranks.rows("x")) == [1]
    assert ranks.output("results-x.yml")["failures"][0]["cause"].endswith("(on b)")
    assert not (probed.folder / "out/device_types.yml").exists()


def test_a_failed_run_leaves_no_earlier_hosts_in_pipeedges_files(ranks, probed):
    probed.save_layers(nn.ReLU())
    ranks.fleet("--type", "x")
    probed.save_layers(Fault("segfault"))
    ranks.fleet("--type", "y", status=1)
    assert [ranks.output(f"{name}.yml") for name in ("models", "devices")] == [{}, {}]


def test_a_host_that_cannot_do_its_part_is_named(ranks, probed):
    probed.save_layers(nn.ReLU())
    (ranks.home("b") / "cache").write_text("a file")
    assert "b failed: cannot create the folder" in error_line(ranks.fleet(status=1))
    ranks.flags["b"] = ["-d", "cuda:9"]
    assert "b: cannot use cuda:9" in error_line(ranks.fleet(status=1))


def test_a_rank_that_cannot_start_joins_the_others_before_it_exits(ranks, probed):
    """mpirun can hang if a rank exits while another is connecting to it."""
    probed.save_layers(nn.ReLU())
    ranks.flags["b"] = ["-d", "cuda:9"]
    ranks.env["b"] = ["OMPI_MCA_pml_base_verbose=10"]  # only MPI_Init prints this
    told, _, after = ranks.fleet(status=1).stderr.partition("b: cannot use cuda:9")
    assert "ob1" in after
    assert "ob1" not in told


def test_a_folder_of_other_measurements_or_other_files_is_left_alone(ranks, probed):
    def contents():
        return {path.name: path.read_bytes() for path in (probed.folder / "out").iterdir()}

    probed.save_layers(nn.ReLU())
    ranks.fleet("--type", "x")
    before = contents()
    assert "batch size: 8 in the file" in error_line(ranks.fleet("--type", "x", "-b", 2, status=1))
    assert contents() == before

    (probed.folder / "out/hosts.yml").write_text("all: {hosts: [mine]}")
    assert "name another folder" in error_line(ranks.fleet("--force", status=1))
    assert contents()["hosts.yml"] == b"all: {hosts: [mine]}"


def test_the_first_format_of_the_hosts_file_keeps_its_hosts(ranks, probed):
    probed.save_layers(nn.ReLU())
    (probed.folder / "out").mkdir()
    (probed.folder / "out/hosts.yml").write_bytes((FIXTURES / "hosts-v1.yml").read_bytes())
    earlier = ranks.output("hosts.yml")["hosts"]
    ranks.names = "a"
    ranks.fleet()
    assert ranks.output("hosts.yml")["hosts"][1:] == earlier[1:]
