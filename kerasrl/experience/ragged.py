"""Sets as a replay holds them: without their padding, as a `bytes` for each step and array."""

from collections.abc import Mapping, Sequence

import numpy as np

from kerasrl.spaces.observations import Observation
from kerasrl.spaces.sets import FEWEST_SLOTS, extents, slots_for
from kerasrl.spaces.spec import Spec

Named = dict[str, np.ndarray]


class Ragged:
    """Leaves an observation without sets as it is.

    Attributes:
        slots: What each set is padded to again. It fits the largest so far, so that all batches have one shape.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec, self.slots = spec, [FEWEST_SLOTS] * len(spec.sets)

    def pack(self, observation: Observation) -> Sequence[np.ndarray]:
        if not self.slots:
            return observation.arrays
        arrays = list(self._spec.fitted(observation).arrays)
        for number, each in enumerate(self._spec.sets):
            ends = extents(arrays[each.mask]).tolist()
            self.slots[number] = max(self.slots[number], slots_for(max(ends)))
            for index in self._spec.arrays_of(each, observation.masked):
                arrays[index] = np.fromiter((row[:end].tobytes() for row, end in zip(arrays[index], ends)), object)
        return arrays

    def unpack(self, packed: Sequence[np.ndarray]) -> Observation:
        if not self.slots:
            return self._spec.from_arrays(packed)
        spec, arrays, masked = self._spec, list(packed), len(packed) > len(self._spec.leaves)
        blanks = spec.zeros((), masked).arrays
        for each, slots in zip(spec.sets, self.slots):
            held = np.arange(slots) < _sizes(packed[each.mask])[:, None]
            for index in spec.arrays_of(each, masked):
                shape, dtype = blanks[index].shape[1:], blanks[index].dtype
                arrays[index] = np.zeros(held.shape + shape, dtype)
                arrays[index][held] = np.frombuffer(b"".join(packed[index]), dtype).reshape(-1, *shape)
        return spec.from_arrays(arrays)


def count_bytes(arrays: Named) -> dict[str, int]:
    return {name: int(_sizes(array).sum()) for name, array in arrays.items() if array.dtype == object}


def joined(arrays: Named) -> Named:
    """For a file: each packed array as all of its bytes, beside the size of each row."""
    flat = dict(arrays)
    for name, array in arrays.items():
        if array.dtype == object:
            flat[name], flat[f"{name}_sizes"] = np.frombuffer(b"".join(array), np.uint8), _sizes(array)
    return flat


def room_for(arrays: Named, totals: Mapping[str, int]) -> Named:
    """Something like what `joined` gave, to read a file into."""
    sizes = {f"{name}_sizes": np.zeros(len(arrays[name]), np.int64) for name in totals}
    return arrays | sizes | {name: np.zeros(total, np.uint8) for name, total in totals.items()}


def split_into(arrays: Named, flat: Named) -> None:
    """The inverse of `joined`."""
    for name, array in arrays.items():
        if array.dtype == object and len(array):
            parts = np.split(flat[name], flat[f"{name}_sizes"].cumsum()[:-1])
            array[:] = np.fromiter((part.tobytes() for part in parts), object)


def _sizes(rows: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int64, len(rows))
