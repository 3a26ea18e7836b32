"""Actions as agents hold them, and as environments take them.

An agent holds a discrete action as indices from 0, and a Box action as a flat vector in which each
bounded dimension spans [-1, 1]. `decode` takes the array namespace (NumPy or `keras.ops`), so that
acting and exports share it.
"""

import copy
import math
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.observations import BadValue, ItemSet
from kerasrl.spaces.tables import Labels, distinct

# Bounds such as float32's maximum stand for "no bound".
_UNBOUNDED = 1e30
# A logged action may lie outside a Box by this share of its width. Further out, it is probably in other units.
_CLIPPED_SHARE = 0.1
_FACTORS_FIX = (
    "Put the flags of each part side by side, or give a tuple with an array for each. Parts are chosen independently, "
    "so to forbid combinations, make the action one Discrete."
)


class Actions(Protocol):
    """One kind of action space.

    Attributes:
        shape, dtype: Of one action, as agents hold it.
        discrete: Whether all of it is.
        width: The choices of all factors together, plus a Box's dimensions.
        mask_width: Those choices alone.
        noise_width: How many random numbers one exploring action takes.
        gumbel_width: How many of them, from the first, are Gumbel. The others are normal.
        leaves: Each part that is no Dict or Tuple, by its path.
        sizes: The choices of each factor. A Box has none.
        single: Whether the space is a Discrete, whose actions have no axis of factors.
        binary: Whether it is a MultiBinary.
        bounded: Whether each dimension or factor has two finite bounds.
        among: The set whose items are the choices, if `choose_from` names one.
    """

    space: Any
    discrete: bool
    shape: tuple[int, ...]
    dtype: np.dtype
    width: int
    mask_width: int
    noise_width: int
    gumbel_width: int
    leaves: "dict[tuple[str | int, ...], Actions]"
    sizes: tuple[int, ...]
    single: bool
    binary: bool
    bounded: np.ndarray
    among: ItemSet | None = None

    def decode(self, action: Tensor, xp: ModuleType = np) -> Tensor:
        """A batch as the environment takes it, but for the dtype."""

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """An array with a member of the space in each row."""
        return self.decode(action).astype(self.space.dtype)

    def stack(self, rows: np.ndarray) -> Nest:
        """Such rows as a vector environment takes them, with a batch for each part."""
        return rows

    def unstack(self, batch: Nest) -> np.ndarray:
        return batch

    def flatten(self, action: Nest) -> dict[tuple[str | int, ...], Tensor]:
        """The value of each of `leaves`."""
        return {(): action}

    def nest(self, values: Mapping[tuple[str | int, ...], Tensor]) -> Nest:
        """The inverse of `flatten`."""
        return values[()]

    def encode(self, action: object, rows: int) -> np.ndarray:
        """The inverse of `decode`, which refuses what is not in the space."""

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """What a distribution's `sample` takes."""

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        """Uniform draws among the legal actions."""

    def convert_mask(self, mask: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        """One flag for each choice of each factor, from a flat array or from one array a factor."""
        raise ValueError(f"Action masks apply to discrete actions. The action space is {self.space}.")

    def is_mask_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape can be read as one mask in only one way."""
        return False

    def check_mask(self, mask: np.ndarray, live: np.ndarray | None = None) -> None:
        """Refuses a mask that leaves no action, in the `live` rows."""
        return

    def legal(self, observation: Nest, mask: Tensor | None, xp: ModuleType = np) -> Tensor:
        """The mask to choose under, from the environment's and from a coded observation. It may be None."""
        return mask

    def allows(self, mask: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Whether each row's action is legal."""
        return np.ones(len(action), bool)


class DiscreteActions(Actions):
    """Discrete, MultiDiscrete and MultiBinary actions: one or several factors, each a choice."""

    discrete = True
    dtype = np.dtype(np.int32)

    def __init__(self, space: Any) -> None:
        self.space, self._space_shape, self.leaves = space, space.shape, {(): self}
        self.binary = isinstance(space, spaces.MultiBinary)
        self.single = isinstance(space, spaces.Discrete)
        sizes = np.full(space.shape, 2) if self.binary else space.n if self.single else space.nvec
        self.sizes: tuple[int, ...] = tuple(np.ravel(sizes).tolist())
        self.shape = () if self.single else (len(self.sizes),)
        self.width = self.mask_width = sum(self.sizes)
        self.bounded = np.ones(len(self.sizes), bool)
        self._offsets = np.cumsum((0, *self.sizes[:-1]))
        # One more column than choices, which decides whether epsilon-greedy explores.
        self.noise_width = self.gumbel_width = self.width + 1
        start = np.zeros(space.shape) if self.binary else space.start
        self._start = np.reshape(start, self.shape).astype(np.int32)
        self._shifted = bool(self._start.any())

    def decode(self, action: Tensor, xp: ModuleType = np) -> Tensor:
        if self._shifted:
            action = action + self._start
        return action if self.single else xp.reshape(action, (-1, *self._space_shape))

    def encode(self, action: object, rows: int) -> np.ndarray:
        index = _shaped(action, rows, self._space_shape).reshape(rows, *self.shape) - self._start
        known = (index >= 0) & (index < np.reshape(self.sizes, self.shape)) & (index == np.floor(index))
        _refuse_outside(action, known, self.space)
        return index.astype(np.int32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.gumbel(size=(*shape, self.noise_width)).astype(np.float32)

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        scores = rng.random((rows, self.width)) + (0 if mask is None else mask)
        factors = [part.argmax(axis=1) for part in np.split(scores, self._offsets[1:], axis=1)]
        return np.stack(factors, axis=1).reshape(rows, *self.shape).astype(np.int32)

    def convert_mask(self, mask: object, batch: tuple[int, ...] = (), space: object = None) -> np.ndarray:
        """`space` is the one to name in an error."""
        space = self.space if space is None else space
        fix = f"Expected {self.width} flags in one row, 1 for each legal choice of {space} and 0 for the others. " + (
            "Flatten it in the order of the actions." if self.single else _FACTORS_FIX
        )
        if not batch and (parts := _parts_of(mask)) is not None:
            if tuple(map(len, parts)) != self.sizes:
                raise BadValue(f"an action mask with parts of the sizes {[len(part) for part in parts]}", fix)
            mask = np.concatenate(parts)
        try:
            array = np.asarray(mask)
        except ValueError as error:
            raise BadValue(f"the action mask {mask!r:.100}", fix) from error
        # A tuple of tables is one batch for each factor, with the axes the other way round.
        by_factor = isinstance(mask, tuple) and array.ndim > 2 and len(mask) == len(self.sizes) > 1
        if by_factor or array.shape[: len(batch)] != batch or not self.is_mask_shape(array.shape[len(batch) :]):
            raise BadValue(f"an action mask with shape {array.shape}", fix)
        flags = array.astype(bool, copy=False)
        if flags is not array and (flags != array).any():
            raise BadValue(f"the action mask {array.tolist()!r:.100}", fix)
        return flags.reshape(*batch, self.width)

    def is_mask_shape(self, shape: tuple[int, ...]) -> bool:
        if math.prod(shape) != self.width:
            return False
        if sum(length > 1 for length in shape) <= 1:
            return True
        # A row for each factor. A square table could also be transposed, or list the legal combinations.
        choices = shape[-1]
        is_by_factor = shape[:-1] in (self._space_shape, self.shape) and set(self.sizes) == {choices}
        return is_by_factor and choices not in shape[:-1]

    def check_mask(self, mask: np.ndarray, live: np.ndarray | None = None) -> None:
        possible = np.logical_or.reduceat(mask, self._offsets, axis=1).all(axis=1)
        if live is not None:
            possible |= ~live
        if not possible.all():
            fix = "Leave at least one action legal, or end the episode."
            raise BadValue("an action mask with no legal action", fix, int(possible.argmin()))

    def allows(self, mask: np.ndarray, action: np.ndarray) -> np.ndarray:
        chosen = np.take_along_axis(mask, action.reshape(len(action), -1) + self._offsets, 1)
        return np.logical_and.reduce(chosen, axis=1)


class LabelActions(DiscreteActions):
    """A table's choices, which users know by their labels. On tensors they stay positions."""

    space: Labels

    def to_env(self, action: np.ndarray) -> np.ndarray:
        return np.array(self.space.labels, object if isinstance(self.space.labels[0], str) else None)[action]

    def encode(self, action: Any, rows: int) -> np.ndarray:
        return super().encode(self.space.positions("action", distinct("action", action)), rows)


class BoxActions(Actions):
    discrete = single = binary = False
    sizes = ()
    mask_width = gumbel_width = 0
    dtype = np.dtype(np.float32)

    def __init__(self, space: spaces.Box) -> None:
        self.space, self._space_shape, self.leaves = space, space.shape, {(): self}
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

    def decode(self, action: Tensor, xp: ModuleType = np) -> Tensor:
        action = xp.minimum(xp.maximum(action * self._radius + self._center, self._low), self._high)
        if self._whole:
            action = xp.round(action)
        return action if len(self._space_shape) == 1 else xp.reshape(action, (-1, *self._space_shape))

    def encode(self, action: object, rows: int) -> np.ndarray:
        flat = _shaped(action, rows, self._space_shape).reshape(rows, -1)
        excess = np.maximum(self._low - flat, flat - self._high)
        rounding = 1e-5 * (self._radius + np.abs(self._center))
        _refuse_outside(action, excess <= rounding + _CLIPPED_SHARE * 2 * self._radius, self.space)
        if (excess > rounding).any():
            warnings.warn(f"Actions a little outside {self.space} were clipped to its bounds.", stacklevel=2)
            flat = np.clip(flat, self._low, self._high)
        return ((flat - self._center) / np.where(self._radius > 0, self._radius, 1)).astype(np.float32)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal((*shape, self.width), np.float32)

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        return rng.uniform(-1, 1, (rows, self.width)).astype(np.float32)


def copy_of(action: Nest) -> Nest:
    """For an environment, which may change its action in place."""
    if isinstance(action, np.ndarray) and action.dtype != object:
        return action.copy()
    return action if isinstance(action, int | np.generic) else copy.deepcopy(action)


def _parts_of(mask: object) -> list[np.ndarray] | None:
    """The flags of each factor, if `mask` is a sequence of them and cannot be a table of lists."""
    if isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim == 1:
        mask = tuple(mask)
    if not (isinstance(mask, tuple | list) and mask and all(np.iterable(part) for part in mask)):
        return None
    if isinstance(mask, list) and all(isinstance(part, list) and len(part) == len(mask[0]) for part in mask):
        return None
    if len(mask) == 1 and not isinstance(mask[0], tuple):
        return None
    parts: list[np.ndarray] = []
    for part in mask:
        parts += _parts_of(part) or [np.asarray(part)]
    return parts if all(part.ndim == 1 for part in parts) else None


def _shaped(action: object, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(action, np.float64)
    if array.shape[:1] != (rows,) or array.size != rows * int(np.prod(shape)):
        raise BadValue(f"actions with shape {array.shape}", f"Expected shape {(rows, *shape)}.")
    return array


def _refuse_outside(action: object, inside: np.ndarray, space: spaces.Space) -> None:
    if not inside.all():
        row = int(np.argwhere(~inside)[0][0])
        raise BadValue(f"the action {np.asarray(action)[row]}", f"Expected a member of {space}.", row)
