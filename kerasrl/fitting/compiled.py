"""The loop for a `TensorEnv`. The host only plans each compiled call, and reads its results."""

import gc
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras.callbacks import Callback

from kerasrl.acting.collector import Episode
from kerasrl.acting.tensor_collector import Figures, Streams
from kerasrl.envs.infos import Tally, of_every_step
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.fitting.compiled_call import CompiledCall, Inputs
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.logs import warn_of_missing
from kerasrl.fitting.loops import UNROLL_KEYS, Cycle, Listeners, Loop
from kerasrl.fitting.parts import ALONE, Parts
from kerasrl.learning.replays import ReplayMemory
from kerasrl.spaces.observations import BadValue

# Numbers in a replay. A full collection of garbage takes a quarter of a second.
_WORTH_COLLECTING = 10_000_000


def obstacle(parts: Parts, copies: int, callbacks: Sequence[Callback]) -> str | None:
    """Why the environment cannot be compiled into this run's loop, if it cannot."""
    compiler, memory = parts.learner.compiler, parts.memory
    for callback in callbacks:
        if hasattr(callback, "on_env_step"):
            return f"{type(callback).__name__} has `on_env_step`"
    if compiler.run_eagerly:
        return "`run_eagerly` is on"
    if compiler.devices.distributed:
        return "the agent is in a `tf.distribute` strategy"
    if compiler.jit() == "convolutions":
        return "convolutions on a CPU are quicker outside a compiled loop"
    if not isinstance(memory, ReplayMemory):
        return None
    if memory.replay.hindsight is not None:
        return "goals are replaced on the host"
    if parts.spec.sets:
        return "a replay holds sets on the host"
    if memory.samples_itself or type(memory.replay).sample is not ReplayBuffer.sample:
        return "your own sampling runs on the host"
    if np.prod(memory.cycle_shape(copies)) > memory.storage.capacity:
        return "one cycle has more steps than the replay holds"
    return None


