"""Keras's TensorBoard, along environment steps."""

import os
from collections.abc import Mapping
from typing import Any

import keras


class TensorBoard(keras.callbacks.TensorBoard):
    """Keras's callback, with the agent's lifetime `steps` as the x axis. So a second `fit` goes on from the first.

    `imitate` takes no steps, so there the x axis counts epochs, and batches.

    Args:
        log_dir: Where the events go.
        histogram_freq: Epochs between histograms of the weights, or 0 for none.
        update_freq: "epoch", or also every so many cycles, in the run `batches`. "batch" is 1.
        **kwargs: See `keras.callbacks.TensorBoard`.
    """

    histogram_freq: int
    embeddings_freq: int

    def __init__(
        self, log_dir: Any = "logs", histogram_freq: int = 0, *, update_freq: int | str = "epoch", **kwargs: Any
    ) -> None:
        if update_freq not in ("epoch", "batch") and not (isinstance(update_freq, int) and update_freq > 0):
            raise ValueError(f'Expected `update_freq` to be "epoch", "batch" or a count. Received: {update_freq!r}.')
        super().__init__(log_dir, histogram_freq, **kwargs)
        self._period = {"epoch": 0, "batch": 1}.get(str(update_freq), update_freq)
        self._cycles, self._cycle_writer = 0, None

    def on_train_batch_end(self, batch: int, logs: Mapping[str, float] | None = None) -> None:
        super().on_train_batch_end(batch, logs)
        self._cycles += 1
        if not self._period or self._cycles % int(self._period):
            return
        writer = self._cycle_writer or self.summary.create_file_writer(os.path.join(self.log_dir, "batches"))
        self._cycle_writer = writer
        with writer.as_default(step=self._x(logs, self._cycles)):
            for name, value in (logs or {}).items():
                if value == value:
                    self.summary.scalar(f"batch_{name}", value)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float] | None = None) -> None:
        # Keras takes one number both as the x value and to tell when these two are due.
        periods = self.histogram_freq, self.embeddings_freq
        self.histogram_freq, self.embeddings_freq = (int(bool(period) and epoch % period == 0) for period in periods)
        try:
            super().on_epoch_end(self._x(logs, epoch), logs)
        finally:
            self.histogram_freq, self.embeddings_freq = periods

    def on_train_end(self, logs: Mapping[str, float] | None = None) -> None:
        super().on_train_end(logs)
        if self._cycle_writer is not None:
            self._cycle_writer.close()
            self._cycle_writer = None

    def _x(self, logs: Mapping[str, float] | None, count: int) -> int:
        return int(self.model.steps) if logs and "steps" in logs else count
