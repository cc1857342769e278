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


class HostGate(nn.Module):
    """Holds one pass for ever, on each host whose working folder has a FIFO named `gate`."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return torch.ops.probe.gate(x, "gate", self.call)


class Nap(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        return torch.ops.probe.nap(x, self.seconds)


class CrowdedNap(nn.Module):
    """Takes twice as long while another runs, as a layer that is bound by memory does."""

    def __init__(self, product, seconds):
        super().__init__()
        self.file = str(product.folder / "crowd")
        self.seconds = seconds

    def forward(self, x):
        return torch.ops.probe.crowded_nap(x, self.seconds, self.file)


class LonelyNap(nn.Module):
    """Takes three times as long in a process without another, as a layer with a cold start does."""

    def __init__(self, seconds, tag):
        super().__init__()
        self.seconds = seconds
        self.tag = tag

    def forward(self, x):
        return torch.ops.probe.lonely_nap(x, self.seconds, self.tag)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class Varied(nn.Module):
    """Gives a view, a number and a tensor whose size depends on the data."""

    def forward(self, x):
        return x.t(), x.size(0), x.flatten().repeat(1 + 300 * int(x[0].argmax()))


class WritesItsInput(nn.Module):
    def forward(self, x, rows: int, extra):
        return x.mul_(rows), extra


class Joins(nn.Module):
    def forward(self, x, extra):
        return x + extra.numel()


def probes(product, count):
    return [Probe(product.log, tag) for tag in range(1, count + 1)]
