"""A replay as an HDF5 group. It is written from and read into the buffer's own memory, with no copy."""

import json
import zlib
from collections.abc import Iterator

import h5py
import numpy as np

from kerasrl.experience.replay import ReplayBuffer
from kerasrl.experience.storage import HostStorage
from kerasrl.saving.errors import DamagedFile

GROUP = "kerasrl_replay"
_CHUNK_BYTES = 1 << 24


def write_replay(replay: ReplayBuffer, file: h5py.Group) -> None:
    group = file.create_group(GROUP)
    store = _store(replay)
    group.attrs["header"] = json.dumps(store.header())
    arrays = store.arrays()
    group.attrs["arrays"] = json.dumps(list(arrays))
    for name, array in arrays.items():
        group.create_dataset(name, data=array).attrs["crc32"] = _checksum(array)


def verify_replay(replay: ReplayBuffer | None, file: h5py.Group) -> None:
    """Reads all of it once, because loading overwrites the agent's own and cannot be undone."""
    stated = json.loads(file[GROUP].attrs.get("arrays", "[]"))
    missing = [name for name in stated if name not in file[GROUP]] + ["header"] * ("header" not in file[GROUP].attrs)
    if missing:
        raise DamagedFile(f'The replay in this file is damaged: "{missing[0]}" is missing. Use another copy.')
    header, store = json.loads(file[GROUP].attrs["header"]), _store(replay)
    if (theirs := header.get("extras", {})) != (ours := store.describe_extras()):
        raise ValueError(
            f"The file's replay has the extras {theirs}, and the agent's has {ours}. Give the agent the same `extras`, "
            "or call `load_weights(path, training_state=False)` to load the weights alone."
        )
    if (capacity := header["capacity"]) != store.capacity:
        raise ValueError(
            f"The file's replay has a capacity of {capacity:,}, and the agent's has {store.capacity:,}. Make them "
            "equal, or pass `training_state=False` to load the weights alone."
        )
    for name, dataset in file[GROUP].items():
        if _checksum(dataset) != dataset.attrs.get("crc32"):
            raise DamagedFile(f'The replay in this file is damaged: "{name}" does not match its checksum.')


def read_replay(replay: ReplayBuffer | None, file: h5py.Group) -> None:
    group = file[GROUP]

    def fill(arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            # A uniform replay's file has no priorities.
            if array.size and (name != "priority" or name in group):
                if name not in group:
                    raise DamagedFile(f'The replay in this file is damaged: "{name}" is missing. Use another copy.')
                group[name].read_direct(array)

    _store(replay).restore(json.loads(group.attrs["header"]), fill)


def _store(replay: ReplayBuffer | None) -> HostStorage:
    if replay is None or replay.storage is None:
        raise ValueError("The file holds a replay, and this agent has none. Load it with `training_state=False`.")
    return replay.storage


def _checksum(array: np.ndarray | h5py.Dataset) -> int:
    checksum = 0
    for chunk in _chunks(array):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum


def _chunks(array: np.ndarray | h5py.Dataset) -> Iterator[np.ndarray]:
    rows = max(_CHUNK_BYTES * len(array) // max(array.nbytes, 1), 1)
    return (array[start : start + rows] for start in range(0, len(array), rows))
