"""From a table of past decisions, as people hold it, to steps in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from kerasrl.spaces import tables
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.tables import Columns, Distinct, Labels, bad_cell, column

Names = str | Sequence[str]


class Roles(NamedTuple):
    """The arguments of `Dataset.from_table` that name columns."""

    observation: Names
    action: Names
    reward: str
    episode: str | None
    time: str | None
    terminated: bool | str | None
    propensity: str | None
    action_mask: Sequence[str] | None


class Table(NamedTuple):
    """`steps` are by episode and then by time. `times` ranks each step's, if the table has any."""

    steps: dict[str, np.ndarray]
    observation_space: Columns
    action_space: spaces.Space
    times: np.ndarray | None


def read_table(table: Any, roles: Roles, action_space: object) -> Table:
    if tables.column_names(table) is None:
        raise TypeError(f"Expected a pandas, Polars or Arrow table, or a dict of columns. Received: {table!r:.200}.")
    _check_roles(table, roles)
    steps = {"reward": _complete(roles.reward, table, "Every decision needs one. Fill in 0 if nothing was earned.")}
    steps["observation"], observation_space = _observations(table, _listed(roles.observation))
    steps["action"], action_space = _actions(table, roles.action, action_space)
    if roles.propensity is not None:
        steps["propensity"] = _propensities(table, roles.propensity, not isinstance(action_space, spaces.Box))
    if roles.action_mask is not None:
        steps["action_mask"] = _masks(table, _listed(roles.action_mask), steps["action"], action_space)
    times = None if roles.time is None else _times(table, roles.time)
    if roles.episode is None:
        # By their contents, so that the order of the rows changes nothing.
        order, ended = np.argsort(_fingerprints(list(steps.values()))), np.ones(len(steps["reward"]), bool)
        order = order if times is None else order[np.argsort(times[order], kind="stable")]
    else:
        order, ended = _episodes(table, roles, times)
    for name in steps:
        steps[name] = steps[name][order]
    steps["terminated"] = _terminations(table, roles, order, ended)
    steps["truncated"] = ended & ~steps["terminated"]
    return Table(steps, observation_space, action_space, None if times is None else times[order])


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_roles(table: Any, roles: Roles) -> None:
    seen, taken = _listed(roles.observation), _listed(roles.action)
    others = [roles.reward, roles.episode, roles.time, roles.propensity, roles.terminated]
    names = [*seen, *taken, *_listed(roles.action_mask or []), *(name for name in others if isinstance(name, str))]
    if not (seen and taken) or not all(isinstance(name, str) for name in names) or len(set(seen)) < len(seen):
        raise ValueError(
            f"Expected `observation` and `action` to name columns, each once. Received: {seen} and {taken}."
        )
    if later := [name for name in (*taken, roles.reward, roles.propensity, roles.terminated) if name in seen]:
        raise ValueError(f'"{later[0]}" was not known before the decision. Leave it out of `observation`.')
    if len(lengths := {name: len(column(table, name)) for name in names}) and len(set(lengths.values())) > 1:
        raise ValueError(f"Expected columns of one length. Received: {lengths}.")
    if not lengths[roles.reward]:
        raise ValueError("The table has no rows.")


def _complete(name: str, table: Any, fix: str) -> np.ndarray:
    values = tables.as_numbers(name, column(table, name))
    if (missing := np.isnan(values)).any():
        raise bad_cell(name, missing, "no value", fix)
    return values.astype(np.float32)


def _flags(name: str, table: Any) -> np.ndarray:
    values = _complete(name, table, "Expected True or False.")
    if (wrong := (values != 0) & (values != 1)).any():
        raise bad_cell(name, wrong, f"{values[wrong.argmax()]:g}", "Expected True or False.")
    return values == 1


def _observations(table: Any, names: list[str]) -> tuple[np.ndarray, Columns]:
    vectors, labels, gaps = np.empty((len(column(table, names[0])), len(names)), np.float32), {}, []
    for index, name in enumerate(names):
        if isinstance(values := tables.numbers_or_labels(name, column(table, name)), Distinct):
            labels[name], values = values.values, np.where(values.codes < 0, np.float32(np.nan), values.codes)
        vectors[:, index] = values
        if (missing := np.isnan(values)).all():
            raise ValueError(f'The column "{name}" has no value in any row. Leave it out of `observation`.')
        gaps += [name] * bool(missing.any())
    return vectors, Columns(names, labels, gaps)


