"""Steps that were logged before, from a table or from arrays."""

import copy
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.experience.tables import Roles, read_table
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.observations import BadValue, ObservationLayout
from kerasrl.spaces.sets import padded_batch
from kerasrl.spaces.spec import Spec
from kerasrl.spaces.tables import Columns, Distinct, Labels, column_names

Steps = dict[str, Nest]
_D4RL_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "terminals": "terminated"}
_D4RL_NAMES |= {"timeouts": "truncated", "next_observations": "next_observation"}


class Collected(Steps):
    """What `collect` returns. `notes` names the columns that are for the user, and not to learn from."""

    notes: Collection[str] = ()
    observation_space: gymnasium.Space | None = None
    action_space: gymnasium.Space | None = None


class Dataset:
    """Past decisions, for `fit`, `evaluate`, `imitate` and `replay.extend`. `fit` leaves none of them in the agent.

    Example:

    ```python
    logs = kerasrl.Dataset.from_table(table, observation=["income", "segment"], action="offer", reward="margin")
    train, test = logs.split(0.3, seed=0)
    ```

    Args:
        steps: What `collect` returns, a Minari dataset, or arrays with a row for each step, episode after episode:
            `observation`, `action`, `reward`, `terminated`, and optionally `truncated`, `next_observation`,
            `action_mask`, `next_action_mask`, `propensity` and an agent's `extras`. D4RL's names work too.
        observation_space: For an agent that has none yet. By default it follows from the arrays.
        action_space: Likewise. Whole numbers are a Discrete, and others a Box from the lowest to the highest.

    Attributes:
        episodes (int): How many there are. `len` counts the steps.
    """

    def __init__(
        self,
        steps: object,
        *,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
    ) -> None:
        parts = [_arrays(_with_padded_sets(columns, observation_space)) for _, columns in column_sets(steps)]
        if not parts or (missing := {"observation", "action", "reward", "terminated"} - parts[0].keys()):
            lacking = f"They lack {sorted(missing)}" if parts else "There are none"
            raise ValueError(f"Expected logged steps. {lacking}. For a table of decisions, use `Dataset.from_table`.")
        self._steps: Steps = _mapped(lambda *arrays: np.concatenate(arrays), *parts)
        lengths = _mapped(len, self._steps)
        if not len(self) or lengths != _mapped(lambda _: len(self), self._steps):
            raise ValueError(
                f"Expected arrays with a row for each of one or more steps. Received the lengths {lengths}."
            )
        for name in ("terminated", "truncated"):
            self._steps[name] = read_flags(name, self._steps.get(name), len(self))
        self._times: np.ndarray | None = None
        self.observation_space, self.action_space = (
            _space_of(self._steps[name], name) if space is None else as_gymnasium(f"{name}_space", space)
            for name, given in (("observation", observation_space), ("action", action_space))
            for space in [getattr(steps, f"{name}_space", None) if given is None else given]
        )

    @classmethod
    def from_table(
        cls,
        table: object,
        *,
        observation: str | Sequence[str],
        action: str | Sequence[str],
        reward: str,
        episode: str | None = None,
        time: str | None = None,
        terminated: bool | str | None = None,
        propensity: str | None = None,
        action_mask: Sequence[str] | None = None,
        action_space: object = None,
    ) -> Self:
        """From a row for each decision, in any order. The arguments name columns.

        Args:
            table: From pandas, Polars or Arrow, or a dict of columns.
            observation: What was known when the decision was made: numbers, booleans or text, which may be missing.
            action: Numbers are a Box from the lowest to the highest, and anything else is a choice.
            reward: What the decision earned.
            episode: Whose rows belong together. Without it, each row is a whole episode.
            time: Orders an episode's rows.
            terminated: Whether nothing more could be earned after an episode's last row, or only its log stops there.
                True, False or a column.
            propensity: The chance that the logged action had, or for a Box its density.
            action_mask: A column for each action, which says whether it was allowed.
            action_space: A list of the choices, which may be numbers, or a Gymnasium space.
        """
        roles = Roles(observation, action, reward, episode, time, terminated, propensity, action_mask)
        made = cls.__new__(cls)
        fields = ("_steps", "observation_space", "action_space", "_times")
        vars(made).update(zip(fields, read_table(table, roles, action_space)))
        return made

    def __len__(self) -> int:
        return len(self._steps["reward"])

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self):,} steps, {self.episodes:,} episodes, {self.observation_space}, {self.action_space})"
        )

    @property
    def episodes(self) -> int:
        return int(self._starts().sum())

    def split(self, share: float, *, seed: int = 0, by: str | None = None) -> tuple[Self, Self]:
        """Two datasets of whole episodes, of which the second has this share.

        Args:
            seed: Draws the episodes.
            by: "time" holds out those that started last, in place of a random share.
        """
        share, starts = _checks.number(0, 1, above=True)("share", share), self._starts()
        if not 0 < (count := round(share * self.episodes)) < self.episodes:
            raise ValueError(f"A share of {share} of {self.episodes:,} episodes leaves one of the two parts empty.")
        if by is None:
            order = np.random.default_rng(_checks.integer(0)("seed", seed)).permutation(self.episodes)
        elif _checks.one_of("time")("by", by) and self._times is None and isinstance(self.observation_space, Columns):
            raise ValueError('`by="time"` needs the times of the rows. Pass `time` to `from_table`.')
        else:
            order = np.arange(self.episodes) if self._times is None else np.argsort(self._times[starts], kind="stable")
        held_out = np.isin(starts.cumsum() - 1, order[-count:])
        return self._rows(~held_out), self._rows(held_out)

    def steps_for(self, spec: Spec) -> Steps:
        """Its columns, in the spaces of an agent."""
        steps, ours = dict(self._steps), self.observation_space
        if isinstance(ours, Columns):
            steps["observation"] = _as_observations(steps["observation"], ours, spec.observations.space)
        elif (
            (table := spec.leaves[0].columns) is not None
            and table.labels
            and not isinstance(steps["observation"], dict)
        ):
            raise ValueError(f"The agent takes {table}, with labels. Make the dataset with `Dataset.from_table`.")
        if isinstance(labels := self.action_space, Labels):
            steps |= _as_actions(steps, labels, spec.actions.space)
        return steps

    def transitions_for(self, spec: Spec) -> Steps:
        """Likewise, where a step leads to the next row if no more is known. A log's last row then leads nowhere."""
        steps = self.steps_for(spec)
        if "next_observation" in steps:
            return steps
        index = np.arange(len(self))
        is_cut = ~steps["terminated"] & (steps["truncated"] | (index == len(self) - 1))
        if is_cut.all():
            raise ValueError(
                "No row has a next one or ends its episode, so none can be learned from. Check `terminated`."
            )
        following = np.minimum(index + ~steps["terminated"], len(self) - 1)[~is_cut]
        seen = {f"next_{name}": steps[name] for name in ("observation", "action_mask") if name in steps}
        steps["truncated"] = is_cut[np.minimum(index + 1, len(self) - 1)] & ~steps["terminated"]
        steps = _mapped(operator.itemgetter(~is_cut), steps) if is_cut.any() else steps
        return steps | _mapped(operator.itemgetter(following), seen)

    def _starts(self) -> np.ndarray:
        return np.append(True, (self._steps["terminated"] | self._steps["truncated"])[:-1])

    def _rows(self, rows: np.ndarray) -> Self:
        part = copy.copy(self)
        steps = _mapped(lambda array: array[rows], self._steps)
        vars(part).update(_steps=steps, _times=None if self._times is None else self._times[rows])
        return part


