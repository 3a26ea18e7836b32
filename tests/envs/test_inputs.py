"""Environments as users write them: each gives the clean transitions, or an error that names the cause."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import kerasrl
from tests.toys import Counter, Random, Steady, fit, recording, small


def stored(agent):
    batch = agent.replay.get(np.arange(len(agent.replay)))
    columns = [batch[key].reshape(len(agent.replay), -1) for key in ("observation", "next_observation")]
    return np.column_stack([*columns, batch["reward"], batch["discount"]])


def collect(env, steps=16, **options):
    agent = recording(kerasrl.DQN, gamma=0.5, n_step=1, warmup_steps=10_000, **options.pop("agent", {}))
    fit(agent, env, steps, epochs=1, **options)
    return agent


def counted(steps, length=3, limit=99):
    """What a `Counter` should leave in the replay."""
    rows = []
    for index in range(steps):
        episode, step = divmod(index, min(length, limit))
        terminated = step + 1 == length and episode % 2 == 0
        rows.append([episode, step, episode, step + 1, 10 * episode + step + 1, 0 if terminated else 0.5])
    return np.array(rows)


def test_an_array_changed_in_place_is_stored_as_it_was():
    np.testing.assert_array_equal(stored(collect(Counter())), counted(16))


class OldCounter:
    """No base class, no seed, a length-2 observation from `reset`, and four values from `step`."""

    def __init__(self):
        self.inner = Counter()

    def reset(self):
        return tuple(self.inner.reset()[0])

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.inner.step(action)
        return list(observation), int(reward), terminated or truncated, {"TimeLimit.truncated": truncated}


def test_the_old_api_keeps_its_truncations():
    given = {"observation_space": Counter.observation_space, "action_space": Counter.action_space}
    np.testing.assert_array_equal(stored(collect(OldCounter(), agent=given)), counted(16))
    with pytest.raises(ValueError, match="has no `observation_space`"):
        collect(OldCounter())


def test_spaces_from_the_old_gym_package():
    env = OldCounter()
    env.observation_space, env.action_space = type("Box", (), {})(), type("Discrete", (), {})()
    vars(env.observation_space).update(low=np.zeros(2), high=np.full(2, 99.0), shape=(2,), dtype=np.dtype("f"))
    vars(env.action_space).update(n=2, dtype=np.dtype("int64"))
    np.testing.assert_array_equal(stored(collect(env)), counted(16))


class Changed(gymnasium.Wrapper):
    def __init__(self, env, observation=lambda x: x, reward=lambda x: x, start=0):
        super().__init__(env)
        self.changes, self.start, self.count = (observation, reward), start, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.count += 1
        if self.count >= self.start:
            observation, reward = self.changes[0](observation), self.changes[1](reward)
        return observation, reward, *rest


@pytest.mark.parametrize("form", [list, pd.Series, np.float64, np.int64, lambda x: x.astype(object)])
@pytest.mark.parametrize("reward", [int, np.float32, lambda r: np.array([r]), lambda r: [[r]]])
def test_other_types_are_cast(form, reward):
    np.testing.assert_array_equal(stored(collect(Changed(Counter(), form, reward))), counted(16))


def test_a_bare_float_fills_a_shape_of_one():
    assert (stored(collect(Changed(Steady(), lambda _: 0.25)))[:4, 1] == 0.25).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": lambda x: x * [1, np.nan]}, r"NaN in observation\[1\]"),
        ({"observation": lambda x: x * np.float32(np.inf)}, r"inf in observation\[0\]"),
        ({"observation": lambda x: x[None]}, r"observation with shape \(1, 2\)"),
        ({"observation": lambda x: 1.0}, r"observation with shape \(\)"),
        ({"observation": lambda x: ["a", "b"]}, "observation = .* not an array of numbers"),
        ({"reward": lambda r: np.nan}, "NaN as its reward"),
        ({"reward": lambda r: None}, "None as its reward"),
        ({"reward": lambda r: np.ones(2)}, r"the reward array\(\[1., 1.\]\)"),
    ],
)
def test_bad_values_are_refused_before_anything_sees_them(changes, message):
    agent = recording(kerasrl.DQN, normalize_observations=True, normalize_rewards=True)
    envs = iter([Counter(), Changed(Counter(), **changes, start=10)])
    with pytest.raises(ValueError, match=f"Environment 1 returned {message} at step 20"):
        fit(agent, lambda: next(envs), num_envs=2)
    assert agent.steps == len(agent.replay) == 16
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())


def test_an_error_names_the_key():
    env = Random(spaces.Dict(prices=spaces.Box(0, 1, (2, 4)), side=spaces.Discrete(2)))
    with pytest.raises(ValueError, match=r'NaN in observation\["prices"\]\[0, 3\] at step 1'):
        collect(Changed(env, lambda x: x | {"prices": x["prices"] * [1, 1, 1, np.nan]}))
    with pytest.raises(ValueError, match=r'2 in observation\["side"\]'):
        collect(Changed(env, lambda x: x | {"side": 2}))
    with pytest.raises(ValueError, match=r'0\.5 in observation\["side"\]'):
        collect(Changed(env, lambda x: x | {"side": 0.5}))


def test_dict_keys_may_come_in_any_order():
    def observed(change):
        agent = collect(Changed(Random(spaces.Dict(a=spaces.Box(0, 1), b=spaces.Box(5, 6))), change))
        return agent.replay.get(np.arange(16))["observation"]

    np.testing.assert_equal(observed(lambda x: dict(reversed(x.items()))), observed(lambda x: x))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("seed", range(4))
def test_every_autoreset_mode_gives_the_same_transitions(mode, seed):
    rng = np.random.default_rng(seed)
    lengths, limit = rng.integers(1, 6, size=3).tolist(), int(rng.integers(2, 5)) if seed % 2 else None

    def make(index):
        # The offset tells the environments apart.
        return lambda: gymnasium.wrappers.TransformReward(Counter(lengths[index]), lambda r: r + 1000 * index)

    env = SyncVectorEnv([make(index) for index in range(3)], autoreset_mode=mode)
    agent = collect(env, 60, max_episode_steps=limit, agent={"normalize_observations": True})
    rows = stored(agent)
    assert agent.steps == len(rows) == agent.get_weights()[0]
    for index, length in enumerate(lengths):
        own = rows[rows[:, 4] // 1000 == index] - [0, 0, 0, 0, 1000 * index, 0]
        np.testing.assert_array_equal(own, counted(len(own), length, limit or 99))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("seed", range(3))
def test_rollouts_equal_a_reference_computed_by_episode(mode, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, size=2).tolist()
    agent = recording(kerasrl.A2C, gamma=0.9, gae_lambda=0.7, rollout_steps=24)
    env = SyncVectorEnv([lambda n=n: Counter(n) for n in lengths], autoreset_mode=mode)
    logs = fit(agent, env, 1, epochs=1, info_keys=["step"])
    assert logs["step"] == logs["episode_length"]
    data = agent.seen[0]
    assert data["weight"].sum() == agent.steps
    for column, length in enumerate(lengths):
        real = np.flatnonzero(data["weight"][column::2]) * 2 + column
        expected, later = counted(len(real), length), 0.0
        np.testing.assert_array_equal(data["next_observation"][real], expected[:, 2:4])
        for index, row in zip(real[::-1], expected[::-1]):
            discount = 0.9 * (row[5] > 0)
            error = row[4] + discount * agent.value(row[2:4]) - agent.value(row[:2])
            later = error + discount * 0.7 * later * (row[3] < length)
            assert data["advantage"][index] == pytest.approx(later, rel=1e-4, abs=1e-4)


def test_termination_wins_over_truncation():
    assert stored(collect(Counter(), max_episode_steps=3))[2, -1] == 0


def test_a_native_vector_environment():
    env = gymnasium.make_vec("CartPole-v1", 4)
    logs = fit(small(kerasrl.PPO), env, 800)
    assert logs["episode_return"] == logs["episode_length"]
    assert logs["reward_per_step"] == [1, 1]
    with pytest.raises(ValueError, match="cannot do"):
        fit(small(kerasrl.PPO), env, max_episode_steps=5)


def test_fit_closes_only_what_it_made():
    closed = []
    closing = type("Closing", (Counter,), {"close": lambda self: closed.append(self)})
    fit(recording(kerasrl.A2C), closing, num_envs=3, validation_env=closing())
    assert len(closed) == 3
