"""Spaces as JSON, and from the old `gym` package."""

from typing import Any

import numpy as np
from gymnasium import spaces

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict")


def as_gymnasium(name: str, space: Any) -> spaces.Space:
    """A Gymnasium copy of a supported space from Gymnasium or `gym`."""
    return from_config(to_config(space, name))


def to_config(space: Any, name: str = "space") -> dict[str, Any]:
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in _KINDS), None)
    if kind == "Box":
        low, high = _compact(space.low), _compact(space.high)
        return {"kind": kind, "low": low, "high": high, "shape": list(space.shape), "dtype": space.dtype.name}
    if kind == "Discrete":
        start, dtype = int(getattr(space, "start", 0)), space.dtype.name
        return {"kind": kind, "n": int(space.n), "start": start, "dtype": dtype}
    if kind == "MultiDiscrete":
        start = getattr(space, "start", np.zeros_like(space.nvec)).tolist()
        return {"kind": kind, "nvec": space.nvec.tolist(), "start": start, "dtype": space.dtype.name}
    if kind == "MultiBinary":
        return {"kind": kind, "n": np.asarray(space.n).tolist()}
    if kind == "Tuple":
        return {"kind": kind, "spaces": [to_config(child, name) for child in space.spaces]}
    if kind == "Dict":
        return {"kind": kind, "spaces": [[key, to_config(child, name)] for key, child in space.spaces.items()]}
    raise TypeError(
        f"Expected `{name}` to be made of Gymnasium's {', '.join(_KINDS)} spaces. Received: {space!r}. "
        "Wrap the environment so that it uses those."
    )


def from_config(config: dict[str, Any]) -> spaces.Space:
    kind = config["kind"]
    if kind == "Box":
        shape, dtype = tuple(config["shape"]), config["dtype"]
        return spaces.Box(np.full(shape, config["low"], dtype), np.full(shape, config["high"], dtype), shape, dtype)
    if kind == "Discrete":
        return spaces.Discrete(config["n"], start=config["start"], dtype=config["dtype"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(config["nvec"], config["dtype"], start=config["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(config["n"])
    if kind == "Tuple":
        return spaces.Tuple(from_config(child) for child in config["spaces"])
    return spaces.Dict([(key, from_config(child)) for key, child in config["spaces"]])


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()
