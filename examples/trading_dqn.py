"""DQN trades one asset from a window of price bars, beside buy-and-hold on later, unseen dates.

    python examples/trading_dqn.py                      # generated prices, with a cycle to find
    python examples/trading_dqn.py --prices bars.csv    # needs pandas: pip install ".[examples]"

The CSV needs the columns date and close, and may have open, high and low. This shows the library at
work. Real prices rarely hold so easy a pattern.
"""

import argparse
import calendar
import csv
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Quiets TensorFlow, if set before its import.

import gymnasium
import keras
import numpy as np
from gymnasium import spaces

import kerasrl

WINDOW = 16
FEE = 0.05  # Per cent, for each trade.
HOLD, BUY, CLOSE = range(3)
COLUMNS = ["open", "high", "low", "close"]
MONTHS = list(enumerate(map(str.lower, calendar.month_name)))


class Trading(gymnasium.Env):
    """Long or flat. Closing a position is rewarded with its log return in per cent, less fees.

    With `length`, an episode starts at a random bar. Without it, an episode is all of the bars.
    """

    observation_space = spaces.Dict(
        bars=spaces.Box(-np.inf, np.inf, (WINDOW, len(COLUMNS)), np.float32),
        position=spaces.Discrete(2),
        gain=spaces.Box(-np.inf, np.inf, (1,), np.float32),
    )
    action_space = spaces.Discrete(3)

    def __init__(self, bars, length=None):
        self.bars = 100 * np.log(bars)
        self.length = min(length or len(bars), len(bars) - WINDOW)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = WINDOW - 1 + int(self.np_random.integers(len(self.bars) - WINDOW - self.length + 1))
        self.end, self.entry, self.trades = self.now + self.length, None, 0
        return self.observe()

    def step(self, action):
        if not self.legal()[action]:
            raise ValueError(f"Action {action} is masked.")
        reward = self.sell() if action == CLOSE else 0.0
        if action == BUY:
            self.entry = self.bars[self.now, -1]
        self.now += 1
        # The last bar closes any position, so the episode's return is all that it earned.
        ended = self.now == self.end
        if ended and self.entry is not None:
            reward += self.sell()
        observation, info = self.observe()
        return observation, reward, False, ended, info

    def sell(self):
        gain, self.entry = self.bars[self.now, -1] - self.entry, None
        self.trades += 1
        return gain - 2 * FEE

    def legal(self):
        return np.array([True, self.entry is None, self.entry is not None])

    def observe(self):
        price = self.bars[self.now, -1]
        observation = {
            "bars": self.bars[self.now - WINDOW + 1 : self.now + 1] - price,
            "position": int(self.entry is not None),
            "gain": 0.0 if self.entry is None else price - self.entry,
        }
        return observation, {"action_mask": self.legal(), "trades": self.trades, "price": price}


def generate_bars(count=6000):
    """A rising random walk, with a cycle whose period wanders around 20 bars."""
    rng = np.random.default_rng(0)
    phase = np.cumsum(rng.normal(2 * np.pi / 20, 0.05, count + 1))
    prices = 100 * np.exp(0.015 * np.sin(phase) + np.cumsum(rng.normal(2e-4, 0.003, count + 1)))
    start, close = prices[:-1], prices[1:]
    reach = np.exp(np.abs(rng.normal(0, 0.002, (2, count))))
    return np.column_stack([start, np.maximum(start, close) * reach[0], np.minimum(start, close) / reach[1], close])


def date_readings(text):
    """A column of dates, as read in each order of year, month and day. One that does not fit an order is NaT."""
    import pandas as pd

    iso = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if iso.notna().all():
        return [iso]
    plain = text.fillna("").str.replace(
        r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(st|nd|rd|th)\b", "", regex=True
    )
    parts = plain.str.extract(r"^(\w+)[-/., ]+(\w+)[-/., ]+(\d+)(?:[T, ]+(\d+:\d.*))?$").fillna("")
    readings = [iso]
    for order in ([0, 1, 2], [2, 1, 0], [2, 0, 1]):
        year, month, day = (parts[index] for index in order)
        # A month's name may be cut short, as in "Sept".
        month = month.map(lambda m: next((str(n) for n, name in MONTHS if m[2:] and name.startswith(m.lower())), m))
        form = "%y %m %d" if year.str.len().max() == 2 else "%Y %m %d"
        days = pd.to_datetime(year + " " + month + " " + day, format=form, errors="coerce")
        stamps = days.dt.strftime("%Y-%m-%d ") + parts[3]
        readings.append(pd.to_datetime(stamps, format="mixed", errors="coerce", utc=True))
    return readings


