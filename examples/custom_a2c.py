"""A2C with one-step TD on your own functional actor and critic, beside a random policy."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
from keras import layers

import kerasrl


def body(observation: keras.KerasTensor) -> keras.KerasTensor:
    x = layers.Dense(64, activation="tanh")(observation)
    x = layers.Dropout(0.1)(x)
    return layers.Dense(64, activation="tanh")(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--plot", metavar="FILE.png", help="draws the actor; needs pydot and Graphviz")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    observation = keras.Input((4,))
    # The softmax is read as probabilities. The actor's Dropout stays off, and the agent says why.
    actor = keras.Model(observation, layers.Dense(2, activation="softmax")(body(observation)), name="actor")
    critic = keras.Model(observation, layers.Dense(1)(body(observation)), name="critic")

    agent = kerasrl.A2C(actor=actor, critic=critic, rollout_steps=40, gae_lambda=0.0, entropy_weight=1e-4, gamma=0.98)
    agent.compile(actor_optimizer=keras.optimizers.Adam(5e-4), critic_optimizer=keras.optimizers.Adam(2e-3))
    best = keras.callbacks.EarlyStopping("val_episode_return", patience=10, restore_best_weights=True)
    agent.fit("CartPole-v1", args.steps, validation_env="CartPole-v1", callbacks=[best])
    if args.plot:
        keras.utils.plot_model(agent.actor, args.plot, show_shapes=True)

    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    env.action_space.seed(0)
    steps = 0
    for _ in range(20):
        env.reset()
        steps += 1
        while not any(env.step(env.action_space.sample())[2:4]):
            steps += 1
    score = agent.evaluate(env, 20, verbose=0)["episode_return"]
    print(f"A2C scores {score:.0f}. Random actions score {steps / 20:.0f}.")


if __name__ == "__main__":
    main()
