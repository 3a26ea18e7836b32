"""Scores and speed in games of several players.

pip install ".[benchmarks]"
python benchmarks/players.py spread --seeds 0 1 2
"""

import argparse
import copy
import runpy
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from mpe2 import simple_spread_v4, simple_tag_v4
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import tictactoe_v3

import kerasrl
from kerasrl.envs import Versus

spread_agent = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "spread_ppo.py"))["make_agent"]


def spread(seed: int, central_critic: bool = False) -> str:
    """Stops once an epoch's 320 training games, which explore, average -12.5. The last weights play 500 others."""
    agent, make = spread_agent(central_critic, seed), simple_spread_v4.parallel_env
    stop = kerasrl.callbacks.StopAt("episode_return", -12.5)
    logs = agent.fit(make, 1_992_000, epochs=83, num_envs=16, callbacks=[stop], verbose=0).history
    score = agent.evaluate(make, 500, seed=0, verbose=0)["episode_return"]
    return f"{score:.2f} after {agent.steps:,} steps, and {logs['episode_return'][-1]:.2f} in training"


def spread_central(seed: int) -> str:
    return spread(seed, central_critic=True)


class Market(ParallelEnv):
    """Each player earns 1 for naming the one of 8 goods that it sees, plus a tide that only `state()` shows."""

    possible_agents = ("seller_0", "seller_1")
    goods = spaces.Discrete(8)

    def observation_space(self, agent: str) -> spaces.Space:
        return self.goods

    def action_space(self, agent: str) -> spaces.Space:
        return self.goods

    def state(self) -> np.ndarray:
        return np.array([self.tide, self.day / 10], np.float32)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.day, self.tide = list(self.possible_agents), 0, self.rng.normal(0, 10)
        return self._show(), {name: {} for name in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict, ...]:
        right = {name: float(action == self.shown[name]) for name, action in actions.items()}
        self.day += 1
        if self.day == 10:
            self.agents = []
        rewards = {name: value + self.tide for name, value in right.items()}
        infos = {name: {"right": value} for name, value in right.items()}
        return self._show(), rewards, dict.fromkeys(right, self.day == 10), dict.fromkeys(right, False), infos

    def _show(self) -> dict[str, int]:
        self.shown = {name: int(self.rng.integers(8)) for name in self.possible_agents}
        return self.shown


def market(seed: int) -> str:
    shares = []
    for central_critic in (False, True):
        agent = kerasrl.PPO(central_critic=central_critic, normalize_rewards=True, seed=seed)
        agent.compile()
        agent.fit(Market, 60_000, verbose=0)
        logs = agent.evaluate(Market, 500, deterministic=False, info_keys=["right"], seed=0, verbose=0)
        shares.append(logs["right"])
    return f"{shares[0]:.0%} right, and {shares[1]:.0%} with the central critic"


def lost_games(agent: kerasrl.Agent, seat: str, env: AECEnv) -> int:
    """Counts the games that the agent loses from here, over every reply. A perfect player's are among them."""
    if any(env.terminations.values()):
        return int(env.rewards[seat] < 0)
    observation = env.observe(env.agent_selection)
    moves = [agent.act(observation)] if env.agent_selection == seat else np.flatnonzero(observation["action_mask"])
    lost = 0
    for move in moves:
        after = tictactoe_v3.raw_env()
        vars(after).update(copy.deepcopy({key: value for key, value in vars(env).items() if "space" not in key}))
        after.step(move)
        lost += lost_games(agent, seat, after)
    return lost


def tictactoe(seed: int) -> str:
    agent = kerasrl.DQN(
        hidden_units=(128, 128),
        epsilon=0.4,
        n_step=1,
        gamma=0.95,
        rollout_steps=256,
        batch_size=256,
        updates_per_step=0.125,
        seed=seed,
    )
    agent.compile()
    agent.fit(Versus(tictactoe_v3.env, kerasrl.SelfPlay(period=5_000)), 300_000, num_envs=64, verbose=0)
    env = tictactoe_v3.raw_env()
    env.reset()
    return f"loses {[lost_games(agent, seat, env) for seat in env.possible_agents]} games, by seat"


def tag(seed: int) -> str:
    options: dict[str, Any] = {"gamma": 0.95, "normalize_rewards": True, "seed": seed}
    members = {"adversary": kerasrl.PPO(**options), "agent": kerasrl.DQN(hidden_units=(64, 64), **options)}
    team, make = kerasrl.Team(members), simple_tag_v4.parallel_env
    team.compile()
    team.fit(make, 400_000, num_envs=16, verbose=0)
    both = team.evaluate(make, 200, seed=0, verbose=0)
    lines = []
    for name in members:
        random = kerasrl.Team({**members, name: "random"}).evaluate(make, 200, seed=0, verbose=0)
        key = f"{name}_episode_return"
        lines.append(f"{name} {both[key]:.1f}, and {random[key]:.1f} if it plays at random")
    return "; ".join(lines)


def speed(seed: int) -> str:
    """`fit` over the environments alone, in five pairs of runs that take turns."""
    steps, make = 24_000, simple_spread_v4.parallel_env
    agent, envs = kerasrl.PPO(seed=seed), [make() for _ in range(16)]
    agent.compile()
    agent.fit(make, steps, num_envs=16, verbose=0)
    ratios = []
    for _ in range(5):
        actions = iter(np.random.default_rng(seed).integers(5, size=steps).tolist())
        start = time.perf_counter()
        for _ in range(steps // (3 * 25 * len(envs))):
            for env in envs:
                env.reset()
                while env.agents:
                    env.step({name: next(actions) for name in env.agents})
        alone = steps / (time.perf_counter() - start)
        logs = agent.fit(make, steps, epochs=1, num_envs=16, verbose=0).history
        ratios.append(logs["steps_per_second"][0] / alone)
    return f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) of {alone:,.0f} steps a second"


def main() -> None:
    tasks = {task.__name__: task for task in (spread, spread_central, market, tictactoe, tag, speed)}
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
