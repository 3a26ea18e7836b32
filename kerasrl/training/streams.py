"""Experience that the user brings: single steps from a loop of their own, and logged data."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasrl.envs.interface import Interface, as_rewards
from kerasrl.envs.observations import BadValue
from kerasrl.envs.spaces import as_gymnasium
from kerasrl.memory.frames import frames_equal
from kerasrl.memory.segment import Final, Segment, Transitions
from kerasrl.training import acting, diagnosis, queries
from kerasrl.training.cycles import count_steps
from kerasrl.training.updates import Report

_REQUIRED = ("observation", "action", "reward", "next_observation", "terminated")
_OPTIONAL = ("truncated", "action_mask", "next_action_mask")


def checked(agent: keras.Model, columns: Mapping[str, Any], rows: int | None) -> Transitions:
    """`rows` steps, or one without a leading axis, checked as an environment's are."""
    interface, size = agent._interface, rows or 1
    terminated, truncated = (_flags(name, columns.get(name), size) for name in ("terminated", "truncated"))
    ended = terminated | truncated
    frames: list[list[np.ndarray]] = []
    for prefix, live in (("", True), ("next_", ~ended)):
        observation, mask = columns[prefix + "observation"], columns.get(prefix + "action_mask")
        if mask is None and agent._mask_in_observation():
            mask = interface.observations.flatten(observation)[interface.mask_leaf]
        if mask is None and prefix and len(frames[0]) > len(interface.leaves) and ended.all():
            mask = np.ones(frames[0][-1].shape[rows is None :], bool)
        if mask is not None and not interface.actions.discrete:
            raise ValueError(f"Action masks apply to discrete actions. Received: {interface.actions.space}.")
        frames.append(interface.frame(observation, mask if agent.use_action_mask else None, rows))
        interface.check(frames[-1], live)
    if len(frames[0]) != len(frames[1]):
        raise ValueError("Expected both `action_mask` and `next_action_mask`, or neither.")
    action, reward = (columns[name] if rows else [columns[name]] for name in ("action", "reward"))
    action, reward = interface.actions.encode(action, size), as_rewards(reward, size).astype(np.float32)
    if len(frames[0]) > len(interface.leaves):
        legal = np.take_along_axis(frames[0][-1], action.reshape(size, -1) + interface.actions.offsets, 1).all(axis=1)
        if not legal.all():
            raise BadValue("an action that its mask forbids", "1 marks a legal action.", int(legal.argmin()))
    return Transitions(frames[0], action, reward, frames[1], terminated, ended, np.zeros(size, int))


def extend(agent: keras.Model, data: Any) -> None:
    """Adds logged steps to an off-policy agent's replay, all of them or none."""
    if hasattr(data, "iterate_episodes"):
        declared = (as_gymnasium(name, getattr(data, name)) for name in ("observation_space", "action_space"))
        agent._meet(Interface(*declared), "the dataset")
    agent._require_built()
    parts = []
    for place, columns in [("", data)] if isinstance(data, Mapping) else _minari_episodes(data):
        if (missing := set(_REQUIRED) - columns.keys()) or columns.keys() - {*_REQUIRED, *_OPTIONAL}:
            problem = f"lack {sorted(missing)}" if missing else f"have the keys {list(columns)}"
            raise ValueError(f"Expected the keys {_REQUIRED}, and optionally {_OPTIONAL}. The transitions {problem}.")
        try:
            if rows := len(columns["reward"]):
                parts.append(checked(agent, columns, rows))
        except BadValue as error:
            raise ValueError(f"Row {error.row}{place} has {error.what}. Nothing was stored. {error.fix}") from error
    if (total := sum(map(len, parts))) > agent.replay.capacity:
        raise ValueError(
            f"{total:,} steps do not fit a replay of capacity {agent.replay.capacity:,}, so the oldest would be lost. "
            f"Pass `replay=kerasrl.ReplayBuffer({total})` to the agent."
        )
    for part in parts:
        agent._adopt_masks(len(part.frame) > len(agent._interface.leaves))
        diagnosis.warn_of_large_values(agent, part.frame, part.reward)
        if agent._reward_scaler is not None:
            broken = part.ended | np.append(~frames_equal(part[:-1].next_frame, part[1:].frame), True)
            agent._reward_scaler.update_from(part.reward, broken, agent.gamma)
        agent._store(part, consecutive=False)


