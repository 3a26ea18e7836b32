"""PPO with curiosity opens a combination lock that plain PPO does not, in the same steps.

The curiosity is random network distillation (Burda et al., 2018, arXiv:1810.12894). One network learns to copy
another, which stays random. It copies badly where the agent has seldom been, so its error is a bonus for novelty.
"""

import argparse
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces
from keras import ops

import kerasrl
from kerasrl.ops import weighted_mean

Tensors = dict[str, Any]
DIGITS, KEYS = 24, 4


class Lock(gymnasium.Env):
    """The right key moves on a digit, and a wrong one moves back a digit. Only opening the lock is rewarded."""

    observation_space, action_space = spaces.Discrete(DIGITS + 1), spaces.Discrete(KEYS)
    code = np.random.default_rng(0).integers(KEYS, size=DIGITS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.digit = self.tries = 0
        return self.digit, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.digit = self.digit + 1 if action == self.code[self.digit] else max(self.digit - 1, 0)
        self.tries += 1
        opened = self.digit == DIGITS
        return self.digit, 10.0 * opened, opened, self.tries == 2 * DIGITS, {"opened": opened}


@keras.saving.register_keras_serializable("examples")
class CuriousPPO(kerasrl.PPO):
    """`curiosity` is the mean bonus for a step. Their discounted sum should stay well below the real reward."""

    def __init__(self, *, curiosity: float = 0.02, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.curiosity = curiosity

    def build_networks(self) -> None:
        super().build_networks()
        # An encoder shared with the policy would change as that learns, and make old places look new.
        self.random_network = self.make_network(32, share_encoder=False, name="random_network")
        self.predictor = self.make_network(32, share_encoder=False, name="predictor")

    def default_optimizers(self) -> dict[str, Any]:
        predictor = keras.optimizers.Adam(3e-4), self.predictor.trainable_variables
        return {**super().default_optimizers(), "predictor_optimizer": predictor}

    def novelty(self, data: Tensors) -> Any:
        """The predictor's error at each next observation, for any leading axes."""
        axes = len(data["weight"].shape)
        rows = keras.tree.map_structure(lambda x: ops.reshape(x, (-1, *x.shape[axes:])), data["next_observation"])
        error = ops.mean(ops.square(self.predictor(rows) - self.random_network(rows)), axis=1)
        return ops.reshape(error, data["weight"].shape)

    def prepare_rollout(self, data: Tensors) -> Tensors:
        novelty = self.novelty(data)
        bonus = self.curiosity * novelty / (weighted_mean(novelty, data["weight"]) + 1e-8)
        return super().prepare_rollout({**data, "reward": data["reward"] + bonus})

    def train_step(self, data: Tensors) -> Tensors:
        def error() -> Any:
            return weighted_mean(self.novelty(data), data["weight"])

        novelty = self.minimize(self.predictor_optimizer, self.predictor.trainable_variables, error)
        return {**super().train_step(data), "novelty": novelty}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    for cls in (kerasrl.PPO, CuriousPPO):
        agent = cls(rollout_steps=512, update_epochs=4, gamma=0.95, entropy_weight=0.01, seed=args.seed)
        agent.compile()
        agent.fit(Lock, args.steps, num_envs=16, verbose=0)
        opened = agent.evaluate(Lock(), 100, deterministic=False, info_keys=["opened"], seed=0, verbose=0)["opened"]
        print(f"{cls.__name__} opens the lock in {opened:.0%} of episodes.")


if __name__ == "__main__":
    main()
