"""Keeps a model's weights out of memory, and out of the files that are written.

A large model is built with no storage, and is traced and checked with stand-ins, which many weights
share. In a file, a weight can be a reference: to its checkpoint, or to a seed. The worker fills
those in, one layer at a time. docs/formats.md describes a reference.
"""

import contextlib
import ctypes
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from unittest import mock

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

SEED = 0
LINK_NAME = "shardprof_checkpoint"

HELD_BYTES = 600_000_000
"""A model up to this size is traced and checked with its own weights."""
_SMALL_ELEMENTS = 1 << 14
"""Fewer, as in a norm or a bias, take little more room than a reference would."""
_MARK = b"shardprof weight "

_Module = TypeVar("_Module", bound=torch.nn.Module)

Pieces = tuple[tuple[str, str], ...]
"""The files and keys of the tensors whose elements, one after another, are those of a weight."""


LOADS_WHOLE = ContextVar("LOADS_WHOLE", default=False)
"""While it is set, no model gets stand-ins."""


_ARE_UNWANTED = ContextVar("ARE_UNWANTED", default=False)


@contextlib.contextmanager
def unwanted() -> Iterator[None]:
    """Meanwhile every seeded model gets stand-ins, as a worker brings the weights itself."""
    token = _ARE_UNWANTED.set(True)
    try:
        yield
    finally:
        _ARE_UNWANTED.reset(token)


class Holder(Protocol):
    """A module, or what holds weights as one does."""

    def parameters(self) -> Iterable[torch.Tensor]: ...
    def buffers(self) -> Iterable[torch.Tensor]: ...


class NeedsWeightsError(Exception):
    """Values of stand-ins would end up in a file. The message says how."""


@dataclass(frozen=True)
class Source:
    mean: float
    deviation: float
    """These two are of its seeded values, which also stand in for those of a checkpoint."""
    pieces: Pieces = ()


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint is."""

    folder: Path
    repository: str
    """On the hub, which has the files that the folder lacks; empty for the user's own folder."""
    digest: str
    """Tells it from another with the same keys."""


