"""The safetensors files of a repository or folder, as places that weights stay in."""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
import torch
from huggingface_hub import errors

from shardprof_export import weights
from shardprof_export.errors import ExportError, summarise, warn
from shardprof_export.hf import hub
from shardprof_export.weights import Origin, Pieces, Weights

FLOATING = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class FileNames:
    """The paths, within a repository, of a checkpoint's one file and of the index of its shards."""

    single: str = "model.safetensors"
    index: str = "model.safetensors.index.json"


@dataclass(frozen=True)
class Header:
    """What a safetensors file says of one tensor."""

    dtype: str
    shape: list[int]

    @property
    def nbytes(self) -> int:
        """A type's name starts with its bits, as in F8_E4M3, unless it is BOOL."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Gaps:
    """The names of the weights that a checkpoint has nothing for, or something of another shape."""

    missing: frozenset[str]
    mismatched: frozenset[str]


class Shards:
    """A shard that is only on the hub is not fetched, and is known by the index alone."""

    def __init__(self, repo: str, revision: str | None, names: FileNames, first: Path) -> None:
        """`first` is where the index is on this machine, or else the single file."""
        inner = PurePosixPath(names.index).parent
        self._repo = "" if Path(repo).is_dir() else repo
        self._commit = hub.commit_of(repo, revision)
        self._folder = first.parents[len(inner.parts)]
        self._single = names.single
        self.headers: dict[str, Header] = {}
        """By key, of the files that are on this machine."""
        self.is_sharded = first == self._folder / names.index
        self.files: dict[str, str]
        """By key, as paths within the repository."""
        if self.is_sharded:
            listed = hub.read_json(repo, names.index, revision)["weight_map"]
            self.files = {key: str(inner / name) for key, name in listed.items()}
        else:
            self.files = dict.fromkeys(self._read_header(names.single), names.single)
        for name in sorted(set(self.files.values())) if self.is_sharded else ():
            if (self._folder / name).exists():
                self._read_header(name)
            elif not self._repo:
                warn(f"{self._folder / name} is missing, so the layers that need it cannot run")

    def _open(self, name: str) -> Any:
        path = self._folder / name
        if not path.exists():
            raise ExportError(f"{path} is missing; put it back")
        try:
            # The library takes only names that are UTF-8.
            with path.open("rb") as file:
                return safetensors.safe_open(f"/proc/self/fd/{file.fileno()}", "pt")
        except safetensors.SafetensorError as error:
            raise ExportError(
                f"{path} is truncated or damaged ({summarise(error)}); download or save it again"
            ) from error

    def _read_header(self, name: str) -> list[str]:
        with self._open(name) as file:
            keys: list[str] = file.keys()
            for key in keys:
                tensor = file.get_slice(key)
                self.headers[key] = Header(tensor.get_dtype(), tensor.get_shape())
        return keys

    def some_headers(self) -> Mapping[str, Header]:
        """Fetches the first shard if none is on this machine yet."""
        if self._repo and not self.headers:
            hub.fetch_weights(self._repo, [first := min(self.files.values())], self._commit)
            self._read_header(first)
        return self.headers

    def _read(self, pieces: Pieces) -> torch.Tensor:
        parts = []
        for name, key in pieces:
            if self._repo:
                hub.fetch_weights(self._repo, [name], self._commit)
            with self._open(name) as file:
                parts.append(file.get_tensor(key).flatten())
        return torch.cat(parts)

    def _origin(self) -> Origin:
        """The digest must not depend on which shards are there yet."""
        tail_bytes = 1 << 16
        digest = hashlib.sha256(self._commit.encode())
        if not self.is_sharded:
            with (path := self._folder / self._single).open("rb") as file:
                file.seek(-min(tail_bytes, path.stat().st_size), os.SEEK_END)
                digest.update(file.read())
        return Origin(self._folder, self._repo, digest.hexdigest()[:16])

    def _first_rows(self, pieces: Pieces) -> torch.Tensor:
        name, key = pieces[0]
        if self._repo:
            hub.fetch_weights(self._repo, [name], self._commit)
        with self._open(name) as file:
            rows: torch.Tensor = file.get_slice(key)[:1024]
        return rows.float()

    def untie_what_differs(self, module: torch.nn.Module, recipes: Mapping[str, Pieces]) -> None:
        """As transformers does where a config ties weights that were trained apart."""
        firsts: dict[torch.Tensor, Pieces] = {}
        for name, weight in list(module.named_parameters(remove_duplicate=False)):
            if not (pieces := recipes.get(name)) or firsts.setdefault(weight, pieces) == pieces:
                continue
            if not self._first_rows(pieces).equal(self._first_rows(firsts[weight])):
                path, _, own = name.rpartition(".")
                setattr(module.get_submodule(path), own, torch.nn.Parameter(weight.clone()))

    def _fits(self, pieces: Pieces, tensor: torch.Tensor) -> bool:
        shapes = [self.headers[key].shape if key in self.headers else None for _, key in pieces]
        if len(shapes) == 1:
            return shapes[0] in (None, list(tensor.shape))
        return None in shapes or sum(math.prod(s or ()) for s in shapes) == tensor.numel()

    def are_floating(self, pieces: Pieces) -> bool:
        return all(self.headers[key].dtype in FLOATING for _, key in pieces if key in self.headers)

    def gaps_for(self, module: torch.nn.Module, recipes: Mapping[str, Pieces]) -> Gaps:
        tensors = module.state_dict(keep_vars=True)
        given = {tensors[name] for name in recipes}
        return Gaps(
            frozenset(name for name, tensor in tensors.items() if tensor not in given),
            frozenset(name for name in recipes if not self._fits(recipes[name], tensors[name])),
        )

    def behind_skeleton(self, module: torch.nn.Module, recipes: Mapping[str, Pieces]) -> Weights:
        """Gives it stand-ins. `recipes` are by the names of its weights."""
        sources = weights.give_stand_ins(module)
        for name, tensor in reversed(module.state_dict(keep_vars=True).items()):
            pieces = recipes.get(name)
            if pieces and tensor in sources:
                sources[tensor] = weights.Source(0.0, sources[tensor].deviation, pieces)
            elif pieces and tensor.is_floating_point():
                sources[tensor] = weights.source_like(tensor, pieces)
            elif pieces and self._fits(pieces, tensor):  # Indices, which a trace may depend on.
                tensor.copy_(self._read(pieces).view(tensor.shape))
        return Weights(sources, are_stand_ins=True, origin=self._origin())

    def behind_loaded(self, module: torch.nn.Module, recipes: Mapping[str, Pieces]) -> Weights:
        """For the weights that the model's library has loaded as they are stored."""
        sources = {
            weight: weights.source_like(weight, recipes[name])
            for name, weight in weights.separate_tensors(module).items()
            if name in recipes
            and self.are_floating(recipes[name])
            and self._read(recipes[name]).to(weight.dtype).equal(weight.flatten())
        }
        return Weights(sources, origin=self._origin() if sources else None)


def find(repo: str, revision: str | None, names: FileNames | None = None) -> Shards | None:
    """None if the weights are in another format. The names are by default those of transformers."""
    names = names or FileNames()
    if Path(repo).is_dir():
        found = [Path(repo, n) for n in (names.single, names.index) if Path(repo, n).is_file()]
        return Shards(repo, revision, names, found[0]) if found else None
    if hub.read_optional_json(repo, names.index, revision):
        return Shards(repo, revision, names, hub.fetch(repo, names.index, revision))
    try:
        return Shards(repo, revision, names, *hub.fetch_weights(repo, [names.single], revision))
    except errors.EntryNotFoundError:
        return None
