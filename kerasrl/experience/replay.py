"""The replays that users choose from. Each is a storage, a way to draw from it, and perhaps a change of goals."""

from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from kerasrl import _checks
from kerasrl._types import Batch
from kerasrl.experience import batches
from kerasrl.experience.batches import Horizon, Sample, Storage, Window
from kerasrl.experience.hindsight import Hindsight
from kerasrl.experience.storage import HostStorage
from kerasrl.experience.trajectory import Trajectory
from kerasrl.spaces.spec import Spec

_ALPHA = 0.6


class Owner(Protocol):
    """What a replay needs from the agent that fills it."""

    rng: np.random.Generator

    def horizon(self) -> Horizon: ...

    def add_logged(self, data: object) -> None:
        """Checks logged data, tells the normalisers of it, and stores it."""


class ReplayBuffer:
    """Holds an off-policy agent's latest steps, and draws batches from them uniformly.

    Observations are stored raw and once, also the frames of a stack. Memory is taken as the buffer fills.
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
        self.storage: HostStorage | None = None
        # A dataset's steps, for as long as `fit` draws from them instead. No file holds them.
        self._lent: HostStorage | None = None
        self.hindsight: Hindsight | None = None
        self._alpha: float | None = None
        self._beta: float | None = None
        self.capacity, self.persist = capacity, _checks.flag("persist", persist)

    def __len__(self) -> int:
        return len(self._lent or self.storage or ())

    @property
    def capacity(self) -> int:
        return self._capacity

    @capacity.setter
    def capacity(self, value: int) -> None:
        if self.storage is not None:
            raise ValueError("`capacity` cannot change once the agent is built. Give a new agent a new replay.")
        self._capacity: int = _checks.count("capacity", value)

    @property
    def prioritized(self) -> bool:
        return self._alpha is not None

    @property
    def alpha(self) -> float:
        return self._alpha or 0.0

    @alpha.setter
    def alpha(self, value: float) -> None:
        before, self._alpha = self.alpha, self._checked_exponent("alpha", value)
        if (storage := self.storage) and before:
            storage.drop_mirror()
            power, priorities = self.alpha / before, storage.priorities
            storage.set_priorities(priorities.levels[0][: len(storage)] ** power, priorities.highest.item() ** power)

    @property
    def beta(self) -> float:
        return self.storage.beta if self.storage is not None else 1.0 if self._beta is None else self._beta

    @beta.setter
    def beta(self, value: float | None) -> None:
        self._beta = None if value is None else self._checked_exponent("beta", value)
        if self.storage is not None:
            self.storage.beta, self.storage.beta_given = 1.0 if self._beta is None else self._beta, value is not None

    def sample(self, batch_size: int) -> Batch:
        """Draws steps with replacement. See `get`."""
        steps, slots, *_ = self._draw(batch_size)
        return steps | {"index": slots}

    def get(self, index: ArrayLike) -> Batch:
        """The steps at `index`, an array of positions below `len(self)`, as they happened.

        Returns:
            Raw arrays under the keys that `train_step` gets, with the agent's `gamma` and `n_step`
            applied, and `index`. Box actions span [-1, 1].
        """
        storage, owner = self._filled()
        index = np.asarray(index)
        if index.ndim != 1 or index.dtype.kind not in "iu" or not ((index >= 0) & (index < len(self))).all():
            raise ValueError(f"Expected `index` to list whole numbers below {len(self)}. Received: {index}.")
        return batches.gather(storage, index := index.astype(np.int64), owner.horizon()) | {"index": index}

    def extend(self, transitions: object) -> None:
        """Adds logged steps, checked as live ones are. If one is bad, none is added.

        Args:
            transitions: A `Dataset`, a Minari dataset, or a dict of arrays with a row for each step: `observation`,
                `action`, `reward`, `next_observation`, `terminated`, each of the agent's `extras`, and
                optionally `truncated`, `action_mask` and `next_action_mask`. An n-step window runs on to
                the next row only if that starts where this one ended.
        """
        if self.owner is None:
            raise ValueError("Give the buffer to an agent first, as in `kerasrl.DQN(replay=buffer)`.")
        self.owner.add_logged(transitions)

    def get_config(self) -> dict[str, Any]:
        exponents = {"alpha": self.alpha, "beta": self.beta} if self.prioritized else {}
        return {"capacity": self.capacity, "persist": self.persist, **exponents}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    # For `ReplayMemory`.

    def _make_storage(self, spec: Spec, keeps_states: bool = False) -> HostStorage:
        if self.hindsight is not None:
            self.hindsight.require_goals(spec)
        self.storage = HostStorage(self.capacity, spec, keeps_states, self.prioritized)
        self.beta = self._beta
        return self.storage

    def _add(self, steps: Trajectory) -> None:
        assert self.storage is not None
        if self.hindsight is not None:
            self.hindsight.check(steps, self.storage.spec)
        (self._lent if self._lent is not None and not self._lent else self.storage).add(steps)

    def _draw(self, count: int, window: Window | None = None) -> Sample:
        """So many steps, or windows."""
        storage, owner = self._filled()
        if self.hindsight is not None:
            self.hindsight.reward.require_env()
        if self.prioritized:
            slots, weight = storage.priorities.draw(owner.rng.random(count), len(storage), self.beta)
        else:
            slots, weight = owner.rng.integers(len(storage), size=count), None
        offsets = None if window is None else owner.rng.integers(window.length, size=count)
        source: Storage = storage if self.hindsight is None else self.hindsight.relabel(storage, slots, owner.rng)
        return batches.sample(source, slots, weight, owner.horizon(), window, offsets)

    def _prioritize(self, slots: np.ndarray, errors: np.ndarray) -> None:
        self._filled()[0].priorities.update(slots, errors.astype(np.float64), self.alpha)

    def _prioritize_by(self, alpha: float, beta: float | None) -> None:
        self._alpha = _checks.fraction("alpha", alpha)
        self.beta = beta

    def _checked_exponent(self, name: str, value: object) -> float:
        if not self.prioritized:
            raise ValueError(f"`{name}` applies to a replay that draws by priority, and this one does not.")
        return float(_checks.fraction(name, value))

    def _filled(self) -> tuple[HostStorage, Owner]:
        if not (storage := self._lent or self.storage) or self.owner is None:
            raise ValueError("The replay buffer is empty.")
        storage.catch_up()
        return storage, self.owner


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
        self, capacity: int = 100_000, *, alpha: float = _ALPHA, beta: float | None = None, persist: bool = True
    ) -> None:
        super().__init__(capacity, persist=persist)
        self._prioritize_by(alpha, beta)


class HindsightReplayBuffer(ReplayBuffer):
    """Replays steps as if their goal had been one that the episode achieved. So even a failure teaches.

    The observation is a Dict with "achieved_goal" and "desired_goal". The environment has
    `compute_reward(achieved_goal, desired_goal, info)` and, if episodes can terminate,
    `compute_terminated` of the same arguments. `info` holds the agent's `extras`.

    Example:

    ```python
    agent = kerasrl.SAC(replay=kerasrl.HindsightReplayBuffer(100_000))
    ```

    Args:
        capacity: Steps to hold, over all environments.
        goals: Samples with a new goal, for each that keeps its own.
        strategy: Whose achievement becomes the goal: that of a "future" step of the episode, of its
            "final" one so far, or of any in the "episode".
        prioritized: Draws by priority, as a `PrioritizedReplayBuffer` does. So does giving `alpha` or `beta`.
        alpha: As there.
        beta: As there.
        persist: Whether the agent's files include the steps.
    """

    hindsight: Hindsight

    def __init__(
        self,
        capacity: int = 100_000,
        goals: int = 4,
        strategy: str = "future",
        *,
        prioritized: bool = False,
        alpha: float | None = None,
        beta: float | None = None,
        persist: bool = True,
    ) -> None:
        super().__init__(capacity, persist=persist)
        self.hindsight = Hindsight()
        self.goals, self.strategy = goals, strategy
        if _checks.flag("prioritized", prioritized) or (alpha, beta) != (None, None):
            self._prioritize_by(_ALPHA if alpha is None else alpha, beta)

    @property
    def goals(self) -> int:
        return self.hindsight.goals

    @goals.setter
    def goals(self, value: int) -> None:
        self.hindsight.goals = _checks.integer(0)("goals", value)

    @property
    def strategy(self) -> str:
        return self.hindsight.strategy

    @strategy.setter
    def strategy(self, value: str) -> None:
        self.hindsight.strategy = _checks.one_of("future", "final", "episode")("strategy", value)

    def set_env(self, env: object) -> None:
        """Takes the object whose `compute_reward` judges goals. `fit(env)` needs no such call."""
        self.hindsight.reward.keep(env)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "goals": self.goals, "strategy": self.strategy}
