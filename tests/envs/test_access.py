"""`agent.envs`, wherever the environments live."""

import os
import threading

import gymnasium
import keras
import numpy as np
import pytest

import kerasrl
from tests import tensor_toys
from tests.games import Guess
from tests.toys import Steady, assert_same_weights, fit, small


def levels():
    """Made in a function, so that a worker gets it by value and need not import the tests."""

    class Levels(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (1,), np.float32)
        action_space = gymnasium.spaces.Discrete(2)
        level, fatal = 0, None

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            if self.fatal and os.path.exists(self.fatal):
                os.remove(self.fatal)
                os._exit(1)
            self.t += 1
            info = {"costs": {"fee": self.level * action}}
            return self.np_random.random(1, np.float32), self.level, False, self.t == 4, info

        def scaled(self, factor, plus=0):
            return self.level * factor + plus

    return lambda: gymnasium.wrappers.RecordEpisodeStatistics(Levels())


def each_epoch(action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: action(epoch))]


def test_a_curriculum_gives_the_same_run_with_and_without_workers():
    def run(workers):
        agent, seen = small(kerasrl.PPO), []

        def harder(epoch):
            agent.envs.set_attr("level", [epoch, epoch, epoch + 1, epoch + 3])
            with pytest.raises(AttributeError, match=r"Levels .* no attribute `levle`. Did you mean `level`"):
                agent.envs.set_attr("levle", 1)
            seen.append((agent.envs.get_attr("level"), agent.envs.call("scaled", 10, plus=1)))

        options = {"num_envs": 4, "workers": workers, "info_keys": {"costs.fee": "sum"}, "epochs": 3}
        logs = fit(agent, levels(), 96, callbacks=each_epoch(harder), **options)
        assert seen[1] == ((1, 1, 2, 4), (11, 11, 21, 41))
        assert logs["episode_return"] == [4, 8, 12]
        return agent, {key: values for key, values in logs.items() if "second" not in key}

    (near, near_logs), (far, far_logs) = run(0), run(2)
    assert near_logs == far_logs
    assert_same_weights(near, far)


def test_impalas_actors_take_a_setting_and_a_replacement_keeps_it(tmp_path):
    agent, seen = small(kerasrl.IMPALA), []

    def meddle(epoch):
        if epoch == 1:
            agent.envs.set_attr("level", 3)
            agent.envs.set_attr("fatal", str(tmp_path / "fatal"))
            with pytest.raises(TypeError, match="cannot be sent to a worker"):
                agent.envs.set_attr("level", threading.Lock())
            (tmp_path / "fatal").touch()
        seen.append(agent.envs.get_attr("level"))

    with pytest.warns(UserWarning, match="being replaced"):
        logs = fit(agent, levels(), 512, epochs=4, num_envs=2, workers=1, callbacks=each_epoch(meddle))
    assert seen == [(0, 0), (3, 3), (3, 3), (3, 3)]
    assert (logs["reward_per_step"][0], logs["episode_return"][-1], logs["actor_restarts"][-1]) == (0, 12, 1)


@pytest.mark.parametrize(
    ("make", "count"),
    [(Steady, 1), (lambda: gymnasium.vector.SyncVectorEnv([Steady] * 2), 2), (tensor_toys.Steady, 1)],
    ids=["one", "vector", "compiled"],
)
def test_every_kind_of_environment(make, count):
    agent, seen = small(kerasrl.DQN), []

    def richer(epoch):
        agent.envs.set_attr("reward", epoch + 1.0)
        seen.append(agent.envs.get_attr("reward"))

    assert fit(agent, make(), callbacks=each_epoch(richer))["reward_per_step"] == [1, 2]
    assert seen == [(1,) * count, (2,) * count]


def test_a_team_reaches_its_games_through_their_wrappers():
    from pettingzoo.utils import BaseParallelWrapper

    games = []

    def make():
        games.append(Guess())
        games[-1].level = 0
        return BaseParallelWrapper(games[-1])

    team = kerasrl.Team({"left": small(kerasrl.A2C), "right": "random"})
    team.compile()
    fit(team, make, num_envs=2, callbacks=each_epoch(lambda epoch: team.envs.set_attr("level", [epoch, 7])))
    assert [game.level for game in games] == [1, 7]


def test_what_could_have_no_effect_is_refused():
    agent = small(kerasrl.A2C)

    def slips(epoch):
        with pytest.raises(AttributeError, match="set_attr"):
            agent.envs.reward = 2
        with pytest.raises(ValueError, match="each of 8 environments"):
            agent.envs.set_attr("reward", (1, 2))
        with pytest.raises(ValueError, match="calls `reset` itself"):
            agent.envs.call("reset")

    fit(agent, Steady, callbacks=each_epoch(slips))
    with pytest.raises(RuntimeError, match="only while `fit"):
        agent.envs.get_attr("reward")


def test_a_subclass_keeps_an_envs_of_its_own():
    class Mine(kerasrl.A2C):
        def __init__(self, **options):
            super().__init__(**options)
            self.envs = "mine"

    agent = small(Mine)
    fit(agent, Steady)
    assert agent.envs == "mine"
