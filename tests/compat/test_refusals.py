"""What is missing or wrong says so by name."""

import keras
import numpy as np
import pytest

from kerasrl.compat.agents import DDPGAgent, DQNAgent
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.random import GaussianWhiteNoiseProcess
from tests.compat.parts import Counter, ddpg, ddpg_arguments, dqn, linear


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *(("agents", name) for name in ("SARSAAgent", "CEMAgent", "NAFAgent")),
        ("agents.sarsa", "SARSAAgent"),
        ("agents.cem", "CEMAgent"),
        ("agents.dqn", "NAFAgent"),
        ("callbacks", "WandbLogger"),
        ("core", "Agent"),
        ("memory", "EpisodeParameterMemory"),
        ("policy", "MaxBoltzmannQPolicy"),
        ("processors", "MultiInputProcessor"),
    ],
)
def test_a_missing_class_is_named_with_advice(module, name):
    with pytest.raises(ImportError, match=rf"has no `{name}`\. \w"):
        exec(f"from kerasrl.compat.{module} import {name}")


class OwnMemory(SequentialMemory):
    def sample(self, batch_size):
        return []


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("memory_interval", 2, "memory_interval"),
        ("enable_dueling_dqn", True, "enable_dueling_dqn"),
        ("dueling_type", "mean", "dueling_type"),
        ("target_model_update", -1, "target_model_update"),
        ("policy", "greedy", "`policy`"),
        ("memory", None, "`memory`"),
        ("memory", OwnMemory(9, window_length=1), "OwnMemory overrides `sample`"),
    ],
)
def test_bad_arguments(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dqn(**{name: value})


def test_models_that_do_not_fit():
    with pytest.raises(ValueError, match=r"`model`.*\(2,\).*\(3,\)"):
        dqn(linear([[1, 2, 3]]))
    with pytest.raises(ValueError, match=r"keras\.Input"):
        dqn(keras.Sequential([keras.layers.Dense(2)]))
    with pytest.raises(ValueError, match="stateful"):
        dqn(keras.Sequential([keras.Input((1, 1), batch_size=1), keras.layers.SimpleRNN(2, stateful=True)]))
    with pytest.raises(ValueError, match="softmax"):
        dqn(keras.Sequential([keras.Input((1, 1)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]))
    with pytest.raises(ValueError, match="window_length"):
        dqn(linear([[1, 2]]), window=4).forward([1.0])


def test_ddpg_arguments_that_do_not_fit():
    with pytest.raises(ValueError, match="critic_action_input"):
        DDPGAgent(**{**ddpg_arguments(), "critic_action_input": keras.Input((1,))})
    with pytest.raises(ValueError, match="Received 3"):
        ddpg(["sgd"] * 3)
    with pytest.raises(ValueError, match="size=1"):
        ddpg(random_process=GaussianWhiteNoiseProcess(size=2)).fit(Counter(), 1, verbose=0)


def test_only_fit_learns():
    class OwnAgent(DQNAgent):
        def backward(self, reward, terminal):
            return []

    with pytest.raises(TypeError, match="OwnAgent overrides `backward`"):
        OwnAgent(linear([[1, 2]]), nb_actions=2, memory=SequentialMemory(9, window_length=1))
    agent = dqn()
    agent.training = True
    with pytest.raises(NotImplementedError, match="backward"):
        agent.backward(1.0, terminal=False)
    with pytest.raises(NotImplementedError, match="append"):
        agent.memory.append([1.0], 0, 1.0, False)


def test_fit_needs_compile():
    with pytest.raises(RuntimeError, match="compile"):
        DDPGAgent(**ddpg_arguments()).fit(Counter(), 1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (([np.nan], 0.0, False, {}), "NaN in observation"),
        (([1.0], np.nan, False, {}), "NaN as its reward"),
        (({"price": 1.0}, 0.0, False, {}), "process_observation"),
        (([1.0], 0.0, False), "Expected `step` to return"),
    ],
)
def test_a_bad_step_is_not_stored(result, message):
    agent, env = dqn(), Counter()
    env.step = lambda action: result
    with pytest.raises((TypeError, ValueError), match=message):
        agent.fit(env, 1, verbose=0)
    assert agent.memory.nb_entries == 0
