"""Drives a pool with those who act in it, and keeps count of their episodes."""

import contextlib
import copy
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from kerasrl.envs.games.opponents import Chooser
from kerasrl.envs.infos import InfoKeys, Tally, of_every_step
from kerasrl.envs.pool import Pool, Source, TimeStep
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.sets import as_given
from kerasrl.spaces.spec import Spec

# Takes the number of a step or an episode, and its logs.
Hook = Callable[[int, dict[str, object]], None]


@dataclass(slots=True)
class Episode:
    """In a game, the mean over the players that learn.

    Attributes:
        figures: Those of `info_keys`, and a game's further logs, each as a sum and what to divide it by.
        players: The return of each of a game's players.
    """

    total: float
    length: float
    environment: int
    info: Mapping[str, object]
    figures: dict[str, tuple[float, float]] = field(default_factory=dict)
    players: Mapping[Hashable, float] | None = None

    def logs(self) -> dict[str, object]:
        """What an episode hook gets."""
        figures = {"episode_return": self.total, "episode_length": self.length}
        players = {} if self.players is None else {"player_returns": self.players}
        return {**figures, **players, "environment": self.environment, "info": self.info}


class Controller:
    """An agent, a script or an opponent, with the episodes of the streams that it acts in. It numbers those from 0.

    Attributes:
        name: What its own logs start with, or "" if it has none.
        counts: Whether its episodes count in `episode_return`, and step hooks hear of its steps.
    """

    def __init__(self, name: str, spec: Spec, chooser: Chooser, streams: int, counts: bool) -> None:
        self.name, self.spec, self.chooser, self.counts = name, spec, chooser, counts
        self.streams = np.arange(streams)
        self.returns, self.lengths = np.zeros(streams), np.zeros(streams, int)
        self.read_infos({})
        # For step hooks: each stream's last observation and action.
        self._decisions: dict[int, tuple[Observation, object]] = {}

    def read_infos(self, keys: InfoKeys) -> None:
        self._info_keys, self._reads_steps = keys, bool(of_every_step(keys))
        self._tallies = [Tally(keys) for _ in self.streams]

    def choose(self, step: TimeStep, is_watched: bool) -> np.ndarray:
        if self.spec.sets:
            self.spec.check_choices(step.observation)
        actions = self.chooser.choose(step)
        for row, stream in enumerate(self.streams[step.ids].tolist()) if is_watched else ():
            self._decisions[stream] = step.observation.at(row).map(copy.copy), copy.deepcopy(actions[row])
        return actions

    def step_logs(self, step: TimeStep) -> Iterator[tuple[int, dict[str, object]]]:
        """For each step, its stream and what a step hook gets. Those are copies, which the hook may keep."""
        ends, streams = {end.row: end for end in step.ends}, self.streams[step.ids].tolist()
        for row in step.valid_rows():
            (acted_on, action), end = self._decisions.pop(streams[row]), ends.get(row)
            following = (end.observation.at(0) if end else step.observation.at(row)).map(copy.copy)
            logs = {"action": action, "reward": float(step.reward[row]), "info": end.info if end else step.info(row)}
            logs |= {"terminated": bool(end and end.terminated), "truncated": bool(end and not end.terminated)}
            for prefix, observation in (("", acted_on), ("next_", following)):
                logs[f"{prefix}observation"] = as_given(self.spec.observations, observation.leaves)
                if observation.masked:
                    logs[f"{prefix}action_mask"] = observation.mask
            yield streams[row], logs

    def count(self, step: TimeStep) -> list[Episode]:
        """Counts a step, and returns the episodes that it ended, with their stream for an environment."""
        ids, valid = step.ids, step.valid
        for stream in () if valid is None else self.streams[ids][~valid].tolist():
            self._start_episode(stream)
        self.returns[ids] += step.reward
        self.lengths[ids] += 1 if valid is None else valid
        if self._reads_steps:
            finals, streams = {end.row: end.info for end in step.ends}, self.streams[ids]
            for row in step.valid_rows():
                self._tallies[streams[row]].add(finals[row] if row in finals else step.info(row))
        return [self.finish(int(self.streams[ids][end.row]), end.info) for end in step.ends]

    def finish(self, stream: int, info: Mapping[str, object]) -> Episode:
        episode = Episode(float(self.returns[stream]), int(self.lengths[stream]), stream, info)
        if self._info_keys:
            episode.figures = {key: (value, 1) for key, value in self._tallies[stream].figures(info).items()}
        self._start_episode(stream)
        return episode

    def _start_episode(self, stream: int) -> None:
        self.returns[stream] = self.lengths[stream] = 0
        if self._info_keys:
            self._tallies[stream] = Tally(self._info_keys)
        self.chooser.start_episode(stream)


# Each controller that has rows in a step, and those rows.
Shares = Sequence[tuple[Controller, TimeStep]]


