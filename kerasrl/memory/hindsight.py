"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495)."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl._types import Batch
from kerasrl.envs.extras import Extras
from kerasrl.envs.frame import Frame, concatenate
from kerasrl.envs.goals import ACHIEVED, DESIRED, GoalRules, goal_rules_of, require_goals
from kerasrl.envs.interface import Interface
from kerasrl.memory.replay import Horizon, ReplayBuffer
from kerasrl.memory.store import Store

_CHECKED_STEPS = 256


class HindsightReplayBuffer(ReplayBuffer):
    """Replays steps as if their goal had been one that the episode achieved. So even a failure teaches.

    The observation is a Dict with "achieved_goal" and "desired_goal". The environment has
    `compute_reward(achieved_goal, desired_goal, info)` and, if reaching a goal ends an episode,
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
        self.judge = Judge()

    def __setattr__(self, name: str, value: object) -> None:
        checks = {"goals": _checks.integer(0), "strategy": _checks.one_of("future", "final", "episode")}
        super().__setattr__(name, checks[name](name, value) if name in checks else value)

    def set_env(self, env: object) -> None:
        """Takes the object whose `compute_reward` judges goals. `fit(env)` needs no such call."""
        self.judge.keep(env)

    def sample(self, batch_size: int) -> Batch:
        """As in `ReplayBuffer`, with new goals in most rows. `get` gives steps as they happened."""
        store, owner = self._filled()
        rules = self.judge.rules_for(store)
        batch = super().sample(batch_size)
        rows = np.flatnonzero(owner.rng.integers(self.goals + 1, size=batch_size))
        if len(rows):
            sources = self._sources(store, batch["index"][rows], owner.rng)
            goals = store.gather(sources, 1.0, 1)["next_observation"][ACHIEVED]
            _relabel(batch, rows, goals, store, rules, owner.horizon())
        return batch

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "goals": self.goals, "strategy": self.strategy}

    def make_store(self, interface: Interface, extras: Extras) -> Store:
        require_goals(interface.observations.space)
        return super().make_store(interface, extras)

    def _sources(self, store: Store, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The steps whose outcomes become the goals of these."""
        episodes = store.episodes()
        before, after = episodes.extent(slots)
        earliest = {"future": np.zeros_like(after), "final": after, "episode": -before}[self.strategy]
        return episodes.shifted(slots, rng.integers(earliest, after + 1))


class Judge:
    """Holds the rules of the environment that the user named, or else of the latest `fit`'s."""

    def __init__(self) -> None:
        self._rules: GoalRules | None = None
        self._is_kept = self._is_checked = False

    def keep(self, env: object) -> None:
        self._rules, self._is_kept, self._is_checked = GoalRules(env), True, False

    @contextlib.contextmanager
    def training_on(self, env: object) -> Iterator[None]:
        """Lasts for a `fit`, with what the user passed as `env`."""
        if self._is_kept:
            yield
            return
        with goal_rules_of(env) as self._rules:
            self._is_checked = False
            yield

    def rules_for(self, store: Store) -> GoalRules:
        if self._rules is None:
            raise ValueError(
                "A HindsightReplayBuffer needs the environment's `compute_reward`, which files do not hold. Train "
                "with `fit(env)`, or call `agent.replay.set_env(env)`."
            )
        if not self._is_checked:
            _compare_with_stored(self._rules, store)
            self._is_checked = True
        return self._rules


def with_achieved_goals(frame: Frame, interface: Interface) -> Frame:
    """The frame, and then the same with each goal replaced: what the normaliser must expect in samples."""
    observation = interface.observations.nest(frame.leaves)
    relabelled = interface.observations.flatten({**observation, DESIRED: observation[ACHIEVED]})
    return concatenate([frame, Frame(tuple(relabelled), frame.mask)])


def _relabel(
    batch: Batch, rows: np.ndarray, goals: np.ndarray, store: Store, rules: GoalRules, horizon: Horizon
) -> None:
    """Sums each row's n-step window anew. It now stops where the new goal ends the episode."""
    batch["observation"][DESIRED][rows] = goals
    batch["reward"][rows], batch["discount"][rows] = 0, 1
    slots = batch["index"][rows]
    for _ in range(horizon.n_step):
        step = store.gather(slots, 1.0, 1)
        reward, terminated = _judge(step, goals, _infos(step, store.extras), rules)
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


def _judge(step: Batch, goals: np.ndarray, infos: np.ndarray, rules: GoalRules) -> tuple[np.ndarray, np.ndarray]:
    """The rewards of single steps under these goals, and whether they terminate."""
    achieved, terminated = step["next_observation"][ACHIEVED], step["discount"] == 0
    if rules.terminated is not None:
        # An end that the old goal does not explain, such as a crash, stays.
        if len(ended := np.flatnonzero(terminated)):
            old_goals = step["observation"][DESIRED][ended]
            terminated[ended] = rules.terminated(achieved[ended], old_goals, infos[ended]) == 0
        terminated |= rules.terminated(achieved, goals, infos) != 0
    elif terminated.any():
        warnings.warn(
            "Episodes terminate, and the environment has no `compute_terminated`. So steps with a new goal end where "
            "the old one did. If reaching a goal ends an episode, add that method.",
            stacklevel=4,
        )
    return rules.reward(achieved, goals, infos), terminated


def _infos(step: Batch, extras: Extras) -> np.ndarray:
    """A dict for each row."""
    rows = len(step["reward"])
    if not extras.leaves:
        return np.full(rows, {}, object)
    return np.array([{name: step[name][row] for name in extras.leaves} for row in range(rows)], object)


def _compare_with_stored(rules: GoalRules, store: Store) -> None:
    step = store.gather(np.arange(min(len(store), _CHECKED_STEPS)), 1.0, 1)
    goals = step["next_observation"][ACHIEVED], step["observation"][DESIRED]
    computed = rules.reward(*goals, _infos(step, store.extras))
    if len(wrong := np.flatnonzero(~np.isclose(computed, step["reward"], rtol=1e-3, atol=1e-4))):
        warnings.warn(
            f"A step's reward was {step['reward'][wrong[0]]:.4g}, and `compute_reward` gives {computed[wrong[0]]:.4g} "
            "for it. So steps with a new goal are rewarded differently from the others. A wrapper that changes rewards "
            "needs a `compute_reward` too.",
            stacklevel=3,
        )
