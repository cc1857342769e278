"""What every source of models hands to the tracer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from shardprof_export.errors import UntraceableError
from shardprof_export.weights import SEED, Weights

if TYPE_CHECKING:
    from shardprof_export.eager.shares import Division

__all__ = ["SEED", "Input", "Model", "NoKernelsError", "Quantised", "Vocabulary", "cast"]


@dataclass(frozen=True)
class Input:
    """One argument of the model's `forward`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Without the batch dimension."""
    limit: int | None = None
    """For integers: the valid values are [0, limit)."""
    marks_padding: bool = False
    """Has ones for the tokens of a sentence, and zeros after them."""
    given: torch.Tensor | None = field(default=None, compare=False)
    """A batch from the user, which tells the device, and which integers are valid."""
    batched: bool = True
    """If not, it is `given` as it is, and `shape` has all its dimensions."""

    def __str__(self) -> str:
        return f"{self.name} {','.join(map(str, self.shape))}:{self.dtype}".replace(":torch.", ":")

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def example(self, batch_size: int, generator: torch.Generator) -> torch.Tensor:
        """A batch of valid random values."""
        if self.given is None:
            return self._random(batch_size, generator)
        if not self.batched:
            return self.given.clone()
        if self.is_integer and self.limit is None:
            return self.given[torch.arange(batch_size) % len(self.given)]
        return self._random(batch_size, generator).to(self.given.device)

    def _random(self, batch_size: int, generator: torch.Generator) -> torch.Tensor:
        size = (batch_size, *self.shape)
        if not self.is_integer:
            return torch.randn(size, dtype=self.dtype, generator=generator)
        if self.limit is not None:
            return torch.randint(self.limit, size, dtype=self.dtype, generator=generator)
        ones = torch.ones(size, dtype=self.dtype)
        if self.marks_padding:
            # Given no padding, a model may take a shortcut that the trace would keep.
            ones[-1, ..., 1 + size[-1] // (batch_size + 1) :] = 0
        return ones

    def metadata(self) -> dict[str, object]:
        """This input's entry in `shardprof.json`."""
        limit = {} if self.limit is None else {"limit": self.limit}
        whole = {} if self.batched else {"batched": False}
        return {
            "name": self.name,
            "dtype": str(self.dtype),
            "shape": list(self.shape),
            **limit,
            **whole,
        }


@dataclass(frozen=True)
class Vocabulary:
    """Where a model's tokenizer is, and the ids that the model itself expects."""

    repo: str
    pad_id: int | None = None
    decoder_start_id: int | None = None


@dataclass(frozen=True)
class Quantised:
    """How the checkpoint stores the weights that a model only stands in for."""

    method: str
    bytes_by_weight: Mapping[torch.Tensor, int]


class NoKernelsError(UntraceableError):
    """A quantised checkpoint has failed in its own modules, so a stand-in must take its place."""

    def __str__(self) -> str:
        return self.cause


@dataclass(frozen=True)
class Model:
    """A module, how to call it and what is known about it."""

    name: str
    module: torch.nn.Module
    inputs: tuple[Input, ...]
    run: Callable[..., object]
    """Calls `module`, given one tensor for each of `inputs`."""
    cuts: tuple[str, ...] | None = None
    """The modules before whose call the splitter cuts, in order. None leaves it to the splitter."""
    batch_size: int | None = None
    """Set where the model takes no other."""
    vocabulary: Vocabulary | None = None
    repos: tuple[str, ...] = ()
    """The hub repositories or folders that it was made from."""
    files: tuple[Path, ...] = ()
    """Other files that it was made from."""
    revision: str | None = None
    """Of the first of `repos`, where that is on the hub."""
    commit: str = ""
    config_hash: str = ""
    quantised: Quantised | None = None
    has_kernels: bool = False
    """It is a quantised checkpoint in its own modules, and so no stand-in."""
    warnings: tuple[str, ...] = ()
    weights: Weights = field(default_factory=Weights)
    program: "torch.export.ExportedProgram | None" = None
    """Of a source that is one already, if it is to be compiled."""
    trains: bool = False
    """It is traced in training mode, and its weights go on wanting gradients."""
    in_eval_mode: tuple[torch.nn.Module, ...] = ()
    """Parts that stay so even then."""
    is_plain: bool = False
    """It is a class of transformers, called with its inputs by name, so its config tells all."""
    loaded_by: Mapping[str, object] = field(default_factory=dict)
    """What a worker needs to load it again."""
    division: "Division | None" = None
    """Under tensor parallelism, its weights are narrowed to one rank's share."""

    def set_mode(self) -> None:
        self.module.train(self.trains)
        for part in self.in_eval_mode:
            part.eval()

    def examples(self, batch_size: int, seed: int = SEED) -> tuple[torch.Tensor, ...]:
        """New tensors on every call, since a model may write to its inputs."""
        generator = torch.Generator().manual_seed(seed)
        return tuple(item.example(batch_size, generator) for item in self.inputs)

    def description(self) -> dict[str, object]:
        """The keys that a manifest and `shardprof.json` both have."""
        keys = {
            "repository": self.weights.origin and self.weights.origin.repository,
            "config_hash": self.config_hash,
            "quantisation": self.quantised and self.quantised.method,
            "shared_caches": _shared_caches(self.module),
        }
        return {key: value for key, value in keys.items() if value}

    def metadata(self) -> dict[str, object]:
        """The content of `shardprof.json`."""
        sizes = self.quantised.bytes_by_weight if self.quantised else {}
        weights = self.module.named_parameters(remove_duplicate=False) if sizes else ()
        quantised = {name: sizes[weight] for name, weight in weights if weight in sizes}
        return {
            **self.description(),
            **({"quantised_bytes": quantised} if quantised else {}),
            "name": self.name,
            "inputs": [item.metadata() for item in self.inputs],
            **({} if self.cuts is None else {"cuts": list(self.cuts)}),
            **({} if self.batch_size is None else {"batch_size": self.batch_size}),
            **({"commit": self.commit} if self.commit else {}),
            **({"training": True} if self.trains else {}),
            **({"stand_ins": True} if self.weights.are_stand_ins else {}),
            **({"warnings": list(self.warnings)} if self.warnings else {}),
        }


def _shared_caches(root: torch.nn.Module) -> dict[str, str]:
    """For each attention that reads the keys and values of an earlier one, that one's path.

    transformers marks those. Each reads the last of its kind that computes its own.
    """
    owners: dict[object, str] = {}
    shared = {}
    for path, part in root.named_modules():
        reads_another = getattr(part, "is_kv_shared_layer", None)
        kind = getattr(part, "is_sliding", None)
        if reads_another is False:
            owners[kind] = path
        elif reads_another is True and kind in owners:
            shared[path] = owners[kind]
    return shared


def cast(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """`Module.to` would make complex weights real too."""
    apply: Callable[..., object] = module._apply
    apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    return module
