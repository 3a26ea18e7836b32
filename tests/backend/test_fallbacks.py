"""Where a private name of TensorFlow or JAX is gone or acts otherwise, training goes on through public ones."""

import sys

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl.backend import private
from tests.toys import fit, random_for, small

on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")


def trained(**spaces_given):
    # With two heads, the public call rounds the last bit of a gradient in another way.
    agent = small(kerasrl.DQN, keras.optimizers.SGD(0.01), dueling=False)
    fit(agent, random_for(kerasrl.DQN, **spaces_given), num_envs=2)
    assert agent.updates
    return np.concatenate([weight.ravel() for weight in agent.get_weights()])


def missing(*arguments):
    raise ImportError("cannot import name 'execute'")


def changed(*arguments):
    return lambda *arrays: [np.float32(0)]


@pytest.mark.tensorflow
@pytest.mark.parametrize("stand_in", [missing, changed])
def test_tensorflow(stand_in, monkeypatch):
    expected = trained()
    monkeypatch.setattr(private, "_private_call", stand_in)
    monkeypatch.setattr(private, "_private_read", stand_in)
    with pytest.warns(UserWarning, match="slower, public ones"):
        np.testing.assert_array_equal(trained(), expected)


@on_jax
def test_a_variable_that_keeps_its_value_elsewhere():
    class Renamed:
        def assign(self, value):
            self.value = value

    variable = Renamed()
    variable.value = 1
    private.replace_jax_value(variable, 2)
    assert variable.value == 2


@on_jax
@pytest.mark.skipif(kerasrl.backend.has_accelerator(), reason="only a CPU reads JAX's traces")
def test_jax_with_other_traces(monkeypatch):
    images = {"observation_space": spaces.Box(0, 255, (6, 6, 1), np.uint8)}
    expected = trained(**images)
    monkeypatch.setitem(sys.modules, "kerasrl.backend.jax_host_flow", None)
    with pytest.warns(UserWarning, match="changed its traces"):
        np.testing.assert_allclose(trained(**images), expected, atol=1e-5)
