"""Stopping at a target."""

import math
from collections.abc import Mapping

import keras

from kerasrl import _checks


class StopAt(keras.callbacks.Callback):
    """Stops training once a log reaches a value.

    `steps` and `episodes`, the lifetime counts, are checked after every cycle. Other logs are checked when
    an epoch ends, so that a few lucky episodes do not count.

    Example:

    ```python
    agent.fit(env, validation_env=make_env, callbacks=[kerasrl.callbacks.StopAt("val_episode_return", 475)])
    ```

    Args:
        monitor: The log to watch.
        value: The target.
        mode: "max" stops at or above it, and "min" at or below. "auto" is "min" for losses and error
            metrics, and otherwise "max".
    """

    def __init__(self, monitor: str, value: float, mode: str = "auto") -> None:
        super().__init__()
        self.monitor = _checks.instance_of(str, '"val_episode_return"')("monitor", monitor)
        self.value = _checks.number()("value", value)
        self.mode = _checks.one_of("auto", "min", "max")("mode", mode)
        self.latest = math.nan

    @property
    def is_reached(self) -> bool:
        return bool(self.latest <= self.value if self.mode == "min" else self.latest >= self.value)

    def on_train_begin(self, logs: object = None) -> None:
        self.latest = math.nan

    def on_train_batch_end(self, batch: int, logs: Mapping[str, float] | None = None) -> None:
        if self.monitor in ("steps", "episodes"):
            self.on_epoch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            raise ValueError(f'StopAt monitors "{self.monitor}", but the logs are: {", ".join(logs)}.')
        self.latest = logs[self.monitor]
        if self.is_reached:
            self.model.stop_training = True
