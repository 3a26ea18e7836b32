"""Every agent values the mean return, also where most of it comes from a rare reward."""

import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import Bandit, Steady, action_space_for, fit, small

ROWS = 2000


def learn_from_logs(cls, action, reward, updates, **options):
    given = {"observation_space": Steady.observation_space, "action_space": action_space_for(cls)}
    agent, seen = small(cls, batch_size=128, rollout_steps=256, **given, **options), np.ones((ROWS, 1), "float32")
    steps = {"observation": seen, "next_observation": seen, "terminated": np.ones(ROWS, bool)}
    agent.replay.extend(steps | {"action": action, "reward": reward})
    for rate in (0.03, 0.002):
        agent.optimizer.learning_rate = rate
        fit(agent, None, updates, epochs=1)
    return agent


@pytest.mark.parametrize("normalize", ["auto", False])
@pytest.mark.parametrize("variant", ["plain", "quantiles", "priorities"])
@pytest.mark.slow
def test_dqn_prefers_a_rare_sale_to_a_smaller_sure_one(variant, normalize):
    action = np.arange(ROWS) % 2
    reward = np.where(action == 0, 400.0 * (np.arange(ROWS) % 40 == 0), 5.0)
    options = {"quantiles": {"quantiles": 4}, "priorities": {"replay": kerasrl.PrioritizedReplayBuffer(ROWS)}}
    options = {"normalize_observations": False, "normalize_rewards": normalize, **options.get(variant, {})}
    agent = learn_from_logs(kerasrl.DQN, action, reward, 600, **options)
    np.testing.assert_allclose(agent.action_values([1.0]), [20, 5], atol=2)


def rare_sale(period):
    """A payoff that is 400 once in `period` calls."""
    calls = iter(range(1, 10**9))
    return lambda: 400.0 * (next(calls) % period == 0)


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.PPO, kerasrl.IMPALA])
@pytest.mark.slow
def test_a_critic_values_a_reward_that_most_batches_lack(cls):
    sale = rare_sale(50)
    agent = small(cls, hidden_units=())
    env = Bandit(spaces.Discrete(2), lambda action: sale())
    fit(agent, env, 9600, epochs=1)
    assert agent.value([1.0]) == pytest.approx(8, rel=0.2)


def test_ppo_prefers_a_sale_that_most_minibatches_lack():
    sale = rare_sale(100)
    agent = small(kerasrl.PPO, rollout_steps=1024, batch_size=32)
    fit(agent, Bandit(spaces.Discrete(2), lambda action: 1.0 if action else sale()), 8192)
    assert agent.act([1.0]) == 0