def _actions(table: Any, names: Names, given: object) -> tuple[np.ndarray, spaces.Space]:
    """Labels as their positions, and numbers as they are."""
    listed, fix = _listed(names), "Every row needs the action that was taken."
    if isinstance(given, list | tuple | np.ndarray):
        labels = [label.item() if isinstance(label, np.generic) else label for label in given]
        if len(listed) > 1 or len(set(labels)) < max(len(labels), 2):
            raise ValueError(f"Expected one `action` column, and two or more different labels. Received: {labels}.")
        given = Labels(labels, ordered=True)
    if isinstance(given, Labels):
        return given.positions(listed[0], tables.distinct(listed[0], column(table, listed[0]))), given
    if len(listed) == 1 and given is None:
        values = column(table, listed[0])
        found = tables.numbers_or_labels(listed[0], values)
        if not isinstance(found, Distinct) and isinstance(np.asarray(getattr(values, "iloc", values)[:1]).item(), bool):
            found = tables.distinct(listed[0], values)
        if isinstance(found, Distinct):
            choice = Labels(found.values, ordered=False)
            return choice.positions(listed[0], found), choice
    numbers = np.stack([_complete(name, table, fix) for name in listed], axis=1)
    if given is None:
        numbers = numbers[:, 0] if isinstance(names, str) else numbers
        return numbers, spaces.Box(np.asarray(numbers.min(axis=0)), np.asarray(numbers.max(axis=0)), dtype=np.float32)
    space: Any = as_gymnasium("action_space", given)
    if space.shape is None or int(np.prod(space.shape)) != len(listed):
        raise ValueError(f"Expected `action_space` to have one number for each of {listed}. Received: {space}.")
    if isinstance(space, spaces.Box):
        outside = (numbers < space.low.ravel()) | (numbers > space.high.ravel())
    else:
        sizes = 2 if isinstance(space, spaces.MultiBinary) else np.ravel(space.nvec if space.shape else space.n)
        index = numbers - np.ravel(getattr(space, "start", 0))
        outside = (index < 0) | (index >= sizes) | (index != np.floor(index))
    for name, values, wrong in zip(listed, numbers.T, outside.T):
        if wrong.any():
            raise bad_cell(name, wrong, f"{values[wrong.argmax()]:g}", f"Expected a member of {space}.")
    return numbers.reshape(-1, *space.shape), space


def _propensities(table: Any, name: str, is_chance: bool) -> np.ndarray:
    values = _complete(name, table, "Give it for every row, or leave out `propensity` to have all estimated.")
    if (wrong := (values <= 0) | (is_chance & (values > 1))).any():
        wanted = (
            "chance of the action that was taken: above 0, and at most 1" if is_chance else "action's density, above 0"
        )
        raise bad_cell(name, wrong, f"{values[wrong.argmax()]:g}", f"Expected the {wanted}.")
    return values


def _masks(table: Any, names: list[str], action: np.ndarray, space: spaces.Space) -> np.ndarray:
    if not isinstance(space, spaces.Discrete) or len(names) != space.n:
        raise ValueError(f"Expected `action_mask` to name a column for each choice of {space}. Received: {names}.")
    if isinstance(space, Labels) and not space.ordered:
        raise ValueError(f"Say which action each of {names} allows: list them in that order, as `action_space=[...]`.")
    mask = np.stack([_flags(name, table) for name in names], axis=1)
    taken = action.astype(int) - int(space.start)
    if (wrong := ~mask[np.arange(len(mask)), taken]).any():
        raise bad_cell(names[taken[wrong.argmax()]], wrong, "False", "That forbids the action that the row took.")
    return mask


def _times(table: Any, name: str) -> np.ndarray:
    found = tables.distinct(name, column(table, name))
    if (missing := found.codes < 0).any():
        raise bad_cell(name, missing, "no value", "Every row needs its time.")
    if isinstance(found.values[0], str):
        fix = "Text does not sort by time. Convert it, as with `pandas.to_datetime`, and name its format."
        raise bad_cell(name, ~missing, f"the text {found.values[found.codes[0]]!r}", fix)
    return found.codes


def _episodes(table: Any, roles: Roles, times: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows, and which in that order is its episode's last."""
    name = str(roles.episode)
    episode = tables.distinct(name, column(table, name)).codes
    if (missing := episode < 0).any():
        raise bad_cell(name, missing, "no value", "Every row needs its episode.")
    keys = episode.astype(np.int64) << 32 | (0 if times is None else times)
    keys = keys[order := np.argsort(keys, kind="stable")]
    if (repeats := keys[1:] == keys[:-1]).any():
        first, second = order[repeats.argmax() :][:2].tolist()
        if times is None:
            raise ValueError(
                f'Rows {first:,} and {second:,} have one "{name}". Pass `time`, the column that orders them.'
            )
        fix = f'Row {first:,} has the same "{name}" and time, so their order is unknown. Drop one, or use a finer time.'
        raise bad_cell(str(roles.time), np.arange(len(order)) == second, "a repeated time", fix)
    return order, np.append(np.diff(episode[order]) != 0, True)


def _terminations(table: Any, roles: Roles, order: np.ndarray, ended: np.ndarray) -> np.ndarray:
    if isinstance(name := roles.terminated, str):
        flags = _flags(name, table)
        if (early := flags[order] & ~ended).any():
            fix = "Later rows have the same episode. Mark only its last row, or give those an episode of their own."
            raise bad_cell(name, np.arange(len(order)) == order[early.argmax()], "True", fix)
        return flags[order]
    if name is None and roles.episode is not None:
        raise ValueError(
            f'The last row of each "{roles.episode}", such as row {order[ended.argmax()]:,}, could mean two things. '
            "Pass `terminated=True` if nothing more could be earned after it, False if only the log stops there, or "
            "the name of a column that says which."
        )
    if not isinstance(name, bool | np.bool_ | None):
        raise TypeError(f"Expected `terminated` to be True, False or the name of a column. Received: {name!r:.100}.")
    return ended & (name is None or bool(name))


def _fingerprints(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each row."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for values in (each for array in arrays for each in array.reshape(len(array), -1).T):
        hashes += np.nan_to_num(values.astype(np.float32) + 0, nan=np.inf).view(np.uint32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes
