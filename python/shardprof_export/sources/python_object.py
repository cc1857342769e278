"""Loads `package.module:name` or `path/file.py:name` from the user's own code."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import random
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from shardprof_export import (
    binding,
    compiled,
    convert,
    devices,
    environment,
    probe,
    trace,
    training,
)
from shardprof_export.errors import ExportError, describe, nearest, warn
from shardprof_export.model import SEED, Input, Model, cast
from shardprof_export.options import Options, Shape


class Function(torch.nn.Module):
    """Holds the modules that a function refers to, so that they have names in the trace."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        found: dict[str, object] = {}
        if isinstance(function, functools.partial):
            found = dict(
                zip(binding.parameters_of(function.func) or (), function.args, strict=False)
            )
            found |= function.keywords
            function = function.func
        function = inspect.unwrap(function)
        if inspect.isfunction(function):
            variables = inspect.getclosurevars(function)
            found = {**variables.globals, **variables.nonlocals, **found}
        for name, value in sorted(found.items()):
            if isinstance(value, list | tuple) and value and all(map(_is_module, value)):
                self._modules[name] = torch.nn.ModuleList(value)
            elif isinstance(value, torch.nn.Module):
                self._modules[name] = value
            elif isinstance(value, torch.nn.Parameter):
                self._parameters[name] = value


def load(source: str, options: Options) -> Model:
    if options.seq_len is not None:
        raise ExportError(f"-s gives the sizes for {source}, as in -s 128:int64; drop --seq-len")
    place, _, attribute = source.rpartition(":")
    environment.add_packages()
    _seed()  # A module may build its model as it is imported.
    with devices.CpuForGpu(), devices.loading_on_cpu():
        found = _find(_import(place), place, attribute)
        if not options.shapes and not options.generation:
            raise ExportError(
                f"{source} does not say what it takes; give -s once for each input, without the "
                "batch dimension, as in -s 3,224,224 or -s 128:int64"
            )
        run = compiled.unwrapped(_build(source, compiled.unwrapped(found)))

    owner = getattr(run, "__self__", run)
    module = owner if isinstance(owner, torch.nn.Module) else Function(run)
    if isinstance(module, torch.jit.ScriptModule) and run is not module:
        module = Function(run)
    compiled.drop_wrappers(module)
    environment.check_libraries(set(map(type, module.modules())))
    in_eval_mode = training.frozen_in_eval_mode(module)
    module.eval()
    if options.dtype is not None:
        cast(module, options.dtype)
    if options.generation:
        return Model(source, module, (), run)
    weights = (*module.parameters(), *module.buffers())
    own = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)

    def typed(shape: Shape) -> Input:
        # NumPy's default type says nothing of what the model takes.
        keeps_type = shape.dtype != torch.float64 and options.dtype is None
        dtype = shape.dtype if keeps_type and shape.dtype else options.dtype or own
        return shape.shaping(Input(shape.name, dtype, ()))

    model = Model(source, module, (), run, trains=options.trains, in_eval_mode=in_eval_mode)
    return bound(model, options.shapes, typed, keeps_to_cpu=True)


def bound(
    model: Model, shapes: Sequence[Shape], typed: Callable[[Shape], Input], *, keeps_to_cpu: bool
) -> Model:
    """With these inputs, and ready to trace. So far `model.run` is the user's own function."""

    def called(way: binding.Binding) -> Model:
        def run(*tensors: torch.Tensor) -> object:
            with devices.running_on_cpu() if keeps_to_cpu else contextlib.nullcontext():
                return way.call(*tensors)

        untyped = {shape.name for shape in way.shapes if not shape.dtype}
        return probe.with_token_ids(
            replace(model, inputs=tuple(map(typed, way.shapes)), run=run), untyped
        )

    ways = binding.bindings(model.run, shapes)
    declared = next((way for way in ways if way.is_declared), None)
    models = map(called, ways if ways != [declared] else ())
    chosen = next((one for one in models if convert.runs(one, one.run, trace.BATCH_SIZE)), None)
    if chosen is None and declared is None:
        takes = ", ".join(binding.parameters_of(model.run) or ())
        given = ", ".join(shape.name or "one" for shape in shapes)
        problem = (
            f"-s gives {len(shapes)} input{'s' if len(shapes) > 1 else ''}; give it once for each"
        )
        if shapes[0].given is not None:
            problem = f"the inputs are ({given}); give one for each argument, under its name"
        if ways and len(shapes) > 1:
            guess = called(ways[0])
            failure = convert.failure_of(guess, guess.run, trace.BATCH_SIZE)
            problem += f". Given them as one dict, it fails ({failure})"
        raise ExportError(f"{model.name} takes ({takes}), but {problem}")
    # If none runs, the tracer explains why.
    chosen = chosen or called(declared or ways[0])
    _warn_of_left_out(model, shapes, chosen)
    if not isinstance(chosen.module, torch.jit.ScriptModule):
        probe.freeze_strays(chosen)  # This also gives lazy modules their weights.
    return probe.with_limits(chosen)


