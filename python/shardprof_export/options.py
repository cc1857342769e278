"""The choices that apply to every source of models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from shardprof_export.errors import ExportError, UsageError, does_not_generate, summarise
from shardprof_export.model import Input


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.bool


@dataclass(frozen=True)
class Shape:
    """One `--shape`, or one array of `--inputs`: sizes without the batch, and perhaps a type."""

    sizes: tuple[int, ...]
    dtype: torch.dtype | None = None
    name: str = ""
    given: torch.Tensor | None = field(default=None, compare=False)
    batched: bool = True

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, batch_size: int) -> "Shape":
        """NumPy names an array arr_0 and so on if it was given no name."""
        batched = tensor.shape[:1] == (batch_size,)
        name = "" if name.startswith("arr_") else name
        return cls(tuple(tensor.shape[int(batched) :]), tensor.dtype, name, tensor, batched)

    def shaping(self, item: Input) -> Input:
        """An array has the type that the model is known to take, if that is of its kind."""
        dtype = self.dtype or item.dtype
        if self.given is not None and _kind(dtype) == _kind(item.dtype):
            dtype = item.dtype
        given = self.given if self.given is None else self.given.to(dtype)
        return replace(item, shape=self.sizes, dtype=dtype, given=given, batched=self.batched)

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """Reads `3,224,224`, `128:torch.int64`, or `:int64` for one number a sample."""
        numbers, colon, type_name = text.partition(":")
        dtype = getattr(torch, type_name.removeprefix("torch."), None)
        parts = [part.strip() for part in numbers.split(",")] if numbers.strip("()") else []
        if (colon and not isinstance(dtype, torch.dtype)) or not all(
            part.isdecimal() and int(part) > 0 for part in parts
        ):
            raise ExportError(f"`{text}` is not a shape; write it as 3,224,224 or 128:int64")
        return cls(tuple(map(int, parts)), dtype)


def read_shapes(path: Path) -> tuple[Shape, ...]:
    """Of a .npz or .npy file. The first dimension of its first array is the batch."""
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        tensors = {
            name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            for name, array in arrays.items()
        }
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ExportError(
            f"cannot read arrays from {path} ({summarise(error)}); save it with numpy.savez"
        ) from error
    rows = [len(tensor) for tensor in tensors.values() if tensor.dim() > 0]
    if not rows or 0 in rows:
        raise ExportError(f"{path} has no samples; the first dimension of its arrays is the batch")
    return tuple(Shape.of(name, tensor, rows[0]) for name, tensor in tensors.items())


@dataclass(frozen=True)
class Options:
    random_weights: bool = False
    seq_len: int | None = None
    dtype: torch.dtype | None = None
    """None where the user leaves it to the source."""
    trust_remote_code: bool = False
    shapes: tuple[Shape, ...] = ()
    revision: str | None = None
    padded_text: bool = False
    """The inputs will be real sentences, so the model must be told where their padding is."""
    generation: bool = False
    """The model is to be cut into a decoder's layers, and so needs no inputs."""
    context: int = 0
    """For generation: the tokens that it must have positions for."""
    runtime: str = "torchscript"
    trains: bool = False
    images: int = 0
    """For generation: the pictures in each prompt."""
    image_size: tuple[int, int] | None = None
    """The height and width of a picture, in pixels."""
    wants_kernels: bool = False
    """A quantised checkpoint is to run in its own modules, in eager PyTorch, if it can."""
    kernel_obstacle: str = ""
    """Why it cannot, where that is known before it is loaded."""

    def __post_init__(self) -> None:
        if self.trains and self.compiles:
            raise UsageError("a compiled layer has no backward pass; leave out --runtime aoti")
        if self.seq_len is not None and self.seq_len < 1:
            raise ExportError(f"--seq-len must be at least 1, not {self.seq_len}")

    @property
    def compiles(self) -> bool:
        return self.runtime == "aoti"

    @property
    def library_dtype(self) -> torch.dtype:
        """For a library's models. Where a checkpoint says its type, its source has set `dtype`."""
        return self.dtype or torch.float32

    def refuse_seq_len(self, name: str) -> None:
        if self.seq_len is not None:
            raise ExportError(f"{name} takes no tokens; leave out --seq-len")

    def refuse_generation(self, name: str) -> None:
        if self.generation:
            raise does_not_generate(name, "no decoder of transformers")

    def refuse_revision(self, name: str) -> None:
        if self.revision is not None:
            raise ExportError(
                f"nothing of {name} comes from the Hugging Face hub; leave out --revision"
            )

    @property
    def has_arrays(self) -> bool:
        return any(shape.given is not None for shape in self.shapes)

    def named_among(self, arguments: Collection[str]) -> list[str]:
        return [shape.name for shape in self.shapes if shape.name in arguments]

    def reshape(self, name: str, inputs: Sequence[Input]) -> tuple[Input, ...]:
        """`inputs`, as the shapes with their names give them, and the others in order."""
        names = [item.name for item in inputs]
        chosen = {shape.name: shape for shape in self.shapes if shape.name in names}
        rest = [shape for shape in self.shapes if shape.name not in chosen]
        places = [name for name in names if name not in chosen]
        # Named arrays that are too many are left out, and the split says so.
        if len(rest) > len(places) and not (chosen and all(shape.name for shape in rest)):
            fix = "" if self.has_arrays else "give -s once for each input, or "
            raise ExportError(
                f"{name} takes {', '.join(names)}, but there are {len(self.shapes)} shapes; {fix}"
                "give --inputs with each array under the name of its argument"
            )
        chosen |= zip(places, rest, strict=False)
        return tuple(chosen[i.name].shaping(i) if i.name in chosen else i for i in inputs)
