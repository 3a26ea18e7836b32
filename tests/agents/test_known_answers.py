"""Tasks whose values and best actions are known."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras.optimizers import SGD, Adam

import kerasrl
from tests.toys import (
    AGENTS,
    CONTINUOUS,
    DISCRETE,
    ON_POLICY,
    RAW,
    Bandit,
    Random,
    Steady,
    action_space_for,
    fit,
    small,
)

QUICK_TARGETS = {"target_update_period": 1, "target_update_rate": 0.2, "updates_per_step": 1}


def learner(cls, rate=0.01, **options):
    return small(cls, Adam(rate), **({} if cls in ON_POLICY else QUICK_TARGETS) | options)


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.slow
def test_truncation_bootstraps(cls):
    agent = learner(cls, gamma=0.9, **{"entropy_weight": 0.0} if cls is kerasrl.SAC else {})
    fit(agent, lambda: Steady(action_space_for(cls)), 12_000 if cls in ON_POLICY else 900, num_envs=2)
    assert agent.value([1.0]) == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    "options",
    [{"dueling": True, "double": False}, {"dueling": True, "quantiles": 5, "n_step": 4, "prioritized": True}],
)
def test_dqn_heads_and_replays_combine(options):
    options = dict(options)
    replay = kerasrl.PrioritizedReplayBuffer(500) if options.pop("prioritized", False) else None
    agent = learner(kerasrl.DQN, gamma=0.9, replay=replay, normalize_rewards=True, **options)
    fit(agent, Steady(reward=100.0), 900)
    np.testing.assert_allclose(agent.action_values([1.0]), 1000, rtol=0.04)


@pytest.mark.parametrize("cls", [kerasrl.DQN, *CONTINUOUS])
def test_priorities_follow_the_errors(cls):
    replay = kerasrl.PrioritizedReplayBuffer(64, alpha=1.0)
    agent = small(cls, SGD(0.0), replay=replay, gamma=0.0, updates_per_step=2, **RAW)
    env = Bandit(action_space_for(cls), lambda action: 100 * (np.sum(action) > 0))
    fit(agent, env, 64)
    assert np.mean(agent.replay.sample(1000)["reward"] == 100) > 0.9


@pytest.mark.parametrize("cls", [*ON_POLICY, *CONTINUOUS])
@pytest.mark.slow
def test_an_uneven_box_is_scaled_once(cls):
    space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1000]))
    env = Bandit(space, lambda action: -np.sum(np.square((action - [-0.5, 800]) / [1, 500])))
    options = RAW | ({"entropy_weight": 0.01} if cls is kerasrl.SAC else {})
    agent = learner(cls, 0.003, **options) if cls in ON_POLICY else learner(cls, warmup_steps=300, **options)
    fit(agent, env, 10_000 if cls in ON_POLICY else 1000)
    assert agent.act([1.0]) == pytest.approx([-0.5, 800], rel=0.15, abs=0.15)


@pytest.mark.parametrize("cls", DISCRETE)
@pytest.mark.parametrize(
    ("space", "best"), [(spaces.MultiDiscrete([3, 2], start=[-1, 4]), [0, 5]), (spaces.MultiBinary(3), [1, 0, 1])]
)
@pytest.mark.slow
def test_factored_actions_are_learned(cls, space, best):
    agent = learner(cls)
    fit(agent, Bandit(space, lambda action: np.sum(action == best)), 400 if cls is kerasrl.DQN else 1500)
    assert agent.act([1.0]).tolist() == best


def test_dqn_loss_matches_rlax():
    """`rlax.double_q_learning` gives the error -1.2 for these values."""
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, use_bias=False)])
    given = {"observation_space": Steady.observation_space, "action_space": spaces.Discrete(3)}
    agent = small(kerasrl.DQN, network=network, compile_with={"loss": "mse"}, **given)
    network.set_weights([np.array([[1, 2, 0.5]])])
    agent.target_network.set_weights([np.array([[3, -1, 4.0]])])
    data = {"observation": [[1.0]], "next_observation": [[1.0]], "action": [0], "reward": [0.7], "discount": [0.9]}
    logs = agent.train_step(
        {key: keras.ops.convert_to_tensor(value) for key, value in (data | {"weight": [1.0]}).items()}
    )
    assert (float(logs["loss"]), float(logs["priority"][0])) == pytest.approx((1.44, 1.2))


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DQN, kerasrl.SAC])
@pytest.mark.slow
def test_normalisers_give_the_policy_of_unit_scale(cls):
    class Scaled(Random):
        def __init__(self, observations, rewards):
            super().__init__(spaces.Box(observations, 2 * observations, (3,)), action_space_for(cls))
            self.rewards = rewards

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * self.rewards, *rest

    with pytest.warns(UserWarning, match="normalize_rewards=True` and `normalize_observations=True") as caught:
        fit(small(cls, **RAW), Scaled(1e4, 2.6e8))
    assert sum("normalize" in str(warning.message) for warning in caught) == 1
    unit, large = (small(cls, normalize_observations=True, normalize_rewards=True) for _ in range(2))
    fit(unit, Scaled(1, 1), 128)
    fit(large, Scaled(1e4, 2.6e8), 128)
    observation = np.array([1.2, 1.9, 1.5])
    assert large.value(observation * 1e4) == pytest.approx(unit.value(observation) * 2.6e8, rel=0.01)
    assert large.act(observation * 1e4) == pytest.approx(unit.act(observation), abs=0.01)


class Cue(Random):
    """Shows a side in its first step, and rewards the action that names it two steps later."""

    def __init__(self):
        super().__init__(spaces.Dict(cue=spaces.Discrete(3)), spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return {"cue": self.side}, {"action_mask": [1, 1, 0]}

    def step(self, action):
        self.t += 1
        assert action < 2
        return {"cue": 2}, float(self.t == 3 and action == self.side), self.t == 3, False, {"action_mask": [1, 1, 0]}


@pytest.mark.parametrize("cls", ON_POLICY)
@pytest.mark.slow
def test_a_recurrent_agent_remembers_in_act_evaluate_and_export(cls, tmp_path):
    import tensorflow as tf

    agent = learner(cls, recurrent_units=8, rollout_steps=128, **{"batch_size": 64} if cls is kerasrl.PPO else {})
    fit(agent, Cue, 8000)
    assert agent.evaluate(Cue, 20, verbose=0)["episode_return"] == 1
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy").signatures["serving_default"]
    mask = np.array([[True, True, False]] * 2)
    for side in (0, 1):
        agent.reset_state()
        assert [agent.act({"cue": cue}, action_mask=mask[0]) for cue in (side, 2, 2)][-1] == side
    state, served = None, {"next_state": tf.zeros((2, 16))}
    for cues in ([0, 1], [2, 2], [2, 2]):
        actions, state = agent.predict({"cue": cues}, action_mask=mask, state=state)
        served = policy(observation_cue=tf.constant(cues, "int64"), action_mask=mask, state=served["next_state"])
    assert actions.tolist() == served["action"].numpy().tolist() == [0, 1]
    np.testing.assert_allclose(state, served["next_state"], atol=1e-5)


@pytest.mark.parametrize("options", [{"normalize_observations": True}, {"recurrent_units": 4, "rollout_steps": 96}])
def test_ppo_that_does_not_move_has_ratio_one(options):
    logs = fit(small(kerasrl.PPO, SGD(0.0), **options), Random, 200, num_envs=3)
    assert max(logs["approx_kl"]) < 1e-7
    assert logs["clip_fraction"] == [0, 0]


def test_target_kl_ends_a_rollout_early():
    agent = small(kerasrl.PPO, Adam(0.5), update_epochs=20, target_kl=1e-4)
    fit(agent, Random, 16, epochs=1)
    assert agent.updates == int(agent.optimizer.iterations) == 2


def test_td3_delays_its_actor():
    agent = small(kerasrl.TD3, policy_delay=3)
    logs = fit(agent, Random(action_space=action_space_for(kerasrl.TD3)), 64)
    assert (int(agent.critic_optimizer.iterations), int(agent.actor_optimizer.iterations)) == (12, 4)
    assert np.isfinite(logs["actor_loss"]).all()


def test_ornstein_uhlenbeck_noise_has_its_correlation():
    given = {"observation_space": Steady.observation_space, "action_space": spaces.Box(-1, 1, (1,))}
    agent = kerasrl.DDPG(noise=kerasrl.OrnsteinUhlenbeckNoise(0.05, theta=0.2), warmup_steps=0, seed=0, **given)
    noise = np.ravel([agent.act([1.0], deterministic=False) for _ in range(4000)]) - agent.act([1.0])
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(0.8, abs=0.03)
    assert noise.std() == pytest.approx(0.05 / 0.6, rel=0.1)