@dataclass(frozen=True)
class Weights:
    """Those of a model that a file need not hold."""

    sources: Mapping[torch.Tensor, Source] = field(default_factory=dict)
    are_stand_ins: bool = False
    origin: Origin | None = None
    trains: bool = False
    """A reference then says whether its weight wants a gradient."""

    @cached_property
    def _storages(self) -> set[int]:
        return set(map(_storage_of, self.sources))

    @cached_property
    def _seeds(self) -> dict[torch.Tensor, int]:
        return {tensor: seed for seed, tensor in enumerate(self.sources)}

    def files_of(self, script: Holder) -> list[str]:
        sources = (self.sources[t] for t in _tensors_of(script) if t in self.sources)
        return sorted({file for source in sources for file, _ in source.pieces})

    def bytes_of(self, script: Holder) -> int:
        return sum(tensor.nbytes for tensor in _tensors_of(script) if tensor in self.sources)

    def link_into(self, folder: Path) -> None:
        """A file's references are to the checkpoint that this link beside it leads to."""
        if self.origin is not None:
            (folder / LINK_NAME).unlink(missing_ok=True)
            (folder / LINK_NAME).symlink_to(self.origin.folder.absolute())

    @contextlib.contextmanager
    def as_references(self, script: torch.jit.ScriptModule) -> Iterator[None]:
        """Meanwhile the script's weights are bytes that say where they come from."""
        if self.are_stand_ins:
            _refuse_baked(script, self._storages)
        with contextlib.ExitStack() as stack:
            for tensor in set(_tensors_of(script)) & self.sources.keys():
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.requires_grad_(False).data = self._reference(tensor)
            yield

    def reference_to(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None for a weight that a file must hold."""
        if tensor in self.sources:
            return self._reference(tensor)
        if self.are_stand_ins and _storage_of(tensor) in self._storages:
            raise NeedsWeightsError("its program takes a weight for a constant")
        return None

    def _reference(self, tensor: torch.Tensor) -> torch.Tensor:
        entry = {"dtype": str(tensor.dtype), "shape": tensor.shape, "seed": self._seeds[tensor]}
        entry |= vars(self.sources[tensor])
        entry |= {"digest": self.origin.digest} if self.origin else {}
        entry |= {"trained": True} if self.trains and tensor.requires_grad else {}
        return torch.tensor(list(_MARK + json.dumps(entry).encode()), dtype=torch.uint8)

    @contextlib.contextmanager
    def altered(self) -> Iterator[None]:
        """Meanwhile the stand-ins have other values, to show what depends on them."""
        with contextlib.ExitStack() as stack:
            for tensor in {_storage_of(tensor): tensor for tensor in self.sources}.values():
                pool = tensor.new_empty(0).set_(tensor.untyped_storage())
                stack.callback(pool.copy_, pool.clone())
                pool.add_(0.01)
            yield

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds whatever runs the model."""
        if not self.are_stand_ins:
            return contextlib.nullcontext()
        # Left to adapt, glibc keeps activations in its heap, which grows with every block.
        mmap_threshold, own_mapping_bytes = -3, 1 << 19
        if not _ARE_UNWANTED.get():  # A worker measures under the allocator's own settings.
            ctypes.CDLL(None).mallopt(mmap_threshold, own_mapping_bytes)
        return _folding_products(self._storages)


def _tensors_of(module: Holder) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _refuse_baked(script: torch.jit.ScriptModule, storages: set[int]) -> None:
    graph: Any = script.inlined_graph
    for node in graph.findAllNodes("prim::Constant"):
        is_tensor = node.hasAttribute("value") and node.kindOf("value") == "t"
        if is_tensor and _storage_of(node.t("value")) in storages:
            raise NeedsWeightsError("its trace takes a weight for a constant")


def source_in(stored: torch.Tensor) -> Source | None:
    """Of bytes that are a reference."""
    if stored[: len(_MARK)].numpy().tobytes() != _MARK:
        return None
    entry = json.loads(stored[len(_MARK) :].numpy().tobytes())
    return Source(entry["mean"], entry["deviation"])


def fill_like(flat: torch.Tensor, source: Source) -> None:
    """With values of its size, which are not those that a worker gives it."""
    flat.copy_(_pool(len(flat), flat.dtype, source.deviation)[: len(flat)]).add_(source.mean)


def is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() >= _SMALL_ELEMENTS


def source_like(tensor: torch.Tensor, pieces: Pieces = ()) -> Source:
    """Rounded, so that every machine finds the same."""
    sample = tensor.detach().flatten()[:: tensor.numel() // _SMALL_ELEMENTS + 1].double()
    figures = sample.mean(), sample.std(correction=0)
    mean, deviation = (float(f"{figure.nan_to_num():.2g}") for figure in figures)
    return Source(mean if abs(mean) > deviation / 10 else 0.0, deviation, pieces)


def separate_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The large parameters that each fill a storage of their own, by name."""
    users = Counter(map(_storage_of, _tensors_of(module)))
    return {
        name: weight
        for name, weight in module.named_parameters()
        if is_large(weight)
        and weight.layout == torch.strided
        and weight.is_contiguous()
        and users[_storage_of(weight)] == 1
    }


def skeleton(build: Callable[[], _Module]) -> _Module | None:
    """The model with no storage for its large parameters. None if its code needs their values."""
    if LOADS_WHOLE.get():
        return None
    replaced = WeakIdKeyDictionary()

    def without_storage(_module: object, _name: str, weight: torch.Tensor) -> torch.Tensor:
        if weight.is_meta or not is_large(weight):
            return weight
        empty = torch.nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        kept: torch.Tensor = replaced.setdefault(weight, empty)
        return kept

    # Untouched memory costs nothing, but the kernel refuses more than it has.
    def empty(*args: Any, **kwargs: Any) -> torch.Tensor:
        bare = usual_empty(*args, **kwargs | {"device": "meta"})
        return bare if bare.nbytes > HELD_BYTES else usual_empty(*args, **kwargs)

    usual_empty: Callable[..., torch.Tensor] = torch.empty
    with (
        mock.patch.object(torch, "empty", empty),
        register_module_parameter_registration_hook(without_storage),  # type: ignore[arg-type]
        contextlib.suppress(Exception),
    ):
        return build()
    return None


def is_too_large(module: torch.nn.Module) -> bool:
    return sum(weight.nbytes for weight in module.parameters()) > HELD_BYTES


def _deviation_for(weight: torch.Tensor, holder: torch.nn.Module) -> float:
    """With it a product keeps the size of its input."""
    is_convolution = isinstance(holder, torch.nn.modules.conv._ConvNd)
    inputs = math.prod(weight.shape[1:] if is_convolution else weight.shape[-1:])
    return float(f"{inputs**-0.5:.2g}")


def _pool(elements: int, dtype: torch.dtype, deviation: float) -> torch.Tensor:
    period = 1_000_003  # a prime, so that no two rows of a matrix are the same
    generator = torch.Generator().manual_seed(SEED)
    values = torch.randn(min(period, elements), generator=generator).mul_(deviation).to(dtype)
    return values.repeat(-(-elements // len(values)))


def _strides_for(weight: torch.Tensor) -> tuple[int, ...]:
    """The rows of a huge matrix overlap, so that one which no machine can hold has a stand-in."""
    huge_bytes, row_step = 64_000_000, 128
    shape = list(weight.shape)
    if weight.nbytes > huge_bytes and weight.dim() > 1:
        shape[-1] = min(shape[-1], row_step)
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _span_of(weight: torch.Tensor) -> int:
    steps = zip(weight.shape, _strides_for(weight), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def give_stand_ins(module: torch.nn.Module) -> dict[torch.Tensor, Source]:
    """To a skeleton. They are views of a few pools of seeded values."""
    places = defaultdict(list)
    for holder in module.modules():
        for name, weight in holder._parameters.items():
            if weight is not None and weight.is_meta:
                places[weight].append((holder, name))
    kinds = defaultdict(list)
    for weight, held in places.items():
        kinds[weight.dtype, _deviation_for(weight, held[0][0])].append(weight)
    step = 64  # elements from one view to the next, so that they differ and stay aligned
    sources: dict[torch.Tensor, Source] = {}
    for (dtype, deviation), alike in kinds.items():
        longest = max(map(_span_of, alike))
        pool = _pool(longest + step * len(alike), dtype, deviation)
        for index, weight in enumerate(alike):
            view = pool.as_strided(weight.shape, _strides_for(weight), step * index)
            stand_in = torch.nn.Parameter(view, weight.requires_grad)
            # Small embeddings would drown in what the blocks add, and all tokens become alike.
            only_embeds = all(
                isinstance(holder, torch.nn.Embedding) for holder, _ in places[weight]
            )
            sources[stand_in] = Source(0.0, 1.0 if only_embeds else deviation)
            for holder, name in places[weight]:
                holder._parameters[name] = stand_in
    return sources


def seeded(build: Callable[[], _Module]) -> tuple[_Module, Weights]:
    """The model that `build` makes with random weights."""
    torch.manual_seed(SEED)
    module = skeleton(build)
    if module is not None and (is_too_large(module) or _ARE_UNWANTED.get()):
        return module, Weights(give_stand_ins(module), are_stand_ins=True)
    torch.manual_seed(SEED)
    module = build()
    return module, Weights({w: source_like(w) for w in separate_tensors(module).values()})


@contextlib.contextmanager
def _folding_products(storages: set[int]) -> Iterator[None]:
    """Multiplies by a stand-in as if its first rows repeated, which takes a fraction of the time.

    Every element of the input still counts. A trace does not show it, as the tracer comes first.
    """
    least_rows = 64
    key = torch._C.DispatchKey.BackendSelect  # every call passes it, and no product uses it

    def product(operator: Any, place: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        given, weight = args[place : place + 2]
        if _storage_of(weight) in storages:
            rows = weight.size(-2)
            kept = next((n for n in range(least_rows, rows, 8) if rows % n == 0), rows)
            folded = given.unflatten(-1, (rows // kept, kept)).sum(-2)
            first_rows = weight.narrow(-2, 0, kept)
            if weight.stride(-2) == 1 and weight.stride(-1) < kept:  # They overlap.
                first_rows = first_rows.mT.contiguous().mT
            args = (*args[:place], folded, first_rows, *args[place + 2 :])
            # Many CPUs have no kernel for 16 bits, and take ten times as long for them.
            if operator is aten.mm.default and folded.element_size() < 4:
                wide = (folded.float(), first_rows.float())
                return operator.redispatch(keys.remove(key), *wide).to(folded.dtype)
        return operator.redispatch(keys.remove(key), *args, **kwargs)

    def convolution(keys: Any, given: torch.Tensor, *args: Any) -> Any:
        """Many CPUs have no kernel for 16 bits, and take each of a thousand groups in turn."""
        narrow = given.element_size() < 4
        wide = [one.float() if narrow and torch.is_tensor(one) else one for one in (given, *args)]
        return aten.convolution.default.redispatch(keys.remove(key), *wide).to(given.dtype)

    aten = torch.ops.aten
    plain = (aten.mm.default, aten.mm.out, aten.bmm.default, aten._grouped_mm.default)
    places = dict.fromkeys(plain, 0) | {aten.addmm.default: 1}
    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator, place in places.items():
            library.impl(operator, partial(product, operator, place), key.name, with_keyset=True)
        library.impl(aten.convolution.default, convolution, key.name, with_keyset=True)
        yield
