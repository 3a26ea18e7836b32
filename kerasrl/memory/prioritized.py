"""Prioritised replay (Schaul et al., 2016, arXiv:1511.05952)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl.envs.interface import Frame
from kerasrl.memory.frames import Stacking
from kerasrl.memory.replay import Batch, ReplayBuffer

# Keeps a step with no error drawable.
_MIN_PRIORITY = 1e-6


class SumTree:
    """Sums over a power of two of leaves. Node `i` has the children `2i` and `2i + 1`."""

    def __init__(self, capacity: int) -> None:
        self._depth = (capacity - 1).bit_length()
        self.nodes = np.zeros(2 << self._depth)
        self.leaves = self.nodes[1 << self._depth :]

    def set(self, index: np.ndarray, values: Any) -> None:
        self.leaves[index] = values
        node = index + len(self.leaves)
        # Summed afresh, so that rounding errors never pile up.
        for _ in range(self._depth):
            node = node >> 1
            self.nodes[node] = self.nodes[2 * node] + self.nodes[2 * node + 1]

    def rebuild(self) -> None:
        for level in reversed(range(self._depth)):
            children = self.nodes[2 << level : 4 << level]
            self.nodes[1 << level : 2 << level] = children[::2] + children[1::2]

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at which the running sum passes these fractions of the total."""
        mass, node = fractions * self.nodes[1], np.ones(len(fractions), np.int64)
        for _ in range(self._depth):
            node *= 2
            left = self.nodes[node]
            right = mass >= left
            mass -= left * right
            node += right
        return node - len(self.leaves)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Replays steps in proportion to the `"priority"` that `train_step` last returned for them.

    Example:

    ```python
    agent = kerasrl.DQN(replay=kerasrl.PrioritizedReplayBuffer(100_000), n_step=3)
    ```

    Args:
        capacity: Steps to hold, over all environments.
        alpha: How much priorities matter. 0 is uniform.
        beta: How fully `data["weight"]` undoes the bias. 1 is fully.
        persist: Whether the agent's files include the steps.
    """

    _highest: float

    def __init__(self, capacity: int = 100_000, *, alpha: float = 0.6, beta: float = 0.5, persist: bool = True) -> None:
        super().__init__(capacity, persist=persist)
        self.alpha: float = _checks.fraction("alpha", alpha)
        self.beta: float = _checks.fraction("beta", beta)

    def sample(self, batch_size: int) -> Batch:
        self._require_steps()
        index = np.minimum(self._tree.find(self._rng.random(batch_size)), len(self) - 1)
        batch = self._gather(index)
        weight = self._tree.leaves[index] ** -self.beta
        batch["weight"] = (weight / weight.max()).astype(np.float32)
        return batch

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha, "beta": self.beta}

    def _prioritize(self, index: np.ndarray, priority: np.ndarray) -> None:
        finite = np.isfinite(priority)
        values = (np.abs(priority[finite]).astype(np.float64) + _MIN_PRIORITY) ** self.alpha
        self._tree.set(index[finite], values)
        self._highest = float(values.max(initial=self._highest))

    def _allocate(self, example: Frame, stackings: list[Stacking | None]) -> None:
        super()._allocate(example, stackings)
        self._tree = SumTree(self.capacity)
        self._highest = 1.0

    def _on_add(self, slots: np.ndarray) -> None:
        self._tree.set(slots, self._highest)

    def _header(self) -> dict[str, Any]:
        return {**super()._header(), "highest_priority": self._highest}

    def _arrays(self) -> dict[str, np.ndarray]:
        return {**super()._arrays(), "priority": self._tree.leaves[: len(self)]}

    def _restore(self, header: dict[str, Any], fill: Callable[[dict[str, np.ndarray]], None]) -> None:
        super()._restore(header, fill)
        self._highest = header.get("highest_priority", 1.0)
        if "highest_priority" not in header:
            self._tree.leaves[: len(self)] = 1.0
        self._tree.rebuild()
