"""Drives actors at their own pace, and replaces those that die or hang."""

import math
import threading
import time
import warnings
from collections.abc import Sequence

import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.host import Reply
from kerasrl.envs.pool import Ids, TimeStep
from kerasrl.envs.worker_group import WorkerFailed
from kerasrl.envs.worker_pool import WorkerPool

_POLL_SECONDS = 0.1
# A new actor may have a simulator to load.
_START_SECONDS = 120.0
# An actor keeps failing if this many in a row each last fewer steps than this.
_MAX_FAILURES, _HEALTHY_STEPS = 3, 1_000
# Actors that never ran are counted apart: several in a row may be sent to machines that were lost together.
_MAX_FAILED_STARTS = 10


class Supervisor:
    """`send` and `recv` of a pool, where `recv` gives whichever actors are ready, or None after a short wait.

    A replaced actor answers with the first observations of new episodes, in rows that are not valid.

    Attributes:
        restarts: How many actors have been replaced.
        timeout: The seconds that one may take over a step.
    """

    def __init__(self, pool: WorkerPool, rng: np.random.Generator) -> None:
        self._pool, self.timeout, self._rng = pool, math.inf, rng
        self._deadlines: dict[int, float] = {}
        self._steps, self._failures = [0] * len(pool.group.workers), [0] * len(pool.group.workers)
        self._failed_starts = [0] * len(pool.group.workers)
        self.restarts = 0
        # The main thread runs calls while another one steps. Replies that it had to wait for are kept.
        self._lock, self._replies = threading.Lock(), dict[int, Reply]()

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        with self._lock:
            self._pool.send(ids, actions)
            for index in self._pool.group.busy - self._deadlines.keys():
                self._deadlines[index] = time.monotonic() + self.timeout

    def recv(self) -> TimeStep | None:
        pool = self._pool
        with self._lock:
            if not self._replies:
                self._poll()
            replies, self._replies = self._replies, {}
        return pool.merge(replies) if replies else None

    def count_objects(self) -> int:
        return self._pool.num_envs

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        with self._lock:
            while self._pool.group.busy:
                self._poll()
            return self._pool.run_calls(calls)

    def _poll(self) -> None:
        pool, replies = self._pool, self._replies
        waiting = {index: pool.group.workers[index] for index in sorted(pool.group.busy)}
        now = time.monotonic()
        ready = pool.group.workers[0].wait(list(waiting.values()), _POLL_SECONDS)
        for index, actor in waiting.items():
            if actor in ready:
                try:
                    replies[index] = pool.group.result(index)
                except WorkerFailed as error:
                    self._replace(index, str(error))
                else:
                    self._steps[index] += len(pool.group.spans[index])
                    del self._deadlines[index]
            elif now > self._deadlines[index]:
                late = f"Actor {index} did not answer within `actor_timeout`, {self.timeout:g} seconds."
                self._replace(index, late if actor.started() else f"Actor {index} found no machine to start on.")

    def _replace(self, index: int, reason: str) -> None:
        pool = self._pool
        if pool.group.workers[index].started():
            self._failed_starts[index] = 0
            self._failures[index] = 1 + (self._failures[index] if self._steps[index] < _HEALTHY_STEPS else 0)
        else:
            self._failed_starts[index] += 1
        if self._failures[index] >= _MAX_FAILURES:
            raise WorkerFailed(f"Actor {index} failed {_MAX_FAILURES} times in a row. The last time: {reason}")
        if self._failed_starts[index] >= _MAX_FAILED_STARTS:
            raise WorkerFailed(f"Actor {index} did not start {_MAX_FAILED_STARTS} times in a row. {reason}")
        warnings.warn(f"Actor {index} is being replaced. {reason}", stacklevel=1)
        pool.replace(index, int(self._rng.integers(2**30)))
        self._deadlines[index] = time.monotonic() + max(self.timeout, _START_SECONDS)
        self._steps[index] = 0
        self.restarts += 1
