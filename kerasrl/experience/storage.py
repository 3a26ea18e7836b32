"""A replay's steps on the host: a ring of slots, linked in each stream's order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple
from types import ModuleType
from typing import NotRequired, Protocol, TypedDict

import numpy as np

from kerasrl.experience import ragged
from kerasrl.experience.episodes import Episodes
from kerasrl.experience.frames import FrameStore, Stacking, find_stacking, slot_parts
from kerasrl.experience.limits import require_memory
from kerasrl.experience.priorities import Priorities, tree_of
from kerasrl.experience.trajectory import LOGGED_STREAM, Trajectory
from kerasrl.spaces import observations
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec

# Linking takes Python objects for each step, so many are added in parts.
_STEPS_AT_ONCE = 1 << 14


class Header(TypedDict):
    """What a file needs besides the arrays."""

    capacity: int
    added: int
    open: list[tuple[int, int]]
    spare_used: int
    stackings: list[tuple[bool, int] | None]
    extras: NotRequired[dict[str, str]]
    highest_priority: NotRequired[float]
    beta: NotRequired[float]
    set_slots: NotRequired[list[int]]
    set_bytes: NotRequired[dict[str, int]]


class Mirror(Protocol):
    """A copy of the storage on a device, which may be `ahead` of it by some steps."""

    ahead: int

    def take_newest(self, added: int) -> Trajectory: ...

    def read_priorities(self) -> tuple[np.ndarray, float]: ...


class HostStorage:
    """Holds the latest `capacity` steps. It takes its memory with the first one.

    Args:
        keeps_states: Whether it holds the recurrent state in which each step was acted on.

    Attributes:
        mirror: While a compiled loop runs, its copy of the steps.
        beta: A prioritised replay's, which files hold. One that was `beta_given` stays when a file is loaded.
    """

    @property
    def xp(self) -> ModuleType:
        return np

    def __init__(self, capacity: int, spec: Spec, keeps_states: bool = False, prioritized: bool = False) -> None:
        self.capacity, self.spec, self.keeps_states, self.prioritized = capacity, spec, keeps_states, prioritized
        example = spec.zeros((1,), masked=False).arrays
        # The best case, since only real steps show whether images are stacked.
        self._require_memory(example, [find_stacking(array, array) for array in example])
        if capacity >= 2**30:
            raise ValueError(f"Expected a `capacity` below {2**30:,}. Received: {capacity:,}.")
        self.mirror: Mirror | None = None
        self.beta, self.beta_given = 1.0, False
        self.clear()

    @property
    def added(self) -> int:
        """How many steps it has ever taken."""
        return self._added if self.mirror is None else self._added + self.mirror.ahead

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def clear(self) -> None:
        self._added, self._allocated, self._sets = 0, False, ragged.Ragged(self.spec)
        # For each stream whose episode is open, the serial number of its newest step.
        self._open: dict[int, int] = {}
        # Made when it is first asked for, since most agents never do.
        self._episodes: Episodes | None = None

    def cut(self) -> None:
        """Ends every open episode, so that no later step is taken to follow one of theirs."""
        self._open = {}

    def add(self, steps: Trajectory) -> None:
        """Stores `[step]`. A step of the user's own is linked to its stream's last only if it starts where that led."""
        self.drop_mirror()
        self._add(steps)

    def drop_mirror(self) -> None:
        self.catch_up()
        self.mirror = None

    def catch_up(self) -> None:
        """Takes over what the mirror has beyond this. Call it before reading."""
        if (mirror := self.mirror) is None or not mirror.ahead:
            return
        added = self.added
        steps = mirror.take_newest(added)
        if added - len(steps.reward) > self._added:
            # The ring has gone round, and nothing that we held is left.
            self.clear()
            self._added = added - len(steps.reward)
        self._add(steps)
        if self.prioritized:
            self.set_priorities(*mirror.read_priorities())

    def set_priorities(self, values: np.ndarray, highest: float) -> None:
        levels = tree_of(values[: self.capacity].astype(np.float64), self.capacity)
        self.priorities = Priorities(self, self.capacity, levels, np.array([highest], np.float64))

    def contents(self) -> Trajectory:
        """Every step in the order of the slots. One counts as ended if no other follows it."""
        self.catch_up()
        slots = np.arange(len(self))
        reward, terminated = self.outcome(slots)
        return Trajectory(
            observation=self.observation(slots),
            action=self.action(slots),
            reward=reward,
            next_observation=self.next_observation(slots),
            terminated=terminated,
            ended=self.following(slots) == slots,
            valid=None,
            stream=None,
            extras=self.extras(slots),
            state=self.state(slots),
        )

    def episodes(self) -> Episodes:
        if self._episodes is None:
            self._episodes = Episodes(self.capacity, self.frames.link, self._added)
        return self._episodes

    # As a `Storage`.

    def observation(self, slots: np.ndarray) -> Observation:
        return self._sets.unpack(self.frames.read(slots))

    def next_observation(self, slots: np.ndarray) -> Observation:
        return self._sets.unpack(self.frames.read(self.frames.link[slots]))

    def outcome(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._reward[slots], self._terminated[slots]

    def action(self, slots: np.ndarray) -> np.ndarray:
        return self._action.take(slots, axis=0)

    def extras(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        return {name: column.take(slots, axis=0) for name, column in self._extras.items()}

    def state(self, slots: np.ndarray) -> np.ndarray | None:
        return None if self._state is None else self._state.take(slots, axis=0)

    def following(self, slots: np.ndarray) -> np.ndarray:
        link = self.frames.link[slots]
        return np.where(link >= 0, link, slots)

    def preceding(self, slots: np.ndarray) -> np.ndarray:
        # The slot that it remembers may hold a newer step by now.
        return np.where(self.frames.link[earlier := self._earlier[slots]] == slots, earlier, slots)

    def walk(self, move: Callable[[np.ndarray], np.ndarray], slots: np.ndarray, count: int) -> np.ndarray:
        walks = [slots]
        for _ in range(count):
            walks.append(move(walks[-1]))
        return np.stack(walks, axis=1)

    def take(self, column: np.ndarray, index: np.ndarray) -> np.ndarray:
        return column[index]

    def put(self, column: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        column[index] = values

    def cast(self, values: np.ndarray, dtype: str) -> np.ndarray:
        return values.astype(dtype)

    # For files.

    def header(self) -> Header:
        self.catch_up()
        header: Header = {
            "capacity": self.capacity,
            "added": self.added,
            "open": list(self._open.items()),
            "spare_used": self.frames.spare_used,
            "stackings": [astuple(stacking) if stacking else None for stacking in self.frames.stackings],
            "extras": self.describe_extras(),
        }
        if self.prioritized:
            header["highest_priority"], header["beta"] = self.priorities.highest.item(), self.beta
        if self.spec.sets:
            header["set_slots"], header["set_bytes"] = self._sets.slots, ragged.count_bytes(self._views())
        return header

    def describe_extras(self) -> dict[str, str]:
        """A file holds the states as the last of them."""
        extras = {name: f"{leaf.dtype.name}{list(leaf.shape)}" for name, leaf in self.spec.extras.leaves.items()}
        return extras | {"initial_state": f"float32[{self.spec.state_size}]"} if self.keeps_states else extras

    def arrays(self) -> dict[str, np.ndarray]:
        return ragged.joined(self._views())

    def _views(self) -> dict[str, np.ndarray]:
        """Of the filled part of the storage, which saving reads and loading writes."""
        self.catch_up()
        frames, extras = self.frames, [*self._extras.values(), *([] if self._state is None else [self._state])]
        arrays = {"action": self._action, "reward": self._reward, "terminated": self._terminated}
        arrays |= {"link": frames.link, "whole": frames.whole}
        arrays |= {f"slots_{index}": array for index, array in enumerate(frames.slots)}
        arrays |= {f"extra_{index}": array for index, array in enumerate(extras)}
        arrays |= {"priority": self.priorities.levels[0]} if self.prioritized else {}
        spare = {f"spare_{index}": array[: frames.spare_used] for index, array in enumerate(frames.spare)}
        return {name: array[: len(self)] for name, array in arrays.items()} | spare

    def restore(self, header: Header, fill: Callable[[dict[str, np.ndarray]], None]) -> None:
        """Replaces the contents. `fill` writes a file's arrays into ours."""
        if self.mirror is not None:
            self.mirror.ahead, self.mirror = 0, None
        self.clear()
        stackings = [Stacking(*stacking) if stacking else None for stacking in header["stackings"]]
        self._allocate(self._sets.pack(self.spec.zeros((1,), len(stackings) > len(self.spec.leaves))), stackings)
        self._sets.slots = list(header.get("set_slots", ()))
        self.frames.reserve(header["spare_used"])
        self.frames.spare_used = header["spare_used"]
        self._added = header["added"]
        # Environments have moved on since the file was written. The user's own steps are linked only if they chain up.
        self._open = {stream: serial for stream, serial in header["open"] if stream <= LOGGED_STREAM}
        arrays = self._views()
        if self.prioritized:
            # A uniform replay's file has none.
            arrays["priority"][:] = 1.0
        try:
            fill(flat := ragged.room_for(arrays, header.get("set_bytes", {})))
            ragged.split_into(arrays, flat)
        except BaseException:
            self.clear()
            raise
        self.frames.find_free_rows(len(self))
        linked = np.flatnonzero(self.frames.link[: len(self)] >= 0)
        self._earlier[self.frames.link[linked]] = linked
        if self.prioritized:
            self.set_priorities(self.priorities.levels[0], header.get("highest_priority", 1.0))
        if "highest_priority" in header and not self.beta_given:
            # The default before format 3, whose files do not state it.
            self.beta = header.get("beta", 0.5)

    def _add(self, steps: Trajectory) -> None:
        count, most = len(steps.reward), min(self.capacity, _STEPS_AT_ONCE)
        if count > most or not count:
            for start in range(0, count, most):
                self._add(steps.at(slice(start, start + most)))
            return
        acted_on, following = self._sets.pack(steps.observation), self._sets.pack(steps.next_observation)
        if not self._allocated:
            self._allocate(acted_on, [find_stacking(*pair) for pair in zip(acted_on, following)])
        serials = np.arange(self._added, self._added + count)
        slots = serials % self.capacity
        if self._added + count > self.capacity:
            self.frames.evict(slots[serials >= self.capacity])
        self.frames.write(slots, acted_on, following)
        self._action[slots], self._reward[slots], self._terminated[slots] = steps.action, steps.reward, steps.terminated
        for name, column in self._extras.items():
            column[slots] = steps.extras[name]
        if self._state is not None:
            self._state[slots] = steps.state
        self._link(steps, slots, following)
        self._added += count
        if self.prioritized:
            self.priorities.add(slots)

    def _require_memory(self, example: Sequence[np.ndarray], stackings: list[Stacking | None]) -> None:
        parts = [*slot_parts(example, stackings), *self.spec.extras.zeros((1,)).values()]
        numbers = int(np.prod(self.spec.actions.shape)) + self.keeps_states * self.spec.state_size
        step = sum(part[:1].nbytes for part in parts) + 4 * numbers + 13
        what = f"A replay of {self.capacity:,} steps of {step:,} bytes"
        require_memory(what, self.capacity * step, "Lower its `capacity`, or shrink the observations.")

    def _allocate(self, example: Sequence[np.ndarray], stackings: list[Stacking | None]) -> None:
        self._require_memory(example, stackings)
        capacity, spec = self.capacity, self.spec
        self.frames, self._allocated = FrameStore(capacity, example, stackings), True
        self._action = np.zeros((capacity, *spec.actions.shape), spec.actions.dtype)
        self._reward, self._terminated = np.zeros(capacity, np.float32), np.zeros(capacity, bool)
        self._extras, self._earlier = spec.extras.zeros((capacity,)), np.zeros(capacity, np.int32)
        self._state = np.zeros((capacity, spec.state_size), np.float32) if self.keeps_states else None
        if self.prioritized:
            self.set_priorities(np.zeros(0), 1.0)

    def _link(self, steps: Trajectory, slots: np.ndarray, following: Sequence[np.ndarray]) -> None:
        """Points each step at the one that follows it, or else at a spare row with its next observation."""
        frames, first, count = self.frames, self._added, len(slots)
        oldest = max(first + count - self.capacity, 0)
        # The row that follows another row, or a slot that was filled before. A plain loop, since a cycle
        # often has so few steps that each NumPy call would outlast it.
        after_row: dict[int, int] = {}
        after_slot: dict[int, int] = {}
        for row, (stream, ended) in enumerate(zip(steps.stream.tolist(), steps.ended.tolist())):
            previous = self._open.pop(stream, -1)
            if previous >= first:
                after_row[previous - first] = row
            elif previous >= oldest:
                after_slot[previous % self.capacity] = row
            if not ended:
                self._open[stream] = first + row
        if steps.stream[0] <= LOGGED_STREAM:
            after_row = _chained(after_row, steps.next_observation.at(list(after_row)), steps)
            after_slot = _chained(after_slot, self.next_observation(np.array(list(after_slot), int)), steps)
        links = [(first + after_row[row]) % self.capacity if row in after_row else -1 for row in range(count)]
        loose = [row for row, link in enumerate(links) if link < 0]
        kept = frames.keep([array.take(loose, axis=0) for array in following])
        for row, reference in zip(loose, kept.tolist()):
            links[row] = reference
        frames.link[slots] = links
        earlier = [-1] * count
        for before, row in after_row.items():
            earlier[row] = (first + before) % self.capacity
        for slot, row in after_slot.items():
            frames.relink(slot, (first + row) % self.capacity)
            earlier[row] = slot
        self._earlier[slots] = [slot if before < 0 else before for slot, before in zip(slots.tolist(), earlier)]
        if self._episodes is not None:
            self._episodes.add(earlier)


def _chained(followers: dict[int, int], ends: Observation, steps: Trajectory) -> dict[int, int]:
    """The `followers` whose row starts where the step before it ended."""
    starts = steps.observation.at(list(followers.values()))
    return dict(itertools.compress(followers.items(), observations.equal(ends, starts).tolist()))
