"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495)."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from kerasrl.envs.goals import ACHIEVED, DESIRED, GoalReward, GoalSteps, require_goals
from kerasrl.experience.batches import Storage
from kerasrl.experience.storage import HostStorage
from kerasrl.experience.trajectory import Trajectory
from kerasrl.spaces import observations
from kerasrl.spaces.observations import Observation, ObservationLayout
from kerasrl.spaces.spec import Spec

_CHECKED_AT_ONCE = 4096


class Hindsight:
    """Changes the goals of samples as they are drawn. `HindsightReplayBuffer` has its settings."""

    goals: int
    strategy: str

    def __init__(self) -> None:
        self.reward, self._has_unchecked = GoalReward(), False

    def require_goals(self, spec: Spec) -> None:
        require_goals(spec.observations.space)

    def check(self, steps: Trajectory, spec: Spec) -> None:
        """Holds steps against `compute_reward`: before they are stored, or else once there is an environment."""
        if self.reward.has_env:
            seen = steps.observation, steps.next_observation
            self.reward.check(_goal_steps(spec.observations, *seen, steps.extras, steps.reward, steps.terminated))
        else:
            self._has_unchecked = True

    def relabel(self, storage: HostStorage, slots: np.ndarray, rng: np.random.Generator) -> Storage:
        """The storage as the samples at these slots see it: most with a goal that their episode achieved."""
        for start in range(0, len(storage), _CHECKED_AT_ONCE) if self._has_unchecked else ():
            self.reward.check(_stored_steps(storage, np.arange(start, min(start + _CHECKED_AT_ONCE, len(storage)))))
        self._has_unchecked = False
        if not (chosen := rng.integers(self.goals + 1, size=len(slots)) > 0).any():
            return storage
        episodes = storage.episodes()
        before, after = episodes.extent(slots[chosen])
        earliest = {"future": np.zeros_like(after), "final": after, "episode": -before}[self.strategy]
        sources = episodes.shifted(slots[chosen], rng.integers(earliest, after + 1))
        goals = storage.spec.observations.nest(storage.next_observation(sources).leaves)[ACHIEVED]
        return cast(Storage, _WithGoals(storage, chosen, goals, self.reward))


class _WithGoals:
    """It is asked for one slot of each sample, or for as many of each, as in a window. Those all get its goal."""

    def __init__(self, storage: HostStorage, chosen: np.ndarray, goals: np.ndarray, reward: GoalReward) -> None:
        self._storage, self._chosen, self._goals, self._reward = storage, chosen, goals, reward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def observation(self, slots: np.ndarray) -> Observation:
        return self._replace_goals(self._storage.observation(slots))

    def next_observation(self, slots: np.ndarray) -> Observation:
        return self._replace_goals(self._storage.next_observation(slots))

    def outcome(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (reward, terminated), (rows, goals) = self._storage.outcome(slots), self._spread(len(slots))
        reward[rows], terminated[rows] = self._reward(_stored_steps(self._storage, slots[rows]), goals)
        return reward, terminated

    def _replace_goals(self, observation: Observation) -> Observation:
        rows, goals = self._spread(observation.size)
        self._storage.spec.observations.nest(observation.leaves)[DESIRED][rows] = goals
        return observation

    def _spread(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        each = size // len(self._chosen)
        return self._chosen.repeat(each), self._goals.repeat(each, axis=0)


def with_achieved_goals(observation: Observation, layout: ObservationLayout) -> Observation:
    """These, and then the same with each goal replaced: what the normaliser must expect in samples."""
    nest = layout.nest(observation.leaves)
    relabelled = Observation(tuple(layout.flatten({**nest, DESIRED: nest[ACHIEVED]})), observation.mask)
    return observations.concatenate([observation, relabelled])


def _stored_steps(storage: HostStorage, slots: np.ndarray) -> GoalSteps:
    seen = storage.observation(slots), storage.next_observation(slots)
    return _goal_steps(storage.spec.observations, *seen, storage.extras(slots), *storage.outcome(slots))


def _goal_steps(
    layout: ObservationLayout,
    acted_on: Observation,
    following: Observation,
    extras: Mapping[str, np.ndarray],
    reward: np.ndarray,
    terminated: np.ndarray,
) -> GoalSteps:
    now, later, infos = layout.nest(acted_on.leaves), layout.nest(following.leaves), np.full(len(reward), {}, object)
    if extras:
        infos[:] = [{name: column[row] for name, column in extras.items()} for row in range(len(reward))]
    return GoalSteps(later[ACHIEVED], now[DESIRED], later[DESIRED], infos, reward, terminated)
