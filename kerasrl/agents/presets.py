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
from kerasrl.memory.hindsight import HindsightReplayBuffer
from kerasrl.memory.prioritized import PrioritizedReplayBuffer
from kerasrl.memory.replay import ReplayBuffer

Settings = dict[str, Any]

_OWN = (BySteps, GaussianNoise, OrnsteinUhlenbeckNoise, ReplayBuffer, PrioritizedReplayBuffer, HindsightReplayBuffer)
# What the key `class` of a table may name.
_CLASSES: dict[str, type] = {cls.__name__: cls for cls in _OWN} | {
    name: cls for module in (keras.optimizers, schedules) for name, cls in vars(module).items() if isinstance(cls, type)
}


class Presets:
    """A class's `presets`. A subclass has those of the nearest built-in agent."""

    def __get__(self, agent: object, cls: type) -> dict[str, Settings]:
        tables = _tables()
        for base in cls.__mro__:
            if (name := keras.saving.get_registered_name(base)).startswith("kerasrl>"):
                return copy.deepcopy(tables[name.removeprefix("kerasrl>")])
        return {}


def make_agent(cls: Any, name: str, overrides: Mapping[str, object]) -> Any:
    preset = choose(cls.presets, name, cls.__name__)
    if any(isinstance(value, keras.Model) for key, value in overrides.items() if key != "encoder"):
        # These shape the default networks.
        preset = {key: value for key, value in preset.items() if key not in ("hidden_units", "dueling")}
    arguments, optimizers = split(preset | overrides)
    agent = cls(**arguments)
    agent.compile(**optimizers)
    return agent


def choose(presets: Mapping[str, Settings], name: str, agent: str) -> Settings:
    if not isinstance(name, str) or name not in presets:
        known = ", ".join(presets) or "none"
        raise ValueError(f"{agent} has no preset {name!r}.{_checks.nearest(name, presets)} It has: {known}.")
    return presets[name]


def split(settings: Mapping[str, object]) -> tuple[Settings, Settings]:
    """The arguments of the constructor and those of `compile`, with objects in place of tables."""
    settings = dict(settings)
    if "learning_rate" in settings:
        optimizer = settings.get("optimizer", {"class": "Adam"})
        if not isinstance(optimizer, Mapping):
            raise ValueError("Pass `optimizer` or `learning_rate`, and not both.")
        settings["optimizer"] = {**optimizer, "learning_rate": settings.pop("learning_rate")}
    made = {name: _make(name, value) for name, value in settings.items()}
    optimizers = {name: made.pop(name) for name in settings if name.endswith("optimizer")}
    return made, optimizers


def _make(name: str, value: object) -> object:
    if not isinstance(value, Mapping) or name == "extras":
        return value
    arguments = {key: _make(key, item) for key, item in value.items()}
    if not isinstance(kind := arguments.pop("class", None), str) or kind not in _CLASSES:
        raise ValueError(
            f"Expected the `class` of `{name}` to name a replay, a noise, an optimizer or a schedule. "
            f"Received: {kind!r}.{_checks.nearest(kind, _CLASSES)}"
        )
    return _CLASSES[kind](**arguments)


@functools.cache
def _tables() -> dict[str, dict[str, Settings]]:
    return tomllib.loads(importlib.resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))
