import os
import signal
import sys
import threading
import time

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformObservation
from gymnasium.wrappers.vector import TransformReward

import kerasrl
from tests.cluster.hosts import HEAD_ADDRESS
from tests.envs.test_workers import is_running, notebook_env
from tests.toys import assert_same_weights, fit, recording, small

pytestmark = pytest.mark.ray


def nested_env(on_close=lambda: None):
    """Like all environments here it is sent by value, since importing this module would load Keras."""

    class Nested(gymnasium.Env):
        # The picture is large enough to travel through Ray's object store.
        observation_space = spaces.Dict(
            exact=spaces.Box(0, 1, (2,), np.float64),
            parts=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 255, (400, 400), np.uint8)]),
        )
        action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t, self.length = 0, self.np_random.integers(2, 5)
            return self.observe(), {"level": (options or {}).get("level", 0)}

        def step(self, action):
            self.t += 1
            ends = self.t == self.length
            return self.observe(), action / 3, ends and action == 0, ends and action != 0, {"t": self.t}

        def observe(self):
            picture = self.np_random.integers(256, size=(400, 400), dtype=np.uint8)
            return {"exact": self.np_random.random(2), "parts": (self.t, picture)}

        def close(self):
            on_close()

    return Nested


def pictures(on_step):
    """`notebook_env`, with the dtype that Gymnasium's batching insists on."""
    make = notebook_env(on_step)
    return lambda: TransformObservation(make(), np.uint8, None)


def ends_soon(pid):
    for _ in range(200):
        if not is_running(pid):
            return True
        time.sleep(0.1)
    return False


def test_it_steps_as_gymnasiums_own_vector_and_closes_its_environments(on_cluster, tmp_path):
    env = on_cluster(nested_env(lambda: (tmp_path / str(os.getpid())).touch()), num_envs=3, workers=2)
    twin = SyncVectorEnv([nested_env()] * 3)
    assert (env.observation_space, env.action_space) == (twin.observation_space, twin.action_space)
    with pytest.raises(ResetNeeded):
        env.step([0, 0, 0])
    for options in ({"seed": 3, "options": {"level": 2}}, {"seed": [5, None, 1]}, {}):
        assert data_equivalence(env.reset(**options), twin.reset(**options), exact=True)
        for actions in np.random.default_rng(0).integers(3, size=(12, 3)):
            assert data_equivalence(env.step(actions), twin.step(actions), exact=True)
    with pytest.raises(ValueError, match="Expected 3 actions"):
        env.step([0, 0])
    with pytest.raises(ValueError, match="a list of 3"):
        env.reset(seed=[0])

    env.close()
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    assert all(map(ends_soon, pids))
    with pytest.raises(ClosedEnvironmentError):
        fit(recording(kerasrl.A2C), env)


def test_fits_give_the_run_of_one_process_and_load_no_keras(on_cluster):
    make = pictures(lambda env: 100 * ("keras" in sys.modules))
    env, near, far = on_cluster(make, num_envs=3, workers=2), small(kerasrl.DQN), small(kerasrl.DQN)
    for limit, length in ((2, 2), (None, 3)):
        fit(near, notebook_env(), num_envs=3, max_episode_steps=limit)
        logs = fit(far, env, max_episode_steps=limit, info_keys=["heavy"])
        assert (logs["episode_length"], logs["heavy"]) == ([length] * 2, [0, 0])
        assert_same_weights(near, far)
    assert far.evaluate(env, 3, info_keys=["pid"], verbose=0)["pid"] > 0

    seen = []
    reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(far.envs.get_attr("action_space")))
    fit(far, env, callbacks=[reader])
    assert seen == [(env.single_action_space,) * 3] * 2

    meddler = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: far.evaluate(env))
    with pytest.raises(ValueError, match="in use by a `fit`"):
        fit(far, env, callbacks=[meddler])
    assert env.reset()[1]["action_mask"].tolist() == [[1, 1]] * 3


