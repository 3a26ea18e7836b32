"""Entries of `info` that an agent stores. Here each is a function of its own step, so a slip of one row shows."""

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import kerasrl
from tests.toys import AGENTS, Counter, action_space_for, fit, recording, small

EXTRAS = {"cost": spaces.Box(0, np.inf, ()), "place": spaces.Box(0, 1000, (2,)), "step": spaces.Discrete(4)}
SPACES = {"observation_space": Counter.observation_space, "action_space": Counter.action_space}


class Costly(Counter):
    """`place` is where the step started, in one array that it changes in place. `reset` gives no entries."""

    def __init__(self, action_space=Counter.action_space):
        super().__init__()
        self.action_space, self.place = action_space, np.zeros(2, np.float32)

    def step(self, action):
        self.place[:] = self.state
        *result, info = super().step(action)
        return *result, {**info, "cost": self.place[0] + self.place[1] / 4, "place": self.place}


def assert_aligned(batches):
    assert batches
    for data in batches:
        real = data["weight"] > 0 if "weight" in data else slice(None)
        observation = data["observation"][real]
        np.testing.assert_array_equal(data["place"][real], observation)
        np.testing.assert_array_equal(data["cost"][real], observation @ [1, 0.25])
        np.testing.assert_array_equal(data["step"][real], observation[:, 1] + 1)
        assert data["cost"].dtype == np.float32 and data["step"].dtype.kind in "iu"


def play(agent, steps):
    env = Costly()
    observation = env.reset()[0].copy()
    for _ in range(steps):
        following, reward, terminated, truncated, info = env.step(0)
        agent.observe(observation, 0, reward, following, terminated, truncated, extras=info)
        observation = (env.reset()[0] if terminated or truncated else following).copy()


def logged(**changes):
    place = np.array([[0, 0], [0, 1], [0, 2]], np.float32)
    steps = {"observation": place, "next_observation": place + [0, 1], "action": [0, 1, 0], "reward": [1, 2, 3]}
    steps |= {"terminated": [0, 0, 1], "place": place, "cost": [0, 0.25, 0.5], "step": [1, 2, 3]}
    return {name: value for name, value in (steps | changes).items() if value is not None}


@pytest.mark.parametrize("cls", AGENTS)
def test_extras_reach_train_step(cls):
    window = {"n_step": 3} if issubclass(cls, kerasrl.OffPolicyAgent) else {}
    agent = recording(cls, extras=EXTRAS, **window)
    fit(agent, lambda: Costly(action_space_for(cls)), 32, num_envs=2)
    assert_aligned(agent.seen)


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO, kerasrl.IMPALA])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode(cls, mode):
    agent = recording(cls, extras=EXTRAS)
    fit(agent, SyncVectorEnv([Costly, lambda: gymnasium.wrappers.TimeLimit(Costly(), 2)], autoreset_mode=mode), 32)
    assert_aligned(agent.seen)


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.IMPALA])
def test_workers(cls):
    def make():
        class Local(gymnasium.Wrapper):
            """Defined here, so that a worker need not import this module and Keras with it."""

            def step(self, action):
                *result, info = self.env.step(action)
                return *result, {**info, "cost": float(result[0][0])}

        return Local(gymnasium.make("CartPole-v1", max_episode_steps=3))

    agent = recording(cls, extras={"cost": spaces.Box(-5, 5, ())}, **{"n_step": 1} if cls is kerasrl.DQN else {})
    fit(agent, make, 32, num_envs=2, workers=1)
    assert agent.seen
    for data in agent.seen:
        real = data["weight"] > 0
        np.testing.assert_array_equal(data["cost"][real], data["next_observation"][real][:, 0])


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO])
def test_observe(cls):
    agent = recording(cls, extras=EXTRAS, **SPACES)
    play(agent, 32)
    agent.update()
    assert_aligned(agent.seen)


