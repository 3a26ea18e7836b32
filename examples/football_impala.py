"""IMPALA plays Google Research Football from the minimap. Run it again to resume.

    pip install ".[football]"
    python examples/football_impala.py
    python examples/football_impala.py --level 11_vs_11_easy_stochastic --total-environment-frames 5e8

It uses the `gfootball` package, with rewards for scoring and for nearing the goal, where that is
installed. Otherwise it uses envpool's football, which rewards scoring alone.
"""

import argparse
import importlib.util
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import kerasrl


class EnvpoolFootball(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (72, 96, 4), np.uint8)
    action_space = spaces.Discrete(19)

    def __init__(self, level):
        self.level, self.pool = level, None

    def reset(self, *, seed=None, options=None):
        import envpool

        # envpool takes its seed only when a game is made.
        if self.pool is None:
            self.pool = envpool.make_gymnasium(f"gfootball/{self.level}-v1", num_envs=1, seed=seed or 0)
        return self.pool.reset()[0][0], {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.pool.step(np.array([action]))
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def make_env(level, training=True):
    if importlib.util.find_spec("gfootball") is None:
        return EnvpoolFootball(level)
    import gfootball.env

    # It has the old gym API, which agents take as it is.
    return gfootball.env.create_environment(level, rewards="scoring,checkpoints" if training else "scoring")


def make_encoder():
    """Normalises its features. The minimap is a few dots on black, so plain ones are too small to move the policy."""
    return keras.Sequential([
        keras.Input((72, 96, 4)),
        keras.layers.Conv2D(16, 8, 4, activation="relu"),
        keras.layers.Conv2D(32, 4, 2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(256),
        keras.layers.LayerNormalization(epsilon=1e-6),
        keras.layers.ReLU(),
    ])  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--level", default="academy_empty_goal_close")
    parser.add_argument("--total-environment-frames", type=float, default=153_600)
    parser.add_argument("--num-actors", type=int, default=2, help="worker processes")
    parser.add_argument("--num-envs", type=int, default=16, help="games, which the actors share out")
    parser.add_argument("--frames-per-checkpoint", type=int, default=5_120)
    parser.add_argument("--episodes", type=int, default=100, help="episodes to score")
    parser.add_argument("--logdir", type=Path, default=Path("runs/football"))
    args = parser.parse_args()
    folder = args.logdir / args.level
    folder.mkdir(parents=True, exist_ok=True)

    # A drill lasts seconds and a match 3,000 frames, so a match needs the longer horizon.
    gamma = 0.97 if args.level.startswith("academy") else 0.997
    keras.utils.set_random_seed(0)
    agent = kerasrl.IMPALA(encoder=make_encoder(), gamma=gamma, unroll_length=32, entropy_weight=1e-3)
    agent.compile(keras.optimizers.Adam(3e-4, epsilon=1e-5, global_clipnorm=0.5))
    agent.fit(
        lambda: make_env(args.level),
        args.total_environment_frames,
        steps_per_epoch=args.frames_per_checkpoint,
        num_envs=max(args.num_envs, args.num_actors),
        workers=args.num_actors,
        callbacks=[
            keras.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False),
            keras.callbacks.CSVLogger(folder / "log.csv", append=True),
        ],
    )
    agent.save(folder / "agent.keras")
    if args.episodes:
        env = make_env(args.level, training=False)
        result = agent.evaluate(env, args.episodes, deterministic=False, return_episodes=True, seed=10_000, verbose=0)
        wins = sum(goals > 0 for goals in result["episode_returns"])
        print(
            f"After {agent.steps:,} frames, the agent outscores the other side in {wins} of {args.episodes} episodes."
        )


if __name__ == "__main__":
    main()
