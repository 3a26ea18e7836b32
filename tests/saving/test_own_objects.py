"""What plain Keras saves and loads, an agent does too."""

import copy
import json
import pickle

import h5py
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import AGENTS, VECTOR, Random, assert_same_weights, fit, small

SPACES = {"observation_space": VECTOR, "action_space": spaces.Discrete(2)}


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5 / (1 + keras.ops.cast(step, "float32"))


class Configured(Halving):
    def get_config(self):
        return {}


def own_loss(targets, predictions):
    return keras.ops.abs(targets - predictions)[..., 0]


def own_metric(targets, predictions):
    return keras.ops.abs(targets - predictions)


@pytest.mark.parametrize("cls", AGENTS)
def test_an_unbuilt_agent_is_copied_and_pickled(cls):
    agent = small(cls, keras.optimizers.SGD(0.5), gamma=0.5)
    agent.rollout_steps = 32
    for other in (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))):
        assert (type(other), other.built, other.gamma, other.rollout_steps, other.seed) == (cls, False, 0.5, 32, 0)
        assert other.compiled and float(other.optimizer.learning_rate) == 0.5


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("loss", [own_loss, lambda targets, predictions: own_loss(targets, predictions)])
def test_a_weights_file_needs_no_configs_or_registration(loss, tmp_path):
    def make():
        options = {"loss": loss, "metrics": [own_metric]}
        agent = small(kerasrl.DQN, keras.optimizers.Adam(Halving()), compile_with=options, epsilon=Halving())
        agent.epsilon = Halving()
        return agent

    agent, other = make(), make()
    fit(agent, Random, 32, epochs=1)
    agent.save_weights(tmp_path / "a.weights.h5")
    other.load_weights(tmp_path / "a.weights.h5")
    assert_same_weights(agent, other)
    assert (int(other.optimizer.iterations), other.epsilon) == (4, pytest.approx(0.5 / 33))


def test_what_a_file_cannot_make_is_reported(tmp_path):
    agent = small(kerasrl.DQN, keras.optimizers.Adam(Halving()), **SPACES)
    agent.epsilon = Halving()
    agent.save_weights(tmp_path / "a.weights.h5")
    other = kerasrl.DQN(hidden_units=(16,))
    with pytest.raises(ValueError, match="Call `compile` as before"):
        other.load_weights(tmp_path / "a.weights.h5")
    assert not other.built
    other.load_weights(tmp_path / "a.weights.h5", training_state=False)
    assert_same_weights(agent, other)


class Doubling(keras.Layer):
    def call(self, x):
        return 2 * x


class Unregistered(kerasrl.DQN):
    pass


@pytest.mark.parametrize("load", [keras.saving.load_model, kerasrl.load_agent])
def test_custom_objects_reach_every_part(load, tmp_path):
    network = keras.Sequential([keras.Input((3,)), Doubling(), keras.layers.Dense(2)])
    optimizer = keras.optimizers.Adam(Configured())
    agent = small(Unregistered, optimizer, compile_with={"loss": own_loss}, network=network, **SPACES)
    agent.epsilon = Configured()
    agent.save(tmp_path / "a.keras")
    objects = {thing.__name__: thing for thing in (Configured, Doubling, Unregistered, own_loss)}
    loaded = load(tmp_path / "a.keras", custom_objects=objects)
    assert_same_weights(agent, loaded)
    assert (loaded.epsilon, loaded.loss) == (0.5, own_loss)


class Extra(kerasrl.DQN):
    def __init__(self, extra=1.0, **kwargs):
        super().__init__(**kwargs)
        self.extra = extra


class AddsToConfig(Extra):
    def get_config(self):
        return {**super().get_config(), "extra": self.extra}


class ReadsItsConfig(AddsToConfig):
    @classmethod
    def from_config(cls, config):
        return cls(config.pop("extra"), **config)


class WritesItsConfig(Extra):
    def get_config(self):
        return {"extra": self.extra, "hidden_units": self.hidden_units}


@pytest.mark.parametrize("cls", [Extra, AddsToConfig, ReadsItsConfig, WritesItsConfig])
def test_a_subclass_may_have_a_config_of_its_own(cls, tmp_path):
    agent = cls(2.0, hidden_units=(4,), **SPACES)
    agent.extra, agent.gamma = 3.0, 0.5
    agent.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras", {cls.__name__: cls})
    assert_same_weights(agent, loaded)
    assert (loaded.extra, loaded.gamma) == (3, 0.5)


def test_a_file_states_its_format_and_its_parts(tmp_path):
    actor = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
    agent = small(kerasrl.A2C, actor=actor, hidden_units=(4,), normalize_rewards=False, **SPACES)
    actor.trainable = False
    agent.save_weights(tmp_path / "a.weights.h5")
    with h5py.File(tmp_path / "a.weights.h5") as file:
        header = json.loads(np.asarray(file["vars/kerasrl"]).tobytes())
        assert {*header["arrays"], "kerasrl"} == set(file["vars"])
    assert header["format_version"] == 3
    reading = header["readings"]["ranges"]["actor/0"]
    assert (reading["low"], reading["high"], reading["softmax"]) == ([0, 0], [1, 1], True)
    assert header["trainable"][1] == [False] * 2 + [True] * 4
