"""Vector environments that declare no autoreset mode, and Gymnasium's vector wrappers."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

from tests.envs.pools import advance, opened, play
from tests.toys import Counter, Random


class Undeclared(gymnasium.vector.VectorEnv):
    """Episodes of two steps, which pay 1 and 2. It resets in the same step if there is a `key`."""

    num_envs, metadata = 1, {}
    single_observation_space, single_action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((1, 1), "f"), {}

    def step(self, actions):
        self.time = time = (self.time + 1) % 3
        info = {}
        if time == 2 and self.key:
            self.time, info = 0, {self.key: [np.float32([2])], "final_info": np.array([{"score": 7}])}
        return np.float32([[self.time]]), np.array([time]), np.array([time == 2]), np.array([False]), info


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", ["final_observation", "final_obs"])
def test_a_final_observation_shows_same_step_autoreset(key):
    assert play(Undeclared(key), 4) == ([1, 2, 1, 2], [[2], [2]])
    with opened(Undeclared(key)) as pool:
        pool.reset(0)
        advance(pool)
        assert advance(pool).ends[0].info == {"score": 7}


def test_a_mode_that_is_unknown_or_contradicted_is_refused():
    with pytest.raises(ValueError, match=r'metadata\["autoreset_mode"\]'):
        play(Undeclared(None))
    honest, contradicted = Undeclared(None), Undeclared("final_obs")
    honest.metadata = contradicted.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert play(honest, 5) == ([1, 2, 1, 2], [[2], [2]])
    with pytest.raises(ValueError, match="though its autoreset mode is NEXT_STEP"):
        play(contradicted)


@pytest.mark.parametrize("moves", [0, 1])
def test_a_final_observation_that_reset_overwrites_is_refused(moves):
    class InPlace(gymnasium.Env):
        observation_space, action_space, place = spaces.Box(0, 9, (1,)), spaces.Discrete(2), np.zeros(1, "f")

        def reset(self, *, seed=None, options=None):
            self.place[:] = self.time = 0
            return self.place, {}

        def step(self, action):
            self.time += 1
            self.place += moves
            return self.place, 0.0, False, self.time == 2, {}

    with pytest.raises(ValueError, match="Return a copy") if moves else contextlib.nullcontext():
        play(lambda: gymnasium.vector.AsyncVectorEnv([InPlace], autoreset_mode=AutoresetMode.SAME_STEP), 24)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("wrapper", [vector.DictInfoToList, vector.RecordEpisodeStatistics])
def test_info_wrappers_change_no_transition(wrapper, mode, limit):
    def make():
        return SyncVectorEnv([Counter, lambda: Counter(1)], autoreset_mode=mode)

    assert play(wrapper(make()), max_steps=limit) == play(make(), max_steps=limit)


def test_masks_and_infos_come_through_a_list():
    class Masked(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": np.array([1, 0])}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.array([0, 1]), "cost": 3}

    with opened(vector.DictInfoToList(SyncVectorEnv([Masked] * 2))) as pool:
        assert pool.reset(0).observation.mask.tolist() == [[True, False]] * 2
        step = advance(pool)
        assert step.observation.mask.tolist() == [[False, True]] * 2
        assert step.info(1)["cost"] == 3


PICTURE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
WRAPPERS = {
    "FlattenObservation": (),
    "GrayscaleObservation": (),
    "ResizeObservation": ((4, 4),),
    "ReshapeObservation": ((64, 3),),
    "DtypeObservation": (np.float32,),
    "NormalizeObservation": (),
    "TransformObservation": (lambda x: x // 2,),
    "TransformAction": (lambda x: -x,),
    "ClipAction": (),
    "RescaleAction": (0, 1),
    "TransformReward": (lambda x: 2 * x,),
    "ClipReward": (0, 1),
    "NormalizeReward": (),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_stock_wrappers_work(name):
    env = SyncVectorEnv([lambda: Random(PICTURE, spaces.Box(-1, 1, (1,)), length=3)] * 2)
    rewards, finals = play(getattr(vector, name)(env, *WRAPPERS[name]))
    assert (len(rewards), len(finals)) == (6, 2)


def test_a_wrapper_that_cannot_reset_some_names_the_limit():
    env = vector.NormalizeObservation(SyncVectorEnv([Counter, lambda: Counter(1)]))
    with pytest.raises(ValueError, match=r"`max_episode_steps`.*NormalizeObservation"):
        play(env, max_steps=2)


def test_a_wrapper_that_kept_the_old_single_space():
    with pytest.raises(ValueError, match="Pass `single_observation_space=`"):
        play(vector.TransformObservation(SyncVectorEnv([Counter] * 2), lambda x: x[:, :1], spaces.Box(0, 9, (2, 1))))
    with pytest.raises(ValueError, match="Pass `single_action_space=`"):
        play(vector.TransformAction(SyncVectorEnv([Counter] * 2), lambda x: x % 2, spaces.MultiDiscrete([4, 4])))
