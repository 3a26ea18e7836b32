"""PPO learns connect four by self-play, and then plays you in the terminal.

pip install ".[players]"
python examples/connect_four.py          # trains, and saves connect_four.keras
python examples/connect_four.py --play   # plays you with that file
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
import numpy as np
from pettingzoo.classic import connect_four_v3

import kerasrl
from kerasrl.envs import Versus


def train(steps: int, seed: int) -> kerasrl.PPO:
    board, mask = keras.Input((6, 7, 2), name="observation"), keras.Input((7,), name="action_mask")
    lines = keras.layers.Conv2D(64, 4, padding="same", activation="relu")(board)
    lines = keras.layers.Conv2D(16, 1, activation="relu")(lines)
    features = keras.layers.Dense(128, activation="relu")(keras.layers.Flatten()(lines))
    encoder = keras.Model({"observation": board, "action_mask": mask}, keras.layers.Concatenate()([features, mask]))
    agent = kerasrl.PPO(encoder=encoder, gamma=0.85, gae_lambda=0.7, update_epochs=4, entropy_weight=0.15, seed=seed)
    rate = kerasrl.BySteps(keras.optimizers.schedules.PolynomialDecay(2e-3, steps, 2e-4))
    agent.compile(keras.optimizers.Adam(rate, global_clipnorm=0.5))
    # Its wrappers only check what the masks rule out, and take much of the time.
    game = Versus(connect_four_v3.raw_env, kerasrl.SelfPlay(pool_size=4, period=40_000))
    agent.fit(game, steps, num_envs=128, validation_env=Versus(connect_four_v3.env, "random"), validation_episodes=50)
    return agent


def show(observation: dict[str, np.ndarray]) -> None:
    """The first plane has the stones of the player who looks."""
    for row in observation["observation"]:
        print(" ".join("X" if mine else "O" if theirs else "." for mine, theirs in row))
    print("1 2 3 4 5 6 7")


def ask_for_column(action_mask: np.ndarray) -> int:
    free = [str(column + 1) for column in np.flatnonzero(action_mask)]
    while (answer := input("You are X. Your column: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}.")
    return int(answer) - 1


def play(agent: kerasrl.Agent) -> None:
    env = Versus(connect_four_v3.env, agent)
    observation, _ = env.reset()
    reward, ended = 0.0, False
    while not ended:
        show(observation)
        observation, reward, ended, _, _ = env.step(ask_for_column(observation["action_mask"]))
    show(observation)
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[int(reward)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--play", action="store_true")
    parser.add_argument("--file", default="connect_four.keras")
    parser.add_argument("--steps", type=int, default=600_000)
    parser.add_argument("--games", type=int, default=1000, help="against random play, after training")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    if args.play:
        play(kerasrl.load_agent(args.file))
        return
    agent = train(args.steps, args.seed)
    agent.save(args.file)
    logs = agent.evaluate(Versus(connect_four_v3.env, "random"), args.games, seed=0, verbose=0)
    print(f"It wins {logs['win_rate']:.1%} of {args.games} games against random play. Add --play to play it.")


if __name__ == "__main__":
    main()
