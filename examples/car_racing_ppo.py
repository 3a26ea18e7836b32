"""PPO learns CarRacing from pixels, with five discrete actions. Run it again to resume.

    pip install ".[racing]"
    python examples/car_racing_ppo.py

It trains on envpool's CarRacing, which is ten times faster, and is scored and filmed on Gymnasium's.
"""

import argparse
import os
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces, wrappers

import kerasrl

# Steering, gas and brake for Gymnasium's discrete actions: nothing, right, left, gas, brake.
CONTROLS = np.array([[0, 0, 0], [0.6, 0, 0], [-0.6, 0, 0], [0, 0.2, 0], [0, 0, 0.8]], np.float32)


class FastCarRacing(gymnasium.Env):
    """One of envpool's CarRacing environments, with the interface of Gymnasium's."""

    observation_space = spaces.Box(0, 255, (96, 96, 3), np.uint8)
    action_space = spaces.Discrete(len(CONTROLS))

    def reset(self, *, seed=None, options=None):
        import envpool

        if seed is not None:
            self.pool = envpool.make_gymnasium("CarRacing-v3", num_envs=1, seed=seed)
        return self.pool.reset()[0][0], {}

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.pool.step(CONTROLS[action][None])
        return observation[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


class Driver(gymnasium.Wrapper):
    """Holds each action for four frames, and sees a 48x48 picture of how green each spot is.

    With `patience`, an episode ends after that many actions without a new tile, which saves training
    the time that a lost car spends on the grass.
    """

    def __init__(self, env, patience=None):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (48, 48), np.uint8)
        self.patience = patience

    def reset(self, **options):
        self.idle = -10  # The camera zooms in first.
        picture, info = self.env.reset(**options)
        return self.shrink(picture), info

    def step(self, action):
        total = 0.0
        for _ in range(4):
            picture, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        self.idle = 0 if total > 0 and self.idle > 0 else self.idle + 1
        return self.shrink(picture), total, terminated or self.idle == self.patience, truncated, info

    def shrink(self, picture):
        green = picture[..., 1].astype(np.uint16)
        return ((green[::2, ::2] + green[1::2, ::2] + green[::2, 1::2] + green[1::2, 1::2]) // 4).astype(np.uint8)


def make_fast(patience=None):
    return wrappers.FrameStackObservation(Driver(FastCarRacing(), patience), 3)


def make_real(video_folder=None):
    env = gymnasium.make("CarRacing-v3", continuous=False, render_mode="rgb_array" if video_folder else None)
    if video_folder:
        env = wrappers.RecordVideo(env, str(video_folder), name_prefix="car_racing")
    return wrappers.FrameStackObservation(Driver(env), 3)


def make_agent(seed):
    keras.utils.set_random_seed(seed)
    options = {"activation": "relu", "kernel_initializer": "he_normal"}
    encoder = keras.Sequential([
        keras.Input((3, 48, 48)),
        keras.layers.Permute((2, 3, 1)),
        keras.layers.Rescaling(1 / 64, offset=-2.3),  # Road and grass, to either side of 0.
        keras.layers.Conv2D(16, 4, 4, **options),
        keras.layers.Conv2D(32, 3, 1, **options),
        keras.layers.Conv2D(32, 3, 2, **options),
        keras.layers.Flatten(),
        keras.layers.Dense(256, **options),
    ])  # fmt: skip
    return kerasrl.PPO(
        encoder=encoder,
        gamma=0.97,
        gae_lambda=0.95,
        rollout_steps=1024,
        batch_size=128,
        update_epochs=4,
        entropy_weight=0.005,
        normalize_rewards=True,
        seed=seed,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300_000, help="actions, each four frames long")
    parser.add_argument("--episodes", type=int, default=20, help="episodes to score")
    parser.add_argument("--logdir", type=Path, default=Path("runs/car_racing"))
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.logdir.mkdir(parents=True, exist_ok=True)

    agent = make_agent(args.seed)
    decay = keras.optimizers.schedules.PolynomialDecay(5e-4, args.steps, 2e-5)
    agent.compile(keras.optimizers.Adam(kerasrl.BySteps(decay), epsilon=1e-5, global_clipnorm=0.5))
    start = time.perf_counter()
    agent.fit(
        lambda: make_fast(patience=15),
        args.steps,
        steps_per_epoch=10_240,
        workers=args.workers,
        callbacks=[
            keras.callbacks.BackupAndRestore(args.logdir / "backup", delete_checkpoint=False),
            keras.callbacks.CSVLogger(args.logdir / "log.csv", append=True),
        ],
    )
    print(f"Trained for {(time.perf_counter() - start) / 60:.1f} minutes.")
    agent.save(args.logdir / "agent.keras")
    score = agent.evaluate(make_real, args.episodes, seed=10_000, verbose=0)
    print(f"Score on CarRacing-v3: {score['episode_return']:.0f} ± {score['episode_return_std']:.0f}")
    agent.evaluate(lambda: make_real(args.logdir / "video"), 1, seed=0, verbose=0)
    print(f"The video is in {args.logdir / 'video'}.")


if __name__ == "__main__":
    main()
