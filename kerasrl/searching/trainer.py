"""What a search's worker process does: it trains one trial after another, for a turn each."""

import gc
import math
import time
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import keras

from kerasrl.agents.agent import Agent
from kerasrl.analysis.estimates import NotCovered
from kerasrl.envs.registry import unpack_registry
from kerasrl.experience.datasets import Dataset
from kerasrl.searching.fixed import FixedArguments
from kerasrl.searching.task import Task
from kerasrl.searching.trial import Check, Trial

_LAST = "last.keras"
# A turn validates at least twice, to see whether the score climbs, and otherwise for about a tenth of its time.
_FEWEST_CHECKS, _MOST_CHECKS, _CHECK_SHARE = 2, 10, 0.1
_ESTIMATE_SECONDS = 2.0


class Turn(NamedTuple):
    """A stretch of one trial's training.

    Attributes:
        episodes: The most that validation needs to play.
        goes_on: Whether a later turn may follow, perhaps in another worker.
        rivals: The folders of the trials that are still in the race.
    """

    trial: Trial
    seconds: float
    episodes: int
    goes_on: bool
    rivals: Collection[Path]


@dataclass
class Setup:
    """What all turns share. Validation plays the episodes from `seed` on, for `check_seconds`."""

    task: Task
    fixed: FixedArguments
    seed: int
    check_seconds: float
    registry: Sequence[bytes]


_setup: Setup
# The agents that this worker has trained, with their turns so far. Loading one anew would compile it anew.
_agents: dict[Path, tuple[int, Agent]] = {}


def start(setup: Setup) -> None:
    global _setup
    _setup = setup
    unpack_registry(setup.registry)


def train(turn: Turn) -> None:
    trial, began = turn.trial, time.monotonic()
    for folder in _agents.keys() - set(turn.rivals):
        del _agents[folder]
        gc.collect()
    training = _setup.task.training
    with warnings.catch_warnings(record=True) as caught:
        agent, validation = _agent_of(trial), _Validation(turn, began, caught)
        is_estimated = isinstance(_setup.task.validation.data, Dataset)
        checks = _CHECK_SHARE * turn.seconds / (_ESTIMATE_SECONDS if is_estimated else _setup.check_seconds)
        agent.fit(
            training.data,
            minutes=max(began + turn.seconds - time.monotonic(), 1e-3) / 60,
            epochs=min(max(round(checks), _FEWEST_CHECKS), _MOST_CHECKS),
            num_envs=trial.candidate.num_envs,
            max_episode_steps=training.max_episode_steps,
            callbacks=[validation],
            verbose=0,
        )
        if turn.goes_on:
            agent.save(trial.folder / _LAST)
            _agents[trial.folder] = trial.turns + 1, agent


def _agent_of(trial: Trial) -> Agent:
    turns, agent = _agents.pop(trial.folder, (0, None))
    if agent is not None and turns == trial.turns:
        return agent
    if trial.turns:
        return trial.load(_LAST, _setup.fixed)
    keras.utils.set_random_seed(trial.seed)
    return trial.candidate.make(_setup.fixed.copy(), trial.seed)


class _Validation(keras.callbacks.Callback):
    """Scores the agent after each epoch, and keeps it if it is at its best."""

    def __init__(self, turn: Turn, began: float, caught: Sequence[warnings.WarningMessage]) -> None:
        super().__init__()
        self._trial, self._episodes, self._caught = turn.trial, turn.episodes, caught
        self._zero = began - turn.trial.record.seconds

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        record = self._trial.record
        record.steps, record.refusal = int(self.model.steps), None
        try:
            self._check()
        except NotCovered as error:
            record.refusal = str(error)
        record.seconds = time.monotonic() - self._zero
        record.warnings = list(dict.fromkeys([*record.warnings, *(str(each.message) for each in self._caught)]))
        self._trial.write()

    def _check(self) -> None:
        record = self._trial.record
        returns = _setup.task.validation.returns(self.model, _setup.seed, _setup.check_seconds, self._episodes)
        if not math.isfinite(sum(returns)):
            raise FloatingPointError("Validation gave a return that is not finite.")
        check, self._episodes = Check(record.steps, returns), min(self._episodes, len(returns))
        if check.score(self._episodes) >= record.score(self._episodes):
            check.file = f"best-{len(record.checks)}.keras"
            self.model.save(self._trial.folder / check.file, include_data=False)
        record.checks.append(check)
