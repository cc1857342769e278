"""Profiling several hosts under mpirun."""

import itertools
import os
import shutil

import pytest
from torch import nn

from support.layers import Nap, Probe, probes
from support.product import MOCK_LIBRARY, PROBE_LIBRARY, PROGRAM, error_line, warning
from support.profiles import cuts
from support.ranks import QUICK

FLEET = ["fleet", "-M", "layers", "-s", 4, "-o", "out", "--load-library", PROBE_LIBRARY, *QUICK]
CPUS = sorted(os.sched_getaffinity(0))

needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def received(ranks, name):
    return {path.name: path for path in ranks.home(name).glob("cache/shardprof/*/layers/*.pt")}


def test_hosts_of_one_type_share_out_the_layers_and_the_files_feed_both_planners(ranks, probed):
    ranks.names = "abc"
    layers = probed.save_layers(*(nn.Linear(4, 4) for _ in range(9)))
    finished = ranks.fleet("--type", "board")

    rows = ranks.rows("board")
    assert sorted(row["measured_on"] for row in rows.values()) == list("aaabbbccc")
    assert {(row["complete"], len(row["timing"]["samples"])) for row in rows.values()} == {
        (True, 3)
    }
    for name in "bc":
        copies = {name: path.read_bytes() for name, path in received(ranks, name).items()}
        # Its own, and those by which all the hosts are compared.
        wanted = {3, 4, 5, 6, *(n for n, row in rows.items() if row["measured_on"] == name)}
        assert copies == {f"layer{n}.pt": (layers / f"layer{n}.pt").read_bytes() for n in wanted}
    assert not received(ranks, "a")
    assert [line.split()[:3] for line in finished.stdout.splitlines()[3:]] == [
        [name, "board", "3"] for name in "abc"
    ]
    assert "\x1b" not in finished.stdout

    census = ranks.output("hosts.yml")
    assert [link["hosts"] for link in census["links"]] == [["a", "b"], ["a", "c"], ["b", "c"]]
    assert all(link["bytes_per_s"] > 0 and link["latency_s"] > 0 for link in census["links"])
    memory = ranks.output("results-board.yml")["system"]["memory_bytes"]
    assert all(0 < host["memory_bytes"] <= memory / 3 for host in census["hosts"])
    assert ranks.output("devices.yml") == {"board": ["a", "b", "c"]}
    assert ranks.output("cluster.yml")["types"]["board"]["hosts"] == ["a", "b", "c"]

    board = ranks.output("device_types.yml")["board"]
    assert board["mem_MB"] == min(host["memory_bytes"] for host in census["hosts"]) // 2**20
    slowest_end = min(
        max(link["bytes_per_s"] for link in census["links"] if name in link["hosts"])
        for name in "abc"
    )
    assert board["bw_Mbps"] == pytest.approx(8 * slowest_end / 2**20, abs=0.01)
    assert board["model_profiles"]["layers"][0]["time_s"] == [row["time"] for row in rows.values()]
    files = ["-M", "out/models.yml", "-T", "out/device_types.yml", "-D", "out/devices.yml"]
    for flags in (["--cluster", "out/cluster.yml"], ["-m", "layers", *files]):
        assert cuts(probed.json("plan", *flags))[-1][1] == 9


def test_ranks_take_turns_only_if_they_share_a_cpu_of_one_machine(ranks, probed):
    # Each host's passes are known by their primed process.
    def changes_of_host():
        parents = [one["parent"] for one in probed.passes()]
        (probed.folder / "probe.jsonl").unlink()
        return sum(first != second for first, second in itertools.pairwise(parents))

    probed.save_layers(Probe(probed.log, 1), Nap(0.02))
    flags = ["--type", "a=one", "--type", "b=two", "-i", 60, "--force", "--cpus", CPUS[0]]
    # Equal hosts would be compared again whenever other work made one of them look slower.
    ranks.env["b"] = ["OMP_PROC_BIND=false"]
    ranks.fleet(*flags)
    assert changes_of_host() == 3  # both are compared, then both are profiled
    ranks.flags = {name: ["--machine", name] for name in "ab"}
    ranks.fleet(*flags)
    assert changes_of_host() > 3
    ranks.flags = {}
    ranks.fleet(*flags, "--turns", "none")
    assert changes_of_host() > 3


@needs_two_cpus
def test_a_rank_leaves_the_core_that_mpirun_binds_it_to_unless_told_to_stay(ranks, probed):
    def settings(*flags):
        command = ["mpirun", "-n", 1, "--bind-to", "hwthread", PROGRAM, *FLEET, *flags]
        finished = probed.finish(probed.start_command([*command, "--type", flags[-1]]))
        return ranks.output(f"results-{flags[-1]}.yml")["settings"], finished.stderr

    probed.save_layers(*probes(probed, 1))
    probed.profile("-s", 4)
    alone = probed.results()["settings"]
    moved, said = settings("--host", "moved")
    assert (moved["cpus"], moved["threads"]) == (alone["cpus"], alone["threads"])
    assert "moved: mpirun bound this rank" in said
    assert probed.passes()[-1]["threads"] == alone["threads"]
    kept, _ = settings("--keep-binding", "--host", "kept")
    assert (kept["cpus"].isdigit(), kept["threads"]) == (True, 1)


