"""An observation space as a flat list of leaves, and the checks that each leaf's values pass."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.tables import Columns

Index = int | slice | list[int] | np.ndarray | tuple[int | slice | np.ndarray, ...]
Path = tuple[str | int, ...]
# The keys of a set's padded form.
ITEMS, MASK = "items", "mask"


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


def padded_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def of_one_width(batches: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Batches of a set's items, padded to the most slots that any has. Other batches have one width already."""
    if len(shapes := {batch.shape[1:] for batch in batches}) == 1:
        return batches
    return [padded_to(batch, (len(batch), *max(shapes))) for batch in batches]


def aligned(first: Observation, second: Observation) -> tuple[Observation, Observation]:
    """With their sets padded alike, so that one can be written into the other."""
    ours, theirs = zip(*map(of_one_width, zip(first.arrays, second.arrays, strict=True)))
    count = len(first.leaves)
    return Observation(ours[:count], *ours[count:]), Observation(theirs[:count], *theirs[count:])


def concatenate(parts: Sequence[Observation]) -> Observation:
    arrays = [np.concatenate(of_one_width(arrays)) for arrays in zip(*[part.arrays for part in parts])]
    return Observation(tuple(arrays[:-1]), arrays[-1]) if parts[0].masked else Observation(tuple(arrays))


def equal(first: Observation, second: Observation) -> np.ndarray:
    """Row by row. Two missing values are equal."""
    pairs = map(of_one_width, zip(first.arrays, second.arrays))
    same = [(a == b) | ((a != a) & (b != b)) if a.dtype.kind == "f" else a == b for a, b in pairs]
    return np.all([each.all(axis=tuple(range(1, each.ndim))) for each in same], axis=0)


class BadValue(ValueError):
    """A value that cannot be stored: what it is, and the fix. Whoever catches it knows where it came from."""

    def __init__(self, what: str, fix: str, row: int = 0) -> None:
        super().__init__(f"Received {what}. {fix}")
        self.what, self.fix, self.row = what, fix, row


class Leaf:
    """One array of an observation.

    Args:
        set_path: Of the set that it belongs to, if any. Its `shape` is then an item's, and follows an axis of slots.
    """

    def __init__(self, path: Path, space: Any, label: str = "observation", set_path: Path | None = None) -> None:
        self.path, self.space, self.set_path = path, space, set_path
        self.is_set_mask = set_path is not None and path == (*set_path, MASK)
        if set_path is not None and not self.is_set_mask:
            path = (*set_path, *path[len(set_path) + 1 :])
        self.name, self.label = "_".join(map(str, ("observation", *path))), _label(label, path)
        self.shape: tuple[int, ...] = tuple(space.shape)
        self.is_box = isinstance(space, spaces.Box) and not self.is_set_mask
        self.is_image = self.is_box and space.dtype == np.uint8 and len(self.shape) >= 2 and set_path is None
        self.columns = space if isinstance(space, Columns) else None
        self.dtype = _storage_dtype(space)
        self._floats = self.dtype.kind == "f"
        # Categories only: how many values each entry has, and its first.
        self.sizes: np.ndarray | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self.sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            self.start = np.asarray(space.start)

    def shape_with(self, slots: Any) -> tuple[int, ...]:
        """In one observation, whose sets have so many."""
        return self.shape if self.set_path is None else (slots, *self.shape)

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
            converted = array.astype(self.dtype)
        if self.dtype.kind != "f" and (wrong := converted != array).any():
            fix = f"Expected a member of {self.space}. For other values, declare a float32 Box."
            raise self._bad(array, wrong, len(batch) > (self.set_path is not None), fix)
        return converted

    def check(self, batch: np.ndarray, present: np.ndarray | None = None) -> None:
        """Refuses NaN, infinity and unknown categories in a converted batch. `present` is the mask of its set."""
        if self.sizes is not None:
            wrong = (batch < self.start) | (batch >= self.start + self.sizes)
            if present is not None:
                wrong[~present] = False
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


class ItemSet(NamedTuple):
    """A `Sequence` in an observation. `leaves` are the positions of its items' arrays, and last of its mask."""

    path: Path
    space: Any
    leaves: tuple[int, ...]

    @property
    def mask(self) -> int:
        return self.leaves[-1]

    @property
    def label(self) -> str:
        return _label("observation", self.path)


class ObservationLayout:
    """The leaves of an observation space, with Dict keys in sorted order. It knows sets in their padded form."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves = list(_walk(space, ()))
        names = [leaf.name for leaf in self.leaves]
        if not names or len(set(names)) != len(names):
            raise ValueError(
                f"Expected an observation space whose arrays have distinct names. Received: {space}, "
                f"which gives {names}. Rename a key."
            )
        self.sets: list[ItemSet] = []
        for path in dict.fromkeys(leaf.set_path for leaf in self.leaves if leaf.set_path is not None):
            leaves = tuple(index for index, leaf in enumerate(self.leaves) if leaf.set_path == path)
            self.sets.append(ItemSet(path, functools.reduce(operator.getitem, path, cast(Any, space)), leaves))
        # For each leaf of a set, where its mask is.
        self.masks = {index: each.mask for each in self.sets for index in each.leaves}

    def flatten(self, observation: Nest) -> list[Nest]:
        return [self.pick(observation, leaf) for leaf in self.leaves]

    def pick(self, observation: Nest, part: Leaf | ItemSet) -> Nest:
        value = observation
        try:
            for key in part.path:
                value = value[key]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            what = f"an observation without {part.label}: {observation!r:.100}"
            raise BadValue(what, f"Expected a member of {self.space}.") from error
        return part.columns.read(value) if isinstance(part, Leaf) and part.columns is not None else value

    def nest(self, values: Sequence[object]) -> Nest:
        """The inverse of `flatten`."""
        return _nest(self.space, iter(values))

    def matches(self, other: "ObservationLayout") -> bool:
        """Whether a network for one can read the other. A Box's bounds often follow the data: they may differ."""

        def traits(layout: ObservationLayout) -> list[object]:
            return [
                (leaf.path, leaf.set_path, leaf.shape, leaf.dtype, leaf.is_image, leaf.is_box or leaf.space)
                for leaf in layout.leaves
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


def _label(name: str, path: Path) -> str:
    return name + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)


def _walk(space: spaces.Space, path: Path, set_path: Path | None = None) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from _walk(space[key], (*path, key), set_path)
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _walk(child, (*path, index), set_path)
    elif isinstance(space, spaces.Sequence):
        yield from _walk(space.feature_space, (*path, ITEMS), path)
        yield Leaf((*path, MASK), spaces.Box(0, 1, (), bool), set_path=path)  # type: ignore[arg-type]
    else:
        yield Leaf(path, space, set_path=set_path)


def _nest(space: spaces.Space, values: Iterator[object]) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: _nest(space[key], values) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, values) for child in space.spaces)
    if isinstance(space, spaces.Sequence):
        return {ITEMS: _nest(space.feature_space, values), MASK: next(values)}
    return next(values)
