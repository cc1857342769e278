"""Compiles layers for this machine, each distinct one once, into a folder of the cache."""

import contextlib
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from shardprof_export import convert, weights
from shardprof_export.aoti.layer_file import PACKAGE, Argument, LayerFile
from shardprof_export.aoti.program import quietly
from shardprof_export.errors import ExportError, say, summarise

SETTINGS = {
    # One package serves any number of threads.
    "cpp.dynamic_threads": True,
    "compile_threads": 1,
}


def _find_compiler(what: str) -> str:
    """The user's choice, else the one that was installed with this Python, else the system's."""
    chosen = os.environ.get("CXX")
    names = [chosen] if chosen else [str(Path(sys.prefix, "bin/g++")), "g++", "clang++"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    lack = f"there is no {chosen}, which CXX names" if chosen else "there is no g++ or clang++"
    raise ExportError(
        f"compiling {what} needs a C++ compiler, but {lack}; install one, or set CXX to it"
    )


def _check_toolkit(device: str, what: str) -> None:
    """The code for an NVIDIA GPU is built with the toolkit's headers, which PyTorch lacks."""
    if torch.device(device).type != "cuda" or torch.version.hip:
        return
    from torch.utils.cpp_extension import CUDA_HOME  # noqa: PLC0415 (it searches as it loads)

    if not CUDA_HOME or not Path(CUDA_HOME).is_dir():
        lack = f"there is no {CUDA_HOME}" if CUDA_HOME else "PyTorch finds none"
        raise ExportError(
            f"compiling {what} for {device} needs the CUDA toolkit, but {lack}; install it and "
            "set CUDA_HOME to its folder, or use --runtime torchscript"
        )


def check_version(target: str, what: str) -> None:
    """The target starts with the worker's version of PyTorch."""
    wanted = target.split()[1]
    if wanted.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ExportError(
            f"{what} must be compiled by PyTorch {wanted}, which will run it, but {sys.executable} "
            f"has {torch.__version__}; set SHARDPROF_PYTHON to a Python with that version"
        )


def _has_lower_limit(arguments: Sequence[Argument]) -> bool:
    return any(any(argument.smallest) for argument in arguments)


def compile_package(
    exported: ExportedProgram,
    arguments: Sequence[Argument],
    examples: Sequence[torch.Tensor],
    device: str,
    path: Path,
    what: str,
    metadata: Mapping[str, str],
    *,
    generates: bool,
) -> None:
    """`what` names it in an error."""
    cxx = _find_compiler(what)
    _check_toolkit(device, what)
    # Compiling fixes the kernel of attention. cuDNN's would plan anew for each length of a cache.
    torch.backends.cuda.enable_cudnn_sdp(not generates)
    settings = {
        "cpp.cxx": (None, cxx),
        "aot_inductor.metadata": dict(metadata),
        # Export takes any free dimension to be at least 2, though its code works for 1.
        "aot_inductor.check_lowerbound": _has_lower_limit(arguments),
    }
    try:
        with torch.no_grad(), quietly():
            if device != "cpu":
                exported = move_to_device_pass(exported, device)
            exported.example_inputs = (tuple(tensor.to(device) for tensor in examples), {})
            torch._inductor.aoti_compile_and_package(
                exported, package_path=str(path), inductor_configs=SETTINGS | settings
            )
    except Exception as error:
        said = [line for line in str(error).splitlines() if "error:" in line]
        cause = said[0].strip() if said else summarise(error)
        raise ExportError(
            f"AOTInductor cannot compile {what} ({cause}); check that {cxx} "
            "builds C++20 with OpenMP, or try --runtime torchscript"
        ) from error


def weights_of(layer: LayerFile) -> list[torch.Tensor]:
    """In place of a reference it has values of the same size."""
    tensors = layer.empty_weights()
    for number, tensor in enumerate(tensors):
        stored, flat = layer.stored_weight(number), tensor.as_strided((tensor.numel(),), (1,))
        if source := weights.source_in(stored):
            weights.fill_like(flat, source)
        else:
            flat.view(torch.uint8).copy_(stored)
    return tensors


def _check(layer: LayerFile, exported: ExportedProgram, package: Path, device: str) -> None:
    """Against the graph itself, at the sizes that it was compiled at and for one sample."""
    free_bytes = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sum(weight.nbytes for weight in layer.empty_weights()) > max(free_bytes // 3, 1 << 28):
        return
    binding: Any = torch._C
    loader = binding._aoti.AOTIModelPackageLoader(str(package), "model", False, 1, -1)
    held = weights_of(layer)
    copies = layer.description["changes_weights"]
    torch.manual_seed(weights.SEED)
    for which in ["example"] + ["per_sample"] * (not _has_lower_limit(layer.arguments)):
        given = [one.empty(getattr(one, which)) for one in layer.arguments]
        for tensor in given:
            # Zeros are valid as ids and as positions.
            tensor.normal_() if tensor.is_floating_point() else tensor.fill_(
                tensor.dtype == torch.bool
            )

        def fresh(given: list[torch.Tensor] = given) -> list[torch.Tensor]:
            return [*(t.clone() for t in given), *(t.clone() if copies else t for t in held)]

        try:
            expected, again = exported.graph_module(*fresh()), exported.graph_module(*fresh())
        except (RuntimeError, IndexError):
            continue  # It takes only real data.
        tolerance = convert.tolerance_for({tensor.dtype for tensor in (*expected, *held)})
        actual = [tensor.cpu() for tensor in loader.run([t.to(device) for t in fresh()])]
        for ours, theirs, repeated in zip(actual, expected, again, strict=True):
            is_random = not convert.is_close(repeated, theirs, tolerance)
            if not is_random and not convert.is_close(ours, theirs, tolerance):
                raise ExportError(
                    f"once compiled, {layer.label} gives other outputs than before; try another "
                    "version of PyTorch, or --runtime torchscript"
                )


def _compile_layer(layer: LayerFile, device: str, folder: Path) -> None:
    """Its package appears in `folder` whole, or not at all."""
    try:
        exported, original = layer.program(), layer.program()
    except Exception as error:
        raise ExportError(
            f"PyTorch {torch.__version__} cannot read the graph of {layer.label} "
            f"({summarise(error)}); split the model again with this version"
        ) from error
    examples = [*(one.empty(one.example) for one in layer.arguments), *layer.empty_weights()]
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "package.pt2")
        generates = layer.description["generates"]
        compile_package(
            exported,
            layer.arguments,
            examples,
            device,
            package,
            layer.label,
            {},
            generates=generates,
        )
        with torch.no_grad():
            _check(layer, original, package, device)
        with zipfile.ZipFile(package) as archive, tempfile.TemporaryDirectory(dir=folder) as draft:
            files = Path(draft, "package", PACKAGE)
            files.mkdir(parents=True)
            for name in archive.namelist():
                if f"/{PACKAGE}/" in name and not name.endswith(".cpp"):
                    (files / Path(name).name).write_bytes(archive.read(name))
            with contextlib.suppress(OSError):  # Another run has been quicker.
                Path(draft, "package").rename(folder / layer.graph)


def compile_layers(layers: Sequence[LayerFile], device: str, folder: Path) -> None:
    alike: dict[str, list[LayerFile]] = {}
    for layer in layers:
        if not (folder / layer.graph).exists():
            alike.setdefault(layer.graph, []).append(layer)
    for number, (first, *others) in enumerate(alike.values(), 1):
        also = f" and {len(others)} like it" if others else ""
        say(f"compiling {number} of {len(alike)}: {first.label}{also}")
        _compile_layer(first, device, folder)
