"""The observations of a replay, each stored once.

Every step has a slot in a ring, and `link` says where its next observation is: in a later step's slot,
or, at an episode's end and at an environment's newest step, in a *spare* row. A *reference* is a slot,
or `~row` for a spare row. Links point forward in time, so the ring never overwrites what one needs.

Of a stack of images, a slot holds only the oldest; the others are found along the links. A step whose
next stack is not its own, shifted by one, keeps its whole observation in a spare row too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The arrays of a frame. The store treats them all alike.
Arrays = Sequence[np.ndarray]
_MAX_STACK = 16


@dataclass(frozen=True)
class Stacking:
    """Images of `channels` channels, stacked on an observation's first or last axis."""

    last: bool
    channels: int

    def view(self, batch: np.ndarray) -> np.ndarray:
        """`batch` as `[rows, images, ...]`, sharing its memory."""
        batch = np.moveaxis(batch, -1, 1) if self.last else batch
        return batch.reshape(len(batch), batch.shape[1] // self.channels, self.channels, *batch.shape[2:])

    def shifts(self, batch: np.ndarray, following: np.ndarray) -> np.ndarray:
        return rows_equal(self.view(batch)[:, 1:], self.view(following)[:, :-1])


def find_stacking(batch: np.ndarray, following: np.ndarray) -> Stacking | None:
    """How these observations are stacked, if they are. A wrong guess costs memory, never correctness."""
    if batch.ndim < 4:
        return None
    for stacking in (Stacking(last, channels) for channels in (1, 3, 4) for last in (False, True)):
        size = batch.shape[-1 if stacking.last else 1]
        fits = size % stacking.channels == 0 and 2 * stacking.channels <= size <= _MAX_STACK
        if fits and size < max(batch.shape[1:]) and stacking.shifts(batch, following).mean() >= 0.5:
            return stacking
    return None


def rows_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second).all(axis=tuple(range(1, first.ndim)))


class FrameStore:
    def __init__(self, capacity: int, example: Arrays, stackings: list[Stacking | None]) -> None:
        self.stackings = stackings
        self.stacked = any(stackings)
        # The operating system backs `np.zeros` with memory only as it is written.
        self.slots = [np.zeros((capacity, *a.shape[1:]), a.dtype) for a in slot_parts(example, stackings)]
        self.link = np.zeros(capacity, np.int32)
        self.whole = np.zeros(capacity if self.stacked else 0, np.int32)
        self.spare = [np.zeros((0, *array.shape[1:]), array.dtype) for array in example]
        self.spare_used = 0
        self._free: list[int] = []

    def write(self, slots: np.ndarray, frame: Arrays, following: Arrays) -> None:
        for array, part in zip(self.slots, slot_parts(frame, self.stackings)):
            array[slots] = part
        if self.stacked:
            shifts = [s.shifts(a, b) for s, a, b in zip(self.stackings, frame, following) if s]
            irregular = ~np.all(shifts, axis=0)
            self.whole[slots] = 0
            self.whole[slots[irregular]] = self.keep([array[irregular] for array in frame])

    def keep(self, frame: Arrays) -> np.ndarray:
        """Puts whole frames in spare rows, and returns their references."""
        count = len(frame[0])
        if (lacking := count - len(self._free)) > 0:
            self.reserve(self.spare_used + lacking)
            self._free += range(self.spare_used, self.spare_used + lacking)
            self.spare_used += lacking
        first = len(self._free) - count
        rows = np.array(self._free[first:], np.int32)
        del self._free[first:]
        for array, value in zip(self.spare, frame):
            array[rows] = value
        return ~rows

    def reserve(self, rows: int) -> None:
        for index, old in enumerate(self.spare):
            if rows > len(old):
                self.spare[index] = np.zeros((2 * rows, *old.shape[1:]), old.dtype)
                self.spare[index][: self.spare_used] = old[: self.spare_used]

    def relink(self, slot: int, following: int) -> None:
        """Frees the spare row that a stream's newest step led to, now that a slot holds its frame."""
        self._free.append(~self.link.item(slot))
        self.link[slot] = following

    def evict(self, slots: np.ndarray) -> None:
        for references in (self.link, self.whole) if self.stacked else (self.link,):
            self._free += [~reference for reference in references[slots].tolist() if reference < 0]

    def find_free_rows(self, size: int) -> None:
        """Rebuilds the list of unused spare rows from the first `size` slots."""
        references = np.concatenate([self.link[:size], self.whole[:size]])
        self._free = np.setdiff1d(np.arange(self.spare_used), ~references[references < 0]).tolist()

    def read(self, references: np.ndarray) -> Arrays:
        spared = (references < 0).nonzero()[0]
        frame = []
        for slots, spare, stacking in zip(self.slots, self.spare, self.stackings):
            if stacking:
                frame.append(self._read_stacks(references, slots, spare, stacking))
                continue
            batch = slots.take(references, axis=0, mode="clip")
            if len(spared):
                batch[spared] = spare[~references[spared]]
            frame.append(batch)
        return frame

    def _read_stacks(self, at: np.ndarray, slots: np.ndarray, spare: np.ndarray, stacking: Stacking) -> np.ndarray:
        batch = np.empty((len(at), *spare.shape[1:]), spare.dtype)
        images, rows = stacking.view(batch), np.arange(len(at))
        depth = images.shape[1]
        for image in range(depth):
            whole = self.whole.take(at, mode="clip")
            at = np.where((at >= 0) & (whole < 0), whole, at)
            if (spared := at < 0).any():
                images[rows[spared], image:] = stacking.view(spare[~at[spared]])[:, : depth - image]
                rows, at = rows[~spared], at[~spared]
            images[rows, image] = slots[at]
            at = self.link[at]
        return batch


def slot_parts(frame: Arrays, stackings: list[Stacking | None]) -> Arrays:
    """What slots hold of each array of a frame."""
    return [stacking.view(array)[:, 0] if stacking else array for array, stacking in zip(frame, stackings)]
