"""A cycle, which is Keras's batch: gather experience, then learn from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from kerasrl.acting.collector import Episode, Hook
from kerasrl.acting.policy import Mode
from kerasrl.acting.recorder import Recorder
from kerasrl.envs.access import Reachable
from kerasrl.envs.infos import InfoKeys
from kerasrl.experience.trajectory import Trajectory
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.parts import ALONE, log_name
from kerasrl.fitting.playing import Playing
from kerasrl.learning.clock import Clock
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.updates import Report

OFFLINE_CYCLE = 32
UNROLL_KEYS = ("policy_lag", "inference_batch_size", "actor_restarts")
# So many games in a row without one step to learn from mean that there will be none.
_MOST_IDLE_GAMES = 1_000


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
        reports: Of each agent that learned.
        reward: The sum, or NaN if there was no environment.
        totals: Logs to average over the epoch, each as a sum and a count.
        latest: Logs whose last value counts.
    """

    steps: int
    reports: dict[str, Report]
    reward: float = math.nan
    episodes: Sequence[Episode] = ()
    env_seconds: float = 0.0
    totals: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    latest: Mapping[str, float] = field(default_factory=dict)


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


class HostLoop(Loop):
    """Steps environments or games from Python. Each agent learns whenever it has made a cycle's worth of steps.

    A team's cycle is as long as its slowest member takes to learn once, if all players act equally often.
    """

    def __init__(self, playing: Playing) -> None:
        self._playing, self._parts, self._clock, self.envs = playing, playing.parts, playing.clock, playing.pool
        self._collector, self._explorers = playing.seat(self._clock.rng)
        self._recorders: dict[str, Recorder] = {}
        self._in_unrolls = [name for name, member in playing.members.items() if member.learns_from_unrolls]
        self.keys = (*playing.keys, *(UNROLL_KEYS if self._in_unrolls else ()))
        self._restart()
        for name, parts in self._parts.items():
            parts.adopt_masks(playing.masked(name))
        self._wanted_masks = [parts.masking.wanted for parts in self._parts.values()]
        self._calls, self._rows, self._starts_epoch = 0, 0, True
        self._plan()

    def trace(self) -> list[str] | None:
        names = []
        for name, recorder in self._recorders.items():
            if (own := self._parts[name].memory.trace(recorder.example())) is None:
                return None
            names += [log_name(name, key) for key in own]
        return names

    def begin(self, listeners: Listeners, restored: bool) -> None:
        if restored:
            self._restart()
        self._collector.steps, self._collector.episodes = self._clock.steps, self._clock.episodes
        self._collector.listen(listeners.step_hooks, listeners.episode_hooks, listeners.info_keys)
        for parts in self._parts.values():
            parts.memory.cut()

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        if self._wanted_masks != [parts.masking.wanted for parts in self._parts.values()]:
            raise ValueError("`use_action_mask` cannot change during `fit`. Set it between two calls.")
        self._plan()
        self._playing.follow_edits(self._starts_epoch)
        cycle, taken, stale, lags = Cycle(0, {}, 0.0), 0, list(self._explorers), []
        while taken < self.size and not any(report.diverged for report in cycle.reports.values()):
            name, trajectory, version = self._collect(stale)
            parts, stale, steps = self._parts[name], [name], int(np.count_nonzero(trajectory.valid))
            taken, cycle.steps = taken + trajectory.reward.size, cycle.steps + steps
            cycle.reward += float(trajectory.reward.sum(dtype=np.float64))
            lags += [parts.clock.updates - version] * (name in self._in_unrolls)
            with parts.learner.compiler.lock:
                interrupts.held = True
                parts.memory.add(trajectory)
                report = parts.memory.learn()
                self._clock.steps += 0 if parts.clock is self._clock else steps
                interrupts.release()
            if report is not None:
                cycle.reports[name] = cycle.reports[name] + report if name in cycle.reports else report
        self._starts_epoch = cycle.steps >= left
        self._add_figures(cycle, lags)
        return cycle

    def _plan(self) -> None:
        """Finds who learns, since a callback may freeze or thaw a member, and from how many steps at a time."""
        playing, streams = self._playing, {}
        for name, explorer in self._explorers.items():
            controller = playing.controller(name)
            controller.counts = playing.learns(name)
            if not controller.counts:
                explorer.recorder = None
                self._recorders.pop(name, None)
                continue
            streams[name], in_unrolls = len(controller.streams), name in self._in_unrolls
            shape: tuple[int, ...] = self._parts[name].memory.cycle_shape(streams[name])
            # Players act at different rates, so they cannot have a column each.
            shape = shape if in_unrolls or playing.pool.roster is None else (math.prod(shape),)
            if explorer.recorder is None:
                explorer.recorder = Recorder(controller.spec, streams[name], playing.masked(name), shape, in_unrolls)
            elif in_unrolls and shape != explorer.recorder.shape:
                raise ValueError(
                    "`unroll_length` and `rollout_steps` cannot change while unrolls are open. Set them between two "
                    "calls of `fit`."
                )
            explorer.recorder.shape, self._recorders[name] = shape, explorer.recorder
        if not streams:
            raise ValueError("No member of the team can learn. Set `trainable = True` on one of its agents.")
        total = sum(streams.values())
        self.size = max(math.prod(each.shape) * total // streams[name] for name, each in self._recorders.items())

    def _refresh(self, names: Sequence[str]) -> None:
        """These agents act with their present weights from here."""
        for name in names:
            recorder, mode, rows = self._recorders.get(name), Mode.BEST, 256
            if recorder is not None and name in self._in_unrolls:
                recorder.updates, mode = self._parts[name].clock.updates, Mode.EXPLORE_WITH_LOG_PROB
            elif recorder is not None:
                mode, rows = Mode.EXPLORE, math.prod(recorder.shape)
            self._explorers[name].refresh(mode, self._playing.masked(name), rows)

    def _collect(self, stale: Sequence[str]) -> tuple[str, Trajectory, float]:
        """The next agent that has enough steps, those steps, and the updates that their weights had had."""
        self._refresh(stale)
        return self._play()

    def _play(self) -> tuple[str, Trajectory, float]:
        collector, recorders = self._collector, self._recorders.items()
        steps, episodes = collector.steps, collector.episodes
        with collector.blame():
            while True:
                for name, recorder in recorders:
                    if recorder.is_full():
                        return name, recorder.take(), recorder.updates_taken
                self._advance()
                if collector.steps > steps:
                    steps, episodes = collector.steps, collector.episodes
                elif collector.episodes > episodes + _MOST_IDLE_GAMES:
                    raise ValueError(f"In {_MOST_IDLE_GAMES:,} games in a row, no player that learns had a turn.")

    def _advance(self) -> None:
        collector = self._collector
        if collector.pool.was_disturbed():
            self._restart()
        collector.send()
        collector.receive()

    def _restart(self) -> None:
        """Also once a callback has used our environments, whose episodes then cannot go on."""
        for recorder in self._recorders.values():
            recorder.cut()
        self._playing.follow_self_play()
        self._collector.start(int(self._clock.rng.integers(2**30)))

    def _add_figures(self, cycle: Cycle, lags: Sequence[float]) -> None:
        collector = self._collector
        # Taken by count, since a collecting thread may be adding more.
        cycle.episodes = collector.finished[:]
        del collector.finished[: len(cycle.episodes)]
        for clock in {self._clock, *(self._parts[name].clock for name in self._recorders)}:
            clock.episodes += len(cycle.episodes)
        cycle.env_seconds, collector.env_seconds = collector.env_seconds, 0.0
        if lags:
            calls, rows = (sum(getattr(each, name) for each in self._recorders.values()) for name in ("calls", "rows"))
            cycle.totals = {"policy_lag": (sum(lags), len(lags))}
            cycle.totals |= (
                {"inference_batch_size": (rows - self._rows, calls - self._calls)} if calls > self._calls else {}
            )
            cycle.latest, self._calls, self._rows = {"actor_restarts": 0}, calls, rows


class Updater(Protocol):
    """Learns from data that it holds."""

    def trace_updates(self, usual: float) -> list[str] | None: ...

    def run_updates(self, count: int, usual: float) -> Report | None:
        """Runs `count` updates, in calls that were compiled for about `usual`."""


class OfflineLoop(Loop):
    """Updates with no environment: from a replay, or from demonstrations. Here a step is an update.

    Args:
        clock: Counts those steps, if they are the agent's.
    """

    def __init__(self, source: Updater, compiler: Compiler, size: int, clock: Clock | None) -> None:
        self._source, self._lock, self.size, self._clock = source, compiler.lock, size, clock

    def trace(self) -> list[str] | None:
        return self._source.trace_updates(self.size)

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        count = max(min(self.size, left), 1)
        with self._lock:
            interrupts.held = True
            if self._clock is not None:
                self._clock.steps += count
            report = self._source.run_updates(count, self.size)
            interrupts.release()
        return Cycle(count, {} if report is None else {ALONE: report})
