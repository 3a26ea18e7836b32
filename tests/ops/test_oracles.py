"""The expected numbers were computed on these inputs by rlax 0.1.9 and Stable-Baselines3 2.9.2."""

import numpy as np
import pytest
from keras import ops as K

from kerasrl import ops


def tensor(*values, dtype="float32"):
    return K.convert_to_tensor(np.array([values]), dtype)


def close(actual, expected):
    np.testing.assert_allclose(np.ravel(K.convert_to_numpy(actual)), expected, atol=2e-5)


REWARDS, RATIOS = tensor(1, -0.5, 2, 0, 0.7), tensor(0.5, 1.7, 0.9, 2.5, 0.3)
VALUES = tensor(0.3, 1.2, -0.4, 0.8, 0.1)
SEQUENCE = {
    "rewards": REWARDS,
    "discounts": tensor(0.9, 0.9, 0, 0.9, 0.9),
    "values": VALUES,
    "next_values": tensor(1.2, -0.4, 0.8, 0.1, -1.5),
    "ends": tensor(0, 0, 1, 0, 0, dtype="bool"),
}
# The second step is truncated, and its final observation has the value 5.
TRUNCATED = SEQUENCE | {
    "discounts": tensor(*[0.9] * 5),
    "next_values": tensor(1.2, 5, 0.8, 0.1, -1.5),
    "ends": tensor(0, 1, 0, 0, 0, dtype="bool"),
}


def test_gae_matches_rlax():
    close(ops.generalized_advantages(**SEQUENCE, lambda_=0.8), [1.54096, -0.332, 2.4, -1.25, -0.75])


def test_gae_across_a_truncation_matches_stable_baselines3():
    close(ops.generalized_advantages(**TRUNCATED, lambda_=0.8), [3.796, 2.8, 2.22, -1.25, -0.75])


def test_gae_at_lambda_zero_is_the_td_error():
    close(ops.generalized_advantages(**SEQUENCE, lambda_=0.0), [1.78, -2.06, 2.4, -0.71, -0.75])


def test_vtrace_matches_rlax():
    targets, advantages = ops.vtrace(**SEQUENCE, ratios=RATIOS, lambda_=0.8, rho_clip=1.5)
    close(targets, [0.63747, -0.3348, 1.76, -0.427, -0.125])
    close(advantages, [0.33747, -0.7572, 2.16, -1.308, -0.225])


def test_vtrace_with_equal_policies_is_gae_across_a_truncation():
    targets, advantages = ops.vtrace(**TRUNCATED, ratios=K.ones((1, 5)), lambda_=0.8)
    close(advantages, [3.796, 2.8, 2.22, -1.25, -0.75])
    close(targets - VALUES, [3.796, 2.8, 2.22, -1.25, -0.75])


def test_losses_match_rlax():
    close(K.mean(ops.clipped_surrogate_loss(ratios=RATIOS, advantages=REWARDS, clip_range=0.2)), [-0.332])
    close(ops.huber_loss(REWARDS), [0.5, 0.125, 1.5, 0.0, 0.245])
    close(ops.quantile_loss(targets=REWARDS, quantiles=VALUES[:, :4]), [0.97113])


def test_distributions_match_rlax():
    categorical = ops.Categorical(VALUES[:, :4])
    close(categorical.entropy(), [1.24364])
    close(categorical.log_prob(K.convert_to_tensor([2])), [-2.42364])
    normal = ops.Normal(VALUES[:, :2], RATIOS[:, :2])
    close(normal.log_prob(REWARDS[:, :2]), [-3.15536])
    close(normal.entropy(), [2.67536])


def test_squashed_normal_matches_stable_baselines3():
    action, log_prob = ops.SquashedNormal(VALUES[:, :2], REWARDS[:, :2] - 1).sample_with_log_prob(RATIOS[:, :2])
    close(action, [0.66404, 0.9185])
    close(log_prob, [0.52918])


def test_factors_are_independent():
    joint = ops.Categorical(VALUES, sizes=(2, 3))
    parts = ops.Categorical(VALUES[:, :2]), ops.Categorical(VALUES[:, 2:])
    close(joint.entropy(), K.convert_to_numpy(parts[0].entropy() + parts[1].entropy()))
    close(joint.probabilities(), np.hstack([part.probabilities() for part in parts])[0])
    close(joint.mode(), [1, 1])


@pytest.mark.parametrize("kind", ["categorical", "epsilon"])
def test_draws_follow_the_probabilities(kind):
    scores, mask = K.tile(VALUES, (20_000, 1)), np.tile([True, False, True, True, True], (20_000, 1))
    policy = ops.Categorical(scores, mask) if kind == "categorical" else ops.EpsilonGreedy(scores, 0.4, mask)
    noise = K.convert_to_tensor(np.random.default_rng(0).gumbel(size=(20_000, 6)), "float32")
    shares = np.bincount(policy.sample(noise), minlength=5) / 20_000
    assert shares[1] == 0
    np.testing.assert_allclose(shares, policy.probabilities()[0], atol=0.015)


def test_padding_does_not_count():
    weight = tensor(1, 0, 1, 0, 0)
    close(ops.weighted_mean(REWARDS, weight), [1.5])
    close(ops.standardize(REWARDS, weight)[:, :3:2], [-1, 1])


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        ops.weighted_mean(K.ones((4, 1)), K.ones(4))
