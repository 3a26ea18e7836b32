"""Recurrence for any off-policy algorithm. A recurrent network turns each batch's windows into features, and the
algorithm learns from those as it would from observations.
"""

from typing import NamedTuple

import keras
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Nest, Tensor
from kerasrl.experience.batches import Sample, Window
from kerasrl.learning.unrolling import merge_axes
from kerasrl.networks.normalizers import ObservationCoder
from kerasrl.networks.recurrent import RecurrentEncoder


class _Traced(NamedTuple):
    """Of the batch that `train_step` is about to get."""

    inputs: list[Nest]
    position: Tensor
    features: Tensor


class Recall:
    def __init__(self, network: RecurrentEncoder, target: keras.Model, window: Window) -> None:
        self._network, self._target, self.window = network, target, window
        self._traced: _Traced | None = None
        self._is_trained = False

    def encode(self, sample: Sample, coder: ObservationCoder) -> Batch:
        """A row for each step, with `observation` from the network, and `next_observation` from its target."""
        history = sample.history
        assert history is not None
        data, inputs = keras.tree.map_structure(merge_axes, sample.steps), [coder.encode(history.leaves), sample.state]
        data["observation"] = _at(self._network(inputs), history.position)
        data["next_observation"] = _at(self._target(inputs), history.next_position)
        self._traced = _Traced(inputs, history.position, data["observation"])
        return data

    def with_gradients(self, data: Batch) -> Tensor:
        """`data["observation"]`, computed again inside a loss."""
        assert self._traced is not None
        self._is_trained = True
        inputs, position, features = self._traced
        again = _at(self._network(inputs, training=True), position)
        if data["observation"] is features:
            return again
        # A replica has its share of the rows, and what `prepare_batch` made of the features stays.
        again = backend.own_rows(again)
        return data["observation"] + again - ops.stop_gradient(again)

    def require_training(self) -> None:
        if self._traced is not None and not self._is_trained:
            raise ValueError(
                "This algorithm never trains the network that `recurrent_units` adds. In its value loss, use "
                '`self.recall(data)` in place of `data["observation"]`, and train `self.recurrent_variables` too.'
            )


def _at(features: Tensor, position: Tensor) -> Tensor:
    starts = ops.arange(position.shape[0], dtype="int32")[:, None] * features.shape[1]
    return ops.take(merge_axes(features), merge_axes(starts + position), axis=0)
