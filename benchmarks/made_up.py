"""Layer folders of any size."""

from pathlib import Path

import torch


def save_linears(folder: Path, count: int, width: int) -> Path:
    folder.mkdir(exist_ok=True)
    for number in range(1, count + 1):
        torch.jit.script(torch.nn.Linear(width, width)).save(str(folder / f"{number}.pt"))
    return folder
