"""What an agent's call left to the defaults. A file that was made with other values brings its own."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Set

import keras

from kerasrl.agents.noise import GaussianNoise
from kerasrl.agents.saveable import Saveable
from kerasrl.backend import private
from kerasrl.saving import state
from kerasrl.saving.state import Header

# These shape the default networks.
_SHAPING = ("hidden_units", "default_hidden_units", "activation", "dueling")

_WIDE = {"hidden_units": None, "default_hidden_units": (256, 256), "activation": "relu"}
_CONTINUOUS = {"batch_size": 256, "updates_per_step": 1.0, "rollout_steps": 8, "n_step": 1, "target_update_rate": 0.005}
# Formats 1 and 2 do not hold every setting. These are their defaults, where they are not today's.
_BEFORE_FORMAT_3: dict[str, Mapping[str, object]] = {
    "PPO": {"gamma": 0.99, "gae_lambda": 0.95, "entropy_weight": 0.0, "update_epochs": 10},
    "A2C": {"rollout_steps": 40, "gae_lambda": 1.0},
    "IMPALA": {},
    "DQN": {**_WIDE, "dueling": False, "batch_size": 64, "updates_per_step": 0.25},
    "SAC": {**_WIDE, **_CONTINUOUS},
    "DDPG": {**_WIDE, **_CONTINUOUS, "noise": GaussianNoise(0.1)},
}
# And the networks of their presets.
_PRESETS_BEFORE_FORMAT_3: dict[tuple[str, str], Mapping[str, object]] = {
    ("DQN", "fast"): {"hidden_units": (128, 128), "dueling": True},
    ("SAC", "fast"): {"hidden_units": (128, 128), "activation": "silu"},
    ("DDPG", "fast"): {"hidden_units": (128, 128)},
    ("DQN", "frugal"): {"dueling": True},
    ("SAC", "frugal"): {"activation": "silu"},
    ("SAC", "LunarLanderContinuous-v3"): {"hidden_units": (128, 128)},
    ("DDPG", "LunarLanderContinuous-v3"): {"hidden_units": (128, 128)},
}


class OpenSettings(Saveable):
    # The names that the outermost built-in constructor was given.
    _asked: set[str]
    # The preset that made the agent, and the settings that came from it.
    _preset: tuple[str, Set[str]] = ("", frozenset())

    def _build_networks_anew(self) -> None:
        raise NotImplementedError

    def _shaping(self) -> dict[str, object]:
        earlier = self._earlier_defaults()
        values = {name: getattr(self, name) for name in _SHAPING if name in earlier}
        return {name: value for name, value in values.items() if isinstance(value, str | bool | tuple | None)}

    @contextlib.contextmanager
    def _with_saved_settings(self, header: Header, training_state: bool) -> Iterator[None]:
        theirs = self._earlier_defaults() if header["format_version"] < 3 else header.get("shaping", {})
        values = {name: tuple(value) if isinstance(value, list) else copy.copy(value) for name, value in theirs.items()}
        values = {
            name: value
            for name, value in values.items()
            if (training_state or name in _SHAPING)
            and self._is_open(name)
            and value != vars(self).get(name, getattr(self, name))
        }
        if not values:
            yield
            return
        with self._undone_on_failure():
            record, shaping = self._assignments, values.keys() & _SHAPING
            self.__dict__.update(values)
            # So that the next file holds them.
            record.before_build, record.names = record.before_build | shaping, record.names | (values.keys() - shaping)
            if shaping and self.built and self._factory.has_coded_inputs:
                self._build_networks_anew()
            self._compiler.forget()
            yield

    @contextlib.contextmanager
    def _with_saved_optimizers(self, header: Header, training_state: bool) -> Iterator[None]:
        """They replace the tuned ones, where those could not take their state."""
        learner, theirs = self._learner, {}
        ours = state.describe(learner.current_optimizers())
        if training_state and learner.is_tuned and ours and header["optimizers"] not in ({}, ours):
            with contextlib.suppress(TypeError, ValueError, KeyError):
                configs = {name: header["compile"][name] for name in header["optimizers"]}
                theirs = keras.saving.deserialize_keras_object(configs)
        if not theirs:
            yield
            return
        with self._undone_on_failure():
            self.compile(**theirs)
            yield

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        undo, owners = private.undo_changes(self), (self._learner, self._assignments)
        before = [dict(vars(owner)) for owner in owners]
        try:
            yield
        except BaseException:
            undo()
            for owner, values in zip(owners, before):
                vars(owner).update(values)
            self._compiler.forget()
            raise

    def _earlier_defaults(self) -> Mapping[str, object]:
        names = (base.__name__ for base in type(self).__mro__ if _is_ours(base))
        name = next((name for name in names if name in _BEFORE_FORMAT_3), "")
        earlier = dict(_BEFORE_FORMAT_3.get(name, {}))
        if name == "DQN" and self.recurrent_units:
            earlier["batch_size"] = 256
        if not self._preset[0]:
            return earlier
        changes = dict(_PRESETS_BEFORE_FORMAT_3.get((name, self._preset[0]), {}))
        if any(model is not None for role, model in self._given.models.items() if role != "encoder"):
            changes = {key: value for key, value in changes.items() if key == "activation"}
        return {key: value for key, value in earlier.items() if key in _SHAPING} | changes

    def _is_open(self, name: str) -> bool:
        """Whether neither the call, an assignment nor a subclass chose it."""
        if name in (self._asked - self._preset[1]) | self._assignments.names | self._assignments.before_build:
            return False
        owners = (base for base in type(self).__mro__ if {name, f"default_{name}"} & vars(base).keys())
        return all(map(_is_ours, owners))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("kerasrl.")
