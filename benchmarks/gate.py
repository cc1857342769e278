"""Whether `compare --fail-over` passes unchanged reruns, and catches real growth."""

import itertools
import subprocess
from pathlib import Path

import torch

from harness import PROGRAM, Argument, against, print_heading, print_row, profile

_RERUNS = 20
_LAYERS = 24
_WIDTH = 768
_CHANGED = _LAYERS // 2
_GATES: tuple[list[str], ...] = ([], ["--ignore-drift"])


class _Spike(torch.nn.Module):
    """Takes 100 MB for a moment, but no time, as it touches none of it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + x.new_empty(25_000_000)[:0].sum()


def _save_model(folder: Path, *, slowed: bool = False, spiked: bool = False) -> Path:
    """Layers of ten products each, and last a tiny one. A slowed layer has thirteen."""
    folder.mkdir(exist_ok=True)
    for layer in range(1, _LAYERS + 1):
        linear = torch.nn.Linear(_WIDTH, _WIDTH)
        torch.nn.init.orthogonal_(linear.weight)
        parts: list[torch.nn.Module] = [linear] * (13 if slowed and layer == _CHANGED else 10)
        parts += [_Spike()] if spiked and layer == _CHANGED else []
        module = torch.nn.Sequential(*parts) if layer < _LAYERS else torch.nn.ReLU()
        torch.jit.trace(module, torch.randn(2, _WIDTH)).save(str(folder / f"{layer}.pt"))
    return folder


def _complaint(before: Path, after: Path, flags: list[str]) -> str:
    """Empty if the gate passes."""
    command = [str(word) for word in (PROGRAM, "compare", before, after, "--fail-over=10%", *flags)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else ""


def _measure(folder: Path, name: str, count: int, *flags: Argument) -> list[Path]:
    files = [folder / f"gate-{name}-{number}.yml" for number in range(count)]
    for file in files:
        profile(file, *flags, "--no-trial")
    return files


def _report_reruns(name: str, files: list[Path]) -> None:
    counts = [
        sum(not _complaint(*pair, flags) for pair in itertools.pairwise(files)) for flags in _GATES
    ]
    cells = (against(f"{count} of {_RERUNS} pass", count >= _RERUNS - 1) for count in counts)
    print_row([f"Unchanged reruns of {name}", *cells, f"{_RERUNS - 1} of {_RERUNS}"])


def _report_change(name: str, figure: str, plain: list[Path], changed: list[Path]) -> None:
    pairs = list(itertools.product(plain, changed))
    cause = f"the {figure} of layer {_CHANGED} "
    counts = [sum(cause in _complaint(*pair, flags) for pair in pairs) for flags in _GATES]
    cells = (against(f"{count} of {len(pairs)} fail", count == len(pairs)) for count in counts)
    print_row([name, *cells, "all"])


def report_gate(runs: int, folder: Path) -> None:
    def made_up(name: str, count: int, **change: bool) -> list[Path]:
        layers = _save_model(folder / "gated", **change)
        return _measure(folder, name, count, "-M", layers, "-s", _WIDTH, "-b", 32)

    print_heading(["Change", "`--fail-over 10%`", "With `--ignore-drift`", "Target"])
    real = ["-m", "facebook/deit-tiny-distilled-patch16-224", "--random-weights", "-b", "1"]
    _report_reruns("DeiT-Ti", _measure(folder, "deit", _RERUNS + 1, *real))
    plain = made_up("plain", _RERUNS + 1)
    _report_reruns("the made-up model", plain)
    slowed, spiked = made_up("slowed", runs, slowed=True), made_up("spiked", runs, spiked=True)
    _report_change("One layer does 30% more", "time", plain[-runs:], slowed)
    _report_change("One layer's peak is 100 MB larger", "peak_bytes", plain[-runs:], spiked)
