"""Cuts a model of transformers for generation: before each block, and after each stack of them."""

import copy
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationMixin

from shardprof_export import convert
from shardprof_export.decoder import anatomy, export, manifest
from shardprof_export.eager import (
    cache_sizes,
    check,
    conversation,
    generate,
    layers,
    recipe,
    templates,
)
from shardprof_export.eager.crossing import Passes
from shardprof_export.eager.generate import refusal
from shardprof_export.eager.recording import Call, Key, Memory, Recording
from shardprof_export.eager.replay import Cut
from shardprof_export.eager.stage import DECODE, PREFILL, Program, Stage
from shardprof_export.eager.templates import Point, Template
from shardprof_export.errors import ExportError, describe, does_not_generate
from shardprof_export.hf.prompts import Prompt, prompt_for
from shardprof_export.model import SEED, Model
from shardprof_export.options import Options

Entry = dict[str, Any]
CachePath = templates.Path

# The tokens that the prompts of the probes have, beside any that every prompt starts with.
_LENGTHS = (5, 7, 11)
_CHECKED_LENGTH = 9
_STEPS = 2


def _block_cuts(recording: Recording, modules: Mapping[str, torch.nn.Module]) -> dict[Key, bool]:
    """The calls to cut before, and whether each is a block."""

    def is_block(call: Call) -> bool:
        members = modules.get(call.path.rpartition(".")[0])
        is_listed = isinstance(members, torch.nn.ModuleList) and len(members) > 1
        return is_listed and call.is_described and call.left > call.entered + 1

    cuts: dict[Key, bool] = {}
    index, follows_block = 0, False
    while index < len(recording.calls):
        call = recording.calls[index]
        if is_block(call):
            cuts[call.key] = follows_block = True
        elif follows_block and call.path in recording.weighted:
            cuts[call.key] = follows_block = False
        index = call.left if follows_block and call.key in cuts else index + 1
    return cuts


@dataclass
class _Probes:
    """Passes of one kind. `touched` has the memory of each tensor of the cache, in the first."""

    recordings: list[Recording] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    inputs: list[list[Template]] = field(default_factory=list)
    touched: dict[CachePath, list[Memory]] = field(default_factory=dict)

    def span_of(self, path: CachePath) -> tuple[int, int] | None:
        """The first and the last step that use that tensor."""
        steps = [step for memory in self.touched.get(path, ()) for step in memory.steps]
        return (min(steps), max(steps)) if steps else None


