"""Builds the transformers model that a preset describes."""

import inspect
import re
from functools import partial

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from shardprof_export.decoder.anatomy import vet
from shardprof_export.errors import ExportError, note
from shardprof_export.hf import architecture, checkpoint, hub, storage
from shardprof_export.hf.inputs import check_positions
from shardprof_export.model import Input, Model, Vocabulary
from shardprof_export.options import Options
from shardprof_export.preset import Checkpoint, FloatInput, Preset, TokenInput


def load(preset: Preset, options: Options) -> Model:
    """The preset's model, with pretrained or seeded weights."""
    model_class, config_class = _classes(preset)
    repo = preset.checkpoint.repo
    if options.random_weights:
        options.refuse_revision(f"{preset.name} with --random-weights")
        config = config_class(**preset.config)
    else:
        # Fetched here because transformers falls back on a default configuration if there is none.
        with hub.access(repo, hub.NO_DOWNLOAD, options.revision):
            config = config_class.from_json_file(hub.fetch(repo, hub.CONFIG_FILE, options.revision))
            options = storage.in_stored_type(options, repo, storage.configured_type(config))
        config.update(preset.checkpoint.config)
    if options.generation:
        vet(preset.name, options, model_class, config)
    # Before the weights, so that a wrong --seq-len does not wait for their download.
    inputs = _inputs(preset, model_class, config, options)

    if options.random_weights:
        loaded = checkpoint.seeded(model_class, config, options.library_dtype)
    else:
        loaded = _pretrained(model_class, config, preset.checkpoint, options)
    module = loaded.module
    return Model(
        preset.name,
        module,
        inputs,
        partial(_run, module, preset, inputs),
        cuts=_cuts(module, preset),
        vocabulary=Vocabulary(repo),
        repos=(repo,) if options.padded_text or not options.random_weights else (),
        weights=loaded.weights,
    )


def _classes(preset: Preset) -> tuple[type[PreTrainedModel], type[PreTrainedConfig]]:
    found = architecture.built_in(preset.model_class)
    if not (found and found.config_class):
        raise ExportError(
            f"transformers {transformers.__version__} has no model class {preset.model_class}; "
            f"correct `class` in the preset of {preset.name}"
        )
    return found, found.config_class


def _inputs(
    preset: Preset, model_class: type[PreTrainedModel], config: PreTrainedConfig, options: Options
) -> tuple[Input, ...]:
    if not any(isinstance(item, TokenInput) for item in preset.inputs):
        options.refuse_seq_len(preset.name)
    defaults = [
        Input(item.name, options.library_dtype, item.shape)
        if isinstance(item, FloatInput)
        else Input(item.name, torch.int64, (options.seq_len or item.tokens,), config.vocab_size)
        for item in preset.inputs
    ]
    own = {item.name for item in preset.inputs}
    optional = options.named_among(inspect.signature(model_class.forward).parameters.keys() - own)
    defaults += [Input(name, options.library_dtype, ()) for name in optional]
    inputs = options.reshape(preset.name, defaults)
    positions = getattr(config, "max_position_embeddings", None)
    for item in inputs:
        if item.limit is not None and item.shape:
            check_positions(preset.name, item.shape[-1], positions)
    return inputs


def _pretrained(
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig,
    source: Checkpoint,
    options: Options,
) -> checkpoint.Loaded:
    renames = {rf"^{re.escape(old)}\.": f"{new}." for old, new in source.rename.items()}
    with hub.access(source.repo, hub.NO_DOWNLOAD, options.revision):
        loaded = checkpoint.pretrained(model_class, config, source.repo, options, renames)
    gaps = loaded.gaps
    head = {key for key in gaps.missing if key.rpartition(".")[0] == source.missing_head}
    problems = {"has the wrong shape for": gaps.mismatched, "lacks": gaps.missing - head}
    for problem, weights in problems.items():
        if weights:
            raise ExportError(
                f"the checkpoint {source.repo} {problem} {checkpoint.listed(weights)}; "
                f"correct `class` or `checkpoint` in the preset, or {hub.NO_DOWNLOAD}"
            )
    if head:
        note(
            f"{source.repo} has no pretrained {source.missing_head}, "
            "so that module has seeded random weights"
        )
    return loaded


def _cuts(module: torch.nn.Module, preset: Preset) -> tuple[str, ...]:
    """A cut before every block but the first, which the embeddings join, and those inside each."""

    def find(name: str) -> torch.nn.Module:
        try:
            return module.get_submodule(name)
        except AttributeError as error:
            raise ExportError(
                f"{preset.model_class} has no module {name} in transformers "
                f"{transformers.__version__}; install its newest 5.x, or correct "
                f"`blocks` and `block_cuts` in the preset of {preset.name}"
            ) from error

    cuts = []
    for index, _ in find(preset.blocks).named_children():
        block = f"{preset.blocks}.{index}"
        cuts += [block, *(f"{block}.{inner}" for inner in preset.block_cuts)]
    for name in cuts:
        find(name)
    return tuple(cuts[1:])


def _run(
    module: PreTrainedModel, preset: Preset, inputs: tuple[Input, ...], *tensors: torch.Tensor
) -> torch.Tensor:
    arguments = {item.name: tensor for item, tensor in zip(inputs, tensors, strict=True)}
    outputs = module(**arguments, return_dict=True)
    if preset.output not in outputs:
        raise ExportError(
            f"{preset.model_class} has no output {preset.output}; set `output` in the preset of "
            f"{preset.name} to one of {', '.join(outputs)}"
        )
    output: torch.Tensor = outputs[preset.output]
    return output
