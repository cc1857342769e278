"""What a layer's file says of its model, by which a worker builds that again with no weights."""

import contextlib
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from shardprof_export import convert, devices, outputs, preset, sources, weights
from shardprof_export.archive import dtype_named
from shardprof_export.eager import kernels, templates
from shardprof_export.eager.stage import Program
from shardprof_export.errors import ExportError, recording_warnings
from shardprof_export.model import Input, Model, NoKernelsError
from shardprof_export.options import Options, Shape

MODEL_RECORD = "shardprof/model.json"
LAYER_RECORD = "shardprof/passes.json"
PROMPT = "prompt:"
"""It starts the names under which a prompt's large inputs are kept among the weights."""

Recipe = Mapping[str, Any]


def weights_of(program: Program) -> dict[str, torch.Tensor]:
    """Those that layers hold, each by its first name. The model's code makes its other buffers."""
    stored = program.module.state_dict(keep_vars=True)
    kept = {one for one in stored.values() if isinstance(one, torch.Tensor)}
    buffers = {name: one for name, one in program.module.named_buffers() if one in kept}
    large = {PROMPT + name: tensor for name, tensor in program.large.items()}
    return dict(program.module.named_parameters()) | buffers | large


def place_of(error: BaseException, root: torch.nn.Module) -> str:
    """Words that name the innermost of the model's modules that the error came through."""
    paths = {id(module): path for path, module in root.named_modules()}
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    found = [paths[id(one)] for one in selves if paths.get(id(one))]
    return f" in {found[-1]}" if found else ""


def _packages_of(root: torch.nn.Module) -> dict[str, str]:
    """The versions of those that its modules come from. PyTorch's is the worker's business."""
    found = {}
    for name in {type(part).__module__.partition(".")[0] for part in root.modules()} - {"torch"}:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return dict(sorted(found.items()))


def of(model: Model) -> Recipe:
    common: dict[str, Any] = {"name": model.name, "packages": _packages_of(model.module)}
    if model.has_kernels:
        own = weights_of(Program(model.module, model.run, {}))
        common["quantizer"] = kernels.describe(model.module, own)
    if not model.is_plain:
        return common | {"load": model.loaded_by, "names_gpu": devices.is_named_by(model)}
    module: Any = model.module
    config = json.loads(module.config.to_json_string())
    inputs = [(item.name, str(item.dtype), item.shape) for item in model.inputs]
    return common | {
        "class": type(module).__name__,
        "config": config,
        "dtype": str(module.dtype),
        "inputs": inputs,
        # A config's file has neither of these.
        "checkpoints": module.is_gradient_checkpointing,
        "plain_attention": module.config._attn_implementation == "eager",
    }


def loading(
    model: Model, source: str, preset_file: Path | None, options: Options
) -> dict[str, Any]:
    """What `sources` needs to load the model again. The values of given inputs are left out."""
    shapes = [
        (one.sizes, one.dtype and str(one.dtype), one.name, one.given is not None, one.batched)
        for one in options.shapes
    ]
    # A checkpoint says its type, which its config may not. The user's code has its own types.
    types = Counter(one.dtype for one in model.module.parameters() if one.is_floating_point())
    dtype = options.dtype or (max(types, key=types.__getitem__) if types and model.repos else None)
    kept = ("seq_len", "trust_remote_code", "revision", "generation", "trains", "image_size")
    return {
        "source": source,
        "preset": preset_file and preset_file.name,
        "folder": str(Path.cwd()),
        "options": {key: getattr(options, key) for key in kept},
        "dtype": dtype and str(dtype),
        "shapes": [] if options.generation else shapes,
    }


def _check_packages(recipe: Recipe) -> None:
    lacking = []
    for name, version in recipe["packages"].items():
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            lacking.append(f"{name}=={version}")
    if lacking:
        raise ExportError(
            f"{recipe['name']} runs in its own Python, and this host lacks its packages; install "
            f"them with `{sys.executable} -m pip install {' '.join(lacking)}`"
        )


def _plain(recipe: Recipe) -> tuple[torch.nn.Module, Callable[..., object]]:
    """A model of transformers needs no file but the layer's."""
    from shardprof_export.hf import architecture, checkpoint  # noqa: PLC0415 (it takes seconds)
    from shardprof_export.sources import transformers_model  # noqa: PLC0415

    kind: Any = architecture.built_in(recipe["class"])
    if kind is None:
        raise ExportError(
            f"this host's transformers has no {recipe['class']}; install its version "
            f"{recipe['packages']['transformers']}"
        )
    config = kind.config_class.from_dict(kind.config_class._decode_special_floats(recipe["config"]))
    # A file must not name a kernel to download.
    config._attn_implementation = "eager" if recipe["plain_attention"] else None
    build = partial(checkpoint.build, kind, config, dtype_named(recipe["dtype"]))
    module: Any = weights.skeleton(build) or build()
    if recipe["checkpoints"]:
        module.gradient_checkpointing_enable()
    inputs = tuple(
        Input(name, dtype_named(dtype), tuple(shape)) for name, dtype, shape in recipe["inputs"]
    )
    return module, partial(transformers_model.run, module, inputs)


