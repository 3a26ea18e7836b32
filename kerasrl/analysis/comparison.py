"""Several policies' returns on the same episodes, and the differences between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasrl._statistics import Interval, mean_and_interval
from kerasrl.analysis.estimates import ESTIMATE_KEYS, Estimate, figures

# The names in a report of its agent, of whatever made a dataset's decisions, and of random play.
AGENT, LOGGED, RANDOM = "agent", "logged", "random"
_SLACK = 0.03
UNKNOWN = Interval(math.nan, math.nan, math.nan)


class Played(NamedTuple):
    """Each episode's return, in the order of the seeds, the means of other logs, and each episode's costs."""

    returns: np.ndarray
    logs: Mapping[str, float] = {}
    costs: Mapping[str, np.ndarray] = {}

    def mean(self) -> Interval:
        return Interval(*map(float, mean_and_interval(self.returns)))

    def gain_over(self, other: "Played") -> Interval:
        difference = self.returns - other.returns
        # The same rewards, summed in another order, are no gain.
        rounding = 1e-9 * np.maximum(np.abs(self.returns), np.abs(other.returns))
        return Played(np.where(np.abs(difference) > rounding, difference, 0.0)).mean()


class Uncovered(NamedTuple):
    """A policy that the logs cannot judge."""

    coverage: float


class Comparison(dict[str, dict[str, float]]):
    """Each policy's figures, by its name. It prints as a table.

    Args:
        logged: For a dataset, its episodes' own returns.
        limits: Those of the agents among the policies.

    Attributes:
        notes: What a reader of the figures must know, as sentences.
    """

    def __init__(
        self,
        outcomes: Mapping[str, Any],
        notes: Sequence[str],
        logged: Estimate | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        self.outcomes, self.notes, self.logged, self.limits = dict(outcomes), list(notes), logged, limits or {}
        super().__init__({name: self._figures(name) for name in outcomes})

    @property
    def episodes(self) -> int:
        return len(next(iter(self.outcomes.values())).returns if self.logged is None else self.logged.scores[0])

    def mean(self, name: str) -> Interval:
        return Interval(*(self[name][key] for key in ESTIMATE_KEYS[:3]))

    def gain(self, name: str, over: str) -> Interval:
        ours, theirs = self.outcomes[name], self.outcomes[over]
        if isinstance(ours, Uncovered) or isinstance(theirs, Uncovered):
            return UNKNOWN
        return Interval(0.0, 0.0, 0.0) if ours is theirs else ours.gain_over(theirs)

    def breaches(self, name: str) -> list[str]:
        """The costs that are surely over their limits, by more than a learned price leaves."""
        lows = {cost: Played(self.outcomes[name].costs[cost]).mean().low for cost in self.limits}
        return [cost for cost, limit in self.limits.items() if lows[cost] > limit + _SLACK * abs(limit)]

    def limit_notes(self) -> list[str]:
        broken = [(name, cost) for name in self for cost in self.breaches(name)]
        return [f'"{name}" breaks the limit of {number(self.limits[cost])} on "{cost}".' for name, cost in broken]

    def other_keys(self) -> list[str]:
        """What is worth a column besides returns and gains."""
        keys = dict.fromkeys(key for row in self.values() for key in row)
        return [key for key in keys if key not in ESTIMATE_KEYS] if self.logged is None else ["coverage"]

    def __repr__(self) -> str:
        first, others = next(iter(self)), self.other_keys()
        rows = [["Policy", "Return", "95% interval", f"Gain over {first}", "95% interval", *others]]
        for name, row in self.items():
            mean = texts(self.mean(name))
            gain = ("", "") if name == first else texts(self.gain(name, first), signed=True)
            rows.append([name, *mean, *gain, *(number(row.get(key, math.nan)) for key in others)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
        return "\n".join([*lines, *self.notes, *self.limit_notes()])

    def _figures(self, name: str) -> dict[str, float]:
        outcome, first = self.outcomes[name], next(iter(self.outcomes))
        if self.logged is None:
            return dict(zip(ESTIMATE_KEYS, (*outcome.mean(), math.nan, *self.gain(name, first), 1.0))) | outcome.logs
        if isinstance(outcome, Uncovered):
            return dict(zip(ESTIMATE_KEYS, (*UNKNOWN, self.logged.mean().mean, *UNKNOWN, outcome.coverage)))
        return figures(outcome, outcome, self.logged) | dict(zip(ESTIMATE_KEYS[4:], self.gain(name, first)))


def described(name: str) -> str:
    """A report's baseline, in a sentence."""
    return {RANDOM: "random play", LOGGED: "the logged decisions"}.get(name, f'"{name}"')


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def texts(interval: Interval, signed: bool = False) -> tuple[str, str]:
    """The mean and its range, with as many digits as the range makes worth reading."""
    if math.isnan(interval.mean):
        return "-", "-"
    size = (interval.high - interval.low) or abs(interval.mean) / 10 or 10
    digits = int(np.clip(1 - math.floor(math.log10(size)), 0, 12))
    mean, low, high = (f"{value:{'+' * signed},.{digits}f}" for value in interval)
    return mean, f"{low} to {high}"
