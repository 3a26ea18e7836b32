"""`collect`: whole episodes as a table of steps."""

import collections
import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import keras
import numpy as np

from kerasrl._types import Nest
from kerasrl.envs import infos
from kerasrl.experience.datasets import Collected
from kerasrl.fitting.evaluation import in_order_of_seeds
from kerasrl.fitting.parts import Members
from kerasrl.fitting.scoring import EvaluateOptions, open_scorer
from kerasrl.learning.logged import LOGGED_KEYS
from kerasrl.spaces.observations import ObservationLayout
from kerasrl.spaces.sets import batch_of

Row = dict[str, Any]


def collect(
    members: Members, options: EvaluateOptions, info_keys: str | Iterable[str], extras: Sequence[str]
) -> Collected:
    names = _check_names(info_keys)
    # By environment, and then by player.
    open_rows: dict[int, dict[object, list[Row]]] = collections.defaultdict(dict)

    def keep(step: int, logs: dict[str, Any]) -> None:
        row = {key: logs[key] for key in LOGGED_KEYS if key in logs}
        row |= copy.deepcopy(infos.only(logs["info"], [*names, *extras]))
        open_rows[logs["environment"]].setdefault(logs.get("player"), []).append(row)

    episodes, rows_by_player = [], []
    with open_scorer(options, members, {}, "this environment") as scorer:
        for episode in scorer.play(options.first_seed(members.clock), [keep]):
            episodes.append(episode)
            rows_by_player.append(open_rows.pop(episode.environment, {}))
    played = [rows for index in in_order_of_seeds(episodes) for rows in rows_by_player[index].values()]
    if not played:
        raise ValueError("The agent had no turn in these episodes, so there is nothing to collect.")
    for rows in played:
        # Also where an endless episode was given up.
        rows[-1]["truncated"] = not rows[-1]["terminated"]
    rows = [row for rows in played for row in rows]
    columns = {key: [row[key] for row in rows] for key in LOGGED_KEYS if key in rows[0]}
    layout = ObservationLayout(cast(Any, members.spaces()[0]))
    table = Collected(
        (key, batch_of(layout, values) if layout.sets and key.endswith("observation") else _stack(values))
        for key, values in columns.items()
    )
    table["episode"] = np.repeat(np.arange(len(played)), list(map(len, played)))
    table.update({name: _info_column(name, rows) for name in (*extras, *names)})
    table.notes = {"episode", *names} - set(extras)
    table.observation_space, table.action_space = members.spaces()
    return table


def _check_names(info_keys: str | Iterable[str]) -> list[str]:
    if isinstance(info_keys, Mapping):
        raise TypeError("`collect` keeps each step's value. Pass `info_keys` as a list of names.")
    names = [info_keys] if isinstance(info_keys, str) else list(info_keys)
    for name in names:
        if not isinstance(name, str) or name in (*LOGGED_KEYS, "episode"):
            raise ValueError(f"Expected `info_keys` to list names that no other column has. Received: {name!r}.")
    return names


def _stack(values: Sequence[Nest]) -> Nest:
    return keras.tree.map_structure(lambda *parts: np.stack(parts), *values)


def _info_column(name: str, rows: Sequence[Row]) -> np.ndarray:
    """A step whose info lacks the entry has NaN, or None where the others are not numbers."""
    given = [row[name] for row in rows if name in row]
    if not given:
        raise ValueError(f'No step had "{name}" in its info. Check the name in `info_keys` or `extras`.')
    if all(isinstance(value, int | float | np.ndarray | np.number | np.bool_) for value in given):
        shapes = {np.shape(value) for value in given}
        if len(shapes) == 1:
            missing = np.full(shapes.pop(), math.nan)
            return np.stack([row.get(name, missing) for row in rows])
    return np.fromiter((row.get(name) for row in rows), object, len(rows))
