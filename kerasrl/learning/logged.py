"""Reads the steps that users bring, and checks them as an environment's are."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasrl._types import Nest
from kerasrl.experience.trajectory import LOGGED_STREAM, Trajectory, concatenate
from kerasrl.learning.masking import Masking
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.spec import Spec, as_rewards

Columns = Mapping[str, Nest]
_REQUIRED = ("observation", "action", "reward", "next_observation", "terminated")
_OPTIONAL = ("truncated", "action_mask", "next_action_mask")
LOGGED_KEYS = (*_REQUIRED, *_OPTIONAL)


class Collected(dict[str, Nest]):
    """What `collect` returns. `notes` names the columns that are for the user, and not to learn from."""

    notes: Collection[str] = ()


def checked(spec: Spec, masking: Masking, columns: Columns, rows: int | None) -> Trajectory:
    """`rows` steps, or one without a leading axis. Demonstrations may lack all but observations and actions."""
    size = rows or 1
    terminated, truncated = (read_flags(name, columns.get(name), size) for name in ("terminated", "truncated"))
    ended = terminated | truncated

    def read(prefix: str, live: np.ndarray | bool, default_mask: np.ndarray | None = None) -> Observation:
        given = columns[prefix + "observation"]
        mask = masking.find(given, columns.get(prefix + "action_mask"))
        if (mask := default_mask if mask is None else mask) is not None and not spec.actions.sizes:
            raise ValueError(f"Action masks apply to discrete actions. Received: {spec.actions.space}.")
        spec.check(observation := spec.convert(given, mask if masking.wanted else None, rows), live)
        return observation

    following = observation = read("", True)
    if "next_observation" in columns:
        # Nothing is chosen after an end, so there the mask may be left out.
        all_legal = np.broadcast_to(True, (rows, spec.actions.mask_width) if rows else spec.actions.mask_width)
        following = read("next_", ~ended, all_legal if observation.masked and ended.all() else None)
    if observation.masked != following.masked:
        raise ValueError("Expected both `action_mask` and `next_action_mask`, or neither.")
    given = columns["action"], columns.get("reward", np.zeros(size))
    action, reward = given if rows else ([each] for each in given)
    action, reward = spec.actions.encode(action, size), as_rewards(reward, size).astype(np.float32)
    if observation.mask is not None and not (legal := spec.actions.allows(observation.mask, action)).all():
        raise BadValue("an action that its mask forbids", "1 marks a legal action.", int(legal.argmin()))
    extras = spec.extras.read(columns, rows) if "next_observation" in columns else {}
    stream = np.full(size, LOGGED_STREAM, np.int32)
    return Trajectory(observation, action, reward, following, terminated, ended, np.ones(size, bool), stream, extras)


def read_logged(spec: Spec, masking: Masking, data: object) -> Trajectory | None:
    """From a dict of arrays, or a Minari dataset. None if it holds no step."""
    required, parts = (*_REQUIRED, *spec.extras.leaves), []
    for place, columns in tables(data, spec):
        if (missing := set(required) - columns.keys()) or columns.keys() - {*required, *_OPTIONAL}:
            problem = f"lack {sorted(missing)}" if missing else f"have the keys {list(columns)}"
            raise ValueError(f"Expected the keys {required}, and optionally {_OPTIONAL}. The transitions {problem}.")
        try:
            if rows := len(columns["reward"]):
                parts.append(checked(spec, masking, columns, rows))
        except BadValue as error:
            raise ValueError(f"Row {error.row}{place} has {error.what}. Nothing was stored. {error.fix}") from error
    if (steps := _joined(parts)) is not None:
        steps.ended[:-1] = steps.breaks()
    return steps


def read_demonstrations(spec: Spec, masking: Masking, data: object, needs_rewards: bool) -> Trajectory:
    required, parts = ("observation", "action", *["reward"] * needs_rewards), []
    for place, columns in tables(data, spec):
        if set(required) - columns.keys() or columns.keys() - {*LOGGED_KEYS, *spec.extras.leaves}:
            raise ValueError(
                f"Expected demonstrations with the keys {required}, and any others that `replay.extend` takes. "
                f"Received: {list(columns)}."
            )
        if spec.state_size and not {"terminated", "truncated"} & columns.keys():
            raise ValueError("A recurrent agent must know where episodes end. Add `terminated` or `truncated`.")
        used = {key: columns[key] for key in (*required, "action_mask", "terminated", "truncated") if key in columns}
        try:
            first = spec.observations.flatten(columns["observation"])[0]
            if rows := len(first) if np.ndim(first) else 0:
                parts.append(checked(spec, masking, used, rows))
                parts[-1].ended[-1] = True
        except BadValue as error:
            raise ValueError(f"Row {error.row}{place} of the demonstrations has {error.what}. {error.fix}") from error
    if (steps := _joined(parts)) is None:
        raise ValueError("The demonstrations hold no step. Expected arrays with a row for each.")
    return steps


def _joined(parts: list[Trajectory]) -> Trajectory | None:
    if len({part.observation.masked for part in parts}) > 1:
        raise ValueError("Some episodes have action masks, and some have none. Give masks in all or none.")
    return concatenate(parts) if parts else None


def tables(data: object, spec: Spec) -> Iterator[tuple[str, dict[str, Nest]]]:
    """The columns of a dict of arrays, or of each episode of a Minari dataset, with their place for errors."""
    for place, columns in [("", dict(data))] if isinstance(data, Mapping) else _minari_episodes(data, spec):
        for name in set(data.notes if isinstance(data, Collected) else ()) - spec.extras.leaves.keys():
            columns.pop(name, None)
        if isinstance(columns.get("extras"), Mapping):
            columns |= columns.pop("extras")
        yield place, columns


def read_flags(name: str, values: Nest, rows: int) -> np.ndarray:
    array = np.zeros(rows, bool) if values is None else np.ravel(values)
    if len(array) != rows:
        raise ValueError(f"Expected `{name}` to have {rows} values, one for each step. Received: {len(array)}.")
    if array.dtype.kind in "US" or (wrong := (array != 0) & (array != 1)).any():
        row = 0 if array.dtype.kind in "US" else int(wrong.argmax())
        raise BadValue(f"`{name}` = {array.tolist()[row]!r}", "Expected True or False.", row)
    return array.astype(bool)


def _minari_episodes(dataset: Any, spec: Spec) -> Iterator[tuple[str, dict[str, Nest]]]:
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"Expected a dict of arrays or a Minari dataset. Received: {type(dataset).__name__}.")
    for episode in dataset.iterate_episodes():
        columns, infos = {"action": episode.actions, "reward": episode.rewards}, episode.infos or {}
        columns |= {"terminated": episode.terminations, "truncated": episode.truncations}
        # Infos may start with the one from `reset`.
        columns |= {name: infos[name][-len(episode.rewards) :] for name in spec.extras.leaves if name in infos}
        for prefix, part in (("", slice(None, -1)), ("next_", slice(1, None))):
            columns[prefix + "observation"] = keras.tree.map_structure(
                lambda a, part=part: a[part], episode.observations
            )
            if infos.get("action_mask") is not None:
                columns[prefix + "action_mask"] = infos["action_mask"][part]
        yield f" of episode {episode.id}", columns
