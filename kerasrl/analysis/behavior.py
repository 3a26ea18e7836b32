"""What a policy does on some steps: which actions it takes, and which inputs those depend on."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasrl.analysis.comparison import number
from kerasrl.spaces.observations import Leaf, Observation
from kerasrl.spaces.spec import Spec

# For a vector, or by their keys for those of a Dict.
Names = Sequence[str] | Mapping[str, Sequence[str]] | None
# The policy's actions for changed observations, which stand for these rows of the steps.
Decide = Callable[[Observation, np.ndarray], np.ndarray]

_MOST_ENTRIES = 512
# Inputs are shuffled among up to this many steps, which hold up to this many numbers.
_ROWS, _NUMBERS = 2_000, 4_000_000
_PATCHES, _BINS, _MOST_CATEGORIES = 8, 12, 24


class Input(NamedTuple):
    """A number or a category of the observation, or of a set's items. With no `entry` it is a whole array."""

    name: str
    leaf: int
    entry: int | None
    labels: Sequence[str] | None = None
    is_picture: bool = False


class Output(NamedTuple):
    """A part of the action, in each step. With `labels` it is a choice, as positions among those."""

    name: str
    values: np.ndarray
    labels: Sequence[str] | None


class Axis(NamedTuple):
    """Each step's bin, or -1 if it has none."""

    name: str
    bins: np.ndarray
    labels: Sequence[str]
    is_numeric: bool


