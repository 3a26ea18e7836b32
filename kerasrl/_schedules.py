"""Values that follow the agent's lifetime count of environment steps."""

from typing import Any, TypeAlias

import keras
from keras.optimizers.schedules import LearningRateSchedule, PolynomialDecay

from kerasrl import _checks
from kerasrl._types import Tensor

# A number, or a schedule over the lifetime step count.
Schedule: TypeAlias = float | LearningRateSchedule


@keras.saving.register_keras_serializable("kerasrl")
class BySteps(LearningRateSchedule):
    """Makes a learning-rate schedule count environment steps. By itself it counts updates.

    A number that is assigned to the optimizer's `learning_rate`, as by a callback, takes over from the schedule.

    Example:

    ```python
    decay = keras.optimizers.schedules.PolynomialDecay(1e-3, 1_000_000, 0.0)
    agent.compile(keras.optimizers.Adam(kerasrl.BySteps(decay)))
    ```
    """

    def __init__(self, schedule: LearningRateSchedule) -> None:
        self.schedule = _checks.instance_of(LearningRateSchedule, "PolynomialDecay(...)")("schedule", schedule)

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule(step)

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BySteps":
        return cls(keras.saving.deserialize_keras_object(config["schedule"]))


@keras.saving.register_keras_serializable("kerasrl")
class Falling(LearningRateSchedule):
    """Halves in so many steps, and falls on to a twentieth. So a run settles without knowing its budget."""

    def __init__(self, rate: float, steps: int) -> None:
        self.rate, self.steps = rate, steps

    def __call__(self, step: Tensor) -> Tensor:
        return self.rate / keras.ops.minimum(1 + keras.ops.cast(step, "float32") / self.steps, 20.0)

    def get_config(self) -> dict[str, Any]:
        return {"rate": self.rate, "steps": self.steps}


def falling(rate: float, steps: int) -> BySteps:
    return BySteps(Falling(rate, steps))


def or_schedule(check: _checks.Check) -> _checks.Check:
    return lambda name, value: value if isinstance(value, LearningRateSchedule) else check(name, value)


def value_at(schedule: Schedule, step: int) -> float:
    if isinstance(schedule, float):
        return schedule
    if type(schedule) is PolynomialDecay and not schedule.cycle:
        # The default for epsilon. Keras's own call runs a dozen eager ops, which outlasts a short cycle.
        left = 1 - min(step / schedule.decay_steps, 1)
        end = schedule.end_learning_rate
        return float((schedule.initial_learning_rate - end) * left**schedule.power + end)
    return float(schedule(step))
