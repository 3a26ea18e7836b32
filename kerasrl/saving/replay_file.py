"""A replay as an HDF5 group. It is written from and read into the buffer's own memory, with no copy."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from kerasrl.memory.replay import ReplayBuffer
from kerasrl.saving.state import DamagedFile

GROUP = "kerasrl_replay"
_CHUNK_BYTES = 1 << 24


def is_kept(replay: ReplayBuffer | None) -> bool:
    return replay is not None and replay.persist and len(replay) > 0


def write_replay(replay: Any, file: h5py.File) -> None:
    group = file.create_group(GROUP)
    group.attrs["header"] = json.dumps(replay._header())
    for name, array in replay._arrays().items():
        group.create_dataset(name, data=array).attrs["crc32"] = _checksum(array)


def verify_replay(replay: Any, file: h5py.File) -> None:
    """Reads all of it once, because loading overwrites the agent's own and cannot be undone."""
    capacity = json.loads(file[GROUP].attrs["header"])["capacity"]
    if capacity != replay.capacity:
        raise ValueError(
            f"The file's replay has a capacity of {capacity:,}, and the agent's has {replay.capacity:,}. Make them "
            "equal, or pass `training_state=False` to load the weights alone."
        )
    for name, dataset in file[GROUP].items():
        if _checksum(dataset) != dataset.attrs["crc32"]:
            raise DamagedFile(f'The replay in this file is damaged: "{name}" does not match its checksum.')


def read_replay(replay: Any, file: h5py.File) -> None:
    group = file[GROUP]

    def fill(arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            # A uniform replay's file has no priorities.
            if array.size and (name != "priority" or name in group):
                group[name].read_direct(array)

    replay._restore(json.loads(group.attrs["header"]), fill)


def _checksum(array: Any) -> int:
    checksum = 0
    for chunk in _chunks(array):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum


def _chunks(array: Any) -> Iterator[np.ndarray]:
    rows = max(_CHUNK_BYTES * len(array) // max(array.nbytes, 1), 1)
    return (array[start : start + rows] for start in range(0, len(array), rows))
