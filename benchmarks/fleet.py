"""A fleet of three hosts in network namespaces, from `fleet` through `plan` to `verify`.

It needs root, iproute2 and two CPUs. The hosts have a hostname, a cache and a link each, and no
route to anything but each other.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accuracy import MODELS
from harness import (
    PROGRAM,
    Argument,
    CheckError,
    against,
    print_heading,
    print_row,
    read_yaml,
    run,
    shardprof,
    stdout_of,
)
from tally import COLUMNS, Runs, Tally


class _Host(NamedTuple):
    cpu: int  # counted among those that are allowed
    slice: tuple[float, float]  # of that core's time
    mbps: int


_HOSTS = {
    "a": _Host(0, (0, 2 / 3), 1000),
    "b": _Host(1, (0, 2 / 3), 1000),
    "c": _Host(0, (2 / 3, 1), 200),
}
_SLICER = PROGRAM.parents[1] / "tests/libtime_slice.so"


def _namespace(name: str) -> str:
    return f"shardprof-{os.getpid()}-{name}"


@contextlib.contextmanager
def _network() -> Iterator[None]:
    def configure(name: str, command: str) -> None:
        program, *words = command.split()
        run(program, "-n", _namespace(name), *words)

    with contextlib.ExitStack() as stack:
        for name in ["switch", *_HOSTS]:
            run("ip", "netns", "add", _namespace(name))
            stack.callback(run, "ip", "netns", "delete", _namespace(name))
        configure("switch", "ip link add name switch up type bridge")
        for number, (name, host) in enumerate(_HOSTS.items(), 1):
            port = f"port{number}"
            configure("switch", f"ip link add {port} type veth peer eth0 netns {_namespace(name)}")
            configure("switch", f"ip link set {port} master switch up")
            configure(name, f"ip address add 10.77.0.{number}/24 dev eth0")
            configure(name, "ip link set lo up")
            configure(name, "ip link set eth0 up")
            limit = f"root tbf rate {host.mbps}mbit burst 128kb latency 50ms"
            configure(name, f"tc qdisc add dev eth0 {limit}")
            configure("switch", f"tc qdisc add dev {port} {limit}")
        yield


def _write_login(folder: Path) -> Path:
    """What ssh is to real hosts: `login HOST COMMAND...`."""
    cpus = sorted(os.sched_getaffinity(0))
    cases = "".join(
        f"{name}) cpu={cpus[cpu]}; export SLICE_START={start} SLICE_END={end};;\n"
        for name, (cpu, (start, end), _) in _HOSTS.items()
    )
    login = folder / "login"
    login.write_text(
        f"#!/bin/sh\nhost=$1; shift\ncase $host in\n{cases}esac\n"
        f'export XDG_CACHE_HOME="{folder}/cache-$host"\n'
        f"exec ip netns exec {_namespace('$host')} unshare --uts taskset -c $cpu "
        'sh -c "hostname $host; $*"\n'
    )
    login.chmod(0o755)
    return login


def _on_hosts(login: Path, *arguments: Argument) -> list[Argument]:
    mpirun = ["exec", "mpirun", "--allow-run-as-root", "--prtemca", "plm_ssh_agent", str(login)]
    return [login, "a", *mpirun, "-H", ",".join(_HOSTS), PROGRAM, *arguments]


def _rows(folder: Path) -> dict[tuple[str, int], Any]:
    """The finished ones, by file and layer."""
    return {
        (path.name, row["layer"]): row["timing"]["samples"]
        for path in folder.glob("results-*.yml")
        for row in read_yaml(path)["profile_data"]
        if row["complete"]
    }


def _kill_midway(command: Sequence[Argument], output: Path) -> dict[tuple[str, int], Any]:
    """Kills the rank on b once some rows are finished, and returns those."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while not (rows := _rows(output)):
            if job.poll() is not None:
                raise CheckError(f"fleet exited with {job.returncode} before any row was gathered")
            time.sleep(0.2)
        for pid in stdout_of(["ip", "netns", "pids", _namespace("b")]).split():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text() == "shardprof-fleet\n":
                    os.kill(int(pid), signal.SIGKILL)
    if job.returncode == 0:
        raise CheckError("fleet was done before its rank could be killed")
    return rows


