"""Runs a stretch of a model's own `forward`, from one cut to another."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardprof_export.eager import calls, templates
from shardprof_export.eager.templates import Point
from shardprof_export.errors import ExportError

Cut = Mapping[str, Any]
"""A place in one kind of pass. It has these keys:

- `module` and `number` say which call it precedes, counted over the whole pass.
- `values` has a template for each tensor that crosses it. That has either the `path` of a variable,
  or the number of the model's `input` that it is.
- `skipped` has, for each module that is left out before it, what its calls return in turn. A call
  that does take place has null there, and any other has its template in a list.
- `entered` is how often `module` is entered before it, while those are left out.
- `counts` says how often the modules of this cut and of later ones have been called by then.
"""

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
"""Calls the model with its inputs, and returns its outputs."""


class _Reached(BaseException):
    """Ends the model's `forward`. No handler of the model's may catch it."""


def _strayed(cut: Cut) -> ExportError:
    return ExportError(
        f"the model's code takes another way to {cut['module']} than it did when it was cut, as it "
        "depends on its inputs' values; give real inputs with --inputs, or cut elsewhere with --at"
    )


def _variables(cut: Cut, arguments: calls.Arguments) -> dict[int, torch.Tensor]:
    """By their places among the cut's values."""
    paths = {place: one["path"] for place, one in enumerate(cut["values"]) if "path" in one}
    scopes: dict[str, Any] = {calls.ARGUMENTS: arguments}
    if wanted := {path[0] for path in paths.values()} - scopes.keys():
        scopes |= {name: one.f_locals for name, one in calls.callers().items() if name in wanted}
    try:
        found = {
            place: templates.value_at(scopes[path[0]][path[1]], path[2:])
            for place, path in paths.items()
        }
    except (LookupError, TypeError) as error:
        raise _strayed(cut) from error
    if not all(isinstance(value, torch.Tensor) for value in found.values()):
        raise _strayed(cut)
    return found


class Replay:
    """One pass. `start` and `stop` are None at the ends of the model.

    `mark` is called when the stretch begins and when it ends.
    """

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        start: Cut | None,
        stop: Cut | None,
        at: Point,
        device: torch.device,
        mark: Callable[[], object],
    ) -> None:
        self._start, self._stop, self._at, self._device, self._mark = start, stop, at, device, mark
        self._detours = calls.Detours(modules, self._handle)
        self._has_begun = False
        self._counts: Counter[str] = Counter()
        self._zeros: dict[object, torch.Tensor] = {}
        self._given: Sequence[torch.Tensor] = ()
        self._found: dict[int, torch.Tensor] = {}

    def _zeros_for(self, _path: object, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The model's code may write to them, and no result depends on what they then hold."""
        if (shape, dtype) not in self._zeros:
            self._zeros[shape, dtype] = torch.zeros(shape, dtype=dtype, device=self._device)
        return self._zeros[shape, dtype].detach()

    def _begin(self) -> None:
        self._has_begun = True
        self._zeros.clear()
        self._detours.keep_only(self._stop["module"] if self._stop else None)
        self._counts = Counter(self._start["counts"] if self._start else {})
        if self._stop:
            self._detours.add(self._stop["module"])
        self._mark()

    def _handle(self, path: str, arguments: calls.Arguments, proceed: Callable[[], Any]) -> Any:
        start, stop = self._start, self._stop
        if start and not self._has_begun:
            number = self._counts[path]
            self._counts[path] += 1
            if (path, number) != (start["module"], start["entered"]):
                turns = start["skipped"].get(path, [None])
                if (turn := turns[min(number, len(turns) - 1)]) is None:
                    return proceed()
                known = {**arguments, "device": self._device}
                return templates.build(turn[0], self._at, self._zeros_for, known)
            for place, variable in _variables(start, arguments).items():
                # Every name that the model's code has for the tensor now leads to the real one.
                real = self._given[place]
                torch._C._swap_tensor_impl(variable, real.view_as(real))
            self._begin()
        if stop and path == stop["module"]:
            if self._counts[path] == stop["number"]:
                self._mark()
                self._found = _variables(stop, arguments)
                raise _Reached
            self._counts[path] += 1
        return proceed()

    def __call__(
        self, run: Run, blanks: Callable[[], list[torch.Tensor]], given: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`blanks` makes inputs for the model that have the right shapes."""
        start, stop = self._start, self._stop
        inputs = blanks() if start else list(given)
        self._given = given
        for value, tensor in zip(start["values"], given, strict=True) if start else ():
            if "input" in value:
                inputs[value["input"]] = tensor
        try:
            with self._detours.undone_afterwards():
                for path in (*start["skipped"], start["module"]) if start else ():
                    self._detours.add(path)
                if not start:
                    self._begin()
                outputs: list[torch.Tensor] = calls.enter(lambda: run(inputs))
                self._mark()
        except _Reached:
            values = enumerate(stop["values"] if stop else ())
            return [inputs[one["input"]] if "input" in one else self._found[i] for i, one in values]
        finally:
            self._given, self._found = (), {}  # This object is in a cycle with its detours.
        if missed := (stop if self._has_begun else start):
            raise _strayed(missed)
        return outputs
