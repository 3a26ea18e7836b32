"""The trading simulator of trading_dqn.py as a `TensorEnv`, which is compiled together with DQN."""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import keras
import numpy as np
from keras import ops
from trading_dqn import BUY, CLOSE, FEE, WINDOW, Trading, generate_bars

import kerasrl


class CompiledTrading(kerasrl.envs.TensorEnv):
    """Long or flat. Closing a position is rewarded with its log return in per cent, less fees."""

    observation_space, action_space = Trading.observation_space, Trading.action_space

    def __init__(self, bars, length):
        self.bars = np.float32(100 * np.log(bars))
        self.max_episode_steps = length

    def reset(self, batch_size, seed):
        now = keras.random.randint((batch_size,), WINDOW - 1, len(self.bars) - self.max_episode_steps, seed=seed)
        nothing = ops.zeros((batch_size,))
        flat = ops.zeros((batch_size,), "bool")
        return {"now": now, "end": now + self.max_episode_steps, "long": flat, "entry": nothing, "trades": nothing}

    def step(self, state, action, seed):
        entry = ops.where(action == BUY, self.price(state["now"]), state["entry"])
        closes, now = action == CLOSE, state["now"] + 1
        long = (state["long"] | (action == BUY)) & ~closes
        # The last bar closes any position, so the episode's return is all that it earned.
        forced = long & (now == state["end"])
        sells = ops.cast(closes | forced, "float32")
        reward = sells * (self.price(ops.where(closes, state["now"], now)) - entry - 2 * FEE)
        state = {**state, "now": now, "long": long & ~forced, "entry": entry, "trades": state["trades"] + sells}
        return state, reward, False, {"trades": state["trades"]}

    def observe(self, state):
        price = self.price(state["now"])
        window = ops.take(self.bars, state["now"][:, None] + ops.arange(1 - WINDOW, 1), axis=0)
        return {
            "bars": window - price[:, None, None],
            "position": ops.cast(state["long"], "int32"),
            "gain": ops.where(state["long"], price - state["entry"], 0.0),
        }

    def action_mask(self, state):
        return ops.stack([ops.ones_like(state["long"]), ~state["long"], state["long"]], axis=1)

    def price(self, now):
        return ops.take(self.bars[:, -1], now)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    bars = generate_bars()
    train, validation, test = np.split(bars, [int(0.7 * len(bars)), int(0.85 * len(bars))])

    agent = kerasrl.DQN(gamma=0.95, hidden_units=(64, 64), seed=args.seed)
    agent.compile(keras.optimizers.Adam(5e-4))
    agent.fit(
        CompiledTrading(train, length=200),
        args.steps,
        num_envs=16,
        validation_env=CompiledTrading(validation, length=200),
        info_keys=["trades"],
        callbacks=[keras.callbacks.EarlyStopping("val_episode_return", patience=4, restore_best_weights=True)],
    )
    # The same agent plays the Python simulator.
    result = agent.evaluate(Trading(test), 1, verbose=0)
    held = 100 * np.log(test[-1, -1] / test[WINDOW - 1, -1]) - 2 * FEE
    print(f"Log return on {len(test)} unseen bars: DQN {result['episode_return']:+.1f}%, buy-and-hold {held:+.1f}%.")


if __name__ == "__main__":
    main()
