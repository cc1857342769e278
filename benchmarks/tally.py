"""Sums up how one predicted time fared over several runs of `verify`."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness import absolute_errors, against

LEAST_RUNS = 7
COLUMNS = (
    *("Runs", "Absolute error: median", "Worst", "Bias", "Without drift: median", "Worst"),
    *("Runs within their interval", "Interval: median", "Widest"),
)
_WIDEST = 0.10
_LEAST_HELD = 0.8


@dataclass
class Tally:
    """The bottleneck's errors are given as errors in throughput."""

    key: str
    target: float
    worst_target: float = math.inf
    verdicts: list[Any] = field(default_factory=list)

    def errors(self, part: str) -> list[float]:
        shares = [one["errors"][self.key][part] for one in self.verdicts]
        return [1 / (1 + share) - 1 for share in shares] if self.key == "bottleneck_s" else shares

    def margin(self) -> float:
        """Half the 95% interval of the mean error."""
        errors = self.errors("total")
        return 2 * statistics.stdev(errors) / math.sqrt(len(errors))

    def intervals(self) -> list[tuple[bool, float]]:
        """Whether each held the measured time, and how far it reaches to either side."""
        found = []
        for one in self.verdicts:
            low, high = one["predicted"][self.key.removesuffix("_s") + "_interval_s"]
            reach = (high - low) / 2 / one["predicted"][self.key]
            found.append((low <= one["measured"][self.key] <= high, reach))
        return found

    def _median_and_worst(self, part: str) -> list[str]:
        # Drift is unknown without a reference, as in a fleet or on a GPU.
        if any(one["errors"][self.key][part] is None for one in self.verdicts):
            return ["", ""]
        middle, worst = absolute_errors(self.errors(part))
        return [
            against(f"{middle:.1%}", middle <= self.target),
            against(f"{worst:.1%}", worst <= self.worst_target),
        ]

    def cells(self) -> list[str]:
        return [
            str(len(self.verdicts)),
            *self._median_and_worst("total"),
            f"{statistics.median(self.errors('total')):+.1%} (±{self.margin():.1%})",
            *self._median_and_worst("model"),
            *interval_cells([self]),
        ]


def interval_cells(tallies: Sequence[Tally]) -> list[str]:
    held, reaches = zip(*(one for tally in tallies for one in tally.intervals()), strict=True)
    return [
        against(f"{sum(held)} of {len(held)}", sum(held) >= _LEAST_HELD * len(held)),
        *(
            against(f"±{reach:.1%}", reach <= _WIDEST)
            for reach in (statistics.median(reaches), max(reaches))
        ),
    ]


def memory_cell(verdicts: Sequence[Any], least: float, most: float) -> str:
    """The span of the errors in every stage's peak memory, against those limits."""
    errors = [
        ours["peak_rss_bytes"] / real["peak_rss_bytes"] - 1
        for one in verdicts
        for ours, real in zip(one["predicted"]["stages"], one["measured"]["stages"], strict=True)
    ]
    low, high = min(errors), max(errors)
    return against(f"{low:+.1%} to {high:+.1%}", least <= low and high <= most)


class Runs(NamedTuple):
    least: int
    most: int

    def until_settled(self, tallies: Sequence[Tally]) -> Iterator[int]:
        """Counts the runs, until every margin is narrower than its target."""
        for number in range(max(self)):
            if number >= self.least and all(tally.margin() < tally.target for tally in tallies):
                return
            yield number
