"""Sequences from a replay, for a recurrent agent (Kapturowski et al., 2019, "Recurrent experience replay")."""

from typing import NamedTuple

import numpy as np

from kerasrl._types import Batch
from kerasrl.experience.replay import Horizon
from kerasrl.experience.storage import Store

# The extra column that holds the state in which each step was acted on.
STATE = "initial_state"


class SequenceShape(NamedTuple):
    length: int
    burn_in: int

    def frames(self, n_step: int) -> int:
        """How many observations the network runs through."""
        return self.burn_in + self.length + n_step


def sequences_around(
    store: Store, slots: np.ndarray, shape: SequenceShape, horizon: Horizon, rng: np.random.Generator
) -> Batch:
    """For each slot, `shape.length` rows of a sequence that holds it.

    A sequence that its episode cuts short repeats its steps. So if the slots are uniform, the rows are too, and an
    episode's first and last steps are learned from as often as any.

    Returns:
        The rows, as from `Store.gather` but with `position` and `next_position` in place of the observations. They
        point into `history`, which has a row of observations for each sequence, from the start of its burn-in.
        `initial_state` is the state there.
    """
    episodes = store.episodes()
    before, after = episodes.extent(slots)
    # These four count steps from the slot.
    uncut = -rng.integers(shape.length, size=len(slots))
    first, last = np.maximum(uncut, -before), np.minimum(uncut + shape.length - 1, after)
    origin = np.maximum(first - shape.burn_in, -before)

    references = np.empty((len(slots), shape.frames(horizon.n_step)), np.int64)
    references[:, 0] = episodes.shifted(slots, origin)
    for time in range(1, references.shape[1]):
        references[:, time] = store.following(references[:, time - 1])
    position = (first - origin)[:, None] + (np.arange(shape.length) - first[:, None]) % (last - first + 1)[:, None]
    final_position = np.count_nonzero(references >= 0, axis=1, keepdims=True)

    batch = store.gather(np.take_along_axis(references, position, axis=1).ravel(), *horizon)
    del batch["observation"], batch["next_observation"]
    batch["position"] = position.ravel().astype(np.int32)
    batch["next_position"] = np.minimum(position + horizon.n_step, final_position).ravel().astype(np.int32)
    batch["history"] = [
        leaf.reshape(*references.shape, *leaf.shape[1:]) for leaf in store.read(references.ravel()).leaves
    ]
    batch[STATE] = store.extra(STATE, references[:, 0])
    return batch
