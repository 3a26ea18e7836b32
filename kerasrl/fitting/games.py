"""The loop for games. Each agent learns whenever its players have made a cycle's worth of steps."""

import math

import numpy as np

from kerasrl.acting.policy import Mode
from kerasrl.envs.games.versus import SelfPlay
from kerasrl.fitting.casting import Casting
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.loops import Cycle, Listeners, Loop
from kerasrl.fitting.parts import ALONE, log_name
from kerasrl.learning.updates import Report

# So many games in a row without one step to learn from mean that there will be none.
_MOST_IDLE_GAMES = 1_000


class GameLoop(Loop):
    """A team's cycle is as long as its slowest member takes to learn once, if all players act equally often."""

    def __init__(self, casting: Casting) -> None:
        self._casting, self._parts, self._clock = casting, casting.parts, casting.cast.clock
        self.keys, self.envs = casting.keys, casting.games
        self._seating = casting.seat(None)
        self._collector, self._sides = self._seating.collector, self._seating.agents
        self._plan()
        self._restart()
        for name, parts in self._parts.items():
            self._sides[name].masked = casting.masked(name)
            parts.adopt_masks(self._sides[name].masked)
        self._wanted_masks = [parts.masking.wanted for parts in self._parts.values()]

    def trace(self) -> list[str] | None:
        names = []
        for name in self._sizes:
            with self._parts[name].learner.compiler.lock:
                if (own := self._parts[name].memory.trace_players(self._sides[name].seats)) is None:
                    return None
            names += [log_name(name, key) for key in own]
        return names

    def begin(self, listeners: Listeners, restored: bool) -> None:
        collector = self._collector
        if restored:
            self._restart()
        collector.steps, collector.episodes = self._clock.steps, self._clock.episodes
        collector.step_hooks, collector.episode_hooks = listeners.step_hooks, listeners.episode_hooks
        extras = [key for parts in self._parts.values() for key in parts.policy.spec.extras.leaves]
        wants_all = listeners.step_hooks or listeners.episode_hooks
        collector.games.info_keys = None if wants_all else [*listeners.info_keys, *extras]
        for parts in self._parts.values():
            parts.memory.cut()

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        if self._wanted_masks != [parts.masking.wanted for parts in self._parts.values()]:
            raise ValueError("`use_action_mask` cannot change during `fit`. Set it between two calls.")
        self._plan()
        self._follow_self_play()
        for name in self._sides:
            self._refresh(name)
        collector, cycle = self._collector, Cycle(0, None, reward=0.0)
        reports: dict[str, Report] = {}
        while cycle.steps < self.size and not any(report.diverged for report in reports.values()):
            name = self._play_until_due()
            steps = self._sides[name].take(self._sizes[name])
            cycle.steps += len(steps.rows)
            cycle.reward += float(steps.rows.reward.sum(dtype=np.float64))
            with self._parts[name].learner.compiler.lock:
                interrupts.held = True
                report = self._parts[name].memory.learn_players(steps, self._sides[name].seats)
                self._clock.steps += 0 if name == ALONE else len(steps.rows)
                interrupts.release()
            if report is not None:
                reports[name] = reports[name] + report if name in reports else report
            if cycle.steps < self.size:
                self._refresh(name)
        cycle.by_member, cycle.episodes, cycle.env_seconds = reports, collector.finished, collector.env_seconds
        collector.finished, collector.env_seconds = [], 0.0
        for clock in {self._clock, *(self._parts[name].clock for name in self._sizes)}:
            clock.episodes += len(cycle.episodes)
        return cycle

    def _plan(self) -> None:
        """Finds who learns, since a callback may freeze or thaw a member, and from how many steps at a time."""
        learners = [name for name, member in self._casting.cast.members.items() if member.is_learning()]
        if not learners:
            raise ValueError("No member of the team can learn. Set `trainable = True` on one of its agents.")
        seats = {name: self._sides[name].seats for name in learners}
        self._sizes = {name: math.prod(self._parts[name].memory.segment_shape(seats[name])) for name in learners}
        self.size = max(size * sum(seats.values()) // seats[name] for name, size in self._sizes.items())

    def _refresh(self, name: str) -> None:
        side = self._sides[name]
        side.counts = learns = name in self._sizes
        explores = Mode.EXPLORE_WITH_LOG_PROB if self._casting.cast.members[name].from_unrolls else Mode.EXPLORE
        side.refresh(explores if learns else Mode.BEST, keeps_steps=learns)

    def _follow_self_play(self) -> None:
        opponent, chooser = self._casting.opponent, self._seating.past
        if isinstance(opponent, SelfPlay) and chooser is not None:
            self._parts[ALONE].past.keep_up(self._clock.steps, opponent.pool_size, opponent.period)
            chooser.refresh()

    def _restart(self) -> None:
        self._follow_self_play()
        self._collector.start(int(self._clock.rng.integers(2**30)))

    def _play_until_due(self) -> str:
        """The next member that has enough steps."""
        collector = self._collector
        steps, episodes = collector.steps, collector.episodes
        with collector.blame():
            while True:
                for name, size in self._sizes.items():
                    if self._sides[name].waiting >= size:
                        return name
                if collector.games.was_disturbed():
                    self._restart()
                collector.advance()
                if collector.steps > steps:
                    steps, episodes = collector.steps, collector.episodes
                elif collector.episodes > episodes + _MOST_IDLE_GAMES:
                    raise ValueError(f"In {_MOST_IDLE_GAMES:,} games in a row, no player that learns had a turn.")
