"""Builds a model of torchvision."""

import inspect
import sys
from typing import Any

import torch
from torchvision import models

from shardprof_export import download
from shardprof_export.errors import ExportError, nearest
from shardprof_export.model import SEED, Input, Model, cast
from shardprof_export.options import Options
from shardprof_export.weights import Weights, seeded

# For what the weights' own transforms leave open.
_IMAGE_SIDE = 512
_CLIP_FRAMES = 16


def load(name: str, options: Options) -> Model:
    known = models.list_models()
    if name.lower() not in known:
        raise ExportError(
            f"torchvision has no model `{name}`; the nearest are {nearest(name, known)}"
        )
    label = f"torchvision:{name}"
    options.refuse_seq_len(label)
    builder = models.get_model_builder(name)
    weights = getattr(models.get_model_weights(name), "DEFAULT", None)
    if weights is None and not options.random_weights:
        raise ExportError(f"torchvision has no pretrained weights for {name}; use --random-weights")

    def create(**chosen: object) -> torch.nn.Module:
        torch.manual_seed(SEED)
        return cast(builder(**chosen).eval(), options.library_dtype)

    if options.random_weights:
        # A backbone has weights of its own, which are downloaded unless refused.
        refused = [
            key for key in inspect.signature(builder).parameters if key.startswith("weights")
        ]
        module, own = seeded(lambda: create(**dict.fromkeys(refused)))
    else:
        with download.access(label):
            module, own = create(weights=weights, progress=sys.stderr.isatty()), Weights()

    arguments = inspect.signature(module.forward).parameters.values()
    inputs = [
        Input(argument.name, options.library_dtype, _input_shape(weights))
        for argument in arguments
        if argument.default is argument.empty
    ]
    files = (
        () if weights is None or options.random_weights else (download.cached_path(weights.url),)
    )
    return Model(label, module, options.reshape(label, inputs), module, files=files, weights=own)


def _input_shape(weights: Any) -> tuple[int, ...]:
    """What the transforms that belong to the weights make of an image or a clip."""
    transforms = None if weights is None else weights.transforms()
    size = getattr(transforms, "crop_size", None) or getattr(transforms, "resize_size", None)
    size = size or [_IMAGE_SIDE]
    frames = None if weights is None else weights.meta.get("min_temporal_size")
    return (3, *([max(frames, _CLIP_FRAMES)] if frames else []), size[0], size[-1])
