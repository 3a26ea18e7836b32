"""Central inference (Espeholt et al., 2020, arXiv:1910.06591): batches of unrolls from whichever actors finish.

Actors only step environments. One thread answers all that are ready with one batched call of the policy,
and goes on doing so while the main thread trains.
"""

import collections
import contextlib
import queue
import threading
import time
from typing import Any

import keras
import numpy as np

from kerasrl.envs.actors import ActorPool
from kerasrl.envs.interface import Frame
from kerasrl.envs.pool import ALL, Ids, Pool, Step
from kerasrl.envs.supervisor import Supervisor
from kerasrl.memory.segment import Final, Segment
from kerasrl.training.collector import Collector, Hook
from kerasrl.training.cycles import Cycles

# Batches that may wait for the learner. Beyond them actors wait, which bounds memory and policy lag.
_QUEUE_LENGTH = 1


class Unroller:
    """Keeps an open unroll for each environment, and packs finished ones into batches.

    Attributes:
        batches: Full batches, for the caller to take.
        calls, rows: Calls of the policy, and the actions that they chose.
    """

    def __init__(self, collector: Collector, source: Any, shape: tuple[int, int]) -> None:
        self._collector, self._source, self._shape = collector, source, shape
        pool = collector.pool
        self._everyone = np.arange(pool.num_envs)
        self._open, self._batch, self._filled = self._segment(pool.num_envs), self._segment(shape[1]), 0
        self._times = np.zeros(pool.num_envs, int)
        self._finals: list[list[Final]] = [[] for _ in self._everyone]
        self._due: tuple[Ids, Frame] | None = ALL, collector.frame
        self._lock = threading.Lock()
        self.batches: collections.deque[Segment] = collections.deque()
        self.calls = self.rows = 0

    def refresh(self) -> None:
        """Takes the agent's present weights."""
        collector = self._collector
        with self._lock:
            collector.explorer.refresh("sample_with_log_prob", collector.pool.masked, 256)
            self._version = collector.agent._state.updates

    def pump(self) -> None:
        """Answers the environments that wait, and takes in those that have stepped."""
        with self._collector.blame():
            if self._due is not None:
                self._act(*self._due)
            start = time.perf_counter()
            step = self._source.recv()
            self._collector.env_seconds += time.perf_counter() - start
            self._due = None if step is None else (step.ids, step.frame)
            if step is not None:
                self._record(step)

    def _act(self, ids: Ids, frame: Frame) -> None:
        unrolls, explorer, at = self._open, self._collector.explorer, (self._times[ids], self._everyone[ids])
        self._write(at, frame)
        with self._lock:
            unrolls.action[at] = action = explorer.choose(frame, ids)
            unrolls.log_prob[at], unrolls.version[at] = explorer.log_prob, self._version
        self.calls, self.rows = self.calls + 1, self.rows + len(action)
        self._source.send(ids, self._collector.pool.interface.to_env(action))

    def _record(self, step: Step) -> None:
        collector, unrolls = self._collector, self._open
        columns = self._everyone[step.ids]
        times = self._times[columns]
        at = times, columns
        reported: Any = (None, None)
        if collector.step_hooks:
            reported = [array[at] for array in unrolls.frames], collector.pool.interface.to_env(unrolls.action[at])
        collector.account(step, *reported)
        unrolls.reward[at], unrolls.valid[at] = step.reward, True if step.valid is None else step.valid
        unrolls.ended[at] = unrolls.terminated[at] = False
        for end in step.ends:
            t, column = int(times[end.row]), int(columns[end.row])
            unrolls.ended[t, column], unrolls.terminated[t, column] = True, end.terminated
            self._finals[column].append(Final(t, column, end.frame, end.state))
        self._times[columns] += 1
        if (full := times + 1 == self._shape[0]).any():
            self._write((times[full] + 1, columns[full]), [array[full] for array in step.frame])
            for column in columns[full].tolist():
                self._close(column)

    def _write(self, at: tuple[np.ndarray, np.ndarray], frame: Frame) -> None:
        for array, value in zip(self._open.frames, frame):
            array[at] = value
        if self._open.states is not None and (state := self._collector.explorer.state) is not None:
            self._open.states[at] = state[at[1]]

    def _close(self, column: int) -> None:
        self._batch.copy_column(self._filled, self._open, column, self._finals[column])
        self._times[column], self._finals[column] = 0, []
        self._filled += 1
        if self._filled == self._shape[1]:
            self.batches.append(self._batch)
            self._batch, self._filled = self._segment(self._shape[1]), 0

    def _segment(self, width: int) -> Segment:
        pool = self._collector.pool
        return Segment(pool.interface, self._shape[0], width, pool.masked, self._collector.agent._state_size)