def is_stock(model: Model) -> bool:
    """Whether a worker would build that very model from its config, but for the weights."""

    def traits(part: torch.nn.Module) -> list[object]:
        hooks = (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
        foreign = [one for one in hooks if not str(one.__module__).startswith("transformers")]
        shapes = [weight.shape for weight in part.parameters(recurse=False)]
        return [type(part), "forward" in vars(part), len(foreign), shapes]

    def outline(root: torch.nn.Module) -> dict[str, list[object]]:
        return {path: traits(part) for path, part in root.named_modules()}

    module: Any = model.module
    built: Any = _plain(of(model))[0]
    attends_alike = built.config._attn_implementation == module.config._attn_implementation
    homes = {type(part).forward.__module__.partition(".")[0] for part in module.modules()}
    return (
        attends_alike and homes <= {"torch", "transformers"} and outline(built) == outline(module)
    )


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """The user's code may import or read what lies there."""
    before = Path.cwd()
    os.chdir(folder if folder.is_dir() else before)
    try:
        yield
    finally:
        os.chdir(before)


def _loaded(load: Recipe) -> Model:
    shapes = []
    for sizes, name_of_type, name, is_given, batched in load["shapes"]:
        dtype = name_of_type and dtype_named(name_of_type)
        given = torch.ones([1] * batched + sizes, dtype=dtype) if is_given else None
        shapes.append(Shape(tuple(sizes), dtype, name, given, batched))
    dtype = load["dtype"] and dtype_named(load["dtype"])
    options = Options(random_weights=True, dtype=dtype, shapes=tuple(shapes), **load["options"])
    with weights.unwanted(), _working_in(Path(load["folder"])):
        if load["preset"]:
            return sources.load_preset(preset.shipped(Path(load["preset"]).name), options)
        return sources.load(load["source"], options)


def _empty_out(program: Program, names: list[str]) -> None:
    """Gives each of those weights an object of its own, with no memory behind it."""
    root, seen = program.module, set[torch.Tensor]()
    tensors = root.state_dict(keep_vars=True)
    for name in (name for name in names if not name.startswith(PROMPT)):
        if name not in tensors:
            raise ExportError(
                f"the model's code has no weight {name} here, so it is not the code that was "
                "profiled; use the same files and versions on every host"
            )
        weight = tensors[name]
        empty = templates.hollow(weight.shape, weight.dtype, torch.device("cpu"))
        if weight in seen:  # The checkpoint has two weights where its config ties them.
            path, _, own = name.rpartition(".")
            setattr(root.get_submodule(path), own, torch.nn.Parameter(empty, requires_grad=False))
        elif weight.is_meta:
            torch.utils.swap_tensors(weight, torch.nn.Parameter(empty, requires_grad=False))
        else:
            weight.requires_grad_(False).data = empty
        seen.add(weight)


def _names_code(load: Recipe) -> bool:
    """Whether loading the model runs other code than that of its library."""
    return bool(load["options"]["trust_remote_code"] or sources.is_python(load["source"] or ""))


def rebuild(whole: Recipe, *, is_trusted: bool) -> tuple[Program, Callable[[bool], None]]:
    """From the model's record. Also returns a function that sets whether it is being trained."""
    recipe = whole["recipe"]
    _check_packages(recipe)
    if "load" not in recipe:
        module, run = _plain(recipe)
        model = Model(recipe["name"], module, (), run)
    elif _names_code(recipe["load"]) and not is_trusted:
        raise ExportError(
            f"{recipe['name']} needs its own code to be run; read that code and add "
            "--trust-remote-code"
        )
    else:
        model = _loaded(recipe["load"])
    if "quantizer" in recipe:
        kernels.convert(model.module, recipe["quantizer"])
    program = Program(model.module, model.run, whole)
    for name, entry in whole.get("generation", {}).get("fixed", {}).items():
        if "values" not in entry:
            dtype = dtype_named(entry["dtype"])
            program.large[name] = templates.hollow(entry["shape"], dtype, torch.device("cpu"), 1)
    _empty_out(program, whole["names"])
    return program, lambda trains: replace(model, trains=trains).set_mode()


def _sample_outputs(model: Model, program: Program) -> list[torch.Tensor]:
    torch.manual_seed(weights.SEED)
    if model.inputs:
        return program.forward(model.examples(1))
    module: Any = program.module  # A model for generation has no inputs of its own.
    ids = torch.arange(3, 7)[None]
    more = {"decoder_input_ids": ids} if module.config.is_encoder_decoder else {}
    result = module(input_ids=ids, use_cache=False, **more)
    return [tensor for _, tensor in outputs.leaves(outputs.plain(result))]


@torch.no_grad()
def check_kernels(model: Model) -> None:
    """Refuses a quantised model unless it stays so, and a worker's copy gives the same outputs."""
    from shardprof_export.hf import quantised, shards  # noqa: PLC0415 (it takes seconds)

    loaded = Program(model.module.eval(), model.run, {})
    expected = _sample_outputs(model, loaded)
    own = weights_of(loaded)
    if any(hasattr(one, "__tensor_flatten__") for one in own.values()):
        raise NoKernelsError("its weights are not plain tensors, which a layer's file needs")
    whole = json.loads(json.dumps({"recipe": of(model), "names": list(own)}))
    unpacked = {*shards.FLOATING.values(), torch.int64, torch.bool}
    is_packed = any(one.dim() > 1 and one.dtype not in unpacked for one in own.values())
    # bitsandbytes can pack its 4 bits into any type.
    if not (is_packed or whole["recipe"]["quantizer"]["formats"]):
        raise NoKernelsError(quantised.ONLY_DEQUANTISED)
    with recording_warnings(show=False):
        rebuilt = rebuild(whole, is_trusted=True)[0]  # Any code of its own has run here already.
    for name, weight in weights_of(rebuilt).items():
        weight.data = own[name].data
    rebuilt.module.eval()
    tolerance = convert.tolerance_for({torch.bfloat16})  # A CPU's repacked scales have that type.
    pairs = zip(_sample_outputs(model, rebuilt), expected, strict=True)
    if not all(convert.is_close(*pair, tolerance) for pair in pairs):
        raise NoKernelsError("its modules hold more than their weights, which a worker would lack")
