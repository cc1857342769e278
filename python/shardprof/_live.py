"""Turns a module and tensors of this process into files that the program can be given.

They go in the program's cache, where `verify` finds them later and `cache clear` removes them.
orchestrator/model/cache.hpp describes its layout.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardprof._program import Error, UsageError, flag_words, prefix, run
from shardprof._results import Examples

sys.path.append(str(prefix() / "share/shardprof/python"))

from shardprof_export import archive, binding, compiled, convert, quiet, trace, training
from shardprof_export.errors import (
    EAGER_ADVICE,
    ExportError,
    UntraceableError,
    recording_warnings,
    require,
)
from shardprof_export.model import Input, Model
from shardprof_export.options import Options, Shape
from shardprof_export.sources import python_object

_NEEDS_NAME = (
    "workers build an eager model themselves, so give its name, its folder or FILE.py:FUNCTION in "
    "place of the module"
)


def _check_arguments(module: object, examples: object, flags: Mapping[str, Any]) -> None:
    if module is not None and not isinstance(module, torch.nn.Module):
        raise UsageError(f"profile takes a torch.nn.Module or a name, not {type(module).__name__}")
    if flags.get("prompt") and examples is not None:
        raise UsageError("in generation the prompts are made up; leave out the example inputs")
    if module is not None and str(flags.get("dtype") or "auto").lower() != "auto":
        raise UsageError("a module is measured as it is; convert it and its examples with .to()")
    if (
        module is not None
        and str(flags.get("runtime")).lower() == "eager"
        and not flags.get("prompt")
    ):
        raise UsageError(_NEEDS_NAME)
    if flags.get("train") and (str(flags.get("runtime")).lower() == "aoti" or flags.get("prompt")):
        raise UsageError("train goes with neither prompt nor the runtime aoti")


def flags_for(
    module: torch.nn.Module | None, examples: "Examples | None", flags: Mapping[str, Any]
) -> dict[str, Any]:
    """`flags`, with those that give the module, if there is one, and the examples."""
    _check_arguments(module, examples, flags)
    module = compiled.unwrapped(module)
    compiles = str(flags.get("runtime")).lower() == "aoti"
    trains = bool(flags.get("train"))
    try:
        if module is not None and flags.get("prompt"):
            with _left_as_it_was(module), compiled.drop_wrappers(module), quiet.libraries():
                runtime = str(flags.get("runtime") or "auto").lower()
                return {**flags, "model_file": _save_generator(module, runtime)}
        if examples is None:
            raise UsageError("a module needs example inputs, as in profile(model, (x,))")
        tensors = _by_name(module, examples)
        first = len(next(iter(tensors.values())))
        batch_size = flags.get("batch_size") or first
        if not isinstance(batch_size, int) or batch_size < 1:
            raise UsageError(f"batch_size must be a whole number from 1 on, not {batch_size!r}")
        inputs = _save_inputs(tensors, batch_size)
        # `--inputs` is for the first layer that is measured, but the examples are the model's.
        is_first = str(flags.get("layer_start") or 1) == "1"
        flags = {**flags, **({"inputs": inputs} if is_first else {"batch_size": batch_size})}
        if module is None:
            return flags
        cutting = {name: flags.pop(name, None) for name in ("granularity", "at")}
        words = flag_words({**cutting, "load_library": flags.get("load_library")})
        with _left_as_it_was(module), compiled.drop_wrappers(module), quiet.libraries():
            model = _model_of(module, tensors, trains=trains)
            if compiles:
                return {**flags, **cutting, "model_file": _save_program(model, batch_size)}
            return {**flags, "model_file": _save_layers(model, batch_size, inputs, words)}
    except UntraceableError as error:
        advice = str(error).replace(EAGER_ADVICE, "give its name or FILE.py:FUNCTION in its place")
        raise Error(advice.replace(" as SOURCE#MODULE", "")) from error
    except ExportError as error:
        # The exporter's advice is about the command's flags.
        raise Error(str(error).replace(" as SOURCE#MODULE", "")) from error


def _by_name(module: torch.nn.Module | None, examples: Examples) -> dict[str, torch.Tensor]:
    if isinstance(examples, Mapping):
        tensors = dict(examples)
    else:
        listed: list[Any] = list(examples) if isinstance(examples, tuple | list) else [examples]
        names = [f"arr_{index}" for index in range(len(listed))]
        if module is not None and listed:
            names = binding.argument_names(module, len(listed))
            if not names:
                raise UsageError(
                    f"{type(module).__name__}'s forward cannot be called with {len(listed)} "
                    "example inputs; give one for each argument that it needs"
                )
        pairs = [
            pair
            for name, value in zip(names, listed, strict=True)
            for pair in (value.items() if isinstance(value, Mapping) else [(name, value)])
        ]
        tensors = dict(pairs)
        if len(tensors) < len(pairs):
            raise UsageError(
                "a key of a dict among the example inputs is the name of another input"
            )
    if not tensors:
        raise UsageError("there are no example inputs; give one for each argument of forward")
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor) or value.dim() == 0 or len(value) == 0:
            raise UsageError(
                f"the example input {name} is not a tensor with a batch dimension; pass other "
                "values from a module that wraps this one"
            )
    if len({len(value) for value in tensors.values()}) > 1:
        raise UsageError("the example inputs differ in their first dimension, which is the batch")
    return {name: value.detach() for name, value in tensors.items()}


def _model_of(module: torch.nn.Module, tensors: dict[str, torch.Tensor], *, trains: bool) -> Model:
    def typed(shape: Shape) -> Input:
        return shape.shaping(Input(shape.name, shape.dtype or torch.float32, ()))

    shapes = [Shape.of(name, tensor, len(tensor)) for name, tensor in tensors.items()]
    name = getattr(module, "name_or_path", "") or type(module).__name__
    in_eval_mode = training.frozen_in_eval_mode(module)
    bare = Model(str(name), module.eval(), (), module, trains=trains, in_eval_mode=in_eval_mode)
    return python_object.bound(bare, shapes, typed, keeps_to_cpu=not torch.cuda.is_available())


@contextlib.contextmanager
def _left_as_it_was(module: torch.nn.Module) -> Iterator[None]:
    """Tracing sets the mode, freezes the weights and seeds the random numbers. In training mode a
    pass also changes the running statistics."""
    norms = (part for part in module.modules() if getattr(part, "track_running_stats", False))
    statistics = [
        (buffer, buffer.clone())
        for part in norms
        for buffer in part.buffers()
        if not torch.nn.parameter.is_lazy(buffer)
    ]
    modes = [(part, part.training) for part in module.modules()]
    weights = [(weight, weight.requires_grad) for weight in module.parameters()]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for part, training in modes:
            part.training = training
        for weight, wanted in weights:
            weight.requires_grad = wanted
        for buffer, before in statistics:
            buffer.copy_(before)


def _digest(texts: list[str], tensors: list[torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(texts).encode())
    for tensor in tensors:
        dense = tensor.detach().cpu().to_dense()
        dense = (dense.dequantize() if dense.is_quantized else dense).reshape(-1).contiguous()
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(dense.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _cache_entry(name: str, digest: str, options: str) -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    cache = Path(chosen if chosen.startswith("/") else Path.home() / ".cache", "shardprof")
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    label = re.sub(r"\W", "_", name, flags=re.ASCII)[-60:]
    layers = cache / f"{label}-{digest}" / "layers"
    layers.mkdir(parents=True, exist_ok=True)
    (layers / "origin.yml").write_text(json.dumps({"model": name, "options": options}), "utf-8")
    return layers


def _save_inputs(tensors: dict[str, torch.Tensor], batch_size: int) -> Path:
    """Repeats the samples, or leaves some out, to fill the batch."""
    batch = {name: t.cpu()[torch.arange(batch_size) % len(t)] for name, t in tensors.items()}
    digest = _digest(list(batch), list(batch.values()))
    path = _cache_entry("example inputs", digest, "from Python").parent / "inputs.npz"
    if not path.exists():
        # NumPy has no bfloat16, and the program converts back to what the model takes.
        arrays: dict[str, Any] = {
            name: (t.float() if t.dtype == torch.bfloat16 else t).numpy()
            for name, t in batch.items()
        }
        with archive.replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    return path


def _code_of(script: torch.jit.ScriptModule) -> tuple[str, list[torch.Tensor]]:
    """Its text, and the tensors that are constants in it."""
    graph: Any = script.inlined_graph
    constants = [
        node.t("value")
        for node in graph.findAllNodes("prim::Constant")
        if node.hasAttribute("value") and node.kindOf("value") == "t"
    ]
    # Each trace numbers its classes anew.
    return re.sub(r"___torch_mangle_\d+\.", "", str(graph)), constants


def _save_layers(model: Model, batch_size: int, inputs: Path, split_words: list[str]) -> Path:
    """The same model gets the same folder, so that its results can be resumed."""
    with recording_warnings(show=False) as warnings:
        script, fixed = convert.to_script(model, max(batch_size, trace.BATCH_SIZE))
        if fixed not in {None, batch_size}:
            warnings.clear()
            script, fixed = convert.to_script(model, batch_size)
    metadata = replace(model, batch_size=fixed, warnings=tuple(warnings)).metadata()
    code, constants = _code_of(script)
    texts = [code, json.dumps(metadata), run("--version"), *split_words]
    if model.trains:
        texts.append(str([weight.requires_grad for weight in script.parameters()]))
    weights = [*script.parameters(), *script.buffers(), *constants]
    layers = _cache_entry(model.name, _digest(texts, weights), "from Python")
    if not (layers / "manifest.yml").exists():
        with tempfile.TemporaryDirectory(dir=layers.parent) as scratch:
            file = Path(scratch, "model.pt")
            archive.save(script, metadata, file, model.weights)
            run(
                "split",
                file,
                f"--output={layers}",
                f"--inputs={inputs}",
                *split_words,
                quietly=True,
            )
    return layers


def _save_program(model: Model, batch_size: int) -> Path:
    """As `_save_layers`, but the program cuts it, and compiles it for its device."""
    from shardprof_export.aoti import program  # noqa: PLC0415 (it takes seconds)

    with recording_warnings(show=False) as warnings:
        exported = program.of_model(model, max(batch_size, trace.BATCH_SIZE))
    model = replace(model, warnings=tuple(warnings))
    texts = [str(exported), json.dumps(model.metadata()), run("--version")]
    held = (*exported.state_dict.values(), *exported.constants.values())
    weights = [weight for weight in held if isinstance(weight, torch.Tensor)]
    path = _cache_entry(model.name, _digest(texts, weights), "from Python").parent / "model.pt2"
    if not path.exists():
        program.save(exported, model, path)
    return path


def _save_generator(module: torch.nn.Module, runtime: str) -> Path:
    require("transformers")
    if runtime == "eager":
        return _save_eager(module, "")
    try:
        return _save_decoder(module, "torchscript" if runtime == "auto" else runtime)
    except UntraceableError as error:
        if runtime != "auto":
            raise
        return _save_eager(module, error.cause)


def _save_eager(module: Any, why: str) -> Path:
    """As `_save_layers`, for a model that a worker can build from its config."""
    from shardprof_export.eager import generation, recipe  # noqa: PLC0415 (it takes seconds)
    from shardprof_export.hf import architecture  # noqa: PLC0415

    name = module.name_or_path or type(module).__name__
    model = Model(name, module, (), module, is_plain=True)
    is_built_in = architecture.built_in(type(module).__name__) is type(module)
    if not (is_built_in and module.device.type == "cpu" and recipe.is_stock(model)):
        raise UsageError(_NEEDS_NAME)
    texts = [module.config._attn_implementation, why, str(module.config), run("--version")]
    digest = _digest(texts, [*module.parameters(), *module.buffers()])
    layers = _cache_entry(name, digest, "--generation --runtime=eager, from Python")
    if not (layers / "manifest.yml").exists():
        described = generation.save(model, Options(generation=True, runtime="eager"), layers)
        archive.save_manifest(described | {"why_eager": why}, layers)
        (layers / archive.MANIFEST_FILE).replace(layers / "manifest.yml")
    return layers


def _save_decoder(module: torch.nn.Module, runtime: str) -> Path:
    """As `_save_layers`."""
    from shardprof_export.decoder import export  # noqa: PLC0415 (it takes seconds)

    name = str(getattr(module, "name_or_path", "") or type(module).__name__)
    capture = export.capture_layers(Model(name, module, (), module), Options(runtime=runtime))
    compiles = capture.options.compiles
    texts = [str(getattr(module, "config", "")), run("--version")]
    tensors = [*module.parameters(), *module.buffers()]
    for layer in (one.captured for one in capture.layers):
        code, constants = (layer.piece.key, [*layer.buffers()]) if compiles else _code_of(layer)
        texts.append(code)
        tensors += constants
    layers = _cache_entry(name, _digest(texts, tensors), "--generation, from Python")
    if not (layers / "manifest.yml").exists():
        export.save(capture, layers, [])
        (layers / archive.MANIFEST_FILE).replace(layers / "manifest.yml")
    return layers
