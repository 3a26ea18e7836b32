"""The one record of steps, and the ways to lay it out."""

import heapq
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kerasrl._types import Tensor
from kerasrl.spaces import observations
from kerasrl.spaces.observations import Index, Observation
from kerasrl.spaces.spec import Spec

# Logged data is stream 0, the streams of `observe` are negative, and environments and players are positive.
LOGGED_STREAM = 0
_streams_given, _lock = 0, threading.Lock()


def new_streams(count: int) -> np.ndarray:
    """Ids that no other environment has had, so that nothing stored earlier is taken to lead to them."""
    global _streams_given
    with _lock:
        _streams_given += count
        return np.arange(_streams_given - count + 1, _streams_given + 1, dtype=np.int32)


class Trajectory(NamedTuple):
    """Steps as `[time, stream]`, or as `[step]` with the oldest first. Arrays on the host, tensors in a compiled cycle.

    Attributes:
        next_observation: What the step led to, which at an episode's end is its final observation.
        ended: Whether the episode terminated or was truncated.
        valid: False for padding, and for a step that only reset its environment.
        stream: Which environment or player took the step.
        state, next_state: A recurrent policy's, at the two observations, or else None.
        log_prob: Of the action, where older weights than the learner's may have chosen it, or else None.
    """

    observation: Observation
    action: Tensor
    reward: Tensor
    next_observation: Observation
    terminated: Tensor
    ended: Tensor
    valid: Tensor
    stream: Tensor
    extras: Mapping[str, Tensor]
    state: Tensor = None
    next_state: Tensor = None
    log_prob: Tensor = None

    @classmethod
    def zeros(cls, spec: Spec, shape: tuple[int, ...], masked: bool, with_log_prob: bool = False) -> "Trajectory":
        def state() -> np.ndarray | None:
            return np.zeros((*shape, spec.state_size), np.float32) if spec.state_size else None

        return cls(
            observation=spec.zeros(shape, masked),
            action=np.zeros(shape + spec.actions.shape, spec.actions.dtype),
            reward=np.zeros(shape, np.float32),
            next_observation=spec.zeros(shape, masked),
            terminated=np.zeros(shape, bool),
            ended=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            stream=np.zeros(shape, np.int32),
            extras=spec.extras.zeros(shape),
            state=state(),
            next_state=state(),
            log_prob=np.zeros(shape, np.float32) if with_log_prob else None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.reward.shape)

    @property
    def arrays(self) -> list[Tensor]:
        """In the order in which `map` visits them."""
        found: list[Tensor] = []
        self.map(found.append)
        return found

    def map(self, function: Callable[[Tensor], Tensor]) -> "Trajectory":
        observation, action, reward, following, terminated, ended, valid, stream, extras, *others = self
        return Trajectory(
            observation.map(function),
            function(action),
            function(reward),
            following.map(function),
            function(terminated),
            function(ended),
            None if valid is None else function(valid),
            None if stream is None else function(stream),
            {name: function(array) for name, array in extras.items()},
            *[None if array is None else function(array) for array in others],
        )

    def at(self, index: Index) -> "Trajectory":
        return self.map(lambda array: array[index])

    def write(self, index: Index, source: "Trajectory") -> None:
        for array, values in zip(self.arrays, source.arrays, strict=True):
            array[index] = values

    def reshape(self, shape: tuple[int, ...]) -> "Trajectory":
        axes = self.reward.ndim
        return self if shape == self.shape else self.map(lambda array: array.reshape(shape + array.shape[axes:]))

    def steps(self) -> "Trajectory":
        """The valid ones, as `[step]`."""
        return self.reshape((self.valid.size,)) if self.valid.all() else self.at(self.valid)

    def starts(self) -> np.ndarray:
        """For one stream's `[step]`: where an episode begins."""
        return np.append(True, self.ended[:-1])

    def breaks(self) -> np.ndarray:
        """For `[step]`: where the next one does not go on from this one. That leaves out the last."""
        chained = observations.equal(self.next_observation.at(slice(-1)), self.observation.at(slice(1, None)))
        return self.ended[:-1] | ~chained | (self.stream[:-1] != self.stream[1:])