def column_sets(data: Any, extras: Collection[str] = ()) -> Iterator[tuple[str, Steps]]:
    """The columns of a dict or a table, or of each episode of a Minari dataset, with their place for errors."""
    if (names := column_names(data)) is not None:
        renamed = _D4RL_NAMES if "observations" in names else {}
        columns = {renamed.get(str(name), str(name)): data[name] for name in names}
        if isinstance(columns.get("extras"), Mapping):
            columns |= columns.pop("extras")
        # Without D4RL's notes, such as "infos/qpos".
        kept = {name: values for name, values in columns.items() if "/" not in name or not renamed}
        yield "", {name: _arrays(values) if hasattr(values, "to_numpy") else values for name, values in kept.items()}
        return
    if not hasattr(data, "iterate_episodes"):
        raise TypeError(f"Expected a Dataset, a dict of arrays or a Minari dataset. Received: {type(data).__name__}.")
    for episode in data.iterate_episodes():
        columns, infos = {"action": episode.actions, "reward": episode.rewards}, episode.infos or {}
        columns |= {"terminated": episode.terminations, "truncated": episode.truncations}
        # Infos may start with the one from `reset`.
        for name in (*extras, "propensity"):
            columns |= {name: infos[name][-len(episode.rewards) :]} if name in infos else {}
        for prefix, part in (("", slice(None, -1)), ("next_", slice(1, None))):
            columns[prefix + "observation"] = _mapped(operator.itemgetter(part), episode.observations)
            if infos.get("action_mask") is not None:
                columns[prefix + "action_mask"] = infos["action_mask"][part]
        yield f" of episode {episode.id}", columns


