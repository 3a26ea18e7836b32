"""TensorFlow in this process, beside JAX in another."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import kerasrl
from kerasrl.agents.continuous import ContinuousAgent
from tests.toys import AGENTS, ROOT, fit, random_for, run_python, small

pytestmark = pytest.mark.tensorflow
JAX = os.environ | {"KERAS_BACKEND": "jax"}

ON_JAX = """
import sys, keras
from tests.backend.test_across_backends import AGENTS, ContinuousAgent, fixed_noise, one_cycle
assert keras.backend.backend() == "jax"
ContinuousAgent.normal_like = fixed_noise
for cls in AGENTS:
    agent = keras.saving.load_model(f"{sys.argv[1]}/{cls.__name__}.keras")
    one_cycle(agent)
    agent.save(f"{sys.argv[1]}/{cls.__name__}-jax.keras")
"""


def fixed_noise(agent, tensor):
    """The backends draw different numbers from one seed."""
    return np.random.default_rng(0).standard_normal(tuple(tensor.shape), np.float32)


def one_cycle(agent):
    fit(agent, random_for(type(agent)), 16, epochs=1, num_envs=2)


@pytest.mark.long
def test_updates_agree_and_files_cross_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(ContinuousAgent, "normal_like", fixed_noise)
    agents = [small(cls, normalize_observations=True, normalize_rewards=True) for cls in AGENTS]
    for agent in agents:
        one_cycle(agent)
        one_cycle(agent)
        agent.save(tmp_path / f"{type(agent).__name__}.keras")
    run_python(ON_JAX, tmp_path, env=JAX)
    for agent in agents:
        name, before = type(agent).__name__, [weight.numpy() for weight in agent.trainable_weights]
        one_cycle(agent)
        assert max(np.abs(new - old).max() for new, old in zip(agent.trainable_weights, before)) > 5e-4, name
        theirs = keras.saving.load_model(tmp_path / f"{name}-jax.keras")
        for ours, other in zip(agent.weights + agent.optimizer.variables, theirs.weights + theirs.optimizer.variables):
            np.testing.assert_allclose(other.numpy(), ours.numpy(), rtol=1e-6, atol=1e-4, err_msg=f"{name} {ours.path}")
        assert (theirs.steps, theirs.updates) == (agent.steps, agent.updates)
        one_cycle(theirs)
        assert theirs.updates > agent.updates


@pytest.mark.long
def test_training_on_jax_does_not_import_tensorflow(tmp_path):
    code = """
import sys, keras, kerasrl
from tests.toys import fit, random_for, small
for cls in (kerasrl.DQN, kerasrl.PPO, kerasrl.SAC):
    agent = small(cls)
    best = keras.callbacks.EarlyStopping("val_episode_return", restore_best_weights=True)
    fit(agent, random_for(cls), 32, validation_env=random_for(cls), callbacks=[best])
    assert agent.updates and "tensorflow" not in sys.modules, cls
agent.save_weights(sys.argv[1])
print(agent.act([0.1, 0.2, 0.3])[0])
"""
    printed = run_python(code, tmp_path / "sac.weights.h5", env=JAX)
    agent = small(kerasrl.SAC, seed=1)
    agent.load_weights(tmp_path / "sac.weights.h5")
    assert agent.act([0.1, 0.2, 0.3])[0] == pytest.approx(float(printed), abs=1e-5)


def test_another_backend_is_refused():
    command = [sys.executable, "-c", "import kerasrl"]
    done = subprocess.run(
        command, env=os.environ | {"KERAS_BACKEND": "numpy"}, cwd=ROOT, capture_output=True, text=True
    )
    assert "Received: numpy. Set KERAS_BACKEND=tensorflow" in done.stderr
