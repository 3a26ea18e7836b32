"""The rows from which a policy's return is estimated."""

from typing import NamedTuple

import numpy as np


class NotCovered(ValueError):
    """The logs say too little about a policy to estimate its return. `coverage` is None for too few episodes."""

    def __init__(self, message: str, coverage: float | None = None) -> None:
        super().__init__(message)
        self.coverage = coverage


class LoggedSteps(NamedTuple):
    """Whole episodes, one after another, each in order of time.

    Attributes:
        features: `[rows, d]` finite float32: standardised numbers, one-hot categories and flags.
        action: `[rows]` integers below `choices`, or `[rows, k]` floats from -1 to 1 for a Box.
        reward: `[rows]`, on any scale.
        ended: `[rows]`, true in the last row of each episode.
        choices: The number of discrete actions, or 0 for a Box.
        propensity: `[rows]`, the chance that the logged action had. For a Box, its density.
        mask: `[rows, choices]`, true for the legal actions.
    """

    features: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    ended: np.ndarray
    choices: int
    propensity: np.ndarray | None = None
    mask: np.ndarray | None = None
