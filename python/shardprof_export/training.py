"""Finds out which parts of a model its own code leaves out of training."""

import contextlib
from typing import Any

import torch

from shardprof_export import outputs, trace
from shardprof_export.model import Model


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


def freeze_unreached(model: Model) -> None:
    """A trace does not record `torch.no_grad()`, so the weights that run under it are frozen."""
    saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda kept: kept)
    # The tracer will meet the same failure, and explain it.
    with contextlib.suppress(Exception), torch.enable_grad(), saving_nothing:
        result = outputs.plain(model.run(*model.examples(model.batch_size or trace.BATCH_SIZE)))
        tensors = [tensor for _, tensor in outputs.leaves(result)]
        nodes = _nodes_behind(tensors)
        # A reentrant checkpoint builds its part of the graph only during the backward pass.
        if any("Checkpoint" in node.name() for node in nodes):
            return
        reached = {*tensors, *(node.variable for node in nodes if hasattr(node, "variable"))}
        for weight in model.module.parameters():
            weight.requires_grad_(weight.requires_grad and weight in reached)
