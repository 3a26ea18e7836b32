"""Players' steps as a rollout of a fixed shape.

Players act at different rates, so they cannot have a column each. Their steps are laid end to end instead, one
player after another, and cut into columns. Where a player's steps stop short of its episode's end, the last one
counts as truncated, and so bootstraps.
"""

import numpy as np

from kerasrl.experience.segment import Final, Segment, StepSpec
from kerasrl.learning.memory import PlayerSteps


def packed_shape(shape: tuple[int, int], seats: int, sequence: int) -> tuple[int, int]:
    """`shape`, with room for each seat's steps to start a sequence of their own."""
    length, width = shape
    return length, width + -(-seats * (sequence - 1) // length)


def pack(spec: StepSpec, steps: PlayerSteps, shape: tuple[int, int], sequence: int) -> Segment:
    """A recurrent agent takes its stored state only where a `sequence` starts. For others that is 1."""
    length, width = shape
    order = np.argsort(steps.rows.stream, kind="stable")
    rows = steps.rows[order]
    counts = np.unique(rows.stream, return_counts=True)[1]
    starts = _starts(counts.tolist(), length, sequence)
    columns, times = np.divmod(np.arange(len(rows)) + np.repeat(starts - (counts.cumsum() - counts), counts), length)
    at, at_bottom = (times, columns), times == length - 1

    segment = Segment(spec, length, np.zeros(width, int), rows.frame.masked)
    segment.valid[:] = False
    segment.valid[at], segment.action[at], segment.reward[at] = True, rows.action, rows.reward
    segment.log_prob[at] = steps.log_prob[order]
    segment.frames.write(at, rows.frame)
    segment.frames.write((length, columns[at_bottom]), rows.next_frame.at(at_bottom))
    for name, column in segment.extras.items():
        column[at] = rows.extras[name]
    next_state = None if steps.next_state is None else steps.next_state[order]
    if segment.states is not None and steps.state is not None and next_state is not None:
        segment.states[at], segment.states[length, columns[at_bottom]] = steps.state[order], next_state[at_bottom]
        segment.resumes = np.zeros(shape, bool)
        segment.resumes[starts % length, starts // length] = True

    is_last = np.zeros(len(rows), bool)
    is_last[counts.cumsum() - 1] = True
    for row in np.flatnonzero(rows.ended | (is_last & ~at_bottom)).tolist():
        state = None if next_state is None else next_state[[row]]
        final = Final(int(times[row]), int(columns[row]), rows.next_frame.at([row]), state)
        segment.end(final, bool(rows.terminated[row]))
    return segment


def _starts(counts: list[int], length: int, sequence: int) -> np.ndarray:
    """Where each player's steps begin, counted down one column after another."""
    starts, position = [], 0
    for count in counts:
        column, time = divmod(position, length)
        starts.append(column * length + min(-(-time // sequence) * sequence, length))
        position = starts[-1] + count
    return np.array(starts)
