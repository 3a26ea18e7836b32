"""PPO with attention over its last observations recalls a signal that plain PPO cannot.

Its state is just those observations. So it trains on a whole sequence in one pass, with no loop over time.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from kerasrl.ops import Categorical

SPAN, WIDTH = 12, 32


class Signal(gymnasium.Env):
    """Shows one of four signals in each step, and marks one step. In the last, naming the marked signal earns 1."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.signals, self.marked, self.t = self.np_random.integers(4, size=11), self.np_random.integers(8), 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        return self.observe(), float(self.t == 10 and action == self.signals[self.marked]), self.t == 10, False, {}

    def observe(self) -> np.ndarray:
        return np.float32([*np.eye(4)[self.signals[self.t]], self.t == self.marked, self.t == 9])


@keras.saving.register_keras_serializable("examples")
class AttentionPPO(kerasrl.PPO):
    """The state is the observations before this one, and which of them are from this episode."""

    def build_networks(self) -> None:
        window, visible = keras.Input((SPAN, *self.observation_space.shape)), keras.Input((1, SPAN), dtype="bool")
        tokens = layers.Dense(WIDTH, "tanh")(window)
        recalled = layers.MultiHeadAttention(2, WIDTH // 2)(tokens[:, -1:], tokens, attention_mask=visible)
        hidden = layers.Dense(WIDTH, "tanh")(ops.concatenate([tokens[:, -1], recalled[:, 0]], axis=1))
        self.body = keras.Model([window, visible], layers.Dense(1 + self.action_layout.width)(hidden))

    @property
    def policy_variables(self) -> list[keras.Variable]:
        return self.body.trainable_variables

    def initial_state(self, batch_size: int) -> list[Any]:
        return [ops.zeros((batch_size, SPAN - 1, *self.observation_space.shape)), ops.zeros((batch_size, SPAN - 1))]

    def attend(self, observations: Any, starts: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        """For `[batch, time]` steps: each one's value and logits, and the state after the last."""
        time, tokens = observations.shape[1], ops.concatenate([state[0], observations], axis=1)
        episode = ops.concatenate([state[1] - 1, ops.cumsum(ops.cast(starts, "float32"), axis=1)], axis=1)
        index = np.arange(time, dtype="int32")[:, None] + np.arange(SPAN, dtype="int32")
        windows = ops.reshape(ops.take(tokens, index, axis=1), (-1, SPAN, tokens.shape[2]))
        visible = ops.equal(ops.take(episode, index, axis=1), episode[:, SPAN - 1 :, None])
        outputs = self.body([windows, ops.reshape(visible, (-1, 1, SPAN))])
        kept = ops.cast(ops.equal(episode[:, time:], episode[:, -1:]), "float32")
        return ops.reshape(outputs, (-1, time, outputs.shape[1])), [tokens[:, time:], kept]

    def policy_step(self, observation: Any, state: list[Any], action_mask: Any) -> tuple[Categorical, list[Any]]:
        outputs, state = self.attend(observation[:, None], ops.zeros_like(observation[:, :1]), state)
        return Categorical(outputs[:, 0, 1:], action_mask), state

    def state_value(self, observation: Any, action_mask: Any = None, state: Any = None) -> Any:
        return self.attend(observation[:, None], ops.zeros_like(observation[:, :1]), state)[0][:, 0, 0]

    def unroll(self, data: dict[str, Any], state: list[Any]) -> tuple[Categorical, list[Any]]:
        outputs, state = self.attend(data["observation"], data["episode_start"], state)
        return Categorical(outputs[..., 1:], data.get("action_mask")), state

    def policy_and_value(self, data: dict[str, Any]) -> tuple[Categorical, Any]:
        outputs, _ = self.attend(data["observation"], data["episode_start"], data["initial_state"])
        return Categorical(outputs[..., 1:], data.get("action_mask")), outputs[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    for cls in (kerasrl.PPO, AttentionPPO):
        keras.utils.set_random_seed(args.seed)
        agent = cls(rollout_steps=1024, update_epochs=4, entropy_weight=0.01)
        agent.compile(keras.optimizers.Adam(3e-3))
        agent.fit(Signal, args.steps, num_envs=32, verbose=0)
        right = agent.evaluate(Signal(), 200, seed=0, verbose=0)["episode_return"]
        print(f"{cls.__name__} names the signal in {right:.0%} of episodes.")


if __name__ == "__main__":
    main()