def concatenate(parts: Sequence[Trajectory]) -> Trajectory:
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(part.arrays for part in parts))
    return parts[0].map(lambda _: np.concatenate(observations.of_one_width(next(columns))))


def running_returns(trajectory: Trajectory, gamma: float, open_returns: dict[int, float]) -> np.ndarray:
    """At each valid step, the discounted sum of its episode's rewards so far.

    Args:
        open_returns: That sum for each stream whose episode has not ended. It is brought up to date.
    """
    # Column by column, since one stream may fill several in turn.
    columns = (trajectory.stream, trajectory.reward, trajectory.ended | ~trajectory.valid)
    returns = []
    for stream, reward, ends in zip(*(column.ravel("F").tolist() for column in columns)):
        returns.append(total := gamma * open_returns.pop(stream, 0.0) + reward)
        if total and not ends:
            open_returns[stream] = total
    return np.reshape(returns, trajectory.shape, order="F")[trajectory.valid]


def end_to_end(steps: Trajectory, sequence_length: int = 1) -> Trajectory:
    """`[step]` of streams that act at different rates, as one column: all of one stream, then all of the next.

    A step from which the next does not follow counts as truncated, and so bootstraps. Each stream starts at a
    multiple of `sequence_length`, where a recurrent agent takes up its stored state. The padding for that depends
    only on the number of streams, rounded up to a power of two, so that few shapes are compiled.
    """
    steps = steps.at(np.argsort(steps.stream, kind="stable"))
    steps.ended[:-1] = steps.breaks()
    steps.ended[-1] = True
    counts = np.unique(steps.stream, return_counts=True)[1]
    room = -(-counts // sequence_length) * sequence_length
    length = len(steps.reward) + ((1 << (len(counts) - 1).bit_length()) - 1) * (sequence_length - 1)
    positions = np.arange(len(steps.reward)) + np.repeat((room - counts).cumsum() - (room - counts), counts)
    # Padding repeats the step before it.
    source = np.searchsorted(positions, np.arange(-(-length // sequence_length) * sequence_length), "right") - 1
    column = steps.at(source[:, None])
    column.valid[:] = False
    column.valid[positions] = True
    return column


def unrolls(stream: np.ndarray, length: int, count: int) -> np.ndarray:
    """The first `count` runs of `length` steps of one stream to be complete, as `[time, run]` of positions."""
    order = np.argsort(stream, kind="stable")
    counts = np.unique(stream, return_counts=True)[1]
    ranks = np.arange(len(stream)) - np.repeat(counts.cumsum() - counts, counts)
    lasts = np.flatnonzero(ranks % length == length - 1)
    return order[lasts[np.argsort(order[lasts])][:count] + np.arange(1 - length, 1)[:, None]]


def shuffled_pass(steps: Trajectory, width: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Each of one stream's `[step]` once, as `[batch, width, length]` of positions, where -1 is padding.

    With a `length` above 1, a row holds whole episodes and goes on in the next batch. So can a recurrent state.
    """
    size = len(steps.reward)
    if length == 1:
        return np.pad(rng.permutation(size), (0, -size % width), constant_values=-1).reshape(-1, width, 1)
    episodes = np.split(np.arange(size), np.flatnonzero(steps.starts())[1:])
    shortest, placed = [(0, row) for row in range(width)], []
    for index in rng.permutation(len(episodes)):
        time, row = heapq.heappop(shortest)
        placed.append((row, time, episodes[index]))
        heapq.heappush(shortest, (time + len(episodes[index]), row))
    order = np.full((width, -(-max(shortest)[0] // length) * length), -1)
    for row, time, positions in placed:
        order[row, time : time + len(positions)] = positions
    return order.reshape(width, -1, length).swapaxes(0, 1)
