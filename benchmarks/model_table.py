"""Exports, splits and profiles well-known models, and checks their layers against the originals.

Prints a Markdown table, and exits with 1 if any model fails.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from harness import PROGRAM, CheckError, print_heading, print_row, read_yaml, shardprof
from table_cases import CASES, FOLDER, Case

# The exporter traces at 2 and checks at 3.
_BATCH_SIZE = 4
# A share of the largest output: room for float32 rounding in another kernel, and no more.
_TOLERANCE = 1e-4

_COLUMNS = (
    *("Model", "Source", "Weights", "Block layers", "Sublayer layers"),
    *("Largest difference", "Largest output"),
)


@dataclass(frozen=True)
class Outcome:
    layers: dict[str, int]
    """By granularity; `default` is with no hints."""
    difference: float
    largest_output: float


def _layers(folder: Path) -> list[dict[str, Any]]:
    return list(read_yaml(folder / "manifest.yml")["layers"])


def _inputs(folder: Path) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(_BATCH_SIZE)
    tensors = {}
    for item in _layers(folder)[0]["inputs"]:
        size = (_BATCH_SIZE, *item["shape"][1:])
        tensors[item["name"]] = (
            torch.randint(item["limit"], size, generator=generator)
            if "limit" in item
            else torch.randn(size, generator=generator)
        )
    return tensors


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _difference(
    folder: Path, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
) -> float:
    """Between the layers run one after another and the original. NaN if either gives one."""
    values = tuple(tensor.clone() for tensor in inputs)
    for layer in _layers(folder):
        values = _as_tuple(torch.jit.load(folder / layer["file"])(*values))
    if [value.shape for value in values] != [tensor.shape for tensor in expected]:
        raise CheckError(f"the {folder.name} layers give outputs of other shapes")
    pairs = zip(values, expected, strict=True)
    return float(torch.stack([(value - tensor).abs().max() for value, tensor in pairs]).max())


def _profile(folder: Path) -> None:
    results = folder.with_suffix(".yml")
    shardprof("profile", "-M", folder, "-o", results, "-b", "1", "-i", "2", "--no-warmup")
    timed = [row["layer"] for row in read_yaml(results)["profile_data"] if row["time"] > 0]
    if len(timed) != len(_layers(folder)):
        raise CheckError(f"profile timed {len(timed)} of {len(_layers(folder))} layers")


def _check(case: Case, scratch: Path) -> Outcome:
    model = scratch / "model.pt"
    shardprof("export", case.source, "-o", model, *case.flags)
    # Outside the presets, no hints means blocks.
    hints = ["default", "sublayer", *(["block"] if case.preset else [])]
    for hint in hints:
        flags = [] if hint == "default" else ["--granularity", hint]
        shardprof("split", model, "-o", scratch / hint, *flags)
    _profile(scratch / "default")

    inputs = _inputs(scratch / "default")
    output = case.original().eval()(**inputs)
    expected = [output[field] for field in case.fields] or [output]
    largest = max(float(tensor.abs().max()) for tensor in expected)
    differences = [_difference(scratch / hint, list(inputs.values()), expected) for hint in hints]
    for hint, difference in zip(hints, differences, strict=True):
        if not difference <= _TOLERANCE * largest:
            raise CheckError(f"the {hint} layers differ by {difference:.1e} in {largest:.3g}")
    layers = {hint: len(_layers(scratch / hint)) for hint in hints}
    if min(layers.values()) < 2:
        raise CheckError("it was not cut")
    return Outcome(layers, max(differences), largest)


def _cells(outcome: Outcome) -> list[str]:
    layers = outcome.layers
    blocks = str(layers["default"])
    if "block" in layers:
        blocks = f"{layers['block']} (preset: {layers['default']})"
    difference = f"{outcome.difference:.1e}" if outcome.difference else "0"
    return [blocks, str(layers["sublayer"]), difference, f"{outcome.largest_output:.3g}"]


def main() -> int:
    cases = {case.label: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", metavar="MODEL", help=f"of {', '.join(cases)}")
    labels = parser.parse_args().labels or list(cases)
    if unknown := [label for label in labels if label not in cases]:
        parser.error(f"there is no model {unknown[0]}; choose from {', '.join(cases)}")
    if not PROGRAM.is_file():
        parser.error(f"{PROGRAM} is not built; run `make`")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print_heading(_COLUMNS)
    failed = False
    for case in (cases[label] for label in labels):
        try:
            with tempfile.TemporaryDirectory(prefix="model-table-") as scratch, torch.no_grad():
                cells = _cells(_check(case, Path(scratch)))
        except Exception as error:  # noqa: BLE001 (the other models should still get their rows)
            print(f"error: {case.label}: {error}", file=sys.stderr)
            cells, failed = ["failed", "", "", ""], True
        source = case.source.removeprefix(f"{FOLDER.parent}/")
        weights = "pretrained" if case.pretrained else "random"
        print_row([case.label, f"`{source}`", weights, *cells])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
