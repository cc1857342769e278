"""Narrows a model to one of its modules, called as the model calls it."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardprof_export import outputs, probe, trace
from shardprof_export.errors import ExportError, describe, may_be_of_inputs, nearest
from shardprof_export.model import Input, Model
from shardprof_export.weights import NeedsWeightsError


@dataclass
class _Call(BaseException):
    """Ends the pass at the module. It is no `Exception`, which the model might catch."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    def arguments(self) -> dict[int | str, Any]:
        return dict([*enumerate(self.positional), *self.keywords.items()])


def select(model: Model, path: str) -> Model:
    """Its inputs are the tensors with a batch dimension; other arguments keep their values."""
    modules = dict(model.module.named_modules(remove_duplicate=False))
    if not path or path not in modules:
        names = nearest(path, filter(None, modules))
        fix = f"the nearest are {names}" if names else "leave out the #"
        raise ExportError(f"{model.name} has no module `{path}`; {fix}")
    module, name = modules[path], f"{model.name}#{path}"
    if isinstance(module, torch.jit.ScriptModule) or model.batch_size is not None:
        raise ExportError(
            f"{model.name} is already compiled, so {path} cannot be taken out of it; "
            "export the whole, and choose layers with -l and -L"
        )

    model.module.eval()
    call = _first_call(model, module, name, trace.BATCH_SIZE)
    fixed = call.arguments()
    larger = _first_call(model, module, name, trace.BATCH_SIZE + 1).arguments()
    parameters = inspect.signature(module.forward).parameters.values()
    names_in_order = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    inputs: dict[int | str, Input] = {}
    for key, value in fixed.items():
        label = key if isinstance(key, str) else dict(enumerate(names_in_order)).get(key, f"x{key}")
        if _has_batch(value, larger.get(key)):
            inputs[key] = _describe(model, label, value)
        elif not _same_tensors(value, larger.get(key)):
            raise ExportError(
                f"the argument {label} of {name} is not one tensor that starts with the batch "
                "dimension; choose a module around it"
            )
    if not inputs:
        raise ExportError(f"{name} takes nothing from the model's inputs; choose another module")
    if model.weights.are_stand_ins and model.weights.origin:
        with model.weights.altered():
            other = _first_call(model, module, name, trace.BATCH_SIZE).arguments()
        if not all(_same_tensors(fixed[key], other[key]) for key in fixed.keys() - inputs.keys()):
            raise NeedsWeightsError(f"{path} takes a constant that is computed from weights")

    count = len(call.positional)

    def run(*tensors: torch.Tensor) -> object:
        given = fixed | dict(zip(inputs, tensors, strict=True))
        keywords = {key: value for key, value in given.items() if isinstance(key, str)}
        return module(*(given[index] for index in range(count)), **keywords)

    part = replace(model, name=name, module=module, inputs=(*inputs.values(),), run=run, cuts=None)
    part = replace(part, is_plain=False)
    return probe.with_limits(part)


def _first_call(model: Model, module: torch.nn.Module, name: str, batch_size: int) -> _Call:
    def stop(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Call(args, kwargs)

    try:
        with (
            module.register_forward_pre_hook(stop, with_kwargs=True),
            torch.no_grad(),
            model.weights.computing(),
        ):
            model.run(*model.examples(batch_size))
    except _Call as call:
        return call.with_traceback(None)
    except Exception as error:
        advice = "; -s gives the inputs of the whole model, without the batch dimension"
        raise ExportError(
            f"{model.name} fails on {' and '.join(map(str, model.inputs))} ({describe(error)})"
            + (advice if may_be_of_inputs(error) else "")
        ) from error
    raise ExportError(f"the model never calls {name}; choose a module in it or around it")


def _has_batch(value: object, larger: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and isinstance(larger, torch.Tensor)
        and value.shape == (trace.BATCH_SIZE, *larger.shape[1:])
        and larger.shape[:1] == (trace.BATCH_SIZE + 1,)
    )


def _same_tensors(value: object, larger: object) -> bool:
    first, second = dict(outputs.leaves(value)), dict(outputs.leaves(larger))
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def _describe(model: Model, name: str, value: torch.Tensor) -> Input:
    """One of the model's own inputs, handed on unchanged, keeps what is known of it."""
    for item, example in zip(model.inputs, model.examples(trace.BATCH_SIZE), strict=True):
        if example.dtype == value.dtype and example.equal(value):
            return replace(item, name=name)
    return Input(name, value.dtype, tuple(value.shape[1:]))
