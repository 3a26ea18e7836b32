"""Learning without `fit(env)`: from logged steps alone, and through `act`, `observe` and `update`."""

import argparse
from functools import partial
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


def offline(cls: type, name: str, halfway: float, options: dict[str, Any], seed: int) -> None:
    """The logging policy is stopped halfway between random and solved. The learner's last weights are scored."""
    logger = make(cls, name, seed=seed)
    stop = kerasrl.callbacks.StopAt("val_episode_return", halfway)
    logger.fit(name, 50_000, steps_per_epoch=128, validation_env=name, callbacks=[stop], verbose=0)
    if cls is kerasrl.DQN:
        # Its schedule has only begun, and would log a nearly random policy.
        logger.epsilon = 0.1
    agent = make(cls, name, seed=seed, **options)
    agent.replay.extend(dict(zip(KEYS, map(np.array, zip(*play(logger, name, LOGGED_STEPS, seed))))))
    agent.fit(None, 20_000, verbose=0)
    logged, greedy = score(logger, name, deterministic=False), score(logger, name)
    print(f"{cls.__name__} on {name}, seed {seed}: {score(agent, name):.0f} from logged steps.", end=" ")
    print(f"The logging policy scores {logged:.0f}, and {greedy:.0f} without exploring.", flush=True)


def loop(cls: type, name: str, budget: int, seed: int) -> None:
    """It stops once 20 validation episodes average 500, and is then scored on others."""
    agent = make(cls, name, seed=seed)
    for step in play(agent, name, budget, seed):
        agent.observe(*step)
        agent.update()
        if agent.steps % 5000 == 0 and score(agent, name, seed=0) == 500:
            break
    print(f"{cls.__name__} on {name}, seed {seed}: {score(agent, name):.0f} after {agent.steps:,} steps", flush=True)


CHECKS = {
    "offline-dqn": partial(offline, kerasrl.DQN, "CartPole-v1", 150, {"conservative_weight": 1.0}),
    "offline-td3": partial(
        offline, kerasrl.TD3, "Pendulum-v1", -800, {"cloning_weight": 0.4, "normalize_observations": True}
    ),
    "loop-dqn": partial(loop, kerasrl.DQN, "CartPole-v1", 100_000),
    "loop-a2c": partial(loop, kerasrl.A2C, "CartPole-v1", 300_000),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for check in args.only:
        for each in args.seeds:
            CHECKS[check](each)