class Assignment:
    """Who acts in which of a pool's streams. Here one controller has them all. Games have `PlayerAssignment`."""

    def __init__(self, controllers: Sequence[Controller]) -> None:
        self.controllers = controllers

    def restart(self) -> None:
        """All open episodes are given up."""

    def split(self, step: TimeStep) -> Shares:
        return [(self.controllers[0], step)]

    def choose(self, shares: Shares, is_watched: bool) -> np.ndarray:
        """The actions for the step that was split last."""
        return shares[0][0].choose(shares[0][1], is_watched)

    def place(self, controller: Controller, stream: int) -> dict[str, object]:
        """Where a controller's stream is, for a step hook."""
        return {"environment": stream}

    def finished(self, ended: Sequence[tuple[Controller, Episode]]) -> list[Episode]:
        """The environments' episodes that the step split last has ended, given those of its streams."""
        return [episode for _, episode in ended]

    def give_up(self, steps: int) -> list[Episode]:
        """Ends the count of the episodes in which a stream has taken so many steps."""
        (controller,) = self.controllers
        return [controller.finish(stream, {}) for stream in np.flatnonzero(controller.lengths >= steps).tolist()]


class Collector:
    """Sends the actions of whoever is due, and tells each controller what came of them.

    Attributes:
        source: The pool, or a supervisor of its workers, which gives whichever of them are ready.
        steps, episodes: Counts, which go on from whatever the caller sets them to.
        finished: The episodes that have ended, for the caller to take.
        env_seconds: Time spent waiting for environments, for the caller to take.
    """

    def __init__(self, pool: Pool, assignment: Assignment) -> None:
        self.pool, self.assignment = pool, assignment
        self.source: Source = pool
        self._due: TimeStep | None = None
        self._shares: Shares = ()
        self.finished: list[Episode] = []
        self.steps, self.episodes, self.env_seconds = 0, 0, 0.0
        self.step_hooks: list[Hook] = []
        self.episode_hooks: list[Hook] = []

    def listen(self, step_hooks: list[Hook], episode_hooks: list[Hook], info_keys: InfoKeys) -> None:
        """Says who hears of steps and episodes, and what is read from infos. Call it before the first step."""
        self.step_hooks, self.episode_hooks, controllers = step_hooks, episode_hooks, self.assignment.controllers
        for controller in controllers:
            controller.read_infos(info_keys)
        self.pool.info_keys = None if step_hooks or episode_hooks else list(info_keys)
        self.pool.step_keys = [
            *(name for each in controllers for name in each.spec.extras.leaves),
            *of_every_step(info_keys),
        ]

    def start(self, seed: int, later_seeds: Iterable[int] | None = None) -> None:
        """Starts a new episode in every environment."""
        self.assignment.restart()
        with self.blame("from `reset`"):
            self._take(self.pool.reset(seed, later_seeds), follows_actions=False)

    def send(self) -> None:
        if self._due is not None:
            actions = self.assignment.choose(self._shares, bool(self.step_hooks))
            self.source.send(self._due.ids, actions)
            self._due = None

    def receive(self) -> None:
        start = time.perf_counter()
        step = self.source.recv()
        self.env_seconds += time.perf_counter() - start
        if step is not None:
            self._take(step)

    def give_up(self, steps: int) -> list[Episode]:
        """Counts the episodes that have lasted so long as finished, and returns them."""
        self.finished += (episodes := self.assignment.give_up(steps))
        return episodes

    @contextlib.contextmanager
    def blame(self, when: str | None = None) -> Iterator[None]:
        """Says which environment gave a bad value, and when."""
        try:
            yield
        except BadValue as error:
            when = when or f"at step {self.steps + 1 + (error.row if self.pool.roster is None else 0):,}"
            raise ValueError(
                f"Environment {error.row} returned {error.what} {when}. Nothing from that step was stored, and the "
                f"agent can still be saved. {error.fix}"
            ) from error.__cause__

    def _take(self, step: TimeStep, follows_actions: bool = True) -> None:
        self._due = step
        self._shares, ended = self.assignment.split(step), []
        for controller, share in self._shares:
            if follows_actions:
                self._tell(controller, share)
            for episode in controller.count(share):
                ended.append((controller, episode))
        for episode in self.assignment.finished(ended) if ended else ():
            self.finished.append(episode)
            self.episodes += 1
            for hook in self.episode_hooks:
                hook(self.episodes - 1, episode.logs())

    def _tell(self, controller: Controller, step: TimeStep) -> None:
        try:
            controller.chooser.hear(step)
        except BadValue as error:
            error.row = cast(int, self.assignment.place(controller, error.row)["environment"])
            raise
        if not controller.counts:
            return
        for number, (stream, logs) in enumerate(controller.step_logs(step), self.steps) if self.step_hooks else ():
            logs = self.assignment.place(controller, stream) | logs
            for hook in self.step_hooks:
                hook(number, logs)
        self.steps += len(step.reward) if step.valid is None else int(np.count_nonzero(step.valid))
