"""One layer's graph with its weights, as a module that runs without being compiled."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from shardprof_export.aoti import compiler, program
from shardprof_export.aoti.flat_graph import (
    FlatGraph,
    Slice,
    Weight,
    expression_of,
    layout_of,
    value_of,
)
from shardprof_export.aoti.layer_file import Argument, passing_on
from shardprof_export.archive import strides_of


def _smallest(size: torch.SymInt) -> int:
    """0 if it has no limit but the 2 that export takes for granted."""
    expression, known = size.node.expr, size.node.shape_env
    has_limit = any(known.bound_sympy(symbol).lower > 2 for symbol in expression.free_symbols)
    return int(known.bound_sympy(expression).lower) if has_limit else 0


def _largest(size: torch.SymInt) -> int:
    """0 if it has no limit."""
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer and upper < 1 << 31 else 0


def batch_symbols(inputs: Sequence[torch.Tensor]) -> set[Any]:
    """Of stand-ins that have the batch first."""
    return {expression_of(one.size(0)) for one in inputs if program.is_free(one.size(0))}


def batch_dims(value: torch.Tensor, batch: set[Any]) -> list[int]:
    """Those of a stand-in that are in proportion to the batch."""

    def grows(size: Any) -> bool:
        return program.is_free(size) and any(
            batch.isdisjoint((size.node.expr / symbol).free_symbols) for symbol in batch
        )

    return [dim for dim, size in enumerate(value.shape) if grows(size)]


@dataclass(frozen=True, eq=False)
class Piece:
    module: GraphModule
    """Takes the arguments and then the weights."""
    arguments: list[Argument]
    weights: list[Weight]
    passed: dict[int, int]
    """By their places among the outputs, the arguments that it hands on as they are."""
    changes_weights: bool = False

    @classmethod
    def of(
        cls,
        flat: FlatGraph,
        part: Slice,
        examples: Sequence[torch.Tensor],
        batch: set[Any],
        batch_size: int,
    ) -> "Piece":
        """The examples have that batch size."""
        names: dict[object, str] = {}
        arguments = []
        for node, example in zip(part.inputs, examples, strict=True):
            sizes = dict(enumerate(value_of(node).shape))
            free = {dim: size for dim, size in sizes.items() if program.is_free(size)}
            for size in free.values():
                names.setdefault(size.node.expr, f"n{len(names)}")
            arguments.append(
                Argument(
                    dtype=str(example.dtype),
                    shape=[names[s.node.expr] if d in free else int(s) for d, s in sizes.items()],
                    smallest=[_smallest(free[dim]) if dim in free else 0 for dim in sizes],
                    largest=[_largest(free[dim]) if dim in free else 0 for dim in sizes],
                    channels_last=layout_of(node, flat) == torch.channels_last,
                    example=list(example.shape),
                    per_sample=[
                        size // batch_size if dim in batch_dims(value_of(node), batch) else size
                        for dim, size in enumerate(example.shape)
                    ],
                )
            )
        passed = {i: part.inputs.index(n) for i, n in enumerate(part.outputs) if n in part.inputs}
        changed = {flat.weights[node] for node in flat.changed}
        return cls(
            part.module, arguments, part.weights, passed, not changed.isdisjoint(part.weights)
        )

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        given = [one.laid_out(tensor) for one, tensor in zip(self.arguments, inputs, strict=True)]
        weights = [w.tensor.clone() if self.changes_weights else w.tensor for w in self.weights]
        return passing_on(self.module(*given, *weights), given, self.passed)

    def parameters(self) -> Iterator[torch.Tensor]:
        return (w.tensor for w in self.weights if isinstance(w.tensor, torch.nn.Parameter))

    def buffers(self) -> Iterator[torch.Tensor]:
        return (w.tensor for w in self.weights if not isinstance(w.tensor, torch.nn.Parameter))

    def for_several_samples(self) -> "Piece":
        """The same, but it refuses a batch of one."""

        def limited(one: Argument) -> Argument:
            sizes = zip(one.smallest, one.example, one.per_sample, strict=True)
            least = [max(limit, 2 * each * (each != size)) for limit, size, each in sizes]
            return replace(one, smallest=least)

        return replace(self, arguments=list(map(limited, self.arguments)))

    def with_weights(self, others: Mapping[str, Weight]) -> "Piece":
        """In place of those with these names."""
        return replace(self, weights=[others.get(weight.name, weight) for weight in self.weights])

    @cached_property
    def key(self) -> str:
        """The same for pieces that one package can run."""
        code = [part.code for part in self.module.modules() if isinstance(part, GraphModule)]
        taken = [replace(one, example=[], per_sample=[]) for one in self.arguments]
        held = [(str(w.tensor.dtype), w.tensor.shape, strides_of(w.tensor)) for w in self.weights]
        text = json.dumps([code, repr(taken), held, compiler.SETTINGS])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def saved_program(self) -> bytes:
        """It holds no weights, and can be compiled on any machine."""
        examples = [one.empty(one.example) for one in self.arguments]
        examples += [
            torch.empty_strided(w.tensor.shape, strides_of(w.tensor), dtype=w.tensor.dtype)
            for w in self.weights
        ]
        free: list[Any] = [one.free_dims for one in self.arguments]
        free += [()] * len(self.weights)
        exported = program.capture(torch.nn.Module(), self.module.forward, examples, free)
        exported.example_inputs = None
        file = io.BytesIO()
        with program.quietly():
            torch.export.save(exported, file)
        return file.getvalue()
