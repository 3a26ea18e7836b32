"""Tiny `TensorEnv`s with known answers."""

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

import kerasrl
from tests.toys import VECTOR, action_space_for


class Steady(kerasrl.envs.TensorEnv):
    """One state and the same reward in every step, truncated after 5 steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    max_episode_steps = 5

    def __init__(self, action_space=None, reward=1.0):
        self.action_space, self.reward = spaces.Discrete(2) if action_space is None else action_space, reward

    def reset(self, batch_size, seed):
        return ops.ones((batch_size, 1))

    def step(self, state, action, seed):
        return state, self.reward, False, {}

    def observe(self, state):
        return state


class Bandit(Steady):
    """Episodes of one step, whose reward is `payoff(action)`."""

    def __init__(self, action_space, payoff):
        self.action_space, self.payoff = action_space, payoff

    def step(self, state, action, seed):
        return state, self.payoff(action), True, {}


class Counter(kerasrl.envs.TensorEnv):
    """Observes `[name, step]`, where each episode draws a name, and rewards the step.

    Episodes with an even name terminate after 3 steps, and the others are truncated after 4.
    """

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    max_episode_steps = 4

    def __init__(self, action_space=None):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, batch_size, seed):
        return {"name": keras.random.randint((batch_size,), 0, 1000, seed=seed), "t": ops.zeros((batch_size,), "int32")}

    def step(self, state, action, seed):
        t = state["t"] + 1
        terminated = ops.logical_and(t == 3, state["name"] % 2 == 0)
        return {**state, "t": t}, t, terminated, {"cost": 10 * t, "name": state["name"]}

    def observe(self, state):
        return ops.stack([state["name"], state["t"]], axis=1)


class Random(kerasrl.envs.TensorEnv):
    """Random observations and ends, and a reward that depends on the action."""

    observation_space = VECTOR
    max_episode_steps = 5

    def __init__(self, action_space=None):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space

    def reset(self, batch_size, seed):
        return keras.random.uniform((batch_size, 3), -1, 1, seed=seed)

    def step(self, state, action, seed):
        reward = state[:, 0] + ops.tanh(ops.sum(ops.reshape(ops.cast(action, "float32"), (state.shape[0], -1)), axis=1))
        return self.reset(state.shape[0], seed), reward, state[:, 1] > 0.7, {}

    def observe(self, state):
        return state


def random_for(cls):
    return Random(action_space_for(cls))


class Cue(kerasrl.envs.TensorEnv):
    """Shows a side in its first step, and rewards the action that names it two steps later. Action 2 is illegal."""

    observation_space, action_space = spaces.Dict(cue=spaces.Discrete(3)), spaces.Discrete(3)

    def reset(self, batch_size, seed):
        return keras.random.randint((batch_size,), 0, 2, seed=seed), ops.zeros((batch_size,), "int32")

    def step(self, state, action, seed):
        side, t = state[0], state[1] + 1
        reward = ops.cast(ops.logical_and(t == 3, action == side), "float32") - 100 * ops.cast(action == 2, "float32")
        return (side, t), reward, t == 3, {}

    def observe(self, state):
        return {"cue": ops.where(state[1] == 0, state[0], 2)}

    def action_mask(self, state):
        return ops.broadcast_to([True, True, False], (state[0].shape[0], 3))
