import os
import threading
import time

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam

import kerasrl
from tests.envs.test_workers import notebook_env
from tests.toys import Counter, Steady, fit, recording, small


def test_unrolls_hold_consecutive_steps_and_what_they_bootstrap_from():
    agent = recording(kerasrl.IMPALA, rollout_steps=12, gamma=0.5)
    fit(agent, Counter, 24, num_envs=2)
    first, second = agent.seen
    assert first["reward"].tolist() == [[1, 2, 3, 11], [1, 2, 3, 11], [12, 13, 21, 22]]
    assert second["reward"][0].tolist() == [12, 13, 21, 22]
    assert first["discount"][0].tolist() == [0.5, 0.5, 0, 0.5]
    assert first["episode_end"][2].tolist() == [False, True, False, False]
    assert first["final_value"][2, 1::2] == pytest.approx([agent.value([1, 3]), agent.value([2, 2])], abs=1e-5)
    assert np.exp(first["log_prob"][0, 0]) == pytest.approx(agent.action_probabilities([0, 0])[first["action"][0, 0]])


def test_a_reward_on_an_unrolls_last_step_is_learned():
    class Late(Steady):
        def step(self, action):
            self.t += 1
            return np.float32([self.t == 3]), float(self.t == 4 and action), self.t == 4, False, {}

    agent = small(kerasrl.IMPALA, Adam(0.02))
    fit(agent, Late, 3000, num_envs=4)
    assert agent.action_probabilities([1.0])[1] > 0.9


@pytest.mark.parametrize("options", [{}, {"recurrent_units": 3}])
@pytest.mark.slow
def test_a_slow_actor_holds_nobody_up(options):
    def pause(env):
        time.sleep(0.5 * (env.np_random_seed % 2))

    threads, steps = set(), np.zeros(2)

    def count(step, logs):
        threads.add(threading.current_thread())
        steps[logs["environment"]] += 1

    watcher = keras.callbacks.LambdaCallback(on_env_step=count)
    logs = fit(small(kerasrl.IMPALA, **options), notebook_env(pause), 320, num_envs=2, workers=2, callbacks=[watcher])
    assert steps.max() > 5 * steps.min()
    assert threads == {threading.main_thread()}
    assert (logs["steps"], logs["episode_length"], logs["actor_restarts"]) == ([160, 320], [3, 3], [0, 0])
    assert 0 < logs["policy_lag"][1] < 5
    assert 1 <= logs["inference_batch_size"][1] < 2
    assert "kerasrl-inference" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "fault", [lambda: os._exit(1), lambda: time.sleep(600), lambda: 1 / 0], ids=["exit", "hang", "raise"]
)
@pytest.mark.slow
def test_a_failed_actor_is_replaced_and_its_episode_cut(fault, tmp_path):
    flag = str(tmp_path / "failed")

    def fail_once(env):
        if env.t == 3 and not os.path.exists(flag):
            os.mkdir(flag)
            fault()
        return 1.0

    agent = recording(kerasrl.IMPALA, actor_timeout=3, rollout_steps=4)
    with pytest.warns(UserWarning, match="Actor 0 is being replaced"):
        logs = fit(agent, notebook_env(fail_once), 24, num_envs=1, workers=1)
    assert (logs["actor_restarts"], logs["episode_return"]) == ([1, 1], [3, 3])
    assert agent.seen[0]["weight"].tolist() == [[1, 1, 0, 1]]
    assert agent.seen[0]["episode_start"].tolist() == [[False, False, False, True]]


def test_an_actor_that_keeps_failing_stops_the_run():
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"(?s)3 times in a row.*ZeroDivisionError"):
        fit(small(kerasrl.IMPALA, SGD(0.0)), notebook_env(lambda env: 1 / (env.t - 2)), 10_000, num_envs=1, workers=1)
