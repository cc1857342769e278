"""Cuts a model for forward passes or for training, where the worker's rules choose the cuts."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardprof_export import convert, cutting, trace, training
from shardprof_export.eager import calls, check, layers, recipe, templates
from shardprof_export.eager.crossing import Passes, before_checkpoint
from shardprof_export.eager.recording import WEIGHTS, Call, Key, Recording
from shardprof_export.eager.replay import Cut
from shardprof_export.eager.stage import FORWARD, Program, Stage
from shardprof_export.eager.templates import Point
from shardprof_export.errors import ExportError, warn
from shardprof_export.model import SEED, Model

Entry = dict[str, Any]


def _batch_sizes(model: Model, wanted: int) -> list[int]:
    """Two that it takes, or the only one."""
    for sizes in (
        [[model.batch_size]] if model.batch_size else ([wanted, wanted + 1], [wanted], [1])
    ):
        if all(convert.runs(model, model.run, size) for size in sizes):
            return sizes
    try:
        model.run(*model.examples(model.batch_size or wanted))
    except Exception as error:
        raise convert.rejection(model, error) from error
    raise ExportError(f"{model.name} fails on some inputs and not on others; give --inputs")


def _outline(recording: Recording, program: Program) -> Entry:
    names = {weight: name for name, weight in recipe.weights_of(program).items()}
    numbers = {id(flow): number for number, flow in enumerate(recording.flows)}
    first_reads: dict[str, int | None] = dict.fromkeys(names.values())
    steps = []
    for place, step in enumerate(recording.steps):
        own = [names[weight] for weight in step.weights]
        first_reads |= {name: place for name in own if first_reads[name] is None}
        operator = cutting.operator_named(step.operator)
        steps.append(
            {
                "op": operator,
                "work": int(cutting.is_product(operator) or step.is_custom),
                "has_weights": bool(own),
                "weight": next(iter(own), ""),
                "reads": [numbers[id(flow)] for flow in step.reads],
                "module": step.call.path if step.call else "",
                "weights_bytes": sum(weight.nbytes for weight in step.weights),
            }
        )
    made = [call for call in recording.calls if call.path != calls.CHECKPOINT]
    places = {call.key: place for place, call in enumerate(made, 1)}
    whole = {"module": "", "type": type(program.module).__name__, "parent": 0}
    return {
        "modules": [path for path in program.modules if path],
        "calls": [whole | {"begin": 0, "end": len(steps)}]
        + [
            {"module": c.path, "type": c.kind, "begin": c.begin, "end": c.end}
            | {"parent": places[c.parent.key] if c.parent else 0}
            for c in made
        ],
        "barriers": [],
        "steps": steps,
        "flows": [{"from": f.born, "size": f.size, "readers": f.readers} for f in recording.flows],
        "weights": first_reads,
    }


def _call_at(recording: Recording, outline: Entry, position: int, end: int) -> Call | None:
    """The first call from that step on, unless work comes before it or the layer ends."""
    index = bisect_left(recording.calls, position, key=lambda call: call.begin)
    call = recording.calls[index] if index < len(recording.calls) else None
    if call is None or call.begin >= end:
        return None
    has_work = any(step["work"] for step in outline["steps"][position : call.begin])
    return None if has_work else before_checkpoint(recording, call)


class _Cutter:
    def __init__(self, model: Model, batch_size: int, choices: cutting.Cutting) -> None:
        self._model, self._choices = model, choices
        self.sizes = _batch_sizes(model, batch_size)
        self._inputs = [
            [templates.describe(one, {}) for one in model.examples(size)] for size in self.sizes
        ]
        self._points = list(map(Point, self.sizes))
        inputs = templates.fit(self._inputs, self._points, exact=True)
        self.program = Program(model.module, model.run, {"inputs": inputs})
        self._outputs: list[Any] = []

    def _record(self, size: int, watched: Sequence[Key], *, follows_data: bool) -> Recording:
        weights = recipe.weights_of(self.program).values()
        recording = Recording(self._model.module, weights, follows_data=follows_data)
        inputs = self._model.examples(size)
        outputs = recording.run(lambda: self.program.forward(inputs), inputs, set(watched))
        if not outputs:
            raise ExportError(f"{self._model.name} returns no tensor; make it return one")
        self._outputs.append([templates.describe(one, {}) for one in outputs])
        return recording

    def _plan(self, outline: Entry, obstacles: Mapping[int, str]) -> Entry:
        barriers = [{"first": at - 1, "last": at, "reason": why} for at, why in obstacles.items()]
        return self._choices.layers_of(outline | {"barriers": barriers}, self._model)

    def _failures(self, cuts: Mapping[Key, Cut]) -> dict[Key, str]:
        """Of the layers that start at those cuts, on other inputs than those that were recorded."""
        model = self._model
        inputs = list(model.examples(self.sizes[-1], SEED + 1))
        values = check.values_of(model.module, self.program.forward, inputs, cuts)
        tolerance = convert.tolerance_for({one.dtype for one in model.module.parameters()})
        failures = {}
        stops: list[Any] = [*list(cuts)[1:], check.END]
        for start, stop in zip(cuts, stops, strict=False):
            entry = {"starts": {FORWARD: cuts[start]}, "stops": {FORWARD: cuts.get(stop)}}
            run = Stage(self.program, [entry], check.reseed).forward
            if start not in values or stop not in values:
                failures[start] = "the model's way there depends on its inputs' values"
            elif cause := check.difference(run, values[start], values[stop], tolerance):
                failures[start] = cause
        return failures

    def _checked_cuts(
        self, passes: Passes, keys: list[Key]
    ) -> tuple[dict[Key, Cut], dict[Key, str]]:
        obstacles: dict[Key, str] = {}
        while True:
            cuts, failures = passes.cuts_at([key for key in keys if key not in obstacles])
            failures |= {
                key: "the size of a value that crosses it is no multiple of the batch"
                for key, cut in cuts.items()
                if not all(map(layers.spec_of, cut["values"]))
            }
            if not (failures := failures or self._failures(cuts)):
                return cuts, obstacles
            obstacles |= failures

    def cut(self) -> tuple[list[layers.Layer], list[str]]:
        first = self._record(self.sizes[0], (), follows_data=True)
        outline = _outline(first, self.program)
        begins = [layer["begin"] for layer in self._plan(outline, {})["layers"][1:]]
        ends = [*begins[1:], len(first.steps)]
        found = {
            at: _call_at(first, outline, at, end) for at, end in zip(begins, ends, strict=False)
        }
        keys = {at: call.key for at, call in found.items() if call}
        self._outputs.clear()
        watched = list(keys.values())
        recordings = [self._record(n, watched, follows_data=n == self.sizes[0]) for n in self.sizes]
        reached = [key for key in watched if key in recordings[0].by_key]
        cuts, causes = self._checked_cuts(Passes(recordings, self._points, self._inputs), reached)
        no_call = "the model's Python can be cut only where it calls a module"
        obstacles = {at: causes.get(keys.get(at, ("", 0)), no_call) for at in begins}
        plan = self._plan(
            outline, {at: why for at, why in obstacles.items() if keys.get(at) not in cuts}
        )
        made = self._layers(
            plan["layers"], [cuts[keys[one["begin"]]] for one in plan["layers"][1:]]
        )
        starts = [recordings[0].by_key[keys[one["begin"]]] for one in plan["layers"][1:]]
        layers.take_weights(made, starts, recordings[0], self.program)
        self._add_other_branches(made, starts, recordings[0])
        return made, plan["warnings"]

    def _add_other_branches(
        self, made: Sequence[layers.Layer], starts: Sequence[Call], recording: Recording
    ) -> None:
        """Code that goes by a tensor's values may call, for other values, what it has not here."""
        held = {weight for layer in made for weight in layer.weights}
        unused = [one for one in recipe.weights_of(self.program).items() if one[1] not in held]
        for place, step in enumerate(recording.steps):
            if WEIGHTS in step.decides_by or step.operator == "cond":
                layer = made[bisect_right(starts, place, key=lambda call: call.begin)]
                owner = f"{step.call.path}." if step.call else ""
                layer.weights |= {weight: None for name, weight in unused if name.startswith(owner)}

    def _specs(self, values: Sequence[Any]) -> list[Entry]:
        specs = [layers.spec_of(value) for value in values]
        if len(self.sizes) == 1:
            for spec in filter(None, specs):
                spec["shape"][:1] = [
                    "batch" if n == self.sizes[0] else n for n in spec["shape"][:1]
                ]
        return list(filter(None, specs)) if all(specs) else []

    def _layers(self, entries: Sequence[Entry], cuts: Sequence[Cut]) -> list[layers.Layer]:
        outputs = templates.fit(self._outputs, self._points, exact=False)
        crossing = [self.program.described["inputs"], *(cut["values"] for cut in cuts), outputs]
        specs = list(map(self._specs, crossing))
        for item, spec in zip(self._model.inputs, specs[0], strict=True):
            spec.update({"name": item.name} | ({"limit": item.limit} if item.limit else {}))
        bounds, made = [None, *cuts, None], []
        for index, entry in enumerate(entries):
            listed = {key: value for key, value in entry.items() if key != "begin"}
            listed |= {"inputs": specs[index], "outputs": specs[index + 1]}
            if index > 0:
                listed["structure"] |= {
                    "takes_several": len(crossing[index]) > 1,
                    "takes_model_input": any("input" in one for one in crossing[index]),
                }
            passes = {"starts": {FORWARD: bounds[index]}, "stops": {FORWARD: bounds[index + 1]}}
            made.append(layers.Layer(passes, listed))
        return made


def save(model: Model, batch_size: int | None, choices: cutting.Cutting, folder: Path) -> Entry:
    """Writes the layers into a folder that exists, and returns their manifest."""
    model.set_mode()
    with torch.set_grad_enabled(model.trains), model.weights.computing():
        if model.trains:
            training.freeze_unreached(model, batch_size or trace.BATCH_SIZE)
        cutter = _Cutter(model, batch_size or trace.BATCH_SIZE, choices)
        made, warnings = cutter.cut()
    fixed = cutter.sizes[0] if len(cutter.sizes) == 1 else None
    if fixed and not model.batch_size:
        warn(f"{model.name} fails at other batch sizes than {fixed}, so its layers take only that")
    for text in warnings:
        warn(text.partition("; for more layers")[0])
    manifest = layers.save(model, cutter.program, made, folder)
    return manifest | {"training": model.trains} | ({"fixed_batch_size": fixed} if fixed else {})
