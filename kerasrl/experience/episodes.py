"""Which steps of a replay belong to one episode, and in what order.

A step's *serial* is the count of steps that were stored before it. Its slot is that, modulo the capacity.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np


class Episodes:
    """Finds steps that lie far along the links, without walking them."""

    def __init__(self, capacity: int, link: np.ndarray, added: int) -> None:
        self._capacity = capacity
        # For each slot, the serials of its episode. An episode's slots share one array, which grows with it.
        self._serials: list[array[int]] = [array("q")] * capacity
        self._added = max(added - capacity, 0)
        slots = np.arange(self._added, added) % capacity
        previous, linked = np.full(capacity, -1), slots[link[slots] >= 0]
        previous[link[linked]] = linked
        self.add(previous[slots].tolist())

    def add(self, previous: Sequence[int]) -> None:
        """Takes the newest steps, each as the slot of the step before it, or -1."""
        for slot in previous:
            serials = array("q") if slot < 0 else self._serials[slot]
            serials.append(self._added)
            if len(serials) > 2 * self._capacity:
                del serials[: self._capacity]
            self._serials[self._added % self._capacity] = serials
            self._added += 1

    def extent(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many steps of its episode the replay holds before each of these, and after it."""
        episodes, positions = self._find(slots)
        oldest = self._added - self._capacity
        lost = [0 if serials[0] >= oldest else bisect_left(serials, oldest) for serials in episodes]
        return positions - lost, np.array([len(serials) for serials in episodes], np.int64) - positions - 1

    def shifted(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The slots that lie so many steps later in the same episodes."""
        episodes, positions = self._find(slots)
        found = [serials[position] for serials, position in zip(episodes, (positions + offsets).tolist())]
        return np.array(found, np.int64) % self._capacity

    def _find(self, slots: np.ndarray) -> tuple[list["array[int]"], np.ndarray]:
        newest = self._added - 1
        own = (newest - (newest - slots) % self._capacity).tolist()
        episodes = [self._serials[slot] for slot in slots.tolist()]
        return episodes, np.array(list(map(bisect_left, episodes, own)), np.int64)
