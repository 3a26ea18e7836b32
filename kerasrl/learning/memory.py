"""What stands between an agent's steps and its updates: a replay, or the latest rollout."""

from collections.abc import Mapping
from typing import Any, Protocol

from kerasrl.experience.trajectory import Trajectory
from kerasrl.learning.updates import Report


class Memory(Protocol):
    """Takes steps, counts them on the clock, shows them to the normalisers, and turns them into updates."""

    def cycle_shape(self, streams: int) -> tuple[int, int]:
        """The steps that a cycle gathers, as `[time, stream]`."""

    def add(self, trajectory: Trajectory) -> None: ...

    def is_due(self) -> bool:
        """Whether `learn` has anything to do."""

    def learn(self) -> Report | None:
        """Runs the updates that the steps have made due."""

    def trace(self, example: Trajectory) -> list[str] | None:
        """What `train_step` will log after such cycles, or None if only running it can tell."""

    def is_warming_up(self) -> bool:
        """Whether actions should still be random."""

    def breaches(self) -> list[str]:
        """A sentence for each of the agent's `limits` that its latest steps have not kept."""
        return []

    def is_empty(self) -> bool: ...

    def cut(self) -> None:
        """Forgets which episodes are open."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...
