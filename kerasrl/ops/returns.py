"""Targets and advantages along sequences. Every argument has the shape `[batch, time]`.

`next_values` are the values of the observations that steps led to, so at an episode's end the value of
its final observation. `discounts` are 0 after termination, and `ends` are true after termination or
truncation. That is what lets a truncated episode bootstrap without leaking into the next.
"""

from keras import ops

from kerasrl._types import Tensor
from kerasrl.ops.losses import require_same_shape


def generalized_advantages(
    *, rewards: Tensor, discounts: Tensor, values: Tensor, next_values: Tensor, ends: Tensor, lambda_: float
) -> Tensor:
    """GAE (Schulman et al., 2016, arXiv:1506.02438), in time linear in the sequence's length."""
    require_same_shape(rewards=rewards, discounts=discounts, values=values, next_values=next_values, ends=ends)
    errors = rewards + discounts * next_values - values
    return _backward_sum(errors, ops.where(ends, 0.0, discounts * lambda_))


def vtrace(
    *,
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    next_values: Tensor,
    ends: Tensor,
    ratios: Tensor,
    lambda_: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018, arXiv:1802.01561): the value targets and the policy's advantages.

    `ratios` are the probabilities of the actions under the present policy over those under the one that
    acted. With `lambda_` below 1, advantages bootstrap from a mix of the next target and the next value.
    """
    require_same_shape(
        rewards=rewards, discounts=discounts, values=values, next_values=next_values, ends=ends, ratios=ratios
    )
    errors = rewards + discounts * next_values - values
    rhos, carried = ops.minimum(ratios, rho_clip), ops.where(ends, 0.0, discounts * lambda_)
    corrections = _backward_sum(rhos * errors, carried * ops.minimum(ratios, trace_clip))
    next_corrections = ops.concatenate([corrections[:, 1:], ops.zeros_like(corrections[:, :1])], axis=1)
    return values + corrections, rhos * (errors + carried * next_corrections)


def _backward_sum(terms: Tensor, decays: Tensor) -> Tensor:
    """`sums[t] = terms[t] + decays[t] * sums[t + 1]`."""

    def step(later: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        total = row[0] + row[1] * later
        return total, total

    rows = ops.transpose(ops.stack([terms, decays]), (2, 0, 1))
    _, sums = ops.scan(step, ops.zeros_like(rows[0, 0]), rows, reverse=True)
    return ops.transpose(sums)
