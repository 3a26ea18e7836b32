"""Turning raw observations and rewards into what networks learn from. All of it is float32."""

import types
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.backend.private_layers import replace_layers
from kerasrl.networks.encoders import wants_convolution
from kerasrl.spaces.observations import Leaf, ObservationLayout
from kerasrl.spaces.tables import Columns

# How a leaf reaches the networks: one-hot or in [0, 1]; as integers; or as floats that a network rescales.
Coding = Literal["coded", "integer", "unscaled"]

_CLIP = 10.0
# Of a large batch of images, only about so many pixels are measured.
_MEASURED_PIXELS = 2**20
# Bytes that are typically below this are codes. From about three times as much, they are a picture.
_CODE_LEVEL = 8.0


class Moments(keras.Layer):
    """A running mean and standard deviation. They are merged on the host, in float64."""

    def __init__(self, shape: tuple[int, ...], name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False, name="count")
        self.mean = self.add_weight(shape=shape, initializer="zeros", trainable=False, name="mean")
        self.stddev = self.add_weight(shape=shape, initializer="zeros", trainable=False, name="stddev")
        self.built = True

    def update(self, batch: np.ndarray) -> None:
        variables = self.count, self.mean, self.stddev
        count, mean, stddev = (backend.read(variable).astype(np.float64) for variable in variables)
        share = len(batch) / (count + len(batch))
        shift = batch.mean(axis=0, dtype=np.float64) - mean
        variance = (1 - share) * (stddev**2 + share * shift**2) + share * batch.var(axis=0, dtype=np.float64)
        for variable, value in zip(variables, (count + len(batch), mean + share * shift, np.sqrt(variance))):
            backend.write(variable, np.asarray(value, np.float32))

    def standardize(self, values: Tensor) -> Tensor:
        # Zeros until there are statistics, so that even the first rollout does not depend on the scale.
        # Not by a factor of 0, which LiteRT's converter folds into an empty constant.
        limit = _CLIP * ops.sign(self.count)
        scale = 1 / ops.maximum(self.stddev, 1e-6 * ops.abs(self.mean) + 1e-20)
        return ops.minimum(ops.maximum((values - self.mean) * scale, -limit), limit)

    def pixel_gain(self, lowest: float) -> Tensor:
        """What brings small codes near 1. For a picture it is `lowest`, however much of the picture is black."""
        # The mean square over the mean is the level of the values that are not 0.
        level = self.mean + ops.square(self.stddev) / ops.maximum(self.mean, 1e-20)
        level = ops.where(level > 0, level, 255.0)
        # It falls smoothly, so that data between the two kinds cannot flip from one scale to the other.
        return ops.maximum(1 / (level * ops.square(ops.maximum(level / _CODE_LEVEL, 1.0))), lowest)


