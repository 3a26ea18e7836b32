"""Exploration noise for deterministic actors, in units where each action dimension spans [-1, 1]."""

from typing import Any

import keras

from kerasrl import _checks
from kerasrl._schedules import Schedule, or_schedule


@keras.saving.register_keras_serializable("kerasrl")
class GaussianNoise:
    """Independent normal noise on each action.

    Args:
        stddev: A number, or a schedule over the agent's steps. A callback may assign it.
    """

    def __init__(self, stddev: Schedule = 0.1) -> None:
        self.stddev = stddev

    @property
    def stddev(self) -> Schedule:
        return self._stddev

    @stddev.setter
    def stddev(self, value: Schedule) -> None:
        # So that the agent's files hold the new value.
        self.edited = hasattr(self, "_stddev")
        self._stddev = or_schedule(_checks.non_negative)("stddev", value)

    def correlation(self) -> float:
        return 0.0

    def get_config(self) -> dict[str, Any]:
        return {"stddev": keras.saving.serialize_keras_object(self.stddev)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GaussianNoise":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("kerasrl")
class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise that drifts, `x = (1 - theta) * x + stddev * normal`, from 0 in each episode.

    It explores further than independent noise where actions have inertia.

    Args:
        stddev: Of each step's fresh noise. A number or a schedule.
        theta: The pull towards 0 in each step.
    """

    def __init__(self, stddev: Schedule = 0.2, theta: float = 0.15) -> None:
        super().__init__(stddev)
        self.theta, self.edited = theta, False

    @property
    def theta(self) -> float:
        return self._theta

    @theta.setter
    def theta(self, value: float) -> None:
        self._theta: float = _checks.number(0, 1, above=True)("theta", value)
        self.edited = True

    def correlation(self) -> float:
        return 1 - self.theta

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "theta": self.theta}
