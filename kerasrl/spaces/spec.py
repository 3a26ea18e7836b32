"""What passes between an environment and an agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.actions import Actions
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.item_actions import ItemActions, find_set
from kerasrl.spaces.nested_actions import describe_actions
from kerasrl.spaces.observations import BadValue, ItemSet, Observation, ObservationLayout
from kerasrl.spaces.sets import MAX_ITEMS, extents, reach, read_leaves, resized, slots_for
from kerasrl.spaces.tables import Columns, Labels

_FLOATS = (float, int, np.float64, np.float32)


class Spec:
    """The spaces of a step.

    Attributes:
        central: The space of what a central critic sees, if there is one.
        extras, max_items, state_size: An agent sets these on its own. The last counts the numbers in a recurrent state.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        central: spaces.Space | None = None,
        *,
        choose_from: str | int | None = None,
    ) -> None:
        self.central, self.extras, self.state_size = central, Extras({}), 0
        self.observations = ObservationLayout(observation_space)
        self.leaves, self.sets, self.max_items = self.observations.leaves, self.observations.sets, MAX_ITEMS
        self.actions: Actions = describe_actions(action_space)
        if choose_from is not None:
            self.actions = ItemActions(action_space, find_set(self.sets, choose_from))
        paths = [leaf.path for leaf in self.leaves]
        # Where a Dict observation carries its own mask.
        self.mask_leaf = paths.index(("action_mask",)) if ("action_mask",) in paths else None

    @property
    def all_spaces(self) -> list[spaces.Space]:
        """The arguments that make it again."""
        return [self.observations.space, self.actions.space, *([] if self.central is None else [self.central])]

    def zeros(self, batch: tuple[int, ...], masked: bool, slots: int = 0) -> Observation:
        """Its sets are empty. An axis of no `slots` stands for one whose size varies."""
        leaves = tuple([np.zeros(batch + leaf.shape_with(slots), leaf.dtype) for leaf in self.leaves])
        choices = slots if self.actions.among else self.actions.mask_width
        return Observation(leaves, np.ones((*batch, choices), bool) if masked else None)

    def example(self, rows: int, items: int) -> Observation:
        """Zeros, but for each category's first value, and for sets that hold so many items."""
        pairs = zip(self.leaves, self.zeros((rows,), False, items).leaves)
        fills = [(array, leaf.is_set_mask if leaf.sizes is None else leaf.start) for leaf, array in pairs]
        return Observation(tuple(array + np.asarray(fill, array.dtype) for array, fill in fills))

    def from_arrays(self, arrays: Sequence[Tensor]) -> Observation:
        """The inverse of `Observation.arrays`."""
        count = len(self.leaves)
        return Observation(tuple(arrays[:count]), arrays[count] if len(arrays) > count else None)

    def convert(self, observation: Nest, mask: object = None, rows: int | None = None) -> Observation:
        """From a batch of `rows` observations, or one row from a single observation."""
        if self.sets:
            leaves = tuple([x if rows else x[None] for x in read_leaves(self.observations, observation, rows)])
            return Observation(leaves, None if mask is None else self._mask_beside_sets(mask, leaves, rows))
        pairs = zip(self.leaves, self.observations.flatten(observation))
        if rows is None:
            leaves = tuple([leaf.convert(value)[None] for leaf, value in pairs])
            return Observation(leaves, None if mask is None else self.actions.convert_mask(mask)[None])
        leaves = tuple([leaf.convert(value, (rows,)) for leaf, value in pairs])
        return Observation(leaves, None if mask is None else self.actions.convert_mask(mask, (rows,)))

    def check(self, frame: Observation, live: np.ndarray | bool = True) -> None:
        """Refuses bad values. An empty mask is bad only in `live` rows, where an action is due."""
        masks = self.observations.masks
        for index, (leaf, array) in enumerate(zip(self.leaves, frame.leaves)):
            leaf.check(array, frame.leaves[masks[index]] if index in masks else None)
        if frame.mask is not None and live is not False:
            self.actions.check_mask(frame.mask, None if live is True else live)
            self.check_choices(frame)

    def mask_in(self, observation: Nest) -> Nest:
        """The action mask of a Dict observation that carries its own."""
        return self.observations.pick(observation, self.leaves[self.mask_leaf or 0])

    # Sets.

    def choosing_from(self, key: str | int | None) -> "Spec":
        """For one who plays in the place of an agent with this `choose_from`."""
        return self if key is None else Spec(*self.all_spaces, choose_from=key)

    def arrays_of(self, each: ItemSet, masked: bool) -> tuple[int, ...]:
        """Which of `Observation.arrays` have this set's slots."""
        return (*each.leaves, len(self.leaves)) if masked and each is self.actions.among else each.leaves

    def fitted(self, frame: Observation, beside: Observation | None = None) -> Observation:
        """With few more slots than its sets need, and those of the one `beside` it. They depend on nothing else."""
        if not self.sets:
            return frame
        arrays, axis = list(frame.arrays), frame.leaves[self.sets[0].mask].ndim - 1
        for each in self.sets:
            items = max(reach(one.leaves[each.mask]) for one in (frame, beside) if one is not None)
            for index in self.arrays_of(each, frame.masked):
                arrays[index] = resized(arrays[index], slots_for(items), axis)
        if frame.masked and self.actions.among:
            arrays[-1] = arrays[-1] & arrays[self.actions.among.mask]
        return self.from_arrays(arrays)

    def legal(self, frame: Observation) -> np.ndarray | None:
        return self.actions.legal(self.observations.nest(frame.leaves), frame.mask) if self.sets else frame.mask

    def check_choices(self, frame: Observation) -> None:
        """Refuses a mask that allows only items that are not there."""
        if (among := self.actions.among) and frame.mask is not None:
            stuck = frame.mask.any(axis=1) & ~np.any(self.legal(frame), axis=1)
            if stuck.any():
                fix = f"Leave one item of {among.label} legal, or end the episode."
                raise BadValue("an action mask with no legal item", fix, int(stuck.argmax()))

    def check_sizes(self, frame: Observation) -> None:
        """For training."""
        for each in self.sets:
            present = frame.leaves[each.mask]
            if present.shape[1] > self.max_items and (counts := extents(present)).max(initial=0) > self.max_items:
                fix = f"Training takes up to `max_items`, which is {self.max_items:,}. Raise that, or show fewer."
                raise BadValue(f"{counts.max():,} items in {each.label}", fix, int(counts.argmax()))

    def _mask_beside_sets(self, mask: Any, leaves: Sequence[np.ndarray], rows: int | None) -> np.ndarray:
        """A Discrete's may have a flag for each item of a set, and so none at all for an empty one."""
        actions, batch = self.actions, (rows,) if rows else ()
        counts = np.array([extents(leaves[each.mask]) for each in ([actions.among] if actions.among else self.sets)])
        if actions.single and not (rows or actions.among) and np.ndim(mask) == 1 and len(mask) in counts:
            mask = resized(np.asarray(mask), max(len(mask), actions.width), 0)
        flags = actions.convert_mask(mask, batch)
        flags = flags if rows else flags[None]
        if actions.among:
            lengths = np.array([len(row) for row in (mask if rows else [mask])])
            if (wrong := (lengths < counts[0]) & (lengths != actions.width)).any():
                what = f"an action mask of {lengths[wrong][0]} flags for {counts[0, wrong][0]} items"
                raise BadValue(what, "Expected a flag for each item.", int(wrong.argmax()))
        if actions.single and (idle := (counts == 0).any(axis=0) & ~flags.any(axis=1)).any():
            flags = resized(flags, max(flags.shape[1], 1)).copy()
            flags[idle, 0] = True
        return flags

    # Matching.

    def has_actions_of(self, other: "Spec") -> bool:
        """Equal Dicts may list their keys in another order, which actions and masks follow."""
        if self.actions.among and type(other.actions.space) is spaces.Discrete:
            return bool(self.actions.space.start == other.actions.space.start)
        return self.actions.space == other.actions.space and list(self.actions.leaves) == list(other.actions.leaves)

    def require_match(self, other: "Spec", source: str) -> None:
        if not self.observations.matches(other.observations):
            kind, ours, theirs = "observation", self.observations.space, other.observations.space
        elif not self.has_actions_of(other):
            kind, ours, theirs = "action", self.actions.space, other.actions.space
        elif self.central is not None and other.central is not None and self.central != other.central:
            kind, ours, theirs = "central critic's", self.central, other.central
        else:
            return
        fix = "Make a new agent, or wrap the environment to match."
        if isinstance(ours, Columns | Labels):
            fix = f"Give it the agent's `{kind}_space`. It then deals in rows by name, and labels, as the table did."
        raise ValueError(f"This agent was built for the {kind} space {ours}, but {source} has {theirs}. {fix}")


