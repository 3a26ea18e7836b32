"""How a call of `fit` splits its steps into epochs."""

import bisect
import math
from dataclasses import dataclass, replace

from kerasrl import _checks

_EPOCHS = 10
_STEPS_PER_EPOCH = 10_000
# The steps of a run that something else will stop.
ENDLESS = 10**12


@dataclass(frozen=True)
class Budget:
    steps: int
    epochs: int
    # None spreads the steps evenly.
    steps_per_epoch: int | None
    # Epochs that came before these, from a backup of a run with a smaller budget.
    earlier: int = 0
    # Whether the caller fixed the steps, so that more epochs are only shorter ones.
    total_given: bool = False

    @classmethod
    def plan(cls, steps: int | None, epochs: int | None, steps_per_epoch: int | None, cycle: int) -> "Budget":
        if steps is None:
            epochs = epochs or _EPOCHS
            return cls(epochs * (steps_per_epoch or _STEPS_PER_EPOCH), epochs, None)
        if steps_per_epoch is not None:
            return cls(steps, math.ceil(steps / steps_per_epoch), steps_per_epoch, total_given=True)
        return cls(steps, epochs or max(min(_EPOCHS, steps // cycle), 1), None, total_given=True)

    def resumed(self, epoch: int, spent: int) -> "Budget":
        """With enough epochs after `epoch` for the steps that are left."""
        covered = bisect.bisect_right(range(1, self.epochs + 1), spent, key=self.spent_after)
        return replace(self, earlier=max(epoch - covered, 0))

    def spent_after(self, epochs: int) -> int:
        epochs -= self.earlier
        if self.steps_per_epoch is None:
            return -(-self.steps * min(epochs, self.epochs) // self.epochs)
        return min(self.steps_per_epoch * epochs, self.steps)

    def is_used_up(self, spent: int, cycle: int) -> bool:
        """Whether to skip the remaining epochs. Those that were asked to be shorter than a cycle all run."""
        return spent >= self.steps and (self.steps_per_epoch or self.steps / self.epochs) >= cycle


def check_budget(steps: int | None, epochs: int | None, steps_per_epoch: int | None) -> list[int | None]:
    named = {"steps": steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
    values = [_checks.optional(_checks.count)(name, value) for name, value in named.items()]
    if all(values) and math.ceil(values[0] / values[2]) != values[1]:
        raise ValueError(f"Any two of `steps`, `epochs` and `steps_per_epoch` fix the third. Received: {named}.")
    return values


def updates_per_epoch(rows: int, episodes: int, batch_size: int) -> int:
    """For a dataset: some passes over it, and enough updates for values to travel along an episode."""
    return round(min(max(4 * rows / batch_size, 20 * min(rows / episodes, 100), 500), _STEPS_PER_EPOCH))
