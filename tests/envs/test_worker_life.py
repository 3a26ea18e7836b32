"""What reaches a worker, and how it ends."""

import os
import signal
import subprocess
import sys
import time

import cloudpickle
import gymnasium
import pytest

import kerasrl
from kerasrl.envs import ray, worker_group
from tests.envs.pools import advance, opened, play
from tests.envs.test_workers import is_running, notebook_env, posix
from tests.toys import ROOT, run_python


def test_ids_work_inside_a_function_and_unused_ones_load_nothing(monkeypatch):
    def register(name, entry_point, **options):
        spec = gymnasium.envs.registration.EnvSpec(name, entry_point, disable_env_checker=True, **options)
        monkeypatch.setitem(gymnasium.registry, name, spec)

    register("Used-v0", notebook_env(lambda env: 1 + ("keras" in sys.modules)), max_episode_steps=2)
    register("Heavy-v0", kerasrl.PPO)
    register("Unpicklable-v0", "nowhere:Env", kwargs={"generator": (x for x in ())})
    rewards, finals = play(lambda: gymnasium.make("Used-v0"), 4, workers=1)
    assert (rewards, len(finals)) == ([1] * 4, 2)


@pytest.mark.slow
def test_the_function_may_hold_an_agent():
    space = gymnasium.spaces.Discrete(2)
    opponent = kerasrl.DQN(observation_space=space, action_space=space, hidden_units=(4,), seed=0)
    assert play(notebook_env(lambda env: 5 + int(opponent.act(1))), 1, workers=1)[0] == [5 + opponent.act(1)]


def test_the_host_of_a_ray_actor_answers_without_keras_or_ray(tmp_path):
    recipe = worker_group.Recipe(lambda: gymnasium.make("CartPole-v1"), 2, (None, None), None)
    messages = [ray.encode("open", recipe), ray.encode("limit", 5), ray.encode("call", [ray.Call("reset")] * 2)]
    (tmp_path / "host").write_bytes(cloudpickle.dumps((ray._host_class(), messages)))
    code = """if True:
        import pickle, sys
        host, messages = pickle.load(open(sys.argv[1], "rb"))
        host = host()
        print(*(pickle.loads(host.answer(m)).outcome for m in messages), {"keras", "ray"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "host").strip() == "done done done set()"


def test_a_silent_worker_is_named_and_waited_for(monkeypatch):
    with opened(notebook_env(lambda env: time.sleep(0.3) or 2), num_envs=2, workers=1) as pool:
        pool.reset(0)
        monkeypatch.setattr(worker_group, "SILENCE_SECONDS", 0.2)
        with pytest.warns(UserWarning, match="environments 0 to 1 has not answered"):
            assert advance(pool).reward.tolist() == [2, 2]


LEARNER = """
import os, runpy, signal, sys, time, gymnasium, numpy as np
runpy.run_path("kerasrl/envs/worker_entry.py")["defer_package"]()
from kerasrl.envs.open import open_pool
folder, state = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

class Simulator(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None):
        return 0, {}
    def step(self, action):
        if state == "deaf":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(0 if state == "idle" else 600)
        return 0, 0, False, False, {}
    def close(self):
        time.sleep(0.4)
        with open(folder + "/closed", "a") as file:
            file.write("x")

with open_pool(Simulator, (None, None), workers=1) as pool:
    pool.reset(0)
    pool.send(slice(None), np.zeros(1, int))
    pool.recv()
    time.sleep(600)
"""


@posix
@pytest.mark.parametrize(
    ("state", "ending"), [("idle", "SIGKILL"), ("busy", "SIGKILL"), ("deaf", "SIGKILL"), ("busy", "SIGINT")]
)
def test_a_worker_closes_its_environments_once_when_the_learner_ends(state, ending, tmp_path):
    command = [sys.executable, "-c", LEARNER, tmp_path, state]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as learner:
        worker = int(learner.stdout.readline())
        os.kill(learner.pid, getattr(signal, ending))
    deadline = time.monotonic() + 30
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(worker)
    assert (tmp_path / "closed").read_text() == "x"
