"""Runs shardprof under mpirun, with ranks that talk over TCP on loopback."""

import contextlib
import json
from pathlib import Path

from support.product import PROBE_LIBRARY, PROGRAM, read_yaml

LOOPBACK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
QUICK = ["-i", 3, "--warmup-passes", 1]


class Ranks:
    """The hosts a, b and so on. The first works in the product's folder; each other one has a
    folder and a cache of its own, and so lacks the model."""

    def __init__(self, product):
        self.product = product
        # Two mpiruns at once would make and remove the same session folder in /tmp.
        product.env.update(LOOPBACK, TMPDIR=str(product.folder))
        self.names = "ab"
        self.flags = {}  # by host
        self.env = {}  # by host, as NAME=VALUE

    def home(self, name):
        folder = self.product.folder / ("" if name == "a" else name)
        folder.mkdir(exist_ok=True)
        return folder

    def start(self, *arguments, **options):
        command = ["mpirun"]
        for name in self.names:
            home = self.home(name)
            command += ["-n", 1, "--wdir", home, "env", f"XDG_CACHE_HOME={home / 'cache'}"]
            command += [*self.env.get(name, []), PROGRAM, *arguments, "--host", name]
            command += [*self.flags.get(name, []), ":"]
        return self.product.start_command(command[:-1], **options)

    def start_fleet(self, *arguments, **options):
        flags = ["-M", "layers", "-s", 4, "-o", "out", "--threads", 1, *QUICK]
        return self.start("fleet", *flags, "--load-library", PROBE_LIBRARY, *arguments, **options)

    def fleet(self, *arguments, status=0):
        return self.product.finish(self.start_fleet(*arguments), status)

    def start_verify(self, *arguments):
        flags = ["--cluster", "out/cluster.yml", "--microbatches", 4, "--oversubscribe"]
        return self.start("verify", *flags, *arguments)

    def verify(self, *arguments):
        process = self.start_verify(*arguments, "--format", "json")
        return json.loads(self.product.finish(process).stdout)

    def output(self, name):
        return read_yaml(self.product.folder / "out" / name)

    def rows(self, device_type):
        """By layer; none before the first save."""
        path = self.product.folder / f"out/results-{device_type}.yml"
        rows = read_yaml(path)["profile_data"] if path.exists() else []
        return {row["layer"]: row for row in rows}

    def processes(self, name):
        """The live ones of a host, as their names by id."""
        mark = f"XDG_CACHE_HOME={self.home(name) / 'cache'}\0".encode()
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def pid(self, name):
        (pid,) = (pid for pid, comm in self.processes(name).items() if comm == "shardprof-fleet")
        return pid
