"""What an agent was constructed with, and what has been assigned to it since. Files hold both."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from kerasrl.envs import spaces

# The values of a subclass's own attributes that files hold, if they are assigned to a finished agent.
SAVED_TYPES = (bool, int, float, str, np.number, type(None), LearningRateSchedule)


class Assignments:
    """Tells the settings of a run from those of the script that started it, so that a resumed run keeps the first.

    Args:
        values: The agent's `vars`.
        assign: Sets one of its attributes.

    Attributes:
        arguments: Of the outermost constructor.
        recording: False while the agent is constructed or built, since it then assigns to itself.
        before_build: The names among `names` that shape the networks, which only a config can restore.
    """

    def __init__(self, values: Mapping[str, object], assign: Callable[[str, object], None]) -> None:
        self._values, self._assign = values, assign
        self.arguments: dict[str, object] = {}
        self.recording = False
        self.names: set[str] = set()
        self.before_build: set[str] = set()

    def note(self, name: str, shapes_networks: bool = False) -> None:
        if self.recording:
            (self.before_build if shapes_networks else self.names).add(name)

    def assigned(self) -> dict[str, object]:
        edited = {name for name, value in self._values.items() if getattr(value, "edited", None) is True}
        return {name: self._values[name] for name in sorted(self.names | edited) if name in self._values}

    def get_state(self) -> dict[str, Any]:
        return {"assigned": {name: serialize_if_possible(value) for name, value in self.assigned().items()}}

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name, config in state["assigned"].items():
            ours = self._values.get(name)
            self.names.add(name)
            if _same(serialize_if_possible(ours), config):
                continue
            try:
                value = keras.saving.deserialize_keras_object(config, {type(ours).__name__: type(ours)})
            except (TypeError, ValueError):
                warnings.warn(
                    f"The saved agent's `{name}` was a {config['class_name']}, which cannot be made from the file. "
                    f"This agent keeps its own: {ours!r}. Assign it again, or register that class with Keras.",
                    stacklevel=2,
                )
            else:
                self._assign(name, value)


def serialize(name: str, value: Any) -> object:
    if name in ("observation_space", "action_space"):
        return None if value is None else spaces.to_config(value, name)
    if name == "extras" and isinstance(value, Mapping):
        return {key: spaces.to_config(space, name) for key, space in value.items()}
    return keras.saving.serialize_keras_object(value.item() if isinstance(value, np.generic) else value)


def deserialize(name: str, config: Any, custom_objects: Mapping[str, object] | None) -> object:
    if name in ("observation_space", "action_space"):
        return None if config is None else spaces.from_config(config)
    if name == "extras" and isinstance(config, Mapping):
        return {key: spaces.from_config(space) for key, space in config.items()}
    return keras.saving.deserialize_keras_object(config, custom_objects)


def serialize_if_possible(value: object) -> object:
    """A `.weights.h5` file needs no `get_config`, so a value without one is only named."""
    try:
        return serialize("", value)
    except (NotImplementedError, TypeError):
        return {"class_name": type(value).__name__, "config": None, "module": None}


def _same(ours: object, theirs: object) -> bool:
    return keras.tree.flatten(ours) == keras.tree.flatten(theirs)
