"""How well IMPALA keeps its actors busy, and what a step costs its learner."""

import statistics
import time
from typing import Any

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import kerasrl

ACTORS = 16
SHORTEST, LONGEST = 0.001, 0.020


class Sleepy(gymnasium.Wrapper):
    """Sleeps 1 to 20 ms in each step."""

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.uniform(SHORTEST, LONGEST))
        return self.env.step(action)


class Free(gymnasium.Env):
    """One observation for ever, at next to no cost, in episodes of 400 steps."""

    action_space = spaces.Discrete(19)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.observation_space = spaces.Box(0, 255, shape, np.uint8) if len(shape) > 1 else spaces.Box(-1, 1, shape)
        self.observation = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return self.observation, {}

    def step(self, action: int) -> Any:
        self.t += 1
        return self.observation, float(action == 0), self.t == 400, False, {}


def sleepy() -> gymnasium.Env:
    return Sleepy(gymnasium.make("CartPole-v1"))


def rate_alone(steps: int = 1000) -> float:
    env = sleepy()
    env.reset(seed=0)
    start = time.perf_counter()
    for index in range(steps):
        if any(env.step(index % 2)[2:4]):
            env.reset()
    return ACTORS * steps / (time.perf_counter() - start)


def measure(agent: kerasrl.Agent, make: Any, steps: int, workers: int) -> tuple[float, float]:
    """Steps a second, and the learner process's CPU seconds a step: medians of three epochs, after a first."""
    clock: list[float] = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: clock.append(time.process_time()))
    agent.compile()
    options = {"num_envs": ACTORS, "workers": workers, "callbacks": [watch], "verbose": 0}
    logs = agent.fit(make, epochs=4, steps_per_epoch=steps, **options).history
    return statistics.median(logs["steps_per_second"][1:]), float(np.median(np.diff(clock))) / steps


def main() -> None:
    alone = rate_alone()
    free, cost = measure(kerasrl.IMPALA(seed=0), sleepy, 4096, ACTORS)
    lockstep, _ = measure(kerasrl.A2C(rollout_steps=128, seed=0), sleepy, 2048, ACTORS)
    print(f"{ACTORS} sleeping actors, in steps a second: alone {alone:,.0f}, in lockstep {lockstep:,.0f},", end=" ")
    print(f"IMPALA {free:,.0f} ({free / alone:.0%} of alone, {free / lockstep:.2f}x lockstep)")
    print(f"There a step takes {cost * 1e6:,.0f} µs of the learner's CPU time.", flush=True)
    for shape, steps in (((115,), 16_384), ((72, 96, 4), 2048)):
        for workers in (ACTORS, 2):
            rate, cost = measure(kerasrl.IMPALA(seed=0), lambda shape=shape: Free(shape), steps, workers)
            print(f"Free steps of shape {shape} from {workers} actors: {rate:,.0f} a second,", end=" ")
            print(f"{cost * 1e6:,.0f} µs of the learner's CPU time each", flush=True)


if __name__ == "__main__":
    main()
