"""Works out, from recordings of one kind of pass, what crosses a cut and what comes before it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardprof_export.eager import calls, templates
from shardprof_export.eager.recording import WEIGHTS, Call, Key, Recording
from shardprof_export.eager.replay import Cut
from shardprof_export.eager.templates import Path, Point, Template


class NoCutError(Exception):
    """The model cannot be cut there. The message says why."""


@dataclass(frozen=True)
class Passes:
    """Of one kind, at several sizes. The first has followed the data."""

    recordings: Sequence[Recording]
    points: Sequence[Point]
    inputs: Sequence[Sequence[Template]]

    @property
    def main(self) -> Recording:
        return self.recordings[0]

    @cached_property
    def _flowing(self) -> list[Any]:
        return [flow for flow in self.main.flows if flow.readers and flow.memory.sources]

    @cached_property
    def _deciding(self) -> list[Any]:
        return [one for one in enumerate(self.main.steps) if one[1].decides_by - {WEIGHTS}]

    @cached_property
    def _outputs(self) -> dict[Key, Template]:
        return {}

    def _output_of(self, call: Call) -> Template:
        if call.key not in self._outputs:
            found = [
                (one.by_key[call.key].output, at)
                for one, at in zip(self.recordings, self.points, strict=True)
                if call.key in one.by_key and one.by_key[call.key].is_described
            ]
            self._outputs[call.key] = templates.fit(*zip(*found, strict=True), exact=False)
        return self._outputs[call.key]

    def _entered_before(self, cut: Call) -> list[tuple[Call, bool]]:
        """The calls that a replay makes on its way there, and whether it leaves each out."""
        entered, index = [], 0
        while index < cut.entered:
            call = self.main.calls[index]
            is_skipped = call.left <= cut.entered and call.is_described
            entered.append((call, is_skipped))
            index = call.left if is_skipped else index + 1
        return entered

    def _passed_inputs(self, cut: Call, entered: Sequence[tuple[Call, bool]]) -> set[int]:
        """Those by whose values the model finds its way there, and those that it reads later."""
        running = {None, *(call.key for call, is_skipped in entered if not is_skipped)}
        passed = {n for n, flow in enumerate(self.main.inputs) if flow.readers[-1:] >= [cut.begin]}
        for place, step in self._deciding:
            is_on_way = place < cut.begin and (step.call and step.call.key) in running
            if is_on_way and WEIGHTS not in step.decides_by:
                passed |= step.decides_by
        return passed

    def _template_of(self, key: Key, path: Path) -> Template:
        seen = [
            next((one.template for one in recording.variables.get(key, ()) if one.path == path), 0)
            for recording in self.recordings
        ]
        try:
            return templates.fit(seen, self.points, exact=True) | {"path": path}
        except templates.IndescribableError as error:
            raise NoCutError(f"`{path[1]}` is in use across the cut, and {error}") from error

    def _values(self, cut: Call, passed: Collection[int]) -> list[Template]:
        named: dict[int, Any] = {}
        for variable in self.main.variables[cut.key]:
            named.setdefault(id(variable.flow), variable)
        live = [
            flow
            for flow in self._flowing
            if flow.born <= cut.begin <= flow.readers[-1]
            and not (named[id(flow)].sources if id(flow) in named else flow.memory.sources)
            <= set(passed)
        ]
        if any(id(flow) not in named for flow in live):
            raise NoCutError("a value that no variable holds is in use across the cut")
        ids = set(map(id, live))
        values = [self._template_of(cut.key, one.path) for key, one in named.items() if key in ids]
        for number in sorted(passed):
            seen = [inputs[number] for inputs in self.inputs]
            values.append(templates.fit(seen, self.points, exact=True) | {"input": number})
        return values

    def cut_at(self, key: Key, others: Collection[Key], also_passed: Collection[int] = ()) -> Cut:
        """`others` are all the places where the model may be cut."""
        cut = self.main.by_key[key]
        if cut.is_in_checkpoint and cut.path != calls.CHECKPOINT:
            raise NoCutError("it lies within one of the model's checkpoints")
        if any(key not in one.variables for one in self.recordings):
            raise NoCutError("not every pass gets there")
        entered = self._entered_before(cut)
        skipped: dict[str, list[Any]] = {c.path: [] for c, is_skipped in entered if is_skipped}
        for call, is_skipped in entered:
            if call.path in skipped:
                skipped[call.path].append([self._output_of(call)] if is_skipped else None)
        later = {path for path, _ in others}
        counts = Counter(c.path for c in self.main.calls[: cut.entered] if c.path in later)
        ends = dict(sorted(others))
        values = self._values(cut, self._passed_inputs(cut, entered) | set(also_passed))
        if not values:
            raise NoCutError("nothing crosses the cut")
        return {
            "module": cut.path,
            "number": key[1],
            "values": values,
            "skipped": skipped,
            "entered": sum(call.path == cut.path for call, _ in entered),
            "counts": {path: count for path, count in counts.items() if count <= ends[path]},
        }

    def cuts_at(self, keys: Sequence[Key]) -> tuple[dict[Key, Cut], dict[Key, str]]:
        """Those that can be made, and why the others cannot. `keys` are in their order."""
        cuts: dict[Key, Cut] = {}
        obstacles: dict[Key, str] = {}
        passed: set[int] = set()
        # A layer can hand on an input of the model only if it has been given that itself.
        for key in reversed(keys):
            try:
                cuts[key] = self.cut_at(key, keys, passed)
                passed |= {one["input"] for one in cuts[key]["values"] if "input" in one}
            except NoCutError as error:
                obstacles[key] = str(error)
        return dict(reversed(cuts.items())), obstacles


def before_checkpoint(recording: Recording, call: Call) -> Call:
    """The checkpoint that starts with that call, if one does, and else the call."""
    previous = recording.calls[max(call.entered - 1, 0)]
    return previous if call.is_in_checkpoint and previous.path == calls.CHECKPOINT else call
