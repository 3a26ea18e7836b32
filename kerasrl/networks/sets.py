"""The default layers for sets (Zaheer et al., 2017, arXiv:1703.06114). Their cost is linear in the items."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import layers, ops

from kerasrl._types import Tensor

ITEM_UNITS = (64, 64)
# Below any activation, also in float16.
_LOWEST = -6e4


class Items(NamedTuple):
    """`[batch, slots, features]`, and `[batch, slots]` with 0 for padding."""

    features: Tensor
    mask: Tensor


class Summary(keras.Layer):
    """The mean and the maximum of each feature over a set, and the log of its size. An empty set gives zeros."""

    def call(self, features: Tensor, present: Tensor) -> Tensor:
        present = ops.expand_dims(ops.cast(present, features.dtype), -1)
        count = ops.sum(present, axis=1)
        mean = ops.sum(features * present, axis=1) / ops.maximum(count, 1)
        highest = ops.max(features * present + _LOWEST * (1 - present), axis=1) * ops.minimum(count, 1)
        return ops.concatenate([mean, highest, ops.log(1 + count)], axis=1)

    def compute_output_shape(self, features_shape: tuple[int, ...]) -> tuple[int, ...]:
        return features_shape[0], 2 * features_shape[-1] + 1


class Flatten(keras.Layer):
    """Makes each item one vector."""

    def call(self, items: Tensor) -> Tensor:
        return ops.reshape(items, (*ops.shape(items)[:2], self.compute_output_shape(items.shape)[-1]))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], math.prod(shape[2:]))


def summarize(sets: Sequence[Items], rest: Sequence[Tensor]) -> Tensor:
    """One vector for each observation."""
    parts = [*rest, *(Summary()(*items) for items in sets)]
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)


def relate(
    sets: list[Items],
    rest: Sequence[Tensor],
    units: Sequence[int],
    activation: object,
    dense: Callable[[Tensor, int], Tensor],
) -> list[Items]:
    """Layers that all items of a set share. In each, an item also sees the `rest`, and a summary of every set."""
    for width in units:
        seen = summarize(sets, rest)
        # From zero, so that an item depends on the others only as far as that pays. It then suits other sizes better.
        shifts = [layers.Dense(width, use_bias=False, kernel_initializer="zeros")(seen) for _ in sets]
        sums = [dense(items.features, width) + ops.expand_dims(shift, 1) for items, shift in zip(sets, shifts)]
        sets = [Items(layers.Activation(activation)(x), items.mask) for x, items in zip(sums, sets)]
    return sets
