"""The maths of reinforcement learning in pure `keras.ops`, for use in a `train_step`."""

from kerasrl.ops.distributions import Categorical, Distribution, EpsilonGreedy, Joint, Normal, SquashedNormal
from kerasrl.ops.losses import (
    clipped_surrogate_loss,
    huber_loss,
    masked_argmax,
    quantile_loss,
    select,
    standardize,
    weighted_mean,
)
from kerasrl.ops.returns import generalized_advantages, vtrace

__all__ = [
    "Categorical",
    "Distribution",
    "EpsilonGreedy",
    "Joint",
    "Normal",
    "SquashedNormal",
    "clipped_surrogate_loss",
    "generalized_advantages",
    "huber_loss",
    "masked_argmax",
    "quantile_loss",
    "select",
    "standardize",
    "vtrace",
    "weighted_mean",
]
