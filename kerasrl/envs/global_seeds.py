"""Keeps scoring and filming out of the process's shared random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def own_global_randomness(seed: int) -> Iterator[None]:
    """For environments that draw from `np.random` or `random`: the same draws each time, and none of training's."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
