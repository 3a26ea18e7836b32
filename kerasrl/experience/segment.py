"""The experience of one cycle, laid out by time and stream.

A *stream* is one sequence of decisions: an environment, or a source of the user's own steps.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np

from kerasrl.experience.frames import frames_equal
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec

# Logged data is stream 0, the streams of `observe` are negative, and environments are positive.
LOGGED_STREAM = 0
_environment_streams = itertools.count(1)


def new_streams(count: int) -> np.ndarray:
    """Identities that no other environment has had, so that nothing stored earlier is taken to lead to them."""
    return np.array([next(_environment_streams) for _ in range(count)])


@dataclass(frozen=True)
class StepSpec:
    """What a step of a built agent holds.

    Attributes:
        state_size: The numbers in a recurrent policy's state, or 0.
    """

    interface: Spec
    extras: Extras
    state_size: int = 0


@dataclass(slots=True)
class Final:
    """The last frame of an episode, one row long, and the recurrent state that goes with it."""

    time: int
    column: int
    frame: Observation
    state: np.ndarray | None = None


@dataclass
class Transitions:
    """Steps as rows, oldest first."""

    frame: Observation
    action: np.ndarray
    reward: np.ndarray
    next_frame: Observation
    terminated: np.ndarray
    ended: np.ndarray
    stream: np.ndarray
    extras: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.reward)

    def leads_to(self, later: "Transitions") -> bool:
        """Whether one single step goes on from this one."""
        chained = self.stream[0] == later.stream[0] and frames_equal(self.next_frame, later.frame)[0]
        return bool(chained and not self.ended[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "Transitions":
        return Transitions(
            frame=self.frame.at(rows),
            action=self.action[rows],
            reward=self.reward[rows],
            next_frame=self.next_frame.at(rows),
            terminated=self.terminated[rows],
            ended=self.ended[rows],
            stream=self.stream[rows],
            extras={name: array[rows] for name, array in self.extras.items()},
        )


class Segment:
    """`length` steps in each of several columns. `streams` says whose steps each column holds.

    Step `t` acts on `frames[t]`. It leads to `frames[t + 1]` unless it `ended`, and then to an entry of
    `finals`. Steps that are not `valid` are padding. `states` are the recurrent states at `frames`.
    """

    def __init__(self, spec: StepSpec, length: int, streams: np.ndarray, masked: bool) -> None:
        actions, width = spec.interface.actions, len(streams)
        shape = self.shape = (length, width)
        self.streams = streams
        self.frames = spec.interface.zeros((length + 1, width), masked)
        self.action = np.zeros(shape + actions.shape, actions.dtype)
        self.reward = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)
        self.valid = np.ones(shape, bool)
        self.extras = spec.extras.zeros(shape)
        self.states = np.zeros((length + 1, width, spec.state_size), np.float32) if spec.state_size else None
        self.finals: list[Final] = []
        # Where a column goes on with another stream, from the state that is stored there. None if none does.
        self.resumes: np.ndarray | None = None
        # For unrolls: each action's log-probability, and the update count of the weights that chose it.
        self.log_prob, self.version = np.zeros(shape, np.float32), np.zeros(shape, np.int64)

    def __len__(self) -> int:
        """The number of environment steps."""
        return int(np.count_nonzero(self.valid))

    def end(self, final: Final, terminated: bool) -> None:
        self.ended[final.time, final.column] = True
        self.terminated[final.time, final.column] = terminated
        self.finals.append(final)

    def copy_column(self, column: int, source: "Segment", source_column: int, finals: list[Final]) -> None:
        for ours, theirs in zip(self.arrays(), source.arrays()):
            ours[:, column] = theirs[:, source_column]
        self.streams[column] = source.streams[source_column]
        self.finals += [Final(final.time, column, final.frame, final.state) for final in finals]

    def next_frames(self) -> Observation:
        """What each step led to."""
        following = self.frames.at(slice(1, None))
        if self.finals:
            following = following.copy()
        for final in self.finals:
            following.write((final.time, slice(final.column, final.column + 1)), final.frame)
        return following

    def transitions(self) -> Transitions:
        length, width = self.shape
        rows = Transitions(
            frame=self.frames.map(lambda array: _rows(array[:-1])),
            action=_rows(self.action),
            reward=self.reward.ravel(),
            next_frame=self.next_frames().map(_rows),
            terminated=self.terminated.ravel(),
            ended=self.ended.ravel(),
            stream=self.streams[None].repeat(length, axis=0).ravel(),
            extras={name: _rows(array) for name, array in self.extras.items()},
        )
        return rows if len(self) == length * width else rows[self.valid.ravel()]

    def arrays(self) -> list[np.ndarray]:
        steps = [self.action, self.reward, self.terminated, self.ended, self.valid, self.log_prob, self.version]
        return [*self.frames.arrays, *steps, *self.extras.values(), *([] if self.states is None else [self.states])]


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])
