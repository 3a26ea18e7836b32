"""Central inference (Espeholt et al., 2020, arXiv:1910.06591): batches of unrolls from whichever actors finish.

Actors only step environments. One thread answers all that are ready with one batched call of the policy,
and goes on doing so while the main thread trains.
"""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from kerasrl.acting.collector import Collector, Hook
from kerasrl.acting.policy import Mode
from kerasrl.envs.access import EnvCall
from kerasrl.envs.pool import ALL, Ids, Pool, TimeStep
from kerasrl.envs.supervisor import Supervisor
from kerasrl.envs.worker_pool import WorkerPool
from kerasrl.experience.segment import Final, Segment
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.loops import Cycle, LockstepLoop
from kerasrl.fitting.parts import Parts
from kerasrl.spaces.observations import Observation

# Batches that may wait for the learner. Beyond them actors wait, which bounds memory and policy lag.
_QUEUE_LENGTH = 1


class _Source(Protocol):
    """A pool, or a supervisor of its actors."""

    def send(self, ids: Ids, actions: np.ndarray) -> None: ...

    def recv(self) -> TimeStep | None: ...


class Unroller:
    """Keeps an open unroll for each environment, and packs finished ones into batches.

    Attributes:
        batches: Full batches, for the caller to take.
        calls, rows: Calls of the policy, and the actions that they chose.
    """

    def __init__(self, collector: Collector, source: _Source, shape: tuple[int, int]) -> None:
        self._collector, self._source, self._shape = collector, source, shape
        pool = collector.pool
        self._everyone = np.arange(pool.num_envs)
        self._open = Segment(collector.spec, shape[0], collector.streams, pool.masked)
        self._batch, self._filled = self._new_batch(), 0
        self._times = np.zeros(pool.num_envs, int)
        self._finals: list[list[Final]] = [[] for _ in self._everyone]
        self._due: tuple[Ids, Observation] | None = ALL, collector.frame
        self._lock = threading.Lock()
        self.batches: collections.deque[Segment] = collections.deque()
        self.calls = self.rows = 0

    def refresh(self, updates: int) -> None:
        """Takes the agent's present weights, which have had this many updates."""
        collector = self._collector
        with self._lock:
            collector.explorer.refresh(Mode.EXPLORE_WITH_LOG_PROB, collector.pool.masked, 256)
            self._version = updates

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

    def _act(self, ids: Ids, frame: Observation) -> None:
        unrolls, explorer, at = self._open, self._collector.explorer, (self._times[ids], self._everyone[ids])
        self._write(at, frame)
        with self._lock:
            action, log_prob, _ = explorer.choose(frame, ids)
            unrolls.action[at], unrolls.log_prob[at], unrolls.version[at] = action, log_prob, self._version
        self.calls, self.rows = self.calls + 1, self.rows + len(action)
        self._source.send(ids, self._collector.pool.interface.actions.to_env(action))

    def _record(self, step: TimeStep) -> None:
        collector, unrolls = self._collector, self._open
        columns = self._everyone[step.ids]
        times = self._times[columns]
        at = times, columns
        if collector.step_hooks:
            collector.report(step, unrolls.frames.at(at), collector.pool.interface.actions.to_env(unrolls.action[at]))
        collector.account(step)
        if unrolls.extras:
            collector.store_extras(step, unrolls, times)
        unrolls.reward[at], unrolls.valid[at] = step.reward, True if step.valid is None else step.valid
        unrolls.ended[at] = unrolls.terminated[at] = False
        for end in step.ends:
            t, column = int(times[end.row]), int(columns[end.row])
            unrolls.ended[t, column], unrolls.terminated[t, column] = True, end.terminated
            self._finals[column].append(Final(t, column, end.frame, end.state))
        self._times[columns] += 1
        if (full := times + 1 == self._shape[0]).any():
            self._write((times[full] + 1, columns[full]), step.frame.at(full))
            for column in columns[full].tolist():
                self._close(column)

    def _write(self, at: tuple[np.ndarray, np.ndarray], frame: Observation) -> None:
        self._open.frames.write(at, frame)
        if self._open.states is not None and (state := self._collector.explorer.state) is not None:
            self._open.states[at] = state[at[1]]

    def _close(self, column: int) -> None:
        self._batch.copy_column(self._filled, self._open, column, self._finals[column])
        self._times[column], self._finals[column] = 0, []
        self._filled += 1
        if self._filled == self._shape[1]:
            self.batches.append(self._batch)
            self._batch, self._filled = self._new_batch(), 0

    def _new_batch(self) -> Segment:
        length, width = self._shape
        return Segment(self._collector.spec, length, np.zeros(width, int), self._collector.pool.masked)