class _Cutter:
    def __init__(self, model: Model, prompt: Prompt) -> None:
        self._model, self._prompt = model, prompt
        self._module: Any = model.module
        self._tolerance = convert.tolerance_for({one.dtype for one in model.module.parameters()})
        self.program = generate.program_for(model, prompt)
        self._described: Entry = self.program.described["generation"]
        self._generator = torch.Generator().manual_seed(SEED)
        self._probes = {PREFILL: _Probes(), DECODE: _Probes()}
        self._caches: list[tuple[Template, Point]] = []
        self._batched: list[CachePath] = []

    def _ids(self, batch: int, count: int) -> torch.Tensor:
        allowed = torch.ones(self._prompt.vocabulary)
        allowed[list(self._prompt.special_ids)] = 1e-30
        picked = allowed.multinomial(batch * count, replacement=True, generator=self._generator)
        return picked.view(batch, count)

    def _prompt_ids(self, length: int) -> torch.Tensor:
        start = torch.tensor([self._prompt.ids], dtype=torch.int64)
        return torch.cat([start, self._ids(1, length)], dim=1)

    def _copy_of(self, cache: object) -> Any:
        known = conversation.known_objects(self._module, self._module.device).values()
        return copy.deepcopy(cache, {id(one): one for one in known})

    def _record(self, kind: str, ids: torch.Tensor, at: Point, cache: Any, watched: Any) -> None:
        probes = self._probes[kind]
        weights = recipe.weights_of(self.program).values()
        recording = Recording(self._module, weights, follows_data=not probes.recordings)
        before = [(path, recording.memory_of(t)) for path, t in templates.tensors_in(cache)]
        run = self.program.caller.for_pass(cache, at)
        recording.run(lambda: run([ids]), [ids], watched)
        after = [(path, recording.memory_of(t)) for path, t in templates.tensors_in(cache)]
        for path, memory in () if probes.recordings else before + after:
            probes.touched.setdefault(path, []).append(memory)
        probes.recordings.append(recording)
        probes.points.append(at)
        probes.inputs.append([templates.describe(ids, {})])
        self._caches.append((generate.describe_cache(self.program, cache), at))

    def _compare_with_generate(self) -> dict[Key, bool]:
        """Returns the calls to cut before."""
        ids = self._prompt_ids(_CHECKED_LENGTH)
        tokens = self._ids(1, _STEPS + 1)
        logits = generate.learn_cache(
            self._model, self.program, self._prompt, ids, tokens[0].tolist()
        )
        caller, length = self.program.caller, ids.size(1)
        at = Point.of_prompt(length)
        cache = caller.whole_cache("empty", at)
        recording = Recording(self._module, [*self._module.parameters()], follows_data=False)
        run = caller.for_pass(cache, at)
        ours = recording.run(lambda: run([ids]), ())
        self._batched = [path for path, one in templates.tensors_in(cache) if 1 in one.shape[:-1]]
        if not self._batched:
            raise refusal(self._model, generate.NO_CACHE)
        if "encoded" in self._described:
            self._note_encoded(recording, at)
        for step in range(_STEPS):
            ours += caller.for_pass(cache, Point(1, 1, length + step + 1, length))(
                [tokens[:, step, None]]
            )
        if not logits[0].isfinite().any():
            cause = f"its own logits are not finite in {self._module.dtype}; try --dtype float32"
            raise refusal(self._model, cause)
        if not convert.is_close(torch.cat(ours), logits, self._tolerance):
            raise refusal(self._model, "its `generate` gives it more than tokens and a cache")
        return _block_cuts(recording, self.program.modules)

    def _note_encoded(self, recording: Recording, at: Point) -> None:
        encoder = self._module.get_encoder()
        call = next(c for c in recording.calls if self.program.modules.get(c.path) is encoder)
        encoded = self._described["encoded"] = copy.deepcopy(call.output)
        for _, part in encoded["parts"]:
            part["shape"][0] = {"of": "batch", "times": 1, "plus": 0, "most": None}
            if "start" in self._described and part["shape"][1] == at.prompt:
                part["shape"][1] = part["shape"][0] | {"of": "prompt"}

    def _probe(self, watched: Mapping[Key, bool]) -> None:
        for batch, extra in enumerate(_LENGTHS, 1):
            ids = self._prompt_ids(extra)
            length = ids.size(1)
            at = Point.of_prompt(length)
            cache = self.program.caller.whole_cache("empty", at)
            self._record(PREFILL, ids, at, cache, watched)
            cache = conversation.join([self._copy_of(cache) for _ in range(batch)], self._batched)
            for step in range(1, _STEPS + 1):
                at = Point(batch, 1, length + step, length)
                self._record(DECODE, self._ids(batch, 1), at, cache, watched)
        # Only the context counts here, and not how many of its tokens came in the last pass.
        points = [at._replace(tokens=0) for _, at in self._caches]
        filled = templates.fit([one for one, _ in self._caches], points, exact=True)
        cache_sizes.limit_to_windows(filled)
        touched = self._probes[PREFILL].touched
        common = [path for path in self._batched if not any(one.sources for one in touched[path])]
        self._described |= {"filled": filled, "common": common}

    def _shares_cache(self, key: Key) -> bool:
        own = [path for path in self._batched if path not in self._described["common"]]
        for probes in self._probes.values():
            call = probes.recordings[0].by_key.get(key)
            spans = filter(None, map(probes.span_of, own))
            if call and any(first < call.begin <= last for first, last in spans):
                return True
        return False

    def _cuts(self, keys: list[Key]) -> dict[str, dict[Key, Cut]]:
        """By the kind of pass, those that all kinds allow."""
        while True:
            cuts, barred = {}, set[Key]()
            for kind, probes in self._probes.items():
                reached = [key for key in keys if key in probes.recordings[0].by_key]
                passes = Passes(probes.recordings, probes.points, probes.inputs)
                cuts[kind], obstacles = passes.cuts_at(reached)
                barred |= obstacles.keys()
            barred |= {
                k for k, c in cuts[PREFILL].items() if not all(map(layers.spec_of, c["values"]))
            }
            # Indices into the context have a limit that the probes are too short to show.
            barred |= {
                key
                for key, cut in cuts[DECODE].items()
                for value in cut["values"]
                if "int" in value["dtype"] and "'context'" in str(value["shape"])
            }
            if not barred:
                return cuts
            keys = [key for key in keys if key not in barred]

    def _layers(
        self, cuts: Mapping[str, Mapping[Key, Cut]]
    ) -> tuple[list[layers.Layer], list[Any]]:
        """With the keys of each one's cuts in a decode, or None if it does nothing there."""
        prefill, decode = (self._probes[kind].recordings[0] for kind in (PREFILL, DECODE))
        keys = list(cuts[PREFILL])
        bounds: list[Any] = [check.START, *keys, check.END]
        made = [
            layers.Layer({"starts": {}, "stops": {}, "idle": [], "cache": []}, {})
            for _ in bounds[1:]
        ]
        starts = [prefill.by_key[key] for key in keys]
        layers.take_weights(made, starts, prefill, self.program)
        for path in self._batched:
            span = self._probes[PREFILL].span_of(path) or (0, 0)
            made[bisect_right([call.begin for call in starts], span[0])].passes["cache"].append(
                path
            )

        # A decode leaves out a tower or an encoder. Of the layers between two of its cuts, the one
        # that has most of the weights that it reads there does its work.
        reached = [i for i, key in enumerate(bounds) if key in cuts[DECODE] or isinstance(key, str)]
        read = [layers.Layer({}, {}) for _ in reached[1:]]
        layers.take_weights(
            read, [decode.by_key[key] for key in cuts[DECODE]], decode, self.program
        )
        working: list[Any] = [None] * len(made)
        for (first, end), own in zip(pairwise(reached), read, strict=True):
            best = max(
                range(first, end), key=lambda i: (len(made[i].weights.keys() & own.weights), i)
            )
            made[best].weights |= own.weights
            working[best] = (bounds[first], bounds[end])
            for index in range(first, end):
                passes = made[index].passes
                passes["idle"] = [] if index == best else [DECODE]
                for side, later in (("starts", index > best), ("stops", index >= best)):
                    passes[side][DECODE] = cuts[DECODE].get(bounds[end if later else first])
                    passes[side][PREFILL] = cuts[PREFILL].get(bounds[index + (side == "stops")])
        return made, working

    def _failures(self, cuts: Mapping[str, Mapping[Key, Cut]]) -> dict[Any, str]:
        """Two users have a prompt each, and then go on as one batch."""
        made, working = self._layers(cuts)
        caller, length = self.program.caller, len(self._prompt.ids) + _CHECKED_LENGTH
        at = Point.of_prompt(length)
        caches = [caller.whole_cache("empty", at) for _ in range(2)]
        prompts = [
            check.values_of(
                self._module,
                caller.for_pass(one, at),
                [self._prompt_ids(_CHECKED_LENGTH)],
                cuts[PREFILL],
            )
            for one in caches
        ]
        lone = self._copy_of(caches[0])
        cache, steps = conversation.join(caches, self._batched), []
        for step in range(1, _STEPS + 1):
            run = caller.for_pass(cache, Point(2, 1, length + step, length))
            steps.append(check.values_of(self._module, run, [self._ids(2, 1)], cuts[DECODE]))
        alone = caller.for_pass(lone, Point(1, 1, length + 1, length))(
            [steps[0][check.START][0][:1]]
        )
        is_exact = self._tolerance == convert.tolerance_for(set())  # Rounding changes the experts.
        if is_exact and not convert.is_close(alone[0], steps[0][check.END][0][:1], self._tolerance):
            raise refusal(self._model, "it keeps a part of its state outside its cache")

        failures = {}
        bounds: list[Any] = [check.START, *cuts[PREFILL], check.END]
        for layer, (start, stop), in_decode in zip(made, pairwise(bounds), working, strict=True):
            stage = Stage(self.program, [layer.passes])
            trials = [
                (lambda given, n=n, stage=stage: stage.prefill(given, n), one[start], one[stop])
                for n, one in enumerate(prompts)
            ] + [
                (
                    lambda given, n=n, stage=stage: stage.decode(given, 0, n),
                    *map(one.get, in_decode),
                )
                for n, one in enumerate(steps if in_decode else (), length + 1)
            ]
            causes = (check.difference(*trial, self._tolerance) for trial in trials)  # type: ignore[call-arg]
            if cause := next(filter(None, causes), ""):
                failures[stop if start == check.START else start] = cause
        return failures

    def cut(self) -> list[layers.Layer]:
        blocks = self._compare_with_generate()
        self._probe(blocks)
        keys = [key for key in blocks if not self._shares_cache(key)]
        cause = "its blocks share their state"
        while True:
            cuts = self._cuts(keys)
            if (
                sum(blocks[key] for key in cuts[PREFILL]) < min(2, sum(blocks.values()))
                or not blocks
            ):
                raise refusal(self._model, cause if blocks else "it has no list of blocks")
            if not (failures := self._failures(cuts)):
                break
            cause = next(iter(failures.values()))
            keys = [key for key in cuts[PREFILL] if key not in failures]
        made = self._layers(cuts)[0]
        self._describe(made, list(cuts[PREFILL]), blocks)
        return made

    def _describe(
        self, made: list[layers.Layer], keys: list[Key], blocks: Mapping[Key, bool]
    ) -> None:
        recording, modules = self._probes[PREFILL].recordings[0], self.program.modules
        bounds = [0, *(recording.by_key[key].entered for key in keys), len(recording.calls)]
        ids = {"name": "input_ids", "dtype": "torch.int64", "shape": ["batch", "tokens"]}
        specs: list[Any] = [[ids | {"limit": self._prompt.vocabulary}]]
        for layer in made[1:]:
            values = layer.passes["starts"][PREFILL]["values"]
            specs.append([layers.spec_of(value, batch_first=True) for value in values])
        at = Point(1, 1, 2, 1)
        blank = self.program.caller.whole_cache("filled", at)
        logits = self.program.caller.for_pass(blank, at._replace(context=3))([self._ids(1, 1)])[0]
        specs.append(
            [{"name": "logits", "dtype": str(logits.dtype), "shape": ["batch", logits.size(1)]}]
        )

        held: list[str] = []
        for index, layer in reversed(list(enumerate(made))):
            calls = layers.outermost(recording, bounds[index], bounds[index + 1])
            paths = list(dict.fromkeys(c.path for c in calls if c.path in recording.weighted))
            sizes = {
                f"{path}.{inner}".rstrip("."): sum(w.nbytes for w in part.parameters(recurse=False))
                for path in paths
                for inner, part in modules[path].named_modules()
            }
            count = sum(blocks.get(call.key, False) for call in calls)
            rest = (p for p in manifest.parts_beside(self._module, held) if p not in held)
            holds = [path for path in paths if path not in held] if index else list(rest)
            held += holds
            name = paths[0] if paths else keys[max(index - 1, 0)][0]
            is_last = index + 1 == len(made)
            cache = [
                (p, templates.template_at(self._described["filled"], p))
                for p in layer.passes["cache"]
            ]
            layer.listed = {
                "name": name,
                "heaviest_module": max(sizes, key=sizes.__getitem__, default=""),
                "kind": "block"
                if count
                else "head"
                if is_last
                else "other"
                if index
                else "embedding",
                "modules": paths,
                "inputs": specs[index],
                "outputs": specs[index + 1],
                "structure": {"module": name, "blocks": count, "holds": holds}
                | ({"takes_several": True} if len(specs[index]) > 1 else {}),
                "cache": cache_sizes.entry_for(cache),
            }


