"""An action that is the index of one item of a set, for `choose_from`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.actions import DiscreteActions
from kerasrl.spaces.observations import MASK, BadValue, ItemSet
from kerasrl.spaces.sets import stacked


def check_choose_from(name: str, value: object) -> str | int:
    if value is False or not isinstance(value, str | int):
        raise TypeError(f'Expected `{name}` to be the key of a set in the observation, as "jobs". Received: {value!r}.')
    return value


def find_set(sets: Sequence[ItemSet], key: str | int) -> ItemSet:
    """True stands for the only one, and "a.b" for `observation["a"]["b"]`."""
    by_key = {".".join(map(str, each.path)): each for each in sets}
    if key is True and len(sets) == 1:
        return sets[0]
    if key is True or str(key) not in by_key:
        fix = f"Pass one of {[name or True for name in by_key]}." if sets else "Declare the items as one."
        raise ValueError(f"`choose_from={key!r}` names no `spaces.Sequence` of the observation. {fix}")
    return by_key[str(key)]


class ItemActions(DiscreteActions):
    """There are as many choices as the set has slots, whatever the size of the Discrete. So masks and noise vary too.

    From an empty set, the choice is the first.
    """

    among: ItemSet

    def __init__(self, space: spaces.Space, among: ItemSet) -> None:
        if type(space) is not spaces.Discrete:
            raise ValueError(f"`choose_from` needs a Discrete action, for the index of an item. Received: {space}.")
        super().__init__(space)
        self.among, self.noise_width, self.gumbel_width = among, 0, 0

    def present(self, observation: Nest) -> Tensor:
        for key in self.among.path:
            observation = observation[key]
        return observation[MASK]

    def legal(self, observation: Nest, mask: Tensor | None, xp: ModuleType = np) -> Tensor:
        legal = present = xp.greater(self.present(observation), 0.5)
        slots = xp.shape(present)[-1]
        if mask is not None:
            # The environment's may be wider or narrower.
            none = xp.logical_and(present, xp.logical_not(present))
            legal = xp.logical_and(present, xp.concatenate([mask, none], axis=-1)[..., :slots])
        is_empty = xp.logical_not(xp.any(present, axis=-1, keepdims=True))
        return xp.logical_or(legal, xp.logical_and(is_empty, xp.less(xp.arange(slots, dtype="int32"), 1)))

    def encode(self, action: Any, rows: int) -> np.ndarray:
        index = np.asarray(action, np.float64).ravel() - self._start
        if len(index) != rows:
            raise BadValue(f"actions with shape {np.shape(action)}", f"Expected shape {(rows,)}.")
        if not (known := (index >= 0) & (index < 2**31) & (index == np.floor(index))).all():
            row = int(known.argmin())
            raise BadValue(f"the action {np.ravel(action)[row]}", "Expected the index of an item.", row)
        return index.astype(np.int32)

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        assert mask is not None
        return (rng.random(mask.shape) + mask).argmax(axis=1).astype(np.int32)

    def convert_mask(self, mask: Any, batch: tuple[int, ...] = (), space: object = None) -> np.ndarray:
        """Rows may differ in length."""
        fix = f"Expected a flag for each item of {self.among.label}, 1 if it may be chosen and otherwise 0."
        rows = [np.asarray(row) for row in mask] if batch and np.iterable(mask) else [np.asarray(mask)]
        if {row.ndim for row in rows} != {1} or (batch and batch != (len(rows),)):
            raise BadValue(f"the action mask {mask!r:.100}", fix)
        array = stacked(rows)
        if ((flags := array.astype(bool)) != array).any():
            raise BadValue(f"the action mask {array.tolist()!r:.100}", fix)
        return flags if batch else flags[0]

    def allows(self, mask: np.ndarray, action: np.ndarray) -> np.ndarray:
        return (action < mask.shape[1]) & super().allows(mask, np.minimum(action, mask.shape[1] - 1))
