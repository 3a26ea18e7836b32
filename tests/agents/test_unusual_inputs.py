"""Inputs that are rightly read, or refused with their cause."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import VECTOR, fit, random_for, small

BOX = spaces.Box(0, 10, (1,), np.float32)


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
@pytest.mark.parametrize("parts", [[VECTOR, VECTOR], [spaces.Discrete(5), VECTOR], [spaces.Discrete(5)] * 2])
def test_predict_takes_tuple_observations_one_by_one_or_by_part(parts, rows):
    space = spaces.Tuple(parts, seed=0)
    agent = kerasrl.TD3(observation_space=space, action_space=BOX, hidden_units=(8,))
    samples = [space.sample() for _ in range(rows)]
    expected = [agent.act(sample) for sample in samples]
    for batch in (samples, tuple(map(np.array, zip(*samples)))):
        np.testing.assert_allclose(agent.predict(batch), expected, atol=1e-5)


def test_predict_refuses_what_could_be_either():
    agent = kerasrl.DQN(observation_space=spaces.Tuple([spaces.Discrete(5)] * 2), action_space=spaces.Discrete(2))
    with pytest.raises(ValueError, match="list of tuples"):
        agent.predict([[0, 1], [2, 3]])


def test_a_logged_action_a_little_outside_the_box_is_clipped_and_one_far_outside_is_refused():
    agent = kerasrl.TD3(observation_space=VECTOR, action_space=BOX, hidden_units=(2,))
    rows = {"observation": np.zeros((3, 3)), "next_observation": np.ones((3, 3))}
    rows |= {"reward": np.zeros(3), "terminated": np.zeros(3)}
    with pytest.warns(UserWarning, match="clipped"):
        agent.replay.extend({**rows, "action": [[-0.2], [5], [10.5]]})
    with pytest.warns(UserWarning, match="clipped"):
        agent.observe(np.zeros(3), [10.01], 0.0, np.zeros(3), False)
    for wrong in (12, np.nan):
        with pytest.raises(ValueError, match="Row 1 has the action"):
            agent.replay.extend({**rows, "action": [[0], [wrong], [0]]})
    assert agent.replay.get(np.arange(len(agent.replay)))["action"].ravel().tolist() == [-1, 0, 1, 1]


@pytest.fixture
def float64():
    policy = keras.config.dtype_policy()
    keras.backend.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.backend.set_floatx("float32")
    keras.config.set_dtype_policy(policy)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO, kerasrl.SAC])
def test_with_float64_an_agent_trains_or_names_the_switch(cls, float64):
    agent = small(cls)
    try:
        fit(agent, random_for(cls), 32, epochs=1)
    except TypeError as error:
        assert "set_floatx" in str(error) and cls is not kerasrl.SAC
    assert np.isfinite(agent.value(np.zeros(3)))
    if cls is not kerasrl.SAC:
        assert agent.action_probabilities(np.zeros(3)).sum() == pytest.approx(1)