def capture(model: Model, prompt: Prompt) -> tuple[Program, list[layers.Layer]]:
    """The model's layers, checked against its own `generate`."""
    model.module.eval().requires_grad_(False)
    cutter = _Cutter(model, prompt)
    try:
        with torch.no_grad(), model.weights.computing():
            return cutter.program, cutter.cut()
    except templates.IndescribableError as error:
        raise refusal(model, f"the size of its cache cannot be foreseen, as {error}") from error
    except ExportError:
        raise
    except Exception as error:
        raise refusal(
            model, f"it fails{recipe.place_of(error, model.module)} ({describe(error)})"
        ) from error


def save(model: Model, options: Options, folder: Path) -> Entry:
    """Writes the layers and the tokenizer into a folder that exists, and returns their manifest."""
    module: Any = model.module
    if not isinstance(module, GenerationMixin):
        raise does_not_generate(model.name, "no decoder of transformers")
    module = model.module
    prompt = prompt_for(model, options)
    program, made = capture(model, prompt)
    export.warn_of_long_rope(model)
    export.save_tokenizer(model, folder, trust_remote_code=options.trust_remote_code)
    positions = anatomy.positions_of(module.config)
    generation: Entry = {"special_ids": sorted(prompt.special_ids), "prompt_start": prompt.ids}
    generation |= {"positions": positions} if positions else {}
    return layers.save(model, program, made, folder) | {"generation": generation}