def _warn_of_left_out(model: Model, shapes: Sequence[Shape], chosen: Model) -> None:
    """An input may have been meant for an optional argument of another name."""
    taken = {item.name for item in chosen.inputs}
    unfilled = [name for name in binding.parameters_of(model.run) or () if name not in taken]
    if unfilled and len(chosen.inputs) < len(shapes):
        names = ", ".join(shape.name for shape in shapes if shape.name not in taken)
        warn(
            f"{model.name} has no argument for {names}; if that is meant for "
            f"{' or '.join(unfilled)}, give it that name"
        )


def _is_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def _seed() -> None:
    random.seed(SEED)
    np.random.seed(SEED)
    torch.manual_seed(SEED)


@contextlib.contextmanager
def _users_code(action: str) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        fix = "correct that code"
        if isinstance(error, ModuleNotFoundError):
            fix = f"run from its folder, add that to PYTHONPATH, or install it for {sys.executable}"
        raise ExportError(f"cannot {action} ({describe(error)}); {fix}") from error


def _traceable(folder: Path) -> Path:
    """The tracer records the path of each line of code, and fails on one that is not UTF-8."""
    if re.search("[\udc80-\udcff]", str(folder)) is None:
        return folder
    link = Path(tempfile.mkdtemp(), "model")
    link.symlink_to(folder)
    return link


def _import(place: str) -> ModuleType:
    with _users_code(f"import {place}"):
        if (working := str(_traceable(Path.cwd()))) not in sys.path:
            sys.path.insert(0, working)
        if not place.endswith(".py"):
            return importlib.import_module(place)

        path = _traceable(Path(place).absolute().parent) / Path(place).name
        # TorchScript writes the module's name into the file, as part of each class's.
        name = re.sub(r"\W|^(?=\d)", "_", path.stem, flags=re.ASCII)
        while name in sys.modules:
            name += "_"
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise ExportError(f"there is no file {place}; check the path")
        sys.path.insert(0, str(path.parent))  # As for a script, which may import its neighbours.
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _find(module: ModuleType, place: str, attribute: str) -> object:
    found: object = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = (other for other in dir(found) if not other.startswith("_"))
            names = nearest(name, (n for n in public if callable(getattr(found, n, None))))
            fix = f"the nearest are {names}" if names else "define it there"
            raise ExportError(f"{place} has no `{attribute}`; {fix}")
        found = getattr(found, name)
    return found


def _build(source: str, found: object) -> Callable[..., object]:
    """What to measure. Whatever can be called with no arguments is taken to build it."""
    if callable(found) and not _is_module(found):
        parameters = binding.parameters_of(found)
        required = binding.required(parameters or {})
        if inspect.isclass(found) and required:
            raise ExportError(
                f"{source} needs the arguments {', '.join(required)}; "
                "give a function without arguments that builds it"
            )
        takes_any = [p.kind for p in (parameters or {}).values()] == [
            inspect.Parameter.VAR_POSITIONAL
        ]
        if inspect.isclass(found) or not (parameters is None or required or takes_any):
            _seed()
            with _users_code(f"build {source}"):
                found = found()
    if not callable(found):
        raise ExportError(
            f"{source} gives a value of type {type(found).__name__}; it must give a "
            "torch.nn.Module, or be a function of tensors"
        )
    return found
