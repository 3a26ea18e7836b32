"""Observations, and the actions that an expert took on them."""

import heapq
from typing import NamedTuple

import numpy as np

from kerasrl.spaces.observations import Observation


class Demonstrations(NamedTuple):
    """Steps as rows. `starts` marks each episode's first."""

    frame: Observation
    action: np.ndarray
    starts: np.ndarray

    def at(self, rows: slice | np.ndarray) -> "Demonstrations":
        return Demonstrations(self.frame.at(rows), self.action[rows], self.starts[rows])

    def batches(self, lanes: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """The rows of one shuffled pass, as `[batch, lane, time]`, where -1 is padding.

        With a `length` above 1, a lane holds whole episodes and goes on in the next batch. So does its state.
        """
        if length == 1:
            order = rng.permutation(len(self.action))
            return np.pad(order, (0, -len(order) % lanes), constant_values=-1).reshape(-1, lanes, 1)
        episodes = np.split(np.arange(len(self.action)), np.flatnonzero(self.starts)[1:])
        shortest, placed = [(0, lane) for lane in range(lanes)], []
        for index in rng.permutation(len(episodes)):
            time, lane = heapq.heappop(shortest)
            placed.append((lane, time, episodes[index]))
            heapq.heappush(shortest, (time + len(episodes[index]), lane))
        order = np.full((lanes, -(-max(shortest)[0] // length) * length), -1)
        for lane, time, rows in placed:
            order[lane, time : time + len(rows)] = rows
        return order.reshape(lanes, -1, length).swapaxes(0, 1)
