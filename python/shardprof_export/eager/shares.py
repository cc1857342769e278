"""Divides a model of transformers among the ranks of tensor parallelism, by its own `tp_plan`.

A rank holds plain tensors, as under the library's own inference, and hooks add up or gather what
the divided modules return. Like the servers, it also divides the vocabulary, and copies the heads
of keys and values where there are fewer of them than ranks.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardprof_export.eager.ranks import ALL_GATHER, ALL_REDUCE, LoneRank
from shardprof_export.errors import ExportError, UsageError

# Each style of a plan has the dimension that it divides, and the pieces that are packed along it.
_DIVIDED = {
    "colwise": (-2, 1),
    "colwise_gather_output": (-2, 1),
    "packed_colwise": (-2, 2),
    "rowwise": (-1, 1),
    "rowwise_split_input": (-1, 1),
    "packed_rowwise": (-1, 2),
}
_ADDING = {"rowwise", "rowwise_split_input", "moe_tp_experts", "all_reduce"}
# The vocabulary is divided whatever the plan says.
_KEPT_WHOLE = {
    "replicated_with_grad_allreduce",
    "mla_kv_a_proj",
    "keep_full_weight",
    "embedding_rowwise",
}


@dataclass(frozen=True)
class _Cut:
    """A weight has so many `parts` along `dim`, in each of the pieces that are `packed` there."""

    dim: int
    parts: int
    packed: int = 1

    def size_in(self, whole: torch.Tensor) -> int:
        return -(-whole.size(self.dim) // self.parts)

    def part_of(self, whole: torch.Tensor, part: int) -> torch.Tensor:
        """A copy. The last part of a vocabulary may end in rows of zeros."""
        size = self.size_in(whole) // self.packed
        pieces = [one.split(size, self.dim)[part] for one in whole.chunk(self.packed, self.dim)]
        lacking = list(whole.shape)
        lacking[self.dim] = size - pieces[0].size(self.dim)
        return torch.cat([*pieces, whole.new_zeros(lacking)], self.dim)


def _plan_of(root: Any) -> dict[str, str]:
    """The style of each module and parameter of its language model, by name."""
    config = root.config.get_text_config(decoder=True) if hasattr(root, "get_decoder") else None
    styles = getattr(config, "base_model_tp_plan", None) or {}
    parts = root.named_modules()
    models = [path for path, one in parts if hasattr(one, "get_decoder") and one.config is config]
    prefix = models[-1] if models else ""
    names = [*dict(root.named_modules()), *dict(root.named_parameters())]
    general = {
        name: re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name.removeprefix(f"{prefix}."))
        for name in names
        if name.startswith(prefix)
    }
    return {name: styles[pattern] for name, pattern in general.items() if pattern in styles}


class Division:
    """It changes the model's modules at once, and its weights only on request."""

    def __init__(self, name: str, root: Any, ranks: LoneRank) -> None:
        self._name, self._root, self.ranks = name, root, ranks
        self._cuts: dict[torch.Tensor, _Cut] = {}
        self._added_once: set[torch.Tensor] = set()
        self._wholes: dict[torch.Tensor, torch.Tensor] = {}
        self._seen: list[tuple[str, str, torch.Size, int]] | None = None
        if not (plan := _plan_of(root)):
            raise UsageError(
                f"{name} has no plan for tensor parallelism in transformers (base_model_tp_plan); "
                "leave out --tensor-parallel"
            )
        config = root.config.get_text_config(decoder=True)
        self._require_parts(config.num_attention_heads, "attention heads")
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        is_latent = bool(getattr(config, "kv_lora_rank", None))
        self.cache_parts = 1 if is_latent else self._parts_of_heads(heads)
        """A server divides the keys and values into so many."""
        parameters = dict(root.named_parameters())
        for path, style in plan.items():
            if style not in {*_DIVIDED, *_ADDING, *_KEPT_WHOLE}:
                raise ExportError(f"{name} divides {path} as {style}, which shardprof cannot")
            if path in parameters and style in _DIVIDED:
                self._divide(path, parameters[path], style, ranks.degree)
            elif path not in parameters:
                self._take_module(path, style)
        self._divide_vocabulary()

    def _require_parts(self, count: int, what: str) -> None:
        if count % self.ranks.degree != 0:
            degrees = ", ".join(str(n) for n in range(1, min(count, 64) + 1) if count % n == 0)
            raise UsageError(
                f"--tensor-parallel {self.ranks.degree} does not divide the {count} {what} of "
                f"{self._name}; these do: {degrees}"
            )

    def _parts_of_heads(self, heads: int) -> int:
        if self.ranks.degree % heads != 0:
            self._require_parts(heads, "heads of keys and values")
        return min(heads, self.ranks.degree)

    def _divide(self, path: str, weight: torch.Tensor, style: str, parts: int) -> None:
        dim, packed = _DIVIDED[style]
        cut = self._cuts[weight] = _Cut(max(dim, -weight.dim()), parts, packed)
        if parts == self.ranks.degree:
            self._require_parts(weight.size(cut.dim) // packed, f"features in {path}")

    def _take_module(self, path: str, style: str) -> None:
        module, degree = self._root.get_submodule(path), self.ranks.degree
        if style in _ADDING:
            self._end_with(path, ALL_REDUCE, self.ranks.add_up)
        if style not in _DIVIDED:
            return
        if type(module) is not torch.nn.Linear:
            raise UsageError(
                f"{path} of {self._name} is a {type(module).__name__}, and tensor parallelism "
                "divides only a plain Linear; merge any adapter, or leave out --tensor-parallel"
            )
        parts = degree
        owner = self._root.get_submodule(path.rpartition(".")[0])
        if style == "colwise" and path.endswith(("k_proj", "v_proj")):
            parts = self._parts_of_heads(module.out_features // getattr(owner, "head_dim", 1))
            if path.endswith("k_proj") and parts < degree:
                owner.num_key_value_groups //= degree // parts
        self._divide(path, module.weight, style, parts)
        if module.bias is not None and style in _ADDING:
            self._added_once.add(module.bias)
        elif module.bias is not None:
            self._divide(path, module.bias, style, parts)
        if style == "colwise_gather_output":
            self._end_with(path, ALL_GATHER, self.ranks.gather)
        if style == "rowwise_split_input":
            module.register_forward_pre_hook(
                lambda _, given: given[0].chunk(degree, -1)[self.ranks.rank]
            )

    def _divide_vocabulary(self) -> None:
        paths = {part: path for path, part in self._root.named_modules()}
        table, head = self._root.get_input_embeddings(), self._root.get_output_embeddings()
        if not isinstance(table, torch.nn.Embedding):
            return
        cut = self._cuts[table.weight] = _Cut(0, self.ranks.degree)
        rows, held = cut.size_in(table.weight), list[torch.Tensor]()

        def look_up(_: object, given: tuple[torch.Tensor]) -> torch.Tensor:
            held[:] = [self.ranks.holds(given[0] // rows)]
            return given[0] % rows

        table.padding_idx = None
        table.register_forward_pre_hook(look_up)
        self._end_with(
            paths[table], ALL_REDUCE, lambda found: self.ranks.add_up(found * held.pop()[..., None])
        )
        if type(head) is torch.nn.Linear:
            words = head.out_features
            self._cuts |= dict.fromkeys(head.parameters(), cut)
            self._end_with(paths[head], ALL_GATHER, lambda own: self.ranks.gather(own)[..., :words])

    def _end_with(self, path: str, kind: str, join: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def hook(_module: object, _given: object, own: torch.Tensor) -> torch.Tensor:
            whole = join(own)
            if self._seen is not None:
                self._seen.append((path, kind, whole.shape, whole.element_size()))
            return whole

        self._root.get_submodule(path).register_forward_hook(hook)

    def narrow(self) -> None:
        """Gives each weight the shape of a rank's share, as a view of the whole."""
        for weight, cut in self._cuts.items():
            whole = self._wholes.setdefault(weight, weight.data)
            weight.data = whole.narrow(cut.dim, 0, cut.size_in(whole))

    @contextlib.contextmanager
    def whole_again(self) -> Iterator[None]:
        for weight, whole in self._wholes.items():
            weight.data = whole
        yield
        self.narrow()

    def share_of(self, weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """This rank's part of a weight's data, unless that is such a part already."""
        if weight in self._added_once and self.ranks.rank > 0:
            return torch.zeros_like(data)
        if weight not in self._cuts or data.shape == weight.shape:
            return data
        cut = self._cuts[weight]
        return cut.part_of(data, self.ranks.rank * cut.parts // self.ranks.degree)

    def collectives_in(
        self, run: Callable[[], object], samples: int
    ) -> dict[str, list[dict[str, object]]]:
        """By module, those of a pass of so many samples or tokens, as a manifest lists them."""
        seen: list[tuple[str, str, torch.Size, int]] = []
        self._seen = seen
        run()
        self._seen = None
        found: dict[str, list[dict[str, object]]] = {}
        for (path, kind, shape, width), count in Counter(seen).items():
            is_once = shape[:-1].numel() < samples
            size = shape.numel() * width // (1 if is_once else samples)
            entry = {"kind": kind, "bytes": size, "count": count, "last_token": is_once}
            found.setdefault(path, []).append(entry)
        return found
