"""The two memories' work inside a compiled cycle. The host plans each cycle, and draws its random numbers."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.learning.clock import Moment
from kerasrl.learning.device_replay import DeviceReplay, Steps
from kerasrl.learning.learner import Learner
from kerasrl.learning.merging import see_observations, see_returns
from kerasrl.learning.minibatches import Rollout
from kerasrl.learning.replays import ReplayMemory
from kerasrl.learning.rollouts import RolloutMemory
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.updates import Totals, TrainSteps
from kerasrl.spaces.observations import Observation


class Played(NamedTuple):
    """A cycle's steps as `[time, copy]`. `frames` and `states` have one more row, and the `next_` ones precede resets.

    Attributes:
        discounted: Each episode's discounted return so far.
    """

    frames: Observation
    next_frames: Observation
    action: Tensor
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    extras: Mapping[str, Tensor]
    states: Tensor | None
    next_states: Tensor | None
    log_prob: Tensor | None
    discounted: Tensor


class Plan(NamedTuple):
    """A row for each cycle of a call.

    Attributes:
        draws: Positions in the replay, or permutations of the rollout, or None if one batch holds all of it.
        position: Where in the replay the cycle's steps go.
    """

    warming_up: Tensor
    updates: Tensor
    draws: Tensor
    position: Tensor


class DeviceMemory(Protocol):
    """A `Memory` as a compiled cycle uses it.

    Attributes:
        length: The steps of each copy in a cycle.
        buffers: Large variables, which `learn` changes in place.
    """

    length: int
    steps: TrainSteps
    buffers: list[keras.Variable]

    def plan(self, cycles: int, rng: np.random.Generator) -> Plan:
        """For so many cycles from now."""

    def learn(self, played: Played, plan: Plan, moment: Moment, healthy: Tensor) -> Totals:
        """On tensors, with one row of a plan. Steps that are not `healthy` change nothing."""

    def commit(self, cycles: int) -> None:
        """Takes note that the first cycles of the last plan have run."""
        return

    def close(self) -> None:
        """Hands all that it holds back to the host."""
        return


class DeviceReplayMemory(DeviceMemory):
    def __init__(self, memory: ReplayMemory, learner: Learner, scaling: Scaling, copies: int, masked: bool) -> None:
        self._memory, self._scaling, self._clock = memory, scaling, learner.clock
        self._settings = settings = memory.hooks.settings()
        self.length = memory.segment_shape(copies)[0]
        self._size = self.length * copies
        self.steps = TrainSteps(learner, math.ceil(self._size * settings.updates_per_step), may_skip=True)
        self._replay = DeviceReplay(memory.store, copies, masked)
        self.buffers = self._replay.variables

    def plan(self, cycles: int, rng: np.random.Generator) -> Plan:
        self._replay.attach()
        store, settings, cycle = self._memory.store, self._settings, np.arange(cycles)
        before = store.added + self._size * cycle
        lived = np.maximum(self._clock.steps + self._size * cycle, np.minimum(before, store.capacity))
        past_warmup = np.clip(before + self._size - settings.warmup_steps, 0, self._size)
        self._owed = self._memory.updates_due + np.cumsum(past_warmup) * settings.updates_per_step
        self._paid = np.floor(self._owed + 1e-9)
        # A changed rate can leave more due than a cycle was compiled for.
        self._paid = np.minimum(self._paid, self.steps.most * (cycle + 1))
        held = np.minimum(before + self._size, store.capacity)[:, None, None]
        draws = rng.random((cycles, self.steps.most, settings.batch_size)) * held
        updates, position = np.diff(self._paid, prepend=0), before % store.capacity
        return Plan(lived < self._memory.random_steps(), *(x.astype(np.int32) for x in (updates, draws, position)))

    def learn(self, played: Played, plan: Plan, moment: Moment, healthy: Tensor) -> Totals:
        acted_on = played.frames.at(slice(None, -1))
        see_returns(self._scaling, played.discounted, healthy)
        see_observations(self._scaling, acted_on, healthy)
        steps = Steps(acted_on, played.next_frames, played.action, played.reward, played.terminated, played.extras)
        self._replay.write(steps, played.ended, plan.position, healthy)
        gather = self._replay.reader(plan.position + self._size, self._settings.gamma, self._settings.n_step)
        count = ops.where(healthy, plan.updates, 0)
        return self.steps.run(lambda index: self._memory.batch(gather(plan.draws[index])), count, moment)[0]

    def commit(self, cycles: int) -> None:
        if cycles:
            self._memory.updates_due = float(self._owed[cycles - 1] - self._paid[cycles - 1])
            self._replay.ahead += cycles * self._size

    def close(self) -> None:
        self._replay.detach()


class DeviceRolloutMemory(DeviceMemory):
    """Turns each cycle into a rollout, and learns from that as the host would.

    Args:
        state_value: Of a frame and a state, on tensors.
    """

    def __init__(
        self,
        memory: RolloutMemory,
        learner: Learner,
        scaling: Scaling,
        copies: int,
        state_value: Callable[[Observation, Tensor | None], Tensor],
    ) -> None:
        self._learner, self._scaling, self._state_value = learner, scaling, state_value
        self._unroll_length, width = memory.segment_shape(copies)
        # A batch of unrolls has the same number from each copy.
        self._unrolls = -(-width // copies)
        self.length, self.buffers = self._unroll_length * self._unrolls, []
        self._minibatches = memory.minibatches((self._unroll_length, self._unrolls * copies))
        self.steps = TrainSteps(learner, self._minibatches.count)

    def plan(self, cycles: int, rng: np.random.Generator) -> Plan:
        batches, draws = self._minibatches, None
        if batches.splits > 1:
            ordered = np.broadcast_to(
                np.arange(batches.samples, dtype=np.int32), (cycles, batches.passes, batches.samples)
            )
            draws = rng.permuted(ordered, axis=-1)
        return Plan(np.zeros(cycles, bool), np.full(cycles, batches.count, np.int32), draws, np.zeros(cycles, np.int32))

    def learn(self, played: Played, plan: Plan, moment: Moment, healthy: Tensor) -> Totals:
        def learn(_: Nest) -> tuple[Tensor, Totals]:
            see_returns(self._scaling, played.discounted)
            with self._learner.clock.at(moment):
                batch_at = self._minibatches(self._rollout(played), plan.draws)
            totals = self.steps.run(batch_at, plan.updates, moment)[0]
            # Only now, so that the rollout was learned from as it was acted on.
            see_observations(self._scaling, played.frames.at(slice(None, -1)))
            return ops.convert_to_tensor(False), totals

        # A loop of one turn or none, since a branch would be traced twice on JAX.
        return backend.loop(lambda carry: carry[0], learn, (healthy, Totals.zeros()), self._learner.variables())[1]

    def _rollout(self, played: Played) -> Rollout:
        rollout = Rollout(
            frames=played.frames,
            next_frames=played.next_frames,
            action=played.action,
            reward=played.reward,
            terminated=played.terminated,
            ended=played.ended,
            valid=ops.ones_like(played.ended),
            truncation_value=self._truncation_values(played),
            extras=played.extras,
            states=played.states,
            log_prob=played.log_prob,
        )
        return rollout if self._unrolls == 1 else keras.tree.map_structure(self._side_by_side, rollout)

    def _truncation_values(self, played: Played) -> Tensor:
        truncated = ops.logical_and(played.ended, ops.logical_not(played.terminated))

        def values() -> Tensor:
            rows = (played.next_frames, played.next_states)
            frame, state = keras.tree.map_structure(
                lambda x: x if x is None else ops.reshape(x, (-1, *x.shape[2:])), rows
            )
            return ops.where(truncated, ops.reshape(self._state_value(frame, state), truncated.shape), 0.0)

        return backend.branch(
            ops.any(truncated), values, ops.zeros_like(played.reward), self._learner.hooks.variables()
        )

    def _side_by_side(self, steps: Tensor | None) -> Tensor | None:
        """Each copy's consecutive unrolls as columns. Of frames and states, each unroll gets one more row."""
        if steps is None:
            return None
        rows = self._unroll_length + steps.shape[0] - self.length
        starts = range(0, self.length, self._unroll_length)
        return ops.concatenate([steps[start : start + rows] for start in starts], axis=1)
