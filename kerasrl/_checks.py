"""Checks of users' arguments. Each takes the argument's name and value, and returns the value cleaned."""

import difflib
import importlib
import math
import numbers
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Check:
    """A finite real number in `[low, high]`, or in `(low, high]` with `above`."""
    wanted = f"above {low}" if above else f"of at least {low}"
    if high < math.inf:
        wanted += f" and at most {high}"

    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"Expected `{name}` to be a number. Received: {value!r}.")
        value = float(value)
        if not (math.isfinite(value) and low <= value <= high) or (above and value == low):
            raise ValueError(f"Expected `{name}` to be a number {wanted}. Received: {value!r}.")
        return value

    return check


def integer(low: int, high: int | None = None) -> Check:
    """A whole number of at least `low`, and at most any `high`. `1e5` counts as one."""

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"Expected `{name}` to be a whole number. Received: {value!r}.")
        if high is not None and not value <= high:
            raise ValueError(f"Expected `{name}` to be at most {high:,}. Received: {value}.")
        if value < low or not (isinstance(value, numbers.Integral) or float(value).is_integer()):
            raise ValueError(f"Expected `{name}` to be a whole number of at least {low}. Received: {value}.")
        return int(value)  # type: ignore[call-overload]

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | int | np.bool_) or value not in choices:
            raise ValueError(f"Expected `{name}` to be one of {list(choices)}. Received: {value!r}.")
        return choices[choices.index(value)]

    return check


def instance_of(kind: type, example: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"Expected `{name}` to be like {example}. Received: {value!r}.")
        return value

    return check


count = integer(1)
# Of a layer, and of a run of consecutive steps.
units = integer(1, 2**16)
length = integer(1, 10_000)
fraction = number(0, 1)
positive = number(0, above=True)
non_negative = number(0)
flag = one_of(False, True)


def counts(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"Expected `{name}` to be a list such as (64, 64). Received: {value!r}.")
    return tuple(units(name, item) for item in value)


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence that names what a mistyped word may have meant, or nothing."""
    found = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean `{found[0]}`?" if found else ""


def refuse_legacy_keras(name: str, value: Any) -> None:
    if any(base.__module__.startswith("tf_keras") for base in type(value).__mro__):
        raise TypeError(
            f"`{name}` comes from tf_keras (Keras 2), and kerasrl needs Keras 3. Build it with "
            "`import keras`, and unset TF_USE_LEGACY_KERAS if you import `tensorflow.keras`."
        )


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that an extra provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs `{module}`. Install it, in a clone of kerasrl, with: pip install ".[{extra}]"'
        ) from error
