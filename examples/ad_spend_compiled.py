"""The advertising budget of ad_spend_ddpg.py as a `TensorEnv`, which is compiled together with PPO."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
import numpy as np
from gymnasium import spaces
from keras import ops

import kerasrl

CHANNELS = 10


class AdSpend(kerasrl.envs.TensorEnv):
    """A channel earns `strength * sqrt(share of the budget)`, and its strength drifts from day to day.

    The state is each channel's mood. The action is the logarithm of each channel's weight.
    """

    observation_space = spaces.Box(0, np.inf, (CHANNELS,), np.float32)
    action_space = spaces.Box(-4, 4, (CHANNELS,), np.float32)
    max_episode_steps = 100
    typical = np.geomspace(2e7, 1.9e8, CHANNELS, dtype=np.float32)

    def reset(self, batch_size, seed):
        return keras.random.normal((batch_size, CHANNELS), stddev=0.2, seed=seed)

    def step(self, mood, action, seed):
        strength = self.observe(mood)
        revenue = ops.sum(strength * ops.sqrt(ops.softmax(action)), axis=1)
        equal = ops.sum(strength, axis=1) / CHANNELS**0.5
        # Equal marginal returns put each share in proportion to the square of its strength.
        optimum = ops.norm(strength, axis=1)
        mood = 0.8 * mood + keras.random.normal(mood.shape, stddev=0.12, seed=seed)
        return mood, revenue, False, {"gap_closed": (revenue - equal) / (optimum - equal)}

    def observe(self, mood):
        return ops.exp(mood) * self.typical


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # Today's split does not change tomorrow's market. Raise gamma if yours does.
    agent = kerasrl.PPO(gamma=0.0, update_epochs=4, seed=args.seed)
    agent.compile()
    agent.fit(AdSpend(), args.steps, num_envs=256, info_keys=["gap_closed"])
    result = agent.evaluate(AdSpend(), 1000, info_keys=["gap_closed"], verbose=0)
    print(f"PPO closes {result['gap_closed']:.1%} of the gap between an equal split and the optimum.")


if __name__ == "__main__":
    main()
