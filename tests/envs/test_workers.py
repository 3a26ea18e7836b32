import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import ROOT, assert_same_weights, fit, recording, small

posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")


def notebook_env(on_step=lambda env: None):
    """A class that no worker could import, as in a notebook."""

    class Pictures(gymnasium.Env):
        observation_space = spaces.Box(0, 255, (4, 4), np.uint8)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t = 0
            return self.np_random.integers(256, size=(4, 4)), {"action_mask": [1, 1]}

        def step(self, action):
            self.t += 1
            info = {"action_mask": [1, self.t % 2], "pid": os.getpid(), "heavy": "tensorflow" in sys.modules}
            reward = on_step(self) or action + self.np_random.random()
            return self.np_random.integers(256, size=(4, 4)), reward, False, self.t == 3, info

    return Pictures


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    # An orphan that has exited stays a zombie until something reaps it.
    return b"Z" not in subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout


def test_workers_give_the_run_of_one_process_and_load_no_tensorflow():
    near, far = small(kerasrl.DQN), small(kerasrl.DQN)
    fit(near, notebook_env(), num_envs=3)
    logs = fit(far, notebook_env(), num_envs=3, workers=2, info_keys=["heavy", "pid"])
    assert_same_weights(near, far)
    assert logs["heavy"] == [0, 0]
    assert logs["pid"][0] != os.getpid()


def test_an_id_that_only_this_process_registered():
    gymnasium.register("Pictures-v0", notebook_env(), disable_env_checker=True)
    assert fit(recording(kerasrl.A2C), "Pictures-v0", workers=1)["episode_length"] == [3, 3]


def test_an_environment_that_runs_keras_and_kerasrl():
    def opponent(env):
        import kerasrl

        return float(kerasrl.ops.huber_loss(np.float32(3)))

    assert fit(recording(kerasrl.A2C), notebook_env(opponent), workers=1)["reward_per_step"] == [2.5, 2.5]


@pytest.mark.parametrize(
    ("on_step", "error", "message"),
    [
        (lambda env: 1 / (env.t - 2), RuntimeError, "(?s)environments 0 to 3 failed.*in step.*ZeroDivisionError"),
        (lambda env: sys.exit(3), RuntimeError, "SystemExit: 3"),
        (lambda env: os._exit(7), RuntimeError, "exit code 7"),
        (lambda env: np.nan, ValueError, "Environment 0 returned NaN as its reward at step 1"),
    ],
)
def test_a_failure_in_a_worker_is_shown(on_step, error, message):
    with pytest.raises(error, match=message):
        fit(recording(kerasrl.A2C), notebook_env(on_step), workers=2)


SCRIPT = """
import os, time, gymnasium, kerasrl

class Stuck(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None):
        return 0, {}
    def step(self, action):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(600)

agent = kerasrl.DQN()
agent.compile(run_eagerly=True)
agent.fit(Stuck, workers=2, verbose=0)
"""


@posix
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_a_script_with_no_main_guard_leaves_no_orphan(ending, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + SCRIPT)
    with subprocess.Popen([sys.executable, script], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        workers = [int(run.stdout.readline()) for _ in range(2)]
        run.send_signal(getattr(signal, ending))
        run.wait(60)
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, workers))
