"""The normalisers' update on tensors, for compiled cycles."""

from keras import ops

from kerasrl._types import Tensor
from kerasrl.learning.scaling import Scaling
from kerasrl.networks.normalizers import Moments
from kerasrl.spaces.observations import Observation


def see_observations(scaling: Scaling, frame: Observation, healthy: Tensor = True) -> None:
    for index, moments in zip(scaling.coder.normalized_leaves, scaling.coder.moments):
        _merge(moments, frame.leaves[index], healthy)


def see_returns(scaling: Scaling, discounted: Tensor, healthy: Tensor = True) -> None:
    if scaling.scaler is not None:
        _merge(scaling.scaler.moments, discounted, healthy)


def _merge(moments: Moments, values: Tensor, healthy: Tensor) -> None:
    """`Moments.update`, in float32, from `[time, copy]` values."""
    batch = ops.reshape(ops.cast(values, "float32"), (-1, *moments.mean.shape))
    count, mean, stddev = (ops.convert_to_tensor(v) for v in (moments.count, moments.mean, moments.stddev))
    share = batch.shape[0] / (count + batch.shape[0])
    # Around the first row, so that a feature that never varies has no deviation at all.
    offsets = batch - batch[0]
    center = ops.mean(offsets, axis=0)
    shift = (batch[0] - mean) + center
    # In units of the largest term, since a square overflows above 1e19.
    unit = ops.maximum(ops.maximum(stddev, ops.abs(shift)), ops.max(ops.abs(offsets), axis=0))
    unit = ops.where(unit > 0, unit, 1.0)
    spread = ops.mean(ops.square((offsets - center) / unit), axis=0)
    variance = (1 - share) * (ops.square(stddev / unit) + share * ops.square(shift / unit)) + share * spread
    moments.count.assign(ops.where(healthy, count + batch.shape[0], count))
    moments.mean.assign(ops.where(healthy, mean + share * shift, mean))
    moments.stddev.assign(ops.where(healthy, unit * ops.sqrt(variance), stddev))
