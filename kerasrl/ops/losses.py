"""Losses for each sample, and the small reductions around them."""

from keras import ops

from kerasrl import backend
from kerasrl._types import Tensor

# Below any real value or logit, yet finite, so that a probability of 0 times it is 0.
ILLEGAL = -1e30


def require_same_shape(**tensors: Tensor) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"Expected arguments of one shape. Received: {shapes}.")


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """The mean of `values * weight` over the samples that are not padding, which has the weight 0.

    Under a `tf.distribute` strategy it covers the whole batch, and not only this replica's rows.
    """
    require_same_shape(values=values, weight=weight)
    return backend.total(ops.sum(values * weight)) / ops.maximum(backend.total(ops.sum(ops.sign(weight))), 1.0)


def standardize(values: Tensor, weight: Tensor) -> Tensor:
    """`values` at mean 0 and variance 1, not counting padding."""
    centered = values - weighted_mean(values, weight)
    return centered / (ops.sqrt(weighted_mean(ops.square(centered), weight)) + 1e-8)


def select(values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` for each sample. `values` may have more axes after the one that `index` picks from."""
    axis = len(index.shape)
    chosen = one_hot_along(values, axis, index)
    for _ in values.shape[axis + 1 :]:
        chosen = ops.expand_dims(chosen, -1)
    return ops.sum(values * chosen, axis=axis)


def one_hot_along(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """For an axis whose size may be known only when the code runs, as a set's is."""
    if isinstance(values.shape[axis], int):
        return ops.one_hot(index, values.shape[axis], dtype=values.dtype)
    choices = ops.arange(ops.shape(values)[axis], dtype="int32")
    return ops.cast(ops.equal(ops.expand_dims(index, -1), choices), values.dtype)


def masked_argmax(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The index of the highest value among the legal ones."""
    return backend.argmax(values if mask is None else ops.where(mask, values, ILLEGAL))


def huber_loss(errors: Tensor, delta: float = 1.0) -> Tensor:
    """Quadratic within `delta` of 0, and linear beyond."""
    near = ops.clip(errors, -delta, delta)
    return near * (errors - 0.5 * near)


def quantile_loss(*, targets: Tensor, quantiles: Tensor, kappa: float = 1.0) -> Tensor:
    """The quantile Huber loss (Dabney et al., 2018, arXiv:1710.10044), summed over evenly spaced quantiles.

    Args:
        targets: Samples of the return, `[batch, samples]`.
        quantiles: The predictions, `[batch, quantiles]`, lowest first.
        kappa: Where the Huber loss turns linear.
    """
    count = quantiles.shape[-1]
    levels = ops.expand_dims((ops.arange(count, dtype="float32") + 0.5) / count, -1)
    errors = ops.expand_dims(targets, -2) - ops.expand_dims(quantiles, -1)
    losses = ops.where(errors < 0, 1 - levels, levels) * huber_loss(errors, kappa) / kappa
    return ops.sum(ops.mean(losses, axis=-1), axis=-1)


def clipped_surrogate_loss(*, ratios: Tensor, advantages: Tensor, clip_range: Tensor) -> Tensor:
    """PPO's objective (Schulman et al., 2017, arXiv:1707.06347), negated."""
    require_same_shape(ratios=ratios, advantages=advantages)
    clipped = ops.clip(ratios, 1 - clip_range, 1 + clip_range)
    return -ops.minimum(ratios * advantages, clipped * advantages)
