from types import SimpleNamespace

import numpy as np
import pytest

from kerasrl.compat.policy import BoltzmannQPolicy, EpsGreedyQPolicy, GreedyQPolicy, LinearAnnealedPolicy
from kerasrl.compat.random import GaussianWhiteNoiseProcess, OrnsteinUhlenbeckProcess


@pytest.mark.parametrize(
    ("policy", "q_values", "shares"),
    [
        (GreedyQPolicy(), [1, 3, 2], [0, 1, 0]),
        (EpsGreedyQPolicy(), [1, 0], [0.95, 0.05]),
        (EpsGreedyQPolicy(0.6), [1, 3, 2], [0.2, 0.6, 0.2]),
        (BoltzmannQPolicy(), np.log([1, 2, 7]), [0.1, 0.2, 0.7]),
        (BoltzmannQPolicy(tau=0.5), np.log([1, 3]), [0.1, 0.9]),
        (BoltzmannQPolicy(), [600, 1e6], [0.5, 0.5]),
        (BoltzmannQPolicy(tau=2, clip=(0, np.log(3))), [-9, 9], [0.25, 0.75]),
    ],
)
def test_policies_choose_in_these_shares(policy, q_values, shares):
    actions = [policy.select_action(q_values=np.array(q_values)) for _ in range(5000)]
    # Four standard errors.
    np.testing.assert_allclose(np.bincount(actions, minlength=len(shares)) / 5000, shares, atol=0.03)


@pytest.mark.parametrize(
    ("training", "step", "eps"), [(True, 0, 1), (True, 50, 0.6), (True, 999, 0.2), (False, 0, 0.05)]
)
def test_annealing_sets_the_inner_attribute(training, step, eps):
    policy = LinearAnnealedPolicy(EpsGreedyQPolicy(), "eps", value_max=1, value_min=0.2, value_test=0.05, nb_steps=100)
    policy._set_agent(SimpleNamespace(training=training, step=step))
    policy.select_action(q_values=np.zeros(2))
    assert policy.inner_policy.eps == pytest.approx(eps)
    assert dict(zip(policy.metrics_names, policy.metrics)) == {"mean_eps": pytest.approx(eps)}


def test_annealing_needs_the_attribute():
    with pytest.raises(ValueError, match="'tau'"):
        LinearAnnealedPolicy(EpsGreedyQPolicy(), "tau", 1, 0.1, 0.1, 100)


@pytest.fixture
def draws_ones(monkeypatch):
    monkeypatch.setattr(np.random, "standard_normal", np.ones)


def test_white_noise_anneals_by_sample(draws_ones):
    process = GaussianWhiteNoiseProcess(mu=10, sigma=3, sigma_min=1, n_steps_annealing=2, size=2)
    assert [process.sample().tolist() for _ in range(4)] == [[13, 13], [12, 12], [11, 11], [11, 11]]


def test_ornstein_uhlenbeck_follows_its_equation(draws_ones):
    process = OrnsteinUhlenbeckProcess(theta=2, mu=1, sigma=4, dt=0.25)
    # From 1 + 4, each step halves the distance to 1 and adds 4 * sqrt(0.25).
    assert process.sample().tolist() == [5]
    process.x_prev = np.array([9.0])
    assert [process.sample().item() for _ in range(2)] == [7, 6]
    process.reset_states()
    assert process.x_prev.tolist() == [5]
