"""The networks that an agent makes when the user brings none."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from kerasrl._types import Nest, Tensor
from kerasrl.backend.newer import with_all_inputs
from kerasrl.networks.encoders import convolve, wants_convolution
from kerasrl.networks.normalizers import ObservationCoder, coded_shape, one_hot, pixel_scale
from kerasrl.networks.replica import Replica
from kerasrl.networks.sets import ITEM_UNITS, Flatten, Items, relate, summarize
from kerasrl.spaces.observations import ItemSet, Leaf


class Shape(NamedTuple):
    """Of the hidden layers. `units` are the user's, or None.

    With `random_biases`, ReLUs learn also from an observation that never varies, which is normalised to 0.
    """

    units: Sequence[int] | None
    default_units: Sequence[int]
    activation: object
    orthogonal: bool
    random_biases: bool


class NetworkFactory:
    """Builds functional models over an agent's observation, with seeded initial weights.

    Args:
        arguments: Gives what to call a user's encoder with.
        among: The set whose items are the actions, if one's are.

    Attributes:
        encoder: The model that the agent's default networks share: the user's, or one made for images. None
            for other observations, where each network has its own layers.
        feature_width: Once it is set, networks take a vector of this width in place of the observation.
        has_coded_inputs: Whether any network has been made that relies on the coder's present codings.
    """

    def __init__(
        self,
        coder: ObservationCoder,
        encoder: keras.Model | None,
        arguments: Callable[[keras.Model, Nest], tuple[Nest, dict[str, Nest]]],
        shape: Shape,
        rng: np.random.Generator,
        among: ItemSet | None = None,
    ) -> None:
        self.among, self.has_sets = among, bool(coder.observations.sets)
        self._coder, self._arguments, self.shape, self.rng = coder, arguments, shape, rng
        self.encoder = self._given_encoder = encoder
        self.has_encoder = encoder is not None or any(map(wants_convolution, coder.observations.leaves))
        self.feature_width: int | None = None
        self.has_coded_inputs = False

    def observation(self) -> Nest:
        """New symbolic inputs, nested like the space."""
        if self.feature_width:
            return keras.Input((self.feature_width,), name="features")
        observations, inputs = self._coder.observations, []
        for leaf, coding in zip(observations.leaves, self._coder.codings):
            dtype = leaf.dtype.name if coding == "integer" else "float32"
            inputs.append(keras.Input(coded_shape(leaf, coding), dtype=dtype, name=leaf.name.replace("/", "_")))
        return observations.nest(inputs)

    def features(self, observation: Nest, share_encoder: bool = True) -> Tensor:
        """One vector for each observation."""
        if self.feature_width:
            return observation
        if not self.has_encoder:
            return self._join(observation)
        encoder = self.encoder if share_encoder and self.encoder is not None else self._new_encoder()
        if share_encoder:
            self.encoder = encoder
        inputs, keywords = self._arguments(encoder, observation)
        if keywords and isinstance(encoder, Replica):
            keywords = {"keywords": keywords}
        return _concatenate(keras.tree.flatten(encoder(inputs, **keywords)))

    def hidden(self, x: Tensor, always: bool = False) -> Tensor:
        """The hidden layers. After an encoder there are none by default, unless they are `always` needed."""
        units, activation = self.shape.units, self.shape.activation
        if units is None:
            units = self.shape.default_units if always or not self.has_encoder else ()
        for width in units:
            if isinstance(activation, keras.Layer) and any(w.shape[-1] not in (1, width) for w in activation.weights):
                raise ValueError(
                    "`activation` has weights, which all hidden layers share, so their widths must be equal. "
                    f"Received: {list(units)}. For a layer of its own after each, pass your own networks."
                )
            kernel, bias = self.initializer(math.sqrt(2)), self._bias_initializer(x.shape[-1])
            x = layers.Dense(width, activation, kernel_initializer=kernel, bias_initializer=bias)(x)
            if isinstance(activation, keras.Layer) and not activation.built:
                activation.build(x.shape)
        return x

    def dense(self, x: Tensor, width: int) -> Tensor:
        """A ReLU layer, whatever the hidden layers are."""
        return layers.Dense(width, "relu", kernel_initializer=self.initializer(math.sqrt(2)))(x)

    def head(self, width: int, activation: str | None = None, gain: float = 1.0) -> keras.Layer:
        return layers.Dense(width, activation, kernel_initializer=self.initializer(gain), dtype="float32")

    def model(
        self,
        name: str | None,
        widths: Sequence[int],
        activation: str | None = None,
        gain: float = 1.0,
        action_width: int = 0,
        share_encoder: bool = True,
        second_input: str = "action",
    ) -> keras.Model:
        """From the observation, or with `action_width` from `[observation, action]`, to a head for each width."""
        inputs = self.observation()
        x = self.features(inputs, share_encoder)
        if action_width:
            inputs = [inputs, keras.Input((action_width,), name=second_input)]
            x = _concatenate([x, inputs[1]])
        x = self.hidden(x, always=bool(action_width))
        heads = [self.head(width, activation, gain)(x) for width in widths]
        return functional(inputs, heads[0] if len(heads) == 1 else heads, name=name)

    def scores(
        self, observation: Nest, widths: Sequence[int], gain: float = 1.0, memory: Tensor | None = None
    ) -> list[Tensor]:
        """A head of the first width for each item that can be chosen, and of any others for the whole observation."""
        assert self.among is not None
        sets, rest = self._split(observation, with_rest=not self.has_encoder)
        rest += [self.features(observation)] if self.has_encoder else []
        rest += [] if memory is None else [memory]
        sets = self._relate(sets, rest)
        heads = [self.head(widths[0], gain=gain)(sets[self._coder.observations.sets.index(self.among)].features)]
        whole = self.hidden(summarize(sets, rest)) if widths[1:] else None
        return heads + [self.head(width)(whole) for width in widths[1:]]

    def item_model(self, name: str | None, widths: Sequence[int], gain: float = 1.0) -> keras.Model:
        inputs = self.observation()
        heads = self.scores(inputs, widths, gain)
        return functional(inputs, heads[0] if len(heads) == 1 else heads, name=name)

    def initializer(self, gain: float) -> keras.Initializer:
        seed = int(self.rng.integers(2**31))
        if self.shape.orthogonal:
            return keras.initializers.Orthogonal(gain, seed)
        # Small weights keep the first Q-values and actions near 0.
        return keras.initializers.VarianceScaling(1 / 3, distribution="uniform", seed=seed)

    def _bias_initializer(self, fan_in: int) -> keras.Initializer:
        if not self.shape.random_biases:
            return keras.initializers.Zeros()
        return keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5, seed=int(self.rng.integers(2**31)))

    def _new_encoder(self) -> keras.Model:
        if self._given_encoder is not None:
            return Replica(self._given_encoder, "own_encoder", self.rng)
        inputs = self.observation()
        return functional(inputs, self._join(inputs), name="encoder")

    def _join(self, observation: Nest) -> Tensor:
        sets, rest = self._split(observation)
        return summarize(self._relate(sets, rest), rest) if sets else rest[0]

    def _split(self, observation: Nest, with_rest: bool = True) -> tuple[list[Items], list[Tensor]]:
        """Each set, and all else as one vector, if there is more."""
        self.has_coded_inputs = True
        observations, parts = self._coder.observations, {}
        rows = zip(observations.flatten(observation), observations.leaves, self._coder.codings)
        for index, (x, leaf, coding) in enumerate(rows):
            # A mask over the items would tell their order.
            if leaf.set_path is None and (not with_rest or (self.among and leaf.path == ("action_mask",))):
                continue
            if coding != "coded":
                x = ops.cast(x, "float32") if leaf.sizes is None else _OneHot(leaf)(x)
                x = x * pixel_scale(leaf) if leaf.is_image else x
            parts[index] = convolve(x, self._convolution_initializer) if wants_convolution(leaf) else x
        sets = []
        for each in observations.sets:
            *columns, mask = (parts.pop(index) for index in each.leaves)
            columns = [x if len(x.shape) == 3 else Flatten()(x) for x in columns]
            sets.append(Items(columns[0] if len(columns) == 1 else layers.Concatenate()(columns), mask))
        return sets, [_concatenate(list(parts.values()))] if parts else []

    def _relate(self, sets: list[Items], rest: Sequence[Tensor]) -> list[Items]:
        def dense(x: Tensor, width: int) -> Tensor:
            kernel, bias = self.initializer(math.sqrt(2)), self._bias_initializer(x.shape[-1])
            return layers.Dense(width, kernel_initializer=kernel, bias_initializer=bias)(x)

        units = ITEM_UNITS if self.shape.units is None else self.shape.units
        return relate(sets, rest, units, self.shape.activation, dense)

    def _convolution_initializer(self) -> keras.Initializer:
        # An orthogonal matrix the size of a CNN's dense layer takes seconds to draw, and learns no better.
        seed = int(self.rng.integers(2**31))
        return keras.initializers.VarianceScaling(2 if self.shape.orthogonal else 1, seed=seed)


def functional(inputs: Nest, outputs: Nest, name: str | None) -> keras.Model:
    with warnings.catch_warnings():
        # Inputs are named by their whole path, since a bare key could clash with a layer's name.
        warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
        return keras.Model(inputs, with_all_inputs(outputs, inputs), name=name)


class _OneHot(keras.Layer):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._leaf = leaf

    def call(self, index: Tensor) -> Tensor:
        return one_hot(index, self._leaf)


def _concatenate(parts: list[Tensor]) -> Tensor:
    parts = [x if len(x.shape) == 2 else layers.Reshape((math.prod(x.shape[1:]),))(x) for x in parts]
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)
