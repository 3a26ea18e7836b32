"""An agent's counters, the settings that follow them, and its random streams."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerasrl._schedules import Schedule, value_at
from kerasrl._types import Tensor
from kerasrl.learning.count import Count, digits


class Time(NamedTuple):
    """The clock as compiled functions take it: as arguments, so that its changes cause no new trace.

    Attributes:
        counters: The digits of the steps, and then those of the updates.
        values: The present value of each schedule.
    """

    counters: Tensor
    values: Tensor


class Moment(NamedTuple):
    """The clock as code inside a compiled function reads it."""

    steps: Count
    updates: Count
    values: Mapping[str, Tensor]


class _Tracing(threading.local):
    # By thread, since one may act while another traces or runs an update.
    moment: Moment | None = None


class Clock:
    """Counts an agent's life.

    Args:
        schedules: Gives the number or the schedule behind each setting that may change during a run.

    Attributes:
        rng: For training's environments, exploration and sampling.
        user_rng: For `act` and `evaluate`, which therefore never disturb training.
    """

    def __init__(self, seed: int, schedules: Callable[[], dict[str, Schedule]]) -> None:
        self.seed, self.schedules = seed, schedules
        self.steps = self.episodes = self.updates = 0
        self.rng, self.user_rng = self._stream(0), self._stream(1)
        self._tracing = _Tracing()
        self._latest: tuple[tuple[object, ...], Time] | None = None

    @property
    def validation_seed(self) -> int:
        return int(self._stream(2).integers(2**30))

    @property
    def keras_seed(self) -> int:
        return int(self._stream(3).integers(2**30))

    def network_rng(self) -> np.random.Generator:
        """For the initial weights of default networks."""
        return self._stream(4)

    @property
    def moment(self) -> Moment | None:
        """None, unless this thread is inside a compiled function."""
        return self._tracing.moment

    def now(self) -> Time:
        schedules = self.schedules().values()
        key, latest = (self.steps, self.updates, *schedules), self._latest
        if latest is None or latest[0] != key:
            counters = np.array([*digits(self.steps), *digits(self.updates)], np.int32)
            values = np.array([value_at(schedule, self.steps) for schedule in schedules], np.float32)
            latest = self._latest = key, Time(counters, values)
        return latest[1]

    def values_at(self, steps: np.ndarray) -> np.ndarray:
        """A row of `Time.values` for each of these step counts."""
        columns = [[value_at(schedule, step) for step in steps.tolist()] for schedule in self.schedules().values()]
        return np.array(columns, np.float32).T.reshape(len(steps), len(columns)).copy()

    def unpack(self, time: Time) -> Moment:
        counters, names = ops.unstack(time.counters), self.schedules()
        values = dict(zip(names, ops.unstack(time.values))) if names else {}
        return Moment(Count(counters[0], counters[1], "float32"), Count(counters[2], counters[3], "int32"), values)

    @contextlib.contextmanager
    def at(self, moment: Moment) -> Iterator[None]:
        """Makes the counters and the schedules read as tensors."""
        outer, self._tracing.moment = self._tracing.moment, moment
        try:
            yield
        finally:
            self._tracing.moment = outer

    def present(self, name: str, schedule: Schedule) -> Tensor:
        """A setting's value: a float, or inside a compiled function a tensor."""
        moment = self._tracing.moment
        return value_at(schedule, self.steps) if moment is None else moment.values[name]

    def get_state(self) -> dict[str, Any]:
        counters = {"seed": self.seed, "steps": self.steps, "episodes": self.episodes, "updates": self.updates}
        return {**counters, "random": [self.rng.bit_generator.state, self.user_rng.bit_generator.state]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.seed, self.steps, self.episodes, self.updates = (
            state[name] for name in ("seed", "steps", "episodes", "updates")
        )
        self.rng.bit_generator.state, self.user_rng.bit_generator.state = state["random"]

    def _stream(self, number: int) -> np.random.Generator:
        return np.random.default_rng([number, self.seed])
