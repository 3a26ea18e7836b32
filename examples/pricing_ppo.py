"""PPO chooses which product to offer each customer, and at what price: a Dict action with a mask.

The best offer has a closed form, so the script can say how near the agent comes.
"""

import argparse
import os
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import numpy as np
from gymnasium import spaces

import kerasrl

COSTS = np.array([1.0, 2.0, 3.0, 4.0])


class Shop(gymnasium.Env):
    """An episode is one customer, who buys with a chance that falls to 0 at the most that they would pay."""

    observation_space = spaces.Dict(
        would_pay=spaces.Box(0, 10, (4,), np.float32),
        # 1 for each product in stock.
        action_mask=spaces.MultiBinary(4),
    )
    action_space = spaces.Dict(product=spaces.Discrete(4), price=spaces.Box(0, 10, (), np.float32))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        in_stock = self.np_random.permutation([1, 1, *self.np_random.integers(2, size=2)])
        would_pay = self.np_random.uniform(COSTS + 1, 10)
        self.customer = {"would_pay": would_pay.astype(np.float32), "action_mask": in_stock.astype(np.int8)}
        return self.customer, {}

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        buys = self.np_random.random() < chance_to_buy(self.customer, action)
        return self.customer, float(buys * (action["price"] - COSTS[action["product"]])), True, False, {}


def chance_to_buy(customer: dict, offer: dict) -> float:
    return max(1 - offer["price"] / customer["would_pay"][offer["product"]], 0)


def best_offer(customer: dict) -> dict:
    most = customer["would_pay"]
    product = np.argmax(customer["action_mask"] * (most - COSTS) ** 2 / most)
    return {"product": product, "price": (most[product] + COSTS[product]) / 2}


def gap_closed(agent: kerasrl.Agent) -> float:
    """Of the expected profit on 2,000 new customers, where random offers are 0 and the best ones 1."""
    customers, rng = [Shop().reset(seed=10_000 + i)[0] for i in range(2000)], np.random.default_rng(0)

    def random_offer(customer: dict) -> dict:
        return {"product": rng.choice(np.flatnonzero(customer["action_mask"])), "price": rng.uniform(0, 10)}

    def profit(policy: Callable[[dict], dict]) -> float:
        pairs = zip(customers, map(policy, customers))
        return sum(chance_to_buy(each, offer) * (offer["price"] - COSTS[offer["product"]]) for each, offer in pairs)

    random = profit(random_offer)
    return (profit(agent.act) - random) / (profit(best_offer) - random)


def train(steps: int, seed: int, verbose: int | str = "auto") -> kerasrl.PPO:
    agent = kerasrl.PPO(update_epochs=4, entropy_weight=0.01, seed=seed)
    agent.compile()
    agent.fit(Shop, steps, num_envs=32, verbose=verbose)
    return agent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"It closes {gap_closed(train(args.steps, args.seed)):.1%} of the gap from random offers to the best.")


if __name__ == "__main__":
    main()
