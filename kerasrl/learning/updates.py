"""A cycle's calls of `train_step`, compiled as one."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.learning.clock import Moment, Time
from kerasrl.learning.cloning import CloningRegularizer, Demonstrated
from kerasrl.learning.compiler import Made
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.scaling import Scaling
from kerasrl.networks.states import StateLayout
from kerasrl.spaces.spec import Spec

# The loop must be traced before the logs' names are known, so it carries this many sums.
_MAX_LOGS = 64

Inputs = TypeVar("Inputs")
# From a batch's number to its `data`.
BatchAt = Callable[[Tensor], Batch]


@dataclass(frozen=True)
class Training:
    """The parts of a built agent that its updates draw on."""

    spec: Spec
    states: StateLayout
    learner: Learner
    scaling: Scaling
    masking: Masking
    regularizer: CloningRegularizer

    def cached(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Compiled updates, which also differ by whether there are masks, and demonstrations to clone."""
        return self.learner.compiler.cached((key, bool(self.masking.used), self.regularizer.cloning), make)


@dataclass
class Report:
    """What a run of updates logged.

    Attributes:
        totals: The sum of each log that `train_step` returned, and how many updates gave it.
        metrics: The present result of each compiled metric.
        priority: Each sample's, where `train_step` gives it and the replay uses it. NaN for a batch that was not used.
    """

    names: list[str]
    totals: np.ndarray
    metrics: dict[str, float]
    priority: np.ndarray | None = None

    @property
    def diverged(self) -> bool:
        return "loss" in self.names and not np.isfinite(self.totals[0, self.names.index("loss")])

    def means(self) -> dict[str, float]:
        pairs = zip(self.names, *self.totals.tolist())
        return {name: total / count for name, total, count in pairs if count} | self.metrics

    def __add__(self, later: "Report") -> "Report":
        return Report(later.names, self.totals + later.totals, later.metrics)


class Totals(NamedTuple):
    """What updates have done so far, as tensors.

    Attributes:
        sums: The sum of each log, and below it how many updates gave it.
    """

    updates: Tensor
    sums: Tensor

    @classmethod
    def zeros(cls) -> "Totals":
        return cls(ops.zeros((), "int32"), ops.zeros((2, _MAX_LOGS), "float32"))


