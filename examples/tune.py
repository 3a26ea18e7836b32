"""KerasTuner searches over an agent's settings, with a stock tuner. It needs: pip install ".[examples]"."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
import keras_tuner

import kerasrl

EPOCHS = 9


def build(hp):
    agent = kerasrl.PPO(hidden_units=[hp.Choice("units", [16, 64])] * 2, gamma=hp.Choice("gamma", [0.9, 0.99]), seed=0)
    agent.compile(keras.optimizers.Adam(hp.Float("learning_rate", 1e-5, 1e-2, sampling="log")))
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8, help="of the random search")
    parser.add_argument("--steps", type=int, default=20_000, help="of a whole trial")
    parser.add_argument("--hyperband", action="store_true", help="stop poor trials early")
    args = parser.parse_args()

    objective = keras_tuner.Objective("val_episode_return", "max")
    if args.hyperband:
        # Hyperband chooses each trial's epochs, so it gets the length of one epoch, and not `steps`.
        tuner = keras_tuner.Hyperband(build, objective, EPOCHS, seed=0, directory="runs", project_name="hyperband")
        budget = {"steps_per_epoch": max(args.steps // EPOCHS, 1)}
    else:
        tuner = keras_tuner.RandomSearch(build, objective, args.trials, seed=0, directory="runs", project_name="tuning")
        budget = {"steps": args.steps}
    tuner.search("CartPole-v1", **budget, validation_env="CartPole-v1", verbose=2)
    score = tuner.get_best_models()[0].evaluate("CartPole-v1", verbose=0)["episode_return"]
    print(f"The best settings are {tuner.get_best_hyperparameters()[0].values}, and score {score:.0f}.")


if __name__ == "__main__":
    main()
