"""Tiny environments with known answers, and small agents that compile quickly."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import kerasrl

ROOT = Path(__file__).parent.parent
ON_POLICY = [kerasrl.PPO, kerasrl.A2C, kerasrl.IMPALA]
CONTINUOUS = [kerasrl.DDPG, kerasrl.TD3, kerasrl.SAC]
OFF_POLICY = [kerasrl.DQN, *CONTINUOUS]
DISCRETE = [kerasrl.DQN, *ON_POLICY]
AGENTS = [*ON_POLICY, *OFF_POLICY]
JIT_COMPILE = "auto" if os.environ.get("KERASRL_TEST_XLA") else False
RAW = {"normalize_observations": False, "normalize_rewards": False}
VECTOR = spaces.Box(-1, 1, (3,), np.float32)


def reference():
    """The full names that docs/api.md lists."""
    names = set()
    for path, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE):
        members = re.findall(r"\w+", options.partition(" members:")[2])
        names |= {path, *(f"{path}.{member}" for member in members)}
    return names


def action_space_for(cls):
    return spaces.Box(-1, 1, (1,), np.float32) if issubclass(cls, tuple(CONTINUOUS)) else spaces.Discrete(2)


def small(cls, optimizer=None, *, compile_with=None, **options):
    """A compiled agent with cycles of 16 steps. It skips XLA, which takes seconds, unless KERASRL_TEST_XLA is set."""
    defaults = {"seed": 0, "rollout_steps": 16}
    if not {"network", "actor", "critic"} & options.keys():
        defaults["hidden_units"] = (16,)
    if issubclass(cls, kerasrl.OffPolicyAgent):
        defaults |= {"batch_size": 16, "warmup_steps": 16, "updates_per_step": 0.25}
    if issubclass(cls, kerasrl.PPO):
        defaults |= {"batch_size": 8, "update_epochs": 2}
    if issubclass(cls, kerasrl.IMPALA):
        defaults["unroll_length"] = 4
    agent = cls(**defaults | options)
    agent.compile(optimizer, **{"jit_compile": JIT_COMPILE, **(compile_with or {})})
    return agent


def fit(agent, env, steps=64, **options):
    return agent.fit(env, steps, **{"epochs": 2, "verbose": 0, **options}).history


def recording(cls, **options):
    """An eager agent that keeps each batch that `train_step` gets, as arrays, in `agent.seen`. Normalisers are off."""
    seen = []

    class Recording(cls):
        def train_step(self, data):
            seen.append(keras.tree.map_structure(keras.ops.convert_to_numpy, data))
            return {"loss": keras.ops.zeros(())}

    agent = small(Recording, compile_with={"run_eagerly": True}, **RAW | options)
    vars(agent)["seen"] = seen
    return agent


def assert_same_weights(first, second):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def run_python(code, *arguments, **options):
    """Runs code in a new process, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Random(gymnasium.Env):
    """Random observations and rewards from any spaces. It insists that each action is a member of its space."""

    def __init__(self, observation_space=VECTOR, action_space=None, length=5):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if not isinstance(self.action_space, spaces.Discrete):
            assert action.dtype == self.action_space.dtype
        self.t += 1
        reward = self.np_random.normal() + float(np.tanh(np.sum(action)))
        ends = self.t == self.length
        terminated = ends and self.np_random.random() < 0.5
        return self.observation_space.sample(), reward, terminated, ends and not terminated, {"t": self.t}


def random_for(cls, **options):
    return lambda: Random(action_space=action_space_for(cls), **options)


class Steady(gymnasium.Env):
    """One state and the same reward in every step, truncated after `length` steps if that is given."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, action_space=None, length=5, reward=1.0):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length, self.reward = length, reward

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), self.reward, False, self.t == self.length, {}


class Bandit(Steady):
    """Episodes of one step, whose reward is `payoff(action)`."""

    def __init__(self, action_space, payoff):
        self.action_space, self.payoff = action_space, payoff

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.ones(1, np.float32), float(self.payoff(action)), True, False, {}


class Counter(gymnasium.Env):
    """Observes `[episode, step]`, in one array that it changes in place, and rewards `10 * episode + step`.

    Even episodes terminate and odd ones are truncated.
    """

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.state = length, np.array([-1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        episode, step = self.state.astype(int).tolist()
        ends = step == self.length
        return self.state, 10.0 * episode + step, ends and episode % 2 == 0, ends and episode % 2 == 1, {"step": step}


class Scores(Steady):
    """A validation environment whose n-th episode has one step and the n-th of `scores` as its return."""

    def __init__(self, scores, action_space=None):
        super().__init__(action_space)
        self.scores = iter(scores)

    def step(self, action):
        return np.ones(1, np.float32), next(self.scores), True, False, {}
