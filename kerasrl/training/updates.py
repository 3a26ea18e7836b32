"""A cycle's calls of `train_step`, compiled as one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kerasrl import backend
from kerasrl.networks.layers import all_layers

# The loop must be traced before the logs' names are known, so it carries this many sums.
_MAX_LOGS = 64
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv2D, layers.SeparableConv2D)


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


class Updates:
    """Runs `train_step` on up to `most` batches in one call.

    Args:
        batches: Takes the input tensors, and returns a function from a batch's number to its `data`.
        priorities: The batch size, if priorities are wanted.

    Attributes:
        names: What `train_step` logs, once it has been traced or run.
    """

    def __init__(
        self, agent: keras.Model, batches: Callable[[Any], Callable[[Any], Any]], most: int, priorities: int = 0
    ) -> None:
        self._agent, self._batches, self.most, self._priorities = agent, batches, most, priorities
        self.names: list[str] | None = None
        self._has_priority = False
        self._metrics = agent._runtime.metrics
        self._function = backend.Function(self._run, agent._all_variables(), choose_jit(agent), agent.run_eagerly)

    def trace(self, inputs: dict[str, Any]) -> None:
        if self.names is None and not self._agent.run_eagerly:
            self._function.trace(self._complete(inputs, 0))

    def __call__(self, inputs: dict[str, Any], count: int) -> Report:
        summary, *priority = self._function(self._complete(inputs, count))
        assert self.names is not None
        self._agent._state.updates += int(summary[0])
        size = len(self.names)
        totals = summary[1 : 1 + 2 * size].astype(np.float64).reshape(2, size)
        metrics = {metric.name: value for metric, value in zip(self._metrics, summary[1 + 2 * size :].tolist())}
        return Report(self.names, totals, metrics, priority[0][:count] if priority else None)

    def _complete(self, inputs: dict[str, Any], count: int) -> dict[str, Any]:
        counters = np.array([count, self._agent._state.updates % 2**31], np.int32)
        return {**inputs, "scalars": self._agent._scalars(), "counters": counters}

    def _run(self, inputs: dict[str, Any]) -> list[Any]:
        agent = self._agent
        count, done = inputs["counters"][0], inputs["counters"][1]
        with agent._tracing(inputs["scalars"]):
            batch_at = self._batches(inputs)

        def update(carry: Any) -> Any:
            index, _, totals, priorities = carry

            def step(data: dict[str, Any]) -> dict[str, Any]:
                # Again, since each replica has its own thread.
                with agent._tracing(inputs["scalars"], done + index):
                    return _checked(agent.train_step(data))

            with agent._tracing(inputs["scalars"], done + index):
                logs = agent._runtime.devices.run(step, batch_at(index))
                priority = logs.pop("priority", None)
                goes_on = ops.convert_to_tensor(agent._keeps_updating(logs))
            if self._priorities and priority is not None:
                self._has_priority = True
                here = ops.expand_dims(ops.equal(ops.arange(self.most), index), 1)
                priorities = ops.where(
                    here, ops.reshape(ops.cast(priority, "float32"), (self._priorities,)), priorities
                )
            return index + 1, goes_on, totals + self._tally(logs), priorities

        carry = (
            ops.zeros((), "int32"),
            ops.convert_to_tensor(True),
            ops.zeros((2, _MAX_LOGS), "float32"),
            ops.zeros((self.most, self._priorities or 1), "float32"),
        )
        if self.most == 1:
            carry = update(carry)
        else:
            carry = backend.loop(lambda c: ops.logical_and(c[0] < count, c[1]), update, carry, agent._all_variables())
        ran, _, totals, priorities = carry
        parts = [ran, totals[:, : len(self.names or ())], *(metric.result() for metric in self._metrics)]
        summary = ops.concatenate([ops.reshape(ops.cast(part, "float32"), (-1,)) for part in parts])
        return [summary, priorities] if self._has_priority else [summary]

    def _tally(self, logs: dict[str, Any]) -> Any:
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


def _checked(logs: Any) -> dict[str, Any]:
    if not isinstance(logs, Mapping) or len(logs) > _MAX_LOGS:
        raise TypeError(
            f'Expected `train_step` to return a dict of up to {_MAX_LOGS} logs, such as {{"loss": loss}}. '
            f"Received: {logs!r:.200}."
        )
    return dict(logs)


def choose_jit(agent: keras.Model) -> bool | str:
    """What `compile` asked for, or else False, "auto" or "convolutions", as `backend.Function` takes them."""
    if agent._runtime.jit_compile != "auto":
        return bool(agent._runtime.jit_compile)
    if agent._runtime.devices.distributed:
        return False
    found = list(all_layers(agent))
    if not all(layer.supports_jit for layer in found):
        return False
    # On a CPU, XLA's convolution gradients are slower than TensorFlow's own.
    slower = not backend.has_accelerator() and any(isinstance(layer, _CONVOLUTIONS) for layer in found)
    return "convolutions" if slower else "auto"
