"""Builds the transformers model that a preset describes."""

from functools import partial
from unittest import mock

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from shardprof_export import checkpoint
from shardprof_export.errors import ExportError
from shardprof_export.model import SEED, Input, Model
from shardprof_export.preset import FloatInput, Preset, TokenInput


def load(preset: Preset, *, random_weights: bool) -> Model:
    """The preset's model, with pretrained or seeded weights."""
    model_class, config_class = _classes(preset)
    if random_weights:
        config = config_class(**preset.config)
    else:
        config = checkpoint.load_config(config_class, preset.checkpoint)
    # Before the weights, so that a wrong --seq-len does not wait for their download.
    inputs = tuple(_describe(item, config, preset.name) for item in preset.inputs)

    torch.manual_seed(SEED)
    if random_weights:
        module = model_class(config)
    else:
        module = checkpoint.load_weights(model_class, config, preset.checkpoint)
    return Model(preset.name, module, inputs, partial(_run, module, preset), _cuts(module, preset))


def _classes(preset: Preset) -> tuple[type[PreTrainedModel], type[PreTrainedConfig]]:
    found = getattr(transformers, preset.model_class, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel) and found.config_class):
        raise ExportError(
            f"transformers {transformers.__version__} has no model class {preset.model_class}; "
            f"correct `class` in the preset of {preset.name}"
        )
    return found, found.config_class


def _describe(item: FloatInput | TokenInput, config: PreTrainedConfig, model_name: str) -> Input:
    if isinstance(item, FloatInput):
        return Input(item.name, torch.float32, item.shape)
    positions = getattr(config, "max_position_embeddings", None)
    if positions is not None and item.tokens > positions:
        raise ExportError(
            f"{model_name} has {positions} positions, too few for {item.tokens} tokens; "
            f"use --seq-len {positions} or less"
        )
    return Input(item.name, torch.int64, (item.tokens,), limit=config.vocab_size)


def _cuts(module: torch.nn.Module, preset: Preset) -> tuple[str, ...]:
    """A cut before every block but the first, which the embeddings join, and those inside each."""

    def find(name: str) -> torch.nn.Module:
        try:
            return module.get_submodule(name)
        except AttributeError as error:
            raise ExportError(
                f"{preset.model_class} has no module {name} in transformers "
                f"{transformers.__version__}; use the version in environment.yml, or correct "
                f"`blocks` and `block_cuts` in the preset of {preset.name}"
            ) from error

    cuts = []
    for index, _ in find(preset.blocks).named_children():
        block = f"{preset.blocks}.{index}"
        cuts += [block, *(f"{block}.{inner}" for inner in preset.block_cuts)]
    for name in cuts:
        find(name)
    return tuple(cuts[1:])


def _run(module: PreTrainedModel, preset: Preset, *tensors: torch.Tensor) -> torch.Tensor:
    arguments = {item.name: tensor for item, tensor in zip(preset.inputs, tensors, strict=True)}
    # Under a tracer, transformers builds an all-true attention mask where it otherwise uses none.
    # That mask would cross every cut. A mask that the caller gives is still traced as data.
    with mock.patch.object(masking_utils, "is_tracing", lambda mask=None: mask is not None):
        outputs = module.forward(**arguments, return_dict=True)
    if preset.output not in outputs:
        raise ExportError(
            f"{preset.model_class} has no output {preset.output}; set `output` in the preset of "
            f"{preset.name} to one of {', '.join(outputs)}"
        )
    output: torch.Tensor = outputs[preset.output]
    return output
