"""Scores with nested actions, goals, hidden state and demonstrations. Each is of the last weights, unless it says.

pip install ".[benchmarks]" mujoco==3.3.7  # FetchReach does not start in MuJoCo 3.17 or 4.
python benchmarks/harder.py pricing bits --seeds 0 1 2
"""

import argparse
import functools
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import kerasrl

EVALUATION_SEED = 10_000
pricing_example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pricing_ppo.py"))


def score(agent: kerasrl.Agent, env: object, episodes: int = 50, key: str = "episode_return") -> float:
    info_keys = [] if key == "episode_return" else [key]
    return agent.evaluate(env, episodes, info_keys=info_keys, seed=EVALUATION_SEED, verbose=0)[key]


def pricing(seed: int) -> str:
    agent = pricing_example["train"](100_000, seed, verbose=0)
    return f"closes {pricing_example['gap_closed'](agent):.1%} of the gap"


class Bits(gymnasium.Env):
    """Each action flips one of 15 bits, until they equal the goal's."""

    bits = spaces.MultiBinary(15)
    observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
    action_space = spaces.Discrete(15)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, 15), dtype=np.int8)
        self.t = 0
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.t += 1
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        observation = {"achieved_goal": self.state.copy(), "desired_goal": self.goal}
        return observation, solved - 1.0, solved, self.t == 15, {"success": solved}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return (achieved_goal == desired_goal).all(axis=-1)


def with_and_without_hindsight(make_agent: Callable[..., kerasrl.Agent], env: object, steps: int, key: str) -> str:
    shares = []
    for replay in (kerasrl.HindsightReplayBuffer(), kerasrl.ReplayBuffer()):
        agent = make_agent(replay=replay)
        agent.compile()
        agent.fit(env, steps, num_envs=8, verbose=0)
        shares.append(score(agent, env, 100, key))
    return f"solves {shares[0]:.0%}, and {shares[1]:.0%} without hindsight"


def bits(seed: int) -> str:
    options = {"hidden_units": (256,), "gamma": 0.9, "n_step": 1, "batch_size": 128, "epsilon": 0.2, "seed": seed}
    return with_and_without_hindsight(functools.partial(kerasrl.DQN, **options), Bits, 60_000, "success")


def fetch_reach() -> gymnasium.Env:
    import gymnasium_robotics

    gymnasium.register_envs(gymnasium_robotics)
    return gymnasium.make("FetchReach-v4")


def reach(seed: int) -> str:
    options = {"hidden_units": (64, 64), "gamma": 0.9, "batch_size": 128, "normalize_observations": True, "seed": seed}
    make_agent = functools.partial(kerasrl.SAC, entropy_weight=0.01, rollout_steps=64, **options)
    return with_and_without_hindsight(make_agent, fetch_reach, 3_000, "is_success")


def without_velocities(name: str) -> gymnasium.Env:
    env = gymnasium.make(name)
    kept = [0, 2] if name.startswith("CartPole") else [0, 1]
    space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[kept], space)


def with_and_without_memory(make_agent: Callable[..., kerasrl.Agent], memory: dict, env: object, steps: int) -> str:
    scores = []
    for options in (memory, {}):
        agent = make_agent(**options)
        rate = kerasrl.BySteps(keras.optimizers.schedules.PolynomialDecay(2e-3, steps, 0))
        agent.compile(keras.optimizers.Adam(rate, global_clipnorm=10))
        with tempfile.TemporaryDirectory() as folder:
            best = keras.callbacks.ModelCheckpoint(f"{folder}/best.keras", "val_episode_return", save_best_only=True)
            agent.fit(env, steps, epochs=20, num_envs=8, validation_env=env, callbacks=[best], verbose=0)
            scores.append(f"last {score(agent, env):.4g}, best {score(kerasrl.load_agent(best.filepath), env):.4g}")
    return f"{scores[0]}; without recurrence {scores[1]}"


