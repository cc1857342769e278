"""Calls a model of transformers as its `generate` does, and keeps the library's own caches."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from shardprof_export.archive import dtype_named
from shardprof_export.eager import templates
from shardprof_export.eager.templates import MakeTensor, Path, Point, Template

Description = Mapping[str, Any]
"""How a model generates. It has these keys:

- `cache` is the argument that takes the cache. `empty` and `filled` are the cache's templates.
  Every stage keeps the cache's tensors at the paths in `common`, which depend on no weight.
- `left_out` names the arguments that `generate` does not pass with a new token.
- `fixed` has the templates of the prompt's other inputs, such as pictures. A small one has its
  `values`, and one that has an entry for each token is marked `per_token`.
- With an encoder, `encoded` is the template of its output. If it reads the prompt, the decoder
  starts with the token `start`.
"""

_CPU = torch.device("cpu")


def known_objects(model: Any, device: torch.device) -> dict[str, object]:
    """Those that a cache may refer to."""
    config = model.config
    return {"device": device, "config": config, "text": config.get_text_config(decoder=True)}


class Caller:
    """`large` has those of the prompt's inputs whose values are kept as weights are."""

    def __init__(
        self, model: Any, described: Description, large: Mapping[str, torch.Tensor]
    ) -> None:
        self._model, self._described, self._large = model, described, large
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._takes_positions = "position_ids" in self._accepted and not described["fixed"]

    def _fixed_inputs(self, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
        made = {}
        for name, entry in self._described["fixed"].items():
            if "values" not in entry:
                made[name] = self._large[name]
                continue
            values = entry["values"]
            if entry.get("per_token"):
                values = [values[0] + [0] * (tokens - len(values[0]))]
            dtype = dtype_named(entry["dtype"])
            made[name] = torch.tensor(values, dtype=dtype, device=device)
        return made

    def arguments(self, ids: torch.Tensor, at: Point) -> dict[str, Any]:
        """All but the cache."""
        described, device = self._described, ids.device
        is_prefill = at.tokens == at.context
        given: dict[str, Any] = self._fixed_inputs(at.tokens, device) if is_prefill else {}
        if "encoded" not in described:
            given["input_ids"] = ids
            if "attention_mask" in self._accepted:
                given["attention_mask"] = ids.new_ones(at.batch, at.context)
            if self._takes_positions:
                positions = torch.arange(at.context - at.tokens, at.context, device=device)
                given["position_ids"] = positions.expand(at.batch, -1)
        elif is_prefill and "start" in described:
            given |= {
                "input_ids": ids,
                "decoder_input_ids": ids.new_full((1, 1), described["start"]),
            }
        else:
            given["decoder_input_ids"] = ids
            if not is_prefill:  # The cache has what the decoder needs of them.
                given["encoder_outputs"] = self.built(described["encoded"], at, device)
        for name in () if is_prefill else described["left_out"]:
            given.pop(name, None)
        return given | ({"logits_to_keep": 1} if "logits_to_keep" in self._accepted else {})

    def built(
        self, template: Template, at: Point, device: torch.device, make: MakeTensor | None = None
    ) -> Any:
        """By default its tensors take no memory."""

        def hollow(_path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            return templates.hollow(shape, dtype, device)

        return templates.build(template, at, make or hollow, known_objects(self._model, device))

    def whole_cache(self, form: str, at: Point) -> Any:
        """In its "empty" or its "filled" form, on the CPU, and with zeros for every block."""

        def zeros(_path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype)

        return self.built(self._described[form], at, _CPU, zeros)

    def for_pass(self, cache: Any, at: Point) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
        """A function from the ids to the last token's logits."""

        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            given = self.arguments(inputs[0], at) | {self._described["cache"]: cache}
            return [self._model(**given, use_cache=True).logits[:, -1]]

        return run


def batch_dim(shape: Sequence[object]) -> int:
    """Of one user's tensor in a cache, or of its template."""
    return next(dim for dim, size in enumerate(shape) if size == 1 or "batch" in str(size))


def join(caches: Sequence[Any], paths: Collection[Path]) -> Any:
    """Makes the first that of a batch of them all, one tensor at a time, and empties the others."""
    for path in paths:
        parts = [templates.value_at(cache, path) for cache in caches]
        for cache in caches:
            templates.put(cache, path, None)
        templates.put(caches[0], path, torch.cat(parts, batch_dim(parts[0].shape)))
    return caches[0]


def _consulted(filled: Template, path: Path = ()) -> list[Path]:
    """A model asks the first or last of a kind of its cache's layers how long the context is."""
    parts = filled.get("parts", ()) if isinstance(filled, dict) else ()
    if path[-1:] != ("layers",):
        return [found for key, part in parts for found in _consulted(part, (*path, key))]
    by_kind: dict[str, list[Path]] = {}
    for index, layer in parts:
        by_kind.setdefault(layer["class"], []).append((*path, index))
    return list({one for alike in by_kind.values() for one in (alike[0], alike[-1])})


class Caches:
    """Those of one stage's users. Of the model's cache, the stage has the tensors at `own`."""

    def __init__(self, caller: Caller, described: Description, own: Collection[Path]) -> None:
        self._caller, self._described, self._own = caller, described, set(own)
        self._filled = described["filled"]
        self._kept = self._own | set(map(tuple, described["common"]))
        # Where a cache starts with its state in place, the model writes to that of every block.
        self._is_set_aside = any(
            one.dim() > 1
            for _, one in templates.tensors_in(caller.built(described["empty"], Point(1), _CPU))
        )
        self._foreign = {
            path: templates.template_at(self._filled, path)
            for path in _consulted(self._filled)
            if not any(one[: len(path)] == path for one in own)
        }
        self._held: dict[int, tuple[Any, bool]] = {}
        """By its first user, a cache, and whether it is a batch's. After a prefill it is not."""

    def _made(self, form: str, at: Point, device: torch.device, given: Any = None) -> Any:
        """The stage's own tensors are those of the cache that is given, or else zeros."""
        spare: dict[object, torch.Tensor] = {}

        def make(path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            if path in self._kept and given is not None:
                return templates.value_at(given, path)  # type: ignore[no-any-return]
            if path in self._kept or len(shape) < 2:
                return torch.zeros(shape, dtype=dtype, device=device)
            if not self._is_set_aside:
                return templates.hollow(shape, dtype, device)
            if (shape, dtype) not in spare:
                spare[shape, dtype] = torch.zeros(shape, dtype=dtype, device=device)
            return spare[shape, dtype]

        return self._caller.built(self._described[form], at, device, make)

    def clear(self) -> None:
        self._held.clear()

    def for_prefill(self, user: int, at: Point, device: torch.device) -> Any:
        self._held.pop(user, None)
        self._held[user] = (self._made("empty", at, device), False)
        return self._held[user][0]

    def make_up(self, at: Point, device: torch.device) -> None:
        """In place of all that it holds, one that a decode at that point can go on from."""
        self._held.clear()
        before = at._replace(context=at.context - 1)
        self._held[0] = (self._made("filled", before, device), True)

    def for_decode(self, user: int, at: Point, device: torch.device) -> Any:
        before = at._replace(context=at.context - 1)
        if not self._held[user][1]:
            caches = [self._held.pop(one)[0] for one in range(user, user + at.batch)]
            joined = join(caches, self._kept) if at.batch > 1 else caches[0]
            self._held[user] = (self._made("filled", before, device, joined), True)
        cache = self._held[user][0]
        for path, template in self._foreign.items():
            templates.put(cache, path, self._caller.built(template, before, device))
        return cache

    def tensors(self) -> list[torch.Tensor]:
        return [
            tensor
            for cache, _ in self._held.values()
            for path, tensor in templates.tensors_in(cache)
            if path in self._own
        ]
