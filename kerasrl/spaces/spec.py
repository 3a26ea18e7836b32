"""What passes between an environment and an agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl._types import Nest, Tensor
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.nested_actions import describe_actions
from kerasrl.spaces.observations import BadValue, Observation, ObservationLayout
from kerasrl.spaces.tables import Columns, Labels

_FLOATS = (float, int, np.float64, np.float32)


class Spec:
    """The spaces of a step.

    Attributes:
        central: The space of what a central critic sees, if there is one.
        extras, state_size: An agent sets these on its own. The second counts the numbers in a recurrent state.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, central: spaces.Space | None = None
    ) -> None:
        self.central, self.extras, self.state_size = central, Extras({}), 0
        self.observations = ObservationLayout(observation_space)
        self.actions = describe_actions(action_space)
        self.leaves = self.observations.leaves
        paths = [leaf.path for leaf in self.leaves]
        # Where a Dict observation carries its own mask.
        self.mask_leaf = paths.index(("action_mask",)) if ("action_mask",) in paths else None

    @property
    def all_spaces(self) -> list[spaces.Space]:
        """The arguments that make it again."""
        return [self.observations.space, self.actions.space, *([] if self.central is None else [self.central])]

    def zeros(self, batch: tuple[int, ...], masked: bool) -> Observation:
        leaves = tuple([np.zeros(batch + leaf.shape, leaf.dtype) for leaf in self.leaves])
        return Observation(leaves, np.ones((*batch, self.actions.mask_width), bool) if masked else None)

    def from_arrays(self, arrays: Sequence[Tensor]) -> Observation:
        """The inverse of `Observation.arrays`."""
        count = len(self.leaves)
        return Observation(tuple(arrays[:count]), arrays[count] if len(arrays) > count else None)

    def convert(self, observation: Nest, mask: object = None, rows: int | None = None) -> Observation:
        """From a batch of `rows` observations, or one row from a single observation."""
        pairs = zip(self.leaves, self.observations.flatten(observation))
        if rows is None:
            leaves = tuple([leaf.convert(value)[None] for leaf, value in pairs])
            return Observation(leaves, None if mask is None else self.actions.convert_mask(mask)[None])
        leaves = tuple([leaf.convert(value, (rows,)) for leaf, value in pairs])
        return Observation(leaves, None if mask is None else self.actions.convert_mask(mask, (rows,)))

    def check(self, frame: Observation, live: np.ndarray | bool = True) -> None:
        """Refuses bad values. An empty mask is bad only in `live` rows, where an action is due."""
        for leaf, array in zip(self.leaves, frame.leaves):
            leaf.check(array)
        if frame.mask is not None and live is not False:
            self.actions.check_mask(frame.mask, None if live is True else live)

    def has_actions_of(self, other: "Spec") -> bool:
        """Equal Dicts may list their keys in another order, which actions and masks follow."""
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