def read_bars(path, decimal=".", date_format=None):
    """Bars from a CSV, oldest first. Whatever could be read in two ways is refused, with its line."""
    import pandas as pd

    table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig", skip_blank_lines=False)
    table = table.rename(columns=lambda name: name.strip().lower()).apply(lambda column: column.str.strip())
    table = table.replace("", None).dropna(how="all")
    date = next((name for name in ("date", "datetime", "timestamp", "time") if name in table), None)
    if date is None or "close" not in table:
        raise ValueError(f"Line 1 must name the columns date and close, with no title above. It has {list(table)}.")

    def refuse(wrong, name, fix):
        if wrong.any():
            row = wrong.idxmax()
            if pd.isna(cell := table[name][row]):
                raise ValueError(f"Line {row + 2} has no {name}. Fill it in, or delete the line.")
            raise ValueError(f"Line {row + 2} has the {name} {cell!r}. {fix}")

    if date_format:
        readings = [pd.to_datetime(table[date], format=date_format, errors="coerce", utc=True)]
    else:
        readings = date_readings(table[date])
    dates = max(readings, key=pd.Series.count)
    fix = 'Write dates as 2024-01-31, or pass their form, as in --date-format "%d/%m/%Y".'
    refuse(dates.isna(), date, fix)
    for other in readings:
        refuse((other != dates) & other.notna().all(), date, f"It can be read in two ways. {fix}")
    refuse(dates.duplicated(), date, "An earlier line has it too. Keep one bar for each, of one asset.")
    bars = []
    for name in (name if name in table else "close" for name in COLUMNS):
        text = table[name] if decimal == "." else table[name].str.replace(".", "?").str.replace(decimal, ".")
        prices = pd.to_numeric(text, errors="coerce").astype(float)
        fix = "Expected a positive number, with no currency or thousands separator. For 1,5 pass --decimal ,"
        refuse(~(np.isfinite(prices) & (prices > 0)), name, fix)
        bars.append(prices.to_numpy())
    return np.column_stack(bars)[np.argsort(dates.to_numpy(), kind="stable")]


def sharpe_ratio(steps):
    """The mean of each bar's log return over its deviation, for a year of 252 bars."""
    held = (steps["observation"]["position"] == 1) & (steps["action"] != CLOSE) | (steps["action"] == BUY)
    move = -steps["next_observation"]["bars"][:, -2, -1]
    returns = held * move - FEE * (steps["action"] != HOLD)
    returns[-1] -= FEE * held[-1]
    return np.sqrt(252) * returns.mean() / returns.std() if returns.any() else 0.0


def draw_trades(steps, path):
    from matplotlib import pyplot

    # `price` is from after the step, and a trade is made at the close before it.
    closes = np.exp((steps["price"] + steps["next_observation"]["bars"][:, -2, -1]) / 100)
    figure, panel = pyplot.subplots(figsize=(11, 3.5), layout="constrained")
    panel.plot(closes, color="grey", linewidth=1)
    for action, marker, colour, label in ((BUY, "^", "green", "buy"), (CLOSE, "v", "red", "close")):
        bars = np.flatnonzero(steps["action"] == action)
        panel.scatter(bars, closes[bars], 18, colour, marker=marker, label=label, zorder=2)
    panel.set(xlabel="unseen bars", ylabel="close")
    panel.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prices", metavar="FILE.csv")
    parser.add_argument("--decimal", default=".", choices=".,")
    parser.add_argument("--date-format", help="for dates that can be read in two ways, such as 01/02/2024")
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        bars = read_bars(args.prices, args.decimal, args.date_format) if args.prices else generate_bars()
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {args.prices}: {error}")
    if len(bars) < 10 * WINDOW:
        sys.exit(f"Expected at least {10 * WINDOW} bars. {args.prices} has {len(bars)}.")
    # In order of date: learn, choose the best weights, and score.
    train, validation, test = np.split(bars, [int(0.7 * len(bars)), int(0.85 * len(bars))])

    agent = kerasrl.DQN(gamma=0.95, hidden_units=(64, 64), seed=args.seed)
    agent.compile(keras.optimizers.Adam(5e-4))
    agent.fit(
        lambda: Trading(train, length=200),
        args.steps,
        validation_env=Trading(validation),
        validation_episodes=1,
        info_keys=["trades"],
        callbacks=[keras.callbacks.EarlyStopping("val_episode_return", patience=4, restore_best_weights=True)],
    )
    steps = agent.collect(Trading(test), 1, info_keys=["trades", "price"])
    held = 100 * np.log(test[-1, -1] / test[WINDOW - 1, -1]) - 2 * FEE
    print(f"Log return on {len(test)} unseen bars: DQN {steps['reward'].sum():+.1f}%, buy-and-hold {held:+.1f}%.")
    print(f"It made {steps['trades'][-1]} trades, with a Sharpe ratio of {sharpe_ratio(steps):.2f} if bars are days.")
    try:
        draw_trades(steps, "trades.png")
        print("They are drawn in trades.png.")
    except ImportError:
        print('To have them drawn, run: pip install ".[plot]"')


if __name__ == "__main__":
    main()
