"""Compares what the layers gave with what the model itself gives, for `verify`.

orchestrator/pipeline/original.cpp writes the question and reads the answer.
"""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardprof_export import convert, outputs
from shardprof_export.errors import ExportError
from shardprof_export.model import Model
from shardprof_export.options import Options

# In 16 bits, rounding sends some tokens to other experts, which then pick another token.
_HALF_PRECISION_MISSES = 0.25
# Indices that are picked by near ties can differ between kernels.
_INDEX_MISSES = 0.1


def _tensors_in(file: Path, table: Sequence[Mapping[str, Any]]) -> list[torch.Tensor]:
    content = bytearray(file.read_bytes())

    def tensor_of(entry: Mapping[str, Any]) -> torch.Tensor:
        dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
        if entry["bytes"] == 0:
            return torch.empty(entry["shape"], dtype=dtype)
        count = entry["bytes"] // dtype.itemsize
        storage = torch.frombuffer(content, dtype=dtype, count=count, offset=entry["start"])
        return storage.as_strided(entry["shape"], entry["strides"], entry["offset"]).clone()

    return list(map(tensor_of, table))


def _tolerance(model: Model, *more: torch.Tensor) -> float:
    return convert.tolerance_for({tensor.dtype for tensor in (*model.module.parameters(), *more)})


def _agree(ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    if convert.is_close(ours, theirs, tolerance):
        return True
    if ours.shape != theirs.shape:
        return False
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return float((ours != theirs).float().mean()) <= _INDEX_MISSES
    # Fused kernels round differently, which can move a few elements further than the rest.
    wide = torch.promote_types(theirs.dtype, torch.float32)
    gap, size = (torch.linalg.vector_norm(t.to(wide)) for t in (ours - theirs, theirs))
    return bool(gap <= tolerance * size)


def _outputs_of(model: Model, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A tensor that is returned twice is listed once, as it is in the layers' outputs."""
    model.set_mode()
    for part in model.module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            part.eval()  # Unlike a trace, scripted code follows the mode that the worker sets.
    result = outputs.plain(model.run(*(tensor.clone() for tensor in inputs)))
    return list({id(tensor): tensor for _, tensor in outputs.leaves(result)}.values())


def _logits_with_cache(
    model: Model, options: Options, prompt: list[int], tokens: list[int]
) -> torch.Tensor:
    """As its `generate` gives them, if it is made to pick those tokens."""
    from shardprof_export.eager import generate  # noqa: PLC0415 (it needs transformers)
    from shardprof_export.hf.prompts import prompt_for  # noqa: PLC0415

    model.module.eval()
    rest = prompt_for(model, options)
    program = generate.program_for(model, rest)
    return generate.logits_for(program, rest, torch.tensor([prompt]), tokens)


def _logits_of(model: Model, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """For each of the tokens, given all before it."""
    from shardprof_export.decoder import scripted  # noqa: PLC0415 (it needs transformers)

    ids = [*prompt, *tokens[:-1]]
    # Beyond that length, one pass would give the earlier tokens another rotary table too.
    switch = max(map(scripted.short_context_of, model.module.modules()))
    ids = ids[:switch] if len(prompt) <= switch else ids
    count = len(ids) - len(prompt) + 1
    keeps = "logits_to_keep" in inspect.signature(model.module.forward).parameters
    options = {"logits_to_keep": count} if keeps else {}
    logits: torch.Tensor = model.module.eval()(input_ids=torch.tensor([ids]), **options).logits
    return logits[0, -count:].float()


def _difference_in_tokens(logits: torch.Tensor, tokens: list[int], tolerance: float) -> str:
    best = logits.max(dim=1)
    picked = logits[torch.arange(len(logits)), tokens[: len(logits)]]
    missed = (best.values - picked > tolerance * (best.values - logits.mean(dim=1))).nonzero()
    is_half = tolerance > convert.tolerance_for(set())
    if len(missed) <= is_half * _HALF_PRECISION_MISSES * len(logits):
        return ""
    first = int(missed[0])
    return f"token {first + 1} is {tokens[first]}, where the model picks {int(best.indices[first])}"


def _difference_in_outputs(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], tolerance: float
) -> str:
    if len(ours) != len(theirs):
        raise ExportError("its outputs are not only tensors")
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
        if one.shape != other.shape:
            return f"output {number} has the shape {list(one.shape)}, not {list(other.shape)}"
        if not _agree(one, other, tolerance):
            gap = (one.double() - other.double()).abs().max()
            return f"output {number} is off by up to {float(gap):.2g}"
    return ""


@torch.no_grad()
def compare(load: Callable[[], Model], options: Options, folder: Path) -> dict[str, str]:
    """Gives a `difference`, an `obstacle` to comparing, or neither if the two agree."""
    question = json.loads((folder / "question.json").read_text("utf-8"))

    def run(seed: int) -> tuple[list[torch.Tensor], float]:
        model = load()
        torch.manual_seed(seed)
        if "tokens" in question:
            asked = question["prompt"], question["tokens"]
            if options.runtime == "eager":
                return [_logits_with_cache(model, options, *asked)], _tolerance(model)
            return [_logits_of(model, *asked)], _tolerance(model)
        found = _outputs_of(model, _tensors_in(folder / "inputs", question["inputs"]))
        return found, _tolerance(model, *found)

    expected, tolerance = run(1)
    if "tokens" in question:
        difference = _difference_in_tokens(expected[0], question["tokens"], tolerance)
    else:
        ours = _tensors_in(folder / "outputs", question["outputs"])
        difference = _difference_in_outputs(ours, expected, tolerance)
    if not difference:
        return {}
    if not all(convert.is_close(*pair, 0.0) for pair in zip(run(2)[0], expected, strict=True)):
        return {"obstacle": "it gives other outputs each time, as a model with dropout does"}
    return {"difference": difference}
