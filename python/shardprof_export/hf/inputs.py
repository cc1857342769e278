"""Works out a transformers model's inputs from its signature and its configurations."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from shardprof_export.errors import ExportError
from shardprof_export.model import Input
from shardprof_export.options import Options

PREPROCESSOR_FILE = "preprocessor_config.json"

_TOKENS = 128
_IMAGE_SIDE = 224
_AUDIO_S = 5
_SAMPLES_PER_S = 16_000

_TEXT = ("input_ids", "decoder_input_ids")
_IMAGES = ("pixel_values", "pixel_values_videos")
_AUDIO = ("input_values", "input_features")
_KINDS = ("input_ids", *_IMAGES, *_AUDIO)


def main_inputs(module: PreTrainedModel) -> list[str]:
    parameters = inspect.signature(module.forward).parameters
    declared = module.main_input_name
    main = [declared] if isinstance(declared, str) else declared
    return [name for name in main if name in parameters] or [
        name for name in parameters if name in _KINDS
    ][:1]


def choices(module: PreTrainedModel, options: Options) -> list[list[str]]:
    """Lists of arguments to call the model with, the shortest first. All have the named arrays.

    A signature does not say whether a second kind of input is optional or, as for a model that
    compares texts with images, needed.
    """
    parameters = inspect.signature(module.forward).parameters
    offered = [name for name in parameters if name in _KINDS]
    required = [
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and "mask" not in name
    ]
    main = main_inputs(module)
    given = options.named_among(parameters)
    # Heads that read a whole text make the decoder's input from the encoder's.
    reads_text = type(module).__name__.endswith(("SequenceClassification", "QuestionAnswering"))
    decoder = ["decoder_input_ids"] if "decoder_input_ids" in parameters and not reads_text else []
    lists = [
        [*main, *required, *extra, *decoder, *given] for extra in ([], *([n] for n in offered))
    ]
    if given and not set(lists[0]) <= set(given):
        lists.insert(0, given)  # As `inputs_embeds` does, they may stand for the usual ones.
    return [list(names) for names in dict.fromkeys(tuple(dict.fromkeys(n)) for n in lists)]


def _part(config: PreTrainedConfig, *names: str) -> PreTrainedConfig:
    """The configuration of one side of a composite model, or else the whole."""
    parts = (getattr(config, name, None) for name in names)
    return next((part for part in parts if isinstance(part, PreTrainedConfig)), config)


def _first(config: PreTrainedConfig, *keys: str) -> int | None:
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def text_config(config: PreTrainedConfig, argument: str) -> PreTrainedConfig:
    return _part(config, "decoder" if argument.startswith("decoder") else "encoder", "text_config")


def configured_image(config: PreTrainedConfig) -> tuple[int, ...] | None:
    """The height and width that the model's position table was made for."""
    return _height_and_width(getattr(_part(config, "vision_config", "encoder"), "image_size", None))


def _height_and_width(size: object) -> tuple[int, ...] | None:
    if isinstance(size, Mapping):
        size = (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    if isinstance(size, int):
        return (size, size)
    return tuple(size) if isinstance(size, list | tuple) else None


def check_positions(name: str, tokens: int, positions: int | None) -> None:
    if positions is not None and tokens > positions:
        raise ExportError(
            f"{name} has {positions} positions, too few for {tokens} tokens; "
            f"use --seq-len {positions} or less"
        )


@dataclass(frozen=True)
class Describer:
    """Gives the type and size of each argument of one model."""

    name: str
    module: PreTrainedModel
    preprocessor: Mapping[str, Any]
    """The content of PREPROCESSOR_FILE, which says what real inputs are like."""
    options: Options

    def describe(self, arguments: list[str]) -> tuple[Input, ...]:
        if not any(argument in _TEXT for argument in arguments):
            self.options.refuse_seq_len(self.name)
        defaults = [self._default(argument, index) for index, argument in enumerate(arguments)]
        parameters = inspect.signature(self.module.forward).parameters
        masked = (
            self.options.padded_text and "input_ids" in arguments and "attention_mask" in parameters
        )
        if masked:
            at = arguments.index("input_ids")
            tokens = self.options.shapes[at].sizes if at < len(self.options.shapes) else None
            shape = tokens or defaults[at].shape
            defaults.insert(at + 1, Input("attention_mask", torch.int64, shape, marks_padding=True))
        inputs = self.options.reshape(self.name, defaults)
        for item in inputs:
            if item.name in _TEXT and item.shape:
                check_positions(self.name, item.shape[-1], self._positions(item.name))
        return inputs

    def _default(self, argument: str, index: int) -> Input:
        if argument in _TEXT:
            config = text_config(self.module.config, argument)
            own = ("decoder_vocab_size",) if argument.startswith("decoder") else ()
            tokens = self.options.seq_len or min(_TOKENS, self._positions(argument) or _TOKENS)
            return Input(argument, torch.int64, (tokens,), _first(config, *own, "vocab_size"))
        shape = self._image() if argument in _IMAGES else None
        shape = self._audio(argument) if argument in _AUDIO else shape
        if (
            shape is None
            and index >= len(self.options.shapes)
            and not self.options.named_among([argument])
        ):
            raise ExportError(
                f"the size of {argument} is not in the configuration of {self.name}; "
                "give -s once for each input, without the batch dimension"
            )
        return Input(argument, self.options.library_dtype, shape or ())

    def _positions(self, argument: str) -> int | None:
        config = text_config(self.module.config, argument)
        own = ("max_target_positions",) if argument.startswith("decoder") else ()
        positions = _first(config, *own, "max_position_embeddings")
        for name, table in self.module.named_modules():
            # Such a table starts after the row that it keeps for padding.
            if (
                name.endswith("position_embeddings")
                and isinstance(table, torch.nn.Embedding)
                and table.num_embeddings == positions
                and table.padding_idx is not None
            ):
                return table.num_embeddings - table.padding_idx - 1
        return positions

    def _image(self) -> tuple[int, ...]:
        config = _part(self.module.config, "vision_config", "encoder")
        cropped = self.preprocessor.get("do_center_crop", True)
        size = (
            _height_and_width(self.preprocessor.get("crop_size") if cropped else None)
            or _height_and_width(self.preprocessor.get("size"))
            or configured_image(self.module.config)
            or (_IMAGE_SIDE, _IMAGE_SIDE)
        )
        frames = _first(config, "num_frames", "frames_per_clip")
        return (*([frames] if frames else []), _first(config, "num_channels") or 3, *size)

    def _audio(self, argument: str) -> tuple[int, ...] | None:
        extractor_class = getattr(
            transformers, self.preprocessor.get("feature_extractor_type", ""), None
        )
        if isinstance(extractor_class, type) and issubclass(
            extractor_class, transformers.SequenceFeatureExtractor
        ):
            extractor: Any = extractor_class.from_dict(dict(self.preprocessor))
            rate = extractor.sampling_rate
            silence = torch.zeros(_AUDIO_S * rate).numpy()
            features = extractor(silence, sampling_rate=rate, return_tensors="pt")
            if argument in features:
                return tuple(features[argument].shape[1:])

        config = _part(self.module.config, "audio_config", "encoder")
        bins = _first(config, "num_mel_bins")
        if bins is None:
            return (_AUDIO_S * _SAMPLES_PER_S,) if argument == "input_values" else None
        if positions := _first(config, "max_source_positions"):
            # The convolutions in front turn several frames into one position.
            for layer in self.module.modules():
                positions *= layer.stride[0] if isinstance(layer, torch.nn.Conv1d) else 1
            return (bins, positions)
        frames = _first(config, "max_length")
        return (frames, bins) if frames else None
