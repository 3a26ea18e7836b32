"""From a CSV of past discounts to a better policy, an estimate of its gain, and an export that logs propensities.

With no `--csv`, it first writes `discounts.csv` from a made-up shop, whose customers get used to discounts.
"""

import argparse
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import numpy as np
import pandas as pd

import kerasrl


def write_logs(path: str, customers: int = 4000) -> None:
    """The shop gave a discount 60% of the time. It pays with students, and only while it is no habit."""
    rng, months = np.random.default_rng(0), []
    segment, basket = rng.choice(["student", "family", "business"], customers), rng.uniform(40, 120, customers).round(2)
    habit, is_student = np.zeros(customers, int), segment == "student"
    for date in pd.date_range("2025-01-01", periods=6, freq="MS"):
        deal = rng.random(customers) < 0.6
        buys = rng.random(customers) < np.where(is_student, 0.15 + 0.6 * deal, 0.6 + 0.1 * deal) - 0.05 * habit
        known = {"segment": segment, "basket": np.where(rng.random(customers) < 0.1, np.nan, basket), "deals": habit}
        done = {"offer": np.where(deal, "discount", "full price"), "chance": np.where(deal, 0.6, 0.4)}
        margin = (buys * basket * (0.5 - 0.2 * deal)).round(2)
        months.append(pd.DataFrame({"customer": range(customers), "date": date, **known, **done, "margin": margin}))
        habit = np.clip(habit + 2 * deal - 1, 0, 3)
    pd.concat(months).to_csv(path, index=False)


def read_logs(path: str) -> kerasrl.Dataset:
    table = pd.read_csv(path).dropna(how="all")
    if "date" in table:
        table["date"] = pd.to_datetime(table["date"].astype(str), format="ISO8601")
    return kerasrl.Dataset.from_table(
        table,
        observation=["segment", "basket", "deals"],
        action="offer",
        reward="margin",
        episode="customer",
        time="date",
        terminated=False,
        propensity="chance",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", help="UTF-8, with commas between columns, and dates as in 2025-01-31")
    args = parser.parse_args()
    if args.csv is None:
        write_logs("discounts.csv")
    try:
        train, test = read_logs(args.csv or "discounts.csv").split(0.3, seed=0)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\nExpected a CSV in UTF-8, with commas between columns, and dates as in 2025-01-31.")

    agent = kerasrl.IQL(seed=0)
    agent.compile()
    agent.fit(train, verbose=0)
    found = agent.evaluate(test, verbose=0)
    print("The gain is {gain:.1f} a customer, from {gain_low:.1f} to {gain_high:.1f}.".format(**found))
    print("A new student gets:", agent.act({"segment": "student", "basket": None, "deals": 0}))
    agent.export("policy", explore=0.05)


if __name__ == "__main__":
    main()
