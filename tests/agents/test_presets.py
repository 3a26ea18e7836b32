"""Presets, and the options that they stand on."""

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl.agents import presets
from tests import tensor_toys
from tests.toys import AGENTS, Random, Steady, assert_same_weights, fit, random_for, small


@pytest.mark.parametrize("cls", AGENTS)
def test_every_preset_makes_a_compiled_agent(cls):
    frugal = {"frugal"} if cls.__name__ in ("PPO", "DQN", "SAC", "TD3") else set()
    assert {"fast", *frugal} <= cls.presets.keys()
    for name, settings in cls.presets.items():
        assert name in ("fast", "frugal", *gymnasium.registry) or name.startswith("MinAtar/")
        agent = cls.from_preset(name)
        assert type(agent) is cls and agent.compiled
        agent.optimizer.learning_rate = 0.25
        assert float(agent.optimizer.learning_rate) == 0.25
        for key, value in settings.items():
            assert isinstance(value, dict) or np.array_equal(getattr(agent, key), value)


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.slow
def test_a_saved_agent_does_not_depend_on_its_preset(cls, tmp_path, monkeypatch):
    warmup = {"warmup_steps": 16, "batch_size": 8} if issubclass(cls, kerasrl.OffPolicyAgent) else {}
    agent = cls.from_preset("fast", seed=0, rollout_steps=32, hidden_units=(8,), **warmup)
    agent.jit_compile = False
    fit(agent, random_for(cls))
    agent.save(tmp_path / "agent.keras")
    monkeypatch.setattr(presets, "_tables", lambda: {cls.__name__: {}})
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    assert agent.updates > 0 and loaded.get_config().keys() == agent.get_config().keys()
    for each in (agent, loaded):
        fit(each, random_for(cls))
    assert_same_weights(agent, loaded)


def test_overrides_subclasses_and_slips():
    class Mine(kerasrl.PPO):
        pass

    both = {"observation_space": spaces.Box(0, 1, (3,)), "action_space": spaces.Discrete(2)}
    agent = Mine.from_preset("fast", gamma=0.5, learning_rate=0.25, **both)
    assert (type(agent), agent.gamma, float(agent.optimizer.learning_rate)) == (Mine, 0.5, 0.25)
    assert agent.optimizer.epsilon == 1e-5
    assert isinstance(Mine.from_preset("fast", optimizer="sgd", **both).optimizer, keras.optimizers.SGD)
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    assert kerasrl.DQN.from_preset("fast", network=network, **both).network is network
    Mine.presets["fast"]["gamma"] = 0
    assert Mine.presets["fast"].get("gamma") != 0
    with pytest.raises(ValueError, match=r"no preset 'fats'\. Did you mean `fast`"):
        Mine.from_preset("fats")
    with pytest.raises(TypeError, match="Did you mean `gamma`"):
        Mine.from_preset("fast", gama=0.5)
    with pytest.raises(ValueError, match="not both"):
        Mine.from_preset("fast", optimizer="sgd", learning_rate=0.1)


def test_mappings_that_are_no_tables_pass_as_they_are():
    class Mine(kerasrl.DQN):
        def __init__(self, *, prices, **kwargs):
            super().__init__(**kwargs)
            self.total = sum(prices.values())

    space = spaces.Dict({"class": spaces.Discrete(2)})
    agent = Mine.from_preset("fast", prices={"a-b": 2}, observation_space=space, action_space=space, hidden_units=[4])
    assert (agent.total, agent.observation_space, agent.action_space) == (2, space, space)


class Codes(Steady):
    """A grid of small codes, half 0 and half 4, in a space that declares pixels."""

    observation_space = spaces.Box(0, 255, (2, 2), np.uint8)
    grid = np.array([[0, 4], [4, 0]], np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.grid, super().reset()[1]

    def step(self, action):
        return self.grid, *super().step(action)[1:]


class CompiledCodes(tensor_toys.Steady):
    observation_space = Codes.observation_space

    def observe(self, state):
        return keras.ops.cast(state[:, :, None] * Codes.grid.astype("float32"), "uint8")


@pytest.mark.parametrize("make", [Codes, CompiledCodes])
@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DQN])
def test_all_standardises_images_by_their_true_range(cls, make, tmp_path):
    agent = small(cls, normalize_observations="all")
    fit(agent, make())
    agent.save(tmp_path / "agent.keras")
    coded = kerasrl.load_agent(tmp_path / "agent.keras").encode(Codes.grid[None])
    np.testing.assert_allclose(coded, [[[-1, 1], [1, -1]]], rtol=1e-5)


def test_true_leaves_images_alone_and_so_does_all_where_the_network_scales_them():
    both = {"observation_space": Codes.observation_space, "action_space": Random().action_space}
    picture, larger = np.tile(Codes.grid, (3, 3)), {"observation_space": spaces.Box(0, 255, (6, 6), np.uint8)}
    np.testing.assert_allclose(kerasrl.A2C(normalize_observations=True, **both | larger).encode(picture), picture / 255)
    encoder = keras.Sequential([keras.Input((2, 2)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()])
    agent = kerasrl.A2C(normalize_observations="all", encoder=encoder, **both)
    np.testing.assert_array_equal(agent.encode(Codes.grid), Codes.grid)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_fast_ppo_keeps_exploring_until_it_finds_a_reward(seed):
    agent = kerasrl.PPO.from_preset("fast", seed=seed)
    history = agent.fit("Acrobot-v1", steps_per_epoch=20_480, epochs=4, verbose=0).history
    # Each step costs 1 until the goal, and an episode that misses it ends at -500.
    assert history["episode_return"][-1] > -300
