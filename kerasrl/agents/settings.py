"""Constructor arguments as checked attributes, and the config that they make."""

import functools
from typing import Any

import keras
import numpy as np

from kerasrl import _checks
from kerasrl._schedules import or_schedule, value_at
from kerasrl.envs import spaces


class Setting:
    """An attribute that is checked when it is set, and goes into the config.

    Compiled code takes its value as a constant, so setting it later makes the agent compile again.
    A `fixed` one shapes the networks, and cannot change once they are built.
    """

    def __init__(self, check: _checks.Check, fixed: bool = False) -> None:
        self._check, self._fixed = check, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        try:
            return self if agent is None else agent.__dict__[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, agent: Any, value: Any) -> None:
        if self._fixed and agent.built:
            raise ValueError(f"`{self._name}` cannot change once the agent is built. Make a new agent.")
        vars(agent)[self._name] = self._check(self._name, value)
        self._changed(agent)

    def _changed(self, agent: Any) -> None:
        agent._runtime.functions.clear()


class Live(Setting):
    """A setting whose values reach compiled code as arguments, so that it can change mid-run for free."""

    def _changed(self, agent: Any) -> None:
        if agent._runtime.constructed:
            agent._state.assigned.add(self._name)


class Scheduled(Live):
    """A number, or a schedule over the lifetime step count. Reading it gives the present value."""

    def __init__(self, check: _checks.Check) -> None:
        super().__init__(or_schedule(check))

    def __set__(self, agent: Any, value: Any) -> None:
        # A word such as "auto" selects other code, where a number only feeds the same code.
        if isinstance(value, str) != isinstance(vars(agent).get(self._name), str):
            agent._runtime.functions.clear()
        super().__set__(agent, value)

    def __get__(self, agent: Any, owner: type | None = None) -> Any:
        source = super().__get__(agent, owner)
        if agent is None or isinstance(source, str):
            return source
        traced = agent._runtime.traced
        return traced[self._name] if traced else value_at(source, agent._state.steps)


@functools.cache
def setting_names(cls: type, kind: type = Setting) -> tuple[str, ...]:
    return tuple(name for name in dir(cls) if isinstance(getattr(cls, name, None), kind))


class AgentType(type):
    """Records a constructor's arguments, and builds the agent once all of its `__init__`s have run."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        agent = super().__call__(*args, **kwargs)
        agent._constructed(args, kwargs)
        return agent


def serialize(name: str, value: Any) -> Any:
    if name in ("observation_space", "action_space"):
        return None if value is None else spaces.to_config(value, name)
    return keras.saving.serialize_keras_object(value.item() if isinstance(value, np.generic) else value)


def deserialize(name: str, value: Any, custom_objects: Any) -> Any:
    if name in ("observation_space", "action_space"):
        return None if value is None else spaces.from_config(value)
    return keras.saving.deserialize_keras_object(value, custom_objects)


def activation(name: str, value: Any) -> Any:
    keras.activations.get(value)
    return value
