"""Three players share one PPO policy, and learn to cover three landmarks without colliding.

Needs `pip install ".[players,plot]"`. It leaves a picture of three games.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
import numpy as np
from keras import ops
from matplotlib import pyplot
from mpe2 import simple_spread_v4

import kerasrl


class NearestFirst(keras.Layer):
    """Sorts landmarks and the other players by distance, so that one lesson covers all their orders."""

    def call(self, observation: Any) -> Any:
        landmarks = self.by_distance(ops.reshape(observation[:, 4:10], (-1, 3, 2)))
        others = self.by_distance(ops.reshape(observation[:, 10:14], (-1, 2, 2)))
        gaps = ops.norm(landmarks[:, :, None, :2] - others[:, None, :, :2], axis=3)
        parts = [ops.reshape(part, (-1, size)) for part, size in ((landmarks, 9), (others, 6), (gaps, 6))]
        return ops.concatenate([observation[:, :2], *parts], axis=1)

    def by_distance(self, offsets: Any) -> Any:
        distance = ops.norm(offsets, axis=2, keepdims=True)
        return ops.take_along_axis(ops.concatenate([offsets, distance], axis=2), ops.argsort(distance, axis=1), axis=1)


def make_agent(central_critic: bool, seed: int) -> kerasrl.PPO:
    agent = kerasrl.PPO(
        encoder=keras.Sequential([keras.Input((18,)), NearestFirst()]),
        hidden_units=(128, 128),
        activation="relu",
        rollout_steps=2400,
        batch_size=300,
        gamma=0.9,
        gae_lambda=0.8,
        entropy_weight=0.005,
        normalize_rewards=True,
        central_critic=central_critic,
        seed=seed,
    )
    agent.compile()
    return agent


def draw_games(agent: kerasrl.PPO, path: str) -> None:
    env = simple_spread_v4.parallel_env()
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 3), layout="constrained")
    for seed, panel in enumerate(panels):
        observations, _ = env.reset(seed=seed)
        world = env.unwrapped.world
        positions = [[player.state.p_pos.copy() for player in world.agents]]
        while env.agents:
            observations, *_ = env.step({name: agent.act(seen) for name, seen in observations.items()})
            positions.append([player.state.p_pos.copy() for player in world.agents])
        for landmark in world.landmarks:
            panel.plot(*landmark.state.p_pos, "o", color="lightgrey", markersize=22)
        for track in np.swapaxes(positions, 0, 1):
            panel.plot(*track.T, marker="o", markevery=[-1])
        panel.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[], aspect="equal")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--central-critic", action="store_true")
    parser.add_argument("--picture", default="spread.png")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    agent = make_agent(args.central_critic, args.seed)
    agent.fit(simple_spread_v4.parallel_env, args.steps, num_envs=16)
    score = agent.evaluate(simple_spread_v4.parallel_env, 100, seed=0, verbose=0)["episode_return"]
    print(f"Each player scores {score:.1f}.")
    draw_games(agent, args.picture)


if __name__ == "__main__":
    main()
