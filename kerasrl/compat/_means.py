"""Running means of figures that some steps lack."""

import math
from collections.abc import Iterable


class Means:
    """NaN stands for a step without the figure, and is the mean of a figure that no step had."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = {}

    def add(self, figures: Iterable[tuple[str, float]]) -> None:
        for name, value in figures:
            entry = self._totals.setdefault(name, [0.0, 0])
            if not math.isnan(value):
                entry[0] += float(value)
                entry[1] += 1

    def read(self) -> dict[str, float]:
        return {name: total / count if count else math.nan for name, (total, count) in self._totals.items()}
