"""Builds the transformers model of a repository or folder."""

import contextlib
import inspect
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from shardprof_export.decoder.anatomy import vet
from shardprof_export.errors import ExportError, UntraceableError, describe, warn
from shardprof_export.hf import architecture, checkpoint, hub, inputs, missing, quantised, storage
from shardprof_export.model import Input, Model, NoKernelsError, Quantised, Vocabulary
from shardprof_export.options import Options

if TYPE_CHECKING:
    from shardprof_export.hf.adapter import Adapter


def load(
    repo: str, raw_config: Mapping[str, Any], options: Options, adapter: "Adapter | None" = None
) -> Model:
    way_out = "give a function that builds the model" if options.random_weights else hub.NO_WEIGHTS
    with hub.access(repo, way_out, options.revision), architecture.never_asking():
        model_class, config = architecture.choose(
            repo, raw_config, options.revision, trust_remote_code=options.trust_remote_code
        )
        if adapter:
            adapter.size_head(config)
        if options.generation:
            vet(repo, options, model_class, config)
        if adapter:
            options = replace(options, kernel_obstacle="it has an adapter")
        options, loaded, sizes = _quantised(model_class, config, repo, options)
        if sizes and options.trains and not adapter:
            raise ExportError(
                f"{repo} is quantised in {sizes.method}, and such weights cannot be trained; give "
                "a LoRA adapter for it, or the unquantised model"
            )
        has_kernels = loaded is not None and sizes is None
        if loaded is None and options.random_weights:
            loaded = checkpoint.seeded(model_class, config, options.library_dtype)
        elif loaded is None:
            loaded = _pretrained(
                model_class, config, repo, options, adapter.names if adapter else set()
            )
        loaded = adapter.onto(loaded) if adapter else loaded
        module = loaded.module
        choices = [] if options.generation else inputs.choices(module, options)
        text_only = all(name.endswith("input_ids") for names in choices for name in names)
        preprocessor = (
            {}
            if text_only
            else hub.read_optional_json(repo, inputs.PREPROCESSOR_FILE, options.revision)
        )

    references = architecture.code_references(raw_config)
    code_repos = [target.partition("--")[0] for target in references if "--" in target]
    vocabulary = Vocabulary(
        repo, _token_id(config, "pad_token_id"), _token_id(config, "decoder_start_token_id")
    )
    base = Model(
        repo,
        module,
        (),
        module,
        vocabulary=vocabulary,
        repos=(repo, *code_repos),
        weights=loaded.weights,
        config_hash=storage.config_hash(raw_config),
        quantised=sizes,
        has_kernels=has_kernels,
        is_plain=not adapter and architecture.built_in(model_class.__name__) is model_class,
    )
    if options.generation:
        return base
    describer = inputs.Describer(repo, module, preprocessor, options)

    def taking(names: list[str]) -> Model:
        described = describer.describe(names)
        return replace(base, inputs=described, run=partial(run, module, described))

    for names in choices if len(choices) > 1 else ():
        with contextlib.suppress(Exception), torch.no_grad(), loaded.weights.computing():
            model = taking(names)
            model.run(*model.examples(1))
            return model
    # If none runs, the tracer explains why.
    return taking(next(names for names in choices if set(inputs.main_inputs(module)) <= set(names)))


def _quantised(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, repo: str, options: Options
) -> tuple[Options, checkpoint.Loaded | None, Quantised | None]:
    """The options with the stored type. For a quantised checkpoint, also the model in its own
    modules, or else the seeded one that stands in for it and the sizes of its weights."""
    configured = storage.configured_type(config)
    if settings := quantised.take_settings(repo, config, options.revision):
        headers = storage.headers_of(repo, options)
        dtype = options.dtype or configured or storage.commonest_type(headers) or torch.bfloat16
        loaded = checkpoint.seeded(model_class, config, dtype)
        if sizes := quantised.count(repo, loaded.module, settings, headers):
            options = replace(options, dtype=dtype)
            cause = quantised.obstacle_to_kernels(settings, loaded.module, sizes, options)
            if not (cause or options.trains):
                if options.runtime == "torchscript":
                    raise UntraceableError(f"a trace cannot run the kernels for {sizes.method}")
                return options, _with_kernels(loaded.module, settings, repo, options), None
            warn(
                f"the kernels for {sizes.method} are not run, so layers in {dtype} with seeded "
                f"weights stand in for those of {repo}; {cause or 'it is being trained'}"
            )
            return options, loaded, sizes
    return storage.in_stored_type(options, repo, configured), None, None


def _with_kernels(
    unquantised: PreTrainedModel, settings: quantised.Settings, repo: str, options: Options
) -> checkpoint.Loaded:
    try:
        loaded = checkpoint.with_quantizer(unquantised, settings, repo, options)
        lacking = loaded.gaps.mismatched or missing.settle(loaded.module, loaded.gaps.missing)
    except Exception as error:
        raise NoKernelsError(f"transformers cannot load it ({describe(error)})") from error
    if lacking:
        raise NoKernelsError(f"transformers cannot load {checkpoint.listed(lacking)} from it")
    return loaded


def _pretrained(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    repo: str,
    options: Options,
    adapted: Set[str],
) -> checkpoint.Loaded:
    """An adapter will bring the weights that `adapted` names."""
    loaded = checkpoint.pretrained(model_class, config, repo, options)
    mismatched = loaded.gaps.mismatched - adapted
    lacking = missing.settle(loaded.module, loaded.gaps.missing - adapted)
    if mismatched or lacking:
        problem = "has the wrong shape for" if mismatched else "lacks"
        raise ExportError(
            f"the checkpoint {repo} {problem} "
            f"{checkpoint.listed(mismatched or lacking)}; "
            f"correct its {hub.CONFIG_FILE}, or {hub.NO_WEIGHTS}"
        )
    return loaded


def _token_id(config: PreTrainedConfig, key: str) -> int | None:
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value >= 0 else None


def _ended(tokens: torch.Tensor, end_id: int) -> torch.Tensor:
    """Puts the end token last in the rows that have none, and leaves real sentences as they are."""
    has_end = (tokens == end_id).any(dim=1, keepdim=True)
    return torch.cat([tokens[:, :-1], tokens[:, -1:].masked_fill(~has_end, end_id)], dim=1)


def run(module: PreTrainedModel, described: tuple[Input, ...], *tensors: torch.Tensor) -> object:
    arguments: dict[str, Any] = {
        item.name: tensor for item, tensor in zip(described, tensors, strict=True)
    }
    config = module.config
    parameters = inspect.signature(module.forward).parameters
    if "attention_mask" in parameters:
        arguments.setdefault("attention_mask", None)  # Some give it no default.

    sizes = {item.shape[-2:] for item in described if item.name == "pixel_values"}
    if "interpolate_pos_encoding" in parameters and sizes - {inputs.configured_image(config)}:
        arguments["interpolate_pos_encoding"] = True

    # An encoder-decoder classifies a text by its end token, which generated ids would lack.
    end_id = _token_id(config, "eos_token_id")
    classifies = type(module).__name__.endswith("SequenceClassification")
    if classifies and getattr(config, "is_encoder_decoder", False) and end_id is not None:
        arguments["input_ids"] = _ended(arguments["input_ids"], end_id)
    return module(**arguments)
