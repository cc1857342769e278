"""A long step shows that it is alive, can be given a limit, and is not disturbed by other runs."""

import fcntl
import os
import pty
import re

import torch
from torch import nn

from support.layers import Gate
from support.product import PROBE_LIBRARY, error_line


def read_until(descriptor, pattern):
    seen = ""
    while not re.search(pattern, seen):
        seen += os.read(descriptor, 1000).decode(errors="replace")
    return seen


def test_a_silent_step_shows_a_clock_on_a_terminal(shardprof):
    os.mkfifo(shardprof.folder / "slow.yml")
    for term, clock in (("xterm", r"\x1b\[Kworking  0:\d\d\r"), ("dumb", r"^working  0:\d\d\r\n")):
        shardprof.env["TERM"] = term
        ours, theirs = pty.openpty()
        process = shardprof.start("show", "slow.yml", stderr=theirs)
        os.close(theirs)
        read_until(ours, clock)
        (shardprof.folder / "slow.yml").write_text("")
        assert "working" not in read_until(ours, "empty").rpartition("error")[2]
        assert process.wait() == 1
        os.close(ours)


def test_an_export_that_hangs_ends_at_its_timeout(shardprof):
    (shardprof.folder / "mine.py").write_text("import time\ntime.sleep(1e6)")
    for command in (["export", "mine.py:Net", "-o", "m.pt"], ["profile", "-m", "mine.py:Net"]):
        line = shardprof.error(*command, "-s", 4, "--timeout", 2)
        assert "exporting mine.py:Net timed out after 2 s" in line
    assert shardprof.processes() == []


def test_a_split_that_hangs_ends_at_its_timeout(probed):
    gate = Gate(probed, 1)
    torch.jit.script(gate).save(probed.folder / "m.pt")
    flags = ["-s", 4, "-o", "out", "--timeout", 3, "--load-library", PROBE_LIBRARY]
    process = probed.start("split", "m.pt", *flags)
    with gate.held():
        assert "timed out after 3 s" in error_line(probed.finish(process, 1))


def test_a_wait_for_another_run_is_told_and_can_be_limited(shardprof):
    torch.jit.script(nn.ReLU()).save(shardprof.folder / "m.pt")
    flags = ["-M", "m.pt", "-s", 4, "-i", 1]
    shardprof.profile(*flags)
    (entry,) = (shardprof.folder / "cache/shardprof").iterdir()
    (entry / "layers/origin.yml").unlink()
    with (entry / "building").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        line = error_line(shardprof.profile(*flags, "--timeout", 3, status=1))
        assert "timed out after 3 s of waiting for another run" in line
        process = shardprof.start_profile(*flags)
        assert "waiting for another run" in process.stderr.readline()
    shardprof.finish(process)


def test_clearing_the_cache_spares_an_entry_in_use(probed):
    gate = Gate(probed, 50)
    torch.jit.script(gate).save(probed.folder / "m.pt")
    process = probed.start_profile("-M", "m.pt", "-s", 4, "-i", 60)
    with gate.held():
        cleared = probed.run("cache", "clear").stderr
        assert "m.pt is kept, as a run is using it" in cleared
        assert "removed 0 entries" in cleared
    probed.finish(process)
    assert "removed 1 entry" in probed.run("cache", "clear").stderr