class Streams:
    """What `observe` has been told since the last `update`."""

    def __init__(self, agent: keras.Model) -> None:
        self._agent = agent
        self._names: dict[Any, int] = {}
        # On-policy: each stream's waiting steps with their recurrent states, and its latest step.
        self._waiting: list[tuple[Transitions, Any, Any]] = []
        self._latest: dict[int, tuple[Transitions, Any]] = {}

    def observe(self, columns: Mapping[str, Any], stream: Any) -> None:
        agent = self._agent
        step = checked(agent, columns, None)
        agent._adopt_masks(len(step.frame) > len(agent._interface.leaves))
        step.frame, step.next_frame = ([array.copy() for array in frame] for frame in (step.frame, step.next_frame))
        # Negative, so that no stream is taken for one of `fit`'s environments.
        step.stream[0] = number = self._names.setdefault(stream, -1 - len(self._names))
        count_steps(agent, self._segment([(step, None, None)]))
        if agent._replay() is not None:
            agent._store(step, consecutive=False)
            agent._owe_updates(1)
            return
        state = after = None
        if agent._state_size:
            previous, state = self._latest.get(number, (None, None))
            if previous is None or not _follows(previous, step):
                state = np.zeros((1, agent._state_size), np.float32)
            after = acting.bind(agent, "mode", bool(agent._state.masked))(*step.frame, state)[1]
            self._latest[number] = step, after
        if not agent._interface.actions.discrete:
            step.action = queries.unclipped(agent, step.frame, step.action)
        self._waiting.append((step, state, after))

    def update(self) -> dict[str, float]:
        report = self._run_due()
        if report is None:
            return {}
        if report.diverged:
            raise FloatingPointError(diagnosis.explain_divergence(self._agent))
        if report.metrics:
            self._agent.reset_metrics()
        return report.means()

    def _run_due(self) -> Report | None:
        agent = self._agent
        if agent._replay() is not None:
            return agent._run_due_updates(1)
        total, size = None, agent.rollout_steps
        while len(self._waiting) >= size:
            steps, self._waiting = self._waiting[:size], self._waiting[size:]
            report = agent._learn(self._segment(sorted(steps, key=lambda entry: entry[0].stream[0])))
            total = report if total is None else total + report
        return total

    def _segment(self, entries: list[tuple[Transitions, Any, Any]]) -> Segment:
        """One column of steps. Where the next does not follow from one, that one counts as truncated."""
        agent = self._agent
        segment = Segment(agent._interface, len(entries), 1, bool(agent._state.masked), agent._state_size)
        segment.streams[0] = entries[0][0].stream[0]
        for t, (step, state, after) in enumerate(entries):
            for array, value, following in zip(segment.frames, step.frame, step.next_frame):
                array[t], array[t + 1] = value, following
            if segment.states is not None and state is not None:
                segment.states[t], segment.states[t + 1] = state, after
            segment.action[t], segment.reward[t] = step.action, step.reward
            if step.ended[0] or (t + 1 < len(entries) and not _follows(step, entries[t + 1][0])):
                segment.end(Final(t, 0, step.next_frame, after), bool(step.terminated[0]))
        return segment


def _follows(first: Transitions, second: Transitions) -> bool:
    chained = first.stream[0] == second.stream[0] and frames_equal(first.next_frame, second.frame)[0]
    return bool(chained and not first.ended[0])


def _flags(name: str, values: Any, rows: int) -> np.ndarray:
    array = np.zeros(rows, bool) if values is None else np.ravel(values)
    if len(array) != rows:
        raise ValueError(f"Expected `{name}` to have {rows} values, one for each reward. Received: {len(array)}.")
    if array.dtype.kind in "US" or (wrong := (array != 0) & (array != 1)).any():
        row = 0 if array.dtype.kind in "US" else int(wrong.argmax())
        raise BadValue(f"`{name}` = {array.tolist()[row]!r}", "Expected True or False.", row)
    return array.astype(bool)


def _minari_episodes(dataset: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(f"Expected a dict of arrays or a Minari dataset. Received: {type(dataset).__name__}.")
    for episode in dataset.iterate_episodes():
        columns = {"action": episode.actions, "reward": episode.rewards}
        columns |= {"terminated": episode.terminations, "truncated": episode.truncations}
        masks = (episode.infos or {}).get("action_mask")
        for prefix, part in (("", slice(None, -1)), ("next_", slice(1, None))):
            columns[prefix + "observation"] = keras.tree.map_structure(
                lambda a, part=part: a[part], episode.observations
            )
            if masks is not None:
                columns[prefix + "action_mask"] = masks[part]
        yield f" of episode {episode.id}", columns
