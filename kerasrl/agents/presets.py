"""Named settings, from `presets.toml`. They are only arguments, so a saved agent does not depend on them."""

import copy
import functools
import importlib.resources
import tomllib
from collections.abc import Mapping
from typing import Any

import keras
from keras.optimizers import schedules

from kerasrl import _checks
from kerasrl._schedules import BySteps
from kerasrl.agents.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from kerasrl.experience.replay import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer

Settings = dict[str, Any]

_OWN = (BySteps, GaussianNoise, OrnsteinUhlenbeckNoise, ReplayBuffer, PrioritizedReplayBuffer, HindsightReplayBuffer)
# What the key `class` of a table may name.
_CLASSES: dict[str, type] = {cls.__name__: cls for cls in _OWN} | {
    name: cls for module in (keras.optimizers, schedules) for name, cls in vars(module).items() if isinstance(cls, type)
}
# A table of one of these names needs a `class`.
OBJECTS = ("replay", "noise", "learning_rate", "schedule")


class Presets:
    """A class's `presets`. A subclass has those of the nearest built-in agent."""

    def __get__(self, agent: object, cls: type) -> dict[str, Settings]:
        tables = _tables()
        for base in cls.__mro__:
            if (name := keras.saving.get_registered_name(base)).startswith("kerasrl>"):
                return copy.deepcopy(tables.get(name.removeprefix("kerasrl>"), {}))
        return {}


def make_agent(cls: Any, name: str, overrides: Mapping[str, object]) -> Any:
    preset = choose(cls.presets, name, cls.__name__)
    if any(isinstance(value, keras.Model) for key, value in overrides.items() if key != "encoder"):
        # These shape the default networks.
        preset = {key: value for key, value in preset.items() if key not in ("hidden_units", "dueling")}
    arguments, optimizers = split(merge(preset, overrides))
    agent = cls(**arguments)
    vars(agent)["_preset"] = name, preset.keys() - overrides.keys()
    agent.compile(**optimizers)
    return agent


def choose(presets: Mapping[str, Settings], name: str, agent: str) -> Settings:
    if not isinstance(name, str) or name not in presets:
        known = ", ".join(presets) or "none"
        raise ValueError(f"{agent} has no preset {name!r}.{_checks.nearest(name, presets)} It has: {known}.")
    return presets[name]


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """A table changes the keys that it has. One that names a `class` replaces the whole table."""
    merged = dict(base)
    for key, value in changes.items():
        edits = isinstance(value, dict) and isinstance(base.get(key), dict) and not _names_class(value)
        merged[key] = merge(base[key], value) if edits else value
    return merged


def split(settings: Mapping[str, object]) -> tuple[Settings, Settings]:
    """The arguments of the constructor and those of `compile`, with objects in place of tables.

    An optimizer's table with no `class` stays a dict, which `compile` takes as changes to the tuned one.
    """
    settings = dict(settings)
    if "learning_rate" in settings:
        rate = {"learning_rate": settings.pop("learning_rate")}
        if not isinstance(optimizer := settings.get("optimizer", {}), dict) or "class_name" in optimizer:
            raise ValueError("Pass `optimizer` or `learning_rate`, and not both.")
        for name, table in settings.items():
            if name.endswith("_optimizer") and isinstance(table, dict) and "class" in table:
                settings[name] = rate | table
        settings["optimizer"] = optimizer | rate
    made = {name: _make(name, value) for name, value in settings.items()}
    optimizers = {name: made.pop(name) for name in settings if name.endswith("optimizer")}
    return made, optimizers


def _names_class(table: Mapping[str, object]) -> bool:
    """In our way, or in that of Keras's configs."""
    return isinstance(table.get("class", table.get("class_name")), str)


def _make(name: str, value: object) -> object:
    if name == "learning_rate" and type(value) is int:
        return float(value)
    if not isinstance(value, dict) or "class_name" in value:
        return value
    if not (_names_class(value) or name in OBJECTS or name.endswith("optimizer")):
        return value
    renamed = {key.replace("-", "_"): item for key, item in value.items()}
    arguments = {key: _make(key, item) for key, item in renamed.items()}
    if name.endswith("optimizer") and "class" not in arguments:
        return arguments
    if not isinstance(kind := arguments.pop("class", None), str) or kind not in _CLASSES:
        raise ValueError(
            f"Expected the `class` of `{name}` to name a replay, a noise, an optimizer or a schedule. "
            f"Received: {kind!r}.{_checks.nearest(kind, _CLASSES)}"
        )
    return _CLASSES[kind](**arguments)


@functools.cache
def _tables() -> dict[str, dict[str, Settings]]:
    return tomllib.loads(importlib.resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))
