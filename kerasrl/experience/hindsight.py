"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl._types import Batch, Nest
from kerasrl.envs.goals import ACHIEVED, DESIRED, GoalReward, GoalSteps, require_goals
from kerasrl.experience.replay import Horizon, ReplayBuffer
from kerasrl.experience.segment import Transitions
from kerasrl.experience.storage import Store
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.observations import Observation, concatenate
from kerasrl.spaces.spec import Spec

_CHECKED_AT_ONCE = 4096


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
        persist: Whether the agent's files include the steps.
    """

    def __init__(
        self, capacity: int = 100_000, goals: int = 4, strategy: str = "future", *, persist: bool = True
    ) -> None:
        super().__init__(capacity, persist=persist)
        self.goals, self.strategy = goals, strategy
        self.judge = GoalReward()

    def __setattr__(self, name: str, value: object) -> None:
        checks = {"goals": _checks.integer(0), "strategy": _checks.one_of("future", "final", "episode")}
        super().__setattr__(name, checks[name](name, value) if name in checks else value)

    def set_env(self, env: object) -> None:
        """Takes the object whose `compute_reward` judges goals. `fit(env)` needs no such call."""
        self.judge.keep(env)

    def sample(self, batch_size: int) -> Batch:
        """As in `ReplayBuffer`, with new goals in most rows. `get` gives steps as they happened."""
        store, owner = self._filled()
        assert isinstance(store, _GoalStore)
        store.require_checked()
        batch = super().sample(batch_size)
        rows = np.flatnonzero(owner.rng.integers(self.goals + 1, size=batch_size))
        if len(rows):
            sources = self._sources(store, batch["index"][rows], owner.rng)
            goals = store.gather(sources, 1.0, 1)["next_observation"][ACHIEVED]
            _relabel(batch, rows, goals, store, self.judge, owner.horizon())
        return batch

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "goals": self.goals, "strategy": self.strategy}

    def make_store(self, interface: Spec, extras: Extras) -> Store:
        require_goals(interface.observations.space)
        return _GoalStore(self.capacity, interface, extras, self.judge)

    def _sources(self, store: Store, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The steps whose outcomes become the goals of these."""
        episodes = store.episodes()
        before, after = episodes.extent(slots)
        earliest = {"future": np.zeros_like(after), "final": after, "episode": -before}[self.strategy]
        return episodes.shifted(slots, rng.integers(earliest, after + 1))


class _GoalStore(Store):
    """Checks each step against `compute_reward`: before it is stored, or else once there is an environment."""

    def __init__(self, capacity: int, interface: Spec, extras: Extras, judge: GoalReward) -> None:
        super().__init__(capacity, interface, extras)
        self._judge, self._has_unchecked = judge, False

    def add(self, rows: Transitions, consecutive: bool = True) -> None:
        if self._judge.has_env:
            now, later = (self.interface.observations.nest(frame.leaves) for frame in (rows.frame, rows.next_frame))
            self._judge.check(_goal_steps(now, later, rows.extras, rows.reward, rows.terminated))
        else:
            self._has_unchecked = True
        super().add(rows, consecutive)

    def require_checked(self) -> None:
        self._judge.require_env()
        for start in range(0, len(self), _CHECKED_AT_ONCE) if self._has_unchecked else ():
            step = self.gather(np.arange(start, min(start + _CHECKED_AT_ONCE, len(self))), 1.0, 1)
            self._judge.check(_gathered(step, self.extras))
        self._has_unchecked = False


def with_achieved_goals(frame: Observation, interface: Spec) -> Observation:
    """The frame, and then the same with each goal replaced: what the normaliser must expect in samples."""
    observation = interface.observations.nest(frame.leaves)
    relabelled = interface.observations.flatten({**observation, DESIRED: observation[ACHIEVED]})
    return concatenate([frame, Observation(tuple(relabelled), frame.mask)])


def _relabel(
    batch: Batch, rows: np.ndarray, goals: np.ndarray, store: Store, judge: GoalReward, horizon: Horizon
) -> None:
    """Sums each row's n-step window anew. It now stops where the new goal ends the episode."""
    batch["observation"][DESIRED][rows] = goals
    batch["reward"][rows], batch["discount"][rows] = 0, 1
    slots = batch["index"][rows]
    for _ in range(horizon.n_step):
        step = store.gather(slots, 1.0, 1)
        reward, terminated = judge(_gathered(step, store.extras), goals)
        batch["reward"][rows] += batch["discount"][rows] * reward
        batch["discount"][rows] *= np.where(terminated, 0, horizon.gamma)
        ours, theirs = (store.interface.observations.flatten(each["next_observation"]) for each in (batch, step))
        for leaf, value in zip(ours, theirs):
            leaf[rows] = value
        batch["next_observation"][DESIRED][rows] = goals
        if "next_action_mask" in batch:
            batch["next_action_mask"][rows] = step["next_action_mask"]
        following = store.following(slots)
        if not (goes_on := ~terminated & (following >= 0)).any():
            break
        rows, goals, slots = rows[goes_on], goals[goes_on], following[goes_on]


def _gathered(step: Batch, extras: Extras) -> GoalSteps:
    columns = {name: step[name] for name in extras.leaves}
    return _goal_steps(step["observation"], step["next_observation"], columns, step["reward"], step["discount"] == 0)


def _goal_steps(
    now: Nest, later: Nest, extras: Mapping[str, np.ndarray], reward: np.ndarray, terminated: np.ndarray
) -> GoalSteps:
    infos = np.full(len(reward), {}, object)
    if extras:
        infos[:] = [{name: column[row] for name, column in extras.items()} for row in range(len(reward))]
    return GoalSteps(later[ACHIEVED], now[DESIRED], later[DESIRED], infos, reward, terminated)
