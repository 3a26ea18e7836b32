"""What `compile` is given for an optimizer: a whole one, or a dict of changes to the one that the agent has."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras.optimizers import Optimizer
from keras.optimizers.schedules import LearningRateSchedule

from kerasrl import _checks
from kerasrl.backend import private
from kerasrl.learning.optimizer_parts import clone, leaves
from kerasrl.learning.rates import make_assignable

Changes = dict[str, Any]
# By name. Changes stand for the tuned optimizer, which does not exist until the agent is built.
Given = Mapping[str, Optimizer | Changes]


class UnbuiltOptimizer:
    """`agent.optimizer` while the tuned optimizers do not exist yet. It takes assignments for them."""

    built = False
    variables = ()

    _change: Callable[[Changes], None]

    def __init__(self, changes: Changes, change: Callable[[Changes], None]) -> None:
        vars(self).update(changes, _change=change)

    def __getattr__(self, name: str) -> object:
        raise AttributeError(
            f"The optimizer's `{name}` is not known until the agent is built. Call `fit` first, or pass "
            "`observation_space` and `action_space` to the constructor."
        )

    def __setattr__(self, name: str, value: object) -> None:
        self._change({name: value})
        vars(self)[name] = value


def as_optimizer(name: str, value: object) -> Optimizer:
    _checks.refuse_legacy_keras(name, value)
    if not isinstance(value, Optimizer | str | dict):
        raise TypeError(f"Expected `{name}` to be like keras.optimizers.Adam(1e-3). Received: {value!r}.")
    optimizer = keras.optimizers.get(value)
    for leaf in leaves(optimizer):
        _check_rate_function(name, private.learning_rate_source(leaf))
    return optimizer


def combine(earlier: Given, later: Mapping[str, object]) -> dict[str, Optimizer | Changes]:
    """`later` changes only what it names. Its `optimizer` is for all of them, and so comes first."""
    given = dict(earlier)
    for name, value in sorted(later.items(), key=lambda item: item[0] != "optimizer"):
        if isinstance(value, dict) and "class_name" not in value:
            changes = _checked(name, value)
            for each in {name, *given} if name == "optimizer" else {name}:
                before = given.get(each, {})
                given[each] = before | changes if isinstance(before, dict) else clone(before, changes)
        else:
            given = ({} if name == "optimizer" else given) | {name: as_optimizer(name, value)}
    for optimizer in given.values():
        for leaf in () if isinstance(optimizer, dict) else leaves(optimizer):
            make_assignable(leaf)
    return given


def choose(name: str, given: Given, tuned: Optimizer) -> Optimizer:
    """The optimizer of this name, or else the one for all, or else the tuned one."""
    optimizer = tuned
    for key in dict.fromkeys(("optimizer", name)):
        if (value := given.get(key, {})) != {}:
            optimizer = clone(optimizer, value) if isinstance(value, dict) else value
    return optimizer


def _checked(name: str, changes: Changes) -> Changes:
    for key in changes.keys() - _setting_names():
        hint = _checks.nearest("learning_rate" if key == "lr" else key, _setting_names())
        raise ValueError(f"`{key}` is no setting of `{name}`.{hint}")
    if "learning_rate" not in changes:
        return changes
    _check_rate_function(name, rate := changes["learning_rate"])
    return changes | {"learning_rate": rate if callable(rate) else _checks.number(0)("learning_rate", rate)}


@functools.cache
def _setting_names() -> set[str]:
    classes = [cls for cls in vars(keras.optimizers).values() if isinstance(cls, type) and issubclass(cls, Optimizer)]
    return {name for cls in classes for name in inspect.signature(cls).parameters} - {"args", "kwargs"}


def _check_rate_function(name: str, rate: object) -> None:
    if not callable(rate) or isinstance(rate, LearningRateSchedule):
        return
    try:
        inspect.signature(rate).bind()
    except TypeError:
        raise TypeError(
            f"The learning rate of `{name}` takes arguments, but Keras calls such a function with none. For a rate "
            "that changes, use a LearningRateSchedule or the callback LearningRateScheduler."
        ) from None
