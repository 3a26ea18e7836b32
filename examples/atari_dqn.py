"""DQN on an Atari game, from stacked frames. Run it again to resume.

    pip install ".[atari]"
    python examples/atari_dqn.py --game Pong

The replay stores each frame once, so its million steps take about 7 GB, and only as it fills.
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
from gymnasium import wrappers

import kerasrl


def make_env(game, training=True):
    env = gymnasium.make(f"ale_py:ALE/{game}-v5", frameskip=1)
    env = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)
    return wrappers.ClipReward(env, -1, 1) if training else env


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--episodes", type=int, default=10, help="episodes to score")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--logdir", type=Path, default=Path("runs/atari"))
    args = parser.parse_args()

    agent = kerasrl.DQN(
        replay=kerasrl.ReplayBuffer(args.capacity),
        epsilon=keras.optimizers.schedules.PolynomialDecay(1.0, 250_000, 0.01),
        batch_size=32,
        updates_per_step=0.25,
        rollout_steps=32,
        warmup_steps=min(20_000, args.steps // 2),
        target_update_period=1000,
        seed=0,
    )
    agent.compile(keras.optimizers.Adam(1e-4, epsilon=1.5e-4))
    agent.fit(
        lambda: make_env(args.game),
        args.steps,
        steps_per_epoch=100_000,
        num_envs=8,
        workers=args.workers,
        callbacks=[keras.callbacks.BackupAndRestore(args.logdir / args.game, delete_checkpoint=False)],
    )
    # A little exploration keeps a policy from looping for ever, as in the paper's evaluation.
    agent.epsilon = 0.01
    agent.evaluate(make_env(args.game, training=False), args.episodes, deterministic=False)


if __name__ == "__main__":
    main()