def read_flags(name: str, values: Nest, rows: int) -> np.ndarray:
    array = np.zeros(rows, bool) if values is None else np.ravel(values)
    if len(array) != rows:
        raise ValueError(f"Expected `{name}` to have {rows} values, one for each step. Received: {len(array)}.")
    if array.dtype.kind in "US" or (wrong := (array != 0) & (array != 1)).any():
        row = 0 if array.dtype.kind in "US" else int(wrong.argmax())
        raise BadValue(f"`{name}` = {array.tolist()[row]!r}", "Expected True or False.", row)
    return array.astype(bool)


def _with_padded_sets(columns: Steps, space: gymnasium.Space | None) -> Steps:
    if space is None or not (layout := ObservationLayout(as_gymnasium("observation_space", space))).sets:
        return columns
    seen = columns.keys() & {"observation", "next_observation"}
    return columns | {name: padded_batch(layout, columns[name]) for name in seen}


def _arrays(values: Any) -> Nest:
    """A table's column may have a vector in each cell."""
    if isinstance(values, Mapping):
        return {key: _arrays(part) for key, part in values.items() if part is not None}
    if isinstance(values, tuple):
        return tuple(map(_arrays, values))
    try:
        array = np.asarray(values)
        return np.stack(list(array)) if array.dtype == object and array.size and np.ndim(array.flat[0]) else array
    except ValueError as error:
        raise ValueError(f"Expected each column to have one shape in all rows. Received: {values!r:.200}.") from error


def _mapped(function: Callable[..., Any], *nests: Nest) -> Nest:
    if isinstance(first := nests[0], Mapping):
        return {key: _mapped(function, *(nest[key] for nest in nests)) for key in first}
    return tuple(_mapped(function, *parts) for parts in zip(*nests)) if isinstance(first, tuple) else function(*nests)


def _space_of(values: Nest, name: str) -> gymnasium.Space:
    if isinstance(values, Mapping):
        return spaces.Dict({key: _space_of(part, name) for key, part in values.items()})
    if isinstance(values, tuple):
        return spaces.Tuple(_space_of(part, name) for part in values)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"Expected `{name}` to hold numbers. For text and missing values, use `Dataset.from_table`.")
    if values.dtype.kind != "f" and values.ndim == 1:
        return spaces.Discrete(int(values.max()) - (start := min(int(values.min()), 0)) + 1, start=start)
    if name == "action":
        return spaces.Box(np.asarray(np.nanmin(values, axis=0), "f"), np.asarray(np.nanmax(values, axis=0), "f"))
    bounds = (0, 255, values.shape[1:], np.uint8) if values.dtype == np.uint8 else (-np.inf, np.inf, values.shape[1:])
    return spaces.Box(*bounds)


def _as_observations(vectors: np.ndarray, ours: Columns, theirs: gymnasium.Space) -> Nest:
    """An agent from a simulator takes the columns by its Dict's keys, or else in their order."""
    if isinstance(theirs, Columns):
        return theirs.recode(vectors, ours)
    if ours.labels:
        raise ValueError(
            f'The agent takes numbers, in {theirs}, and the column "{next(iter(ours.labels))}" holds labels. Give '
            "it the numbers that the agent's environment does."
        )
    if isinstance(theirs, spaces.Dict):
        return dict(zip(ours.names, vectors.T))
    return tuple(vectors.T) if isinstance(theirs, spaces.Tuple) else vectors


def _as_actions(steps: Steps, ours: Labels, theirs: gymnasium.Space) -> Steps:
    if not isinstance(theirs, Labels):
        if not (isinstance(theirs, spaces.Discrete) and ours == theirs):
            raise ValueError(
                f"The agent's actions are {theirs}, and the table's are {ours.labels}. Pass `action_space=[...]` to "
                "`from_table`, with a label for each of the agent's actions, in their order."
            )
        return {"action": steps["action"] + theirs.start}
    changed = {
        "action": np.asarray(theirs.labels, object)[theirs.positions("action", Distinct(ours.labels, steps["action"]))]
    }
    if "action_mask" in steps:
        allowed = dict(zip(ours.labels, steps["action_mask"].T))
        never = np.zeros(len(steps["action"]), bool)
        changed["action_mask"] = np.stack([allowed.get(label, never) for label in theirs.labels], axis=1)
    return changed
