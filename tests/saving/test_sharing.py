"""A layer in several of an agent's networks loads as one layer."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import Sequential
from keras.layers import Dense

import kerasrl
from kerasrl.saving import sharing

SPACES = {"observation_space": spaces.Box(-1, 1, (4,)), "action_space": spaces.Discrete(2)}


@keras.saving.register_keras_serializable("test_sharing")
class Chain(keras.Model):
    """Is given layers in a list, and makes its last one."""

    def __init__(self, blocks, units, **options):
        super().__init__(**options)
        self.blocks, self.units, self.out = blocks, units, Dense(units)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.out(x)

    def get_config(self):
        return {"blocks": keras.saving.serialize_keras_object(list(self.blocks)), "units": self.units}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["blocks"]), config["units"])


@keras.saving.register_keras_serializable("test_sharing")
class Residual(keras.Layer):
    def __init__(self, inner, **options):
        super().__init__(**options)
        self._inner = inner

    def call(self, x):
        return x + self._inner(x)

    def get_config(self):
        return {**super().get_config(), "inner": self._inner}

    @classmethod
    def from_config(cls, config):
        return cls(**{**config, "inner": keras.layers.deserialize(config["inner"])})


def graph(*layers):
    x = inputs = keras.Input((4,))
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def made_by_the_critic(_):
    critic = Chain([Dense(4)], 1)
    return Chain([Dense(4), critic.out], 2), critic


def whole_actor(trunk):
    actor = graph(trunk, Dense(2))
    return actor, graph(actor, Dense(1))


def layer_and_its_holder(trunk):
    holder = Sequential([trunk, Dense(4)])
    return Sequential([holder, Dense(2)]), Sequential([Residual(trunk), holder, Dense(1)])


FORMS = {
    "nested": lambda t: (Sequential([Sequential([t, Dense(4)]), Dense(2)]), Sequential([t, Dense(1)])),
    "graphs": lambda t: (graph(graph(t, Dense(4)), Dense(2)), graph(graph(graph(Dense(4), t)), Dense(1))),
    "subclassed": lambda t: (Chain([t], 2), Chain([Dense(4), t, Dense(3)], 1)),
    "graph in subclassed": lambda t: (graph(t, Dense(2)), Chain([graph(Dense(4), t)], 1)),
    "custom layer": lambda t: (graph(Residual(t), Dense(2)), graph(Residual(t), Dense(1))),
    "three uses": lambda t: (graph(t, Dense(2)), graph(graph(t), graph(Dense(4), t), Dense(1))),
    "made by the critic": made_by_the_critic,
    "sequentials in subclassed": lambda t: (
        Chain([Sequential([keras.Input((4,)), Sequential([keras.Input((4,)), t])])], 2),
        graph(Residual(Sequential([keras.Input((4,)), t])), Dense(1)),
    ),
    "whole actor": whole_actor,
    "layer and its holder": layer_and_its_holder,
}


@pytest.mark.parametrize("form", FORMS)
def test_shared_layers_load_as_shared(form, tmp_path):
    actor, critic = FORMS[form](Dense(4))
    agent = kerasrl.PPO(actor=actor, critic=critic, **SPACES)
    agent.compile(run_eagerly=True)
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    np.testing.assert_equal(loaded.get_weights(), agent.get_weights())
    x = np.float32([[0.1, -0.2, 0.3, 0.4]])
    np.testing.assert_allclose(loaded.critic(x), agent.critic(x), rtol=1e-5)
    assert len(kerasrl.PPO.from_config(agent.get_config()).weights) == len(agent.weights)


def test_the_first_format_is_read():
    arguments = {name: graph(Dense(4, name="trunk"), Dense(1)) for name in ("actor", "critic")}
    shared = sharing.share_layers(arguments, [["actor", "critic", "trunk"]])
    assert shared["actor"].get_layer("trunk") is shared["critic"].get_layer("trunk")
