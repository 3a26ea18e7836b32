"""Recurrence for off-policy agents. A recurrent network turns each batch's sequences into features, and the
algorithm learns from those as it would from observations.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl._types import Batch, Nest, Tensor
from kerasrl.experience.replay import Horizon, ReplayBuffer
from kerasrl.experience.sequences import STATE, SequenceShape, sequences_around
from kerasrl.networks.normalizers import ObservationCoder
from kerasrl.networks.recurrent import RecurrentEncoder
from kerasrl.spaces.spec import Spec


class _Traced(NamedTuple):
    """Of the batch that `train_step` is about to get."""

    history: Nest
    state: Tensor
    features: Tensor


class Recall:
    def __init__(self, network: RecurrentEncoder, target: keras.Model, shape: SequenceShape) -> None:
        self._network, self._target, self.shape = network, target, shape
        self._traced: _Traced | None = None
        self._is_trained = False

    def rows(self, batch_size: int) -> int:
        """`batch_size`, rounded up to whole sequences."""
        return -(-batch_size // self.shape.length) * self.shape.length

    def sample(self, replay: ReplayBuffer, rows: int, horizon: Horizon, rng: np.random.Generator) -> Batch:
        assert replay.store is not None
        drawn = replay.sample(rows // self.shape.length)
        samples = sequences_around(replay.store, drawn["index"], self.shape, horizon, rng)
        return samples | {"weight": drawn["weight"].repeat(self.shape.length)}

    def example(self, steps: Batch, interface: Spec, n_step: int) -> Batch:
        """Zeros like `sample`'s result, from such zeros for single steps."""
        rows = len(steps["weight"])
        sequences = rows // self.shape.length
        samples = {name: value for name, value in steps.items() if name not in ("observation", "next_observation")}
        samples |= {name: np.zeros(rows, np.int32) for name in ("position", "next_position")}
        samples["history"] = list(interface.zeros((sequences, self.shape.frames(n_step)), masked=False).leaves)
        return samples | {STATE: np.zeros((sequences, self._network.units), np.float32)}

    def encode(self, samples: Batch, coder: ObservationCoder) -> Batch:
        """Gives a batch its `observation` from the recurrent network, and its `next_observation` from the target."""
        data = dict(samples)
        sequences, frames = data["history"][0].shape[:2]
        history, state = coder.encode(data.pop("history")), data.pop(STATE)
        starts = np.arange(sequences, dtype=np.int32).repeat(self.shape.length) * frames
        data["position"] += starts
        data["observation"] = _at(self._network([history, state]), data["position"])
        data["next_observation"] = _at(self._target([history, state]), data.pop("next_position") + starts)
        self._traced = _Traced(history, state, data["observation"])
        return data

    def with_gradients(self, data: Batch) -> Tensor:
        """`data["observation"]`, computed again inside a loss."""
        assert self._traced is not None
        self._is_trained = True
        history, state, features = self._traced
        again = _at(self._network([history, state], training=True), data["position"])
        if data["observation"] is features:
            return again
        # What `prepare_batch` made of the features stays.
        return data["observation"] + again - ops.stop_gradient(again)

    def require_training(self) -> None:
        if self._traced is not None and not self._is_trained:
            raise ValueError(
                "This algorithm never trains the network that `recurrent_units` adds. In its value loss, use "
                '`self.recall(data)` in place of `data["observation"]`, and train `self.recurrent_variables` too.'
            )


def _at(features: Tensor, position: Tensor) -> Tensor:
    return ops.take(ops.reshape(features, (-1, features.shape[-1])), position, axis=0)
