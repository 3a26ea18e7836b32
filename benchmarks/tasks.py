"""The environments of scores.toml that have no id of their own, and the tasks of `suite.py`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
from battery import Battery


def cartpole_without_velocities() -> gymnasium.Env:
    space = gymnasium.spaces.Box(-5, 5, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda seen: seen[::2], space)


def breakout() -> gymnasium.Env:
    import minatar.gym

    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        minatar.gym.register_envs()
    return gymnasium.make("MinAtar/Breakout-v1")


def repeat_previous() -> gymnasium.Env:
    from popgym.envs import RepeatPreviousEasy

    return RepeatPreviousEasy()


class Task(NamedTuple):
    """The `floor` is what random play or doing nothing gets. The `reference` is the optimum or a good known score."""

    env: Callable[[], gymnasium.Env]
    floor: float
    reference: float
    episodes: int

    def share(self, score: float) -> float:
        return float(np.clip((score - self.floor) / (self.reference - self.floor), 0, 1))


def _id(name: str) -> Callable[[], gymnasium.Env]:
    return partial(gymnasium.make, name)


SUITE = {
    "inventory": Task(_id("or_gym_inventory:or_gym_inventory/InvManagementBacklog-v0"), 0, 367, 100),
    "taxi": Task(_id("Taxi-v4"), -200, 7.9, 100),
    "blackjack": Task(_id("Blackjack-v1"), -0.39, -0.043, 20_000),
    "mountain-car": Task(_id("MountainCar-v0"), -200, -101, 50),
    "swimmer": Task(_id("Swimmer-v5"), 0, 282, 5),
    "repeat-previous": Task(repeat_previous, -0.5, 1, 50),
    "battery": Task(Battery, -537, -485, 200),
    "half-cheetah": Task(_id("HalfCheetah-v5"), -280, 6156, 5),
    # Their references are the thresholds that Gymnasium registers, and for Breakout the PPO of gymnax's README.
    "lander": Task(_id("LunarLander-v3"), -180, 200, 20),
    "acrobot": Task(_id("Acrobot-v1"), -500, -100, 20),
    "continuous-car": Task(_id("MountainCarContinuous-v0"), 0, 90, 10),
    "breakout": Task(lambda: gymnasium.wrappers.TimeLimit(breakout(), 1000), 0.5, 28, 50),
}
