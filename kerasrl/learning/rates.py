"""Learning rates that follow environment steps or a function, and that can still be assigned a number."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from kerasrl._schedules import BySteps
from kerasrl._types import Tensor
from kerasrl.backend import private


@keras.saving.register_keras_serializable("kerasrl")
class AssignableRate:
    """Follows a `BySteps` or a function, until a number is assigned.

    Keras refuses a number in place of a `LearningRateSchedule`, but hands it to the `assign` of any other callable.

    Attributes:
        clock: Gives the agent's steps: an int, or inside compiled code a tensor.
        variable: How compiled code gets the number: whether there is one, and its value. The optimizer does not
            list it, so that its variables in a file are the same as with a bare schedule.
    """

    def __init__(self, source: Callable[..., Tensor], assigned: float | None = None) -> None:
        self.source = source
        self.clock: Callable[[], Tensor] = lambda: 0
        self.variable = keras.Variable(np.zeros(2, np.float32), dtype="float32", trainable=False, name="rate")
        self.assign(assigned)

    def __call__(self) -> Tensor:
        steps, held = self.clock(), self.variable.value
        if isinstance(self.source, BySteps):
            return ops.where(held[0] > 0, held[1], ops.cast(self.source(steps), "float32"))
        return ops.cast(self.source(), "float32") if isinstance(steps, int) and self.assigned is None else held[1]

    def assign(self, value: Tensor | None) -> None:
        """None goes back to the source."""
        self.assigned = None if value is None else float(value)
        self.variable.assign(np.array([value is not None, self.assigned or 0], np.float32))

    def call_function(self) -> None:
        """On the host, since compiled code would keep whatever the function read while it was traced."""
        if self.assigned is None and not isinstance(self.source, BySteps):
            self.variable.assign(np.array([1, float(self.source())], np.float32))

    def get_config(self) -> dict[str, Any]:
        return {"source": keras.saving.serialize_keras_object(self.source), "assigned": self.assigned}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Callable[..., Tensor]:
        """The bare source if it is still followed, which also suits an optimizer outside an agent."""
        source: Callable[..., Tensor] = keras.saving.deserialize_keras_object(config["source"])
        return source if config["assigned"] is None else cls(source, config["assigned"])


def make_assignable(optimizer: keras.Optimizer) -> AssignableRate | None:
    """Wraps the rate, unless it is a number or a schedule that counts updates. Those stay as Keras has them."""
    rate = private.learning_rate_source(optimizer)
    if isinstance(rate, AssignableRate):
        return rate
    if not callable(rate) or (isinstance(rate, LearningRateSchedule) and not isinstance(rate, BySteps)):
        return None
    optimizer.learning_rate = wrapped = AssignableRate(rate)
    return wrapped


def is_assignable(optimizer: keras.Optimizer) -> bool:
    rate = private.learning_rate_source(optimizer)
    return isinstance(rate, BySteps) or not isinstance(rate, LearningRateSchedule)
