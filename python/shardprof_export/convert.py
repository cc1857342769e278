"""Turns a model into TorchScript that is known to compute what the model does."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from shardprof_export import devices, outputs, trace, training
from shardprof_export.errors import ExportError, UntraceableError, describe, may_be_of_inputs, warn
from shardprof_export.model import SEED, Model

# Shares of an output's largest value. Libraries choose other kernels under a tracer, which round
# differently; a wrong trace is off by far more.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2


def to_script(model: Model, batch_size: int) -> tuple[torch.jit.ScriptModule, int | None]:
    """The model traced at that batch size, and the batch size if it takes only one."""
    model.set_mode()
    if model.trains:
        training.prepare(model, batch_size)
    if isinstance(model.module, torch.jit.ScriptModule) and devices.script_names_gpu(model.module):
        return model.module, None  # The split runs it, and finds its batch sizes.
    script, size, failure = _first_that_runs(model, batch_size)
    if script is not model.module:
        _warn_of_unread(model, script)
    if not failure and model.batch_size is None and _agree(model, script, size + 1):
        return script, None
    if not _agree(model, script, size):
        if _agree(model, model.run, size):
            raise UntraceableError(
                f"the trace of {model.name} is wrong for inputs other than the traced ones, so its "
                "Python code depends on their values",
                _way_out(model),
            )
        warn(f"{model.name} gives another output on every call, so its trace cannot be checked")
        if not failure and model.batch_size is None and runs(model, script, size + 1):
            return script, None
    if failure:
        warn(
            f"{model.name} fails on more than one sample ({failure}), "
            "so the export takes only the batch size 1"
        )
    elif model.batch_size is None:
        warn(
            f"the batch size {size} is baked into {model.name}, so the export takes no other; "
            "choose it with -b, or to free it, use x.shape[0] in place of len(x), int(...), a "
            "fixed number or a loop over the samples"
        )
    return script, size


def _first_that_runs(model: Model, wanted: int) -> tuple[torch.jit.ScriptModule, int, str]:
    """The model as TorchScript, a batch size that it takes, and why a larger one failed, if so."""
    errors: list[Exception] = []
    # Some models are written for one sample at a time.
    for size in (model.batch_size,) if model.batch_size else (wanted, 1):
        failure = describe(errors[0]) if errors else ""
        try:
            if not isinstance(model.module, torch.jit.ScriptModule):
                return trace.trace(model, size), size, failure
            _outputs(model, model.module, size)
            return model.module, size, failure
        except ExportError:
            raise
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            errors.append(error)
    failure = describe(errors[0])
    if runs(model, model.run, model.batch_size or wanted):
        raise UntraceableError(
            f"{model.name} runs but cannot be traced ({failure})", _way_out(model)
        )
    raise rejection(model, errors[0])


def _way_out(model: Model) -> str:
    from shardprof_export.aoti import program  # noqa: PLC0415 (it takes seconds)

    exports = "add --runtime aoti, as it works with torch.export, or " * program.would_export(model)
    return (
        f"{exports}give a function that returns torch.jit.script(model), or a part of the model "
        "as SOURCE#MODULE"
    )


def rejection(model: Model, error: Exception) -> ExportError:
    inputs = " and ".join(map(str, model.inputs))
    advice = _input_advice(model, error)
    return ExportError(f"{model.name} fails on {inputs} ({describe(error)}){advice}")


def _input_advice(model: Model, error: Exception) -> str:
    """The end of a message; empty unless the inputs may be the cause."""
    if not may_be_of_inputs(error):
        return ""
    if any(item.given is not None for item in model.inputs):
        return "; check the shapes and types of the given inputs"
    return "; if it takes other inputs, give -s once for each, without the batch dimension"


def _outputs(model: Model, run: Callable[..., object], batch_size: int) -> list[torch.Tensor]:
    inputs = model.examples(batch_size, SEED + 1)
    if run is model.module:
        run = model.run  # A script is saved with the arguments that it has.
    torch.manual_seed(SEED)  # For models that draw random numbers even in eval mode.
    with torch.no_grad(), optimized_execution(False):
        # Copied, since an output can be a buffer that the next call changes.
        return [tensor.clone() for _, tensor in outputs.leaves(outputs.plain(run(*inputs)))]


def failure_of(model: Model, run: Callable[..., object], batch_size: int) -> str:
    """Empty if it runs."""
    try:
        _outputs(model, run, batch_size)
    except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
        return describe(error)
    return ""


def runs(model: Model, run: Callable[..., object], batch_size: int) -> bool:
    return not failure_of(model, run, batch_size)


def _warn_of_unread(model: Model, script: torch.jit.ScriptModule) -> None:
    """A dict may hold an input under another key than the model looks for."""
    graph: Any = script.graph
    for item, value in zip(model.inputs, list(graph.inputs())[1:], strict=False):
        if item.given is not None and not value.uses():
            warn(f"{model.name} never reads the input {item.name}; check its name")


def _agree(model: Model, run: Callable[..., object], batch_size: int) -> bool:
    """Whether `run` gives what the model does, on inputs that the tracer has not seen."""
    with contextlib.suppress(Exception):
        actual = _outputs(model, run, batch_size)
        if isinstance(model.module, torch.jit.ScriptModule):
            return True
        return are_close(actual, _outputs(model, model.run, batch_size), model)
    return False


def are_close(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], model: Model
) -> bool:
    """Compares a model's outputs, to the precision of its types."""
    types = {tensor.dtype for tensor in (*expected, *model.module.parameters())}
    return len(actual) == len(expected) and all(
        is_close(*pair, tolerance_for(types)) for pair in zip(actual, expected, strict=True)
    )


def tolerance_for(types: set[torch.dtype]) -> float:
    return _HALF_TOLERANCE if types & {torch.float16, torch.bfloat16} else _TOLERANCE


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    if expected.numel() == 0 or not (expected.is_floating_point() or expected.is_complex()):
        return bool((actual == expected).all())
    actual, expected = actual.to_dense().to(expected.dtype), expected.to_dense()
    # In parts, since the comparison makes several copies of a language model's logits.
    ours, theirs = (tensor.flatten().split(1 << 20) for tensor in (actual, expected))
    scale = max(float(part.abs().nan_to_num(nan=0.0, posinf=0.0).max()) for part in theirs)
    return all(
        torch.allclose(*pair, rtol=0.0, atol=tolerance * scale, equal_nan=True)
        for pair in zip(ours, theirs, strict=True)
    )
