import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import fit, random_for, small

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.TD3])
def test_loops_on_the_host_give_the_updates_of_one_program(cls, monkeypatch):
    from kerasrl.backend import jax_host_flow

    lifted, weights = set(), []
    for name, make in jax_host_flow._FLOW.items():
        monkeypatch.setitem(jax_host_flow._FLOW, name, lambda n=name, f=make, **p: lifted.add(n) or f(**p))
    for jit in (True, "auto"):
        assert not lifted
        agent = small(cls, keras.optimizers.SGD(0.01), compile_with={"jit_compile": jit})
        fit(agent, random_for(cls, observation_space=spaces.Box(0, 255, (6, 6, 1), np.uint8)), num_envs=2)
        weights.append(np.concatenate([weight.ravel() for weight in agent.get_weights()]))
    if not kerasrl.backend.has_accelerator():
        assert lifted == ({"while", "cond"} if cls is kerasrl.TD3 else {"while"})
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_jax_still_has_the_option_for_quick_convolutions():
    from kerasrl.backend import jax_host_flow

    assert jax_host_flow._options()