class TrainSteps:
    """Up to `most` calls of `train_step`, on tensors.

    Args:
        priorities: The batch size, if priorities are wanted.
        may_skip: Whether it can be asked for no update at all.

    Attributes:
        names: What `train_step` logs, once it has been traced or run.
        variables: All that it can change.
    """

    def __init__(self, training: Training, most: int, priorities: int = 0, may_skip: bool = False) -> None:
        self.learner, self.regularizer = learner, regularizer = training.learner, training.regularizer
        self.most, self._priorities, self._may_skip = most, priorities, may_skip
        self._metrics = learner.metrics
        self.variables = learner.variables() + (
            [] if regularizer.cloning is None else regularizer.cloning.own_variables
        )
        self.names: list[str] | None = None
        self._has_priority = False

    def run(
        self, batch_at: BatchAt, count: Tensor, moment: Moment, demonstrated: Demonstrated | None, earlier: Tensor = 0
    ) -> tuple[Totals, Tensor | None]:
        """Does `count` updates, after `earlier` ones of the same call. Returns their totals, and any priorities."""
        agent, clock, devices = self.learner.agent, self.learner.clock, self.learner.compiler.devices

        def update(totals: Totals, goes_on: Tensor, priorities: Tensor) -> tuple[Totals, Tensor, Tensor]:
            index = totals.updates
            now = moment._replace(updates=moment.updates.advanced(index))

            def on_replica(data: Batch) -> Logs:
                # Each has a thread of its own.
                with clock.at(now):
                    return _checked(agent.train_step(data))

            with clock.at(now):
                data = batch_at(index)
                logs = devices.run(on_replica, data) if devices.distributed else _checked(agent.train_step(data))
                priority = logs.pop("priority", None)
                goes_on = ops.convert_to_tensor(agent.keeps_updating(logs))
            if self._priorities and priority is not None:
                self._has_priority = True
                here = ops.expand_dims(ops.equal(ops.arange(self.most), index), 1)
                priorities = ops.where(
                    here, ops.reshape(ops.cast(priority, "float32"), (self._priorities,)), priorities
                )
            return Totals(index + 1, totals.sums + self._tally(logs)), goes_on, priorities

        def is_due(totals: Totals, goes_on: Tensor, _: Tensor) -> Tensor:
            return ops.logical_and(totals.updates < count, goes_on)

        before = () if demonstrated is None else self.regularizer.policy_values()
        carry = (
            Totals.zeros(),
            ops.convert_to_tensor(True),
            ops.full((self.most, self._priorities or 1), math.nan, "float32"),
        )
        if self.most == 1 and not self._may_skip:
            totals, _, priorities = update(*carry)
        else:
            totals, _, priorities = backend.loop(is_due, update, carry, self.learner.variables())
        if demonstrated is not None:
            with clock.at(moment):
                self.regularizer.clone(before, demonstrated, earlier, totals.updates)
        return totals, ops.reshape(priorities, (-1,)) if self._has_priority else None

    def is_finite(self, totals: Totals) -> Tensor:
        """Whether the loss is, if there is one."""
        names = self.names or []
        return ops.isfinite(totals.sums[0, names.index("loss")]) if "loss" in names else True

    def pack(self, totals: Totals) -> Tensor:
        """The totals and the metrics as one vector, since each output of a call takes time."""
        parts = [totals.updates, totals.sums[:, : len(self.names or ())], *(m.result() for m in self._metrics)]
        return ops.concatenate([ops.reshape(ops.cast(part, "float32"), (-1,)) for part in parts])

    def unpack(self, packed: np.ndarray, priority: np.ndarray | None = None) -> Report:
        """The inverse of `pack`. It counts the updates."""
        assert self.names is not None
        self.learner.clock.updates += int(packed[0])
        self.regularizer.commit(int(packed[0]))
        end = 1 + 2 * len(self.names)
        metrics = {metric.name: value for metric, value in zip(self._metrics, packed[end:].tolist())}
        return Report(self.names, packed[1:end].astype(np.float64).reshape(2, -1), metrics, priority)

    def _tally(self, logs: Logs) -> Tensor:
        """Each log's value and whether it counts. NaN means "not this time", except in the loss."""
        if self.names is None:
            self.names = list(logs)
        if set(logs) != set(self.names):
            raise ValueError(f"Expected `train_step` to log {self.names} every time. Received: {list(logs)}.")
        values = [ops.mean(ops.cast(logs[name], "float32")) for name in self.names]
        values = ops.pad(ops.stack(values), [(0, _MAX_LOGS - len(values))]) if values else ops.zeros(_MAX_LOGS)
        is_loss = np.arange(_MAX_LOGS) == (self.names.index("loss") if "loss" in self.names else -1)
        counts = ops.logical_or(ops.logical_not(ops.isnan(values)), is_loss)
        return ops.stack([ops.where(counts, values, 0.0), ops.cast(counts, "float32")])


def _checked(logs: object) -> Logs:
    if not isinstance(logs, Mapping) or len(logs) > _MAX_LOGS:
        raise TypeError(
            f'Expected `train_step` to return a dict of up to {_MAX_LOGS} logs, such as {{"loss": loss}}. '
            f"Received: {logs!r:.200}."
        )
    return dict(logs)


class Updates(Generic[Inputs]):
    """`TrainSteps` as one compiled function of arrays.

    Args:
        batches: Takes the inputs as tensors.
    """

    def __init__(self, steps: TrainSteps, batches: Callable[[Inputs], BatchAt]) -> None:
        learner = steps.learner
        self._clock, self._steps, self._batches, self.most = learner.clock, steps, batches, steps.most
        self._eager = learner.compiler.run_eagerly
        self._function = backend.Function(self._run, steps.variables, learner.compiler.jit(), self._eager)

    def trace(self, example: Callable[[], Inputs]) -> list[str] | None:
        """What `train_step` will log, or None if only running it can tell."""
        if self._steps.names is None and not self._eager:
            self._function.trace(self._arguments(example(), 0))
        return self._steps.names

    def __call__(self, inputs: Inputs, count: int) -> Report:
        return self._steps.unpack(*self._function(self._arguments(inputs, count)))

    def _arguments(self, inputs: Inputs, count: int) -> tuple[Inputs, Time, Tensor, Demonstrated | None]:
        return inputs, self._clock.now(), np.array(count, np.int32), self._steps.regularizer.upcoming(self.most)

    def _run(self, arguments: tuple[Inputs, Time, Tensor, Demonstrated | None]) -> list[Tensor]:
        inputs, time, count, demonstrated = arguments
        moment = self._clock.unpack(time)
        with self._clock.at(moment):
            batch_at = self._batches(inputs)
        totals, priorities = self._steps.run(batch_at, count, moment, demonstrated)
        packed = self._steps.pack(totals)
        return [packed] if priorities is None else [packed, priorities]
