"""Trains PPO on CartPole, exports the policy as a SavedModel, and scores the export with TensorFlow alone."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import tensorflow as tf

import kerasrl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--output", default="policy")
args = parser.parse_args()

agent = kerasrl.PPO(seed=0)
agent.compile()
agent.fit(
    "CartPole-v1",
    steps=args.steps,
    validation_env="CartPole-v1",
    callbacks=[keras.callbacks.EarlyStopping("val_episode_return", patience=3, restore_best_weights=True)],
    verbose=1,
)
agent.export(args.output)

policy = tf.saved_model.load(args.output).signatures["serving_default"]
env, total, episodes = gymnasium.make("CartPole-v1"), 0.0, 10
for seed in range(episodes):
    observation, _ = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        action = policy(observation=tf.constant(observation[None]))["action"].numpy()[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        total += float(reward)
print(f"The SavedModel in {args.output}/ scores {total / episodes:.0f} of 500, over {episodes} episodes.")
