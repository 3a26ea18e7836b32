"""The algorithm in docs/new-algorithm.md, as the page has it."""

import re

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import ROOT, Random, Steady, assert_same_weights, fit, small

SOURCE = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "new-algorithm.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def implicit_q():
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    return namespace["ImplicitQ"]


class PaysItsAction(Steady):
    def step(self, action):
        self.reward = float(action)
        return super().step(action)


def test_it_uses_no_private_name():
    assert re.findall(r"\._(?!_)\w+", SOURCE) == []


def test_it_learns_the_known_values(implicit_q):
    # Exploring never ends, so rewards are 0 and 1 in equal shares, and their 0.8 expectile is 0.8.
    options = {"expectile": 0.8, "exploration_steps": 10**9, "gamma": 0.5, "target_update_rate": 0.2}
    agent = small(implicit_q, keras.optimizers.Adam(0.003), batch_size=256, updates_per_step=0.5, **options)
    logs = fit(agent, PaysItsAction, 2000)
    assert agent.value([1.0]) == pytest.approx(0.8 / (1 - 0.5), abs=0.1)
    np.testing.assert_allclose(agent.action_values([1.0]), [0.8, 1.8], atol=0.1)
    assert agent.act([1.0]) == 1
    assert logs["q_loss"][-1] < 0.01


def test_it_resumes_bit_for_bit(implicit_q, tmp_path):
    agent = small(implicit_q, expectile=0.7, exploration_steps=100, replay=kerasrl.PrioritizedReplayBuffer(50))
    fit(agent, Random)
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    saved = loaded.value_network.get_weights()[0]
    for each in (agent, loaded):
        fit(each, Random)
    assert_same_weights(agent, loaded)
    assert not np.array_equal(saved, loaded.value_network.get_weights()[0])
    assert int(loaded.value_optimizer.iterations) == int(loaded.q_optimizer.iterations) == agent.updates == 28


def test_it_refuses_other_actions(implicit_q):
    with pytest.raises(ValueError, match="needs Discrete actions"):
        implicit_q(observation_space=Steady.observation_space, action_space=spaces.Box(-1, 1))