class _Run(NamedTuple):
    verdict: Any
    types: str
    mbps: list[float]
    layers: list[int]  # by host


def _run_once(number: int, flags: Sequence[str], login: Path) -> _Run:
    output = login.parent / f"fleet-{number}"
    run(*_on_hosts(login, "fleet", *flags, "-o", output))
    cluster = ["--cluster", str(output / "cluster.yml"), "--against", "even", "--oversubscribe"]
    verdict = json.loads(stdout_of(_on_hosts(login, "verify", *cluster, "--format", "json")))
    (output / "verdict.json").write_text(json.dumps(verdict))
    layers = {
        place["host"]: stage["layer_end"] - stage["layer_start"] + 1
        for place, stage in zip(verdict["places"], verdict["measured"]["stages"], strict=True)
    }
    census = read_yaml(output / "hosts.yml")
    types = {host["name"]: host["type"] for host in census["hosts"]}
    groups = {"+".join(one for one in types if types[one] == kind): None for kind in types.values()}
    return _Run(
        verdict,
        ", ".join(groups),
        [8 * link["bytes_per_s"] / 1e6 for link in census["links"]],
        [layers.get(host, 0) for host in _HOSTS],
    )


def _rows_kept_after_a_kill(flags: Sequence[str], login: Path) -> str:
    output = login.parent / "fleet-killed"
    fleet = _on_hosts(login, "fleet", *flags, "-i", 1, "--memory-budget", "300MB", "-o", output)
    gathered = _kill_midway(fleet, output)
    run(*fleet)
    kept = sum(_rows(output).get(key) == samples for key, samples in gathered.items())
    return against(f"{kept} of {len(gathered)}", kept == len(gathered))


def _spans(rows: Iterable[Sequence[float]]) -> str:
    return ", ".join(f"{min(one):.0f} to {max(one):.0f}" for one in zip(*rows, strict=True))


def report_fleet(runs: Runs, flags: Sequence[str], folder: Path) -> None:
    if os.geteuid() != 0:
        print("The fleet's namespaces need root, so it is left out.")
        return
    # The hosts cannot reach the hub. Only a's cache gets the model, and the others are sent it.
    model = folder / "vit-b.pt"
    shardprof("export", MODELS["ViT-B"], "-o", model)
    # Blocks are long against the time slices.
    flags = ["-M", str(model), "--granularity", "block", *flags]
    # The time slices keep a and c apart, though they share a CPU.
    flags += ["--load-library", str(_SLICER), "--turns", "none"]
    tally = Tally("bottleneck_s", 0.10)
    done = []
    with _network():
        login = _write_login(folder)
        for number in runs.until_settled([tally]):
            done.append(_run_once(number, flags, login))
            tally.verdicts.append(done[-1].verdict)
        print_heading(COLUMNS)
        print_row(tally.cells())
        print()
        print_heading(["Figure", "Over all runs"])
        grouped = sum(one.types == "a+b, c" for one in done)
        gains = [one.verdict["against"][0]["gain"] for one in done]
        for row in {
            "Runs with a and b in one type, and c in another": against(
                f"{grouped} of {len(done)}", grouped == len(done)
            ),
            "Mbps: a-b, a-c, b-c": _spans(one.mbps for one in done),
            "Layers on a, b, c": _spans(one.layers for one in done),
            "Measured gain over an even split": f"{min(gains):+.0%} to {max(gains):+.0%}",
        }.items():
            print_row(row)
        print_row(["Rows kept after a kill", _rows_kept_after_a_kill(flags, login)])
