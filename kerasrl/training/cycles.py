"""A cycle, which is Keras's batch: gather experience, then learn from it."""

import math

import keras
import numpy as np

from kerasrl.envs.pool import Pool
from kerasrl.memory.segment import Segment
from kerasrl.training import diagnosis
from kerasrl.training.collector import Collector
from kerasrl.training.hooks import Hooks
from kerasrl.training.interrupts import Interrupts
from kerasrl.training.logs import Logs
from kerasrl.training.updates import Report

_OFFLINE_CYCLE = 32


class Cycles:
    """Steps all environments together, then updates.

    Attributes:
        size: The steps in a cycle.
    """

    keys: tuple[str, ...] = ()

    def __init__(self, agent: keras.Model, pool: Pool) -> None:
        self.agent = agent
        self.shape = agent._segment_shape(pool.num_envs)
        self.size = self.shape[0] * self.shape[1]
        self.collector = Collector(agent, pool, agent._state.rng)
        self._start_episodes()
        agent._adopt_masks(pool.masked)

    def update_keys(self) -> list[str] | None:
        """What `train_step` will log, or None if only running it can tell."""
        return self.agent._trace_updates(self.shape)

    def begin(self, hooks: Hooks, info_keys: list[str], restored: bool) -> None:
        """Called after `on_train_begin`, in which a callback may have loaded a checkpoint."""
        state, collector = self.agent._state, self.collector
        if restored:
            self._start_episodes()
        collector.steps, collector.episodes = state.steps, state.episodes
        collector.step_hooks, collector.episode_hooks = hooks.extra("on_env_step"), hooks.extra("on_episode_end")
        collector.pool.info_keys = None if collector.step_hooks or collector.episode_hooks else info_keys
        self.agent._cut_episodes()

    def run(self, logs: Logs, interrupts: Interrupts, left: int) -> tuple[int, Report | None]:
        """One cycle, and its steps. It is whole, however few steps the epoch has `left`."""
        segment, seconds = self.collect()
        finished = self.collector.finished
        # Taken by count, since a collecting thread may be adding more.
        episodes = finished[:]
        del finished[: len(episodes)]
        logs.add_figures(*self.figures(segment))
        interrupts.held = True
        steps, report = len(segment), None
        if steps:
            count_steps(self.agent, segment)
            report = self.agent._learn(segment)
        interrupts.release()
        logs.add_cycle(steps, float(segment.reward.sum(dtype=np.float64)), episodes, seconds, report)
        return steps, report

    def collect(self) -> tuple[Segment, float]:
        """The next segment, and the seconds spent waiting for environments."""
        segment = self.collector.collect(self.shape[0])
        seconds, self.collector.env_seconds = self.collector.env_seconds, 0.0
        return segment, seconds

    def figures(self, segment: Segment) -> tuple[dict[str, float], dict[str, float]]:
        """The logs named in `keys`: those to average over an epoch, and those whose last value counts."""
        return {}, {}

    def close(self) -> None:
        """Stops collecting."""

    def _start_episodes(self) -> None:
        self.collector.start(int(self.agent._state.rng.integers(2**30)))


class OfflineCycles:
    """Updates from the replay alone. Here a step is an update."""

    keys: tuple[str, ...] = ()

    def __init__(self, agent: keras.Model, steps_per_epoch: int) -> None:
        if not len(agent._replay() or ()):
            raise ValueError(
                "`fit(None)` learns from an off-policy agent's replay, and there is nothing in one. Pass an "
                "environment, or fill the replay of a DQN, DDPG, TD3 or SAC with `agent.replay.extend(...)`."
            )
        self.agent, self.size = agent, min(steps_per_epoch, _OFFLINE_CYCLE)

    def update_keys(self) -> list[str] | None:
        return self.agent._updates_for(self.size).trace_on_example()

    def begin(self, hooks: Hooks, info_keys: list[str], restored: bool) -> None:
        pass

    def run(self, logs: Logs, interrupts: Interrupts, left: int) -> tuple[int, Report | None]:
        count = max(min(self.size, left), 1)
        interrupts.held = True
        self.agent._state.steps += count
        report = self.agent._updates_for(self.size)(count)
        interrupts.release()
        logs.add_cycle(count, math.nan, [], 0.0, report)
        return count, report

    def close(self) -> None:
        pass


def count_steps(agent: keras.Model, segment: Segment) -> None:
    """Advances what follows the steps: counters, and so schedules, and the reward scaler."""
    state = agent._state
    diagnosis.warn_of_large_values(agent, segment.frames, segment.reward)
    if agent._reward_scaler is not None:
        agent._reward_scaler.update(segment, agent.gamma, state.open_returns)
    state.steps += len(segment)
    state.episodes += len(segment.finals)
