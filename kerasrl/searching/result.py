"""What `search` returns."""

import math
from dataclasses import dataclass
from typing import Any

from kerasrl.agents.agent import Agent


@dataclass(repr=False)
class SearchResult:
    """The outcome of `search`. It prints as a table, with the winner's score and the code that makes it.

    Attributes:
        agent: The winner, compiled, with the weights that validated best and an empty replay.
        trials: A dict for each candidate, the best first, for `pandas.DataFrame`: its `name`, `seed`, `steps`,
            `seconds`, best `val_episode_return`, the `code` that makes it, and any `error`.
        score: The winner's `episode_return`, with the `_low` and `_high` of a 95% interval, from so many `episodes`
            that took no part in the choice. From logs it has all that `evaluate` gives, or is empty if they do not
            cover the winner.
        interrupted: Whether Ctrl-C ended the search.
    """

    agent: Agent
    trials: list[dict[str, Any]]
    score: dict[str, float]
    interrupted: bool

    def __repr__(self) -> str:
        rows = [("Candidate", "Seed", "Steps", "Seconds", "Validation")]
        for trial in self.trials:
            figures = f"{trial['steps']:,}", f"{trial['seconds']:.0f}", number(trial["val_episode_return"])
            rows.append((trial["name"], str(trial["seed"]), *figures))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        failures = [trial for trial in self.trials if trial["error"]]
        lines += ["", *(f"{trial['name']} failed. {trial['error'].strip().splitlines()[-1]}" for trial in failures)]
        lines += ["The search was interrupted."] * self.interrupted
        return "\n".join([*lines, f"{self._verdict()} To train it again:", "", self.trials[0]["code"]])

    def _verdict(self) -> str:
        name, score = self.trials[0]["name"], self.score
        if not score:
            return f"The best is {name}, but the held-out logs do not cover its decisions, so it has no score."
        mean, low, high = (number(score[f"episode_return{end}"]) for end in ("", "_low", "_high"))
        found = f"The best is {name}, with a return of {mean} (95% interval {low} to {high})"
        if "logged_return" in score:
            logged = number(score["logged_return"])
            return f"{found}, estimated from {score['episodes']:,} held-out episodes whose own was {logged}."
        return f"{found} on {score['episodes']:,} fresh episodes."


def number(value: float) -> str:
    return "none" if not math.isfinite(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