def cartpole(seed: int) -> str:
    options = {"hidden_units": (64,), "batch_size": 128, "n_step": 5, "normalize_observations": True, "seed": seed}
    memory = {"recurrent_units": 32, "sequence_length": 4, "burn_in": 4}
    env = functools.partial(without_velocities, "CartPole-v1")
    return with_and_without_memory(functools.partial(kerasrl.DQN, **options), memory, env, 100_000)


def pendulum(seed: int) -> str:
    options = {"hidden_units": (64, 64), "batch_size": 128, "n_step": 3, "gamma": 0.98, "updates_per_step": 0.5}
    make_agent = functools.partial(kerasrl.SAC, normalize_rewards=True, rollout_steps=64, seed=seed, **options)
    memory = {"recurrent_units": 32, "sequence_length": 4, "burn_in": 4}
    return with_and_without_memory(make_agent, memory, functools.partial(without_velocities, "Pendulum-v1"), 30_000)


class Recall(gymnasium.Env):
    """Shows -1 or 1 once. Forty steps later, the action that names it earns 1."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        ends = self.t > 40
        return np.array([0, self.t == 40], np.float32), float(ends and action == self.cue), ends, False, {}


def recall(seed: int) -> str:
    scores = []
    for length in (128, None):
        options: dict[str, Any] = {"hidden_units": (16,), "update_epochs": 4, "batch_size": 512, "entropy_weight": 0.01}
        agent = kerasrl.PPO(recurrent_units=32, sequence_length=length, seed=seed, **options)
        agent.compile()
        agent.fit(Recall, 300_000, num_envs=16, verbose=0)
        scores.append(score(agent, Recall, 100))
    return f"{scores[0]:.0%} right, and {scores[1]:.0%} with the default sequences"


@functools.cache
def lander_demonstrations() -> tuple[dict[str, np.ndarray], float]:
    """20 episodes of a trained policy, and its score."""
    expert, env, steps = lander_agent(seed=1000), gymnasium.make("LunarLander-v3"), []
    stop = kerasrl.callbacks.StopAt("episode_return", 240)
    expert.fit("LunarLander-v3", 2_000_000, epochs=100, num_envs=16, callbacks=[stop], verbose=0)
    for episode in range(20):
        observation, ended = env.reset(seed=episode)[0], False
        while not ended:
            steps.append((observation, expert.act(observation)))
            observation, _, terminated, truncated, _ = env.step(steps[-1][1])
            ended = terminated or truncated
    observations, actions = zip(*steps)
    return {"observation": np.array(observations), "action": np.array(actions)}, score(expert, "LunarLander-v3")


def lander_agent(seed: int) -> kerasrl.PPO:
    env = gymnasium.make("LunarLander-v3")
    both = {"observation_space": env.observation_space, "action_space": env.action_space}
    agent = kerasrl.PPO(gamma=0.995, normalize_observations=True, normalize_rewards=True, seed=seed, **both)
    agent.compile()
    return agent


def lander(seed: int) -> str:
    demonstrations, expert = lander_demonstrations()
    agent = lander_agent(seed)
    decay = keras.callbacks.LearningRateScheduler(lambda epoch: 3e-3 * (1 - epoch / 400))
    agent.imitate(demonstrations, 400, callbacks=[decay], batch_size=128, verbose=0)
    cloned = score(agent, "LunarLander-v3")
    validation = {"validation_env": "LunarLander-v3", "validation_episodes": 20}
    logs = agent.fit("LunarLander-v3", 300_000, epochs=15, num_envs=16, verbose=0, **validation).history
    tuned = logs["val_episode_return"]
    return f"the policy {expert:.0f}, its clone {cloned:.0f}, then at least {min(tuned):.0f}, and last {tuned[-1]:.0f}"


def main() -> None:
    tasks = {task.__name__: task for task in (pricing, bits, reach, cartpole, pendulum, recall, lander)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for name in args.tasks:
        for seed in args.seeds:
            start = time.perf_counter()
            print(f"{name}, seed {seed}: {tasks[name](seed)} [{time.perf_counter() - start:.0f} s]", flush=True)


if __name__ == "__main__":
    main()
