"""The experience of one cycle, laid out by time and environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kerasrl.envs.interface import Frame, Interface


@dataclass(slots=True)
class Final:
    """The last frame of an episode, one row long, and the recurrent state that goes with it."""

    time: int
    column: int
    frame: Frame
    state: np.ndarray | None = None


@dataclass
class Transitions:
    """Steps as rows, oldest first. Rows with one `stream` come from one environment."""

    frame: Frame
    action: np.ndarray
    reward: np.ndarray
    next_frame: Frame
    terminated: np.ndarray
    ended: np.ndarray
    stream: np.ndarray

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: Any) -> "Transitions":
        parts: list[Any] = [[a[rows] for a in v] if isinstance(v, list) else v[rows] for v in vars(self).values()]
        return Transitions(*parts)


class Segment:
    """`length` steps of `width` environments.

    Step `t` acts on `frames[t]`. It leads to `frames[t + 1]` unless it `ended`, and then to an entry of
    `finals`. Steps that are not `valid` are padding. `states` are the recurrent states at `frames`.
    """

    def __init__(self, interface: Interface, length: int, width: int, masked: bool, state_size: int = 0) -> None:
        shape = self.shape = (length, width)
        self.frames = interface.zeros((length + 1, width), masked)
        self.action = np.zeros(shape + interface.actions.shape, interface.actions.dtype)
        self.reward = np.zeros(shape, np.float32)
        self.terminated = np.zeros(shape, bool)
        self.ended = np.zeros(shape, bool)
        self.valid = np.ones(shape, bool)
        self.states = np.zeros((length + 1, width, state_size), np.float32) if state_size else None
        self.finals: list[Final] = []
        # For unrolls: each action's log-probability, and the update count of the weights that chose it.
        self.log_prob, self.version = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
        # Which environment each column is.
        self.streams = np.arange(width)

    def __len__(self) -> int:
        """The number of environment steps."""
        return int(np.count_nonzero(self.valid))

    def end(self, final: Final, terminated: bool) -> None:
        self.ended[final.time, final.column] = True
        self.terminated[final.time, final.column] = terminated
        self.finals.append(final)

    def copy_column(self, column: int, source: "Segment", source_column: int, finals: list[Final]) -> None:
        for ours, theirs in zip(self._arrays(), source._arrays()):
            ours[:, column] = theirs[:, source_column]
        self.streams[column] = source.streams[source_column]
        self.finals += [Final(final.time, column, final.frame, final.state) for final in finals]

    def next_frames(self) -> Frame:
        """What each step led to."""
        following = [array[1:].copy() if self.finals else array[1:] for array in self.frames]
        for final in self.finals:
            for array, value in zip(following, final.frame):
                array[final.time, final.column] = value[0]
        return following

    def transitions(self) -> Transitions:
        length, width = self.shape
        rows = Transitions(
            [_rows(array[:-1]) for array in self.frames],
            _rows(self.action),
            self.reward.ravel(),
            [_rows(array) for array in self.next_frames()],
            self.terminated.ravel(),
            self.ended.ravel(),
            self.streams[None].repeat(length, axis=0).ravel(),
        )
        return rows if len(self) == length * width else rows[self.valid.ravel()]

    def _arrays(self) -> list[np.ndarray]:
        steps = [self.action, self.reward, self.terminated, self.ended, self.valid, self.log_prob, self.version]
        return [*self.frames, *steps, *([] if self.states is None else [self.states])]


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])
