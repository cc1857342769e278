"""The model of `doctor --selftest`, whose sizes and relative times are known.

`save SIZE FOLDER` writes its layers. `time SIZE DEVICE THREADS` prints the seconds that eager
PyTorch takes for the first one, as a reference that shares no code with the workers.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

from shardprof_export import quiet, torchscript

_SHORT_WIDTH = 16
_SHORT_LAYERS = 8


def _products(size: int, count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(size, size, bias=False) for _ in range(count))).eval()


def save(size: int, folder: Path) -> None:
    """orchestrator/doctor/selftest.cpp knows the layers by their numbers."""
    short = [
        nn.Sequential(_products(_SHORT_WIDTH, 1), nn.ReLU(), _products(_SHORT_WIDTH, 1))
        for _ in range(_SHORT_LAYERS)
    ]
    narrowing = nn.Linear(size, _SHORT_WIDTH, bias=False)
    folder.mkdir()
    layers = [_products(size, 4), _products(size, 1), nn.ReLU(), narrowing, *short]
    for number, layer in enumerate(layers, 1):
        torchscript.save(torchscript.script(layer), folder / f"layer{number}.pt")


def eager_seconds(size: int, device: str, threads: int) -> float:
    torch.set_num_threads(threads)
    layer = _products(size, 4).to(device)
    batch = torch.randn(size, size, device=device)
    samples = []
    with torch.no_grad():
        for _ in range(15):
            start = time.perf_counter()
            layer(batch)[0, 0].item()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


if __name__ == "__main__":
    with quiet.libraries():
        if sys.argv[1] == "save":
            save(int(sys.argv[2]), Path(sys.argv[3]))
        else:
            print(eager_seconds(int(sys.argv[2]), sys.argv[3], int(sys.argv[4])))