class UnrollLoop(LockstepLoop):
    """A cycle is one batch of unrolls. With actors they are collected on a thread, and otherwise in turn.

    Args:
        actor_timeout: Gives the seconds that an actor may take over a step.
    """

    keys = ("policy_lag", "inference_batch_size", "actor_restarts")

    def __init__(self, parts: Parts, pool: Pool, actor_timeout: Callable[[], float]) -> None:
        super().__init__(parts, pool)
        self._actor_timeout = actor_timeout
        self._unroller: Unroller | None = None
        self._supervisor: Supervisor | None = None
        self._thread: threading.Thread | None = None
        self._queue: queue.Queue[Segment | BaseException] = queue.Queue(_QUEUE_LENGTH)
        self._stopping = threading.Event()
        self._events: collections.deque[tuple[Hook, int, dict[str, object]]] = collections.deque()
        self._counted_calls = self._counted_rows = 0
        self.envs = self

    def count_objects(self) -> int:
        return self._collector.pool.count_objects()

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return (self._supervisor or self._collector.pool).run_calls(calls)

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        pool = self._collector.pool
        if self._memory.segment_shape(pool.num_envs) != self._shape or self._masking.wanted != pool.use_masks:
            raise ValueError(
                "`unroll_length`, `rollout_steps` and `use_action_mask` cannot change while unrolls are open. "
                "Set them between two calls of `fit`."
            )
        unroller = self._unroller = self._unroller or self._start()
        batch, seconds = self._receive(unroller) if self._supervisor else self._pump(unroller)
        unroller = self._unroller
        totals = {"policy_lag": (self._clock.updates - float(batch.version.mean()), 1)}
        calls, rows = unroller.calls - self._counted_calls, unroller.rows - self._counted_rows
        if calls > 0:
            totals["inference_batch_size"] = (rows / calls, 1)
            self._counted_calls, self._counted_rows = self._counted_calls + calls, self._counted_rows + rows
        cycle = self._learn(batch, seconds, interrupts)
        cycle.totals, cycle.latest = totals, {"actor_restarts": self._supervisor.restarts if self._supervisor else 0}
        return cycle

    def close(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def _pump(self, unroller: Unroller) -> tuple[Segment, float]:
        """The next batch from environments in this process, and the seconds that they took."""
        collector = self._collector
        collector.pool.follow_edits()
        unroller.refresh(self._clock.updates)
        while not unroller.batches:
            if collector.pool.was_disturbed():
                # A callback has used our environments, so the open unrolls cannot go on.
                collector.restart()
                unroller = self._unroller = self._start()
                self._counted_calls = self._counted_rows = 0
            unroller.pump()
        seconds, collector.env_seconds = collector.env_seconds, 0.0
        return unroller.batches.popleft(), seconds

    def _receive(self, unroller: Unroller) -> tuple[Segment, float]:
        """The next batch from the thread, and the seconds spent waiting for it."""
        assert self._supervisor is not None
        self._supervisor.timeout = self._actor_timeout()
        unroller.refresh(self._clock.updates)
        start = time.perf_counter()
        batch = self._queue.get()
        seconds = time.perf_counter() - start
        if isinstance(batch, BaseException):
            raise batch
        for _ in range(len(self._events)):
            hook, number, logs = self._events.popleft()
            hook(number, logs)
        return batch, seconds

    def _start(self) -> Unroller:
        collector, pool = self._collector, self._collector.pool
        if isinstance(pool, WorkerPool):
            # The thread draws from a stream of its own, so that a checkpoint never sees one half advanced.
            collector.explorer.rng = rng = np.random.default_rng(self._clock.rng.integers(2**62))
            self._supervisor = Supervisor(pool, self._actor_timeout(), rng)
            for hooks in (collector.step_hooks, collector.episode_hooks):
                hooks[:] = map(self._deferred, hooks)
        unroller = Unroller(collector, self._supervisor or pool, self._shape)
        unroller.refresh(self._clock.updates)
        if self._supervisor:
            self._thread = threading.Thread(target=self._serve, args=[unroller], name="kerasrl-inference", daemon=True)
            self._thread.start()
        return unroller

    def _deferred(self, hook: Hook) -> Hook:
        """Callbacks run on the main thread, as everywhere else."""
        return lambda number, logs: self._events.append((hook, number, logs))

    def _serve(self, unroller: Unroller) -> None:
        try:
            while not self._stopping.is_set():
                unroller.pump()
                while unroller.batches:
                    self._hand_over(unroller.batches.popleft())
        except BaseException as error:
            self._hand_over(error)

    def _hand_over(self, item: Segment | BaseException) -> None:
        while not self._stopping.is_set():
            with contextlib.suppress(queue.Full):
                return self._queue.put(item, timeout=0.05)
