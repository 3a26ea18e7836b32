import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

import kerasrl
from tests.agents.test_every_space import BOXES, CHOICES
from tests.toys import AGENTS, CONTINUOUS, ON_POLICY, VECTOR, Bandit, assert_same_weights, fit, small

ALL_CHOICES = spaces.Dict(z=CHOICES[0], a=spaces.Tuple(CHOICES[1:]))
ALL_BOXES = spaces.Tuple([BOXES[0], spaces.Dict(grid=BOXES[1], count=BOXES[2])])
MIXED = spaces.Dict(price=BOXES[0], order=spaces.Tuple([CHOICES[1], BOXES[2]]), product=CHOICES[0])
SHOP = spaces.Dict(price=spaces.Box(0, 10, (), np.float32), product=spaces.Discrete(3))


class Anything(Bandit):
    observation_space = VECTOR

    def __init__(self, action_space):
        super().__init__(action_space, lambda action: np.tanh(spaces.flatten(action_space, action).sum()))

    def reset(self, *, seed=None, options=None):
        return np.random.default_rng(seed).uniform(-1, 1, 3).astype("f") * (seed is not None), {}

    def step(self, action):
        return np.zeros(3, "f"), *super().step(action)[1:]


class Shop(Bandit):
    """The best product is sold out. The next best earns most at a price of 7."""

    def __init__(self):
        super().__init__(SHOP, lambda action: action["product"] - (action["price"] - 7) ** 2 / 10)

    def step(self, action):
        assert action["product"] != 2
        return super().step(action)

    def action_masks(self):
        return {"price": None, "product": np.int8([1, 1, 0])}


def space_for(cls):
    return MIXED if cls in ON_POLICY else ALL_BOXES if cls in CONTINUOUS else ALL_CHOICES


def assert_close(first, second):
    keras.tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), first, second)


@pytest.mark.parametrize(
    ("cls", "space"), [*((cls, space_for(cls)) for cls in AGENTS), (kerasrl.A2C, ALL_CHOICES), (kerasrl.A2C, ALL_BOXES)]
)
@pytest.mark.long
def test_from_fit_to_export(cls, space, tmp_path):
    def make():
        return Anything(space)

    agent = small(cls, normalize_observations=True)
    fit(agent, make, num_envs=2, workers=int(cls is kerasrl.PPO), validation_env=make, validation_episodes=1)
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, make, 32, num_envs=2)
    assert_same_weights(agent, loaded)

    observations = np.random.default_rng(0).normal(size=(5, 3)).astype("f")
    actions = keras.tree.map_structure(lambda *parts: np.array(parts), *map(agent.act, observations))
    assert all(space.contains(agent.act(observation, deterministic=False)) for observation in observations)
    assert_close(loaded.predict(observations), actions)
    assert_close(agent(observations), actions)
    loaded.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy")
    named = {"_".join(map(str, ("action", *path))): value for path, value in keras.tree.flatten_with_path(actions)}
    assert_close(policy.signatures["serving_default"](observation=observations), named)
    assert policy.signatures["sample"](observation=observations).keys() == named.keys()


@pytest.mark.parametrize("options", [{}, {"recurrent_units": 4}])
def test_a_masked_choice_and_its_price_are_learned(options):
    agent = small(kerasrl.PPO, keras.optimizers.Adam(0.01), rollout_steps=128, batch_size=128, **options)
    fit(agent, Shop, 6000)
    action = agent.act([1], action_mask=[1, 1, 0])
    assert (action["product"], action["price"]) == (1, pytest.approx(7, abs=0.7))
    assert agent.action_probabilities([1], action_mask=[1, 1, 0])[2] == 0


def test_a_vector_environment_gets_a_batch_for_each_part():
    assert np.isfinite(fit(small(kerasrl.PPO), gymnasium.vector.SyncVectorEnv([Shop] * 2))["loss"]).all()


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DQN, kerasrl.SAC])
def test_own_loops_and_demonstrations(cls):
    space, observation = space_for(cls), np.ones(3, "f")
    agent = small(cls, observation_space=VECTOR, action_space=space)
    for _ in range(32):
        agent.observe(observation, agent.act(observation, deterministic=False), 0.0, observation, True)
    assert np.isfinite(agent.update()["loss"])
    space.seed(0)
    shown = space.sample()
    agent.imitate({"observation": [observation] * 4, "action": [shown] * 4}, 150, learning_rate=0.01, verbose=0)
    width = spaces.flatten_space(space).high - spaces.flatten_space(space).low
    assert (np.abs(spaces.flatten(space, agent.act(observation)) - spaces.flatten(space, shown)) <= 0.1 * width).all()


def test_a_tensor_environment():
    class TensorShop(kerasrl.envs.TensorEnv):
        observation_space, action_space = VECTOR, SHOP

        def reset(self, batch_size, seed):
            return keras.ops.zeros((batch_size, 3))

        def observe(self, state):
            return state

        def step(self, state, action, seed):
            reward = keras.ops.cast(action["product"], "float32") - (action["price"] - 7) ** 2 / 10
            return state, reward, reward < 100, {}

    agent = small(kerasrl.PPO, keras.optimizers.Adam(0.01), rollout_steps=128, batch_size=128)
    fit(agent, TensorShop(), 6000)
    assert agent.evaluate(TensorShop(), 1, verbose=0)["episode_return"] > 1.9


def test_the_joint_distribution_against_scipy():
    logits, mean = np.float32([[0.5, -1, 2, 0, 1]]), np.float32([[0.3, -0.2]])
    joint = kerasrl.ops.Joint(kerasrl.ops.Categorical(logits, None, (3, 2)), kerasrl.ops.Normal(mean, 0.5))
    first, second = (np.exp(part) / np.exp(part).sum() for part in np.split(logits[0], [3]))
    normal = stats.norm(mean[0], 0.5)
    expected = np.log(first[1] * second[0]) + normal.logpdf([0, 1]).sum()
    np.testing.assert_allclose(joint.log_prob(keras.ops.array([[1.0, 0, 0, 1]])), [expected], rtol=1e-5)
    entropy = stats.entropy(first) + stats.entropy(second) + normal.entropy().sum()
    np.testing.assert_allclose(joint.entropy(), [entropy], rtol=1e-5)
    np.testing.assert_allclose(joint.mode(), [[2, 1, 0.3, -0.2]])
