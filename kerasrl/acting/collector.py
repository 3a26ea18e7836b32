"""Drives a pool with a policy, and keeps count of each environment's episode."""

import copy
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import numpy as np

from kerasrl.acting.explorer import Explorer
from kerasrl.acting.policy import Mode, Policy
from kerasrl.envs.infos import InfoKeys, Tally, of_every_step
from kerasrl.envs.pool import ALL, Pool, TimeStep
from kerasrl.experience.segment import Final, Segment, new_streams
from kerasrl.spaces.observations import BadValue, Observation, ObservationLayout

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


class Collector:
    """Acts in a pool's environments, in lockstep.

    Attributes:
        steps, episodes: Counts, which go on from whatever the caller sets them to.
        streams: The identity of each environment, since the last `start`.
        finished: The episodes that have ended, for the caller to take.
        env_seconds: Time spent waiting for environments, for the caller to take.
    """

    def __init__(self, policy: Policy, pool: Pool, rng: np.random.Generator, use_masks: bool) -> None:
        self.spec, self.pool, self._policy, self._rng = policy.spec, pool, policy, rng
        pool.use_masks = use_masks
        self.finished: list[Episode] = []
        self.steps, self.episodes, self.env_seconds = 0, 0, 0.0
        self.listen([], [], {})

    def listen(self, step_hooks: list[Hook], episode_hooks: list[Hook], info_keys: InfoKeys) -> None:
        """Says who hears of steps and episodes, and what is read from infos. Call it before the first step."""
        self.step_hooks, self.episode_hooks, self._info_keys = step_hooks, episode_hooks, info_keys
        self._tallies = [Tally(info_keys) for _ in range(self.pool.num_envs)]
        self._reads_steps = bool(of_every_step(info_keys))
        self.pool.info_keys = None if step_hooks or episode_hooks else list(info_keys)
        self.pool.step_keys = [*self.spec.extras.leaves, *of_every_step(info_keys)]

    def start(self, seed: int, later_seeds: Iterable[int] | None = None) -> None:
        """Starts a new episode in every environment."""
        count = self.pool.num_envs
        self.returns, self.lengths, self.streams = np.zeros(count), np.zeros(count, int), new_streams(count)
        self._tallies = [Tally(self._info_keys) for _ in range(count)]
        self.explorer = Explorer(self._policy, count, self._rng)
        with self.blame("from `reset`"):
            self.frame = self.pool.reset(seed, later_seeds)

    def restart(self) -> None:
        self.start(int(self._rng.integers(2**30)))

    def collect(self, length: int) -> Segment:
        """`length` exploring steps of every environment."""
        pool = self.pool
        pool.follow_edits()
        if pool.was_disturbed():
            self.restart()
        segment = Segment(self.spec, length, self.streams, pool.masked)
        frames, states = segment.frames, segment.states
        has_hooks = bool(self.step_hooks or self.episode_hooks)
        self.explorer.refresh(Mode.EXPLORE, pool.masked, length * pool.num_envs)
        with self.blame():
            for t in range(length + 1):
                frames.write(t, self.frame)
                if states is not None:
                    states[t] = self.explorer.state
                if t == length:
                    break
                segment.action[t], step = self.advance()
                segment.reward[t] = step.reward
                if step.valid is not None:
                    segment.valid[t] = step.valid
                if segment.extras:
                    self.store_extras(step, segment, np.full(pool.num_envs, t))
                for end in step.ends:
                    segment.end(Final(t, end.row, end.frame, end.state), end.terminated)
                if has_hooks and pool.was_disturbed():
                    self._truncate(segment, t)
        return segment

    def advance(self) -> tuple[np.ndarray, TimeStep]:
        """One step of every environment."""
        pool = self.pool
        acted_on = self.frame.copy() if self.step_hooks else self.frame
        action = self.explorer.choose(self.frame).action
        env_action = pool.interface.actions.to_env(action)
        start = time.perf_counter()
        pool.send(ALL, env_action)
        step = pool.recv()
        self.env_seconds += time.perf_counter() - start
        self.frame = step.frame
        if self.step_hooks:
            self.report(step, acted_on, env_action)
        self.account(step)
        return action, step

    def report(self, step: TimeStep, acted_on: Observation, env_action: np.ndarray) -> None:
        """Tells the step hooks."""
        observations, ends = self.pool.interface.observations, {end.row: end for end in step.ends}
        indices = self._indices(step)
        for count, row in enumerate(_valid_rows(step)):
            end = ends.get(row)
            logs = {
                "environment": int(indices[row]),
                **frame_logs(observations, acted_on.at(row), end.frame.at(0) if end else step.frame.at(row)),
                "action": env_action[row],
                "reward": float(step.reward[row]),
                "terminated": bool(end and end.terminated),
                "truncated": bool(end and not end.terminated),
                "info": end.info if end else step.info(row),
            }
            for hook in self.step_hooks:
                hook(self.steps + count, logs)

    def account(self, step: TimeStep) -> None:
        """Counts a step, and starts the explorer's episodes anew where they ended."""
        ids, valid = step.ids, step.valid
        self.returns[ids] += step.reward
        self.lengths[ids] += 1 if valid is None else valid
        self.steps += len(step.reward) if valid is None else int(np.count_nonzero(valid))
        if valid is not None:
            restarted = self._indices(step)[~valid]
            self.returns[restarted] = self.lengths[restarted] = 0
            self.explorer.start_episode(restarted)
            for index in restarted.tolist():
                self._tallies[index] = Tally(self._info_keys)
        if self._reads_steps:
            finals, indices = {end.row: end.info for end in step.ends}, self._indices(step)
            for row in _valid_rows(step):
                self._tallies[indices[row]].add(finals[row] if row in finals else step.info(row))
        for end in step.ends:
            index = int(ids[end.row]) if isinstance(ids, np.ndarray) else end.row
            if self.explorer.state is not None:
                end.state = self.explorer.state[index : index + 1].copy()
            self.explorer.start_episode(index)
            self.finish(index, end.info)

    def store_extras(self, step: TimeStep, segment: Segment, times: np.ndarray) -> None:
        """Writes each row's at its time, in its environment's column."""
        infos, columns = {end.row: end.info for end in step.ends}, self._indices(step)
        for row in _valid_rows(step):
            try:
                found = self.spec.extras.read((infos[row] if row in infos else step.info(row)) or {})
            except BadValue as error:
                error.row = int(columns[row])
                self.steps -= len(_valid_rows(step))
                raise
            for name, value in found.items():
                segment.extras[name][times[row], columns[row]] = value[0]

    def finish(self, index: int, info: Mapping[str, object]) -> None:
        episode = Episode(float(self.returns[index]), int(self.lengths[index]), index, info)
        if self._info_keys:
            episode.figures = {key: (value, 1) for key, value in self._tallies[index].figures(info).items()}
            self._tallies[index] = Tally(self._info_keys)
        self.returns[index] = self.lengths[index] = 0
        self.finished.append(episode)
        self.episodes += 1
        for hook in self.episode_hooks:
            hook(self.episodes - 1, episode.logs())

    def blame(self, when: str | None = None) -> AbstractContextManager[None]:
        return blaming(lambda row: when or f"at step {self.steps + 1 + row:,}")

    def _truncate(self, segment: Segment, t: int) -> None:
        """A hook has used our environments. So their episodes end at step `t`, and new ones start."""
        for row in np.flatnonzero(segment.valid[t] & ~segment.ended[t]).tolist():
            state = None if self.explorer.state is None else self.explorer.state[[row]]
            segment.end(Final(t, row, self.frame.at([row]), state), terminated=False)
        self.restart()
        self.explorer.refresh(Mode.EXPLORE, self.pool.masked, segment.reward.size)

    def _indices(self, step: TimeStep) -> np.ndarray:
        return np.arange(self.pool.num_envs)[step.ids]


def frame_logs(observations: ObservationLayout, acted_on: Observation, following: Observation) -> dict[str, object]:
    """What a step hook gets of a step's two frames. They are copies, which it may keep."""
    logs: dict[str, object] = {}
    for prefix, frame in (("", acted_on), ("next_", following)):
        frame = frame.map(copy.copy)
        logs[f"{prefix}observation"] = observations.nest(frame.leaves)
        if frame.masked:
            logs[f"{prefix}action_mask"] = frame.mask
    return logs


@contextmanager
def blaming(when: Callable[[int], str]) -> Iterator[None]:
    """Says which environment gave a bad value, and `when`, given its number."""
    try:
        yield
    except BadValue as error:
        raise ValueError(
            f"Environment {error.row} returned {error.what} {when(error.row)}. Nothing from that step was stored, "
            f"and the agent can still be saved. {error.fix}"
        ) from error.__cause__


def _valid_rows(step: TimeStep) -> list[int]:
    return list(range(len(step.reward))) if step.valid is None else np.flatnonzero(step.valid).tolist()
