"""The default networks of recurrent agents."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers, ops

from kerasrl._types import Nest, Tensor
from kerasrl.networks.defaults import NetworkFactory, functional

# A GRU whose gates start at 0 learns to remember about this far.
_SHORT_MEMORY = 16


class GRUCells(keras.Layer):
    """A GRU for each of `names`, side by side.

    An input is each GRU's three input projections, then a flag that is 0 where an episode starts.
    """

    def __init__(self, units: int, names: Sequence[str], factory: NetworkFactory) -> None:
        super().__init__(dtype="float32", name="gru_cell")
        self.units, self.state_size, self.output_size = units, len(names) * units, len(names) * units
        self.kernels = [
            self.add_weight(shape=(units, 3 * units), initializer=factory.initializer(1.0), name=f"{name}_kernel")
            for name in names
        ]
        self.built = True

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        units = self.units
        previous, halves = states[0] * inputs[:, -1:], []
        for index, kernel in enumerate(self.kernels):
            state = previous[:, index * units : (index + 1) * units]
            given, recalled = inputs[:, index * 3 * units : (index + 1) * 3 * units], ops.matmul(state, kernel)
            gates = ops.sigmoid(given[:, : 2 * units] + recalled[:, : 2 * units])
            candidate = ops.tanh(given[:, 2 * units :] + gates[:, :units] * recalled[:, 2 * units :])
            halves.append(candidate + gates[:, units:] * (state - candidate))
        state = ops.concatenate(halves, axis=1)
        return state, [state]


def _projection(factory: NetworkFactory, x: Tensor, units: int, sequence_length: int | None) -> Tensor:
    """A GRU's three input projections.

    For long sequences, the units start with memories from one step to a whole sequence (Tallec and Ollivier, 2018,
    arXiv:1804.11188). Otherwise each step halves the state, and no gradient lasts 40 steps.
    """
    head = factory.head(3 * units)
    projected = head(x)
    if sequence_length is not None and sequence_length > _SHORT_MEMORY:
        bias = np.zeros((3, units), np.float32)
        bias[1] = np.log(np.linspace(1, sequence_length - 1, units))
        head.bias.assign(bias.ravel())
    return projected


def _merged(x: Tensor) -> Tensor:
    """From `[batch, time]` to a row for each step."""
    return ops.reshape(x, (-1, *x.shape[2:]))


class RecurrentNetwork(keras.Model):
    """An on-policy agent's hidden layers, GRUs and heads. Returns the policy's output, the value and the next state.

    Actor and critic have a GRU each, so that value errors cannot crowd the actor's memory.

    With `episode_start`, the observation has the leading shape `[batch, time]`, and so have the first
    two results. Without it, this is one step.
    """

    def __init__(self, factory: NetworkFactory, units: int, policy_width: int, sequence_length: int | None) -> None:
        super().__init__(name="network", dtype="float32", autocast=False)
        self.units = units
        observation = factory.observation()
        features = factory.features(observation)
        projections = [_projection(factory, factory.hidden(features), units, sequence_length) for _ in range(2)]
        self.trunk = functional(observation, ops.concatenate(projections, axis=1), name="trunk")
        self.gru = layers.RNN(GRUCells(units, ("actor", "critic"), factory), return_sequences=True, dtype="float32")
        self._scores_items = factory.among is not None
        if self._scores_items:
            inputs = [factory.observation(), keras.Input((units,), name="memory")]
            self.policy_head = functional(inputs, factory.scores(inputs[0], [1], 0.01, inputs[1])[0], name="scores")
        else:
            self.policy_head = factory.head(policy_width, gain=0.01)
        self.value_head = factory.head(1)
        self.gru.build((None, None, 6 * units + 1))
        if not self._scores_items:
            self.policy_head.build((None, units))
        self.value_head.build((None, units))
        self.built = True

    def call(self, observation: Nest, state: Tensor, episode_start: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
        if episode_start is None:
            x = self.trunk(observation)
            x = state = self.gru.cell(ops.concatenate([x, ops.ones_like(x[:, :1])], axis=1), [state])[0]
        else:
            x = self.trunk(keras.tree.map_structure(_merged, observation))
            x = ops.reshape(x, (-1, episode_start.shape[1], x.shape[-1]))
            keep = 1 - ops.cast(episode_start, "float32")[..., None]
            x = self.gru(ops.concatenate([x, keep], axis=2), initial_state=[state])
            state = x[:, -1]
        return self._policy(observation, x[..., : self.units]), self.value_head(x[..., self.units :]), state

    def _policy(self, observation: Nest, memory: Tensor) -> Tensor:
        if not self._scores_items:
            return self.policy_head(memory)
        if len(memory.shape) == 2:
            return self.policy_head([observation, memory])[..., 0]
        scores = self.policy_head(keras.tree.map_structure(_merged, [observation, memory]))
        return ops.reshape(scores, (-1, memory.shape[1], scores.shape[1]))


class RecurrentEncoder(keras.Model):
    """What an off-policy agent's networks take in place of an observation: its features, beside a GRU's state.

    It maps `[observation, state]`, where the observation is `[batch, time]` within one episode, to all such vectors.
    """

    def __init__(self, factory: NetworkFactory, units: int, sequence_length: int | None) -> None:
        super().__init__(name="recurrent_network", dtype="float32", autocast=False)
        self.units = units
        observation = factory.observation()
        features = ops.cast(factory.features(observation), "float32")
        projection = _projection(factory, factory.dense(features, units), units, sequence_length)
        self.width = features.shape[-1] + units
        self.trunk = functional(observation, [features, projection], name="trunk")
        self.gru = layers.RNN(GRUCells(units, ("memory",), factory), return_sequences=True, dtype="float32")
        self.gru.build((None, None, 3 * units + 1))
        self.built = True

    def call(self, inputs: Sequence[Nest], training: bool = False) -> Tensor:
        observation, state = inputs
        time = keras.tree.flatten(observation)[0].shape[1]
        rows = keras.tree.map_structure(_merged, observation)
        features, x = (ops.reshape(part, (-1, time, part.shape[-1])) for part in self._project(rows, training))
        return ops.concatenate([features, self.gru(x, initial_state=[state])], axis=2)

    def step(self, observation: Nest, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step's vector, and the next state."""
        features, x = self._project(observation, training=False)
        state = self.gru.cell(x, [state])[0]
        return ops.concatenate([features, state], axis=1), state

    def _project(self, observation: Nest, training: bool) -> tuple[Tensor, Tensor]:
        features, x = self.trunk(observation, training=training)
        return features, ops.concatenate([x, ops.ones_like(x[:, :1])], axis=1)
