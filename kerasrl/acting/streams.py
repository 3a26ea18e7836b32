"""Experience that the user brings: single steps from a loop of their own, and logged data."""

import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasrl._types import Nest
from kerasrl.acting.policy import Mode, Policy
from kerasrl.acting.queries import Queries
from kerasrl.experience.segment import LOGGED_STREAM, StepSpec, Transitions
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import OwnStep
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.spec import Spec, as_rewards

Columns = Mapping[str, Nest]
_REQUIRED = ("observation", "action", "reward", "next_observation", "terminated")
_OPTIONAL = ("truncated", "action_mask", "next_action_mask")
LOGGED_KEYS = (*_REQUIRED, *_OPTIONAL)
_REMEMBERED_STREAMS = 256


class Collected(dict[str, Nest]):
    """What `collect` returns. `notes` names the columns that are for the user, and not to learn from."""

    notes: Collection[str] = ()


class Streams:
    """Turns the arguments of `observe` into checked steps, and follows each stream while its episode is open.

    Args:
        queries: For an on-policy agent, which must learn from actions as `act` drew them.
    """

    def __init__(self, policy: Policy, masking: Masking, queries: Queries | None) -> None:
        self._policy, self._masking, self._queries = policy, masking, queries
        self._numbers: dict[Hashable, int] = {}
        self._new_numbers = itertools.count(-1, -1)
        # By the hashes of the latest keys whose episodes ended. A key that returns keeps its place in a rollout.
        self._former_numbers: dict[int, int] = {}
        self._latest: dict[int, OwnStep] = {}

    def step(self, columns: Columns, stream: Hashable) -> OwnStep:
        rows = checked(self._policy.spec, self._masking, columns, None)
        rows.frame, rows.next_frame = rows.frame.copy(), rows.next_frame.copy()
        rows.extras = {name: array.copy() for name, array in rows.extras.items()}
        if stream not in self._numbers:
            self._numbers[stream] = self._former_numbers.pop(hash(stream), 0) or next(self._new_numbers)
        rows.stream[0] = number = self._numbers[stream]
        if self._queries is not None and not self._policy.spec.interface.actions.discrete:
            rows.action = self._queries.unclipped(rows.frame, rows.action)
        step = OwnStep(rows)
        if self._policy.spec.state_size:
            step = self._latest[number] = self._with_states(rows, self._latest.get(number))
        if rows.ended[0]:
            self._former_numbers[hash(stream)] = self._numbers.pop(stream)
            if len(self._former_numbers) > _REMEMBERED_STREAMS:
                del self._former_numbers[next(iter(self._former_numbers))]
            self._latest.pop(number, None)
        return step

    def _with_states(self, rows: Transitions, previous: OwnStep | None) -> OwnStep:
        goes_on = previous is not None and previous.rows.leads_to(rows)
        state = previous.next_state if previous and goes_on else self._policy.first_state()
        return OwnStep(rows, state, self._policy.bind(Mode.BEST, rows.frame.masked)(rows.frame, state, None).state)


def checked(spec: StepSpec, masking: Masking, columns: Columns, rows: int | None) -> Transitions:
    """`rows` steps, or one without a leading axis, checked as an environment's are."""
    interface, size = spec.interface, rows or 1
    terminated, truncated = (read_flags(name, columns.get(name), size) for name in ("terminated", "truncated"))
    ended = terminated | truncated

    def read(prefix: str, live: np.ndarray | bool, default_mask: np.ndarray | None = None) -> Observation:
        observation = columns[prefix + "observation"]
        mask = masking.find(observation, columns.get(prefix + "action_mask"))
        frame = read_frame(interface, masking, observation, default_mask if mask is None else mask, rows)
        interface.check(frame, live)
        return frame

    frame = read("", True)
    # Nothing is chosen after an end, so there the mask may be left out.
    all_legal = np.broadcast_to(True, (rows, interface.actions.mask_width) if rows else interface.actions.mask_width)
    next_frame = read("next_", ~ended, all_legal if frame.masked and ended.all() else None)
    if frame.masked != next_frame.masked:
        raise ValueError("Expected both `action_mask` and `next_action_mask`, or neither.")
    action, reward = (columns[name] if rows else [columns[name]] for name in ("action", "reward"))
    action, reward = interface.actions.encode(action, size), as_rewards(reward, size).astype(np.float32)
    require_legal(interface, frame, action)
    extras = spec.extras.read(columns, rows)
    return Transitions(frame, action, reward, next_frame, terminated, ended, np.full(size, LOGGED_STREAM), extras)


def read_logged(spec: StepSpec, masking: Masking, data: object) -> list[Transitions]:
    """A dict of arrays as one part, or a Minari dataset as a part for each episode."""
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
    return parts


def tables(data: object, spec: StepSpec) -> Iterator[tuple[str, dict[str, Nest]]]:
    """The columns of a dict of arrays, or of each episode of a Minari dataset, with their place for errors."""
    for place, columns in [("", dict(data))] if isinstance(data, Mapping) else _minari_episodes(data, spec):
        for name in set(data.notes if isinstance(data, Collected) else ()) - spec.extras.leaves.keys():
            columns.pop(name, None)
        if isinstance(columns.get("extras"), Mapping):
            columns |= columns.pop("extras")
        yield place, columns


def read_frame(interface: Spec, masking: Masking, observation: Nest, mask: Nest, rows: int | None) -> Observation:
    mask = masking.find(observation, mask)
    if mask is not None and not interface.actions.sizes:
        raise ValueError(f"Action masks apply to discrete actions. Received: {interface.actions.space}.")
    return interface.frame(observation, mask if masking.wanted else None, rows)


def require_legal(interface: Spec, frame: Observation, action: np.ndarray) -> None:
    if frame.mask is not None and not (legal := interface.actions.allows(frame.mask, action)).all():
        raise BadValue("an action that its mask forbids", "1 marks a legal action.", int(legal.argmin()))


def read_flags(name: str, values: Nest, rows: int) -> np.ndarray:
    array = np.zeros(rows, bool) if values is None else np.ravel(values)
    if len(array) != rows:
        raise ValueError(f"Expected `{name}` to have {rows} values, one for each step. Received: {len(array)}.")
    if array.dtype.kind in "US" or (wrong := (array != 0) & (array != 1)).any():
        row = 0 if array.dtype.kind in "US" else int(wrong.argmax())
        raise BadValue(f"`{name}` = {array.tolist()[row]!r}", "Expected True or False.", row)
    return array.astype(bool)


def _minari_episodes(dataset: Any, spec: StepSpec) -> Iterator[tuple[str, dict[str, Nest]]]:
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