class Behavior:
    """Asks a policy what it would do if an input were that of another step.

    Args:
        action: The policy's own in each step, as agents hold them.

    Attributes:
        inputs: Each with the mean change that shuffling it makes, the largest first. A changed choice counts as 1, and
            so does the whole range of a quantity.
    """

    def __init__(
        self,
        spec: Spec,
        observation: Observation,
        action: np.ndarray,
        decide: Decide,
        inputs: Sequence[Input],
        action_names: Sequence[str] | None,
    ) -> None:
        self.spec, self.observation, self._action, self._decide = spec, observation, action, decide
        self.outputs = outputs_of(spec, action, action_names, observation)
        rng, width = np.random.default_rng(0), sum(math.prod(leaf.shape[1:]) for leaf in observation.leaves)
        self._rows = rng.permutation(observation.size)[: int(np.clip(_NUMBERS // width, 100, _ROWS))]
        self._sample = observation.at(self._rows)
        changes = [self._change(each.leaf, ... if each.entry is None else (..., each.entry)) for each in inputs]
        self.inputs = sorted(zip(inputs, changes), key=lambda pair: -pair[1])

    def numbers(self) -> list[Output]:
        """The three inputs that matter most, in each step. For a set, the chosen item's value, or else the mean."""
        found, among = [], self.spec.actions.among
        for each in [each for each, _ in self.inputs if each.entry is not None][:3]:
            name, values, mask = each.name, self._values(each), self.spec.observations.masks.get(each.leaf)
            if mask is not None:
                is_among = among is not None and among.mask == mask
                counted = self.observation.leaves[mask] & (self._is_chosen() if is_among else True)
                with np.errstate(invalid="ignore"):
                    values = (values * counted).sum(axis=1) / counted.sum(axis=1)
                name = f"{'chosen' if is_among else 'mean'} {name}"
            found.append(Output(name, values, each.labels))
        return found

    def items(self) -> tuple[list[Output], np.ndarray]:
        """With `choose_from`: the two numbers that matter most, of each item on offer, and whether it was chosen."""
        if (among := self.spec.actions.among) is None:
            return [], np.zeros(0, bool)
        offered = self.observation.leaves[among.mask] & self.spec.legal(self.observation)
        own = [each for each, _ in self.inputs if each.entry is not None and each.leaf in among.leaves][:2]
        return [Output(each.name, self._values(each)[offered], None) for each in own], self._is_chosen()[offered]

    def only_action(self) -> tuple[str, int] | None:
        """If it never does anything else, though it has a choice and its inputs vary: what it does, and how often."""
        actions, legal, size = self.spec.actions, self.spec.legal(self.observation), self.observation.size
        choices = np.full(size, actions.width) if legal is None else legal.sum(axis=1)
        if len(free := np.flatnonzero(choices > len(actions.sizes))) < 2:
            return None
        if np.ptp(self._action[free].astype(float), axis=0).max() > 0.01:
            return None
        if all((leaf[free] == leaf[free[0]]).all() for leaf in self.observation.leaves):
            return None
        texts = [
            f'{name} "{number(float(values[free[0]])) if labels is None else labels[values[free[0]]]}"'
            for name, values, labels in self.outputs[:4]
        ]
        return ", ".join(texts + ["and so on"] * (len(self.outputs) > 4)), len(free)

    def patches(self, of: Input) -> np.ndarray:
        """For a picture: the change that shuffling each part of it makes."""
        axes = picture_axes(self.spec.leaves[of.leaf].shape)
        shape = self.spec.leaves[of.leaf].shape
        edges = [np.linspace(0, shape[axis], min(shape[axis], _PATCHES) + 1).astype(int) for axis in axes]
        changes = np.zeros([shape[axis] for axis in axes])
        for patch in itertools.product(*([slice(*ends) for ends in itertools.pairwise(each)] for each in edges)):
            changes[patch] = self._change(of.leaf, (slice(None),) * (axes[0] + 1) + patch)
        return changes

    def _values(self, of: Input) -> np.ndarray:
        array, shape = self.observation.leaves[of.leaf], self.spec.leaves[of.leaf].shape
        return array[..., of.entry] if shape else array

    def _is_chosen(self) -> np.ndarray:
        assert self.spec.actions.among is not None
        return self._action[:, None] == np.arange(self.observation.leaves[self.spec.actions.among.mask].shape[1])

    def _change(self, leaf: int, part: Any) -> float:
        leaves = list(self._sample.leaves)
        leaves[leaf] = leaves[leaf].copy()
        mask = self.spec.observations.masks.get(leaf)
        rows = slice(None) if mask is None else leaves[mask]
        values = leaves[leaf][rows]
        array = values[:, None] if values.ndim == 1 else values
        # The rows are in random order, so each takes the value of any other. An item takes that of another row's.
        array[part] = np.roll(array[part], len(array) // 2, axis=0)
        leaves[leaf][rows] = values
        pair = self._decide(Observation(tuple(leaves), self._sample.mask), self._rows), self._action[self._rows]
        (new, old), choices = (each.reshape(len(each), -1) for each in pair), len(self.spec.actions.sizes)
        bounds = np.where(self.spec.actions.bounded[choices:], 1, np.inf)
        moved = np.abs(new[:, choices:].clip(-bounds, bounds) - old[:, choices:].clip(-bounds, bounds)) / 2
        return float(np.hstack([new[:, :choices] != old[:, :choices], moved]).mean())


def inputs_of(spec: Spec, names: Names) -> list[Input]:
    """Every number of a vector, and every larger array as a whole."""
    leaves = {index: leaf for index, leaf in enumerate(spec.leaves) if not leaf.is_set_mask}
    keys = [".".join(map(str, _given_path(leaf))) for leaf in leaves.values()]
    if not (names is None or isinstance(names, Mapping)):
        if len(keys) > 1:
            raise ValueError(
                f"The observation has the parts {keys}. Pass `names` as a dict, with a list for any of those."
            )
        names = {keys[0]: names}
    given = {str(key): value for key, value in (names or {}).items()}
    if unknown := given.keys() - set(keys):
        fix = f"Its parts are {keys}." if keys != [""] else "Pass a list."
        raise ValueError(f"`names` has {sorted(unknown)}, which the observation lacks. {fix}")
    each_leaf = (_inputs(index, leaf, key, given.get(key)) for (index, leaf), key in zip(leaves.items(), keys))
    return [each for inputs in each_leaf for each in inputs if each.leaf != spec.mask_leaf]


def _given_path(leaf: Leaf) -> tuple[str | int, ...]:
    return leaf.path if leaf.set_path is None else (*leaf.set_path, *leaf.path[len(leaf.set_path) + 1 :])


def _inputs(index: int, leaf: Leaf, key: str, names: Sequence[str] | None) -> Iterator[Input]:
    size, whole = (
        math.prod(leaf.shape),
        key or ("image" if leaf.is_image else "observation" if leaf.set_path is None else "item"),
    )
    if names is not None:
        if len(leaf.shape) > 1:
            raise ValueError(f"`names` are for the numbers of a vector, and {leaf.label} has the shape {leaf.shape}.")
        names = _checked_names("names", names, size, f"numbers of {leaf.label}")
    if len(leaf.shape) > 1 or (size > _MOST_ENTRIES and names is None):
        yield Input(whole, index, None, is_picture=leaf.set_path is None and bool(picture_axes(leaf.shape)))
        return
    columns = leaf.columns
    own = columns.names if columns else [whole] if size == 1 else [f"{whole}[{entry}]" for entry in range(size)]
    for entry, name in enumerate(names or own):
        labels = columns.labels.get(own[entry]) if columns else None
        yield Input(name, index, entry, None if labels is None else list(map(str, labels)))


def outputs_of(spec: Spec, action: np.ndarray, names: Sequence[str] | None, seen: Observation) -> list[Output]:
    """`names` are those of the choices of a Discrete, and otherwise of the action's numbers."""
    actions, outputs = spec.actions, []
    if actions.among:
        if names is not None:
            raise ValueError("With `choose_from`, an action is an item. Leave out `action_names`, and pass `names`.")
        return [Output("position of the item", action, list(map(str, range(seen.leaves[actions.among.mask].shape[1]))))]
    for path, batch in actions.flatten(actions.decode(action)).items():
        part, key = actions.leaves[path], ".".join(map(str, path)) or "action"
        for index, values in enumerate(columns := batch.reshape(len(batch), -1).T):
            name = key if len(columns) == 1 else f"{key}[{index}]"
            if not part.discrete:
                outputs.append(Output(name, values, None))
                continue
            start = int(np.ravel(getattr(part.space, "start", np.zeros(len(columns))))[index])
            labels = getattr(part.space, "labels", range(start, start + part.sizes[index]))
            outputs.append(Output(name, values.astype(int) - start, list(map(str, labels))))
    if names is None:
        return outputs
    if actions.single:
        return [outputs[0]._replace(labels=_checked_names("action_names", names, actions.width, "choices"))]
    names = _checked_names("action_names", names, len(outputs), "numbers of an action")
    return [output._replace(name=name) for output, name in zip(outputs, names)]


def _checked_names(argument: str, names: Any, count: int, what: str) -> list[str]:
    if isinstance(names, str | Mapping) or not np.iterable(names) or len(names := list(names)) != count:
        raise ValueError(
            f"Expected `{argument}` to list a name for each of the {count} {what}. Received: {names!r:.200}."
        )
    return list(map(str, names))


def picture_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a picture's rows and columns, or none. Its channels are the shorter of the first and the last."""
    return {2: (0, 1), 3: (1, 2) if shape[0] < shape[-1] else (0, 1)}.get(len(shape), ()) if shape else ()


def axis_of(of: Output, fewest: int) -> Axis:
    """It names no value that fewer than `fewest` rows have."""
    values = of.values.astype(float)
    known = values[np.isfinite(values)]
    distinct, counts = np.unique(known, return_counts=True)
    if of.labels is not None or len(distinct) < 2 or (len(distinct) <= _MOST_CATEGORIES and counts.mean() >= fewest):
        commonest = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
        distinct = np.sort(distinct[commonest[counts[commonest] >= fewest]])
        bins = np.where(np.isin(values, distinct), np.searchsorted(distinct, values), -1)
        labels = [number(value) if of.labels is None else of.labels[int(value)] for value in distinct]
    else:
        low, high = np.quantile(known, [0.01, 0.99])
        # Round edges, which are no row's values.
        width = _round_up((high - low or np.ptp(known)) / _BINS)
        centers = np.arange(round(low / width), round(high / width) + 1) * width
        bins = np.nan_to_num(np.round((values - centers[0]) / width), nan=-1).clip(-1, len(centers)).astype(int)
        bins[bins == len(centers)] = -1
        labels = [f"{center:,.10g}" for center in centers]
    if np.isnan(values).sum() >= fewest:
        bins[np.isnan(values)], labels = len(labels), [*labels, "missing"]
    return Axis(of.name, bins, labels, of.labels is None)


def decision_map(output: Output, across: Axis, up: Axis, fewest: int) -> np.ndarray:
    """The commonest choice or the mean quantity in each cell, and NaN in one with fewer than `fewest` steps."""
    shape, inside = (len(up.labels), len(across.labels)), (across.bins >= 0) & (up.bins >= 0)
    cells, values = np.ravel_multi_index((up.bins[inside], across.bins[inside]), shape), output.values[inside]
    found = np.full(math.prod(shape), np.nan)
    for cell in np.flatnonzero(np.bincount(cells, minlength=len(found)) >= fewest):
        own = values[cells == cell]
        found[cell] = own.mean() if output.labels is None else np.bincount(own).argmax()
    return found.reshape(shape)


def _round_up(width: float) -> float:
    power = 10.0 ** math.floor(math.log10(width))
    return next(step * power for step in (1, 2, 2.5, 5, 10) if step * power >= width)
