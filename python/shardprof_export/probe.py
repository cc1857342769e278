"""Learns from one pass what the code of an unknown model does not declare."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardprof_export import outputs, trace
from shardprof_export.model import Model


class _TableWatch(TorchDispatchMode):
    """Follows integer inputs to the embedding tables that they index, in TorchScript too."""

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Holding the tensors keeps their addresses from being reused.
        self._origins = {_address(tensor): (name, tensor) for name, tensor in inputs.items()}
        self.limits: dict[str, int] = {}

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        aten = torch.ops.aten
        # Before the call, which fails if the ids are still floats.
        if func in {
            aten.embedding.default,
            aten._embedding_bag.default,
            aten._embedding_bag_forward_only.default,
        } and (origin := self._origins.get(_address(args[1]))):
            rows = args[0].shape[0]
            self.limits[origin[0]] = min(rows, self.limits.get(origin[0], rows))
        result = func(*args, **(kwargs or {}))
        copies = func in {aten._to_copy.default, aten.clone.default}
        if copies and (origin := self._origins.get(_address(args[0]))):
            self._origins[_address(result)] = (origin[0], result)
        return result


def _address(tensor: torch.Tensor) -> int | None:
    """The same for a tensor and its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _table_rows(model: Model, names: set[str]) -> dict[str, int]:
    """For those of the named inputs that index tables, the size of the smallest."""
    if not names:
        return {}
    examples = model.examples(model.batch_size or trace.BATCH_SIZE)
    pairs = zip(model.inputs, examples, strict=True)
    watch = _TableWatch({item.name: tensor.zero_() for item, tensor in pairs if item.name in names})
    # The tracer will meet the same failure, and explain it.
    with contextlib.suppress(Exception), torch.no_grad(), watch:
        model.run(*examples)
    return watch.limits


def with_token_ids(model: Model, untyped: set[str]) -> Model:
    """Makes int64 of those of the `untyped` inputs that index a table."""
    while found := set(_table_rows(model, untyped)):
        untyped = untyped - found
        inputs = (replace(i, dtype=torch.int64) if i.name in found else i for i in model.inputs)
        model = replace(model, inputs=tuple(inputs))
    return model


def with_limits(model: Model) -> Model:
    """Gives each integer input that has no limit the size of the smallest table that it indexes."""
    rows = _table_rows(model, {i.name for i in model.inputs if i.is_integer and i.limit is None})
    inputs = (replace(item, limit=rows.get(item.name, item.limit)) for item in model.inputs)
    return replace(model, inputs=tuple(inputs))


class _Freeze(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        for _, tensor in outputs.leaves([args, kwargs]):
            if tensor.is_leaf:
                tensor.requires_grad_(False)
        return func(*args, **(kwargs or {}))


def freeze_strays(model: Model) -> None:
    """Prepares the modules and weights that a model uses without owning them.

    They become constants of the trace, which refuses any that wants a gradient.
    """

    def stop_training(module: torch.nn.Module, _inputs: object) -> None:
        module.training = False

    hook = torch.nn.modules.module.register_module_forward_pre_hook(stop_training)
    trained = [weight for weight in model.module.parameters() if weight.requires_grad]
    # The tracer will meet the same failure, and explain it.
    with hook, contextlib.suppress(Exception), torch.no_grad(), _Freeze():
        model.run(*model.examples(trace.BATCH_SIZE))
    for weight in trained if model.trains else ():
        weight.requires_grad = True
