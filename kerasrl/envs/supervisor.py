"""Drives actors at their own pace, and replaces those that die or hang."""

import threading
import time
import warnings
from collections.abc import Sequence

import numpy as np

from kerasrl.envs.access import Errand
from kerasrl.envs.actors import ActorPool
from kerasrl.envs.crew import ActorFailed
from kerasrl.envs.pool import Ids, Step
from kerasrl.envs.server import Reply

_POLL_SECONDS = 0.1
# A new actor may have a simulator to load.
_START_SECONDS = 120.0
# An actor keeps failing if this many in a row each last fewer steps than this.
_MAX_FAILURES, _HEALTHY_STEPS = 3, 1_000
# Actors that never ran are counted apart: several in a row may be sent to machines that were lost together.
_MAX_FAILED_STARTS = 10


class Supervisor:
    """`send` and `recv` of a pool, where `recv` gives whichever actors are ready, or None after a short wait.

    A replaced actor answers with the first frames of new episodes, in rows that are not valid.

    Attributes:
        restarts: How many actors have been replaced.
    """

    def __init__(self, pool: ActorPool, timeout: float, rng: np.random.Generator) -> None:
        self._pool, self.timeout, self._rng = pool, timeout, rng
        self._deadlines: dict[int, float] = {}
        self._steps, self._failures = [0] * len(pool.crew.actors), [0] * len(pool.crew.actors)
        self._failed_starts = [0] * len(pool.crew.actors)
        self.restarts = 0
        # The main thread runs errands while another one steps. Replies that it had to wait for are kept.
        self._lock, self._replies = threading.Lock(), dict[int, Reply]()

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        with self._lock:
            self._pool.send(ids, actions)
            for index in self._pool.crew.busy - self._deadlines.keys():
                self._deadlines[index] = time.monotonic() + self.timeout

    def recv(self) -> Step | None:
        pool = self._pool
        with self._lock:
            if not self._replies:
                self._poll()
            replies, self._replies = self._replies, {}
        return pool.merge(replies, np.concatenate([pool.crew.spans[index] for index in replies])) if replies else None

    def count_objects(self) -> int:
        return self._pool.num_envs

    def run_errands(self, errands: Sequence[Errand]) -> list[object]:
        with self._lock:
            while self._pool.crew.busy:
                self._poll()
            return self._pool.run_errands(errands)

    def _poll(self) -> None:
        pool, replies = self._pool, self._replies
        waiting = {index: pool.crew.actors[index] for index in sorted(pool.crew.busy)}
        now = time.monotonic()
        ready = pool.crew.actors[0].wait(list(waiting.values()), _POLL_SECONDS)
        for index, actor in waiting.items():
            if actor in ready:
                try:
                    replies[index] = pool.crew.result(index)
                except ActorFailed as error:
                    self._replace(index, str(error))
                else:
                    self._steps[index] += len(pool.crew.spans[index])
                    del self._deadlines[index]
            elif now > self._deadlines[index]:
                late = f"Actor {index} did not answer within `actor_timeout`, {self.timeout:g} seconds."
                self._replace(index, late if actor.started() else f"Actor {index} found no machine to start on.")

    def _replace(self, index: int, reason: str) -> None:
        pool = self._pool
        if pool.crew.actors[index].started():
            self._failed_starts[index] = 0
            self._failures[index] = 1 + (self._failures[index] if self._steps[index] < _HEALTHY_STEPS else 0)
        else:
            self._failed_starts[index] += 1
        if self._failures[index] >= _MAX_FAILURES:
            raise ActorFailed(f"Actor {index} failed {_MAX_FAILURES} times in a row. The last time: {reason}")
        if self._failed_starts[index] >= _MAX_FAILED_STARTS:
            raise ActorFailed(f"Actor {index} did not start {_MAX_FAILED_STARTS} times in a row. {reason}")
        warnings.warn(f"Actor {index} is being replaced. {reason}", stacklevel=1)
        pool.replace(index)
        pool.crew.request(index, "reset", int(self._rng.integers(2**30)), pool.use_masks, pool.crew.recipes[index])
        self._deadlines[index] = time.monotonic() + max(self.timeout, _START_SECONDS)
        self._steps[index] = 0
        self.restarts += 1
