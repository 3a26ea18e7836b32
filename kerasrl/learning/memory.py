"""What stands between an agent's steps and its updates: a replay, or the latest rollout."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from kerasrl.experience.segment import Final, Segment, StepSpec, Transitions
from kerasrl.learning.updates import Report
from kerasrl.spaces.observations import Observation


class OwnStep(NamedTuple):
    """One step from a user's loop, with a recurrent policy's state before and after it."""

    rows: Transitions
    state: np.ndarray | None = None
    next_state: np.ndarray | None = None


class PlayerSteps(NamedTuple):
    """Steps of several players, in the order in which they became whole, with the states before and after each."""

    rows: Transitions
    log_prob: np.ndarray
    state: np.ndarray | None = None
    next_state: np.ndarray | None = None


class Memory(Protocol):
    """Takes steps, counts them on the clock, shows them to the normalisers, and turns them into updates."""

    def segment_shape(self, num_envs: int) -> tuple[int, int]:
        """The steps that a cycle gathers, as a length and a number of columns."""

    def trace(self, shape: tuple[int, int]) -> list[str] | None:
        """What `train_step` will log, or None if only running it can tell."""

    def learn(self, segment: Segment) -> Report | None:
        """Takes a cycle's steps, and runs the updates that they make due."""

    def trace_players(self, seats: int) -> list[str] | None:
        """As `trace`, for `learn_players`."""
        return self.trace(self.segment_shape(seats))

    def learn_players(self, steps: PlayerSteps, seats: int) -> Report | None:
        """As `learn`, for as many steps as a segment for so many seats has. It does not count episodes."""

    def observe(self, step: OwnStep) -> None:
        """Takes a single step."""

    def see_demonstrated(self, frame: Observation) -> None:
        """Adapts the normaliser to observations that are no steps of the agent's."""

    def has_updates_due(self) -> bool: ...

    def update(self) -> Report | None:
        """Runs the updates that single steps have made due."""

    def is_warming_up(self) -> bool:
        """Whether actions should still be random."""

    def is_empty(self) -> bool: ...

    def cut(self) -> None:
        """Forgets which episodes are open."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


def as_segment(spec: StepSpec, steps: list[OwnStep]) -> Segment:
    """One column of steps. Where the next does not follow from one, that one counts as truncated."""
    first = steps[0].rows
    segment = Segment(spec, len(steps), first.stream, first.frame.masked)
    for t, (rows, state, next_state) in enumerate(steps):
        segment.frames.write(t, rows.frame)
        segment.frames.write(t + 1, rows.next_frame)
        if segment.states is not None and state is not None:
            segment.states[t], segment.states[t + 1] = state, next_state
        segment.action[t], segment.reward[t] = rows.action, rows.reward
        for name, column in segment.extras.items():
            column[t] = rows.extras[name]
        if rows.ended[0] or (t + 1 < len(steps) and not rows.leads_to(steps[t + 1].rows)):
            segment.end(Final(t, 0, rows.next_frame, next_state), bool(rows.terminated[0]))
    return segment
