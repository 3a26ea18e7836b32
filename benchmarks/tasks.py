"""The environments of scores.toml that have no id of their own."""

import gymnasium
import numpy as np


def cartpole_without_velocities() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-5, 5, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda seen: seen[::2], space)


def breakout() -> gymnasium.Env:
    import minatar.gym

    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        minatar.gym.register_envs()
    return gymnasium.make("MinAtar/Breakout-v1")


def door_key() -> gymnasium.Env:
    env = gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0")
    return gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
