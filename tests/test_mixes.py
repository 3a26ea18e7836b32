"""Seeded draws of agents, options and kinds of environment. Each must store what happened, resume and export."""

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import ops

import kerasrl
from tests.toys import AGENTS, ON_POLICY, action_space_for, assert_same_weights, fit, small

CELL = spaces.Box(-1e4, 1e4, (1,), np.float32)
SEEN = spaces.Dict(achieved_goal=CELL, desired_goal=CELL)
CELLS = spaces.Dict(**SEEN.spaces, cells=spaces.Sequence(CELL, stack=True))
KINDS = ["one", "several", "vector", "workers", "tensor", "game"]


class Walk(gymnasium.Env):
    """Walks one cell a step from a multiple of 10, and is truncated after 4. It earns minus its distance to 0.

    With `sets`, it also shows a cell once or twice.
    """

    def __init__(self, action_space, masked, sets=False):
        self.observation_space = CELLS if sets else SEEN
        self.action_space, self.info = action_space, {"action_mask": np.array([1, 0], np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 10.0 * self.np_random.integers(1, 9)
        return self.observe(), self.info

    def step(self, action):
        assert not self.info or action == 0
        self.at += 1
        return self.observe(), -self.at, False, self.at % 10 == 4, self.info | {"wear": self.at % 10}

    def observe(self):
        seen = {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([0])}
        cells = np.full((1 + int(self.at) % 2, 1), self.at, np.float32)
        return seen | {"cells": cells} if "cells" in self.observation_space.spaces else seen

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class TensorWalk(kerasrl.envs.TensorEnv):
    max_episode_steps, compute_reward = 4, Walk.compute_reward

    def __init__(self, action_space, masked, sets):
        self.observation_space, self.action_space = CELLS if sets else SEEN, action_space
        if masked:
            self.action_mask = lambda at: ops.concatenate([at > 0, at < 0], axis=1)

    def reset(self, batch_size, seed):
        return 10 * ops.cast(keras.random.randint((batch_size, 1), 1, 9, seed=seed), "float32")

    def step(self, at, action, seed):
        return at + 1, -(at[:, 0] + 1), False, {"wear": (at[:, 0] + 1) % 10}

    def observe(self, at):
        seen = {"achieved_goal": at, "desired_goal": 0 * at}
        cells = {"items": ops.stack([at, at], axis=1), "mask": ops.concatenate([at > 0, at % 2 > 0], axis=1)}
        return seen | {"cells": cells} if "cells" in self.observation_space.spaces else seen


class TwoWalks:
    possible_agents, compute_reward = ["a_0", "a_1"], Walk.compute_reward

    def __init__(self, action_space, masked, sets):
        self.walks = {name: Walk(action_space, masked, sets) for name in self.possible_agents}
        self.observation_space, self.action_space = lambda _: CELLS if sets else SEEN, lambda _: action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.walks)
        return self.by_player([w.reset(seed=seed and seed + i) for i, w in enumerate(self.walks.values())])

    def step(self, actions):
        results = self.by_player([walk.step(actions[name]) for name, walk in self.walks.items()])
        self.agents = [name for name in self.agents if not results[3][name]]
        return results

    def by_player(self, results):
        return tuple(dict(zip(self.walks, column)) for column in zip(*results))


def draw(seed):
    """Each 42 seeds pair each agent with each kind. The second 42 have sets, and limits if on-policy."""
    rng, cls, kind = np.random.default_rng(seed), AGENTS[seed % len(AGENTS)], KINDS[seed % len(KINDS)]
    space, (recurrent, masked, prioritized, hindsight, imitates) = action_space_for(cls), rng.random(5) < 0.5
    options = {"recurrent_units": 3} if recurrent else {}
    if cls not in ON_POLICY:
        options |= {"n_step": int(rng.integers(1, 4)), "gamma": 0.5} | ({"sequence_length": 3} if recurrent else {})
        plain = kerasrl.PrioritizedReplayBuffer if prioritized else kerasrl.ReplayBuffer
        options["replay"] = kerasrl.HindsightReplayBuffer(70, prioritized=bool(prioritized)) if hindsight else plain(70)
    masked = bool(masked) and isinstance(space, spaces.Discrete)
    sets = seed >= 42
    if sets and isinstance(space, spaces.Discrete) and (cls in ON_POLICY or not recurrent) and rng.random() < 0.75:
        options["choose_from"] = "cells"
    if sets and cls in ON_POLICY:
        options["limits"] = {"wear": 6}
    # An IMPALA's workers race each other, so it could not resume bit for bit.
    workers = int(kind == "workers" and cls is not kerasrl.IMPALA)

    def make():
        if kind == "vector":
            return gymnasium.vector.SyncVectorEnv([lambda: Walk(space, masked, sets)] * 2)
        return {"tensor": TensorWalk, "game": TwoWalks}.get(kind, Walk)(space, masked, sets)

    return small(cls, **options), make, {"num_envs": 1 if kind == "one" else 2, "workers": workers}, masked, imitates


def assert_happened(batch, n_step):
    start, end = (batch[key]["achieved_goal"][:, 0] for key in ("observation", "next_observation"))
    goal = batch["observation"]["desired_goal"][:, 0]
    assert ((start // 10 == end // 10) & (start < end) & (end <= start + n_step) & (end % 10 <= 4)).all()
    assert np.mean((end == start + n_step) | (end % 10 == 4)) > 0.7
    sums = [sum(-(0.5**k) * abs(a + k + 1 - g) for k in range(int(b - a))) for a, b, g in zip(start, end, goal)]
    np.testing.assert_allclose(batch["reward"], sums, rtol=1e-5)
    np.testing.assert_allclose(batch["discount"], 0.5 ** (end - start), rtol=1e-5)
    for seen in (batch[key] for key in ("observation", "next_observation") if "cells" in batch[key]):
        at, cells = seen["achieved_goal"], seen["cells"]
        np.testing.assert_array_equal(cells["mask"], np.arange(4) <= at % 2)
        np.testing.assert_array_equal(cells["items"][..., 0], at * cells["mask"])


@pytest.mark.filterwarnings("ignore:The environment is stepped from Python", "ignore:The limit of")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (7 <= seed != 42)) for seed in range(84)]
)
def test_a_mix_stores_resumes_and_exports(seed, tmp_path):
    agent, make, where, masked, imitates = draw(seed)
    logs = fit(agent, make, **where)
    assert agent.updates and set(logs["episode_length"]) == {4}
    if getattr(agent, "limits", None):
        # Whatever the rollouts cut, the price follows whole episodes.
        assert set(logs["wear"]) == {10}
        assert logs["wear_price"][-1] > 0
        with pytest.warns(UserWarning, match="episodes cost 10[.] "):
            fit(agent, make, 32, **where)
    if isinstance(agent, kerasrl.OffPolicyAgent):
        assert_happened(agent.replay.get(np.arange(len(agent.replay))), agent.n_step)
    walk = Walk(agent.action_space, masked, sets="cells" in agent.observation_space.spaces)
    if imitates:
        agent.imitate(agent.collect(make if where["num_envs"] == 1 else walk, 3), 1, verbose=0)
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, make, 32, **where)
    assert_same_weights(agent, loaded)
    if isinstance(agent, kerasrl.OffPolicyAgent):
        agent.replay.hindsight and agent.replay.set_env(walk)
        assert_happened(agent.replay.sample(200), agent.n_step)
    if keras.backend.backend() == "tensorflow":
        assert_exports(agent, masked, tmp_path / "policy")


def assert_exports(agent, masked, path):
    import tensorflow as tf

    agent.export(path)
    seen = {"achieved_goal": np.float32([[11], [52]]), "desired_goal": np.float32([[0], [0]])}
    inputs = {f"observation_{key}": value for key, value in seen.items()}
    if "cells" in agent.observation_space.spaces:
        seen["cells"] = {"items": np.float32([[[11], [12]], [[52], [0]]]), "mask": np.array([[1, 1], [1, 0]], bool)}
        inputs |= {"observation_cells": seen["cells"]["items"], "observation_cells_mask": seen["cells"]["mask"]}
    more = {"action_mask": np.array([[False, True], [True, True]])} if masked else {}
    expected = agent.predict(seen, **more)
    if agent.is_recurrent:
        more["state"] = expected[1]
        expected = agent.predict(seen, **more)[0]
    served = tf.saved_model.load(path).signatures["serving_default"](**inputs, **more)
    np.testing.assert_allclose(served["action"], expected, atol=1e-5)