class CompiledLoop(Loop):
    """Keeps the episodes between calls, so that they survive when the agent compiles again.

    Args:
        info_keys: The entries of infos that will be read, or None for all.
    """

    def __init__(self, parts: Parts, pool: TensorPool, info_keys: Sequence[str] | None, unrolls: bool) -> None:
        self._parts, self._pool, self._info_keys = parts, pool, info_keys
        self._clock, self._compiler = parts.clock, parts.learner.compiler
        self.keys, self.envs = UNROLL_KEYS if unrolls else (), pool
        self._listeners = Listeners([], [], {}, watch_batches=False)
        self._latest: CompiledCall | None = None
        self._streams: Streams | None = None
        self._starts_epoch = True
        pool.use_masks = parts.masking.wanted
        self._start_episodes()
        parts.adopt_masks(pool.masked)
        self.size = self._call().size

    def trace(self) -> list[str] | None:
        call = self._call()
        if call.memory.steps.names is None:
            rng = np.random.default_rng(0)
            call.trace(self._inputs(call, 1, rng, rng))
        return call.memory.steps.names

    def begin(self, listeners: Listeners, restored: bool) -> None:
        if restored:
            self._start_episodes()
        self._listeners = listeners
        self._tallies = [Tally(listeners.info_keys) for _ in range(self._pool.num_envs)]
        self._parts.memory.cut()

    def cycle(self, interrupts: Interrupts, left: int) -> Cycle:
        """Several cycles, unless a callback wants to run between them."""
        if self._parts.masking.wanted != self._pool.use_masks:
            raise ValueError("`use_action_mask` cannot change during `fit`. Set it between two calls.")
        with self._compiler.lock:
            self._pool.follow_edits(retrace=self._starts_epoch)
            call, clock = self._call(), self._clock
            watched = self._listeners.watch_batches or self._listeners.episode_hooks
            cycles = 1 if watched else min(max(-(-left // call.size), 1), call.most)
            interrupts.held = True
            outputs = call(self._inputs(call, cycles, self._noise_rng, self._sampling_rng))
            done, first_episode = int(outputs.cycles), clock.episodes
            figures = keras.tree.map_structure(lambda rows: rows[:done], outputs.figures)
            call.memory.commit(done)
            clock.steps += done * call.size
            self._starts_epoch = done * call.size >= left
            clock.episodes += int(np.count_nonzero(figures.length))
            report = call.memory.steps.unpack(outputs.report)
            self._streams, self._seed = outputs.streams, outputs.seed
            interrupts.release()
        if done < cycles and outputs.figures.fault[done].any():
            raise self._explain(call, outputs.figures.fault[done])
        self._parts.scaling.warn_of_large_values(outputs.streams.episodes.observation, figures.reward)
        self._tell_episode_hooks(figures, first_episode)
        reports = {ALONE: report} if outputs.report[0] else {}
        cycle = Cycle(done * call.size, reports, float(figures.reward.sum(dtype=np.float64)))
        cycle.totals = self._episode_totals(figures)
        # With nothing to wait for, nothing lags or is replaced.
        cycle.latest = dict(zip(self.keys, (0.0, float(self._pool.num_envs), 0)))
        return cycle

    def close(self) -> None:
        with self._compiler.lock:
            self._drop_call()

    def _drop_call(self) -> None:
        self._compiler.functions.pop(CompiledCall, None)
        if self._latest is not None:
            self._latest.memory.close()
            held, self._latest = sum(math.prod(each.shape) for each in self._latest.memory.buffers), None
            if held > _WORTH_COLLECTING:
                # Traced functions refer to themselves, and would hold the device's replay until Python next looks.
                gc.collect()

    def _start_episodes(self) -> None:
        seeds = self._clock.rng.integers(2**30, size=3).tolist()
        # A stream for each use, so that the draws do not depend on how many cycles share a call.
        self._noise_rng, self._sampling_rng = np.random.default_rng(seeds[1]), np.random.default_rng(seeds[2])
        try:
            self._pool.reset(seeds[0])
        except BadValue as error:
            raise ValueError(f"Environment {error.row} returned {error.what} as it started. {error.fix}") from error
        self._streams = None
        self._seed = self._pool.running.seed

    def _call(self) -> CompiledCall:
        """One serves for as long as neither the agent nor the environment changes."""
        pool, compiler = self._pool, self._compiler
        with compiler.lock:
            made_from = (pool.simulator, self._parts.policy.agent.noise_correlation(), self._parts.regularizer.cloning)
            # An agent that changes clears its compiler's functions.
            if self._latest is None or compiler.functions.get(CompiledCall) != made_from:
                self._drop_call()
                self._latest = CompiledCall(self._parts, pool.simulator, self._info_keys)
                compiler.functions[CompiledCall] = made_from
            return self._latest

    def _inputs(
        self, call: CompiledCall, cycles: int, noise: np.random.Generator, sampling: np.random.Generator
    ) -> Inputs:
        clock, pool = self._clock, self._pool
        return Inputs(
            streams=self._streams or call.collector.start(pool.running.episodes),
            seed=self._seed,
            counters=clock.now().counters,
            cycles=np.array(cycles, np.int32),
            values=clock.values_at(clock.steps + call.size * np.arange(cycles + 1)),
            noise=pool.spec.actions.noise(noise, (cycles, call.memory.length, pool.num_envs)),
            plan=call.memory.plan(cycles, sampling),
            demonstrated=self._parts.regularizer.upcoming(call.most * call.memory.steps.most),
        )

    def _explain(self, call: CompiledCall, faults: np.ndarray) -> ValueError:
        position = int(np.flatnonzero(faults)[0])
        what, fix = call.collector.faults[faults.item(position) - 1]
        return ValueError(
            f"Environment {position % faults.shape[1]} returned {what} at step {self._clock.steps + position + 1:,}. "
            f"Nothing from that cycle was stored or learned from, and the agent can still be saved. {fix}"
        )

    def _episode_totals(self, figures: Figures) -> dict[str, tuple[float, int]]:
        ended, info_keys = figures.length > 0, self._listeners.info_keys
        count, given = int(np.count_nonzero(ended)), {}
        for key in info_keys:
            if key not in figures.info:
                warn_of_missing(key)
            elif figures.info[key].size != ended.size:
                raise ValueError(f'Expected info["{key}"], from `info_keys`, to be one number for each copy.')
            else:
                given[key] = figures.info[key].reshape(ended.shape)
        columns = {"episode_return": figures.total, "episode_length": figures.length, **given}
        totals = {key: float(values[ended].sum(dtype=np.float64)) for key, values in columns.items()}
        if running := {key: given[key] for key in of_every_step(info_keys) if key in given}:
            totals |= self._tally(running, ended)
        return {key: (total, count) for key, total in totals.items()} if count else {}

    def _tally(self, columns: Mapping[str, np.ndarray], ended: np.ndarray) -> dict[str, float]:
        """Follows each copy's episodes through a call's steps. Returns the sums of the figures of those that ended."""
        totals = dict.fromkeys(columns, 0.0)
        for copy, tally in enumerate(self._tallies):
            ends = np.flatnonzero(ended[..., copy]) + 1
            pieces = {key: np.split(values[..., copy].ravel(), ends) for key, values in columns.items()}
            for number in range(len(ends) + 1):
                for key in columns:
                    tally.add_steps(key, pieces[key][number])
                if number < len(ends):
                    totals = {key: totals[key] + figure for key, figure in tally.figures(None).items()}
                    tally = self._tallies[copy] = Tally(self._listeners.info_keys)
        return totals

    def _tell_episode_hooks(self, figures: Figures, first: int) -> None:
        ends = np.argwhere(figures.length).tolist() if self._listeners.episode_hooks else []
        for number, at in enumerate(map(tuple, ends), first):
            info = {key: values[at] for key, values in figures.info.items()}
            episode = Episode(float(figures.total[at]), int(figures.length[at]), at[-1], info)
            for hook in self._listeners.episode_hooks:
                hook(number, episode.logs())