def test_a_vector_wrapper_is_obeyed_and_keeps_the_masks(on_cluster):
    class OneLegal(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, float(action), True, False, {}

        def action_masks(self):
            return [0, 0, 1]

    env = on_cluster(lambda: gymnasium.Wrapper(OneLegal()), num_envs=2, workers=1)
    logs = fit(recording(kerasrl.A2C), TransformReward(env, lambda reward: 10 * reward))
    assert logs["episode_return"] == [20, 20]


def test_impala_replaces_an_actor_that_exits_and_one_that_hangs(on_cluster, tmp_path):
    def fail_twice(env):
        for name, fault in (("exit", lambda: os._exit(1)), ("hang", lambda: time.sleep(600))):
            if env.t == 3 and not (tmp_path / name).exists():
                (tmp_path / name).write_text(str(os.getpid()))
                fault()
        return 1.0

    env = on_cluster(notebook_env(fail_twice), num_envs=1)
    with pytest.warns(UserWarning, match="Actor 0 is being replaced"):
        logs = fit(recording(kerasrl.IMPALA, actor_timeout=2), env, max_episode_steps=3)
    assert (logs["actor_restarts"], logs["episode_return"]) == ([2, 2], [3, 3])
    assert ends_soon(int((tmp_path / "hang").read_text()))


def test_a_failure_in_lockstep_is_shown_and_the_next_use_recovers(on_cluster, tmp_path):
    def misbehave(env):
        if (tmp_path / "raise").exists():
            raise ZeroDivisionError
        if (tmp_path / f"hang{os.getpid()}").exists():
            time.sleep(600)

    env, agent = on_cluster(pictures(misbehave), num_envs=2), recording(kerasrl.A2C)
    (tmp_path / "raise").touch()
    with pytest.raises(RuntimeError, match=r"(?s)environments 0 to 0 failed.*in step.*ZeroDivisionError"):
        fit(agent, env)
    env.reset()
    (tmp_path / "raise").unlink()

    first, second = env.step([0, 0])[4]["pid"].tolist()
    (tmp_path / f"hang{second}").touch()
    os.kill(first, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="environments 0 to 0 failed"):
        env.step([0, 0])
    with pytest.raises(ResetNeeded):
        env.step([0, 0])
    with pytest.warns(UserWarning, match="is being replaced") as replaced:
        assert fit(agent, env, max_episode_steps=2)["episode_length"] == [2, 2]
    assert sum("is being replaced" in str(warning.message) for warning in replaced) == 2


def test_actors_sent_to_lost_nodes_are_not_blamed(on_cluster, monkeypatch):
    """Three replacements in a row go to a node that is not there, as when several nodes are lost together."""
    env = on_cluster(notebook_env(), num_envs=1)
    choose, absent = kerasrl.envs.ray._choose_node, ["ab" * 28] * 3
    monkeypatch.setattr(kerasrl.envs.ray, "_choose_node", lambda actors: absent.pop() if absent else choose(actors))

    def kill_first(episode, logs):
        if episode == 0:
            os.kill(logs["info"]["pid"], signal.SIGKILL)

    killer = keras.callbacks.LambdaCallback(on_episode_end=kill_first)
    with pytest.warns(UserWarning, match="is being replaced"):
        assert fit(recording(kerasrl.IMPALA), env, 160, callbacks=[killer])["actor_restarts"][-1] == 4


def test_impala_stops_with_the_traceback_of_an_actor_that_keeps_failing(on_cluster):
    env = on_cluster(notebook_env(lambda env: 1 / (env.t - 2)), num_envs=1)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"(?s)3 times in a row.*ZeroDivisionError"):
        fit(recording(kerasrl.IMPALA), env, 10_000)


def test_an_environment_that_cannot_be_made_says_why(on_cluster):
    with pytest.raises(RuntimeError, match="NameNotFound"):
        on_cluster("Missing-v0", num_envs=1)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to a worker"):
        on_cluster(lambda: lock, num_envs=1)


@pytest.mark.parametrize("environment", [{"RAY_AUTH_TOKEN": "0" * 64}, {"RAY_AUTH_MODE": "disabled"}], ids=str)
def test_the_cluster_refuses_a_process_without_its_token(head, environment):
    code, printed = head.python("-c", f"import ray; ray.init('{HEAD_ADDRESS}')", **environment)
    assert code == 1
    assert "AuthenticationError" in printed


def test_after_ray_shutdown_no_cluster_is_started(on_cluster):
    import ray

    env = on_cluster("CartPole-v1", num_envs=1)
    assert env.reset(seed=0)[0].shape == (1, 4)
    ray.shutdown()
    with pytest.raises(ConnectionError, match="Ray was shut down"):
        env.step([0])
    env.close()
    assert not ray.is_initialized()


class KillNode(keras.callbacks.Callback):
    """Kills a node mid-run, and stops training once each environment has played on after that."""

    def __init__(self, nodes, num_envs):
        super().__init__()
        self.nodes, self.num_envs = nodes, num_envs
        self.before, self.after, self.killed_at = {}, {}, None

    def on_episode_end(self, episode, logs):
        index, pid = logs["environment"], logs["info"]["pid"]
        if self.killed_at is None:
            self.before[index] = pid
        elif pid not in self.pids[0]:
            self.after[index] = pid

    def on_epoch_end(self, epoch, logs=None):
        if self.killed_at is None and len(self.before) == self.num_envs:
            self.pids = [node.pids() for node in self.nodes]
            assert [len(pids & set(self.before.values())) for pids in self.pids] == [2, 2]
            self.nodes[0].kill()
            self.killed_at = time.monotonic()
        elif self.killed_at is not None:
            assert time.monotonic() < self.killed_at + 120, "The lost environments did not come back."
            self.model.stop_training = len(self.after) == self.num_envs


def test_two_nodes_train_one_agent_that_outlives_one_of_them(on_cluster, nodes):
    env = on_cluster(notebook_env(lambda env: time.sleep(0.002)), num_envs=8, workers=4)
    agent, killer = small(kerasrl.IMPALA, keras.optimizers.Adam(0.01)), KillNode(nodes, 8)
    with pytest.warns(UserWarning, match="is being replaced"):
        logs = agent.fit(env, epochs=10_000, steps_per_epoch=320, callbacks=[killer], verbose=0).history
    kept = set(killer.before.values()) & killer.pids[1]
    assert kept < set(killer.after.values()) <= nodes[1].pids()
    assert (logs["actor_restarts"][0], logs["actor_restarts"][-1]) == (0, 2)
    assert set(logs["episode_length"]) == {3}

    # Action 1 pays 1 more and is legal in two steps of three: chance scores 2.5, and the best policy 3.5.
    logs = fit(agent, env, 2000)
    assert logs["actor_restarts"] == [0, 0]
    assert logs["episode_return"][-1] > 3.2


def test_a_game_is_played_on_the_cluster(on_cluster):
    from pettingzoo.classic import tictactoe_v3

    games, agents = kerasrl.envs.RayVectorEnv(tictactoe_v3.env, num_envs=4, workers=2), []
    with pytest.raises(ValueError, match="no vector API"):
        games.reset()
    for env, options in ((games, {}), (tictactoe_v3.env, {"num_envs": 4})):
        agents.append(small(kerasrl.PPO))
        fit(agents[-1], kerasrl.envs.Versus(env, "random"), **options)
    assert_same_weights(*agents)
    assert fit(small(kerasrl.IMPALA), games, 256)["policy_lag"][-1] > 0
    games.close()
