"""Loads `package.module:name` or `path/file.py:name` from the user's own code."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from shardprof_export import probe
from shardprof_export.errors import ExportError, describe, nearest
from shardprof_export.model import SEED, Input, Model
from shardprof_export.options import Options


class Function(torch.nn.Module):
    """Holds the modules that a function refers to, so that they have names in the trace."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        found: dict[str, object] = {}
        if isinstance(function, functools.partial):
            found = dict(zip(_parameters(function.func) or (), function.args, strict=False))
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
    _seed()  # A module may build its model as it is imported.
    found = _find(_import(place), place, attribute)
    if not options.shapes:
        raise ExportError(
            f"{source} does not say what it takes; give -s once for each input, without the "
            "batch dimension, as in -s 3,224,224 or -s 128:int64"
        )
    run = _build(source, found)

    owner = getattr(run, "__self__", run)
    module = owner if isinstance(owner, torch.nn.Module) else Function(run)
    if isinstance(module, torch.jit.ScriptModule) and run is not module:
        module = Function(run)
    module.eval()
    if options.dtype is not None:
        module.to(options.dtype)
    weights = (*module.parameters(), *module.buffers())
    own = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
    names = input_names(source, run, len(options.shapes))
    inputs = options.reshape(source, [Input(name, options.dtype or own, ()) for name in names])

    untyped = {name for name, shape in zip(names, options.shapes, strict=False) if not shape.dtype}
    return probed(probe.with_token_ids(Model(source, module, inputs, run), untyped))


def probed(model: Model) -> Model:
    """Ready to trace, and with the limits of its integer inputs."""
    if not isinstance(model.module, torch.jit.ScriptModule):
        probe.freeze_strays(model)  # This also gives lazy modules their weights.
    return probe.with_limits(model)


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


def _import(place: str) -> ModuleType:
    with _users_code(f"import {place}"):
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        if not place.endswith(".py"):
            return importlib.import_module(place)

        path = Path(place).absolute()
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


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter] | None:
    """None for an operator, which has no signature."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    if (schema := getattr(target, "schema", None)) is not None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return {
            item.name: inspect.Parameter(
                item.name,
                kind,
                default=None if item.has_default_value() else inspect.Parameter.empty,
            )
            for item in schema.arguments
            if item.name != "self"
        }
    try:
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return None


def _required(parameters: dict[str, inspect.Parameter]) -> list[str]:
    return [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in {p.VAR_POSITIONAL, p.VAR_KEYWORD}
    ]


def _build(source: str, found: object) -> Callable[..., object]:
    """What to measure. Whatever can be called with no arguments is taken to build it."""
    if callable(found) and not _is_module(found):
        parameters = _parameters(found)
        required = _required(parameters or {})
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


def input_names(source: str, run: Callable[..., object], count: int) -> list[str]:
    parameters = _parameters(run)
    kinds = {name: p.kind for name, p in (parameters or {}).items()}
    names = [name for name, kind in kinds.items() if kind < inspect.Parameter.VAR_POSITIONAL]
    takes_more = parameters is None or inspect.Parameter.VAR_POSITIONAL in kinds.values()
    if count < len(_required(parameters or {})) or (count > len(names) and not takes_more):
        raise ExportError(
            f"{source} takes ({', '.join(kinds)}), but -s gives {count} "
            f"input{'s' if count > 1 else ''}; give it once for each"
        )
    return [*names, *(f"input_{index}" for index in range(len(names), count))][:count]
