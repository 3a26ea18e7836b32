"""PPO with a Lagrangian keeps a van's wear under a limit that plain PPO breaks.

The agent pays a price, the Lagrange multiplier, for each unit of cost. The price rises while episodes cost more than
the budget, and falls while they cost less (Ray et al., 2019, "Benchmarking safe exploration in deep RL").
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

Tensors = dict[str, Any]
LIMIT = 3.0


class Road(gymnasium.Env):
    """Twenty stretches of road. The reward is the speed, and the cost is its square times the stretch's roughness."""

    observation_space = spaces.Box(0.2, 1, (1,), np.float32)
    action_space = spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.roughness = self.np_random.uniform(0.2, 1, (21, 1)).astype(np.float32)
        self.stretch, self.wear = 0, 0.0
        return self.roughness[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        speed = float(action[0])
        cost = speed**2 * float(self.roughness[self.stretch, 0])
        self.stretch, self.wear = self.stretch + 1, self.wear + cost
        return self.roughness[self.stretch], speed, False, self.stretch == 20, {"cost": cost, "wear": self.wear}


@keras.saving.register_keras_serializable("examples")
class ConstrainedPPO(kerasrl.PPO):
    """Holds the mean of an episode's summed `info["cost"]` at `budget`."""

    def __init__(self, *, budget: float, **kwargs: Any) -> None:
        super().__init__(extras={"cost": spaces.Box(0, np.inf, ())}, **kwargs)
        self.budget = budget

    def build_networks(self) -> None:
        super().build_networks()
        self.price = self.add_weight(shape=(), initializer="ones", constraint=keras.constraints.NonNeg(), name="price")

    def default_optimizers(self) -> dict[str, Any]:
        return {**super().default_optimizers(), "price_optimizer": (keras.optimizers.SGD(0.1), [self.price])}

    def prepare_rollout(self, data: Tensors) -> Tensors:
        episodes = ops.sum(ops.cast(data["episode_end"], "float32"))
        episode_cost = ops.sum(data["cost"] * data["weight"]) / ops.maximum(episodes, 1.0)
        excess = episode_cost / self.budget - 1
        self.minimize(self.price_optimizer, [self.price], lambda: -self.price * excess, when=episodes > 0)
        data = {**data, "reward": data["reward"] - self.price * data["cost"], "episode_cost": episode_cost}
        return super().prepare_rollout(data)

    def compute_losses(self, data: Tensors) -> tuple[Any, Tensors]:
        loss, logs = super().compute_losses(data)
        return loss, {**logs, "episode_cost": ops.mean(data["episode_cost"])}

    def status_logs(self) -> dict[str, float]:
        return {"price": float(self.price.numpy())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # One stretch does not affect the next, so the discount is low.
    settings = {"rollout_steps": 640, "update_epochs": 4, "gamma": 0.5, "seed": args.seed}
    # The cost swings about the budget, so that is set below the limit.
    for agent in (kerasrl.PPO(**settings), ConstrainedPPO(budget=0.9 * LIMIT, **settings)):
        agent.compile()
        agent.fit(Road, args.steps, num_envs=16, verbose=0)
        result = agent.evaluate(Road(), 100, info_keys=["wear"], seed=0, verbose=0)
        score, cost = result["episode_return"], result["wear"]
        print(f"{type(agent).__name__} scores {score:.1f} at a cost of {cost:.2f}. The limit is {LIMIT}.")


if __name__ == "__main__":
    main()
