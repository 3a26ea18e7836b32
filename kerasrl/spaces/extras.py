"""Entries of each step's `info` that an agent stores beside the reward, such as a cost."""

from collections.abc import Iterable, Mapping

import numpy as np
from gymnasium import spaces

from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.observations import BadValue, Leaf

# What a central critic sees before and after a step. It is stored as two more extras.
CENTRAL, NEXT_CENTRAL = "central_state", "next_central_state"
# For `limits`: what a step's episode has cost so far, and whether it ends there.
EPISODE_COSTS, EPISODE_ENDS = "episode_costs", "episode_ends"
# The keys that batches and logged data have already.
_TAKEN = {"observation", "action", "action_mask", "reward", "discount", "weight", "index", "terminated", "truncated"}
_TAKEN |= {"next_observation", "next_action_mask", "log_prob", "value", "next_value", "final_value", "advantage"}
_TAKEN |= {
    "return",
    "episode_start",
    "episode_end",
    "initial_state",
    "episode",
    "advantage_stddev",
    CENTRAL,
    NEXT_CENTRAL,
    EPISODE_COSTS,
    EPISODE_ENDS,
}


def check_extras(name: str, value: object) -> dict[str, spaces.Space]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f'Expected `{name}` to be like {{"cost": spaces.Box(0, 1, ())}}. Received: {value!r}.')
    if taken := sorted(_TAKEN & value.keys()):
        raise ValueError(f"`{name}` names {taken}, which batches have already. Give it in `info` under another key.")
    checked = {key: as_gymnasium(f'{name}["{key}"]', value[key]) for key in sorted(value)}
    if nested := [key for key, space in checked.items() if isinstance(space, spaces.Dict | spaces.Tuple)]:
        raise ValueError(f"Expected each of `{name}` to be one array. Give each part of {nested} a key of its own.")
    return checked


class Extras:
    """Checks such entries as it would observations.

    Args:
        costs: Those of them that have `limits`.
    """

    def __init__(self, declared: Mapping[str, spaces.Space], costs: Iterable[str] = ()) -> None:
        self.costs = tuple(costs)
        self.leaves = {name: Leaf((), space, label=f'info["{name}"]') for name, space in declared.items()}

    def source_of(self, name: str) -> str:
        return "limits" if name in self.costs else "extras"

    def zeros(self, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {name: np.zeros(batch + leaf.shape, leaf.dtype) for name, leaf in self.leaves.items()}

    def read(self, info: Mapping[str, object], rows: int | None = None) -> dict[str, np.ndarray]:
        """From entries that hold `rows` values each, or one row from a single step's."""
        found = {}
        for name, leaf in self.leaves.items():
            if info.get(name) is None:
                raise BadValue(f"no {leaf.label}", f"`{self.source_of(name)}` names it, so every step must give it.")
            found[name] = leaf.convert(info[name])[None] if rows is None else leaf.convert(info[name], (rows,))
            leaf.check(found[name])
        return found
