"""Uniform replay."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kerasrl import _checks
from kerasrl._types import Batch
from kerasrl.experience.storage import Store
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.spec import Spec


class Horizon(NamedTuple):
    gamma: float
    n_step: int


class Owner(NamedTuple):
    """What a replay needs from whoever fills it.

    Attributes:
        horizon: Gives the present one.
        take_logged: Checks logged data, tells the normalisers of it, and stores it.
    """

    rng: np.random.Generator
    horizon: Callable[[], Horizon]
    take_logged: Callable[[object], None]


class ReplayBuffer:
    """Holds an off-policy agent's latest steps, and draws batches from them uniformly.

    ObservationLayout are stored raw and once, also the frames of a stack. Memory is taken as the buffer fills.
    `len(replay)` counts the steps held.

    Example:

    ```python
    agent = kerasrl.DQN(replay=kerasrl.ReplayBuffer(1_000_000))
    ```

    Args:
        capacity: Steps to hold, over all environments.
        persist: Whether the agent's files include the steps. Without them a file is small, and a
            loaded agent collects `warmup_steps` with its policy before it learns again.
    """

    def __init__(self, capacity: int = 100_000, *, persist: bool = True) -> None:
        self.owner: Owner | None = None
        # Made once the spaces are known.
        self.store: Store | None = None
        self.capacity, self.persist = capacity, _checks.flag("persist", persist)

    def __len__(self) -> int:
        return 0 if self.store is None else len(self.store)

    @property
    def capacity(self) -> int:
        return self._capacity

    @capacity.setter
    def capacity(self, value: int) -> None:
        if self.store is not None:
            raise ValueError("`capacity` cannot change once the agent is built. Give a new agent a new replay.")
        self._capacity: int = _checks.count("capacity", value)

    def sample(self, batch_size: int) -> Batch:
        """Draws steps with replacement. See `get`."""
        store, owner = self._filled()
        return store.gather(owner.rng.integers(len(store), size=batch_size), *owner.horizon())

    def get(self, index: ArrayLike) -> Batch:
        """The steps at `index`, an array of positions below `len(self)`.

        Returns:
            Raw arrays under the keys that `train_step` gets, with the agent's `gamma` and `n_step`
            applied, and `index`. Box actions span [-1, 1].
        """
        store, owner = self._filled()
        index = np.asarray(index)
        if index.ndim != 1 or index.dtype.kind not in "iu" or not ((index >= 0) & (index < len(self))).all():
            raise ValueError(f"Expected `index` to list whole numbers below {len(self)}. Received: {index}.")
        return store.gather(index.astype(np.int64), *owner.horizon())

    def extend(self, transitions: object) -> None:
        """Adds logged steps, checked as live ones are. If one is bad, none is added.

        Args:
            transitions: A Minari dataset, or a dict of arrays with a row for each step: `observation`,
                `action`, `reward`, `next_observation`, `terminated`, each of the agent's `extras`, and
                optionally `truncated`, `action_mask` and `next_action_mask`. An n-step window runs on to
                the next row only if that starts where this one ended.
        """
        if self.owner is None:
            raise ValueError("Give the buffer to an agent first, as in `kerasrl.DQN(replay=buffer)`.")
        self.owner.take_logged(transitions)

    def get_config(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "persist": self.persist}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def make_store(self, interface: Spec, extras: Extras) -> Store:
        """Makes the storage. The agent calls it when it is built, so you need not."""
        return Store(self.capacity, interface, extras)

    def _filled(self) -> tuple[Store, Owner]:
        if not self.store or self.owner is None:
            raise ValueError("The replay buffer is empty.")
        return self.store, self.owner
