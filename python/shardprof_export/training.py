"""Finds out how a model's own code trains it, which a trace does not record."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from shardprof_export import outputs, trace
from shardprof_export.errors import UntraceableError, is_users_file
from shardprof_export.model import Model

_CHECKPOINTING = (
    "recomputes activations with a checkpoint of its own",
    "turn that off (gradient_checkpointing, in transformers), and let plan --recompute choose",
)
_REMOVE = "remove that while you profile"

_Loss = tuple[str, str]
"""What a model does that a trace would lose, and the fix."""


def frozen_in_eval_mode(root: torch.nn.Module) -> tuple[torch.nn.Module, ...]:
    """The parts of a model in training mode that were both frozen and put in eval mode.

    Eval mode alone says little, since a pretrained model comes in it.
    """

    def is_frozen(part: torch.nn.Module) -> bool:
        wanted = [weight.requires_grad for weight in part.parameters()]
        return bool(wanted) and not any(wanted)

    parts = root.modules() if root.training else ()
    return tuple(part for part in parts if not part.training and is_frozen(part))


def _nodes_behind(tensors: list[torch.Tensor]) -> set[Any]:
    found: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += (before for before, _ in node.next_functions)
    return found


def _hooks_on(root: torch.nn.Module) -> Iterator[_Loss]:
    for name, part in root.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            yield f"has a backward hook on {name or 'its outermost module'}", _REMOVE
    for name, weight in root.named_parameters():
        if weight.requires_grad and (weight._backward_hooks or weight._post_accumulate_grad_hooks):
            yield f"has a hook on the gradient of {name}", _REMOVE


def _functions_among(nodes: set[Any]) -> Iterator[_Loss]:
    own: list[Any] = [node for node in nodes if isinstance(node, BackwardCFunction)]
    for name in sorted({node._forward_cls.__name__ for node in own}):
        if name == "CheckpointFunction":
            yield _CHECKPOINTING
        elif name == "BackwardHookFunction":
            yield "has a backward hook on a module", _REMOVE
        else:
            yield (
                f"computes gradients with {name}.backward, of a torch.autograd.Function",
                "write that function with plain operators",
            )


def _users_line() -> str:
    """The end of a phrase. It is empty if only libraries lead to this call."""
    frames = [frame for frame in traceback.extract_stack() if is_users_file(frame.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


@contextlib.contextmanager
def _noting_hooks(lost: list[_Loss]) -> Iterator[None]:
    """Adds the hooks that are set meanwhile, since autograd's graph does not show them."""

    def noting(register: Callable[..., object]) -> Callable[..., object]:
        def noted(*args: object, **kwargs: object) -> object:
            lost.append((f"sets a hook on a gradient{_users_line()}", _REMOVE))
            return register(*args, **kwargs)

        return noted

    def enter(hooks: saved_tensors_hooks) -> None:
        loss = (f"packs its saved tensors with hooks{_users_line()}", _REMOVE)
        if type(hooks).__module__ == "torch.utils.checkpoint":
            loss = _CHECKPOINTING
        # Around a frozen part nothing is saved, and so nothing is lost.
        usual_enter(saved_tensors_hooks(lambda _: lost.append(loss), lambda kept: kept))

    usual_enter = saved_tensors_hooks.__enter__
    function = torch.autograd.Function
    with (
        mock.patch.object(torch.Tensor, "register_hook", noting(torch.Tensor.register_hook)),
        # Every node of the graph registers its hooks through this one.
        mock.patch.object(function, "_register_hook", noting(function._register_hook)),
        mock.patch.object(saved_tensors_hooks, "__enter__", enter),
    ):
        yield


def _outputs_with_graph(model: Model, batch_size: int, lost: list[_Loss]) -> list[torch.Tensor]:
    """Empty if the model fails. The tracer will meet the same failure, and explain it."""
    for size in (model.batch_size,) if model.batch_size else (batch_size, 1):
        with contextlib.suppress(Exception), trace.with_empty_graph(), _noting_hooks(lost):
            result = outputs.plain(model.run(*model.examples(size)))
            return [tensor for _, tensor in outputs.leaves(result)]
    return []


def _freeze_others(model: Model, tensors: list[torch.Tensor], nodes: set[Any]) -> None:
    reached = {*tensors, *(node.variable for node in nodes if hasattr(node, "variable"))}
    # The older kind of checkpoint hides its weights until the backward pass.
    if tensors and not any(type(node).__name__.startswith("CheckpointFunction") for node in nodes):
        for weight in model.module.parameters():
            weight.requires_grad_(weight.requires_grad and weight in reached)


def freeze_unreached(model: Model, batch_size: int) -> None:
    """Freezes the weights that no gradient reaches, such as those under `torch.no_grad()`."""
    tensors = _outputs_with_graph(model, batch_size, [])
    _freeze_others(model, tensors, _nodes_behind(tensors))


def prepare(model: Model, batch_size: int) -> None:
    """Does the same, but refuses a model whose trace would have another backward pass."""
    lost = list(_hooks_on(model.module))
    tensors = _outputs_with_graph(model, batch_size, lost)
    nodes = _nodes_behind(tensors)
    for cause, fix in (*lost, *_functions_among(nodes)):
        raise UntraceableError(f"{model.name} {cause}, which a trace loses", fix)
    _freeze_others(model, tensors, nodes)
