"""The infos of a vector environment: a dict of arrays, in which `_key` says who gave `key`."""

from collections.abc import Mapping, Sequence

import numpy as np

from kerasrl.envs.environment import Info

# Where same-step autoreset puts the last observation: in Gymnasium 1, in gym 0.26, and before that.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def as_dict(info: Info | Sequence[Info]) -> Info:
    """Also takes one info for each environment, as `DictInfoToList` gives them."""
    if isinstance(info, Mapping):
        return info
    merged: dict[str, np.ndarray] = {}
    for row, own in enumerate(info):
        for key, value in own.items():
            if key not in merged:
                merged[key], merged[f"_{key}"] = np.full(len(info), None), np.zeros(len(info), bool)
            merged[key][row], merged[f"_{key}"][row] = value, True
    return merged


def row_info(info: Info, row: int) -> dict[str, object]:
    """One environment's part."""
    return {
        key: row_info(value, row) if isinstance(value, Mapping) else value[row]
        for key, value in info.items()
        if not (str(key).startswith("_") and key[1:] in info)
        and (f"_{key}" not in info or info[f"_{key}"][row])
        and (isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.ndim and len(value) > row))
    }


def final_key(info: Info) -> str | None:
    return next((key for key in _FINAL_KEYS if key in info), None)


def final_observation(info: Info, row: int) -> object:
    """The last observation of an episode that the environment reset in the same step, or None."""
    if (key := final_key(info)) is None:
        return None
    return row_info(info[key], row) if isinstance(info[key], Mapping) else info[key][row]


def final_info(info: Info, row: int) -> dict[str, object]:
    """The info that goes with `final_observation`."""
    final = info.get("final_info", info)
    return row_info(final, row) if isinstance(final, Mapping) else dict(final[row] or {})
