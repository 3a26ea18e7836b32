"""Whatever a callback does, an agent learns only from steps that happened."""

import gc
import itertools
import weakref

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.toys import RAW, Steady, fit, recording, small

GAMMA = 0.5
HOOKS = ["on_epoch_end", "on_train_batch_begin", "on_train_batch_end", "on_env_step", "on_episode_end"]


class Counting(gymnasium.Env):
    """Observes `[episode, step]`, with a number for each episode that no other has. It pays the step."""

    observation_space, action_space = spaces.Box(-1e3, 1e3, (2,), np.float32), spaces.Discrete(2)

    def __init__(self, episodes, happened):
        self.episodes, self.happened = episodes, happened

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = next(self.episodes), 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.t += 1
        ends = self.t == 3 + self.episode % 7
        terminated = ends and self.episode % 2 == 0
        self.happened[self.episode, self.t - 1] = int(action), terminated
        return np.float32([self.episode, self.t]), float(self.t), terminated, ends and not terminated, {}


class Meddler(keras.callbacks.Callback):
    """In any hook, now and then, it saves, loads, evaluates on a training environment, or adds steps of its own."""

    def __init__(self, rng, make_env, shared, path):
        super().__init__()
        self.rng, self.shared, self.path, self.done = rng, shared, path, set()
        self.own, self.observation = make_env(), None
        for hook in HOOKS:
            setattr(self, hook, lambda *_, hook=hook: self.meddle(0.08 if hook == "on_env_step" else 0.4))

    def meddle(self, chance):
        if self.rng.random() < chance:
            deeds = [self.save, self.load, self.evaluate] + [self.observe] * (
                not isinstance(self.model, kerasrl.IMPALA)
            )
            deed = self.rng.choice(deeds + [self.extend] * isinstance(self.model, kerasrl.OffPolicyAgent))
            self.done.add(deed.__name__)
            deed()

    def save(self):
        self.model.save_weights(self.path)

    def load(self):
        self.model.load_weights(self.path) if self.path.exists() else self.save()

    def evaluate(self):
        self.model.evaluate(self.shared, 1, max_episode_steps=int(self.rng.integers(1, 6)), verbose=0)

    def own_step(self):
        # Some steps are left out, so the ones that the agent gets do not always chain up.
        for _ in range(self.rng.integers(1, 3)):
            start = self.own.reset()[0] if self.observation is None else self.observation
            following, reward, terminated, truncated, _ = self.own.step(1)
            self.observation = None if terminated or truncated else following
        return start, 1, reward, following, terminated, truncated

    def observe(self):
        for _ in range(3):
            self.model.observe(*self.own_step(), stream=int(self.rng.integers(2)))

    def extend(self):
        if len(self.model.replay) + 3 > self.model.replay.capacity:
            return
        keys = ["observation", "action", "reward", "next_observation", "terminated", "truncated"]
        self.model.replay.extend(dict(zip(keys, map(np.array, zip(*[self.own_step() for _ in range(3)])))))


def meddled_with(agent, seed, path, check):
    episodes, happened = itertools.count(), {}
    envs = [Counting(episodes, happened) for _ in range(2)]
    meddler = Meddler(np.random.default_rng(seed), lambda: Counting(episodes, happened), envs[0], path)
    checker = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: check(happened))
    waiting = iter(envs)
    fit(agent, lambda: next(waiting), 192, epochs=4, num_envs=2, callbacks=[checker, meddler])
    check(happened)
    assert len(meddler.done) >= 3


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_a_replay_holds_only_what_happened(seed, tmp_path):
    replay = (kerasrl.ReplayBuffer, kerasrl.PrioritizedReplayBuffer)[seed % 2]((40, 400)[seed % 3 == 0])
    agent = small(kerasrl.DQN, replay=replay, n_step=3, gamma=GAMMA, warmup_steps=10**6, hidden_units=(2,))

    def check(happened):
        rows = agent.replay.get(np.arange(len(agent.replay)))
        for row in range(len(agent.replay)):
            (episode, start), (last_episode, end) = (
                rows[key][row].astype(int).tolist() for key in ("observation", "next_observation")
            )
            assert episode == last_episode and 1 <= end - start <= 3
            assert rows["action"][row] == happened[episode, start][0]
            assert rows["reward"][row] == sum(GAMMA**k * (start + k + 1) for k in range(end - start))
            assert rows["discount"][row] == (0 if happened[episode, end - 1][1] else GAMMA ** (end - start))

    meddled_with(agent, seed, tmp_path / "a.weights.h5", check)


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.IMPALA])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_rollout_holds_only_what_happened(cls, seed, tmp_path):
    seen = []

    class Checked(cls):
        def prepare_rollout(self, data):
            seen.append(keras.tree.map_structure(keras.ops.convert_to_numpy, data))
            return super().prepare_rollout(data)

        def train_step(self, data):
            return {"loss": keras.ops.zeros(())}

    def check(happened):
        for data in seen:
            for at in map(tuple, np.argwhere(data["weight"])):
                episode, step = data["observation"][at].astype(int).tolist()
                assert (data["action"][at], data["discount"][at] == 0) == happened[episode, step]
                assert data["reward"][at] == step + 1
                assert data["next_observation"][at].tolist() == [episode, step + 1]

    meddled_with(small(Checked, compile_with={"run_eagerly": True}, **RAW), seed, tmp_path / "a.weights.h5", check)
    assert len(seen) == 12


def test_the_reward_scaler_follows_one_environment_through_a_batchs_unrolls():
    agent = recording(kerasrl.IMPALA, normalize_rewards=True, gamma=0.9)
    fit(agent, lambda: Steady(length=10), 32, epochs=1, num_envs=1)
    returns = [(1 - 0.9 ** (step % 10 + 1)) / 0.1 for step in range(32)]
    assert float(agent._reward_scaler.scale()) == pytest.approx(np.sqrt(np.mean(np.square(returns))), 1e-5)


class Key:
    pass


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.A2C])
def test_streams_that_ended_are_freed(cls):
    known = {"observation_space": Steady.observation_space, "action_space": spaces.Discrete(2)}
    agent, keys = small(cls, normalize_rewards=True, **known), []
    for _ in range(400):
        keys.append(weakref.ref(key := Key()))
        for ends in (False, True):
            agent.observe([1.0], 0, 1.0, [1.0], ends, stream=key)
    del key
    gc.collect()
    assert not any(reference() for reference in keys)
    assert not agent._parts.scaling._open_returns and len(agent._step_recorder._former_numbers) <= 256


def test_streams_keep_their_order_in_a_rollout_from_episode_to_episode():
    agent = recording(
        kerasrl.A2C, rollout_steps=4, observation_space=Steady.observation_space, action_space=Counting.action_space
    )
    for step, ends in enumerate([False, False, True, True] + [True] * 4):
        agent.observe([step % 2], 0, 0.0, [step % 2], ends, stream="ab"[step % 2])
        agent.update()
    assert [data["observation"].ravel().tolist() for data in agent.seen] == [[1, 1, 0, 0]] * 2