@pytest.mark.parametrize("replay", [kerasrl.ReplayBuffer, kerasrl.PrioritizedReplayBuffer])
def test_logged_steps_in_a_replay_that_wraps_around(replay):
    agent = small(kerasrl.DQN, extras=EXTRAS, replay=replay(16), **SPACES)
    for _ in range(5):
        agent.replay.extend(logged())
    play(agent, 6)
    assert_aligned([agent.replay.get(np.arange(16)), agent.replay.sample(8)])


@keras.saving.register_keras_serializable("tests")
class CostLogging(kerasrl.DQN):
    def train_step(self, data):
        slip = data["cost"] - data["observation"][:, 0] - data["observation"][:, 1] / 4
        return {"loss": keras.ops.max(keras.ops.abs(slip)), "cost": data["cost"]}


def test_files_hold_them(tmp_path):
    agent = small(CostLogging, extras=EXTRAS, normalize_observations=False, **SPACES)
    play(agent, 20)
    agent.save(tmp_path / "agent.keras")
    agent.save_weights(tmp_path / "agent.weights.h5")
    fresh = small(CostLogging, extras=EXTRAS)
    fresh.load_weights(tmp_path / "agent.weights.h5")
    for loaded in (fresh, keras.saving.load_model(tmp_path / "agent.keras")):
        assert loaded.extras == EXTRAS
        assert_aligned([loaded.replay.get(np.arange(20))])
    loaded.jit_compile = True
    history = fit(loaded, Costly(), 32)
    assert history["loss"] == [0, 0] and min(history["cost"]) > 0


def test_a_file_without_them_is_refused(tmp_path):
    agent = small(kerasrl.DQN, **SPACES)
    agent.replay.extend(logged(cost=None, place=None, step=None))
    agent.save_weights(tmp_path / "agent.weights.h5")
    with pytest.raises(ValueError, match="extras"):
        small(kerasrl.DQN, extras=EXTRAS).load_weights(tmp_path / "agent.weights.h5")


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("info", [{}, {"cost": np.nan}, {"cost": np.ones(2)}, {"cost": "high"}], ids=str)
def test_a_bad_value_is_named(info, vector):
    class Faulty(Counter):
        def step(self, action):
            return *super().step(action)[:4], info

    agent = recording(kerasrl.DQN, extras={"cost": EXTRAS["cost"]})
    with pytest.raises(ValueError, match=r'info\["cost"\]'):
        fit(agent, SyncVectorEnv([Faulty, Faulty]) if vector else Faulty())
    with pytest.raises(ValueError, match=r'info\["cost"\]'):
        agent.observe([0, 0], 0, 0.0, [0, 1], False, extras=info)
    assert len(agent.replay) == 0


def test_a_value_that_one_environment_lacks_is_not_taken_for_zero():
    with pytest.raises(ValueError, match=r'no info\["cost"\]'):
        fit(recording(kerasrl.PPO, extras=EXTRAS), SyncVectorEnv([Costly, Counter]))


@pytest.mark.parametrize("cost", [None, [0, np.nan, 0], [0, 1]], ids=str)
def test_bad_logged_values_store_nothing(cost):
    agent = small(kerasrl.DQN, extras=EXTRAS, **SPACES)
    with pytest.raises(ValueError, match="cost"):
        agent.replay.extend(logged(cost=cost))
    assert len(agent.replay) == 0


def test_evaluation_needs_none():
    agent = small(kerasrl.PPO, extras=EXTRAS, **SPACES)
    assert agent.evaluate(Counter(), 1, verbose=0)["episode_length"] == 3


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        (["cost"], "to be like"),
        ({"cost": 1.0}, "cost"),
        ({"reward": EXTRAS["cost"]}, "another key"),
        ({"costs": spaces.Dict(EXTRAS)}, "a key of its own"),
    ],
)
def test_bad_declarations(extras, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kerasrl.PPO(extras=extras)
