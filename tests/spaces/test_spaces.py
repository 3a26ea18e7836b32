"""Spaces that change in `reset`, and spaces that are refused."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from kerasrl.spaces.config import as_gymnasium
from tests.envs.pools import play


def changing(change, at=1):
    class Changing(gymnasium.Env):
        def __init__(self):
            self.observation_space, self.action_space, self.resets = spaces.Box(0, 9, (1,)), spaces.Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            if self.resets >= at:
                change(self)
            return np.zeros(self.observation_space.shape, "f"), {}

        def step(self, action):
            return np.zeros(self.observation_space.shape, "f"), self.resets, True, False, {}

    return Changing


def more_actions(env):
    env.action_space = spaces.Discrete(5)


HOSTS = {
    "single": lambda make: play(make),
    "wrapped": lambda make: play(lambda: gymnasium.wrappers.TimeLimit(make(), 5)),
    "next step": lambda make: play(SyncVectorEnv([make] * 2)),
    "same step": lambda make: play(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
    "disabled": lambda make: play(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.DISABLED)),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("at", [1, 3])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (more_actions, r"action space Discrete\(5\)"),
        (lambda env: setattr(env, "observation_space", spaces.Box(0, 9, (4,))), r"observation space Box.*\(4,\)"),
    ],
)
def test_a_new_space_is_named(host, at, change, message):
    with pytest.raises(ValueError, match=message + ".*`reset`"):
        HOSTS[host](changing(change, at))


def test_a_new_space_is_named_from_other_processes():
    make = changing(lambda env: setattr(env, "action_space", spaces.Discrete(5)), 2)
    with pytest.raises(ValueError, match=r"Discrete\(5\).*`reset`"):
        play(make, workers=1)
    with pytest.raises(ValueError, match=r"Discrete\(5\).*`reset`"):
        play(lambda: AsyncVectorEnv([make]))


def test_a_space_changed_in_place():
    with pytest.raises(ValueError, match=r"Discrete\(5\)"):
        play(changing(lambda env: setattr(env.action_space, "n", 5)))


def test_equal_spaces_and_new_bounds_pass_with_no_extra_reset():
    def renew(env):
        env.observation_space, env.action_space = spaces.Box(0, env.resets, (1,)), spaces.Discrete(2)

    assert play(changing(renew), 3)[0] == [1, 2, 3]


def test_the_advised_reset_mends_it():
    env = changing(more_actions)()
    env.reset()
    assert play(env, 2)[0] == [2, 3]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Sequence(spaces.Discrete(2))),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_a_refused_space_names_its_path_and_a_wrapper(space):
    nested = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(2), space]))
    with pytest.raises(TypeError, match=r'observation_space\["b"\]\[1\].*TransformObservation.*\'b\'.*Filter'):
        as_gymnasium("observation_space", nested)
    with pytest.raises(TypeError, match="TransformAction"):
        as_gymnasium("action_space", space)
