"""What an agent sees before it acts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kerasrl._types import Tensor

Index = int | slice | list[int] | np.ndarray | tuple[int | slice | np.ndarray, ...]


class Frame(NamedTuple):
    """The leaves of observations, and their action masks if there are any. All share their leading axes."""

    leaves: tuple[Tensor, ...]
    mask: Tensor | None = None

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.leaves if self.mask is None else (*self.leaves, self.mask)

    @property
    def masked(self) -> bool:
        return self.mask is not None

    @property
    def size(self) -> int:
        """The length of the first axis."""
        return len(self.leaves[0])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Frame":
        leaves = tuple([function(leaf) for leaf in self.leaves])
        return Frame(leaves, None if self.mask is None else function(self.mask))

    def at(self, index: Index) -> "Frame":
        return self.map(lambda array: array[index])

    def copy(self) -> "Frame":
        return self.map(np.array)

    def write(self, index: Index, source: "Frame") -> None:
        for array, value in zip(self.arrays, source.arrays):
            array[index] = value


def concatenate(frames: Sequence[Frame]) -> Frame:
    leaves = tuple([np.concatenate(parts) for parts in zip(*[frame.leaves for frame in frames])])
    return Frame(leaves, np.concatenate([frame.arrays[-1] for frame in frames]) if frames[0].masked else None)