class UnrollCycles(Cycles):
    """A cycle is one batch of unrolls. With actors they are collected on a thread, and otherwise in turn."""

    keys = ("policy_lag", "inference_batch_size", "actor_restarts")

    def __init__(self, agent: keras.Model, pool: Pool) -> None:
        super().__init__(agent, pool)
        self._unroller: Unroller = None  # type: ignore[assignment]
        self._supervisor: Supervisor | None = None
        self._thread: threading.Thread | None = None
        self._queue: queue.Queue[Segment | BaseException] = queue.Queue(_QUEUE_LENGTH)
        self._stopping = threading.Event()
        self._events: collections.deque[tuple[Hook, int, dict[str, Any]]] = collections.deque()
        self._counted = 0, 0

    def collect(self) -> tuple[Segment, float]:
        if self._unroller is None:
            self._start()
        self._unroller.refresh()
        if self._thread is None:
            while not self._unroller.batches:
                self._unroller.pump()
            seconds, self.collector.env_seconds = self.collector.env_seconds, 0.0
            return self._unroller.batches.popleft(), seconds
        start = time.perf_counter()
        batch = self._queue.get()
        seconds = time.perf_counter() - start
        if isinstance(batch, BaseException):
            raise batch
        for _ in range(len(self._events)):
            hook, *arguments = self._events.popleft()
            hook(*arguments)  # type: ignore[arg-type]
        return batch, seconds

    def figures(self, segment: Segment) -> tuple[dict[str, float], dict[str, float]]:
        calls, rows = self._unroller.calls, self._unroller.rows
        means = {"policy_lag": self.agent._state.updates - float(segment.version.mean())}
        if calls > self._counted[0]:
            means["inference_batch_size"] = (rows - self._counted[1]) / (calls - self._counted[0])
            self._counted = calls, rows
        return means, {"actor_restarts": self._supervisor.restarts if self._supervisor else 0}

    def close(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def _start(self) -> None:
        collector, pool = self.collector, self.collector.pool
        if isinstance(pool, ActorPool):
            # The thread draws from a stream of its own, so that a checkpoint never sees one half advanced.
            collector.explorer.rng = rng = np.random.default_rng(self.agent._state.rng.integers(2**62))
            self._supervisor = Supervisor(pool, self.agent.actor_timeout, rng)
            for hooks in (collector.step_hooks, collector.episode_hooks):
                hooks[:] = map(self._deferred, hooks)
        self._unroller = Unroller(collector, self._supervisor or pool, self.shape)
        if self._supervisor:
            self._unroller.refresh()
            self._thread = threading.Thread(target=self._serve, name="kerasrl-inference", daemon=True)
            self._thread.start()

    def _deferred(self, hook: Hook) -> Hook:
        """Callbacks run on the main thread, as everywhere else."""
        return lambda number, logs: self._events.append((hook, number, logs))

    def _serve(self) -> None:
        try:
            while not self._stopping.is_set():
                self._unroller.pump()
                while self._unroller.batches:
                    self._hand_over(self._unroller.batches.popleft())
        except BaseException as error:
            self._hand_over(error)

    def _hand_over(self, item: Segment | BaseException) -> None:
        while not self._stopping.is_set():
            with contextlib.suppress(queue.Full):
                return self._queue.put(item, timeout=0.05)
