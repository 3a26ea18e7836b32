"""Uniform replay."""

import itertools
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import numpy as np

from kerasrl import _checks
from kerasrl.envs.interface import Frame, Interface
from kerasrl.memory.frames import FrameStore, Stacking, find_stacking, frames_equal, slot_parts
from kerasrl.memory.limits import require_memory
from kerasrl.memory.segment import Transitions

Batch = dict[str, Any]


class ReplayBuffer:
    """Holds an off-policy agent's latest steps, and draws batches from them uniformly.

    Observations are stored raw and once, also the frames of a stack. Memory is taken as the buffer fills.

    Example:

    ```python
    agent = kerasrl.DQN(replay=kerasrl.ReplayBuffer(1_000_000))
    ```

    Args:
        capacity: Steps to hold, over all environments.
        persist: Whether the agent's files include the steps. Without them a file is small, and a
            loaded agent collects `warmup_steps` with its policy before it learns again.
    """

    def __init__(self, capacity: int = 100_000, *, persist: bool = True) -> None:
        self.capacity: int = _checks.count("capacity", capacity)
        self.persist: bool = _checks.flag("persist", persist)
        self._interface: Interface | None = None
        # Set by the agent that takes this buffer.
        self._intake: Callable[[Any], None] | None = None
        self._clear()

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def sample(self, batch_size: int) -> Batch:
        """Draws steps with replacement. See `get`."""
        self._require_steps()
        return self._gather(self._rng.integers(len(self), size=batch_size))

    def get(self, index: Any) -> Batch:
        """The steps at `index`, an array of positions below `len(self)`.

        Returns:
            Raw arrays under the keys that `train_step` gets, with the agent's `gamma` and `n_step`
            applied, and `index`. Box actions span [-1, 1].
        """
        self._require_steps()
        index = np.asarray(index)
        if index.ndim != 1 or index.dtype.kind not in "iu" or not ((index >= 0) & (index < len(self))).all():
            raise ValueError(f"Expected `index` to list whole numbers below {len(self)}. Received: {index}.")
        return self._gather(index.astype(np.int64))

    def extend(self, transitions: Any) -> None:
        """Adds logged steps, checked as live ones are. If one is bad, none is added.

        Args:
            transitions: A Minari dataset, or a dict of arrays with a row for each step: `observation`,
                `action`, `reward`, `next_observation`, `terminated`, and optionally `truncated`,
                `action_mask` and `next_action_mask`. An n-step window runs on to the next row only if
                that starts where this one ended.
        """
        if self._intake is None:
            raise ValueError("Give the buffer to an agent first, as in `kerasrl.DQN(replay=buffer)`.")
        self._intake(transitions)

    def get_config(self) -> dict[str, Any]:
        return {"capacity": self.capacity, "persist": self.persist}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ReplayBuffer":
        return cls(**config)

    def _bind(self, interface: Interface, rng: np.random.Generator, horizon: Callable[[], tuple[float, int]]) -> None:
        """Joins an agent. `horizon` gives its present `gamma` and `n_step`."""
        frame = interface.zeros((1,), masked=False)
        # The best case, since only real steps show whether images are stacked.
        self._require_memory(frame, [find_stacking(array, array) for array in frame], interface)
        self._interface, self._rng, self._horizon = interface, rng, horizon

    def _require_steps(self) -> None:
        if not len(self):
            raise ValueError("The replay buffer is empty.")

    def _require_memory(self, frame: Frame, stackings: list[Stacking | None], interface: Interface) -> None:
        step = sum(part[0].nbytes for part in slot_parts(frame, stackings)) + 4 * interface.actions.width + 9
        what = f"A replay of {self.capacity:,} steps of {step:,} bytes"
        require_memory(what, self.capacity * step, "Lower its `capacity`, or shrink the observations.")
        if self.capacity >= 2**30:
            raise ValueError(f"Expected a `capacity` below {2**30:,}. Received: {self.capacity:,}.")

    def _clear(self) -> None:
        self._added = 0
        self._frames: FrameStore = None  # type: ignore[assignment]
        # For each stream whose episode is open, the serial number of its newest step.
        self._open: dict[int, int] = {}

    def _allocate(self, example: Frame, stackings: list[Stacking | None]) -> None:
        assert self._interface is not None
        self._require_memory(example, stackings, self._interface)
        self._frames = FrameStore(self.capacity, example, stackings)
        actions = self._interface.actions
        self._action = np.zeros((self.capacity, *actions.shape), actions.dtype)
        self._reward = np.zeros(self.capacity, np.float32)
        self._terminated = np.zeros(self.capacity, bool)

    def _cut(self) -> None:
        """Ends every open episode, so that no later step is taken to follow one of theirs."""
        self._open = {}

    def _add(self, rows: Transitions, consecutive: bool = True) -> None:
        """Stores steps. Unless they are known to be `consecutive`, only those that chain up are linked."""
        if self._frames is None and len(rows):
            self._allocate(rows.frame, [find_stacking(*pair) for pair in zip(rows.frame, rows.next_frame)])
        if len(rows) > self.capacity:
            for start in range(0, len(rows), self.capacity):
                self._add(rows[start : start + self.capacity], consecutive)
        elif len(rows):
            serials = np.arange(self._added, self._added + len(rows))
            slots = serials % self.capacity
            if self._added + len(rows) > self.capacity:
                self._frames.evict(slots[serials >= self.capacity])
            self._frames.write(slots, rows.frame, rows.next_frame)
            self._action[slots], self._reward[slots] = rows.action, rows.reward
            self._terminated[slots] = rows.terminated
            self._link(rows, slots, consecutive)
            self._added += len(rows)
            self._on_add(slots)

    def _link(self, rows: Transitions, slots: np.ndarray, consecutive: bool) -> None:
        """Points each step at the one that follows it, or else at a spare row with its next observation."""
        frames, first = self._frames, self._added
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
            after_row = _chained(after_row, [array[list(after_row)] for array in rows.next_frame], rows)
            after_slot = _chained(after_slot, frames.read(frames.link[list(after_slot)]), rows)
        links = [(first + after_row[row]) % self.capacity if row in after_row else -1 for row in range(len(rows))]
        loose = [row for row, link in enumerate(links) if link < 0]
        for row, reference in zip(loose, frames.keep([a.take(loose, axis=0) for a in rows.next_frame]).tolist()):
            links[row] = reference
        frames.link[slots] = links
        for slot, row in after_slot.items():
            frames.relink(slot, (first + row) % self.capacity)

    def _on_add(self, slots: np.ndarray) -> None:
        pass

    def _gather(self, index: np.ndarray) -> Batch:
        assert self._interface is not None
        gamma, n_step = self._horizon()
        link, last = self._frames.link, index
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
        for prefix, references in (("", index), ("next_", link[last])):
            leaves, mask = self._interface.split(self._frames.read(references))
            batch[prefix + "observation"] = self._interface.observations.nest(leaves)
            if mask is not None:
                batch[prefix + "action_mask"] = mask
        return batch

    def _header(self) -> dict[str, Any]:
        """What a file needs besides `_arrays`."""
        return {
            "capacity": self.capacity,
            "added": self._added,
            "open": list(self._open.items()),
            "spare_used": self._frames.spare_used,
            "stackings": [stacking and astuple(stacking) for stacking in self._frames.stackings],
        }

    def _arrays(self) -> dict[str, np.ndarray]:
        """Views of the filled part of the storage, which saving reads and loading writes."""
        frames = self._frames
        arrays = {"action": self._action, "reward": self._reward, "terminated": self._terminated}
        arrays |= {"link": frames.link, "whole": frames.whole}
        arrays |= {f"slots_{index}": array for index, array in enumerate(frames.slots)}
        spare = {f"spare_{index}": array[: frames.spare_used] for index, array in enumerate(frames.spare)}
        return {name: array[: len(self)] for name, array in arrays.items()} | spare

    def _restore(self, header: dict[str, Any], fill: Callable[[dict[str, np.ndarray]], None]) -> None:
        """Replaces the contents. `fill` writes a file's arrays into ours."""
        assert self._interface is not None
        self._clear()
        stackings = [stacking and Stacking(*stacking) for stacking in header["stackings"]]
        self._allocate(self._interface.zeros((1,), len(stackings) > len(self._interface.leaves)), stackings)
        self._frames.reserve(header["spare_used"])
        self._frames.spare_used = header["spare_used"]
        self._added, self._open = header["added"], dict(header["open"])
        try:
            fill(self._arrays())
        except BaseException:
            self._clear()
            raise
        self._frames.find_free_rows(len(self))


def _chained(followers: dict[int, int], ends: Frame, rows: Transitions) -> dict[int, int]:
    """The `followers` whose row starts where the step before it ended."""
    starts = [array[list(followers.values())] for array in rows.frame]
    return dict(itertools.compress(followers.items(), frames_equal(ends, starts).tolist()))
