"""Reads the steps that users bring, and checks them as an environment's are."""

from collections.abc import Iterator, Mapping

import numpy as np

from kerasrl._types import Nest
from kerasrl.experience.datasets import Collected, Dataset, column_sets, read_flags
from kerasrl.experience.trajectory import LOGGED_STREAM, Trajectory, concatenate
from kerasrl.learning.masking import Masking
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.sets import count_rows
from kerasrl.spaces.spec import Spec, as_rewards

Columns = Mapping[str, Nest]
_REQUIRED = ("observation", "action", "reward", "next_observation", "terminated")
_OPTIONAL = ("truncated", "action_mask", "next_action_mask")
LOGGED_KEYS = (*_REQUIRED, *_OPTIONAL)


def checked(spec: Spec, masking: Masking, columns: Columns, rows: int | None, with_extras: bool = True) -> Trajectory:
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
        spec.check_sizes(observation)
        return spec.fitted(observation)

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
    if (flags := spec.legal(observation)) is not None and not (legal := spec.actions.allows(flags, action)).all():
        what = "an action that is no legal item" if spec.actions.among else "an action that its mask forbids"
        raise BadValue(what, "In a mask, 1 marks a legal action.", int(legal.argmin()))
    extras = spec.extras.read(columns, rows) if with_extras else {}
    stream = np.full(size, LOGGED_STREAM, np.int32)
    return Trajectory(observation, action, reward, following, terminated, ended, np.ones(size, bool), stream, extras)


def read_logged(spec: Spec, masking: Masking, data: object) -> Trajectory | None:
    """From a `Dataset`, a dict of arrays, or a Minari dataset. None if it holds no step."""
    required, parts = (*_REQUIRED, *spec.extras.leaves), []
    for place, columns in tables(data, spec, with_next=True):
        if (missing := set(required) - columns.keys()) or columns.keys() - {*required, *_OPTIONAL}:
            problem = f"lack {sorted(missing)}" if missing else f"have the keys {list(columns)}"
            if missing == {"next_observation"}:
                problem += ". If each step leads to the next row, pass `kerasrl.Dataset(transitions)`"
            raise ValueError(f"Expected the keys {required}, and optionally {_OPTIONAL}. The transitions {problem}.")
        try:
            if rows := len(columns["reward"]):
                parts.append(checked(spec, masking, columns, rows))
        except BadValue as error:
            raise ValueError(f"Row {error.row}{place} has {error.what}. Nothing was stored. {error.fix}") from error
    if (steps := _joined(parts)) is not None:
        if spec.state_size:
            require_order(steps, "A recurrent agent learns from whole episodes")
        steps.ended[:-1] = steps.breaks()
    return steps


def require_order(steps: Trajectory, reason: str) -> None:
    """A few jumps are episodes whose truncation was not logged."""
    goes_on = ~steps.ended[:-1]
    if (jumps := steps.breaks() & goes_on).sum() > max(goes_on.sum() / 4, 1):
        raise ValueError(
            f"{reason}, and these rows are not in order: row {int(jumps.argmax()) + 1:,}, for one, does not start "
            "where the row before it ended. Sort them by episode, and then by time."
        )


def read_demonstrations(spec: Spec, masking: Masking, data: object, needs_rewards: bool) -> Trajectory:
    required, parts = ("observation", "action", *["reward"] * needs_rewards), []
    for place, columns in tables(data, spec, with_next=False):
        if set(required) - columns.keys() or columns.keys() - {*LOGGED_KEYS, *spec.extras.leaves}:
            raise ValueError(
                f"Expected demonstrations with the keys {required}, and any others that `replay.extend` takes. "
                f"Received: {list(columns)}."
            )
        if spec.state_size and not {"terminated", "truncated"} & columns.keys():
            raise ValueError("A recurrent agent must know where episodes end. Add `terminated` or `truncated`.")
        used = {key: columns[key] for key in (*required, "action_mask", "terminated", "truncated") if key in columns}
        try:
            if rows := count_rows(spec.observations, columns["observation"]):
                parts.append(checked(spec, masking, used, rows, with_extras=False))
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


def tables(data: object, spec: Spec, with_next: bool) -> Iterator[tuple[str, dict[str, Nest]]]:
    """The columns to learn from, in one or more parts, each with its place for errors."""
    extras = spec.extras.leaves
    if isinstance(data, Dataset):
        steps = data.transitions_for(spec) if with_next else data.steps_for(spec)
        yield "", {name: values for name, values in steps.items() if name in (*LOGGED_KEYS, *extras)}
        return
    notes = {"propensity", *(data.notes if isinstance(data, Collected) else ())} - extras.keys()
    for place, columns in column_sets(data, extras):
        yield place, {name: values for name, values in columns.items() if name not in notes}
