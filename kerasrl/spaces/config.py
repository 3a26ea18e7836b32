"""Spaces as JSON, and from the old `gym` package."""

from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl.spaces.tables import Columns, Labels

Config = dict[str, Any]

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict", "Sequence")
# What to turn a refused space into.
_STAND_INS = {
    "Text": "a Discrete if it is one of a few strings, or else a Box of character codes, padded to one length",
    "Sequence": "a Box that is padded to the longest length, since a set cannot hold sets",
    "Graph": "a Dict of node features and an adjacency matrix, both padded to the most nodes",
    "OneOf": "a Dict of a Discrete for the choice, and one entry for each alternative",
}


def as_gymnasium(name: str, space: object) -> spaces.Space:
    """A Gymnasium copy of a supported space from Gymnasium or `gym`."""
    return from_config(to_config(space, name))


def to_config(space: Any, name: str = "space", path: tuple[str | int, ...] = (), sets: bool = True) -> Config:
    """Only observations may have `sets`."""
    sets = sets and not name.startswith(("action", "extras"))
    if isinstance(space, Columns):
        return {
            "kind": "Columns",
            "names": space.names,
            "labels": list(map(list, space.labels.items())),
            "gaps": space.gaps,
        }
    if isinstance(space, Labels):
        return {"kind": "Labels", "labels": space.labels, "ordered": space.ordered}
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
        parts = [to_config(child, name, (*path, index), sets) for index, child in enumerate(space.spaces)]
        return {"kind": kind, "spaces": parts}
    if kind == "Sequence" and sets:
        items = to_config(space.feature_space, name, path, sets=False)
        return {"kind": kind, "items": items, "stack": bool(getattr(space, "stack", False))}
    if kind == "Dict":
        children = [[key, to_config(child, name, (*path, key), sets)] for key, child in space.spaces.items()]
        return {"kind": kind, "spaces": children}
    place = name + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)
    kinds = ", ".join(_KINDS if sets else _KINDS[:-1])
    raise TypeError(
        f"Expected `{name}` to be made of Gymnasium's {kinds} spaces. Received: {space!r}"
        f"{f' in `{place}`' if path else ''}. {_remedy(space, name, path)}"
    )


def from_config(config: Config) -> spaces.Space:
    kind = config["kind"]
    if kind == "Columns":
        return Columns(config["names"], dict(config["labels"]), config["gaps"])
    if kind == "Labels":
        return Labels(config["labels"], config["ordered"])
    if kind == "Box":
        shape, dtype = tuple(config["shape"]), config["dtype"]
        return spaces.Box(np.full(shape, config["low"], dtype), np.full(shape, config["high"], dtype), shape, dtype)
    if kind == "Discrete":
        # Gymnasium 1.2.1 has only int64, and no such argument.
        other = {} if config["dtype"] == "int64" else {"dtype": config["dtype"]}
        return spaces.Discrete(config["n"], start=config["start"], **other)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(config["nvec"], config["dtype"], start=config["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(config["n"])
    if kind == "Sequence":
        return spaces.Sequence(from_config(config["items"]), stack=config["stack"])
    if kind == "Tuple":
        return spaces.Tuple(from_config(child) for child in config["spaces"])
    return spaces.Dict([(key, from_config(child)) for key, child in config["spaces"]])


def _compact(bound: np.ndarray) -> object:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def _remedy(space: object, name: str, path: tuple[str | int, ...]) -> str:
    kind = next((base.__name__ for base in type(space).__mro__ if base.__name__ in _STAND_INS), "")
    if "action" in name:
        return "Wrap the environment in `gymnasium.wrappers.TransformAction`, so that it takes a Discrete or a Box."
    stand_in = _STAND_INS.get(kind, "a Box")
    remedy = f"Wrap the environment in `gymnasium.wrappers.TransformObservation` to make it {stand_in}."
    if kind in ("Text", "OneOf") and getattr(space, "is_np_flattenable", False):
        remedy += " `gymnasium.wrappers.FlattenObservation` also gives a Box."
    if path:
        remedy += f" If the agent does not need {path[0]!r}, leave it out with `gymnasium.wrappers.FilterObservation`."
    return remedy
