"""One export, from the command's arguments to its files."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardprof_export import (
    archive,
    convert,
    dependencies,
    model_weights,
    original,
    quiet,
    sources,
    trace,
)
from shardprof_export.cutting import Cutting
from shardprof_export.errors import (
    ExportError,
    UntraceableError,
    UsageError,
    describe,
    note,
    recording_warnings,
    require,
)
from shardprof_export.model import Model, NoKernelsError
from shardprof_export.options import Options, Shape, read_shapes
from shardprof_export.weights import LOADS_WHOLE, NeedsWeightsError, Weights


def run(args: argparse.Namespace) -> None:
    options = _options_of(args)
    if args.compare:
        return _compare(args, options)
    try:
        return _export_in_runtime(args, options)
    except NoKernelsError as error:
        cause = error.cause
    return _export_in_runtime(args, replace(options, kernel_obstacle=cause))


def _export_in_runtime(args: argparse.Namespace, options: Options) -> None:
    if args.runtime != "auto":
        return _export_with_enough_weights(args, options)
    try:
        return _export_with_enough_weights(args, replace(options, runtime="torchscript"))
    except UntraceableError as error:
        cause = error.cause
    # Tracing has changed the model, so it is loaded again.
    return _export_with_enough_weights(args, replace(options, runtime="eager"), cause)


def _export_with_enough_weights(args: argparse.Namespace, options: Options, why: str = "") -> None:
    try:
        return _export(args, options, why)
    except NeedsWeightsError as error:
        note(f"all the model's weights are loaded, since {error}")
    token = LOADS_WHOLE.set(True)
    try:
        return _export(args, options, why)
    finally:
        LOADS_WHOLE.reset(token)


def _options_of(args: argparse.Namespace) -> Options:
    return Options(
        random_weights=args.random_weights,
        seq_len=args.seq_len,
        dtype=getattr(torch, args.dtype) if args.dtype else None,
        trust_remote_code=args.trust_remote_code,
        shapes=read_shapes(args.inputs) if args.inputs else tuple(map(Shape.parse, args.shape)),
        revision=args.revision,
        padded_text=args.text is not None,
        generation=args.generation,
        context=args.context,
        runtime=args.runtime,
        trains=args.train,
        images=args.images,
        image_size=args.image_size and tuple(map(int, args.image_size.split(","))),
        wants_kernels=args.runtime in {"auto", "eager"},
        kernel_obstacle="the layers are for a GPU, and are cut on a CPU"
        if args.accelerated
        else "",
    )


def _load(args: argparse.Namespace, options: Options) -> Model:
    if args.preset:
        return sources.load_preset(args.preset, options)
    return sources.load(args.source, options)


def _compare(args: argparse.Namespace, options: Options) -> None:
    def load() -> Model:
        model = _load(args, options)
        if model.quantised:
            raise ExportError(f"the kernels for {model.quantised.method} cannot be run here")
        return replace(model, trains=options.trains)

    LOADS_WHOLE.set(True)
    with quiet.libraries(), recording_warnings(show=False):
        answer = original.compare(load, options, args.compare)
    args.output.write_text(json.dumps(answer), "utf-8")


def _export(args: argparse.Namespace, options: Options, why_eager: str) -> None:
    if options.generation and options.runtime != "eager" and (options.images or options.shapes):
        raise UntraceableError("a trace for generation takes only text")
    is_folder = options.generation or (options.compiles and args.cut_with and not args.list)
    first_file = args.output / "layer" if is_folder else args.output
    for path in filter(None, (first_file, args.inputs_output, args.dependencies)):
        archive.check_writable(path)
    sentences = _read_sentences(args.text) if args.text else []

    with (
        quiet.libraries(),
        recording_warnings(show=not args.only_record_warnings) as warnings,
        dependencies.never_reading(args.will_replace),
    ):
        model = _with_commit(_load(args, options), options.revision)
        if not (args.references or model.weights.are_stand_ins):
            model = replace(model, weights=Weights())
        if options.trains:
            model = replace(model, trains=True, weights=replace(model.weights, trains=True))
        arrays = _tokenise(model, sentences, options) if sentences else {}
        if options.runtime == "eager":
            described = _save_eager(model, args, options)
            described |= {"warnings": [*model.warnings, *warnings], "why_eager": why_eager}
            archive.save_manifest(described, args.eager_output)
        elif options.generation:
            _save_decoder(model, args, options, warnings)
        elif options.compiles:
            _save_for_compiler(model, args, warnings)
        else:
            _save_script(model, args, warnings)

    if arrays:
        with archive.replacing(args.inputs_output) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    if args.dependencies:
        _save_dependencies(model, options, args.dependencies)


def _save_dependencies(model: Model, options: Options, path: Path) -> None:
    listed = dependencies.listing(model)
    if model.quantised and options.wants_kernels and not options.random_weights:
        # Installing a package changes this folder, and may let the kernels run.
        listed += f"{Path(torch.__file__).parents[1]}\n"
    with archive.replacing(path) as draft:
        draft.write_text(listed, "utf-8", "surrogateescape")


def _save_script(model: Model, args: argparse.Namespace, warnings: list[str]) -> None:
    if model.weights.sources and not args.references:
        _prepare_to_embed(model, args.output)
    with model.weights.computing():
        script, batch_size = convert.to_script(model, args.batch_size or trace.BATCH_SIZE)
    model = replace(model, batch_size=batch_size, warnings=tuple(warnings))
    archive.save(script, model.metadata(), args.output, model.weights)
    model.weights.link_into(args.output.parent)


def _save_decoder(
    model: Model, args: argparse.Namespace, options: Options, warnings: list[str]
) -> None:
    require("transformers")
    from shardprof_export.decoder import export  # noqa: PLC0415 (it takes seconds)

    if args.accelerated:
        export.refuse_other_kernels(model)
    export.save(export.capture_layers(model, options), args.output, warnings)


def _save_eager(model: Model, args: argparse.Namespace, options: Options) -> dict[str, object]:
    from shardprof_export.eager import kernels, layers, recipe  # noqa: PLC0415 (it takes seconds)

    if isinstance(model.module, torch.jit.ScriptModule) or model.program is not None:
        raise UsageError(f"{model.name} has no Python of its own to run; leave out --runtime eager")
    model = replace(model, loaded_by=recipe.loading(model, args.source, args.preset, options))
    if args.tensor_parallel > 1:
        return _cut_share(model, args, options)
    if not model.has_kernels:
        return _cut_eager(model, args, options)
    try:
        kernels.expose_scales(model.module)
        recipe.check_kernels(model)
        return _cut_eager(model, args, options)
    except Exception as error:
        for file in args.eager_output.glob(f"*{layers.EXTENSION}"):
            file.unlink()
        if isinstance(error, NoKernelsError):
            raise
        cause = str(error).partition("; ")[0] if isinstance(error, ExportError) else describe(error)
        raise NoKernelsError(f"it cannot be cut into layers with them ({cause})") from error


def _cut_eager(model: Model, args: argparse.Namespace, options: Options) -> dict[str, object]:
    from shardprof_export.eager import forward  # noqa: PLC0415 (it takes seconds)

    if not options.generation:
        return forward.save(model, args.batch_size, _cutting_of(args), args.eager_output)
    require("transformers")
    from shardprof_export.eager import generation  # noqa: PLC0415 (it takes seconds)

    return generation.save(model, options, args.eager_output)


def _cut_share(model: Model, args: argparse.Namespace, options: Options) -> dict[str, object]:
    """The layers' files refer to the whole weights, and each rank takes its own part of those."""
    from shardprof_export.eager import ranks, shares  # noqa: PLC0415 (it takes seconds)

    if model.has_kernels:
        raise UsageError(
            f"{model.name} runs in quantised kernels, whose weights cannot be divided here; give "
            "the unquantised model, or leave out --tensor-parallel"
        )
    division = shares.Division(model.name, model.module, ranks.LoneRank(args.tensor_parallel))
    elements: dict[torch.Tensor, int] = {
        weight: weight.numel() for weight in model.module.parameters()
    }
    division.narrow()
    if stored := model.quantised:
        sizes = {w: n * w.numel() // elements[w] for w, n in stored.bytes_by_weight.items()}
        model = replace(model, quantised=replace(stored, bytes_by_weight=sizes))
    manifest: dict[str, Any] = _cut_eager(replace(model, division=division), args, options)
    samples = 3 if options.generation else manifest.get("fixed_batch_size", 1)

    def run() -> object:
        if not options.generation:
            return model.run(*model.examples(samples))
        ids = torch.ones(1, samples, dtype=torch.int64)
        return model.module(input_ids=ids, use_cache=False, logits_to_keep=1)

    with torch.no_grad(), model.weights.computing():
        for path, own in division.collectives_in(run, samples).items():
            model_weights.holder_of(path, manifest["layers"]).setdefault("collectives", []).extend(
                own
            )
    return manifest | {"tensor_parallel": args.tensor_parallel, "cache_parts": division.cache_parts}


def _cutting_of(args: argparse.Namespace) -> Cutting:
    return Cutting(args.cut_with, args.at, args.granularity or "")


def _save_for_compiler(model: Model, args: argparse.Namespace, warnings: list[str]) -> None:
    from shardprof_export.aoti import program, split  # noqa: PLC0415 (it takes seconds)

    batch_size = args.batch_size or trace.BATCH_SIZE
    cutting = _cutting_of(args)
    if args.list:
        split.save_modules(model, cutting, args.output)
    elif args.cut_with:
        split.save(model, batch_size, cutting, args.output, warnings)
    elif model.weights.are_stand_ins:
        raise NeedsWeightsError("a program's file holds them all")
    else:
        exported = program.of_model(model, batch_size)
        program.save(exported, replace(model, warnings=tuple(warnings)), args.output)


def _prepare_to_embed(model: Model, output: Path) -> None:
    """A worker will put the weights in place of the file's references."""
    archive.check_room(model.module, output)
    origin = model.weights.origin
    if origin and origin.repository:
        from shardprof_export.hf import hub  # noqa: PLC0415 (other sources do not need it)

        with hub.access(origin.repository, hub.NO_WEIGHTS):
            files = model.weights.files_of(model.module)
            hub.fetch_weights(origin.repository, files, model.commit)


def _with_commit(model: Model, revision: str | None) -> Model:
    if not model.repos:
        return model
    from shardprof_export.hf import hub  # noqa: PLC0415 (other sources do not need it)

    revision = model.revision or revision  # An adapter names that of its base.
    return replace(model, revision=revision, commit=hub.commit_of(model.repos[0], revision))


def _read_sentences(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}; check --text") from error
    except UnicodeDecodeError as error:
        raise ExportError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    # splitlines() would also break at form feeds and Unicode's separators.
    sentences = [line.strip() for line in text.split("\n") if line.strip()]
    if not sentences:
        raise ExportError(f"{path} has no sentences; write one on each line")
    return sentences


def _tokenise(model: Model, sentences: list[str], options: Options) -> dict[str, np.ndarray]:
    require("transformers")
    from shardprof_export.hf import text  # noqa: PLC0415 (most exports do not need it)

    return text.tokenise(model, sentences, trust_remote_code=options.trust_remote_code)
