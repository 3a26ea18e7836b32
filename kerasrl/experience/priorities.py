"""Prioritised replay (Schaul et al., 2016, arXiv:1511.05952), for arrays and tensors alike."""

from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import numpy as np

from kerasrl._types import Tensor

# Keeps a step with no error drawable.
_MIN_PRIORITY = 1e-6
_CHILDREN = 16


class Columns(Protocol):
    """How a storage reads and writes rows of its arrays or variables."""

    @property
    def xp(self) -> ModuleType: ...

    def take(self, column: Tensor, index: Tensor) -> Tensor: ...

    def put(self, column: Tensor, index: Tensor, values: Tensor) -> None: ...

    def cast(self, values: Tensor, dtype: str) -> Tensor: ...


def tree_of(priorities: np.ndarray, capacity: int) -> list[np.ndarray]:
    """The levels of a tree of sums over these, from the leaves up. A leaf beyond `capacity` takes idle writes."""
    levels = [np.pad(priorities, (0, (capacity // _CHILDREN + 1) * _CHILDREN - len(priorities)))]
    while len(levels[-1]) > _CHILDREN:
        sums = levels[-1].reshape(-1, _CHILDREN).sum(axis=1)
        levels.append(np.pad(sums, (0, -len(sums) % _CHILDREN)))
    return levels


class Priorities:
    """Draws slots in proportion to their priorities. A new step gets the highest so far.

    Args:
        levels: As from `tree_of`.
        highest: One number, in a column of its own.
    """

    def __init__(self, columns: Columns, capacity: int, levels: Sequence[Tensor], highest: Tensor) -> None:
        self._columns, self._capacity, self.levels, self.highest = columns, capacity, levels, highest

    def add(self, slots: Tensor) -> None:
        self._set(slots, self._columns.take(self.highest, self._columns.xp.zeros_like(slots)))

    def update(self, slots: Tensor, errors: Tensor, alpha: Tensor) -> None:
        """Takes what `train_step` found of these slots. An error that is not finite changes nothing."""
        columns, xp = self._columns, self._columns.xp
        known, first = xp.isfinite(errors), xp.zeros_like(slots[:1])
        values = xp.where(known, xp.power(xp.abs(errors) + _MIN_PRIORITY, alpha), 0.0)
        self._set(xp.where(known, slots, self._capacity), values)
        columns.put(self.highest, first, xp.maximum(columns.take(self.highest, first), xp.max(values)))

    def draw(self, fractions: Tensor, held: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """The slots at which the running sum passes these fractions of the total, and their importance weights."""
        columns, xp = self._columns, self._columns.xp
        node, mass = columns.cast(xp.zeros_like(fractions), "int32"), None
        for depth, level in reversed(list(enumerate(self.levels))):
            sums = columns.take(level, _children(xp, node))
            running = xp.cumsum(sums, axis=1)
            mass = fractions * running[:, -1] if mass is None else mass
            passed = running[:, :-1] <= mass[:, None]
            mass = mass - xp.sum(xp.where(passed, sums[:, :-1], 0.0), axis=1)
            # Rounding must not lead past the last step.
            node = xp.minimum(
                node * _CHILDREN + xp.sum(columns.cast(passed, "int32"), axis=1), (held - 1) // _CHILDREN**depth
            )
        weight = xp.power(columns.take(self.levels[0], node), -beta)
        return node, columns.cast(weight / xp.max(weight), "float32")

    def _set(self, slots: Tensor, values: Tensor) -> None:
        columns, xp = self._columns, self._columns.xp
        columns.put(self.levels[0], slots, xp.where(slots < self._capacity, values, 0.0))
        # Summed afresh, so that rounding errors never pile up.
        for below, level in zip(self.levels, self.levels[1:]):
            slots = slots // _CHILDREN
            columns.put(level, slots, xp.sum(columns.take(below, _children(xp, slots)), axis=1))


def _children(xp: ModuleType, nodes: Tensor) -> Tensor:
    return nodes[:, None] * _CHILDREN + xp.arange(_CHILDREN, dtype="int32")
