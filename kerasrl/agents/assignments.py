"""What an agent was constructed with, and what has been assigned to it since. Files hold both."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from kerasrl.spaces.config import from_config, to_config

# What Keras and its callbacks assign to any model, and is no setting of a run.
KERAS_NAMES = {*dir(keras.Model), "built", "compiled", "history", "name", "stop_evaluating", "stop_training"}
KERAS_NAMES -= {"loss", "train_step"}
OPTIMIZER_NAMES = {"optimizer", "actor_optimizer", "critic_optimizer", "entropy_optimizer"}
# The parts hold these hooks as they were when the agent was made.
_BOUND_HOOKS = {"default_optimizers", "initial_state", "keeps_updating", "noise_correlation", "plan_minibatches"}
_BOUND_HOOKS |= {"cloning_loss", "policy_step", "prepare_batch", "prepare_rollout", "sample_batch"}
_PLAIN_TYPES = (bool, int, float, str, np.number, np.bool_, type(None), LearningRateSchedule)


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
        values = {name: self._values[name] for name in sorted(self.names | edited) if name in self._values}
        # A list may have been filled with anything since it was assigned.
        return {name: value for name, value in values.items() if is_plain(value) or not isinstance(value, list | dict)}

    def get_state(self) -> dict[str, Any]:
        return {
            "assigned": {name: serialize_if_possible(value) for name, value in self.assigned().items()},
            "strict": True,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name, config in state["assigned"].items():
            ours = self._values.get(name)
            self.names.add(name)
            if _same(serialize_if_possible(ours), config):
                continue
            try:
                value = keras.saving.deserialize_keras_object(config, {type(ours).__name__: type(ours)})
            except (TypeError, ValueError) as error:
                message = (
                    f"The saved agent's `{name}` was a {config['class_name']}, which cannot be made from the file. "
                    "Register that class with Keras, or assign one to this agent first."
                )
                # Files from before format 3 have always opened like this.
                if state.get("strict"):
                    raise ValueError(message) from error
                warnings.warn(f"{message} This agent keeps its own: {ours!r}.", stacklevel=2)
            else:
                self._assign(name, value)


def is_plain(value: object) -> bool:
    """Whether files hold this value of a subclass's own attribute, if it is assigned to a finished agent."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN_TYPES)


def is_unchanged(before: object, value: object) -> bool:
    """Whether code that was compiled with the first still holds. A list may have been changed in place."""
    return isinstance(value, _PLAIN_TYPES) and type(before) is type(value) and bool(before == value)


def refuse_if_idle(name: str, value: object, before: object, exists: bool) -> None:
    """Refuses an assignment that could have no effect, and names the right way."""
    if name == "loss":
        way = "Pass `loss=` to `compile`"
    elif name in ("learning_rate", "lr") and not exists:
        way = "Assign `agent.optimizer.learning_rate`"
    elif name in _BOUND_HOOKS and callable(value):
        way = "Override it in a subclass"
    elif isinstance(before, keras.Variable) and value is not before:
        way = f"It is a variable, so call `agent.{name}.assign(value)`"
    else:
        return
    raise AttributeError(f"Assigning `{name}` to an agent would not reach its training. {way}.")


def serialize(name: str, value: Any) -> object:
    if name in ("observation_space", "action_space"):
        return None if value is None else to_config(value, name)
    if name == "extras" and isinstance(value, Mapping):
        return {key: to_config(space, name) for key, space in value.items()}
    return keras.saving.serialize_keras_object(value.item() if isinstance(value, np.generic) else value)


def deserialize(name: str, config: Any, custom_objects: Mapping[str, object] | None) -> object:
    if not isinstance(config, dict | list | tuple | str):
        # A number, or an object that a subclass's own `from_config` has made already.
        return config
    if name in ("observation_space", "action_space"):
        return from_config(cast(dict[str, Any], config))
    if name == "extras" and isinstance(config, Mapping):
        return {key: from_config(space) for key, space in config.items()}
    return keras.saving.deserialize_keras_object(config, custom_objects)


def serialize_if_possible(value: object) -> object:
    """A `.weights.h5` file needs no `get_config`, so a value without one is only named."""
    try:
        return serialize("", value)
    except (NotImplementedError, TypeError):
        return {"class_name": type(value).__name__, "config": None, "module": None}


def _same(ours: object, theirs: object) -> bool:
    return json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
