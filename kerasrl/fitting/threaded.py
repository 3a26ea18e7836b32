"""Central inference (Espeholt et al., 2020, arXiv:1910.06591): batches of unrolls from whichever workers finish.

Workers only step environments. One thread answers all that are ready with one batched call of the policy,
and goes on doing so while the main thread trains.
"""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Sequence

import numpy as np

from kerasrl.acting.collector import Hook
from kerasrl.envs.supervisor import Supervisor
from kerasrl.envs.worker_pool import WorkerPool
from kerasrl.experience.trajectory import Trajectory
from kerasrl.fitting.loops import Cycle, HostLoop, Listeners
from kerasrl.fitting.playing import Playing

# Batches that may wait for the learner. Beyond them workers wait, which bounds memory and policy lag.
_QUEUE_LENGTH = 1


class _Stopped(Exception):
    """Unwinds the collecting thread."""


class ThreadedLoop(HostLoop):
    """For agents that all learn from unrolls, on a pool of workers."""

    def __init__(self, playing: Playing, pool: WorkerPool) -> None:
        # Held while actions are chosen, and while the weights or the recorders that they need are replaced.
        self._acting = threading.RLock()
        pool.in_lockstep = False
        super().__init__(playing)
        self._thread = threading.Thread(target=self._serve, name="kerasrl-inference", daemon=True)
        self._queue: queue.Queue[tuple[str, Trajectory, float] | BaseException] = queue.Queue(_QUEUE_LENGTH)
        self._stopping = threading.Event()
        self._events: collections.deque[tuple[Hook, int, dict[str, object]]] = collections.deque()
        self._seconds = 0.0
        # The thread draws from a generator of its own, so that a checkpoint never sees one half advanced.
        rng = np.random.default_rng(self._clock.rng.integers(2**62))
        for explorer in self._explorers.values():
            explorer.rng = rng
        self.envs = self._collector.source = self._supervisor = Supervisor(pool, rng)

    def begin(self, listeners: Listeners, restored: bool) -> None:
        steps, episodes = (list(map(self._deferred, hooks)) for hooks in listeners[:2])
        super().begin(listeners._replace(step_hooks=steps, episode_hooks=episodes), restored)

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _plan(self) -> None:
        with self._acting:
            super()._plan()

    def _collect(self, stale: Sequence[str]) -> tuple[str, Trajectory, float]:
        self._supervisor.timeout = max(self._playing.members[name].agent.actor_timeout for name in self._in_unrolls)
        with self._acting:
            self._refresh(stale)
        if self._thread.ident is None:
            self._thread.start()
        start = time.perf_counter()
        batch = self._queue.get()
        self._seconds += time.perf_counter() - start
        if isinstance(batch, BaseException):
            raise batch
        for _ in range(len(self._events)):
            hook, number, logs = self._events.popleft()
            hook(number, logs)
        return batch

    def _advance(self) -> None:
        if self._stopping.is_set():
            raise _Stopped
        with self._acting:
            self._collector.send()
        self._collector.receive()

    def _add_figures(self, cycle: Cycle, lags: Sequence[float]) -> None:
        super()._add_figures(cycle, lags)
        cycle.env_seconds, self._seconds = self._seconds, 0.0
        cycle.latest = {"actor_restarts": self._supervisor.restarts}

    def _deferred(self, hook: Hook) -> Hook:
        """Callbacks run on the main thread, as everywhere else."""
        return lambda number, logs: self._events.append((hook, number, logs))

    def _serve(self) -> None:
        try:
            while True:
                self._hand_over(self._play())
        except BaseException as error:
            self._hand_over(error)

    def _hand_over(self, item: tuple[str, Trajectory, float] | BaseException) -> None:
        while not self._stopping.is_set():
            with contextlib.suppress(queue.Full):
                return self._queue.put(item, timeout=0.05)
