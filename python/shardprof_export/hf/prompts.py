"""Makes what a prompt has beside its text: pictures or sound, and their tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoProcessor

from shardprof_export import quiet
from shardprof_export.errors import ExportError, UsageError, describe, require
from shardprof_export.hf import architecture, hub, inputs
from shardprof_export.model import SEED, Model
from shardprof_export.options import Options

_IMAGE_SIZE = (512, 512)


@dataclass(frozen=True)
class Prompt:
    vocabulary: int
    special_ids: frozenset[int]
    """Made-up text leaves them out."""
    decoder_start_id: int | None = None
    ids: list[int] = field(default_factory=list)
    """Every prompt starts with these."""
    inputs: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The model's other arguments, for one user."""


def special_ids(config: Any) -> frozenset[int]:
    """Those that mark a text's ends, padding or a picture."""
    text = config.get_text_config(decoder=True)
    found = [
        value
        for part in (config, text)
        for key, value in vars(part).items()
        if key.endswith(("_token_id", "_token_index"))
    ]
    ids = {n for value in found for n in (value if isinstance(value, list) else [value])}
    return frozenset(n for n in ids if isinstance(n, int) and 0 <= n < text.vocab_size)


def _with_pictures(model: Model, options: Options) -> dict[str, torch.Tensor]:
    """Noise, which the model's own processor puts in its own form of a question."""
    module: Any = model.module
    if "image" not in module.input_modalities:
        raise UsageError(f"{model.name} takes no pictures; leave out --images")
    require("PIL")
    from PIL import Image  # noqa: PLC0415 (it may not be installed)

    way_out = "give what its processor returns for one prompt, saved with numpy.savez, as --inputs"
    if not model.repos:
        raise ExportError(f"{model.name} comes with no processor for its pictures; {way_out}")
    generator = torch.Generator().manual_seed(SEED)
    shape = (options.images, *(options.image_size or _IMAGE_SIZE), 3)
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    pictures = [Image.fromarray(one.numpy()) for one in noise]
    quiet.transformers_progress()
    with hub.access(model.repos[0], way_out, model.revision), architecture.never_asking():
        try:
            processor = AutoProcessor.from_pretrained(
                model.repos[0], revision=model.revision, trust_remote_code=options.trust_remote_code
            )
            if processor.chat_template:
                question = [{"role": "user", "content": [{"type": "image"}] * len(pictures)}]
                text = processor.apply_chat_template(question, add_generation_prompt=True)
            else:
                text = getattr(processor, "boi_token", processor.image_token) * len(pictures)
            return dict(processor(text=[text], images=[pictures], return_tensors="pt"))
        except Exception as error:
            raise ExportError(
                f"the processor of {model.name} cannot prepare a picture ({describe(error)}); "
                f"mend that, or {way_out}"
            ) from error


def _for_encoder(model: Model, options: Options) -> dict[str, torch.Tensor]:
    """Noise of the size that an encoder of sound or pictures takes."""
    module: Any = model.module
    settings: Mapping[str, Any] = {}
    for repo in model.repos[:1]:
        with hub.access(repo, "give its features with --inputs", model.revision):
            settings = hub.read_optional_json(repo, inputs.PREPROCESSOR_FILE, model.revision)
    (item,) = inputs.Describer(model.name, module, settings, options).describe(
        [module.main_input_name]
    )
    return {item.name: item.example(1, torch.Generator().manual_seed(SEED))}


def _given(model: Model, options: Options) -> dict[str, torch.Tensor]:
    arrays = {shape.name: shape.given for shape in options.shapes if shape.given is not None}
    ids = arrays.get("decoder_input_ids", arrays.get("input_ids"))
    if "" in arrays or (ids is not None and (ids.dim() != 2 or len(ids) != 1)):
        raise UsageError(
            f"with -p, --inputs must hold what the processor of {model.name} returns for one "
            "prompt; save that with numpy.savez(FILE, **processor(..., return_tensors='np'))"
        )
    return arrays


def prompt_for(model: Model, options: Options) -> Prompt:
    module: Any = model.module
    config = module.config
    has_encoder = config.is_encoder_decoder
    hears = has_encoder and module.main_input_name != "input_ids"
    arrays: dict[str, torch.Tensor] = {}
    if options.has_arrays:
        arrays = _given(model, options)
    elif options.images and not hears:
        arrays = _with_pictures(model, options)
    elif hears:
        arrays = _for_encoder(model, options)

    text = config.get_text_config(decoder=True)
    holders = (module.generation_config, config, text)
    starts = (
        getattr(one, key, None)
        for key in ("decoder_start_token_id", "bos_token_id")
        for one in holders
    )
    start = next((one for one in starts if isinstance(one, int)), 0) if has_encoder else None
    ids = arrays.pop("decoder_input_ids" if hears else "input_ids", None)
    arrays.pop("attention_mask", None)  # One prompt has no padding.
    return Prompt(
        text.vocab_size,
        special_ids(config),
        start,
        ids[0].tolist() if ids is not None else [start or 0] if hears else [],
        {
            name: one.to(module.dtype) if one.is_floating_point() else one
            for name, one in arrays.items()
        },
    )
