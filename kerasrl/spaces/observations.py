"""An observation space as a flat list of leaves, and the checks that each leaf's values pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.tables import Columns

Index = int | slice | list[int] | np.ndarray | tuple[int | slice | np.ndarray, ...]


class Observation(NamedTuple):
    """Checked observations: an array for each leaf, and their action masks if any. All share their leading axes."""

    leaves: tuple[Tensor, ...]
    mask: Tensor | None = None

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.leaves if self.mask is None else (*self.leaves, self.mask)

    @property
    def masked(self) -> bool:
        return self.mask is not None

    @property
    def size(self) -> int:
        """The length of the first axis."""
        return len(self.leaves[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Observation":
        leaves = tuple([function(leaf) for leaf in self.leaves])
        return Observation(leaves, None if self.mask is None else function(self.mask))

    def at(self, index: Index) -> "Observation":
        return self.map(lambda array: array[index])

    def copy(self) -> "Observation":
        return self.map(np.array)

    def write(self, index: Index, source: "Observation") -> None:
        for array, value in zip(self.arrays, source.arrays):
            array[index] = value


def concatenate(parts: Sequence[Observation]) -> Observation:
    leaves = tuple([np.concatenate(arrays) for arrays in zip(*[part.leaves for part in parts])])
    return Observation(leaves, np.concatenate([part.arrays[-1] for part in parts]) if parts[0].masked else None)


def equal(first: Observation, second: Observation) -> np.ndarray:
    """Row by row. Two missing values are equal."""
    same = [
        (a == b) | ((a != a) & (b != b)) if a.dtype.kind == "f" else a == b for a, b in zip(first.arrays, second.arrays)
    ]
    return np.all([each.all(axis=tuple(range(1, each.ndim))) for each in same], axis=0)


class BadValue(ValueError):
    """A value that cannot be stored: what it is, and the fix. Whoever catches it knows where it came from."""

    def __init__(self, what: str, fix: str, row: int = 0) -> None:
        super().__init__(f"Received {what}. {fix}")
        self.what, self.fix, self.row = what, fix, row


class Leaf:
    """One array of an observation."""

    def __init__(self, path: tuple[str | int, ...], space: Any, label: str = "observation") -> None:
        self.path = path
        self.space = space
        self.name = "_".join(map(str, ("observation", *path)))
        self.label = label + "".join(f'["{k}"]' if isinstance(k, str) else f"[{k}]" for k in path)
        self.shape: tuple[int, ...] = tuple(space.shape)
        self.is_box = isinstance(space, spaces.Box)
        self.is_image = self.is_box and space.dtype == np.uint8 and len(self.shape) >= 2
        self.columns = space if isinstance(space, Columns) else None
        self.dtype = _storage_dtype(space)
        self._floats = self.dtype.kind == "f"
        # Categories only: how many values each entry has, and its first.
        self.sizes: np.ndarray | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            self.start = np.asarray(space.start)

    def convert(self, value: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array of this leaf's dtype, with the shape `batch + self.shape`."""
        try:
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            what = f"{self.label} = {value!r:.100}, which is not an array of numbers"
            raise BadValue(what, f"Expected a member of {self.space}.") from error
        shape = batch + self.shape
        if array.shape != shape:
            if math.prod(self.shape) != 1 or array.shape not in (batch, (*batch, 1)):
                what = f"{self.label} with shape {array.shape}"
                raise BadValue(what, f"Expected shape {shape}. Make the values and the space agree.")
            array = array.reshape(shape)
        if array.dtype == self.dtype:
            return array
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(self.dtype)
        if self.dtype.kind != "f" and (wrong := cast != array).any():
            fix = f"Expected a member of {self.space}. For other values, declare a float32 Box."
            raise self._bad(array, wrong, bool(batch), fix)
        return cast

    def check(self, batch: np.ndarray) -> None:
        """Refuses NaN, infinity and unknown categories in a converted batch."""
        if self.sizes is not None:
            wrong = (batch < self.start) | (batch >= self.start + self.sizes)
            if wrong.any():
                raise self._bad(batch, wrong, True, f"Expected a member of {self.space}.")
        elif self.columns is not None:
            if (wrong := np.isinf(batch)).any():
                raise self._bad(batch, wrong, True, "Expected a finite number, or NaN for a missing one.")
        elif self._floats and np.count_nonzero(finite := np.isfinite(batch)) != batch.size:
            raise self._bad(batch, ~finite, True, "Fill or drop missing values in the environment.")

    def _bad(self, array: np.ndarray, wrong: np.ndarray, batched: bool, fix: str) -> BadValue:
        index = np.argwhere(wrong)[0].tolist()
        value = array[tuple(index)]
        row = index.pop(0) if batched else 0
        return BadValue(f"{'NaN' if value != value else value} in {self.label}{index or ''}", fix, row)


class ObservationLayout:
    """The leaves of an observation space, with Dict keys in sorted order."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves = list(_walk(space, ()))
        names = [leaf.name for leaf in self.leaves]
        if not names or len(set(names)) != len(names):
            raise ValueError(
                f"Expected an observation space whose arrays have distinct names. Received: {space}, "
                f"which gives {names}. Rename a key."
            )

    def flatten(self, observation: Nest) -> list[Nest]:
        values = []
        for leaf in self.leaves:
            value = observation
            try:
                for key in leaf.path:
                    value = value[key]
            except (KeyError, IndexError, TypeError, ValueError) as error:
                what = f"an observation without {leaf.label}: {observation!r:.100}"
                raise BadValue(what, f"Expected a member of {self.space}.") from error
            values.append(value if leaf.columns is None else leaf.columns.read(value))
        return values

    def nest(self, values: Sequence[object]) -> Nest:
        """The inverse of `flatten`."""
        return _nest(self.space, iter(values))

    def matches(self, other: "ObservationLayout") -> bool:
        """Whether a network for one can read the other. A Box's bounds often follow the data: they may differ."""

        def traits(layout: ObservationLayout) -> list[object]:
            return [
                (leaf.path, leaf.shape, leaf.dtype, leaf.is_image, leaf.is_box or leaf.space) for leaf in layout.leaves
            ]

        # Plain numbers cannot stand for labels, whose codes only the table's own space knows.
        tables = [(ours.columns, theirs.columns) for ours, theirs in zip(self.leaves, other.leaves)]
        agree = all(
            a == b or (None in (a, b) and not getattr(b if a is None else a, "labels", None)) for a, b in tables
        )
        return agree and traits(self) == traits(other)


def _storage_dtype(space: Any) -> np.dtype:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.dtype(np.int32)
    if space.dtype.kind != "f" and space.dtype.itemsize == 1:
        return space.dtype
    if space.dtype.kind != "f" and space.low.min() >= -(2**31) and space.high.max() < 2**31:
        return np.dtype(np.int32)
    return np.dtype(np.float32)


def _walk(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from _walk(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _walk(child, (*path, index))
    else:
        yield Leaf(path, space)


def _nest(space: spaces.Space, values: Iterator[object]) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _nest(space[key], values) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, values) for child in space.spaces)
    return next(values)
