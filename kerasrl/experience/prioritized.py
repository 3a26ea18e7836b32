"""Prioritised replay (Schaul et al., 2016, arXiv:1511.05952)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl._types import Batch
from kerasrl.experience.frames import Stacking
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.experience.storage import Store, StoreHeader
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.spec import Spec

# Keeps a step with no error drawable.
_MIN_PRIORITY = 1e-6


class SumTree:
    """Sums over a power of two of leaves. Node `i` has the children `2i` and `2i + 1`."""

    def __init__(self, capacity: int) -> None:
        self._depth = (capacity - 1).bit_length()
        self.nodes = np.zeros(2 << self._depth)
        self.leaves = self.nodes[1 << self._depth :]

    def set(self, index: np.ndarray, values: np.ndarray | float) -> None:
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


class PrioritizedStore(Store):
    """A store with a priority for each slot. A new step gets the highest so far.

    Attributes:
        beta: The buffer's, which files hold.
        follows_file: Whether a file's replaces it.
    """

    def __init__(self, capacity: int, interface: Spec, extras: Extras, alpha: float) -> None:
        super().__init__(capacity, interface, extras)
        self._alpha, self._highest = alpha, 1.0
        self.beta, self.follows_file = 1.0, True

    def prioritize(self, index: np.ndarray, priority: np.ndarray) -> None:
        finite = np.isfinite(priority)
        values = (np.abs(priority[finite]).astype(np.float64) + _MIN_PRIORITY) ** self._alpha
        self.tree.set(index[finite], values)
        self._highest = float(values.max(initial=self._highest))

    def change_alpha(self, alpha: float) -> None:
        if self.added and self._alpha:
            self.tree.leaves[: len(self)] **= alpha / self._alpha
            self._highest **= alpha / self._alpha
            self.tree.rebuild()
        self._alpha = alpha

    def header(self) -> StoreHeader:
        return {**super().header(), "highest_priority": self._highest, "beta": self.beta}

    def arrays(self) -> dict[str, np.ndarray]:
        return {**super().arrays(), "priority": self.tree.leaves[: len(self)]}

    def restore(self, header: StoreHeader, fill: Callable[[dict[str, np.ndarray]], None]) -> None:
        super().restore(header, fill)
        self._highest = header.get("highest_priority", 1.0)
        if "highest_priority" not in header:
            self.tree.leaves[: len(self)] = 1.0
        elif self.follows_file:
            # The default before format 3, whose files do not state it.
            self.beta = header.get("beta", 0.5)
        self.tree.rebuild()

    def _allocate(self, example: Sequence[np.ndarray], stackings: list[Stacking | None]) -> None:
        super()._allocate(example, stackings)
        self.tree, self._highest = SumTree(self.capacity), 1.0

    def _on_add(self, slots: np.ndarray) -> None:
        self.tree.set(slots, self._highest)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Replays steps in proportion to the `"priority"` that `train_step` last returned for them.

    Example:

    ```python
    agent = kerasrl.DQN(replay=kerasrl.PrioritizedReplayBuffer(100_000), n_step=3)
    ```

    Args:
        capacity: Steps to hold, over all environments.
        alpha: How much priorities matter. 0 is uniform.
        beta: How fully `data["weight"]` undoes the bias. None is 1, or what a loaded file has. Below 1,
            surprising rewards count for more than they are worth.
        persist: Whether the agent's files include the steps.
    """

    def __init__(
        self, capacity: int = 100_000, *, alpha: float = 0.6, beta: float | None = None, persist: bool = True
    ) -> None:
        super().__init__(capacity, persist=persist)
        self.alpha, self.beta = alpha, beta

    @property
    def beta(self) -> float:
        if isinstance(self.store, PrioritizedStore):
            return self.store.beta
        return 1.0 if self._beta is None else self._beta

    @beta.setter
    def beta(self, value: float | None) -> None:
        self._beta: float | None = _checks.optional(_checks.fraction)("beta", value)
        if isinstance(self.store, PrioritizedStore):
            self._give_beta(self.store)

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._alpha: float = _checks.fraction("alpha", value)
        if isinstance(self.store, PrioritizedStore):
            self.store.change_alpha(self._alpha)

    def sample(self, batch_size: int) -> Batch:
        store, owner = self._filled()
        assert isinstance(store, PrioritizedStore)
        index = np.minimum(store.tree.find(owner.rng.random(batch_size)), len(store) - 1)
        batch = store.gather(index, *owner.horizon())
        weight = store.tree.leaves[index] ** -self.beta
        batch["weight"] = (weight / weight.max()).astype(np.float32)
        return batch

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha, "beta": self.beta}

    def make_store(self, interface: Spec, extras: Extras) -> Store:
        store = PrioritizedStore(self.capacity, interface, extras, self.alpha)
        self._give_beta(store)
        return store

    def _give_beta(self, store: PrioritizedStore) -> None:
        store.beta, store.follows_file = (1.0, True) if self._beta is None else (self._beta, False)
