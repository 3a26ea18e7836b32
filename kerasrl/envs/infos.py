"""The entries of infos that `info_keys` names, and their figure for each episode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from kerasrl.envs.environment import Info

# Each name, and which of `REDUCTIONS` makes an episode's figure of it.
InfoKeys = Mapping[str, str]
REDUCTIONS = ("last", "sum", "mean", "max")


def find(info: Info | None, name: str) -> object:
    """An entry, or None. "a.b" is `info["a"]["b"]`, unless the info has that very key."""
    if not isinstance(info, Mapping):
        return None
    if name in info or "." not in name:
        return info.get(name)
    outer, inner = name.split(".", 1)
    return find(info.get(outer), inner)


def only(info: Info | None, names: Iterable[str]) -> dict[str, object]:
    return {name: value for name in names if (value := find(info, name)) is not None}


def of_every_step(keys: InfoKeys) -> list[str]:
    return [name for name, reduction in keys.items() if reduction != "last"]


@dataclass(slots=True)
class _Totals:
    sum: float = 0.0
    count: int = 0
    max: float = -np.inf


class Tally:
    """Follows one episode. Steps whose info lacks an entry do not count towards it."""

    def __init__(self, keys: InfoKeys) -> None:
        self._keys = keys
        self._totals = {name: _Totals() for name in of_every_step(keys)}

    def add(self, info: Info | None) -> None:
        for name, totals in self._totals.items():
            if (value := find(info, name)) is not None:
                number = _as_number(name, value)
                totals.sum, totals.count, totals.max = totals.sum + number, totals.count + 1, max(number, totals.max)

    def add_steps(self, name: str, values: np.ndarray) -> None:
        totals = self._totals[name]
        totals.sum, totals.count = totals.sum + float(values.sum(dtype=np.float64)), totals.count + len(values)
        totals.max = float(values.astype(np.float64).max(initial=totals.max))

    def figures(self, last_info: Info | None) -> dict[str, float]:
        """Without the entries that the episode never gave."""
        found = {}
        for name, reduction in self._keys.items():
            if reduction == "last":
                if (value := find(last_info, name)) is not None:
                    found[name] = _as_number(name, value)
            elif (totals := self._totals[name]).count:
                found[name] = {"sum": totals.sum, "mean": totals.sum / totals.count, "max": totals.max}[reduction]
        return found


def _as_number(name: str, value: object) -> float:
    try:
        return float(np.asarray(value, np.float64).item())
    except (TypeError, ValueError) as error:
        raise ValueError(f'Expected info["{name}"], from `info_keys`, to be a number. Received: {value!r}.') from error
