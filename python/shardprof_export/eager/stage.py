"""Consecutive layers of a model, as a worker or the exporter's check runs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardprof_export import outputs
from shardprof_export.archive import dtype_named
from shardprof_export.eager import conversation, templates
from shardprof_export.eager.replay import Cut, Replay
from shardprof_export.eager.templates import Point, Template

Entry = Mapping[str, Any]
"""A layer. For each kind of pass, `starts` and `stops` have its cuts, and null at the model's ends.
`idle` lists the kinds in which it does nothing, and `cache` the paths of its part of the cache."""

FORWARD, PREFILL, DECODE = "forward", "prefill", "decode"
_IDS = {
    "dtype": "torch.int64",
    "shape": [{"of": term, "times": 1, "plus": 0, "most": None} for term in ("batch", "tokens")],
    "input": 0,
}


@dataclass
class Program:
    """A whole model, though it may lack the weights of most layers."""

    module: torch.nn.Module
    run: Callable[..., object]
    described: Mapping[str, Any]
    """It has the templates of the `inputs`, or else the description of its `generation`."""
    large: dict[str, torch.Tensor] = field(default_factory=dict)
    """The prompt's large inputs."""

    @cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        return dict(self.module.named_modules())

    @cached_property
    def caller(self) -> conversation.Caller:
        return conversation.Caller(self.module, self.described["generation"], self.large)

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for _, tensor in outputs.leaves(outputs.plain(self.run(*inputs)))]


def _count_along(term: str, values: Sequence[Template], given: Sequence[torch.Tensor]) -> int:
    """The batch or the tokens, as these tensors show them; 0 if none does."""
    for value, tensor in zip(values, given, strict=True):
        for size, actual in zip(value["shape"], tensor.shape, strict=True):
            if isinstance(size, dict) and size["of"] == term and size["most"] is None:
                return int((actual - size["plus"]) // size["times"])
    return 0


def _resized(tensor: torch.Tensor, shape: Sequence[int], first: Mapping[int, int]) -> torch.Tensor:
    """Cuts it short or repeats it. Along some dimensions it starts further on."""
    for dim, size in enumerate(shape):
        if size != tensor.size(dim):
            indices = (torch.arange(size) + first.get(dim, 0)) % tensor.size(dim)
            tensor = tensor.index_select(dim, indices)
    return tensor


class Stage:
    def __init__(
        self, program: Program, layers: Sequence[Entry], mark: Callable[[], object] = lambda: None
    ) -> None:
        self._program, self._layers, self._mark = program, layers, mark
        self.device = torch.device("cpu")
        self.prompt = 0
        """The length of the latest prompt."""

    @cached_property
    def caches(self) -> conversation.Caches:
        own = [tuple(path) for layer in self._layers for path in layer["cache"]]
        program = self._program
        return conversation.Caches(program.caller, program.described["generation"], own)

    def _cuts(self, kind: str) -> tuple[Cut | None, Cut | None]:
        return self._layers[0]["starts"][kind], self._layers[-1]["stops"][kind]

    def _takes(self, kind: str) -> Sequence[Template]:
        start = self._cuts(kind)[0]
        values: Sequence[Template] = (
            start["values"] if start else self._program.described.get("inputs", [_IDS])
        )
        return values

    def _replay(
        self, kind: str, at: Point, run: Any, given: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        def blanks() -> list[torch.Tensor]:
            return [
                torch.ones(
                    templates.shape_at(one, at),
                    dtype=dtype_named(one["dtype"]),
                    device=self.device,
                )
                for one in self._program.described.get("inputs", [_IDS])
            ]

        replay = Replay(self._program.modules, *self._cuts(kind), at, self.device, self._mark)
        return replay(run, blanks, given)

    def forward(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if len(given) != len(self._takes(FORWARD)):
            raise ValueError(f"it takes {len(self._takes(FORWARD))} tensors, not {len(given)}")
        at = Point(_count_along("batch", self._takes(FORWARD), given))
        return self._replay(FORWARD, at, self._program.forward, given)

    def tokens_in(self, prompt: Sequence[torch.Tensor]) -> int:
        """Of what a prompt has become by this stage."""
        return _count_along("tokens", self._takes(PREFILL), prompt)

    def prefill(self, given: Sequence[torch.Tensor], user: int) -> list[torch.Tensor]:
        self.prompt = tokens = self.tokens_in(given)
        at = Point.of_prompt(tokens)
        cache = self.caches.for_prefill(user, at, self.device)
        return self._replay(PREFILL, at, self._program.caller.for_pass(cache, at), given)

    def hold(self, batch: int, context: int) -> None:
        """Makes up the cache for such a decode, so that a profile can time any with no prompt."""
        self.caches.make_up(self._decode_at(batch, context), self.device)

    def decode(self, given: Sequence[torch.Tensor], user: int, context: int) -> list[torch.Tensor]:
        if all(DECODE in layer["idle"] for layer in self._layers):
            self._mark()
            self._mark()
            return list(given)
        at = self._decode_at(_count_along("batch", self._takes(DECODE), given), context)
        cache = self.caches.for_decode(user, at, self.device)
        return self._replay(DECODE, at, self._program.caller.for_pass(cache, at), given)

    def _decode_at(self, batch: int, context: int) -> Point:
        return Point(batch, 1, context, min(self.prompt or context, context - 1))

    def start_of(self, prompt: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
        """What a prompt of only its first tokens would have become."""
        at = Point.of_prompt(tokens)
        pairs = zip(self._takes(PREFILL), prompt, strict=True)
        return [_resized(tensor, templates.shape_at(one, at), {}) for one, tensor in pairs]

    def tokens_of(
        self, prompt: Sequence[torch.Tensor], batch: int, context: int, first: int
    ) -> list[torch.Tensor]:
        """An input for a decode, in which each user has one of the prompt's tokens."""
        at = self._decode_at(batch, context)
        known = list(zip(self._takes(PREFILL), prompt, strict=True))
        made = []
        for value in self._takes(DECODE):
            shape, dtype = templates.shape_at(value, at), dtype_named(value["dtype"])
            alike = [
                pair for pair in known if (pair[1].dtype, pair[1].dim()) == (dtype, len(shape))
            ]
            alike.sort(key=lambda pair: pair[0].get("path") != value.get("path"))
            if not alike:
                is_position = "position_ids" in value.get("path", ())  # A model may check it.
                made.append(torch.full(shape, context if is_position else 1, dtype=dtype))
                continue
            source, tensor = alike[0]
            growing = [dim for dim, size in enumerate(source["shape"]) if isinstance(size, dict)]
            lone = templates.shape_at(value, at._replace(batch=1))
            users = [
                _resized(tensor, lone, dict.fromkeys(growing, first + n)) for n in range(batch)
            ]
            dims = [dim for dim, size in enumerate(shape) if size != lone[dim]]
            made.append(torch.cat(users, dims[0]) if dims else users[0])
        return made
