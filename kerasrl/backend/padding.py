"""XLA compiles anew for each batch size, so batches are padded to one of a few."""

from collections.abc import Callable

import numpy as np

Call = Callable[..., list[np.ndarray]]


def on_powers_of_two(function: Call) -> Call:
    """`function` for batches of any size, which it sees with their last row repeated."""

    def call(*batches: np.ndarray) -> list[np.ndarray]:
        rows = len(batches[0])
        if not rows & (rows - 1):
            return function(*batches)
        index = np.minimum(np.arange(1 << rows.bit_length()), rows - 1)
        return [output[:rows] for output in function(*(batch[index] for batch in batches))]

    return call
