"""The normalisers' update on tensors, for compiled cycles."""

import functools

from keras import ops

from kerasrl._types import Tensor
from kerasrl.learning.scaling import Scaling
from kerasrl.networks.normalizers import Moments
from kerasrl.spaces.observations import Observation


def see_observations(scaling: Scaling, frame: Observation, healthy: Tensor = True) -> None:
    coder, masks = scaling.coder, scaling.coder.observations.masks
    for index, moments in zip(coder.normalized_leaves, coder.moments):
        present = frame.leaves[masks[index]] if index in masks else None
        _merge(moments, frame.leaves[index], healthy, coder.shared_axes.get(index, 0), present)


def see_returns(scaling: Scaling, discounted: Tensor, healthy: Tensor = True) -> None:
    if scaling.scaler is not None:
        _merge(scaling.scaler.moments, discounted, healthy)


def _merge(moments: Moments, values: Tensor, healthy: Tensor, shared_axes: int = 0, present: Tensor = None) -> None:
    """`Moments.update`, in float32, from `[time, copy]` values. Of a set's, only those that are `present` count."""
    batch = ops.reshape(ops.cast(values, "float32"), (-1, *moments.mean.shape[shared_axes:]))
    size, first, average = batch.shape[0], batch[0], functools.partial(ops.mean, axis=0)
    if present is not None:
        weight = ops.reshape(ops.cast(present, "float32"), (-1,) + (1,) * len(first.shape))
        size, first = ops.sum(weight), ops.take(batch, ops.argmax(ops.ravel(weight)), axis=0)
        batch, healthy = ops.where(weight > 0, batch, first), ops.logical_and(healthy, size > 0)
        average = functools.partial(_weighted_sum, weight / ops.maximum(size, 1.0))
    count, mean, stddev = (ops.convert_to_tensor(v) for v in (moments.count, moments.mean, moments.stddev))
    share = size / (count + size)
    # Around the first row, so that a feature that never varies has no deviation at all.
    offsets = batch - first
    center = average(offsets)
    shift = (first - mean) + center
    # In units of the largest term, since a square overflows above 1e19.
    unit = ops.maximum(ops.maximum(stddev, ops.abs(shift)), ops.max(ops.abs(offsets), axis=0))
    unit = ops.where(unit > 0, unit, 1.0)
    spread = average(ops.square((offsets - center) / unit))
    variance = (1 - share) * (ops.square(stddev / unit) + share * ops.square(shift / unit)) + share * spread
    moments.count.assign(ops.where(healthy, count + size, count))
    moments.mean.assign(ops.where(healthy, mean + share * shift, mean))
    moments.stddev.assign(ops.where(healthy, unit * ops.sqrt(variance), stddev))


def _weighted_sum(weight: Tensor, values: Tensor) -> Tensor:
    return ops.sum(weight * values, axis=0)
