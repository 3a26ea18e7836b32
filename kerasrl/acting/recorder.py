"""Writes down a policy's steps as they happen, in streams that need not keep pace with each other."""

import math
from typing import Any

import numpy as np

from kerasrl.envs.pool import ALL, Ids, TimeStep
from kerasrl.experience.limits import require_rollout_memory
from kerasrl.experience.trajectory import Trajectory, new_streams, unrolls
from kerasrl.spaces.extras import CENTRAL, NEXT_CENTRAL
from kerasrl.spaces.observations import BadValue, Observation, aligned
from kerasrl.spaces.spec import Spec

_OPEN, _WHOLE, _TAKEN = range(3)
# Short cycles share their arrays, so that making them takes no time.
_FEWEST_ROWS = 256


class Recorder:
    """A step gets its row when its action is chosen, and is whole once its stream's next observation has come.

    Rows are written once, so what `take` returns may share their memory.

    Args:
        in_unrolls: Whether each column that it gives is the next steps of whichever stream has enough of them.

    Attributes:
        shape: Of what `take` gives: `[time, stream]`, or `[step]` where the streams act at different rates.
        updates: How many the acting weights have had. `updates_taken` is its mean over the last unrolls taken.
        calls, rows: How often it was given actions for unrolls, and how many.
    """

    def __init__(self, spec: Spec, streams: int, masked: bool, shape: tuple[int, ...], in_unrolls: bool) -> None:
        self._spec, self._masked, self._in_unrolls, self.shape = spec, masked, in_unrolls, shape
        self._steps = Trajectory.zeros(spec, (0,), masked, in_unrolls)
        self._status, self._updates, self._end = np.zeros(0, np.int8), np.zeros(0, np.int64), 0
        self._everyone, self._ids = np.arange(streams, dtype=np.int32), new_streams(streams)
        # For each stream, the row of its open step or -1, and how many whole steps wait.
        self._open, self._counts = np.full(streams, -1), np.zeros(streams, int)
        self._whole = self.updates = self.calls = self.rows = 0
        self.updates_taken = 0.0

    def begin(self, step: TimeStep, action: np.ndarray, log_prob: np.ndarray | None, state: np.ndarray | None) -> None:
        """Takes the action for each row of `step`."""
        if self._end + len(action) > len(self._status):
            self._make_room(len(action))
        steps, rows = self._steps, slice(self._end, self._end + len(action))
        self._write("observation", rows, step.observation, step.ids)
        steps.action[rows], steps.stream[rows], self._end = action, self._everyone[step.ids], rows.stop
        if steps.state is not None:
            steps.state[rows] = state
        if self._in_unrolls:
            steps.log_prob[rows], self._updates[rows] = log_prob, self.updates
            self.calls, self.rows = self.calls + 1, self.rows + len(action)
        if self._spec.central is not None:
            steps.extras[CENTRAL][rows] = step.central
        if step.ids is ALL:
            self._latest = rows
        else:
            self._open[step.ids] = np.arange(rows.start, rows.stop)

    def complete(self, step: TimeStep, state: np.ndarray | None) -> None:
        """Takes what followed from those actions. `state` has a row for every stream."""
        rows: Ids
        if step.ids is ALL:
            rows = self._latest
        else:
            # A player's first turn follows no action.
            if not (acted := self._open[step.ids] >= 0).all():
                step = step.select(np.flatnonzero(acted))
            rows, self._open[step.ids] = self._open[step.ids], -1
        steps = self._steps
        self._write("next_observation", rows, step.observation, step.ids)
        steps.reward[rows] = step.reward
        if step.valid is not None:
            steps.valid[rows] = step.valid
        if steps.next_state is not None and state is not None:
            steps.next_state[rows] = state[step.ids]
        for end in step.ends:
            row = rows.start + end.row if isinstance(rows, slice) else int(rows[end.row])
            self._write("next_observation", slice(row, row + 1), end.observation, step.ids, end.row)
            steps.ended[row], steps.terminated[row] = True, end.terminated
        if steps.extras:
            self._write_extras(step, np.r_[rows])
        self._status[rows] = _WHOLE
        self._whole += len(step.reward)
        if self._in_unrolls:
            self._counts[step.ids] += 1

    def cut(self) -> None:
        """The environments start anew. So each stream's last whole step counts as truncated."""
        self._status[self._open[self._open >= 0]], self._open[:] = _TAKEN, -1
        newest_first = np.flatnonzero(self._status == _WHOLE)[::-1]
        self._steps.ended[newest_first[np.unique(self._steps.stream[newest_first], return_index=True)[1]]] = True
        self._ids = new_streams(len(self._ids))

    def is_full(self) -> bool:
        if self._in_unrolls:
            return bool((self._counts // self.shape[0]).sum() >= self.shape[1])
        return self._whole >= math.prod(self.shape)

    def take(self) -> Trajectory:
        """The oldest of the whole steps."""
        rows, size = np.flatnonzero(self._status == _WHOLE), math.prod(self.shape)
        index: Ids = rows[:size]
        if self._in_unrolls:
            index = rows[unrolls(self._steps.stream[rows], *self.shape)]
            np.subtract.at(self._counts, self._steps.stream[index[0]], self.shape[0])
            self.updates_taken = float(self._updates[index].mean())
        elif rows[size - 1] - rows[0] == size - 1:
            index = slice(rows[0], rows[0] + size)
        self._status[index] = _TAKEN
        self._whole -= size
        taken = self._steps.at(index)
        return taken._replace(stream=self._ids[taken.stream]).reshape(self.shape)

    def example(self) -> Trajectory:
        """Zeros like what `take` gives."""
        require_rollout_memory(self._spec, math.prod(self.shape))
        steps = Trajectory.zeros(self._spec, self.shape, self._masked, self._in_unrolls)
        steps.stream.flat = self._ids
        return steps

    def _write(self, field: str, rows: Ids, observation: Observation, ids: Ids, first: int = 0) -> None:
        """The arrays grow for a larger set than they have slots for. `first` is its first row in the step."""
        held = getattr(self._steps, field)
        if self._spec.sets:
            try:
                self._spec.check_sizes(observation)
            except BadValue as error:
                error.row = int(self._everyone[ids][first + error.row])
                raise
            held, observation = aligned(held, observation if self._masked else Observation(observation.leaves))
            self._steps = self._steps._replace(**dict[str, Any]({field: held}))
        held.write(rows, observation)

    def _write_extras(self, step: TimeStep, rows: np.ndarray) -> None:
        columns, finals = self._steps.extras, {end.row: end.info for end in step.ends}
        for row in step.valid_rows():
            info = (finals[row] if row in finals else step.info(row)) or {}
            if self._spec.central is not None:
                # After a termination it counts for nothing.
                before = columns[CENTRAL][rows[row]]
                info = {
                    **info,
                    CENTRAL: before,
                    NEXT_CENTRAL: before if step.central[row] is None else step.central[row],
                }
            try:
                for name, value in self._spec.extras.read(info).items():
                    columns[name][rows[row]] = value[0]
            except BadValue as error:
                error.row = int(self._everyone[step.ids][row])
                raise

    def _make_room(self, more: int) -> None:
        """New arrays, with the steps that have not been taken."""
        kept, size = np.flatnonzero(self._status[: self._end] != _TAKEN), math.prod(self.shape)
        capacity = max(2 * len(kept) + more, size * -(-_FEWEST_ROWS // size))
        steps = Trajectory.zeros(self._spec, (capacity,), self._masked, self._in_unrolls)
        status, updates = np.full(capacity, _OPEN, np.int8), np.zeros(capacity, np.int64)
        if len(kept):
            steps = steps._replace(
                observation=aligned(steps.observation, self._steps.observation)[0],
                next_observation=aligned(steps.next_observation, self._steps.next_observation)[0],
            )
            steps.write(slice(len(kept)), self._steps.at(kept))
            status[: len(kept)], updates[: len(kept)] = self._status[kept], self._updates[kept]
            self._open = np.where(self._open >= 0, np.searchsorted(kept, self._open), -1)
        self._steps, self._status, self._updates, self._end = steps, status, updates, len(kept)
