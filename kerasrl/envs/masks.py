"""Where an environment gives its action masks, and the refusal of what looks like one that is given elsewhere.

Those are never used on a guess: `legal_actions` may hold indices or flags, and a `mask` may mark the illegal ones.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from kerasrl.envs.environment import Info, attribute, layers
from kerasrl.spaces.observations import BadValue
from kerasrl.spaces.spec import Spec

MaskSource = Literal["observation", "info", "method"]

_ALLOWED = ("legal", "valid", "avail", "allowed", "possible", "feasible", "permitted", "admissible", "forbidden")
# Looked for where names cannot be listed.
_USUAL_NAMES = [
    prefix + name
    for prefix in ("", "get_")
    for kind in ("legal", "valid", "avail", "available", "allowed", "possible")
    for name in (f"{kind}_actions", f"{kind}_moves", f"{kind}_action_mask", f"{kind}_actions_mask", f"{kind}_mask")
] + ["action_mask", "action_masks", "actions_mask", "get_action_mask", "get_action_masks", "invalid_action_mask"]


def missing_mask(row: int = 0, where: str = "") -> BadValue:
    return BadValue(f'no info["action_mask"]{where}', "Give the mask from `reset` and from every `step`.", row)


def read_masks(env: object) -> object:
    """The value of `action_masks`, which may be a method or an attribute."""
    masks = attribute(env, "action_masks")
    return masks() if callable(masks) else masks


def refuse_unread_mask(env: object, info: Info, spec: Spec, rows: int = 0) -> None:
    """For an environment in which no mask was found. `rows` is the size of a vector environment."""
    width = spec.actions.mask_width
    places = _in_info(info, "info", width, rows), _in_layers(env, width)
    for place in itertools.chain(*places, _in_space(spec.observations.space, "observation", width)):
        raise BadValue(
            f"{place}, which looks like an action mask and is not read,",
            'Give a 1 for each legal action and a 0 for the others in info["action_mask"], under the "action_mask" '
            "key of a Dict observation, or from a method `action_masks()`. A TensorEnv has `action_mask(state)` for "
            "it. If every action may be taken, pass `use_action_mask=False` to the agent.",
        )


def remote_stand_in(env: AsyncVectorEnv) -> object:
    """An object with those usual names of masks that a member has. Members live in other processes."""
    names = [name for name in _USUAL_NAMES if env.call("has_wrapper_attr", name)[0]]
    return SimpleNamespace(**dict.fromkeys(names, ...))


def _in_info(info: Info, label: str, width: int, rows: int) -> Iterator[str]:
    for key, value in info.items():
        is_number = _is_number(value, rows)
        if _is_mask(key, _size(value) == width * (rows or 1)) and not (is_number and "mask" not in key.lower()):
            yield f'{label}["{key}"]'
        elif isinstance(value, Mapping) and label == "info":
            yield from _in_info(value, f'info["{key}"]', width, rows)


def _in_layers(env: object, width: int) -> Iterator[str]:
    # Inner spaces count too, since a wrapper that flattens the observation hides its mask.
    for layer in layers(env):
        space = getattr(layer, "single_observation_space", getattr(layer, "observation_space", None))
        yield from _in_space(space, "observation", width)
        # Not `dir(layer)`: once an object's `__dict__` is touched, CPython reads all its attributes more slowly.
        for name in (*dir(type(layer)), *_USUAL_NAMES, "mask", "masks"):
            if not _is_mask(name, True):
                continue
            # The class comes first, so that no property is run.
            value = getattr(type(layer), name, None)
            if value is not None or (value := getattr(layer, name, None)) is not None:
                fits = callable(value) or isinstance(value, property) or _size(value) == width
                if _is_mask(name, fits) and not isinstance(value, bool if "mask" in name.lower() else int | float):
                    yield f"`{name}`"


def _in_space(space: object, label: str, width: int) -> Iterator[str]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            if _is_mask(key, math.prod(child.shape or ()) == width):
                yield f'{label}["{key}"]'
            yield from _in_space(child, f'{label}["{key}"]', width)
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _in_space(child, f"{label}[{index}]", width)


def _is_mask(name: object, fits: bool) -> bool:
    if not isinstance(name, str) or name.startswith("_"):
        return False
    name = name.lower()
    words, allows = name.split("_"), any(word in name for word in _ALLOWED)
    if "mask" in name and (allows or "action" in name or any(word in ("act", "move", "moves") for word in words)):
        return True
    if allows and ("actions" in name or "moves" in name or name.startswith("action")):
        return True
    # These also name other things, so they count only if they `fit`, with one entry for each action.
    return fits and (words[-1] in ("mask", "masks") or name.removesuffix("able") in _ALLOWED)


def _is_number(value: object, rows: int) -> bool:
    """Whether each environment gave one number, such as a count of its invalid actions."""
    if hasattr(value, "shape"):
        return tuple(value.shape) == ((rows,) if rows else ()) and str(getattr(value, "dtype", "")) != "object"
    return isinstance(value, int | float)


def _size(value: object) -> int:
    if isinstance(value, np.ndarray):
        return sum(map(_size, value.flat)) if value.dtype == object else value.size
    return sum(map(_size, value)) if isinstance(value, list | tuple) else math.prod(getattr(value, "shape", ()))
