"""A layer's file, which docs/formats.md describes."""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.export import Dim, ExportedProgram

from shardprof_export.aoti.program import quietly
from shardprof_export.archive import DESCRIPTION, WEIGHT, dtype_named, read_record, root_of

PROGRAM = "shardprof/program.pt2"
TARGET = "shardprof/target"
PACKAGE = "data/aotinductor/model"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Argument:
    dtype: str
    shape: list[int | str]
    """A dimension that may vary has a name, and those with one name are equal."""
    smallest: list[int]
    largest: list[int]
    """These two have the limit of each dimension that may vary only so far, and else 0."""
    channels_last: bool
    example: list[int]
    """The sizes that it is compiled at."""
    per_sample: list[int]
    """The same at a batch of one, if the batch may vary."""

    @property
    def free_dims(self) -> dict[int, Any]:
        """As torch.export takes them."""
        return {
            dim: Dim.AUTO(min=self.smallest[dim] or None, max=self.largest[dim] or None)
            for dim, size in enumerate(self.shape)
            if isinstance(size, str)
        }

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return tensor.contiguous(memory_format=layout)

    def empty(self, sizes: Sequence[int]) -> torch.Tensor:
        return self.laid_out(torch.empty(sizes, dtype=dtype_named(self.dtype)))


def passing_on(results: Iterable[_T], given: Sequence[_T], passed: Mapping[int, int]) -> list[_T]:
    """A layer's outputs, from those of its graph."""
    outputs = list(results)
    for place, argument in sorted(passed.items()):
        outputs.insert(place, given[argument])
    return outputs


class LayerFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.description: dict[str, Any] = json.loads(read_record(self.path, DESCRIPTION))
        self.graph: str = self.description["graph"]
        self.label: str = self.description["label"]
        self.arguments = [Argument(**entry) for entry in self.description["arguments"]]
        self.passed = dict(self.description["passed"])

    def program(self) -> ExportedProgram:
        with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), quietly():
            return torch.export.load(io.BytesIO(read_record(self.path, PROGRAM)))

    def empty_weights(self) -> list[torch.Tensor]:
        """They take no memory until they are written."""
        return [
            torch.empty_strided(one["shape"], one["strides"], dtype=dtype_named(one["dtype"]))
            for one in self.description["weights"]
        ]

    def stored_weight(self, number: int) -> torch.Tensor:
        """As bytes."""
        content = bytearray(read_record(self.path, WEIGHT.format(number)))
        empty = torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(content, dtype=torch.uint8) if content else empty

    def add_package(self, package: Path, target: str) -> None:
        """From its folder in the cache."""
        with zipfile.ZipFile(self.path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(root_of(archive) + TARGET), target)
            for file in sorted((package / PACKAGE).iterdir()):
                entry = zipfile.ZipInfo(f"{root_of(archive)}{PACKAGE}/{file.name}")
                archive.writestr(entry, file.read_bytes())