def as_rewards(values: Any, rows: int) -> np.ndarray:
    """One finite float a row, from numbers or one-element arrays."""
    if type(values) is list and len(values) == rows and all([type(v) in _FLOATS and -3e38 < v < 3e38 for v in values]):
        return np.array(values, np.float64)
    try:
        rewards = np.array(values, np.float64)
    except (TypeError, ValueError):
        rewards = None
    if rewards is None or rewards.size != rows:
        if np.isscalar(values) or len(values) != rows:
            raise BadValue(f"the rewards {values!r:.100}", f"Expected {rows} numbers.")
        rewards = np.array([_as_reward(value, row) for row, value in enumerate(values)])
    rewards = rewards.ravel()
    # Memory holds rewards as float32, so larger ones count as infinite.
    if np.count_nonzero(finite := np.abs(rewards) < 3e38) != rows:
        row = int(finite.argmin())
        value = np.ravel(values[row])[0]
        what = f"{'NaN' if value != value else value} as its reward"
        raise BadValue(what, "Expected one finite number.", row)
    return rewards


def _as_reward(value: object, row: int) -> float:
    try:
        return float(np.asarray(value, np.float64).item())
    except (TypeError, ValueError) as error:
        raise BadValue(f"the reward {value!r:.100}", "Expected one number.", row) from error
