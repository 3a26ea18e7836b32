"""A cycle's calls of `train_step`, compiled as one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.learning.clock import Moment, Time
from kerasrl.learning.learner import Learner

# The loop must be traced before the logs' names are known, so it carries this many sums.
_MAX_LOGS = 64

Inputs = TypeVar("Inputs")
# From a batch's number to its `data`.
BatchAt = Callable[[Tensor], Batch]


@dataclass
class Report:
    """What a run of updates logged.

    Attributes:
        totals: The sum of each log that `train_step` returned, and how many updates gave it.
        metrics: The present result of each compiled metric.
        priority: For each batch, each sample's priority, where `train_step` gives it and replay uses it.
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


class _Carry(NamedTuple):
    totals: Totals
    goes_on: Tensor
    priorities: Tensor


class TrainSteps:
    """Up to `most` calls of `train_step`, on tensors.

    Args:
        priorities: The batch size, if priorities are wanted.
        may_skip: Whether it can be asked for no update at all.

    Attributes:
        names: What `train_step` logs, once it has been traced or run.
    """

    def __init__(self, learner: Learner, most: int, priorities: int = 0, may_skip: bool = False) -> None:
        self._learner, self.most, self._priorities, self._may_skip = learner, most, priorities, may_skip
        self._metrics = learner.metrics
        self.names: list[str] | None = None
        self._has_priority = False

    def run(self, batch_at: BatchAt, count: Tensor, moment: Moment) -> tuple[Totals, Tensor | None]:
        """Does `count` updates. Returns their totals, and any priorities."""
        clock, hooks = self._learner.clock, self._learner.hooks

        def update(carry: _Carry) -> _Carry:
            index, priorities = carry.totals.updates, carry.priorities
            now = moment._replace(updates=moment.updates.advanced(index))

            def step(data: Batch) -> Logs:
                # Again, since each replica has its own thread.
                with clock.at(now):
                    return _checked(hooks.train_step(data))

            with clock.at(now):
                logs = self._learner.compiler.devices.run(step, batch_at(index))
                priority = logs.pop("priority", None)
                goes_on = ops.convert_to_tensor(hooks.keeps_updating(logs))
            if self._priorities and priority is not None:
                self._has_priority = True
                here = ops.expand_dims(ops.equal(ops.arange(self.most), index), 1)
                priority = ops.reshape(ops.cast(priority, "float32"), (self._priorities,))
                priorities = ops.where(here, priority, priorities)
            return _Carry(Totals(index + 1, carry.totals.sums + self._tally(logs)), goes_on, priorities)

        def is_due(carry: _Carry) -> Tensor:
            return ops.logical_and(carry.totals.updates < count, carry.goes_on)

        no_priorities = ops.zeros((self.most, self._priorities or 1), "float32")
        carry = _Carry(Totals.zeros(), ops.convert_to_tensor(True), no_priorities)
        if self.most == 1 and not self._may_skip:
            carry = update(carry)
        else:
            carry = backend.loop(is_due, update, carry, self._learner.variables())
        return carry.totals, carry.priorities if self._has_priority else None

    def is_finite(self, totals: Totals) -> Tensor:
        """Whether the loss is, if there is one."""
        names = self.names or []
        return ops.isfinite(totals.sums[0, names.index("loss")]) if "loss" in names else True

    def pack(self, totals: Totals) -> Tensor:
        """The totals and the metrics as one vector, since each output of a call takes time."""
        parts = [totals.updates, totals.sums[:, : len(self.names or ())], *(m.result() for m in self._metrics)]
        return ops.concatenate([ops.reshape(ops.cast(part, "float32"), (-1,)) for part in parts])

    def unpack(self, packed: np.ndarray, priority: np.ndarray | None = None) -> Report:
        """The inverse of `pack`. It counts the updates on the clock."""
        assert self.names is not None
        self._learner.clock.updates += int(packed[0])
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

    def __init__(self, learner: Learner, batches: Callable[[Inputs], BatchAt], most: int, priorities: int = 0) -> None:
        self._clock, self._rehearsal, self._batches, self.most = learner.clock, learner.rehearsal, batches, most
        self._steps = TrainSteps(learner, most, priorities)
        compiler = learner.compiler
        self._eager = compiler.run_eagerly
        self._function = backend.Function(self._run, learner.variables(), compiler.jit(), self._eager)

    def trace(self, example: Callable[[], Inputs]) -> list[str] | None:
        """What `train_step` will log, or None if only running it can tell."""
        if self._steps.names is None and not self._eager:
            self._function.trace((example(), self._clock.now(), np.array(0, np.int32)))
        return self._steps.names

    def __call__(self, inputs: Inputs, count: int) -> Report:
        if not self._rehearsal.is_running:
            return self._update(inputs, count)
        with self._rehearsal.around_updates():
            return self._update(inputs, count)

    def _update(self, inputs: Inputs, count: int) -> Report:
        packed, *priority = self._function((inputs, self._clock.now(), np.array(count, np.int32)))
        return self._steps.unpack(packed, priority[0][:count] if priority else None)

    def _run(self, arguments: tuple[Inputs, Time, Tensor]) -> list[Tensor]:
        inputs, time, count = arguments
        moment = self._clock.unpack(time)
        with self._clock.at(moment):
            batch_at = self._batches(inputs)
        totals, priorities = self._steps.run(batch_at, count, moment)
        packed = self._steps.pack(totals)
        return [packed] if priorities is None else [packed, priorities]
