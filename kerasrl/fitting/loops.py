"""A cycle, which is Keras's batch: gather experience, then learn from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from kerasrl.acting.collector import Collector, Episode, Hook
from kerasrl.envs.access import Reachable
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.pool import Pool
from kerasrl.experience.segment import Segment
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.parts import ALONE, Parts
from kerasrl.learning.clock import Clock
from kerasrl.learning.replays import ReplayMemory
from kerasrl.learning.updates import Report

_OFFLINE_CYCLE = 32


class Listeners(NamedTuple):
    """Who wants to hear of single steps and episodes, which entries of infos are logged, and whether
    any callback must run between two cycles.
    """

    step_hooks: list[Hook]
    episode_hooks: list[Hook]
    info_keys: InfoKeys
    watch_batches: bool


@dataclass
class Cycle:
    """What one cycle did.

    Attributes:
        reward: The sum, or NaN if there was no environment.
        totals: Logs to average over the epoch, each as a sum and a count.
        latest: Logs whose last value counts.
        by_member: In a game, each agent's report, in place of `report`.
    """

    steps: int
    report: Report | None
    reward: float = math.nan
    episodes: Sequence[Episode] = ()
    env_seconds: float = 0.0
    totals: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    latest: Mapping[str, float] = field(default_factory=dict)
    by_member: Mapping[str, Report] = field(default_factory=dict)

    @property
    def reports(self) -> Mapping[str, Report]:
        return self.by_member if self.report is None else {ALONE: self.report}


class Loop(Protocol):
    """One way of running cycles.

    Attributes:
        size: The steps in a cycle.
        keys: The names of its own logs.
        envs: Where `agent.envs` leads, if there are environments.
    """

    size: int
    keys: tuple[str, ...] = ()
    envs: Reachable | None = None

    def trace(self) -> list[str] | None:
        """What `train_step` will log, or None if only running it can tell."""

    def begin(self, listeners: Listeners, restored: bool) -> None:
        """Called after `on_train_begin`, in which a callback may have `restored` a checkpoint."""
        return

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        """Runs one. With an environment it is whole, however few steps the epoch has `left`."""

    def close(self) -> None:
        """Stops collecting."""
        return


class LockstepLoop(Loop):
    """Steps all environments together, then updates."""

    def __init__(self, parts: Parts, pool: Pool) -> None:
        self._clock, self._memory, self._masking = parts.clock, parts.memory, parts.masking
        self._lock = parts.learner.compiler.lock
        self._shape = self._memory.segment_shape(pool.num_envs)
        self.size = math.prod(self._shape)
        self._collector = Collector(parts.policy, pool, parts.clock.rng, parts.masking.wanted)
        self.envs = pool
        self._collector.restart()
        parts.adopt_masks(pool.masked)

    def trace(self) -> list[str] | None:
        return self._memory.trace(self._shape)

    def begin(self, listeners: Listeners, restored: bool) -> None:
        collector = self._collector
        if restored:
            collector.restart()
        collector.steps, collector.episodes = self._clock.steps, self._clock.episodes
        collector.listen(listeners.step_hooks, listeners.episode_hooks, listeners.info_keys)
        self._memory.cut()

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        collector = self._collector
        if self._masking.wanted != collector.pool.use_masks:
            raise ValueError("`use_action_mask` cannot change during `fit`. Set it between two calls.")
        self._shape = self._memory.segment_shape(collector.pool.num_envs)
        segment = collector.collect(self._shape[0])
        seconds, collector.env_seconds = collector.env_seconds, 0.0
        return self._learn(segment, seconds, interrupts)

    def _learn(self, segment: Segment, env_seconds: float, interrupts: Interrupts) -> Cycle:
        finished = self._collector.finished
        # Taken by count, since a collecting thread may be adding more.
        episodes = finished[:]
        del finished[: len(episodes)]
        with self._lock:
            interrupts.held = True
            report = self._memory.learn(segment) if len(segment) else None
            interrupts.release()
        return Cycle(len(segment), report, float(segment.reward.sum(dtype=np.float64)), episodes, env_seconds)


class OfflineLoop(Loop):
    """Updates from the replay alone. Here a step is an update."""

    def __init__(self, parts: Parts | None, steps_per_epoch: int) -> None:
        if parts is None or not isinstance(parts.memory, ReplayMemory) or parts.memory.is_empty():
            raise ValueError(
                "`fit(None)` learns from an off-policy agent's replay, and there is nothing in one. Pass an "
                "environment, or fill the replay of a DQN, DDPG, TD3 or SAC with `agent.replay.extend(...)`."
            )
        self._memory: ReplayMemory = parts.memory
        self._clock: Clock = parts.clock
        self._lock = parts.learner.compiler.lock
        self.size = min(steps_per_epoch, _OFFLINE_CYCLE)

    def trace(self) -> list[str] | None:
        return self._memory.trace_updates(self.size)

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        count = max(min(self.size, left), 1)
        with self._lock:
            interrupts.held = True
            self._clock.steps += count
            report = self._memory.run_updates(count, self.size)
            interrupts.release()
        return Cycle(count, report)
