"""What the normalisers do by default, and how files overrule that."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import kerasrl
from tests.toys import AGENTS, VECTOR, Random, action_space_for, assert_same_weights, fit, small

OFF = {"normalize_observations": False, "normalize_rewards": False}
GRID = spaces.Box(0, 255, (4, 4), np.uint8)


def spaces_for(cls, observations=VECTOR):
    return {"observation_space": observations, "action_space": action_space_for(cls)}


def settings(agent):
    return agent.normalize_observations, agent.normalize_rewards


def dense(width):
    return keras.Sequential([keras.Input((3,)), layers.Dense(width)])


@keras.saving.register_keras_serializable("tests")
class OwnConstructor(kerasrl.DQN):
    def __init__(self, width=8):
        super().__init__(hidden_units=(width,), **spaces_for(kerasrl.DQN))


class OwnNetwork(kerasrl.DQN):
    def build_networks(self):
        self.network = dense(2)
        self.target_network = self.add_target(self.network)


class Bonus(kerasrl.PPO):
    def prepare_rollout(self, data):
        return super().prepare_rollout({**data, "reward": data["reward"] + 1})


@pytest.mark.parametrize("cls", AGENTS)
def test_both_are_on_by_default_and_the_config_says_so(cls):
    agent = cls(hidden_units=(4,), **spaces_for(cls))
    config = agent.get_config()
    assert_same_weights(agent, cls.from_config(config))
    assert (config["normalize_observations"], config["normalize_rewards"]) == (True, True)


@pytest.mark.parametrize(
    ("cls", "options", "expected"),
    [
        (kerasrl.DQN, lambda: {"network": dense(2)}, (False, False)),
        (kerasrl.DQN, lambda: {"network": dense(2), "normalize_observations": True}, (True, False)),
        (kerasrl.DQN, lambda: {"encoder": dense(4)}, (False, True)),
        (kerasrl.DQN, lambda: {"conservative_weight": 1.0}, (True, False)),
        (kerasrl.DQN, lambda: {"activation": layers.LeakyReLU()}, (True, True)),
        (kerasrl.PPO, lambda: {"actor": dense(2)}, (False, True)),
        (kerasrl.PPO, lambda: {"critic": dense(1)}, (False, False)),
        (kerasrl.SAC, lambda: {"entropy_weight": 0.2}, (True, False)),
        (Bonus, dict, (True, False)),
        (OwnNetwork, dict, (False, True)),
    ],
)
def test_what_is_the_users_keeps_its_units(cls, options, expected):
    assert settings(cls(**options(), **spaces_for(cls))) == expected


@pytest.mark.parametrize(("level", "lit", "expected"), [(2, 0.5, 1), (6, 0.02, 1), (128, 0.02, 128 / 255), (0, 1, 0)])
def test_small_codes_are_scaled_up_and_pictures_are_not(level, lit, expected):
    agent, seen = having_seen(level, lit, side=5)
    np.testing.assert_allclose(agent.encode(seen), expected * (seen > 0), rtol=1e-5)


def test_a_grid_too_small_for_a_cnn_is_standardised():
    agent, seen = having_seen(2, 0.5, side=4)
    np.testing.assert_allclose(agent.encode(seen), (seen - seen.mean()) / seen.std(), rtol=1e-5)


def having_seen(level, lit, side):
    agent = kerasrl.DQN(hidden_units=(4,), **spaces_for(kerasrl.DQN, spaces.Box(0, 255, (side, side), np.uint8)))
    seen = np.uint8(level * (np.random.default_rng(0).random((100, side, side)) < lit))
    steps = {"action": np.zeros(100, int), "reward": np.ones(100), "terminated": np.ones(100, bool)}
    agent.replay.extend(steps | {"observation": seen, "next_observation": seen})
    return agent, seen


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(("cls", "space"), [(kerasrl.PPO, VECTOR), (kerasrl.DQN, GRID)])
def test_default_settings_follow_a_file_either_way(cls, space, built, tmp_path):
    env, path = Random(space), tmp_path / "agent.weights.h5"
    agent = small(cls, **spaces_for(cls, space) if built else {})
    for options in (OFF, {}):
        saved = small(cls, **options)
        fit(saved, env, 32, epochs=1)
        saved.save_weights(path)
        agent.load_weights(path)
        assert settings(agent) == settings(saved)
        assert_same_weights(agent, saved)
        assert agent.value(space.high) == saved.value(space.high)
    fit(agent, env, 16, epochs=1)


def test_a_refused_file_leaves_the_normalisers(tmp_path):
    small(kerasrl.DQN, hidden_units=(5,), **OFF, **spaces_for(kerasrl.DQN)).save_weights(tmp_path / "a.weights.h5")
    agent = small(kerasrl.DQN)
    fit(agent, Random, 32, epochs=1)
    before, value = list(map(id, agent.weights)), agent.value(VECTOR.high)
    with pytest.raises(ValueError, match="shapes"):
        agent.load_weights(tmp_path / "a.weights.h5")
    assert (settings(agent), list(map(id, agent.weights)), agent.value(VECTOR.high)) == ((True, True), before, value)


def test_a_subclass_with_its_own_constructor_keeps_what_was_resolved(tmp_path):
    agent = OwnConstructor()
    agent.save(tmp_path / "a.keras")
    assert settings(kerasrl.load_agent(tmp_path / "a.keras")) == (True, True)
    old = agent.get_config() | {"assigned": {}, "format_version": 2}
    assert settings(OwnConstructor.from_config(old)) == (False, False)


def test_dqn_acts_on_what_it_imitated_unless_epsilon_is_given():
    shown = {"observation": np.zeros((8, 3)), "action": np.zeros(8, int)}
    for epsilon, expected in ((None, 0.05), (0.5, 0.5)):
        agent = small(kerasrl.DQN, epsilon=epsilon, **spaces_for(kerasrl.DQN))
        agent.imitate(shown, 1, verbose=0)
        assert agent.epsilon == pytest.approx(expected)
