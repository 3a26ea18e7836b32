"""Actions as agents hold them, and as environments take them.

An agent holds a discrete action as indices from 0, and a Box action as a flat vector in which each
bounded dimension spans [-1, 1]. `decode` takes the array namespace (NumPy or `keras.ops`), so that
acting and exports share it.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl.envs.observations import BadValue

# Bounds such as float32's maximum stand for "no bound".
_UNBOUNDED = 1e30


class DiscreteActions:
    """Discrete, MultiDiscrete and MultiBinary actions: one or several factors, each a choice."""

    discrete = True
    dtype = np.dtype(np.int32)

    def __init__(self, space: Any) -> None:
        self.space = space
        self.binary = isinstance(space, spaces.MultiBinary)
        self.single = isinstance(space, spaces.Discrete)
        sizes = np.full(space.shape, 2) if self.binary else space.n if self.single else space.nvec
        self.sizes: tuple[int, ...] = tuple(np.ravel(sizes).tolist())
        self.shape = () if self.single else (len(self.sizes),)
        self.width = sum(self.sizes)
        self.offsets = np.cumsum((0, *self.sizes[:-1]))
        # One more column than choices, which decides whether epsilon-greedy explores.
        self.noise_width = self.width + 1
        start = np.zeros(space.shape) if self.binary else space.start
        self._start = np.reshape(start, self.shape).astype(np.int32)
        self._shifted = bool(self._start.any())

    def decode(self, action: Any, xp: Any = np) -> Any:
        if self._shifted:
            action = action + self._start
        return action if self.single else xp.reshape(action, (-1, *self.space.shape))

    def encode(self, action: Any, rows: int) -> np.ndarray:
        index = _shaped(action, rows, self.space).reshape(rows, *self.shape) - self._start
        known = (index >= 0) & (index < np.reshape(self.sizes, self.shape)) & (index == np.floor(index))
        _refuse_outside(action, known, self.space)
        return index.astype(np.int32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.noise_width)).astype(np.float32)

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        scores = rng.random((rows, self.width)) + (0 if mask is None else mask)
        factors = [part.argmax(axis=1) for part in np.split(scores, self.offsets[1:], axis=1)]
        return np.stack(factors, axis=1).reshape(rows, *self.shape).astype(np.int32)

    def convert_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """One flag for each choice of each factor, from a flat array or from one array a factor."""
        fix = f"Expected {self.width} flags, 1 for each legal choice of {self.space} and 0 for the others."
        if isinstance(mask, tuple | list) and not batch and len(mask) and np.ndim(mask[0]):
            mask = np.concatenate([np.ravel(part) for part in mask])
        array = np.asarray(mask)
        if array.shape[: len(batch)] != batch or array.size != self.width * (batch[0] if batch else 1):
            raise BadValue(f"an action mask with shape {array.shape}", fix)
        flags = array.astype(bool, copy=False)
        if flags is not array and (flags != array).any():
            raise BadValue(f"the action mask {array.tolist()!r:.100}", fix)
        return flags.reshape(*batch, self.width)

    def check_mask(self, mask: np.ndarray, live: np.ndarray | None = None) -> None:
        possible = np.logical_or.reduceat(mask, self.offsets, axis=1).all(axis=1)
        if live is not None:
            possible |= ~live
        if not possible.all():
            fix = "Leave at least one action legal, or end the episode."
            raise BadValue("an action mask with no legal action", fix, int(possible.argmin()))


class BoxActions:
    discrete = False
    dtype = np.dtype(np.float32)

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.width = self.noise_width = low.size
        self.shape = (self.width,)
        self.bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
        ends = np.where(self.bounded, low, -1), np.where(self.bounded, high, 1)
        self._center = ((ends[1] + ends[0]) / 2).astype(np.float32)
        self._radius = ((ends[1] - ends[0]) / 2).astype(np.float32)
        # Rounded inward, so that a float32 action is also a member of a float64 space.
        low32, high32 = (np.clip(end, -3e38, 3e38).astype(np.float32) for end in (low, high))
        self._low = np.where(low32 < low, np.nextafter(low32, high32), low32)
        self._high = np.where(high32 > high, np.nextafter(high32, low32), high32)
        self._whole = np.dtype(space.dtype).kind != "f"

    def decode(self, action: Any, xp: Any = np) -> Any:
        action = xp.minimum(xp.maximum(action * self._radius + self._center, self._low), self._high)
        if self._whole:
            action = xp.round(action)
        return action if len(self.space.shape) == 1 else xp.reshape(action, (-1, *self.space.shape))

    def encode(self, action: Any, rows: int) -> np.ndarray:
        flat = _shaped(action, rows, self.space).reshape(rows, -1)
        slack = 1e-5 * (self._radius + np.abs(self._center))
        _refuse_outside(action, (flat >= self._low - slack) & (flat <= self._high + slack), self.space)
        return ((flat - self._center) / np.where(self._radius > 0, self._radius, 1)).astype(np.float32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self.width), np.float32)

    def random(self, rng: np.random.Generator, rows: int, mask: None) -> np.ndarray:
        return rng.uniform(-1, 1, (rows, self.width)).astype(np.float32)


def describe_actions(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise ValueError(
            f"Expected a Discrete, MultiDiscrete, MultiBinary or Box action space. Received: {space}. "
            "No agent takes nested actions: wrap the environment so that it takes one MultiDiscrete or Box, "
            "which PPO and A2C both handle."
        )
    return DiscreteActions(space)


def _shaped(action: Any, rows: int, space: Any) -> np.ndarray:
    array = np.asarray(action, np.float64)
    if array.shape[:1] != (rows,) or array.size != rows * int(np.prod(space.shape)):
        raise BadValue(f"actions with shape {array.shape}", f"Expected shape {(rows, *space.shape)}.")
    return array


def _refuse_outside(action: Any, inside: np.ndarray, space: Any) -> None:
    if not inside.all():
        row = int(np.argwhere(~inside)[0][0])
        raise BadValue(f"the action {np.asarray(action)[row]}", f"Expected a member of {space}.", row)
