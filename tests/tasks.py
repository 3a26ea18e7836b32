"""Small tasks with goals, hidden state or nested actions."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Line(gymnasium.Env):
    """Walks one cell in every step, whatever the action. Episode `i` starts at `100 * i`, and its goal is never met."""

    cell = spaces.Box(-1e6, 1e6, (1,), np.float32)
    observation_space = spaces.Dict(observation=cell, achieved_goal=cell, desired_goal=cell)

    def __init__(self, action_space=None, length=5, crashes=False):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.length, self.crashes, self.episode = length, crashes, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        ends = self.t == self.length
        return self.observe(), -1.0, ends and self.crashes, ends and not self.crashes, {"toll": 0.0}

    def observe(self):
        position = np.float32([100 * self.episode + self.t])
        return {"observation": position, "achieved_goal": position, "desired_goal": np.float32([-7])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        # For one goal alone, as in PointMaze. For a batch it gives one wrong answer.
        return bool(np.all(achieved_goal == desired_goal))


class Cue(gymnasium.Env):
    """Shows -1 or 1 once. After `delay` blank steps, an action of that sign earns 1."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, action_space=None, delay=3):
        self.action_space, self.delay = spaces.Discrete(2) if action_space is None else action_space, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.choice([-1, 1])), 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.t += 1
        ends = self.t > self.delay
        right = (np.sum(action) > 0) == (self.cue > 0)
        return np.float32([0, self.t == self.delay]), float(ends and right), ends, False, {}

    def expert(self):
        if isinstance(self.action_space, spaces.Discrete):
            return int(self.cue > 0)
        return np.float32([0.8 * self.cue])


class Sign(gymnasium.Env):
    """Three times it shows noise and then a number, and pays 1 for an action of that number's sign, times `pay`."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, action_space=None, pay=1.0):
        self.action_space, self.pay = spaces.Discrete(2) if action_space is None else action_space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def look(self):
        self.seen = self.np_random.uniform([-1, 0.3], 1) * [1, self.np_random.choice([-1, 1])]
        return self.seen.astype(np.float32)

    def step(self, action):
        self.t, reward = self.t + 1, self.pay * ((np.sum(action) > 0) == (self.seen[1] > 0))
        return self.look(), reward, self.t == 3, False, {}


def demonstrate(env, episodes):
    rows = []
    for seed in range(episodes):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = env.expert()
            following, _, ended, _, _ = env.step(action)
            rows.append((observation, action, ended))
            observation = following
    return dict(zip(("observation", "action", "terminated"), map(np.array, zip(*rows))))
