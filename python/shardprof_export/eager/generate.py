"""Runs transformers' own `generate`, to learn how it calls a model and to check against it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from shardprof_export.eager import conversation, templates
from shardprof_export.eager.stage import Program
from shardprof_export.eager.templates import Point, Template
from shardprof_export.errors import ExportError
from shardprof_export.hf.prompts import Prompt
from shardprof_export.model import Model

NO_CACHE = "it keeps no cache, and reads the whole text again for each token"
_SMALL_ELEMENTS = 1 << 12


def refusal(model: Model, cause: str) -> ExportError:
    return ExportError(f"{model.name} cannot be split for generation: {cause}")


def program_for(model: Model, prompt: Prompt) -> Program:
    """Its description still lacks the cache."""
    module: Any = model.module
    described: dict[str, Any] = {"fixed": {}, "left_out": []}
    program = Program(module, model.run, {"generation": described})
    for name, tensor in prompt.inputs.items():
        entry = described["fixed"][name] = templates.describe(tensor, {})
        is_per_token = tensor.shape == (1, len(prompt.ids))
        if is_per_token or (tensor.numel() <= _SMALL_ELEMENTS and not tensor.is_floating_point()):
            entry |= {"values": tensor.tolist(), "per_token": is_per_token}
        else:
            program.large[name] = tensor
    if module.config.is_encoder_decoder:
        described["encoded"] = None
        if module.main_input_name == "input_ids":
            described["start"] = prompt.decoder_start_id
    return program


def logits_for(
    program: Program, prompt: Prompt, ids: torch.Tensor, tokens: Sequence[int]
) -> torch.Tensor:
    """For each of the tokens, as it is made to pick them one after another."""
    module: Any = program.module
    given = program.caller.arguments(ids, Point.of_prompt(ids.size(1)))
    given = {
        key: one for key, one in given.items() if key not in {"logits_to_keep", "position_ids"}
    }
    left = list(tokens)

    def pick(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).index_fill_(1, torch.tensor([left.pop(0)]), 1)

    settings = GenerationConfig(
        max_new_tokens=len(tokens),
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
        decoder_start_token_id=prompt.decoder_start_id,
    )
    # The model's own settings may ask for beams, or end the answer early.
    own, module.generation_config = module.generation_config, settings
    try:
        generate: Any = GenerationMixin.generate
        result = generate(module, generation_config=settings, logits_processor=[pick], **given)
    finally:
        module.generation_config = own
    return torch.cat(result.logits)


def describe_cache(program: Program, cache: object) -> Template:
    known = conversation.known_objects(program.module, torch.device("cpu"))
    return templates.describe(cache, {id(value): name for name, value in known.items()})


def learn_cache(
    model: Model, program: Program, prompt: Prompt, ids: torch.Tensor, tokens: Sequence[int]
) -> torch.Tensor:
    """Adds the cache's argument and its empty form to the description. Returns `logits_for`."""
    described = program.described["generation"]
    passes: list[Mapping[str, Any]] = []
    firsts: dict[int, tuple[object, Template]] = {}

    def note(module: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if module is model.module:
            passes.append(kwargs)
        # Some models make their cache themselves, and a module within is the first to see it.
        for value in (*args, *kwargs.values()) if len(passes) <= 1 else ():
            if "cache" in type(value).__name__.lower() and id(value) not in firsts:
                firsts[id(value)] = value, describe_cache(program, value)

    with contextlib.ExitStack() as hooks:
        for part in model.module.modules():
            hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
        logits = logits_for(program, prompt, ids, tokens)
    latest = {name: value for name, value in passes[-1].items() if value is not None}
    name = next((name for name in ALL_CACHE_NAMES if name in latest), None)
    if name is None or latest.get("decoder_input_ids", latest.get("input_ids", ids)).size(1) > 1:
        raise refusal(model, NO_CACHE)
    if id(cache := latest[name]) in firsts:
        empty = firsts[id(cache)][1]
    else:  # It wraps the one that it was given, or holds a state of one size that starts as zeros.
        within = {k: firsts[id(v)][1] for k, v in templates.parts_of(cache) if id(v) in firsts}
        empty = describe_cache(program, cache)
        empty["parts"] = [[key, within.get(key, part)] for key, part in empty["parts"]]
    left_out = [one for one in ("attention_mask", "position_ids") if one not in latest]
    if prompt.inputs:  # With no mask, a model that sees works out a token's position by itself.
        left_out.append("attention_mask")
    described |= {"cache": name, "empty": empty, "left_out": left_out}
    return logits
