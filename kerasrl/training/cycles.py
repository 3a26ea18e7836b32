"""A cycle, which is Keras's batch: gather experience, then learn from it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasrl.envs.make import open_pool
from kerasrl.envs.pool import Pool
from kerasrl.memory.segment import Segment
from kerasrl.training import diagnosis
from kerasrl.training.collector import Collector
from kerasrl.training.hooks import Hooks
from kerasrl.training.interrupts import Interrupts
from kerasrl.training.logs import Logs
from kerasrl.training.updates import Report


class Cycles:
    """Steps all environments together, then updates.

    Attributes:
        size: The steps in a cycle.
    """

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

    def begin(self, hooks: Hooks, restored: bool) -> None:
        """Called after `on_train_begin`, in which a callback may have loaded a checkpoint."""
        state, collector = self.agent._state, self.collector
        if restored:
            self._start_episodes()
        collector.steps, collector.episodes = state.steps, state.episodes
        collector.step_hooks, collector.episode_hooks = hooks.extra("on_env_step"), hooks.extra("on_episode_end")
        self.agent._cut_episodes()

    def run(self, logs: Logs, interrupts: Interrupts) -> tuple[int, Report | None]:
        collector = self.collector
        segment = collector.collect(self.shape[0])
        episodes, seconds = collector.finished, collector.env_seconds
        collector.finished, collector.env_seconds = [], 0.0
        interrupts.held = True
        report = learn(self.agent, segment)
        interrupts.release()
        logs.add_cycle(len(segment), float(segment.reward.sum(dtype=np.float64)), episodes, seconds, report)
        return len(segment), report

    def finish(self) -> None:
        """Called after the last cycle."""

    def _start_episodes(self) -> None:
        self.collector.start(int(self.agent._state.rng.integers(2**30)))


def learn(agent: keras.Model, segment: Segment) -> Report | None:
    """Counts a segment's steps and learns from them."""
    state = agent._state
    if not len(segment):
        return None
    diagnosis.warn_of_large_values(agent, segment.frames, segment.reward)
    if agent._reward_scaler is not None:
        agent._reward_scaler.update(segment, agent.gamma, state.open_returns)
    state.steps += len(segment)
    state.episodes += len(segment.finals)
    return agent._learn(segment)


@contextlib.contextmanager
def open_cycles(
    agent: keras.Model, env: Any, num_envs: int | None, workers: int, max_steps: int | None
) -> Iterator[Cycles]:
    options = {"num_envs": num_envs, "default_num_envs": agent._DEFAULT_NUM_ENVS, "workers": workers}
    with open_pool(env, agent._spaces(), max_steps=max_steps, **options) as pool:
        agent._meet(pool.interface, "this environment")
        yield Cycles(agent, pool)
