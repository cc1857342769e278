"""Layer folders of any size."""

from collections.abc import Iterable
from pathlib import Path

import torch


def save_layers(folder: Path, layers: Iterable[torch.nn.Module]) -> Path:
    folder.mkdir(exist_ok=True)
    for number, layer in enumerate(layers, 1):
        torch.jit.script(layer).save(str(folder / f"{number}.pt"))
    return folder


def save_linears(folder: Path, count: int, width: int) -> Path:
    return save_layers(folder, (torch.nn.Linear(width, width) for _ in range(count)))
