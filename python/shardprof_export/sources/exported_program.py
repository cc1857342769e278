"""Loads a `.pt2` file that `torch.export.save` wrote."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree

from shardprof_export import probe, trace
from shardprof_export.errors import ExportError, summarise
from shardprof_export.model import Input, Model, cast
from shardprof_export.options import Options


def load(path: Path, options: Options) -> Model:
    if options.random_weights or options.seq_len is not None:
        flag = "--random-weights" if options.random_weights else "--seq-len"
        raise ExportError(f"{path} has its own weights and sizes; leave out {flag}")
    program = _read(path, trusted=options.trust_remote_code)
    arguments = _arguments(program)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    batch_size = _batch_size(path, arguments, tensors)

    weights = (*program.state_dict.values(), *tensors.values())
    own = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
    dtype = options.dtype or own
    inputs = tuple(
        Input(name, dtype if tensor.dtype == own else tensor.dtype, tuple(tensor.shape[1:]))
        for name, tensor in tensors.items()
    )
    if not options.has_arrays and options.reshape(str(path), inputs) != inputs:
        raise ExportError(
            f"{path} takes only {' and '.join(map(str, inputs))}; leave out -s, or export the "
            "program again with the other shapes"
        )
    module = _with_modules(program, own, dtype)

    def run(*given: torch.Tensor) -> object:
        values = arguments | dict(zip(tensors, given, strict=True))
        args, kwargs = _pytree.tree_unflatten(values.values(), program.call_spec.in_spec)
        return module(*args, **kwargs)

    return probe.with_limits(Model(path.stem, module, inputs, run, batch_size=batch_size))


def _read(path: Path, *, trusted: bool) -> ExportedProgram:
    unsafe = ExportError(
        f"{path} holds pickled objects or compiled code, and loading them could run anything; "
        "if you trust the file, add --trust-remote-code"
    )
    # torch.export.load falls back on full unpickling unless this variable forbids it.
    environment = {} if trusted else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            for name in names:
                if re.search(r"/models/[^/]+\.json$", name):
                    _stand_in_for_containers(archive.read(name).decode())
        if any(name.endswith("/constants.pkl") for name in names):
            raise ExportError(f"{path} is TorchScript already; give it to split or to profile -M")
        if not trusted and any(re.search(r"/opaque_obj_|/aotinductor/", name) for name in names):
            raise unsafe
        with mock.patch.dict(os.environ, environment):
            return torch.export.load(path)
    except ExportError:
        raise
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}; check the path") from error
    except Exception as error:
        if "Weights only load failed" in str(error):
            raise unsafe from error
        # torch logs the cause and raises an error that points to the log.
        cause = "" if "warnings above" in str(error) else f" ({summarise(error)})"
        raise ExportError(
            f"{path} is damaged or not a torch.export program{cause}; "
            f"write it with torch.export.save, under torch {torch.__version__}"
        ) from error


class _Container(tuple[Any, ...]):
    """Stands for a class that held a program's inputs or outputs, such as one of transformers."""

    context: Any


def _stand_in_for_containers(program_json: str) -> None:
    """torch wants those classes imported, but only the tensors in them matter here."""
    for name in set(re.findall(r'\\"type\\": \\"([\w.<>]+)\\"', program_json)):
        if name not in _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_container(name)


def _register_container(name: str) -> None:
    kind = type(name, (_Container,), {})

    def unflatten(values: Iterable[Any], context: Any) -> Any:
        container = kind(values)
        container.context = context
        return container

    _pytree.register_pytree_node(
        kind, lambda items: (list(items), items.context), unflatten, serialized_type_name=name
    )


def _arguments(program: ExportedProgram) -> dict[str, Any]:
    """The flattened arguments: stand-ins for tensors, and the values of the rest."""
    nodes = program.graph.find_nodes(op="placeholder")
    return {
        node.name: getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    }


def _batch_size(path: Path, arguments: dict[str, Any], tensors: dict[str, torch.Tensor]) -> int:
    for name, value in arguments.items():
        sizes = value.shape if name in tensors else [value]
        if any(isinstance(size, torch.SymInt) for size in sizes):
            raise ExportError(
                f"{path} has dynamic shapes (in {name}), with which its modules cannot be "
                "recovered; export it without dynamic_shapes, at the batch size to profile"
            )
    firsts = {tensor.shape[0] if tensor.dim() else None for tensor in tensors.values()}
    if len(firsts) != 1 or (batch_size := firsts.pop()) is None:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ExportError(
            f"the inputs of {path} ({shapes}) do not start with one batch dimension; "
            "export it with the batch first in each, and other tensors as buffers"
        )
    return batch_size


def _with_modules(
    program: ExportedProgram, own: torch.dtype, dtype: torch.dtype
) -> torch.nn.Module:
    """The flat graph as a tree of modules with their original names, computing in `dtype`."""
    classes: dict[str, str] = {}
    for node in list(program.graph.nodes):
        classes |= dict(node.meta.get("nn_module_stack", {}).values())
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)  # It would tie the model to one device and type.
        elif dtype != own:
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: dtype if value is own else value
            )
    root = torch.export.unflatten(program)
    root.check_input_constraints = False
    for name, module in root.named_modules():
        # A module that is called again gets a name such as `relu@1`.
        with contextlib.suppress(KeyError):
            module.__class__ = trace.named_like(type(module), classes[re.sub(r"@\d+", "", name)])
        for key, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.dtype == own:
                vars(module)[key] = value.detach().to(dtype)
    return root if dtype == own else cast(root, dtype)
