"""The two memories' work inside a compiled cycle. The host plans each cycle, and draws its random numbers."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Nest, Tensor
from kerasrl.experience import batches
from kerasrl.experience.batches import Horizon
from kerasrl.experience.trajectory import Trajectory
from kerasrl.learning.clock import Moment
from kerasrl.learning.cloning import Demonstrated
from kerasrl.learning.device_storage import DeviceStorage
from kerasrl.learning.merging import see_observations, see_returns
from kerasrl.learning.minibatches import Rollout
from kerasrl.learning.replays import ReplayMemory
from kerasrl.learning.rollouts import RolloutMemory
from kerasrl.learning.unrolling import merge_axes
from kerasrl.learning.updates import Totals, Training, TrainSteps
from kerasrl.spaces.observations import Observation


class Plan(NamedTuple):
    """A row for each cycle of a call. What does not apply is None.

    Attributes:
        draws: Permutations of the rollout, or slots of the replay, or else fractions of the sum of its priorities.
        position, held: Where in the replay the cycle's steps go, and how many it then holds.
        offsets: How far before each slot its window starts.
        exponents: A prioritised replay's `alpha` and `beta`.
    """

    warming_up: Tensor
    updates: Tensor
    draws: Tensor
    position: Tensor = None
    held: Tensor = None
    offsets: Tensor = None
    exponents: Tensor = None


class DeviceCycle(NamedTuple):
    """What a cycle learns from, besides its trajectory and its row of the plan.

    Attributes:
        returns: Each episode's discounted return so far.
        healthy: False if a step had a bad value. Then nothing changes.
        earlier: The updates that the call has run before this cycle.
    """

    returns: Tensor
    healthy: Tensor
    moment: Moment
    demonstrated: Demonstrated | None
    earlier: Tensor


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

    def learn(self, trajectory: Trajectory, plan: Plan, cycle: DeviceCycle) -> Totals:
        """On tensors, with one row of a plan."""

    def commit(self, cycles: int) -> None:
        """Takes note that the first cycles of the last plan have run."""
        return

    def close(self) -> None:
        """Hands all that it holds back to the host."""
        return


class DeviceReplayMemory(DeviceMemory):
    def __init__(self, memory: ReplayMemory, training: Training, copies: int, masked: bool) -> None:
        self._memory, self._agent = memory, memory.agent
        self._scaling, self._clock = training.scaling, training.learner.clock
        self.length = memory.cycle_shape(copies)[0]
        self._size = self.length * copies
        self.steps = memory.train_steps(math.ceil(self._size * self._agent.updates_per_step), may_skip=True)
        self._storage = DeviceStorage(memory.storage, copies, masked)
        self.buffers = self._storage.variables

    def plan(self, cycles: int, rng: np.random.Generator) -> Plan:
        self._storage.attach()
        memory, host, cycle = self._memory, self._memory.storage, np.arange(cycles)
        before = host.added + self._size * cycle
        lived = np.maximum(self._clock.steps + self._size * cycle, np.minimum(before, host.capacity))
        past_warmup = np.clip(before + self._size - self._agent.warmup_steps, 0, self._size)
        self._owed = memory.updates_due + np.cumsum(past_warmup) * self._agent.updates_per_step
        # A changed rate can leave more due than a cycle was compiled for.
        self._paid = np.minimum(np.floor(self._owed + 1e-9), self.steps.most * (cycle + 1))
        held = np.minimum(before + self._size, host.capacity)
        numbers = rng.random((cycles, 2 if memory.window else 1, self.steps.most, memory.draws))
        return Plan(
            warming_up=lived < memory.random_steps(),
            updates=np.diff(self._paid, prepend=0).astype(np.int32),
            draws=np.float32(numbers[:, 0]) if host.prioritized else np.int32(numbers[:, 0] * held[:, None, None]),
            position=np.int32(before % host.capacity),
            held=np.int32(held),
            offsets=np.int32(numbers[:, 1] * memory.window.length) if memory.window else None,
            exponents=np.tile(np.array([memory.replay.alpha, memory.replay.beta], "f"), (cycles, 1))
            if host.prioritized
            else None,
        )

    def learn(self, trajectory: Trajectory, plan: Plan, cycle: DeviceCycle) -> Totals:
        memory, storage = self._memory, self._storage
        horizon = Horizon(backend.as_argument(self._agent.gamma), self._agent.n_step)
        see_returns(self._scaling, cycle.returns, cycle.healthy)
        see_observations(self._scaling, trajectory.observation, cycle.healthy)
        storage.write(trajectory, plan.position, cycle.healthy)
        slots, weights = plan.draws, None
        if plan.exponents is not None:
            drawn = storage.priorities.draw(ops.reshape(plan.draws, (-1,)), plan.held, plan.exponents[1])
            slots, weights = (ops.reshape(each, plan.draws.shape) for each in drawn)

        def batch_at(index: Tensor) -> Batch:
            weight, offsets = (None if rows is None else rows[index] for rows in (weights, plan.offsets))
            return memory.batch(batches.sample(storage, slots[index], weight, horizon, memory.window, offsets))

        count = ops.where(cycle.healthy, plan.updates, 0)
        totals, errors = self.steps.run(batch_at, count, cycle.moment, cycle.demonstrated, cycle.earlier)
        memory.require_recall()
        if errors is not None:
            used = ops.reshape(slots, (-1,))
            if memory.window is not None:
                used = batches.sample(
                    storage, used, None, horizon, memory.window, ops.reshape(plan.offsets, (-1,))
                ).slots
            storage.priorities.update(ops.reshape(used, (-1,)), errors, plan.exponents[0])
        return totals

    def commit(self, cycles: int) -> None:
        if cycles:
            self._memory.updates_due = float(self._owed[cycles - 1] - self._paid[cycles - 1])
            self._storage.ahead += cycles * self._size

    def close(self) -> None:
        self._storage.detach()


class DeviceRolloutMemory(DeviceMemory):
    """Learns from each cycle as the host would.

    Args:
        state_value: Of an observation and a state, on tensors.
    """

    def __init__(
        self,
        memory: RolloutMemory,
        training: Training,
        copies: int,
        state_value: Callable[[Observation, Tensor | None], Tensor],
    ) -> None:
        self._learner, self._scaling, self._state_value = training.learner, training.scaling, state_value
        length, width = memory.cycle_shape(copies)
        # A batch of unrolls has the same number from each copy.
        self._unrolls = -(-width // copies)
        self.length, self.buffers = length * self._unrolls, []
        self._minibatches = memory.minibatches((length, self._unrolls * copies), length)
        self.steps = TrainSteps(training, self._minibatches.count)

    def plan(self, cycles: int, rng: np.random.Generator) -> Plan:
        minibatches, draws = self._minibatches, None
        if minibatches.splits > 1:
            ordered = np.arange(minibatches.samples, dtype=np.int32)
            draws = rng.permuted(np.broadcast_to(ordered, (cycles, minibatches.passes, len(ordered))), axis=-1)
        return Plan(np.zeros(cycles, bool), np.full(cycles, minibatches.count, np.int32), draws)

    def learn(self, trajectory: Trajectory, plan: Plan, cycle: DeviceCycle) -> Totals:
        def learn(*_: Nest) -> tuple[Tensor, Totals]:
            see_returns(self._scaling, cycle.returns)
            with self._learner.clock.at(cycle.moment):
                steps = trajectory if self._unrolls == 1 else trajectory.map(self._side_by_side)
                batch_at = self._minibatches(Rollout(steps, self._truncation_values(steps), plan.draws))
            totals = self.steps.run(batch_at, plan.updates, cycle.moment, cycle.demonstrated, cycle.earlier)[0]
            # Only now, so that the rollout was learned from as it was acted on.
            see_observations(self._scaling, trajectory.observation)
            return ops.convert_to_tensor(False), totals

        # A loop of one turn or none, since a branch would be traced twice on JAX.
        return backend.loop(lambda goes_on, _: goes_on, learn, (cycle.healthy, Totals.zeros()), self.steps.variables)[1]

    def _truncation_values(self, steps: Trajectory) -> Tensor:
        truncated = ops.logical_and(steps.ended, ops.logical_not(steps.terminated))

        def values() -> Tensor:
            rows = steps.map(merge_axes)
            found = self._state_value(rows.next_observation, rows.next_state)
            return ops.where(truncated, ops.reshape(found, truncated.shape), 0.0)

        return backend.branch(ops.any(truncated), values, ops.zeros_like(steps.reward), self._learner.agent.variables)

    def _side_by_side(self, steps: Tensor) -> Tensor:
        """Each copy's consecutive unrolls as columns."""
        return ops.concatenate(ops.split(steps, self._unrolls), axis=1)
