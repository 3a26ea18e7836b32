"""The steps of a replay: a ring of slots, linked in each stream's order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import NotRequired, Protocol, TypedDict

import numpy as np

from kerasrl._types import Batch
from kerasrl.experience.episodes import Episodes
from kerasrl.experience.frames import FrameStore, Stacking, find_stacking, frames_equal, slot_parts
from kerasrl.experience.limits import require_memory
from kerasrl.experience.segment import LOGGED_STREAM, Transitions
from kerasrl.spaces.extras import Extras
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec

# Linking takes Python objects for each row, so many rows are added in parts.
_ROWS_AT_ONCE = 1 << 14


class StoreHeader(TypedDict):
    """What a file needs besides the arrays."""

    capacity: int
    added: int
    open: list[tuple[int, int]]
    spare_used: int
    stackings: list[tuple[bool, int] | None]
    extras: NotRequired[dict[str, str]]
    highest_priority: NotRequired[float]


class Mirror(Protocol):
    """A copy of a store on a device, which may be `ahead` of it by some steps."""

    ahead: int

    def take_newest(self, added: int) -> Transitions: ...


class Store:
    """Holds the latest `capacity` steps. It takes its memory with the first one.

    Attributes:
        mirror: While a compiled loop runs, its copy of the steps.
    """

    def __init__(self, capacity: int, interface: Spec, extras: Extras) -> None:
        self.capacity, self.interface, self.extras = capacity, interface, extras
        example = interface.zeros((1,), masked=False).arrays
        # The best case, since only real steps show whether images are stacked.
        self._require_memory(example, [find_stacking(array, array) for array in example])
        if capacity >= 2**30:
            raise ValueError(f"Expected a `capacity` below {2**30:,}. Received: {capacity:,}.")
        self.mirror: Mirror | None = None
        self.clear()

    @property
    def added(self) -> int:
        """How many steps it has ever taken."""
        return self._added if self.mirror is None else self._added + self.mirror.ahead

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def clear(self) -> None:
        self._added, self._allocated = 0, False
        # For each stream whose episode is open, the serial number of its newest step.
        self._open: dict[int, int] = {}
        # Made when it is first asked for, since most agents never do.
        self._episodes: Episodes | None = None

    def cut(self) -> None:
        """Ends every open episode, so that no later step is taken to follow one of theirs."""
        self._open = {}

    def add(self, rows: Transitions, consecutive: bool = True) -> None:
        """Stores steps. Unless they are known to be `consecutive`, only those that chain up are linked."""
        self.drop_mirror()
        self._add(rows, consecutive)

    def drop_mirror(self) -> None:
        self._catch_up()
        self.mirror = None

    def contents(self) -> tuple[Transitions, np.ndarray]:
        """Every step in the order of the slots, and the slot that follows each, or -1."""
        slots = np.arange(len(self))
        link = self.frames.link[slots]
        rows = Transitions(
            frame=self.read(slots),
            action=self._action[slots],
            reward=self._reward[slots],
            next_frame=self.read(link),
            terminated=self._terminated[slots],
            ended=link < 0,
            stream=np.full(len(slots), LOGGED_STREAM),
            extras={name: column[slots] for name, column in self._extras.items()},
        )
        return rows, np.maximum(link, -1)

    def gather(self, index: np.ndarray, gamma: float, n_step: int) -> Batch:
        """The windows of up to `n_step` steps that start at these slots."""
        self._catch_up()
        link, last = self.frames.link, index
        reward, discount = self._reward[index], np.full(len(index), gamma, np.float32)
        for _ in range(n_step - 1):
            following = link[last]
            goes_on = following >= 0
            last = np.where(goes_on, following, last)
            reward += goes_on * discount * self._reward[last]
            discount[goes_on] *= gamma
        discount[self._terminated[last]] = 0
        batch = {"index": index, "action": self._action.take(index, axis=0), "reward": reward, "discount": discount}
        batch["weight"] = np.ones(len(index), np.float32)
        for name, column in self._extras.items():
            batch[name] = column.take(index, axis=0)
        for prefix, references in (("", index), ("next_", link[last])):
            frame = self.read(references)
            batch[prefix + "observation"] = self.interface.observations.nest(frame.leaves)
            if frame.mask is not None:
                batch[prefix + "action_mask"] = frame.mask
        return batch

    def read(self, references: np.ndarray) -> Observation:
        """The frames at these slots, or at what `following` gave."""
        return self.interface.from_arrays(self.frames.read(references))

    def following(self, references: np.ndarray) -> np.ndarray:
        """Where each step's next frame is. Below 0 no step follows, and such a reference leads to itself."""
        return np.where(references >= 0, self.frames.link.take(references, mode="clip"), references)

    def extra(self, name: str, slots: np.ndarray) -> np.ndarray:
        return self._extras[name].take(slots, axis=0)

    def episodes(self) -> Episodes:
        self._catch_up()
        if self._episodes is None:
            self._episodes = Episodes(self.capacity, self.frames.link, self._added)
        return self._episodes

    def prioritize(self, index: np.ndarray, priority: np.ndarray) -> None:
        """Takes what `train_step` found of these slots. A uniform replay has no use for it."""

    def header(self) -> StoreHeader:
        self._catch_up()
        return {
            "capacity": self.capacity,
            "added": self.added,
            "open": list(self._open.items()),
            "spare_used": self.frames.spare_used,
            "stackings": [astuple(stacking) if stacking else None for stacking in self.frames.stackings],
            "extras": self.describe_extras(),
        }

    def describe_extras(self) -> dict[str, str]:
        return {name: f"{leaf.dtype.name}{list(leaf.shape)}" for name, leaf in self.extras.leaves.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        """Views of the filled part of the storage, which saving reads and loading writes."""
        self._catch_up()
        frames = self.frames
        arrays = {"action": self._action, "reward": self._reward, "terminated": self._terminated}
        arrays |= {"link": frames.link, "whole": frames.whole}
        arrays |= {f"slots_{index}": array for index, array in enumerate(frames.slots)}
        arrays |= {f"extra_{index}": array for index, array in enumerate(self._extras.values())}
        spare = {f"spare_{index}": array[: frames.spare_used] for index, array in enumerate(frames.spare)}
        return {name: array[: len(self)] for name, array in arrays.items()} | spare

    def restore(self, header: StoreHeader, fill: Callable[[dict[str, np.ndarray]], None]) -> None:
        """Replaces the contents. `fill` writes a file's arrays into ours."""
        if self.mirror is not None:
            self.mirror.ahead, self.mirror = 0, None
        self.clear()
        stackings = [Stacking(*stacking) if stacking else None for stacking in header["stackings"]]
        masked = len(stackings) > len(self.interface.leaves)
        self._allocate(self.interface.zeros((1,), masked).arrays, stackings)
        self.frames.reserve(header["spare_used"])
        self.frames.spare_used = header["spare_used"]
        self._added = header["added"]
        # Environments have moved on since the file was written. The user's own steps are linked only if they chain up.
        self._open = {stream: serial for stream, serial in header["open"] if stream <= LOGGED_STREAM}
        try:
            fill(self.arrays())
        except BaseException:
            self.clear()
            raise
        self.frames.find_free_rows(len(self))

    def _catch_up(self) -> None:
        if self.mirror is None or not self.mirror.ahead:
            return
        added = self.added
        rows = self.mirror.take_newest(added)
        if added - len(rows) > self._added:
            # The ring has gone round, and nothing that we held is left.
            self.clear()
            self._added = added - len(rows)
        self._add(rows, consecutive=True)

    def _add(self, rows: Transitions, consecutive: bool) -> None:
        most = min(self.capacity, _ROWS_AT_ONCE)
        if len(rows) > most:
            for start in range(0, len(rows), most):
                self._add(rows[start : start + most], consecutive)
            return
        if not len(rows):
            return
        frame, following = rows.frame.arrays, rows.next_frame.arrays
        if not self._allocated:
            self._allocate(frame, [find_stacking(*pair) for pair in zip(frame, following)])
        serials = np.arange(self._added, self._added + len(rows))
        slots = serials % self.capacity
        if self._added + len(rows) > self.capacity:
            self.frames.evict(slots[serials >= self.capacity])
        self.frames.write(slots, frame, following)
        self._action[slots], self._reward[slots], self._terminated[slots] = rows.action, rows.reward, rows.terminated
        for name, column in self._extras.items():
            column[slots] = rows.extras[name]
        self._link(rows, slots, consecutive)
        self._added += len(rows)
        self._on_add(slots)

    def _require_memory(self, frame: Sequence[np.ndarray], stackings: list[Stacking | None]) -> None:
        parts = [*slot_parts(frame, stackings), *self.extras.zeros((1,)).values()]
        step = sum(part[0].nbytes for part in parts) + 4 * int(np.prod(self.interface.actions.shape)) + 9
        what = f"A replay of {self.capacity:,} steps of {step:,} bytes"
        require_memory(what, self.capacity * step, "Lower its `capacity`, or shrink the observations.")

    def _allocate(self, example: Sequence[np.ndarray], stackings: list[Stacking | None]) -> None:
        self._require_memory(example, stackings)
        self.frames, self._allocated = FrameStore(self.capacity, example, stackings), True
        actions = self.interface.actions
        self._action = np.zeros((self.capacity, *actions.shape), actions.dtype)
        self._reward = np.zeros(self.capacity, np.float32)
        self._terminated = np.zeros(self.capacity, bool)
        self._extras = self.extras.zeros((self.capacity,))

    def _on_add(self, slots: np.ndarray) -> None:
        pass

    def _link(self, rows: Transitions, slots: np.ndarray, consecutive: bool) -> None:
        """Points each step at the one that follows it, or else at a spare row with its next observation."""
        frames, first = self.frames, self._added
        oldest = max(first + len(rows) - self.capacity, 0)
        # The row that follows another row, or a slot that was filled before. A plain loop, since a cycle
        # often has so few rows that each NumPy call would outlast it.
        after_row: dict[int, int] = {}
        after_slot: dict[int, int] = {}
        for row, (stream, ended) in enumerate(zip(rows.stream.tolist(), rows.ended.tolist())):
            previous = self._open.pop(stream, -1)
            if previous >= first:
                after_row[previous - first] = row
            elif previous >= oldest:
                after_slot[previous % self.capacity] = row
            if not ended:
                self._open[stream] = first + row
        if not consecutive:
            after_row = _chained(after_row, rows.next_frame.at(list(after_row)), rows)
            after_slot = _chained(after_slot, self.read(frames.link[list(after_slot)]), rows)
        links = [(first + after_row[row]) % self.capacity if row in after_row else -1 for row in range(len(rows))]
        loose = [row for row, link in enumerate(links) if link < 0]
        kept = frames.keep([array.take(loose, axis=0) for array in rows.next_frame.arrays])
        for row, reference in zip(loose, kept.tolist()):
            links[row] = reference
        frames.link[slots] = links
        for slot, row in after_slot.items():
            frames.relink(slot, (first + row) % self.capacity)
        if self._episodes is not None:
            previous_slots = {row: (first + earlier) % self.capacity for earlier, row in after_row.items()}
            previous_slots |= {row: slot for slot, row in after_slot.items()}
            self._episodes.add([previous_slots.get(row, -1) for row in range(len(rows))])


def _chained(followers: dict[int, int], ends: Observation, rows: Transitions) -> dict[int, int]:
    """The `followers` whose row starts where the step before it ended."""
    starts = rows.frame.at(list(followers.values()))
    return dict(itertools.compress(followers.items(), frames_equal(ends, starts).tolist()))
