"""Keeps reinforcement learning from undoing what `imitate` taught.

A new critic knows nothing, so the first updates would only push the policy about. For a while, therefore, each
update is followed by one of cloning, at a rate that falls to 0. In the first part of that time, what an update does
to the policy is undone, and so only the critic learns from rewards.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np

from kerasrl.experience.demonstrations import Demonstrations
from kerasrl.learning.clock import Clock
from kerasrl.learning.cloning import Cloner, CloningPlan
from kerasrl.spaces.spec import Spec

_HELD_SHARE = 0.2


@dataclass
class _Progress:
    """`held` lists the policy's variables, as positions among the cloner's."""

    updates: int
    held: Sequence[int]
    done: int = 0
    # The pass over the demonstrations, and the next batch in it.
    epoch: int = 0
    batch: int = 0


@dataclass
class _Run:
    cloner: Cloner
    demonstrations: Demonstrations
    progress: _Progress
    batches: np.ndarray | None = None


class Rehearsal:
    """Holds the demonstrations until it has ended, and so do the agent's files."""

    def __init__(self, make_cloner: Callable[[CloningPlan], Cloner], interface: Spec, clock: Clock) -> None:
        self.make_cloner, self._interface, self._clock = make_cloner, interface, clock
        self.has_imitated = False
        self._run: _Run | None = None

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def start(self, cloner: Cloner, demonstrations: Demonstrations, updates: int, moved: Sequence[int]) -> None:
        """`moved` says which of the cloner's variables the policy depends on."""
        # If that is all of them, as in DQN, there is no critic to wait for.
        held = moved if len(moved) < len(cloner.variables) else []
        self.has_imitated = True
        self._run = _Run(cloner, demonstrations, _Progress(updates, held)) if updates else None

    @contextlib.contextmanager
    def around_updates(self) -> Iterator[None]:
        """For one that is running."""
        run = self._run
        assert run is not None
        progress, before = run.progress, self._clock.updates
        held = progress.held if progress.done < _HELD_SHARE * progress.updates else ()
        values = [(run.cloner.variables[index], run.cloner.variables[index].numpy()) for index in held]
        yield
        for variable, value in values:
            variable.assign(value)
        run.cloner.optimizer.learning_rate = run.cloner.plan.learning_rate * (1 - progress.done / progress.updates)
        for _ in range(min(self._clock.updates - before, progress.updates - progress.done)):
            self._clone_once(run)
        if progress.done == progress.updates:
            self._run = None

    def describe(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """For a file."""
        if (run := self._run) is None:
            return {"imitated": self.has_imitated}, []
        frame, action, starts = run.demonstrations
        header = {"imitated": True, "plan": run.cloner.plan._asdict(), "progress": asdict(run.progress)}
        slots = [variable.numpy() for variable in run.cloner.optimizer.variables]
        return header, [*slots, run.cloner.state, action, starts, *frame.arrays]

    def restore(self, header: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
        self.has_imitated, self._run = header.get("imitated", False), None
        if "plan" not in header:
            return
        cloner = self.make_cloner(CloningPlan(**header["plan"]))
        slots: list[keras.Variable] = cloner.optimizer.variables
        for variable, array in zip(slots, arrays):
            variable.assign(array.astype(variable.dtype))
        cloner.state, action, starts, *frame = arrays[len(slots) :]
        demonstrations = Demonstrations(self._interface.from_arrays(frame), action, starts)
        self._run = _Run(cloner, demonstrations, _Progress(**header["progress"]))

    def _clone_once(self, run: _Run) -> None:
        progress = run.progress
        if run.batches is None:
            rng = np.random.default_rng([progress.epoch, self._clock.keras_seed])
            run.batches = run.cloner.batches(run.demonstrations, rng)
        run.cloner.run(run.demonstrations, run.batches[progress.batch], learns=True)
        progress.done, progress.batch = progress.done + 1, progress.batch + 1
        if progress.batch == len(run.batches):
            progress.epoch, progress.batch, run.batches = progress.epoch + 1, 0, None
