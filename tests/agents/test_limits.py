"""Sizes that no machine could hold are refused at once."""

import numpy as np
import pytest

import kerasrl
from tests.toys import Steady

OFF_POLICY = ["batch_size", "burn_in", "sequence_length", "n_step", "quantiles", "rollout_steps", "updates_per_step"]
CASES = [(kerasrl.DQN, name) for name in OFF_POLICY] + [(kerasrl.IMPALA, "unroll_length")]
CASES += [(kerasrl.PPO, name) for name in ("batch_size", "sequence_length", "update_epochs", "recurrent_units")]


@pytest.mark.parametrize(("cls", "name"), CASES)
def test_an_absurd_size_is_refused(cls, name):
    with pytest.raises(ValueError, match=f"`{name}`.* at most"):
        cls(**{"recurrent_units": 4, name: 10**9})


def test_logs_that_would_push_out_earlier_rows_are_refused():
    env, seen = Steady(), np.ones((7, 1))
    agent = kerasrl.DQN(
        observation_space=env.observation_space, action_space=env.action_space, replay=kerasrl.ReplayBuffer(10)
    )
    steps = {"action": np.zeros(7, int), "reward": np.ones(7), "terminated": np.ones(7, bool)}
    agent.replay.extend(steps | {"observation": seen, "next_observation": seen})
    with pytest.raises(ValueError, match=r"ReplayBuffer\(14\)"):
        agent.replay.extend(steps | {"observation": seen, "next_observation": seen})
    assert len(agent.replay) == 7
