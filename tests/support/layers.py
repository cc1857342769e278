"""Tiny layers built on the probe operators."""

import os
from pathlib import Path

import torch
from torch import nn


class Probe(nn.Module):
    """Records its input and process, and adds one."""

    def __init__(self, log, tag):
        super().__init__()
        self.log = log
        self.tag = tag

    def forward(self, x):
        return torch.ops.probe.record(x, self.log, self.tag) + 1


class Fault(nn.Module):
    """Misbehaves in one pass of each process."""

    def __init__(self, what, call=1):
        super().__init__()
        self.what = what
        self.call = call

    def forward(self, x):
        return torch.ops.probe.fault(x, self.what, self.call)


class Gate(nn.Module):
    """Holds one pass of each process for as long as the test is inside `held`."""

    def __init__(self, product, call, name="gate"):
        super().__init__()
        self.fifo = str(product.folder / name)
        self.call = call
        os.mkfifo(self.fifo)

    def forward(self, x):
        return torch.ops.probe.gate(x, self.fifo, self.call)

    def held(self):
        """Waits for the pass to arrive. No later one is held."""
        file = Path(self.fifo).open("w")  # noqa: SIM115
        Path(self.fifo).unlink()
        return file


class Nap(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        return torch.ops.probe.nap(x, self.seconds)


def probes(product, count):
    return [Probe(product.log, tag) for tag in range(1, count + 1)]
