"""Turns a model into a program of `torch.export`, with as many free dimensions as it allows."""

import contextlib
import functools
import io
import json
import logging
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import Dim, ExportedProgram

from shardprof_export import archive, compiled, convert, outputs, quiet, trace
from shardprof_export.errors import ExportError, describe, warn
from shardprof_export.model import Input, Model


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """On a failure torch prints pages of graphs, and we give the cause in a line."""
    with quiet.libraries(logging.CRITICAL), contextlib.redirect_stderr(io.StringIO()):
        yield


class _Root(torch.nn.Module):
    """Has the very contents of `module`, under the same names, and another `forward`."""

    def __init__(self, module: torch.nn.Module, run: Callable[..., object]) -> None:
        super().__init__()
        for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[name] = vars(module)[name]
        self.run = functools.partial(run)  # A module would be adopted.

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.run(*tensors)


def capture(
    module: torch.nn.Module,
    run: Callable[..., object],
    examples: Sequence[torch.Tensor],
    free: Sequence[Collection[int] | dict[int, Any]],
) -> ExportedProgram:
    """`run` may use what `module` holds. `free` has the dimensions of each example that may vary,
    unless the code fixes them."""
    dims = tuple(one if isinstance(one, dict) else dict.fromkeys(one, Dim.AUTO) for one in free)
    root = trace.named_like(_Root, f"model.{type(module).__name__}")(module, run)
    with torch.no_grad(), compiled.as_usual(), quietly():
        return torch.export.export(root, tuple(examples), dynamic_shapes=(dims,), strict=False)


@contextlib.contextmanager
def _cuttable(model: Model) -> Iterator[None]:
    """As for a trace: no block becomes one operator, and no mask is made that nobody gave."""
    with contextlib.ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if masking := sys.modules.get("transformers.masking_utils"):
            may_vary = lambda mask=None: mask is not None  # noqa: E731
            stack.enter_context(mock.patch.object(masking, "is_tracing", may_vary))
            if not any("position" in item.name for item in model.inputs):
                packing = "find_packed_sequence_indices"
                stack.enter_context(mock.patch.object(masking, packing, return_value=None))
        yield


def _free_dims(item: Input, *, batch: bool, tokens: bool) -> list[int]:
    has_tokens = tokens and item.batched and item.is_integer and len(item.shape) == 1
    return [0] * (batch and item.batched) + [1] * has_tokens


def _capture_model(model: Model, batch_size: int, *, tokens: bool) -> ExportedProgram:
    def run(*tensors: torch.Tensor) -> outputs.Plain:
        return outputs.plain(model.run(*tensors))

    batch = model.batch_size is None
    free = [_free_dims(item, batch=batch, tokens=tokens) for item in model.inputs]
    with _cuttable(model):
        return capture(model.module, run, model.examples(batch_size), free)


def failing_module(root: torch.nn.Module, error: BaseException) -> str:
    """The path of the innermost module that the error came through; empty for the model's own."""
    paths = {id(module): path for path, module in root.named_modules()}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next(filter(None, (paths.get(id(owner)) for owner in reversed(list(owners)))), "")


def _graph_break(model: Model, error: Exception) -> ExportError:
    path = failing_module(model.module, error)
    cause = describe(error)
    fix = "change that code, or try --runtime torchscript"
    if re.search("data-dependent|GuardOnDataDependent", cause, re.IGNORECASE):
        cause = cause.partition(": ")[0] + ": Python code depends on a tensor's values"
        fix = "write a branch with torch.cond"
    place = f"the module {path}" if path else "its own forward"
    return ExportError(f"the graph of {model.name} breaks in {place} ({cause}); {fix}")


def of_model(model: Model, batch_size: int) -> ExportedProgram:
    """Puts the model in eval mode. The batch size matters only if the model bakes it in."""
    if model.program is not None:
        return model.program
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.module.modules()):
        raise ExportError(
            f"{model.name} is or holds TorchScript, which torch.export does not take; give the "
            "Python model, or use --runtime torchscript"
        )
    model.module.eval().requires_grad_(False)
    if batch_size == 1 and model.batch_size is None:
        # Exported at 1, any model would take no other size.
        with contextlib.suppress(ExportError):
            larger = _at_size(model, trace.BATCH_SIZE)
            if not _has_fixed_batch(larger):
                return larger
    return _at_size(model, model.batch_size or batch_size)


def is_free(size: object) -> bool:
    """One that the code has fixed may still have a symbol's type."""
    return isinstance(size, torch.SymInt) and not size.node.expr.is_Integer


def _has_fixed_batch(exported: ExportedProgram) -> bool:
    first = exported.graph_signature.user_inputs[0]
    size = next(node for node in exported.graph.nodes if node.name == first).meta["val"].size(0)
    return not is_free(size)


def _at_size(model: Model, wanted: int) -> ExportedProgram:
    has_tokens = any(_free_dims(item, batch=False, tokens=True) for item in model.inputs)
    attempts = [(wanted, True)] * has_tokens + [(wanted, False)]
    errors: list[Exception] = []
    for size, tokens in attempts:
        try:
            return _capture_model(model, size, tokens=tokens)
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            errors.append(error)
    with model.weights.computing():
        if convert.runs(model, model.run, wanted):
            raise _graph_break(model, errors[-1])
        if wanted == 1 or model.batch_size or not convert.runs(model, model.run, 1):
            raise convert.rejection(model, errors[-1])
    warn(f"{model.name} fails on more than one sample, so the export takes only the batch size 1")
    return _at_size(model, 1)


def would_export(model: Model) -> bool:
    with contextlib.suppress(Exception):
        _capture_model(model, model.batch_size or trace.BATCH_SIZE, tokens=False)
        return True
    return False


def save(program: ExportedProgram, model: Model, path: Path) -> None:
    """With what the model's source says of its inputs and cuts."""
    archive.check_room(model.module, path)
    notes = {archive.METADATA_FILE: json.dumps(model.metadata())}
    with archive.replacing(path) as draft, draft.open("wb") as file, quietly():
        torch.export.save(program, file, extra_files=notes)
