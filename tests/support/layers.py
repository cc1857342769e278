"""Tiny layers built on the probe operators."""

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


def probes(product, count):
    return [Probe(product.log, tag) for tag in range(1, count + 1)]
