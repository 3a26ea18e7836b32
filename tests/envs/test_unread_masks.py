"""A mask that is given in a way that kerasrl does not read is refused."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.envs.pools import advance, opened, play
from tests.toys import Random


def toy(first=None, later=None, **attributes):
    members = {
        "observation_space": spaces.Discrete(2),
        "action_space": spaces.Discrete(3),
        "reset": lambda self, seed=None, options=None: (0, dict(first or {})),
        "step": lambda self, action: (0, 1.0, False, False, dict(later or {})),
    }
    return type("Toy", (gymnasium.Env,), members | attributes)


def observing(**keys):
    return lambda: Random(spaces.Dict(x=spaces.Box(0, 1), **keys), spaces.Discrete(3))


FLAGS = spaces.MultiBinary(3)
CASES = [
    ("`action_mask`", toy(action_mask=lambda self: [1, 0, 1])),
    ("`action_mask`", toy(action_mask=np.ones(3))),
    ("`valid_moves`", toy(__init__=lambda self: setattr(self, "valid_moves", [0, 2]))),
    ("`valid_action_mask`", toy(valid_action_mask=lambda self: [1, 0, 1])),
    ("`action_mask`", toy(action_mask=None, __init__=lambda self: setattr(self, "action_mask", [1, 0, 1]))),
    ("`legal_actions`", toy(legal_actions=property(lambda self: 1 / 0))),
    ("`get_avail_actions`", toy(get_avail_actions=lambda self: [1, 0, 1])),
    ('info["action_masks"]', toy({"action_masks": [1, 0, 1]})),
    ('info["legal_moves"]', toy(later={"legal_moves": [0, 2]})),
    ('info["mask"]', toy({"mask": np.ones(3)})),
    ('observation["mask"]', observing(mask=FLAGS)),
    ('observation["inner"]["action_mask"]', observing(inner=spaces.Dict(action_mask=FLAGS))),
    ('observation["action_mask"]', lambda: gymnasium.wrappers.FlattenObservation(observing(action_mask=FLAGS)())),
]


@pytest.mark.parametrize(("place", "make"), CASES)
@pytest.mark.parametrize("host", [lambda make: make, lambda make: SyncVectorEnv([make] * 2)])
def test_it_is_refused_unless_masks_are_off(place, make, host):
    with pytest.raises(ValueError, match=re.escape(place) + ".*use_action_mask=False"):
        play(host(make))
    play(host(make), use_masks=False)


def test_it_is_named_from_other_processes():
    make = toy(legal_actions=lambda self: [0])
    with pytest.raises(ValueError, match="`legal_actions`"):
        play(make, workers=2)
    with pytest.raises(ValueError, match="`legal_actions`"):
        play(lambda: AsyncVectorEnv([make]))


@pytest.mark.parametrize(
    "make",
    [
        "CartPole-v1",
        "Taxi-v4",
        lambda: gymnasium.make_vec("CartPole-v1", 2),
        observing(mask=spaces.MultiBinary((4, 4))),
        toy({"invalid_actions": 0}, {"invalid_actions": 2}, num_valid_actions=3),
        lambda: SyncVectorEnv([toy({"invalid_actions": 0})] * 2),
        toy({"invalid_action": False}, use_action_mask=False),
        toy({"action_mask": [1, 1, 0]}, {"action_mask": [1, 1, 0]}, legal_actions=[0, 1]),
    ],
)
def test_other_things_pass(make):
    play(make)


@pytest.mark.parametrize("host", [lambda make: make, lambda make: SyncVectorEnv([make] * 2)])
def test_one_that_appears_late_is_refused(host):
    def step(self, action):
        self.time += 1
        return 0, 1.0, False, False, {"legal_moves": [0]} if self.time == 5 else {}

    with pytest.raises(ValueError, match="legal_moves"):
        play(host(toy(time=0, step=step)))


def test_action_masks_may_be_set_in_reset():
    def reset(self, seed=None, options=None):
        self.action_masks = [0, 1, 1]
        return 0, {}

    with opened(toy(reset=reset)) as pool:
        assert pool.reset(0).observation.mask.tolist() == [[False, True, True]]


def test_action_masks_may_be_an_attribute():
    def step(self, action):
        self.action_masks = np.array([0, 0, 1])
        return 0, 1.0, False, False, {}

    with opened(toy(action_masks=np.array([1, 1, 0]), step=step)) as pool:
        assert pool.reset(0).observation.mask.tolist() == [[True, True, False]]
        assert advance(pool).observation.mask.tolist() == [[False, False, True]]
