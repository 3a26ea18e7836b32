"""What compiled code takes from an environment as constants, so that a change to any of it is noticed."""

import inspect
import zlib
from collections.abc import Hashable, Iterator, Mapping

import keras
import numpy as np

# How far to look into attributes that are objects, and the largest array whose contents are compared.
_DEPTH = 3
_LARGEST_SUMMED = 1 << 20


def constants_of(env: object) -> dict[str, Hashable]:
    """Its attributes, its class's, and the numbers that its methods read from their modules."""
    found = {name: _summary(value, _DEPTH) for name, value in _attributes(env).items()}
    for method in filter(inspect.isfunction, _attributes(env).values()):
        for name in method.__code__.co_names:
            if isinstance(value := method.__globals__.get(name), int | float | np.ndarray):
                found[f"the global {name}"] = _summary(value, 0)
    return found


def variables_of(env: object) -> list[keras.Variable]:
    """Those among its attributes, and in those that are layers. Compiled code reads their present values."""
    found: dict[int, keras.Variable] = {}
    for value in _leaves(list(_attributes(env).values())):
        held = value.variables if isinstance(value, keras.Layer) else [getattr(value, "state", value)]
        found |= {id(variable): variable for variable in held if isinstance(variable, keras.Variable)}
    return list(found.values())


class _Same:
    """Equal only for one object, which it keeps alive so that no other takes its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _attributes(env: object) -> dict[str, object]:
    owners = [vars(owner) for owner in (*reversed(type(env).__mro__[:-1]), env)]
    return {name: value for owner in owners for name, value in owner.items() if not name.startswith("__")}


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _summary(value: object, depth: int) -> Hashable:
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_SUMMED:
        return value.shape, value.dtype.name, zlib.crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return tuple(_summary(part, 0) for part in value.get_state())
    if isinstance(value, Mapping):
        return tuple((repr(key), _summary(item, depth)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_summary(item, depth) for item in value)
    opaque = callable(value) or keras.ops.is_tensor(value) or isinstance(value, keras.Variable | property)
    if opaque or not depth or not hasattr(value, "__dict__"):
        return _Same(value)
    return _Same(type(value)), _summary({k: v for k, v in vars(value).items() if not k.startswith("_")}, depth - 1)
