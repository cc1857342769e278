"""Loads a `.pt2` file that `torch.export.save` wrote."""

import contextlib
import json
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
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree

from shardprof_export import probe, trace
from shardprof_export.archive import METADATA_FILE
from shardprof_export.errors import ExportError, summarise
from shardprof_export.model import Input, Model, cast
from shardprof_export.options import Options


def load(path: Path, options: Options) -> Model:
    if options.random_weights or options.seq_len is not None:
        flag = "--random-weights" if options.random_weights else "--seq-len"
        raise ExportError(f"{path} has its own weights and sizes; leave out {flag}")
    notes = {METADATA_FILE: ""}
    program = _read(path, notes, trusted=options.trust_remote_code)
    noted = json.loads(notes.get(METADATA_FILE) or "{}")
    arguments = _arguments(program)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    if not options.compiles:
        _refuse_dynamic(path, arguments)

    weights = (*program.state_dict.values(), *tensors.values())
    own = next((tensor.dtype for tensor in weights if tensor.is_floating_point()), torch.float32)
    dtype = options.dtype or own
    inputs = _inputs(path, tensors, noted, options, {own: dtype})
    _retype(program, own, dtype)
    module = _flat(program, own, dtype) if options.compiles else _with_modules(program, own, dtype)

    def run(*given: torch.Tensor) -> object:
        values = arguments | dict(zip(tensors, given, strict=True))
        args, kwargs = _pytree.tree_unflatten(values.values(), program.call_spec.in_spec)
        return module(*args, **kwargs)

    batch = next(
        t.size(0) for t, item in zip(tensors.values(), inputs, strict=True) if item.batched
    )
    model = Model(
        noted.get("name", path.stem),
        module,
        inputs,
        run,
        cuts=tuple(noted["cuts"]) if "cuts" in noted else None,
        batch_size=batch if isinstance(batch, int) else None,
        files=(path,),
        commit=noted.get("commit", ""),
        config_hash=noted.get("config_hash", ""),
        warnings=tuple(noted.get("warnings", ())),
        program=program if options.compiles else None,
    )
    return probe.with_limits(model)


def _as_exported(size: Any) -> int:
    return int(size.node.hint if isinstance(size, torch.SymInt) else size)


def _inputs(
    path: Path,
    tensors: dict[str, torch.Tensor],
    noted: dict[str, Any],
    options: Options,
    types: dict[torch.dtype, torch.dtype],
) -> tuple[Input, ...]:
    """A dimension that may vary has the size that the user gives, else the exported one."""
    entries = noted.get("inputs") or [{}] * len(tensors)
    inputs = tuple(
        Input(
            entry.get("name", name),
            types.get(tensor.dtype, tensor.dtype),
            tuple(map(_as_exported, tensor.shape[1:])),
            entry.get("limit"),
        )
        for (name, tensor), entry in zip(tensors.items(), entries, strict=True)
    )
    _check_batch(path, tensors)
    asked = (
        options.reshape(str(path), inputs) if options.compiles or not options.has_arrays else inputs
    )
    for item, exported, tensor in zip(asked, inputs, tensors.values(), strict=True):
        sizes = zip(item.shape, tensor.shape[1:], strict=False)
        if (item.dtype, len(item.shape)) != (exported.dtype, len(exported.shape)) or any(
            isinstance(own, int) and own != size for size, own in sizes
        ):
            raise ExportError(
                f"{path} takes only {' and '.join(map(str, inputs))}; leave out -s, or export the "
                "program again with the other shapes"
            )
    return asked


def _read(path: Path, notes: dict[str, str], *, trusted: bool) -> ExportedProgram:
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
        if any("/aotinductor/" in name for name in names) and not any(
            "/models/" in n for n in names
        ):
            raise ExportError(
                f"{path} is a compiled package, which cannot be cut; to profile it as a layer, "
                "give its folder with -M"
            )
        if not trusted and any(re.search(r"/opaque_obj_|/aotinductor/", name) for name in names):
            raise unsafe
        with mock.patch.dict(os.environ, environment):
            return torch.export.load(path, extra_files=notes)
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


def _refuse_dynamic(path: Path, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(size, torch.SymInt) for size in sizes):
            raise ExportError(
                f"{path} has dynamic shapes (in {name}), with which it cannot become TorchScript; "
                "add --runtime aoti, or export it without dynamic_shapes"
            )


def _check_batch(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    firsts = {_as_exported(t.shape[0]) if t.dim() else None for t in tensors.values()}
    if len(firsts) != 1 or None in firsts:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ExportError(
            f"the inputs of {path} ({shapes}) do not start with one batch dimension; "
            "export it with the batch first in each, and other tensors as buffers"
        )


def _retype(program: ExportedProgram, own: torch.dtype, dtype: torch.dtype) -> None:
    """Has its graph compute in `dtype`."""
    parts = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    for node in [node for part in parts for node in part.graph.nodes]:
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)  # It would tie the model to one device and type.
        elif dtype != own:
            node.args, node.kwargs = torch.fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: dtype if value is own else value
            )
    for part in parts:
        part.recompile()


def _flat(program: ExportedProgram, own: torch.dtype, dtype: torch.dtype) -> torch.nn.Module:
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        if isinstance(tensor, torch.Tensor):
            tensor.requires_grad_(False).data = tensor.to(
                "cpu", dtype if tensor.dtype == own else None
            )
    return move_to_device_pass(program, "cpu").module()


def _with_modules(
    program: ExportedProgram, own: torch.dtype, dtype: torch.dtype
) -> torch.nn.Module:
    """The flat graph as a tree of modules with their original names, and weights of `dtype`."""
    classes: dict[str, str] = {}
    for node in program.graph.nodes:
        classes |= dict(node.meta.get("nn_module_stack", {}).values())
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
