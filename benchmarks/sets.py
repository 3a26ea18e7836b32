"""Choosing the next of a changing number of jobs, with no settings but `choose_from`.

Each agent trains on 3 to 12 jobs. Its export then plays 300 episodes of that size, and 300 of 20 to 30 jobs.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium import spaces

import kerasrl

# From a list of sets of jobs to the index of one in each.
Choose = Callable[[list[np.ndarray]], Any]


class JobQueue(gymnasium.Env):
    """A job is [minutes, weight], and each hour that it waits costs its weight."""

    observation_space = spaces.Dict(jobs=spaces.Sequence(spaces.Box(0, 120, (2,)), stack=True))

    def __init__(self, fewest: int = 3, most: int = 12) -> None:
        self.fewest, self.most, self.action_space = fewest, most, spaces.Discrete(most)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform([5, 1], [120, 10], (self.np_random.integers(self.fewest, self.most + 1), 2))
        return {"jobs": np.float32(self.jobs)}, {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        cost = self.jobs[action, 0] / 60 * self.jobs[:, 1].sum()
        self.jobs = np.delete(self.jobs, action, 0)
        return {"jobs": np.float32(self.jobs)}, -cost, not len(self.jobs), False, {}


def optimal(sets: list[np.ndarray]) -> list[int]:
    """The largest weight for each minute (Smith, 1956)."""
    return [int((jobs[:, 1] / jobs[:, 0]).argmax()) for jobs in sets]


def served(signature: Any, sets: list[np.ndarray]) -> np.ndarray:
    mask = np.arange(max(map(len, sets))) < np.array([[len(jobs)] for jobs in sets])
    padded = np.zeros((*mask.shape, 2), np.float32)
    padded[mask] = np.concatenate(sets)
    return signature(observation_jobs=padded, observation_jobs_mask=mask)["action"].numpy()


def score(choose: Choose, fewest: int, most: int, episodes: int = 300) -> float:
    envs, total = [JobQueue(fewest, most) for _ in range(episodes)], 0.0
    for index, env in enumerate(envs):
        env.reset(seed=1000 + index)
    while envs := [env for env in envs if len(env.jobs)]:
        total += sum(env.step(action)[1] for env, action in zip(envs, choose([env.jobs for env in envs])))
    return total / episodes


def run(name: str, seed: int, steps: int) -> None:
    agent, start = getattr(kerasrl, name)(choose_from="jobs", seed=seed), time.process_time()
    agent.compile()
    agent.fit(JobQueue, steps, verbose=0)
    figures = [f"{name}, seed {seed}: {time.process_time() - start:.0f} processor-seconds"]
    with tempfile.TemporaryDirectory() as folder:
        agent.export(folder)
        policy = tf.saved_model.load(folder)
    choose = functools.partial(served, policy.signatures["serving_default"])
    for sizes in ((3, 12), (20, 30)):
        ours, best = score(choose, *sizes), score(optimal, *sizes)
        figures.append(f"{sizes[0]} to {sizes[1]} jobs {ours:.1f}, {ours / best - 1:.2%} from {best:.1f}")
    sets = list(np.random.default_rng(0).uniform([5, 1], [120, 10], (500, 12, 2)))
    changed = np.mean(choose(sets) != 11 - choose([jobs[::-1] for jobs in sets]))
    print(*figures, f"reversing the list changes {changed:.0%} of choices", sep="; ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=["PPO", "DQN"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=50_000)
    args = parser.parse_args()
    for name in args.agents:
        for seed in args.seeds:
            run(name, seed, args.steps)
