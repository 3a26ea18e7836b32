"""How often the 90% intervals from logs hold a policy's true value, and how wide they are.

pip install --no-deps icu-sepsis
python benchmarks/estimates.py discounts one-step sepsis heating --logs 50
"""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import log_tasks
import numpy as np
import pandas as pd

from kerasrl.analysis.estimates import Estimator, LoggedSteps, NotCovered


class Task(NamedTuple):
    """`logs` takes a number of episodes and a seed. Each policy comes with its true value."""

    episodes: int
    logs: Callable[[int, int], tuple[pd.DataFrame, LoggedSteps]]
    policies: dict[str, tuple[Callable[[pd.DataFrame], np.ndarray], float]]


def as_steps(
    table: pd.DataFrame,
    order: list[str],
    numeric: Sequence[str],
    categorical: Sequence[str],
    action: np.ndarray,
    choices: int,
) -> tuple[pd.DataFrame, LoggedSteps]:
    """Sorts by `order`, which names the episode and the time."""
    rows = table.sort_values(order).index.to_numpy()
    table = table.loc[rows]
    numbers = table[list(numeric)]
    columns = [((numbers - numbers.mean()) / numbers.std().replace(0, 1)).fillna(0), numbers.isna()]
    features = np.hstack(columns + [pd.get_dummies(table[name]) for name in categorical]).astype(np.float32)
    ended = (table[order[0]] != table[order[0]].shift(-1)).to_numpy()
    reward, propensity = table["reward"].to_numpy(), table["propensity"].to_numpy()
    return table, LoggedSteps(features, action[rows], reward, ended, choices, propensity)


def discounts(horizon: int = log_tasks.HORIZON) -> Task:
    def logs(episodes: int, seed: int) -> tuple[pd.DataFrame, LoggedSteps]:
        table = log_tasks.make_logs(episodes, horizon, seed)
        action = pd.Index(log_tasks.OFFERS).get_indexer(table["action"])
        return as_steps(table, ["customer_id", "timestamp"], log_tasks.NUMERIC, log_tasks.CATEGORICAL, action, 4)

    planned = functools.partial(log_tasks.planned_offers, horizon=horizon)
    value = functools.partial(log_tasks.true_value, horizon=horizon, customers=400_000)

    def mixture(rows: pd.DataFrame, share: float) -> np.ndarray:
        return share * np.eye(4)[planned(rows)] + (1 - share) * np.eye(4)[3]

    def mixture_value(share: float) -> float:
        rng = np.random.default_rng(0)
        return value(lambda rows: log_tasks.draw(mixture(rows, share), rng.random(len(rows))))

    # So much of the deepest discount is mixed in that the policy earns just what the past one did.
    shares = np.linspace(0, 0.6, 4)
    even = np.interp(value(), [mixture_value(share) for share in shares], shares)
    no_gain = functools.partial(mixture, share=even), mixture_value(even)
    return Task(2400, logs, {"planned": (planned, value(planned)), "no-gain": no_gain})


def sepsis() -> Task:
    model = log_tasks.Sepsis()

    def logs(episodes: int, seed: int) -> tuple[pd.DataFrame, LoggedSteps]:
        table = model.make_logs(episodes, seed)
        return as_steps(table, ["patient", "step"], [], ["state"], table["action"].to_numpy(), model.ACTIONS)

    tables = {"covered": model.best(at_least=0.1), "optimum": model.best()}
    policies = {name: (lambda rows, p=p: p[rows["state"]], model.true_value(p)) for name, p in tables.items()}
    return Task(2000, logs, policies)


def heating() -> Task:
    house = log_tasks.Heating()

    def logs(episodes: int, seed: int) -> tuple[pd.DataFrame, LoggedSteps]:
        table = house.make_logs(episodes, seed)
        return as_steps(table, ["episode", "step"], house.OBSERVATION, [], table[house.ACTION].to_numpy(), 0)

    def good(rows: pd.DataFrame) -> np.ndarray:
        return house.good(rows[house.OBSERVATION].to_numpy())

    return Task(500, logs, {"good": (good, house.true_value(house.good))})


TASKS = {"discounts": discounts, "one-step": lambda: discounts(1), "sepsis": sepsis, "heating": heating}


def summary(results: list[dict[str, float]], truth: float, logs: int) -> str:
    if not results:
        return f"true {truth:.4g}, all {logs} refused"
    found = pd.DataFrame(results)
    error, low, high = found["episode_return"] - truth, found["episode_return_low"], found["episode_return_high"]
    return (
        f"true {truth:.4g}, held {((low <= truth) & (truth <= high)).sum()}/{len(found)}, "
        f"refused {logs - len(found)}, width {(high - low).mean():.3g}, "
        f"error {error.mean():+.3g} (sd {error.std():.3g}, absolute {error.abs().mean() / abs(truth):.1%}), "
        f"within 5% {(error.abs() <= 0.05 * abs(truth)).sum()}, gain claimed {(found['gain_low'] > 0).sum()}, "
        f"coverage {found['coverage'].mean():.3f}, {found['seconds'].mean():.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--logs", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, help="in each log, in place of the task's own number")
    parser.add_argument("--policies", nargs="+", help="only the policies of these names")
    parser.add_argument("--no-propensities", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task = TASKS[name]()
        results = {label: [] for label in task.policies if label in (arguments.policies or task.policies)}
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.logs):
            table, steps = task.logs(arguments.episodes or task.episodes, seed)
            estimator = Estimator(steps._replace(propensity=None) if arguments.no_propensities else steps)
            for label, found in results.items():
                policy, started = task.policies[label][0](table), time.process_time()
                try:
                    found.append(estimator.estimate(policy, 0.9) | {"seconds": time.process_time() - started})
                except NotCovered:
                    continue
        for label, found in results.items():
            print(f"{name}, {label}: {summary(found, task.policies[label][1], arguments.logs)}", flush=True)


if __name__ == "__main__":
    main()