def test_ranks_of_one_hostname_are_numbered_and_use_the_files_that_they_can_see(ranks, probed):
    probed.save_layers(nn.ReLU(), nn.ReLU())
    finished = probed.finish(probed.start_command(["mpirun", "-n", 2, PROGRAM, *FLEET]))
    hostname = os.uname().nodename
    names = [host["name"] for host in ranks.output("hosts.yml")["hosts"]]
    assert names == [f"{hostname}-0", f"{hostname}-1"]
    assert "sending" not in finished.stderr


def test_only_files_that_are_missing_or_wrong_are_sent_again(ranks, probed):
    layers = probed.save_layers(nn.Linear(4, 1500), nn.Linear(1500, 1500), nn.ReLU())
    assert "sending 3 files" in ranks.fleet("--type", "x").stderr
    copies = received(ranks, "b")
    copies["layer1.pt"].unlink()
    damaged = bytearray(copies["layer2.pt"].read_bytes())
    damaged[len(damaged) // 2] ^= 1
    copies["layer2.pt"].write_bytes(damaged)

    assert "sending 2 files" in ranks.fleet("--type", "x", "--force").stderr
    assert all(path.read_bytes() == (layers / name).read_bytes() for name, path in copies.items())
    probed.env["XDG_CACHE_HOME"] = str(ranks.home("b") / "cache")
    assert "received" in probed.run("cache").stdout


def test_a_hosts_own_folder_of_that_name_is_not_used_or_touched_if_it_differs(ranks, probed):
    probed.save_layers(nn.ReLU(), nn.ReLU())
    ranks.home("b")
    theirs = probed.save_layers(nn.Linear(4, 4), nn.Linear(4, 4), name="b/layers") / "layer1.pt"
    before = theirs.read_bytes()
    ranks.fleet("--type", "x")
    assert {row["weights_bytes"] for row in ranks.rows("x").values()} == {0}
    assert theirs.read_bytes() == before


def test_without_a_launcher_it_profiles_this_host_and_keeps_a_file_that_was_edited(ranks, probed):
    probed.save_layers(nn.ReLU())
    assert "no link is measured" in probed.run(*FLEET, "--type", "x").stderr
    assert "bandwidth" not in ranks.output("cluster.yml")["types"]["x"]
    assert not warning(probed.run(*FLEET, "--type", "x"), "kept")

    cluster = probed.folder / "out/cluster.yml"
    edited = cluster.read_text() + "# mine\n"
    cluster.write_text(edited)
    assert warning(probed.run(*FLEET, "--type", "x"), "kept as out/cluster.yml.1")
    assert cluster.with_suffix(".yml.1").read_text() == edited


def test_a_host_with_an_accelerator_is_a_type_of_its_own_with_that_memory(ranks, probed):
    (probed.folder / "mock").mkdir()
    probed.env.update(MOCK_FOLDER=str(probed.folder / "mock"), MOCK_BYTES=str(10**9))
    probed.save_layers(nn.Linear(4, 4), nn.ReLU())
    ranks.flags["b"] = ["-d", "mock:0", "--load-library", MOCK_LIBRARY]
    ranks.fleet()
    _, accelerated = ranks.output("hosts.yml")["hosts"]
    assert accelerated["memory_bytes"] == pytest.approx(10**9, rel=0.01)
    rows = ranks.rows(accelerated["type"]).values()
    assert ["compute_time" in row for row in rows] == [True, True]
    assert "give each its own --type" in error_line(ranks.fleet("--type", "x", status=2))

    ranks.flags = {}
    report = ranks.verify("--partition", "1,1,2,2")
    assert report["outputs_match"]
    assert [place["device"].split(":")[0] for place in report["places"]] == ["cpu", "mock"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["fleet"], "needs -o DIR"),
        ([*FLEET, "-b", "1,2"], "one batch size"),
        ([*FLEET, "--type", "../x"], "takes a name"),
        ([*FLEET, "--type", "nowhere=x"], "no rank runs on nowhere"),
    ],
)
def test_wrong_usage_exits_2(ranks, flags, advice):
    assert advice in ranks.product.error(*flags, status=2)


def test_only_the_fleets_program_needs_mpi(probed):
    def links_mpi(name):
        return (
            "libmpi" in probed.finish(probed.start_command(["ldd", PROGRAM.with_name(name)])).stdout
        )

    programs = ["shardprof", "shardprof-worker", "shardprof-fleet"]
    assert [links_mpi(name) for name in programs] == [False, False, True]
    alone = shutil.copy(PROGRAM, probed.folder)
    finished = probed.finish(probed.start_command([alone, "fleet", "-o", "out"]), status=1)
    assert "install Open MPI" in error_line(finished)
