"""Gathers what `analysis/findings.py` judges a run by: while `fit` runs, or later from its logs."""

import math
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasrl._statistics import Interval
from kerasrl.analysis.findings import Learner, Run, is_impossible
from kerasrl.callbacks import StopAt
from kerasrl.fitting.evaluation import Validation
from kerasrl.fitting.loops import Cycle
from kerasrl.fitting.parts import ALONE, Parts, log_name
from kerasrl.learning.optimizer_parts import leaves
from kerasrl.learning.replays import ReplayMemory

# The first episodes stand for untrained play, until there are so many of them and of their steps.
_FIRST_EPISODES, _FIRST_STEPS = 20, 1_000
# A rate may end a run at 0, but not spend this share of it there.
_IDLE_SHARE = 0.15
_ROWS_AT_ONCE = 1024
# By the `History` that `fit` returned.
_runs: "weakref.WeakKeyDictionary[keras.callbacks.History, Run]" = weakref.WeakKeyDictionary()


class Diagnosis:
    """Follows one call of `fit`."""

    def __init__(self, members: Mapping[str, Parts], validation: Validation) -> None:
        self._members, self._validation = members, validation
        self._rows: list[dict[str, float]] = []
        self._run, self._spent = Run({}), 0
        self._first_returns: list[float] = []
        # For each member's optimizer whose rate is 0: since which of the agent's steps, and of this call's.
        self._stopped: dict[tuple[str, str], tuple[int, int]] = {}

    def add_cycle(self, cycle: Cycle) -> None:
        run, members = self._run, self._members.values()
        if not self._spent:
            run.is_fresh = all(
                parts.clock.steps <= cycle.steps and not parts.regularizer.has_imitated for parts in members
            )
            self._read_rates()
        if run.is_fresh and (len(self._first_returns) < _FIRST_EPISODES or self._spent < _FIRST_STEPS):
            self._first_returns += [episode.total for episode in cycle.episodes]
        run.is_game |= bool(cycle.episodes) and cycle.episodes[0].players is not None
        self._spent += cycle.steps

    def end_epoch(self, logs: Mapping[str, float], stale: Collection[str]) -> None:
        self._rows.append({key: value for key, value in logs.items() if key not in stale})
        self._read_rates()

    def findings(self, callbacks: Sequence[keras.callbacks.Callback]) -> list[str]:
        run, keys = self._run, {key for row in self._rows for key in row}
        if "steps" not in keys:
            return []
        run.logs = {key: [row.get(key, math.nan) for row in self._rows] for key in keys}
        run.first_returns, run.validations = self._first_returns, self._validation.returns
        # A fixed opponent is part of the environment.
        run.is_game &= "win_rate" not in keys or any(map(_met_itself, self._members.values()))
        run.is_game |= ALONE not in self._members
        run.reached_goal = any(
            isinstance(each, StopAt) and each.is_reached and each.monitor not in ("steps", "episodes")
            for each in callbacks
        )
        run.restored_best = any(getattr(each, "best_weights", None) is not None for each in callbacks)
        run.learners = [_learner(name, parts, run) for name, parts in self._members.items()]
        for learner in run.learners:
            learner.stopped = {
                optimizer: steps
                for (name, optimizer), (steps, spent) in self._stopped.items()
                if name == learner.name and self._spent - spent > _IDLE_SHARE * self._spent
            }
        _runs.update({each: run for each in callbacks if isinstance(each, keras.callbacks.History)})
        return run.findings()

    def _read_rates(self) -> None:
        for name, parts in self._members.items():
            optimizers = parts.learner.optimizers
            for key, optimizer in optimizers.named.items() if optimizers and parts.learner.agent.trainable else ():
                if any(float(leaf.learning_rate) for leaf in leaves(optimizer)):
                    self._stopped.pop((name, key), None)
                else:
                    self._stopped.setdefault((name, key), (parts.clock.steps, self._spent))


def run_of(history: Any, logs: Mapping[str, np.ndarray], parts: Parts, is_game: bool) -> Run:
    """What `fit` noted of the run that returned `history`, or else what its logs show."""
    if isinstance(history, keras.callbacks.History) and history in _runs:
        return _runs[history]
    run, steps = (
        Run(logs, is_game=(is_game and "win_rate" not in logs) or _met_itself(parts)),
        np.asarray(logs["steps"], float),
    )
    run.is_fresh = len(steps) > 1 and steps[0] < 1.5 * (steps[1] - steps[0]) and not parts.regularizer.has_imitated
    run.learners, rates = [_learner(ALONE, parts, run)], run.curve("learning_rate")
    # Keras's callbacks log the rate at the end of an epoch.
    if (since := max(np.flatnonzero(rates.values), default=-1) + 1) < len(rates.values) - 1:
        run.learners[0].stopped = {"optimizer": rates.steps[since]}
    return run


def _met_itself(parts: Parts) -> bool:
    return bool(parts.past.copies)


def _learner(name: str, parts: Parts, run: Run) -> Learner:
    actions = parts.spec.actions
    return Learner(
        name,
        actions.sizes,
        actions.width - sum(actions.sizes),
        values=_values(name, parts, run),
        has_limits=bool(getattr(parts.learner.agent, "limits", None)),
    )


def _values(name: str, parts: Parts, run: Run) -> Interval | None:
    """None where no bound holds: without a discount, or where the user's own code may add to the rewards."""

    def logged(key: str) -> np.ndarray:
        return run.curve(log_name(name, key)).values

    memory, gamma = parts.memory, parts.learner.agent.gamma
    if not (isinstance(memory, ReplayMemory) and len(logged("q_value")) and gamma < 1 and not memory.is_empty()):
        return None
    if not type(memory.agent).prepare_batch.__module__.startswith("kerasrl."):
        return None
    value, zero, one = (float(parts.scaling.in_reward_units(np.float32(q))) for q in (logged("q_value")[-1], 0, 1))
    # SAC's values count its entropy too.
    entropy = max([parts.spec.actions.width, *abs(logged("entropy"))])
    bonus, rewards = (
        (one - zero) * max(logged("entropy_weight"), default=0) * entropy,
        [0.0, *logged("reward_per_step")],
    )
    # A replay is slow to read, and the logs' mean rewards or its first steps mostly settle it.
    slots = np.arange(len(memory.replay))
    for some in (*np.split(slots, slots[_ROWS_AT_ONCE::_ROWS_AT_ONCE]), None):
        values = Interval(value, (min(rewards) - bonus) / (1 - gamma), (max(rewards) + bonus) / (1 - gamma))
        if some is None or (values.low < values.high and not is_impossible(values)):
            break
        read = [*rewards, *memory.replay.get(some)["reward"].tolist()]
        rewards = [min(read), max(read)]
    return values
