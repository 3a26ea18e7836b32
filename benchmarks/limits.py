"""The battery under a warranty of 450 kWh of discharge in an episode, with no settings but `limits`.

Idling earns -537.4, and the best policy under that limit about -493. Each agent plays the same 200 episodes.
"""

import argparse
import functools
import time
from typing import Any

import numpy as np
from battery import Battery

import kerasrl

# The cost's unit in kWh, and the limit in kWh. The battery cannot discharge more than 1,440.
CASES = {"kWh": (1.0, 450), "Wh": (1e-3, 450), "MWh": (1e3, 450), "loose": (1.0, 5000), "none": (1.0, None)}


class Metered(Battery):
    def __init__(self, unit: float) -> None:
        super().__init__()
        self._unit = unit

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before = self._charge
        observation, reward, terminated, truncated, info = super().step(action)
        info["discharged"] = max(before - self._charge, 0.0) / self._unit
        return observation, reward, terminated, truncated, info


def run(case: str, seed: int, steps: int) -> None:
    (unit, limit), start = CASES[case], time.process_time()
    make = functools.partial(Metered, unit)
    agent = kerasrl.PPO(limits=limit and {"discharged": limit / unit}, seed=seed)
    agent.compile()
    agent.fit(make, steps, verbose=0)
    logs = agent.evaluate(make, 200, num_envs=50, seed=1000, info_keys={"discharged": "sum"}, verbose=0)
    print(
        f"{case}, seed {seed}, {steps:,} steps: earns {logs['episode_return']:.1f}, discharges "
        f"{logs['discharged'] * unit:.0f} kWh, {time.process_time() - start:.0f} processor-seconds",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=500_000)
    args = parser.parse_args()
    for case in args.cases:
        for seed in args.seeds:
            run(case, seed, args.steps)
