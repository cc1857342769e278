"""The choices that apply to every source of models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shardprof_export.errors import ExportError
from shardprof_export.model import Input


@dataclass(frozen=True)
class Shape:
    """One `--shape`: sizes without the batch dimension, and perhaps a type."""

    sizes: tuple[int, ...]
    dtype: torch.dtype | None = None

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Reads `3,224,224`, `128:torch.int64`, or `:int64` for one number a sample."""
        numbers, colon, type_name = text.partition(":")
        dtype = getattr(torch, type_name.removeprefix("torch."), None)
        parts = [part.strip() for part in numbers.split(",")] if numbers else []
        if (colon and not isinstance(dtype, torch.dtype)) or not all(
            part.isdecimal() and int(part) > 0 for part in parts
        ):
            raise ExportError(f"`{text}` is not a shape; write it as 3,224,224 or 128:int64")
        return cls(tuple(map(int, parts)), dtype)


@dataclass(frozen=True)
class Options:
    random_weights: bool = False
    seq_len: int | None = None
    dtype: torch.dtype | None = None
    """None where the user leaves it to the source."""
    trust_remote_code: bool = False
    shapes: tuple[Shape, ...] = ()
    padded_text: bool = False
    """The inputs will be real sentences, so the model must be told where their padding is."""

    def __post_init__(self) -> None:
        if self.seq_len is not None and self.seq_len < 1:
            raise ExportError(f"--seq-len must be at least 1, not {self.seq_len}")

    @property
    def library_dtype(self) -> torch.dtype:
        """For a library's models, whose type would otherwise vary with how they were stored."""
        return self.dtype or torch.float32

    def refuse_seq_len(self, name: str) -> None:
        if self.seq_len is not None:
            raise ExportError(f"{name} takes no tokens; leave out --seq-len")

    def reshape(self, name: str, inputs: Sequence[Input]) -> tuple[Input, ...]:
        """`inputs`, with the first of them as `--shape` gives them."""
        if len(self.shapes) > len(inputs):
            raise ExportError(
                f"{name} takes {', '.join(item.name for item in inputs)}, but there are "
                f"{len(self.shapes)} shapes; give -s once for each input"
            )
        changed = (
            replace(item, shape=shape.sizes, dtype=shape.dtype or item.dtype)
            for item, shape in zip(inputs, self.shapes, strict=False)
        )
        return (*changed, *inputs[len(self.shapes) :])
