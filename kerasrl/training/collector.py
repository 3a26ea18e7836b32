"""Drives a pool with an agent's policy, and keeps count of each environment's episode."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasrl.envs.interface import Frame
from kerasrl.envs.observations import BadValue
from kerasrl.envs.pool import ALL, Ids, Pool, Step
from kerasrl.memory.segment import Final, Segment
from kerasrl.training.acting import Explorer

Hook = Callable[[int, dict[str, Any]], None]


@dataclass(slots=True)
class Episode:
    total: float
    length: int
    environment: int
    info: dict[str, Any]


class Collector:
    """Acts in a pool's environments, in lockstep.

    Attributes:
        steps, episodes: Counts, which go on from the values given to `start`.
        finished: The episodes that have ended, for the caller to take.
        env_seconds: Time spent waiting for environments, for the caller to take.
    """

    def __init__(self, agent: keras.Model, pool: Pool, rng: np.random.Generator) -> None:
        self.agent, self.pool, self._rng = agent, pool, rng
        self.step_hooks: list[Hook] = []
        self.episode_hooks: list[Hook] = []

    def start(self, seed: int, later_seeds: Iterable[int] | None = None, steps: int = 0, episodes: int = 0) -> None:
        self.steps, self.episodes, self.env_seconds = steps, episodes, 0.0
        self.finished: list[Episode] = []
        self.returns, self.lengths = np.zeros(self.pool.num_envs), np.zeros(self.pool.num_envs, int)
        self.explorer = Explorer(self.agent, self.pool.num_envs, self._rng)
        self.pool.use_masks = bool(self.agent.use_action_mask)
        with self.blame("from `reset`"):
            self.frame = self.pool.reset(seed, later_seeds)

    def collect(self, length: int) -> Segment:
        """`length` exploring steps of every environment."""
        pool, explorer = self.pool, self.explorer
        segment = Segment(pool.interface, length, pool.num_envs, pool.masked, self.agent._state_size)
        frames, states = segment.frames, segment.states
        explorer.refresh("sample", pool.masked, length * pool.num_envs)
        with self.blame():
            for t in range(length + 1):
                for array, value in zip(frames, self.frame):
                    array[t] = value
                if states is not None:
                    states[t] = explorer.state
                if t == length:
                    break
                segment.action[t], step = self.advance()
                segment.reward[t] = step.reward
                if step.valid is not None:
                    segment.valid[t] = step.valid
                for end in step.ends:
                    segment.end(Final(t, end.row, end.frame, end.state), end.terminated)
        return segment

    def advance(self) -> tuple[np.ndarray, Step]:
        """One step of every environment."""
        pool = self.pool
        acted_on = [array.copy() for array in self.frame] if self.step_hooks else self.frame
        action = self.explorer.choose(self.frame)
        env_action = pool.interface.to_env(action)
        start = time.perf_counter()
        pool.send(ALL, env_action)
        step = pool.recv()
        self.env_seconds += time.perf_counter() - start
        self.frame = step.frame
        self.account(step, acted_on, env_action)
        return action, step

    def account(self, step: Step, acted_on: Frame, env_action: np.ndarray) -> None:
        """Counts a step, tells the hooks, and starts the explorer's episodes anew where they ended."""
        ids, valid = step.ids, step.valid
        self.returns[ids] += step.reward
        self.lengths[ids] += 1 if valid is None else valid
        if self.step_hooks:
            self._report(step, acted_on, env_action)
        self.steps += len(step.reward) if valid is None else int(np.count_nonzero(valid))
        if valid is not None:
            restarted = self._indices(ids)[~valid]
            self.returns[restarted] = self.lengths[restarted] = 0
            self.explorer.start_episode(restarted)
        for end in step.ends:
            index = end.row if ids is ALL else int(ids[end.row])  # type: ignore[index]
            if self.explorer.state is not None:
                end.state = self.explorer.state[index : index + 1].copy()
            self.explorer.start_episode(index)
            self.finish(index, end.info)

    def finish(self, index: int, info: dict[str, Any]) -> None:
        episode = Episode(float(self.returns[index]), int(self.lengths[index]), index, info)
        self.returns[index] = self.lengths[index] = 0
        self.finished.append(episode)
        self.episodes += 1
        for hook in self.episode_hooks:
            logs = {"episode_return": episode.total, "episode_length": episode.length}
            hook(self.episodes - 1, {**logs, "environment": index, "info": info})

    @contextmanager
    def blame(self, when: str | None = None) -> Iterator[None]:
        """Says which environment gave a bad value, and when."""
        try:
            yield
        except BadValue as error:
            when = when or f"at step {self.steps + 1 + error.row:,}"
            raise ValueError(
                f"Environment {error.row} returned {error.what} {when}. Nothing from that step was stored, "
                f"and the agent can still be saved. {error.fix}"
            ) from error.__cause__

    def _indices(self, ids: Ids) -> np.ndarray:
        return np.arange(self.pool.num_envs)[ids]

    def _report(self, step: Step, acted_on: Frame, env_action: np.ndarray) -> None:
        interface, ends = self.pool.interface, {end.row: end for end in step.ends}
        rows = range(len(step.reward)) if step.valid is None else np.flatnonzero(step.valid).tolist()
        indices = self._indices(step.ids)
        for count, row in enumerate(rows):
            end = ends.get(row)
            logs = {
                "environment": int(indices[row]),
                "observation": interface.observations.nest([array[row] for array in acted_on]),
                "action": env_action[row],
                "reward": float(step.reward[row]),
                "terminated": bool(end and end.terminated),
                "truncated": bool(end and not end.terminated),
                "info": end.info if end else step.info(row),
            }
            for hook in self.step_hooks:
                hook(self.steps + count, logs)
