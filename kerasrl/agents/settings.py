"""Constructor arguments as checked attributes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import keras

from kerasrl import _checks
from kerasrl._schedules import Schedule, or_schedule
from kerasrl._types import Tensor

Constructor = TypeVar("Constructor", bound=Callable[..., None])


class Setting:
    """An attribute that is checked when it is set, and goes into the config.

    A trace holds its value, so setting it later makes the agent trace again.
    A `fixed` one shapes the networks, and cannot change once they are built.
    """

    def __init__(self, check: _checks.Check, fixed: bool = False) -> None:
        self._check, self._fixed = check, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: keras.Model | None, owner: type | None = None) -> Any:
        try:
            return self if agent is None else agent.__dict__[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, agent: keras.Model, value: object) -> None:
        if self._fixed and agent.built:
            raise ValueError(f"`{self._name}` cannot change once the agent is built. Make a new agent.")
        before, value = vars(agent).get(self._name), self._check(self._name, value)
        vars(agent)[self._name] = value
        agent._assignments.note(self._name, shapes_networks=self._fixed)
        if self._selects_other_code(before, value):
            agent._compiler.forget()

    def _selects_other_code(self, before: object, value: object) -> bool:
        return before is not value and not (isinstance(value, int | float) and before == value)


class Live(Setting):
    """A setting whose values reach compiled code as arguments, so that it can change mid-run for free.

    Args:
        schedule_of: Finds the number or the schedule in a value.
    """

    def __init__(self, check: _checks.Check, schedule_of: Callable[[Any], Schedule] = lambda value: value) -> None:
        super().__init__(check)
        self.schedule_of = schedule_of

    def present(self, agent: keras.Model) -> Tensor:
        """A float, or inside compiled code a tensor."""
        return agent._clock.present(self._name, self.schedule_of(vars(agent)[self._name]))

    def _selects_other_code(self, before: object, value: object) -> bool:
        # A word such as "auto" does, where a number only feeds the same code.
        return isinstance(before, str) != isinstance(value, str)


class Scheduled(Live):
    """An agent's attribute that takes a number, or a schedule over the lifetime step count, as `epsilon` does.

    Reading it gives the present value, which inside compiled code is a tensor.

    Example:

    ```python
    class Bold(kerasrl.DQN):
        bonus = kerasrl.Scheduled()

        def __init__(self, bonus=0.1, **kwargs):
            super().__init__(**kwargs)
            self.bonus = bonus
    ```
    """

    def __init__(self, check: _checks.Check = _checks.number(-math.inf, math.inf)) -> None:  # noqa: B008
        super().__init__(or_schedule(check))

    def __get__(self, agent: keras.Model | None, owner: type | None = None) -> Any:
        source = super().__get__(agent, owner)
        return source if agent is None or isinstance(source, str) else self.present(agent)


@functools.cache
def settings_of(cls: type, kind: type[Setting] = Setting) -> dict[str, Any]:
    return {name: setting for name in dir(cls) if isinstance(setting := getattr(cls, name, None), kind)}


def schedules(cls: type, values: Mapping[str, object]) -> dict[str, Schedule]:
    """The number or the schedule behind each live setting, from an agent's `vars`."""
    live = settings_of(cls, Live).items()
    return {name: setting.schedule_of(values[name]) for name, setting in live if not isinstance(values[name], str)}


class AgentType(type):
    """Records a constructor's arguments, and builds the agent once all of its `__init__`s have run."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        if "format_version" in kwargs:
            # The `cls(**config)` of a subclass's own `from_config`.
            return cast(Any, cls)._from_saved(kwargs)
        agent = super().__call__(*args, **kwargs)
        agent._finish_construction(args, kwargs)
        return agent


def takes_every_setting(constructor: Constructor) -> Constructor:
    """Marks a constructor to which a config can pass all settings. Another gets only what it was called with."""

    @functools.wraps(constructor)
    def noting_names(self: keras.Model, **kwargs: object) -> None:
        vars(self).setdefault("_asked", {name for name, value in kwargs.items() if value is not None})
        constructor(self, **kwargs)

    vars(noting_names)["takes_every_setting"] = True
    return cast(Constructor, noting_names)


def argument_names(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if isinstance(base, AgentType) and "__init__" in vars(base)]
    parameters = [p for base in bases for p in inspect.signature(vars(base)["__init__"]).parameters.values()]
    return sorted({parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY})


def refuse_unknown(cls: type, unknown: Mapping[str, object]) -> None:
    """Refuses the arguments that none of an agent's constructors took."""
    if not unknown:
        return
    names = argument_names(cls)
    hint = _checks.nearest(next(iter(unknown)), names)
    if {"learning_rate", "lr"} & unknown.keys():
        hint = " Give it to the optimizer in `compile`."
    raise TypeError(
        f"{cls.__name__} has no argument {', '.join(unknown)}.{hint} Its arguments are: {', '.join(names)}."
    )


def activation(name: str, value: object) -> object:
    if isinstance(value, type):
        raise TypeError(f'Expected `{name}` to be like "relu" or `{value.__name__}()`. Received the class itself.')
    keras.activations.get(value)
    return value


def refuse_beside(network: str, **others: object) -> None:
    """Refuses settings that shape a default network, where the user brought the whole `network`."""
    if clashes := [f"`{name}`" for name, value in others.items() if value]:
        raise ValueError(
            f"{network} replaces the default layers, so it cannot be combined with {', '.join(clashes)}. Pass "
            "your layers as `encoder` instead, without their last one, and the agent adds its own heads."
        )
