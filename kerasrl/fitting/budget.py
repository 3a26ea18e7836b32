"""How a call of `fit` splits its steps and its time into epochs."""

import bisect
import math
import time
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
    seconds: float = math.inf
    # When the call began, by `time.monotonic`.
    started: float = 0.0

    @classmethod
    def plan(
        cls,
        steps: int | None,
        epochs: int | None,
        steps_per_epoch: int | None,
        cycle: int,
        minutes: float | None = None,
    ) -> "Budget":
        if minutes is not None:
            if steps is None and epochs and steps_per_epoch:
                return cls(epochs * steps_per_epoch, epochs, steps_per_epoch, seconds=60 * minutes)
            return replace(cls.plan(steps or ENDLESS, epochs, steps_per_epoch, cycle), seconds=60 * minutes)
        if steps is None:
            epochs = epochs or _EPOCHS
            return cls(epochs * (steps_per_epoch or _STEPS_PER_EPOCH), epochs, None)
        if steps_per_epoch is not None:
            return cls(steps, math.ceil(steps / steps_per_epoch), steps_per_epoch, total_given=True)
        return cls(steps, epochs or max(min(_EPOCHS, steps // cycle), 1), None, total_given=True)

    def resumed(self, epoch: int, spent: int, seconds: float = 0.0) -> "Budget":
        """With enough epochs after `epoch` for the steps and the time that are left."""
        covered = bisect.bisect_right(range(1, self.epochs + 1), spent, key=self.spent_after)
        if self.steps_per_epoch is None:
            covered = max(covered, round(self.epochs * seconds / self.seconds))
        return replace(self, earlier=max(epoch - covered, 0))

    def seconds_after(self, epochs: int) -> float:
        return self.seconds * epochs / self.epochs if self.seconds < math.inf and not self.steps_per_epoch else 0.0

    def spent_after(self, epochs: int) -> int:
        epochs -= self.earlier
        if self.steps_per_epoch is None:
            return -(-self.steps * min(epochs, self.epochs) // self.epochs)
        return min(self.steps_per_epoch * epochs, self.steps)

    def is_used_up(self, spent: int, cycle: int) -> bool:
        """Whether to skip the remaining epochs. Those that were asked to be shorter than a cycle all run."""
        return spent >= self.steps and (self.steps_per_epoch or self.steps / self.epochs) >= cycle


class Timer:
    """Shares a budget's time among its epochs.

    Args:
        before: The seconds that earlier calls have spent, from a backup.
    """

    def __init__(self, budget: Budget, before: float) -> None:
        self._budget, self._zero = budget, budget.started - before
        self._epoch_ends, self._cycle_began = math.inf, 0.0
        self._cycles_ended: float | None = None
        # Two, since one may have had to compile.
        self._latest_cycles = (0.0, 0.0)

    def seconds(self) -> float:
        return time.monotonic() - self._zero

    def is_up(self) -> bool:
        """Between epochs, also if there is no time to end another."""
        return self.seconds() + self._closing() >= self._budget.seconds

    def start_epoch(self, epochs_left: int) -> None:
        """It leaves as much time for validation and callbacks as they took last. Slow ones make for fewer epochs."""
        now, closing = self.seconds(), self._closing()
        left = self._budget.seconds - now
        # At least half of an epoch is training.
        shares = 1 if self._budget.steps_per_epoch else max(int(min(epochs_left, left / (2 * closing + 1e-9))), 1)
        self._epoch_ends = now + left / shares - closing

    def start_cycle(self) -> bool:
        """Whether this one must end the epoch."""
        self._cycle_began = self.seconds()
        return self._cycle_began + 1.5 * min(self._latest_cycles) >= self._epoch_ends

    def end_cycle(self) -> None:
        self._cycles_ended = self.seconds()
        self._latest_cycles = self._latest_cycles[1], self._cycles_ended - self._cycle_began

    def _closing(self) -> float:
        return 0.0 if self._cycles_ended is None else self.seconds() - self._cycles_ended


def check_budget(steps: int | None, epochs: int | None, steps_per_epoch: int | None) -> list[int | None]:
    named = {"steps": steps, "epochs": epochs, "steps_per_epoch": steps_per_epoch}
    values = [_checks.optional(_checks.count)(name, value) for name, value in named.items()]
    if all(values) and math.ceil(values[0] / values[2]) != values[1]:
        raise ValueError(f"Any two of `steps`, `epochs` and `steps_per_epoch` fix the third. Received: {named}.")
    return values


def updates_per_epoch(rows: int, episodes: int, batch_size: int) -> int:
    """For a dataset: some passes over it, and enough updates for values to travel along an episode."""
    return round(min(max(4 * rows / batch_size, 20 * min(rows / episodes, 100), 500), _STEPS_PER_EPOCH))
