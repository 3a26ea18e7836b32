"""One environment object in two pools."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import kerasrl
from tests.envs.pools import advance, opened, play
from tests.toys import Counter, fit, recording

ROUTES = [
    lambda env: env,
    lambda env: lambda: env,
    lambda env: gymnasium.wrappers.TimeLimit(env, 9),
    lambda env: SyncVectorEnv([lambda: env]),
]


@pytest.mark.parametrize("ours", ROUTES)
@pytest.mark.parametrize("theirs", ROUTES)
def test_a_pool_notices_a_borrower_until_it_resets(ours, theirs):
    env = Counter()
    with opened(ours(env)) as pool:
        pool.reset(0)
        play(Counter())
        assert not pool.was_disturbed()
        play(theirs(env))
        assert pool.was_disturbed()
        pool.reset(0)
        assert not pool.was_disturbed()


@pytest.mark.parametrize("route", ROUTES)
def test_a_disturbed_step_is_no_transition_and_disturbs_the_other(route):
    env = Counter()
    with opened(route(env)) as first, opened(env) as second:
        first.reset(0)
        second.reset(0)
        step = advance(first)
        assert (step.valid.tolist(), step.observation.leaves[0][0, 1]) == ([False], 0)
        assert second.was_disturbed()
        assert advance(first).observation.leaves[0][0, 1] == 1


def test_a_borrower_does_not_close_it():
    closed = []
    env = type("Closing", (Counter,), {"close": lambda self: closed.append(self)})()
    with opened(lambda: env):
        play(lambda: gymnasium.wrappers.TimeLimit(env, 9))
        assert not closed
    assert closed == [env]


def test_another_thread_is_refused_until_the_pool_closes():
    env = Counter()
    with ThreadPoolExecutor(1) as thread:
        with opened(env), pytest.raises(ValueError, match="in another thread"):
            thread.submit(play, lambda: env).result()
        thread.submit(play, env).result()


@pytest.mark.parametrize("n_step", [1, 3])
def test_evaluating_in_the_middle_of_a_cycle_invents_no_step(n_step):
    env = Counter(50)

    class Borrow(keras.callbacks.Callback):
        calls = 0

        def on_env_step(self, *_):
            self.calls += 1
            if self.calls % 5 == 0:
                self.model.evaluate(env, 1, max_episode_steps=2, verbose=0)

    agent = recording(kerasrl.DQN, n_step=n_step, warmup_steps=10_000)
    fit(agent, env, 32, callbacks=[Borrow()])
    rows = agent.replay.get(np.arange(len(agent.replay)))
    episodes, steps = (rows["next_observation"] - rows["observation"]).T
    assert not episodes.any()
    assert ((steps >= 1) & (steps <= n_step)).all()
