"""Earlier weights of an agent, which it plays against."""

from collections.abc import Callable

import numpy as np

from kerasrl.experience.limits import require_memory

Weights = list[np.ndarray]


class PastSelves:
    """The latest copies, oldest first.

    Args:
        present: Gives a copy of the agent's weights as they are.

    Attributes:
        taken_at: The agent's steps when the newest was taken.
    """

    def __init__(self, present: Callable[[], Weights]) -> None:
        self.present = present
        self.copies: list[Weights] = []
        self.taken_at = 0

    def keep_up(self, steps: int, pool_size: int, period: int) -> None:
        """Takes a copy if one is due, and drops those beyond `pool_size`."""
        if not self.copies or steps // period > self.taken_at // period:
            weights = self.present()
            size = pool_size * sum(weight.nbytes for weight in weights)
            require_memory(f"A pool of {pool_size:,} copies of the agent", size, "Lower `pool_size`.")
            self.copies, self.taken_at = [*self.copies, weights], steps
        self.copies = self.copies[-pool_size:]
