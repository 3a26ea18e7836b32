"""On TensorFlow, a CNN agent uses XLA for acting and for optimizer steps. Both must equal the plain graph."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl.acting.policy import Mode
from tests.toys import fit, random_for, small

pytestmark = pytest.mark.tensorflow
IMAGE = spaces.Box(0, 255, (6, 6, 1), np.uint8)


@pytest.mark.filterwarnings("error:XLA cannot compile")
@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.TD3])
@pytest.mark.slow
def test_the_fused_parts_give_the_plain_results(cls):
    weights = []
    for jit in (False, "auto"):
        rate = kerasrl.BySteps(keras.optimizers.schedules.CosineDecay(0.01, 100))
        agent = small(cls, keras.optimizers.SGD(rate, 0.9, global_clipnorm=0.5), compile_with={"jit_compile": jit})
        fit(agent, random_for(cls, observation_space=IMAGE), num_envs=3)
        weights.append(np.concatenate([weight.ravel() for weight in agent.get_weights()]))
        assert bool(agent._compiler.functions[Mode.EXPLORE, False]._fused) == bool(jit)
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_a_layer_that_xla_refuses_still_acts():
    import tensorflow as tf

    class ThroughText(keras.Layer):
        def call(self, x):
            return tf.strings.to_number(tf.strings.as_string(x))

    network = keras.Sequential([keras.Input((3,)), ThroughText(), keras.layers.Dense(2)])
    agent = kerasrl.DQN(network=network, observation_space=spaces.Box(-1, 1, (3,)), action_space=spaces.Discrete(2))
    observation = np.float32([0.5, -0.25, 1])
    assert agent.action_values(observation) == pytest.approx(network(observation[None]).numpy()[0], abs=1e-5)
