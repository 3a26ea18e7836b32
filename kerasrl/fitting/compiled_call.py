"""Several whole cycles as one compiled function: acting, the environment, storing, normalisers and updates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.acting.tensor_collector import Figures, Streams, TensorCollector
from kerasrl.envs.tensor.simulator import Simulator
from kerasrl.fitting.parts import Parts
from kerasrl.learning.clock import Moment, Time
from kerasrl.learning.cloning import Demonstrated
from kerasrl.learning.on_device import DeviceCycle, DeviceMemory, DeviceReplayMemory, DeviceRolloutMemory, Plan
from kerasrl.learning.replays import ReplayMemory
from kerasrl.learning.rollouts import RolloutMemory
from kerasrl.learning.updates import Totals

# A call has as many cycles as stay within both, so that the bar moves and Ctrl-C is heard.
_STEPS_PER_CALL = 16_384
_UPDATES_PER_CALL = 256


class Inputs(NamedTuple):
    """What the host prepares for a call.

    Attributes:
        values: The schedules before each cycle, and after the last.
        noise: `[cycle, time, copy, width]`.
    """

    streams: Streams
    seed: Tensor
    counters: Tensor
    cycles: Tensor
    values: Tensor
    noise: Tensor
    plan: Plan
    demonstrated: Demonstrated | None


class Outputs(NamedTuple):
    """What it gets back.

    Attributes:
        cycles: How many were learned from. One more has figures if it had a fault.
        figures: With a row for each cycle.
    """

    streams: Streams
    seed: Tensor
    cycles: Tensor
    figures: Figures
    report: Tensor


class _Carry(NamedTuple):
    streams: Streams
    cycles: Tensor
    totals: Totals


class CompiledCall:
    """It stops early after a cycle with a bad value, or with a loss that is not finite.

    Attributes:
        size: The steps in a cycle.
        most: The cycles in a full call.
    """

    def __init__(self, parts: Parts, simulator: Simulator, info_keys: Sequence[str] | None) -> None:
        self._simulator, self._clock, learner = simulator, parts.clock, parts.learner
        memory, copies = parts.memory, simulator.size
        self.memory: DeviceMemory
        if isinstance(memory, RolloutMemory):
            self.memory = DeviceRolloutMemory(memory, parts, copies, parts.policy.state_value)
        else:
            assert isinstance(memory, ReplayMemory)
            self.memory = DeviceReplayMemory(memory, parts, copies, simulator.masked)
        unrolls = getattr(learner.agent, "learns_from_unrolls", False)
        self.collector = TensorCollector(parts.policy, simulator, info_keys, unrolls, isinstance(memory, ReplayMemory))
        self.size = self.memory.length * copies
        self.most = max(min(_STEPS_PER_CALL // self.size, _UPDATES_PER_CALL // self.memory.steps.most), 1)
        self._variables = self.memory.steps.variables + simulator.variables + self.memory.buffers
        self._variables = list({id(variable): variable for variable in self._variables}.values())
        self._function = backend.NestFunction(self._run, self._variables, learner.compiler.jit(), self.memory.buffers)

    def trace(self, inputs: Inputs) -> None:
        self._function.trace(self._padded(inputs))

    def __call__(self, inputs: Inputs) -> Outputs:
        """`inputs` has rows for its own cycles alone."""
        return self._function(self._padded(inputs))

    def _padded(self, inputs: Inputs) -> Inputs:
        missing = self.most - int(inputs.cycles)

        def pad(rows: np.ndarray | None) -> np.ndarray | None:
            return None if rows is None else np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])

        if not missing:
            return inputs
        return inputs._replace(values=pad(inputs.values), noise=pad(inputs.noise), plan=Plan(*map(pad, inputs.plan)))

    def _run(self, inputs: Inputs) -> Outputs:
        seeds, steps = self._simulator.seeds.state, self.memory.steps
        seeds.assign(inputs.seed)

        def moment(cycles: Tensor, updates: Tensor) -> Moment:
            start = self._clock.unpack(Time(inputs.counters, backend.gather(inputs.values, cycles)))
            return Moment(start.steps.advanced(cycles * self.size), start.updates.advanced(updates), start.values)

        def cycle(carry: _Carry, index: Tensor) -> tuple[_Carry, Nest, Tensor]:
            plan = Plan(*(None if rows is None else backend.gather(rows, index) for rows in inputs.plan))
            with self._clock.at(moment(index, carry.totals.updates)):
                streams, trajectory, returns, figures = self.collector.collect(
                    carry.streams, backend.gather(inputs.noise, index), plan.warming_up
                )
            healthy, earlier = ops.all(ops.equal(figures.fault, 0)), carry.totals.updates
            given = DeviceCycle(returns, healthy, moment(index + 1, earlier), inputs.demonstrated, earlier)
            new = self.memory.learn(trajectory, plan, given)
            totals = Totals(carry.totals.updates + new.updates, carry.totals.sums + new.sums)
            goes_on = ops.logical_and(ops.logical_and(healthy, steps.is_finite(new)), index + 1 < inputs.cycles)
            return _Carry(streams, carry.cycles + ops.cast(healthy, "int32"), totals), figures, goes_on

        first = _Carry(inputs.streams, ops.zeros((), "int32"), Totals.zeros())
        last, figures = backend.scan_while(cycle, first, self.most, self._variables)
        return Outputs(last.streams, ops.convert_to_tensor(seeds), last.cycles, figures, steps.pack(last.totals))
