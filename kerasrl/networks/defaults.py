"""The networks that an agent makes when the user brings none."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kerasrl.networks.encoders import convolve, wants_convolution
from kerasrl.networks.normalizers import ObservationCoder, coded_shape, one_hot, pixel_scale


class NetworkFactory:
    """Builds functional models over an agent's observation, with seeded initial weights.

    Attributes:
        encoder: The model that all of the agent's default networks share: the user's, or one made for
            images. None for other observations, where each network has its own layers.
    """

    def __init__(
        self,
        coder: ObservationCoder,
        encoder: keras.Model | None,
        arrange: Callable[[keras.Model, Any], Any],
        hidden_units: Sequence[int] | None,
        default_units: Sequence[int],
        activation: Any,
        orthogonal: bool,
        rng: np.random.Generator,
    ) -> None:
        self._coder, self.encoder, self._arrange = coder, encoder, arrange
        self._hidden_units, self._default_units = hidden_units, default_units
        self._activation, self._orthogonal, self.rng = activation, orthogonal, rng

    def observation(self) -> Any:
        """New symbolic inputs, nested like the space."""
        observations, inputs = self._coder.observations, []
        for leaf, coding in zip(observations.leaves, self._coder.codings):
            dtype = leaf.dtype.name if coding == "integer" else "float32"
            inputs.append(keras.Input(coded_shape(leaf, coding), dtype=dtype, name=leaf.name.replace("/", "_")))
        return observations.nest(inputs)

    def features(self, observation: Any) -> Any:
        """One vector for each observation."""
        if self.encoder is None and any(map(wants_convolution, self._coder.observations.leaves)):
            inputs = self.observation()
            self.encoder = functional(inputs, self._join(inputs), name="encoder")
        if self.encoder is None:
            return self._join(observation)
        return _concatenate(keras.tree.flatten(self.encoder(self._arrange(self.encoder, observation))))

    def hidden(self, x: Any, always: bool = False) -> Any:
        """The hidden layers. After an encoder there are none by default, unless they are `always` needed."""
        units = self._hidden_units
        if units is None:
            units = self._default_units if always or self.encoder is None else ()
        for width in units:
            x = layers.Dense(width, self._activation, kernel_initializer=self.initializer(math.sqrt(2)))(x)
        return x

    def head(self, width: int, activation: str | None = None, gain: float = 1.0) -> keras.Layer:
        return layers.Dense(width, activation, kernel_initializer=self.initializer(gain), dtype="float32")

    def model(self, name: str | None, width: int, activation: str | None = None, gain: float = 1.0) -> keras.Model:
        """From the observation to `width` outputs."""
        observation = self.observation()
        x = self.hidden(self.features(observation))
        return functional(observation, self.head(width, activation, gain)(x), name=name)

    def action_critic(self, name: str | None, action_width: int, width: int, activation: str | None) -> keras.Model:
        """From `[observation, action]` to `width` outputs."""
        observation, action = self.observation(), keras.Input((action_width,), name="action")
        x = self.hidden(_concatenate([self.features(observation), action]), always=True)
        return functional([observation, action], self.head(width, activation)(x), name=name)

    def initializer(self, gain: float) -> keras.Initializer:
        seed = int(self.rng.integers(2**31))
        if self._orthogonal:
            return keras.initializers.Orthogonal(gain, seed)
        # Small weights keep the first Q-values and actions near 0.
        return keras.initializers.VarianceScaling(1 / 3, distribution="uniform", seed=seed)

    def _join(self, observation: Any) -> Any:
        observations, parts = self._coder.observations, []
        for x, leaf, coding in zip(observations.flatten(observation), observations.leaves, self._coder.codings):
            if coding != "coded":
                x = ops.cast(x, "float32") if leaf.sizes is None else _OneHot(leaf)(x)
                x = x * pixel_scale(leaf) if leaf.is_image else x
            parts.append(convolve(x, self._convolution_initializer) if wants_convolution(leaf) else x)
        return _concatenate(parts)

    def _convolution_initializer(self) -> keras.Initializer:
        # An orthogonal matrix the size of a CNN's dense layer takes seconds to draw, and learns no better.
        seed = int(self.rng.integers(2**31))
        return keras.initializers.VarianceScaling(2 if self._orthogonal else 1, seed=seed)


def functional(inputs: Any, outputs: Any, name: str | None) -> keras.Model:
    with warnings.catch_warnings():
        # Inputs are named by their whole path, since a bare key could clash with a layer's name.
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return keras.Model(inputs, outputs, name=name)


class _OneHot(keras.Layer):
    def __init__(self, leaf: Any) -> None:
        super().__init__()
        self._leaf = leaf

    def call(self, index: Any) -> Any:
        return one_hot(index, self._leaf)


def _concatenate(parts: list[Any]) -> Any:
    parts = [x if len(x.shape) == 2 else layers.Reshape((math.prod(x.shape[1:]),))(x) for x in parts]
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)
