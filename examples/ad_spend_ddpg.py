"""DDPG splits a daily budget over ten advertising channels, beside an equal split and the known optimum.

Revenue is near 2.6e8 a day, and the days never end. `normalize_rewards` and `max_episode_steps` see to that.
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces
from keras import layers

import kerasrl

CHANNELS = 10


class AdSpend(gymnasium.Env):
    """A channel earns `strength * sqrt(share of the budget)`, and its strength drifts from day to day.

    The observation is each channel's strength. The action is the logarithm of each channel's weight, so
    that exploration moves a small share by as many per cent as a large one.
    """

    observation_space = spaces.Box(0, np.inf, (CHANNELS,), np.float32)
    action_space = spaces.Box(-4, 4, (CHANNELS,), np.float32)
    typical = np.geomspace(2e7, 1.9e8, CHANNELS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mood = self.np_random.normal(0, 0.2, CHANNELS)
        return self.strength(), {}

    def step(self, action):
        shares = np.exp(action) / np.sum(np.exp(action))
        revenue = np.sum(self.strength() * np.sqrt(shares))
        self.mood = 0.8 * self.mood + self.np_random.normal(0, 0.12, CHANNELS)
        return self.strength(), revenue, False, False, {}

    def strength(self):
        return (self.typical * np.exp(self.mood)).astype(np.float32)


def daily_revenue(policy, days=1000):
    env = AdSpend()
    observation, total = env.reset(seed=1)[0], 0.0
    for _ in range(days):
        observation, revenue, *_ = env.step(policy(observation))
        total += revenue
    return total / days


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    keras.utils.set_random_seed(args.seed)
    actor = keras.Sequential([
        keras.Input((CHANNELS,)),
        layers.Dense(64, activation="relu"),
        layers.Dense(64, activation="relu"),
        layers.Dense(CHANNELS, activation="tanh"),
    ])  # fmt: skip
    action, observation = keras.Input((CHANNELS,), name="action"), keras.Input((CHANNELS,), name="observation")
    x = layers.Concatenate()([action, observation])
    x = layers.Dense(128, activation="silu")(layers.Dense(128, activation="silu")(x))
    critic = keras.Model([action, observation], layers.Dense(1)(x))

    agent = kerasrl.DDPG(
        actor=actor,
        critic=critic,
        gamma=0.0,  # Today's split does not change tomorrow's market. Raise this if yours does.
        noise=kerasrl.GaussianNoise(0.15),
        warmup_steps=min(5000, args.steps // 4),
        updates_per_step=1.0,
        rollout_steps=8,
        normalize_observations=True,
        normalize_rewards=True,
    )
    agent.compile(
        actor_optimizer=keras.optimizers.Adam(1e-4, clipnorm=1.0),
        critic_optimizer=keras.optimizers.Adam(1e-3, clipnorm=1.0),
        metrics=["mae"],
    )
    best = keras.callbacks.EarlyStopping("val_reward_per_step", patience=10, restore_best_weights=True)
    agent.fit(AdSpend, args.steps, max_episode_steps=100, validation_env=AdSpend, callbacks=[best])

    learned, equal = daily_revenue(agent.act), daily_revenue(lambda strength: np.zeros(CHANNELS))
    # Equal marginal returns put each share in proportion to the square of its strength.
    optimum = daily_revenue(lambda strength: 2 * np.log(strength / 6e7))
    print(f"Daily revenue: DDPG {learned:.4g}, equal split {equal:.4g}, optimum {optimum:.4g}.")
    print(f"The agent closes {(learned - equal) / (optimum - equal):.1%} of the gap.")


if __name__ == "__main__":
    main()
