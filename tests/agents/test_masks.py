import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from keras import Input, Sequential, layers
from keras.optimizers import Adam

import kerasrl
from tests.toys import DISCRETE, VECTOR, Random, Steady, fit, recording, small


class Masked(Random):
    """Each step forbids a random choice of each factor. The final mask allows nothing."""

    def __init__(self, source="info", action_space=None):
        super().__init__(action_space=action_space or spaces.Discrete(3, start=-1))
        self.source, self.sizes = source, np.ravel(getattr(self.action_space, "nvec", 3))
        self.inner = self.observation_space
        if source == "observation":
            self.observation_space = spaces.Dict(x=self.inner, action_mask=spaces.MultiBinary(int(self.sizes.sum())))
        if source == "method":
            self.action_masks = lambda: np.concatenate(self.masks)

    def reset(self, *, seed=None, options=None):
        return self.dress(super().reset(seed=seed)[0], False)

    def step(self, action):
        assert all(mask[index] for mask, index in zip(self.masks, np.ravel(action - self.action_space.start)))
        observation, reward, terminated, truncated, _ = super().step(action)
        observation, info = self.dress(observation, terminated or truncated)
        return observation, reward, terminated, truncated, info

    def dress(self, observation, final):
        self.masks = [np.int8((np.arange(n) != self.np_random.integers(n)) & (not final)) for n in self.sizes]
        if self.source == "observation":
            observation["action_mask"] = np.concatenate(self.masks)
        mask = self.masks[0] if len(self.masks) == 1 else tuple(self.masks)
        return observation, {"action_mask": mask} if self.source == "info" else {}


@pytest.mark.parametrize("cls", DISCRETE)
@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.slow
def test_no_illegal_action_anywhere(cls, source, tmp_path):
    space = spaces.MultiDiscrete([2, 3]) if source == "info" else None
    agent = small(cls)
    logs = fit(agent, lambda: Masked(source, space), 160, num_envs=2, validation_env=Masked(source, space))
    assert np.isfinite(logs["loss"]).all()
    assert agent.evaluate(Masked(source, space), deterministic=False, verbose=0)["episode_length"] == 5

    agent.export(tmp_path / "policy")
    only, mask = ([1, 2], [0, 1, 0, 0, 1]) if space else (1, [0, 0, 1])
    if source == "observation":
        assert agent.act({"x": np.zeros(3), "action_mask": mask}) == only
        inputs = {"observation_x": tf.zeros((9, 3)), "observation_action_mask": tf.constant([mask] * 9, "int8")}
    else:
        assert np.array_equal(agent.act(np.zeros(3), action_mask=mask), only)
        assert np.count_nonzero(agent.action_probabilities(np.zeros(3), action_mask=mask)) <= 2
        with pytest.raises(ValueError, match="trained with action masks"):
            agent.act(np.zeros(3))
        inputs = {"observation": tf.zeros((9, 3)), "action_mask": tf.constant(np.array([mask] * 9, bool))}
    for signature in tf.saved_model.load(tmp_path / "policy").signatures.values():
        assert (signature(**inputs)["action"].numpy() == only).all()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_vector_environments_give_masks(mode, source):
    agent = recording(kerasrl.A2C)
    fit(agent, SyncVectorEnv([lambda: Masked(source)] * 2, autoreset_mode=mode))
    assert all((data["action_mask"][data["weight"] > 0].sum(axis=1) == 2).all() for data in agent.seen)


class Forbidding(Steady):
    def __init__(self, last):
        super().__init__(spaces.Discrete(2), length=1)
        self.last = last

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"action_mask": [True, False]}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.last}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("last", "value"), [([True, False], 2), ([False, False], 1)])
def test_an_illegal_action_is_in_no_target(double, last, value):
    network = Sequential([Input((1,)), layers.Dense(2, use_bias=False)])
    network.set_weights([np.array([[0, 1000.0]])])
    options = {"gamma": 0.5, "updates_per_step": 1, "target_update_period": 1, "double": double}
    agent = small(kerasrl.DQN, Adam(0.03), network=network, **options)
    fit(agent, Forbidding(last), 400)
    assert agent.action_values([1.0], action_mask=[1, 0]) == pytest.approx([value, -np.inf], abs=0.02)
    assert agent.value([1.0], action_mask=[1, 0]) == pytest.approx(value, abs=0.02)


def test_mistakes_with_masks():
    env = Forbidding([False, False])
    env.length = 2
    with pytest.raises(ValueError, match="no legal action at step 1"):
        fit(small(kerasrl.DQN), env)
    with pytest.raises(ValueError, match=r"an action mask with shape \(3,\)"):
        fit(small(kerasrl.DQN), Forbidding([1, 1, 1]))
    with pytest.raises(ValueError, match=r"the action mask \[0.0, -inf\]"):
        fit(small(kerasrl.DQN), Forbidding([0, -np.inf]))
    with pytest.raises(ValueError, match="gives none"):
        fit(small(kerasrl.DQN, use_action_mask=True), Random())
    env.reset = Steady().reset
    with pytest.raises(ValueError, match=r'no info\["action_mask"\] from `reset`'):
        env.t = 0
        fit(small(kerasrl.DQN), env)


def test_masks_can_be_ignored_or_given_only_to_act():
    agent = recording(kerasrl.A2C, use_action_mask=False)
    fit(agent, Forbidding([True, False]))
    assert "action_mask" not in agent.seen[0]
    fresh = kerasrl.PPO(observation_space=VECTOR, action_space=spaces.Discrete(3))
    assert [fresh.act(np.ones(3), action_mask=row) for row in np.eye(3)] == [0, 1, 2]
