"""Learning without `fit(env)`: from logged steps alone, and through `act`, `observe` and `update`."""

import argparse
from typing import Any

import gymnasium
import numpy as np

import kerasrl

KEYS = ("observation", "action", "reward", "next_observation", "terminated", "truncated")
LOGGED_STEPS = 50_000


def play(agent: kerasrl.Agent, name: str, steps: int, seed: int) -> Any:
    """Yields the steps of the agent's exploring policy."""
    env = gymnasium.make(name)
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = agent.act(observation, deterministic=False)
        following, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, reward, following, terminated, truncated
        observation = env.reset()[0] if terminated or truncated else following


def make(cls: type, name: str, **options: Any) -> Any:
    env = gymnasium.make(name)
    agent = cls(observation_space=env.observation_space, action_space=env.action_space, **options)
    agent.compile()
    return agent


def score(agent: kerasrl.Agent, name: str, seed: int = 10_000, **options: Any) -> float:
    return agent.evaluate(name, 20, seed=seed, verbose=0, **options)["episode_return"]


def offline(seed: int) -> None:
    """The logging policy is stopped halfway between random and solved. The learner's last weights are scored."""
    tasks = [
        (kerasrl.DQN, "CartPole-v1", 150, {"conservative_weight": 1.0}),
        (kerasrl.TD3, "Pendulum-v1", -800, {"cloning_weight": 0.4, "normalize_observations": True}),
    ]
    for cls, name, halfway, options in tasks:
        logger = make(cls, name, seed=seed)
        stop = kerasrl.callbacks.StopAt("val_episode_return", halfway)
        logger.fit(name, 50_000, steps_per_epoch=128, validation_env=name, callbacks=[stop], verbose=0)
        agent = make(cls, name, seed=seed, **options)
        agent.replay.extend(dict(zip(KEYS, map(np.array, zip(*play(logger, name, LOGGED_STEPS, seed))))))
        agent.fit(None, 20_000, verbose=0)
        logged, greedy = score(logger, name, deterministic=False), score(logger, name)
        print(f"{cls.__name__} on {name}, seed {seed}: {score(agent, name):.0f} from logged steps.", end=" ")
        print(f"The logging policy scores {logged:.0f}, and {greedy:.0f} without exploring.", flush=True)


def loop(seed: int) -> None:
    """It stops once 20 validation episodes average 500, and is then scored on others."""
    for cls, budget in ((kerasrl.DQN, 100_000), (kerasrl.A2C, 300_000)):
        agent = make(cls, "CartPole-v1", seed=seed)
        for step in play(agent, "CartPole-v1", budget, seed):
            agent.observe(*step)
            agent.update()
            if agent.steps % 5000 == 0 and score(agent, "CartPole-v1", seed=0) == 500:
                break
        print(f"{cls.__name__}, seed {seed}: {score(agent, 'CartPole-v1'):.0f} after {agent.steps:,} steps", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["offline", "loop"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for each in args.seeds:
        {"offline": offline, "loop": loop}[args.check](each)
