"""Devices can be split only before TensorFlow starts, so these run in a process of their own."""

import keras
import pytest

import kerasrl
from tests.toys import run_python

TWO_DEVICES = """
import sys
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
import keras, kerasrl, numpy as np, pytest
from tests.toys import *

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""

EQUALS_ONE_DEVICE = """
cases = {
    # Uneven shards, which need padding.
    kerasrl.PPO: lambda: {"batch_size": 7, "rollout_steps": 21, "normalize_observations": True},
    kerasrl.IMPALA: lambda: {"recurrent_units": 4},
    kerasrl.DQN: lambda: {"target_update_period": 3, "replay": kerasrl.PrioritizedReplayBuffer(100)},
    kerasrl.TD3: dict,
    kerasrl.SAC: lambda: {"normalize_rewards": True},
}
for cls, options in cases.items():
    rows = []

    class Watched(cls):
        def train_step(self, data):
            rows.append(data["weight"].shape[0])
            return super().train_step(data)

    def make():
        return small(Watched, keras.optimizers.SGD(0.05), compile_with={"metrics": ["mae"]}, **options())

    single = make()
    with strategy.scope():
        sharded = make()
    logs = [fit(agent, random_for(cls), 48, num_envs=1) for agent in (single, sharded)]
    assert rows[-1] == -(-rows[0] // 2), rows
    assert sharded.updates == single.updates > 0
    for key in ("loss", "mae"):
        np.testing.assert_allclose(logs[1][key], logs[0][key], rtol=1e-4, err_msg=f"{cls} {key}")
    for ours, theirs in zip(sharded.weights, single.weights, strict=True):
        for copy in strategy.experimental_local_results(ours.value):
            np.testing.assert_allclose(copy.numpy(), theirs.numpy(), atol=1e-5, err_msg=f"{cls} {ours.path}")

observations = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
sharded.export(sys.argv[1] + "/policy")
served = tf.saved_model.load(sys.argv[1] + "/policy").signatures["serving_default"](observation=observations)
np.testing.assert_allclose(served["action"], single.predict(observations), atol=1e-4)
sharded.save(sys.argv[1] + "/agent.keras")
assert_same_weights(kerasrl.load_agent(sys.argv[1] + "/agent.keras", {"Watched": Watched}), sharded)

outsider = keras.optimizers.SGD()
with strategy.scope(), pytest.raises(ValueError, match="in one `strategy.scope"):
    fit(small(kerasrl.A2C, outsider), Random)
print("equal")
"""


@pytest.mark.tensorflow
@pytest.mark.long
def test_two_devices_update_as_one_does(tmp_path):
    assert "equal" in run_python(TWO_DEVICES + EQUALS_ONE_DEVICE, tmp_path)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_a_strategy_is_refused_on_jax():
    import tensorflow as tf

    with tf.distribute.OneDeviceStrategy("CPU:0").scope(), pytest.raises(ValueError, match="KERAS_BACKEND"):
        kerasrl.PPO()