class ObservationCoder(keras.Layer):
    """Normalises Box leaves, scales images and one-hot codes categories, under any leading axes.

    Attributes:
        shared_axes: For a Box that a user's network takes in any length, how many of its first axes share statistics.
    """

    moments: list[Moments]

    def __init__(self, observations: ObservationLayout, codings: Sequence[Coding], normalize: bool | str) -> None:
        super().__init__(name="observation_coder", dtype="float32")
        self.observations, self.codings = observations, tuple(codings)
        self.shared_axes: Mapping[int, int] = types.MappingProxyType({})
        self.set_normalizing(normalize)
        self.built = True

    def set_normalizing(self, normalize: bool | str, moments: Sequence[Moments] | None = None) -> None:
        """Takes a value of `normalize_observations`, with these statistics or with none yet."""
        leaves, self.normalize = self.observations.leaves, normalize
        self.normalized_leaves = tuple(
            index for index, pair in enumerate(zip(leaves, self.codings)) if _is_normalized(*pair, normalize)
        )
        if moments is None:
            # All pixels of an image share one mean and deviation, so that a convolution sees the same thing anywhere.
            shapes = [() if leaf.is_image else leaf.shape for leaf in leaves]
            moments = [Moments(shapes[i], f"moments_{i}") for i in self.normalized_leaves]
        replace_layers(self, "moments", list(moments), 0)

    def encode(self, values: Sequence[Tensor]) -> Nest:
        """The networks' input, nested like the space, from raw leaves."""
        coded = [_code(*row) for row in zip(values, self.observations.leaves, self.codings)]
        for index, moments in zip(self.normalized_leaves, self.moments):
            leaf, value = self.observations.leaves[index], ops.cast(values[index], "float32")
            # Dense layers learn far better from centred inputs.
            if leaf.is_image and self.normalize == "codes" and wants_convolution(leaf):
                coded[index] = value * moments.pixel_gain(pixel_scale(leaf))
            else:
                coded[index] = moments.standardize(value)
        for index, leaf in enumerate(self.observations.leaves):
            if leaf.columns is not None:
                coded[index] = _code_columns(ops.cast(values[index], "float32"), coded[index], leaf.columns)
        for index, mask in self.observations.masks.items():
            if index != mask:
                coded[index] = _without_padding(coded[index], coded[mask])
        return self.observations.nest(coded)

    def update(self, leaves: Sequence[np.ndarray]) -> None:
        for index, moments in zip(self.normalized_leaves, self.moments):
            batch = leaves[index]
            if index in self.observations.masks:
                if not len(batch := batch[leaves[self.observations.masks[index]]]):
                    continue
            elif index in self.shared_axes:
                batch = batch.reshape(-1, *batch.shape[1 + self.shared_axes[index] :])
            elif self.observations.leaves[index].is_image:
                batch = batch[:: 1 + batch.size // _MEASURED_PIXELS].ravel()
            elif self.observations.leaves[index].columns is not None and (missing := np.isnan(batch)).any():
                known = (~missing).sum(axis=0)
                means = np.where(
                    known, np.nansum(batch, axis=0, dtype=float) / np.maximum(known, 1), moments.mean.numpy()
                )
                batch = np.where(missing, means.astype(batch.dtype), batch)
            moments.update(batch)


class RewardScaler(keras.Layer):
    """Divides rewards by the root mean square of the discounted return, so that values are near 1.

    The standard deviation would not do: for a steady reward with no end it tends to 0.
    """

    def __init__(self) -> None:
        super().__init__(name="reward_scaler", dtype="float32")
        self.moments = Moments((), "returns")
        self.built = True

    def scale(self) -> Tensor:
        # Not the root of a sum of squares, which overflows float32 for returns above 1e19.
        mean, stddev = ops.abs(self.moments.mean), self.moments.stddev
        larger = ops.maximum(mean, stddev)
        safe = ops.where(larger > 0, larger, 1.0)
        return ops.where(larger > 0, safe * ops.sqrt(ops.square(mean / safe) + ops.square(stddev / safe)), 1.0)


def coded_shape(leaf: Leaf, coding: Coding, slots: int | None = None) -> tuple[Any, ...]:
    """For one observation, whose sets have so many slots."""
    if leaf.columns is not None:
        return (leaf.columns.coded_width,)
    shape = (int(leaf.sizes.sum()),) if leaf.sizes is not None and coding == "coded" else leaf.shape
    return shape if leaf.set_path is None else (slots, *shape)


def one_hot(index: Tensor, leaf: Leaf) -> Tensor:
    """A category leaf's indices as one flat vector, with a 1 for each entry."""
    assert leaf.sizes is not None
    if not leaf.shape:
        return ops.one_hot(index, int(leaf.sizes), dtype="float32")
    sizes = leaf.sizes.ravel()
    axis = len(index.shape) - len(leaf.shape)
    if len(leaf.shape) > 1:
        index = ops.reshape(index, (-1, *ops.shape(index)[1:axis], len(sizes)))
    entries = np.repeat(np.arange(len(sizes)), sizes).astype(np.int32)
    choices = np.concatenate([np.arange(size) for size in sizes]).astype(np.int32)
    return ops.cast(ops.equal(ops.take(index, entries, axis=axis), choices), "float32")


def pixel_scale(leaf: Leaf) -> float:
    return 1 / max(float(leaf.space.high.max()), 1.0)


def may_hold_codes(leaf: Leaf, coding: Coding) -> bool:
    """Whether scaling this leaf as pixels would flatten small values."""
    return leaf.is_image and coding == "coded" and 1 / pixel_scale(leaf) > _CODE_LEVEL


def _is_normalized(leaf: Leaf, coding: Coding, normalize: bool | str) -> bool:
    if leaf.is_image:
        return may_hold_codes(leaf, coding) if normalize == "codes" else normalize == "all" and coding == "coded"
    return bool(normalize) and leaf.is_box and coding != "integer"


def _code(value: Tensor, leaf: Leaf, coding: Coding) -> Tensor:
    if leaf.sizes is not None and leaf.start.any():
        value = value - leaf.start.astype(np.int32)
    if coding == "integer":
        return value
    if leaf.sizes is not None and coding == "coded":
        return one_hot(value, leaf)
    value = ops.cast(value, "float32")
    return value * pixel_scale(leaf) if leaf.is_image and coding == "coded" else value


def _without_padding(items: Tensor, mask: Tensor) -> Tensor:
    for _ in range(len(items.shape) - len(mask.shape)):
        mask = ops.expand_dims(mask, -1)
    return ops.where(mask > 0, items, ops.zeros_like(items))


def _code_columns(raw: Tensor, scaled: Tensor, columns: Columns) -> Tensor:
    """The numbers, with 0 for a missing one; a one-hot code for each category; and a flag for each gap."""
    places = {name: place for place, name in enumerate(columns.names)}
    bounds = [(0, len(columns.labels[name]) - 1) if name in columns.labels else (-3e38, 3e38) for name in places]
    low, high = np.array(bounds, np.float32).T
    known = ops.logical_and(raw >= low, raw <= high)
    numbers = [place for name, place in places.items() if name not in columns.labels]
    entries = [places[name] for name, labels in columns.labels.items() for _ in labels]
    codes = np.array([code for labels in columns.labels.values() for code in range(len(labels))], np.float32)

    def take(values: Tensor, index: Sequence[int]) -> Tensor:
        return ops.take(values, np.array(index, np.int32), axis=len(values.shape) - 1)

    # By `isnan`, or ONNX's converter would multiply the NaN by 0.
    parts = [take(ops.where(ops.isnan(raw), 0.0, scaled), numbers)] if numbers else []
    parts += [ops.cast(ops.equal(take(raw, entries), codes), "float32")] if entries else []
    parts += [take(1 - ops.cast(known, "float32"), [places[name] for name in columns.gaps])] if columns.gaps else []
    return ops.concatenate(parts, axis=-1)
