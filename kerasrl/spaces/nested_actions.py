"""Dict and Tuple actions.

An agent holds one as a flat vector: the indices of all discrete parts, and then the dimensions of all Box parts,
each in the order of the space. So a nest of one kind looks to an algorithm like one MultiDiscrete or one Box.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.actions import Actions, BoxActions, DiscreteActions, LabelActions
from kerasrl.spaces.observations import BadValue
from kerasrl.spaces.tables import Labels

Path = tuple[str | int, ...]


class _Part(NamedTuple):
    path: Path
    actions: Actions
    columns: slice


def describe_actions(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return NestedActions(space)
    if isinstance(space, Labels):
        return LabelActions(space)
    return BoxActions(space) if isinstance(space, spaces.Box) else DiscreteActions(space)


class NestedActions(Actions):
    single = binary = False

    def __init__(self, space: spaces.Dict | spaces.Tuple) -> None:
        self.space = space
        self.leaves = {path: describe_actions(leaf) for path, leaf in _walk(space, ())}
        if not self.leaves:
            raise ValueError(f"Expected an action space with at least one part. Received: {space}.")
        self._parts: list[_Part] = []
        end = 0
        for path, actions in sorted(self.leaves.items(), key=lambda item: not item[1].discrete):
            start, end = end, end + int(np.prod(actions.shape))
            self._parts.append(_Part(path, actions, slice(start, end)))
        self.sizes = tuple(size for part in self._parts for size in part.actions.sizes)
        self.shape, self._box_width = (end,), end - len(self.sizes)
        self.discrete = not self._box_width
        self.dtype = np.dtype(np.int32 if self.discrete else np.float32)
        self.bounded = np.concatenate([part.actions.bounded for part in self._parts])
        self.mask_width = sum(self.sizes)
        self.width = self.mask_width + self._box_width
        # All discrete parts as one.
        self._choices = DiscreteActions(spaces.MultiDiscrete(list(self.sizes) or [1]))
        self.gumbel_width = self._choices.gumbel_width if self.sizes else 0
        self.noise_width = self.gumbel_width + self._box_width

    def decode(self, action: Tensor, xp: ModuleType = np) -> Nest:
        values = {}
        for path, actions, columns in self._parts:
            value = action[:, columns.start] if actions.single else action[:, columns]
            if actions.discrete and not self.discrete:
                value = value.astype(np.int32) if xp is np else xp.cast(value, "int32")
            values[path] = actions.decode(value, xp)
        return self.nest(values)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        return self.unstack(self.decode(action))

    def stack(self, rows: np.ndarray) -> Nest:
        values = {
            path: np.array([self._find(row, path) for row in rows], actions.space.dtype)
            for path, actions in self.leaves.items()
        }
        return self.nest(values)

    def unstack(self, batch: Nest) -> np.ndarray:
        values = {path: np.asarray(value, self.leaves[path].space.dtype) for path, value in self.flatten(batch).items()}
        rows = np.empty(len(next(iter(values.values()))), object)
        for row in range(len(rows)):
            rows[row] = self.nest({path: value[row] for path, value in values.items()})
        return rows

    def flatten(self, action: Nest) -> dict[Path, Tensor]:
        return {path: self._find(action, path) for path in self.leaves}

    def nest(self, values: Mapping[Path, Tensor]) -> Nest:
        return _nest(self.space, (), values)

    def encode(self, action: Nest, rows: int) -> np.ndarray:
        """A dict or a tuple holds a batch for each part, and a list or an array holds one action in each row."""
        columns = []
        for path, actions, _ in self._parts:
            if isinstance(action, Mapping | tuple):
                values = self._find(action, path)
            else:
                values = [self._find(each, path, row) for row, each in enumerate(action)]
            columns.append(actions.encode(values, rows).reshape(rows, -1))
        return np.concatenate(columns, axis=1).astype(self.dtype)

    def noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        draws = rng.gumbel(size=(*shape, self.gumbel_width)), rng.standard_normal((*shape, self._box_width))
        return np.concatenate(draws, axis=-1, dtype=np.float32)

    def random(self, rng: np.random.Generator, rows: int, mask: np.ndarray | None) -> np.ndarray:
        choices = self._choices.random(rng, rows, mask) if self.sizes else np.zeros((rows, 0))
        return np.concatenate([choices, rng.uniform(-1, 1, (rows, self._box_width))], axis=1).astype(self.dtype)

    def convert_mask(self, mask: Nest, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Also from a nest like the action's, as `space.sample` takes it. There a Box's entry is ignored."""
        if not self.sizes:
            return super().convert_mask(mask, batch)
        is_nest = isinstance(mask, tuple | list) and not batch and any(m is None or np.iterable(m) for m in mask)
        if not (isinstance(mask, Mapping) or (is_nest and isinstance(self.space, spaces.Tuple))):
            return self._choices.convert_mask(mask, batch, self.space)
        flags = []
        for path, actions, _ in self._parts:
            if actions.discrete:
                own = self._find(mask, path, what="an action mask")
                flags.append(
                    np.ones((*batch, actions.width), bool) if own is None else actions.convert_mask(own, batch)
                )
        return np.concatenate(flags, axis=-1)

    def is_mask_shape(self, shape: tuple[int, ...]) -> bool:
        return self._choices.is_mask_shape(shape)

    def check_mask(self, mask: np.ndarray, live: np.ndarray | None = None) -> None:
        self._choices.check_mask(mask, live)

    def allows(self, mask: np.ndarray, action: np.ndarray) -> np.ndarray:
        return self._choices.allows(mask, action[:, : len(self.sizes)].astype(np.int32))

    def _find(self, nest: Nest, path: Path, row: int = 0, what: str = "an action") -> Nest:
        value = nest
        try:
            for key in path:
                value = value[key]
        except (KeyError, IndexError, TypeError) as error:
            label = "".join(f"[{key!r}]" for key in path)
            raise BadValue(f"{what} without {label}: {nest!r:.100}", f"Expected all of {self.space}.", row) from error
        return value


def _children(space: spaces.Dict | spaces.Tuple) -> Sequence[tuple[str | int, spaces.Space]]:
    return list(space.spaces.items()) if isinstance(space, spaces.Dict) else list(enumerate(space.spaces))


def _walk(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    for key, child in _children(space):
        yield from _walk(child, (*path, key))


def _nest(space: spaces.Space, path: Path, values: Mapping[Path, Tensor]) -> Nest:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return values[path]
    children = {key: _nest(child, (*path, key), values) for key, child in _children(space)}
    return children if isinstance(space, spaces.Dict) else tuple(children.values())
