"""CartPole and Pendulum as `TensorEnv`s, with the equations and constants of Gymnasium's."""

import math

import gymnasium
import keras
from keras import ops

import kerasrl


class CartPole(kerasrl.envs.TensorEnv):
    observation_space = gymnasium.make("CartPole-v1").observation_space
    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 500

    def reset(self, batch_size, seed):
        return keras.random.uniform((batch_size, 4), -0.05, 0.05, seed=seed)

    def step(self, state, action, seed):
        _, speed, angle, spin = ops.unstack(state, axis=1)
        cos, sin = ops.cos(angle), ops.sin(angle)
        push = (20.0 * ops.cast(action, "float32") - 10.0 + 0.05 * spin * spin * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        state += 0.02 * ops.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], axis=1)
        fell = ops.logical_or(ops.abs(state[:, 0]) > 2.4, ops.abs(state[:, 2]) > math.radians(12))
        return state, ops.ones_like(speed), fell, {}

    def observe(self, state):
        return state


class Pendulum(kerasrl.envs.TensorEnv):
    observation_space = gymnasium.make("Pendulum-v1").observation_space
    action_space = gymnasium.make("Pendulum-v1").action_space
    max_episode_steps = 200

    def reset(self, batch_size, seed):
        draws = keras.random.uniform((2, batch_size), -1.0, 1.0, seed=seed)
        return {"angle": math.pi * draws[0], "spin": draws[1]}

    def step(self, state, action, seed):
        angle, spin, torque = state["angle"], state["spin"], action[:, 0]
        cost = ops.square((angle + math.pi) % (2 * math.pi) - math.pi) + 0.1 * spin * spin + 0.001 * torque * torque
        spin = ops.clip(spin + 0.05 * (15.0 * ops.sin(angle) + 3.0 * torque), -8.0, 8.0)
        return {"angle": angle + 0.05 * spin, "spin": spin}, -cost, False, {}

    def observe(self, state):
        return ops.stack([ops.cos(state["angle"]), ops.sin(state["angle"]), state["spin"]], axis=1)
