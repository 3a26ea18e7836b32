"""The shapes that a mask may have, and actions that an environment changes in place."""

import copy

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from kerasrl.spaces.nested_actions import describe_actions
from tests.envs.pools import opened
from tests.toys import Random

TABLE = np.array([[1, 0, 0], [0, 1, 1]])
PAIR = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(6), TABLE.reshape(1, 6)),
        (spaces.MultiDiscrete([3, 3]), TABLE),
        (spaces.MultiDiscrete([3, 3]), TABLE.tolist()),
        (spaces.MultiDiscrete([2, 4]), ([1, 0], [0, 0, 1, 1])),
        (spaces.MultiDiscrete([2, 4]), [[1, 0], [0, 0, 1, 1]]),
        (spaces.MultiBinary(3), TABLE.reshape(3, 2)),
        (PAIR, {"b": TABLE[1], "a": TABLE[0]}),
    ],
)
def test_a_mask_with_one_reading_is_read(space, mask):
    assert describe_actions(space).convert_mask(mask).tolist() == [1, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("space", "mask", "batch"),
    [
        (spaces.Discrete(6), TABLE, ()),
        (spaces.Discrete(6), TABLE.tolist(), ()),
        (spaces.Discrete(3), TABLE.T, (2,)),
        (spaces.MultiDiscrete([3, 3]), TABLE.T, ()),
        (spaces.MultiDiscrete([3, 3]), TABLE.T[None], (1,)),
        (spaces.MultiDiscrete([3, 3]), (TABLE, TABLE), (2,)),
        (spaces.MultiDiscrete([2, 2]), np.eye(2), ()),
        (spaces.MultiDiscrete([2, 2]), np.eye(2).tolist(), ()),
        (spaces.MultiDiscrete([2, 4]), ([0, 0, 1, 1], [1, 0]), ()),
        (spaces.MultiDiscrete([2, 4]), TABLE, ()),
        (spaces.MultiBinary(3), TABLE, ()),
        (PAIR, TABLE.T, ()),
    ],
)
def test_any_other_is_refused(space, mask, batch):
    with pytest.raises(ValueError, match=r"action mask.*flags in one row"):
        describe_actions(space).convert_mask(mask, batch)


@pytest.mark.parametrize("space", [spaces.Box(1, 3, (2,)), spaces.Dict(push=spaces.Box(1, 3, (2,)))])
@pytest.mark.parametrize("host", [lambda make: make, lambda make: SyncVectorEnv([make])])
def test_an_environment_gets_a_copy_of_its_action(space, host):
    class Scaling(Random):
        def step(self, action):
            (action["push"] if isinstance(action, dict) else action)[:] = 0
            return self.observation_space.sample(), 0.0, False, False, {}

    with opened(host(lambda: Scaling(spaces.Box(0, 1), space))) as pool:
        pool.reset(0)
        actions = pool.spec.actions.to_env(np.zeros((1, 2), "f"))
        before = copy.deepcopy(actions)
        pool.step(actions)
    np.testing.assert_equal(actions[0], before[0])
