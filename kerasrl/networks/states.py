"""A recurrent policy's state: any nest of tensors in the agent's hooks, and one vector everywhere else."""

import math

import keras
from keras import ops

from kerasrl._types import Nest, Tensor


class StateLayout:
    """Packs states like `example`, which is `initial_state(1)`, or None for a policy without one.

    Attributes:
        size: The length of a packed state, or 0.
    """

    def __init__(self, example: Nest) -> None:
        self._example = example
        self._parts = [] if example is None else [ops.convert_to_tensor(x) for x in keras.tree.flatten(example)]
        if any(tuple(part.shape[:1]) != (1,) for part in self._parts):
            shapes = [tuple(part.shape) for part in self._parts]
            raise ValueError(f"Expected `initial_state(1)` to return tensors with one row. Received: {shapes}.")
        self._sizes = [math.prod(part.shape) for part in self._parts]
        self.size = sum(self._sizes)

    def pack(self, state: Nest) -> Tensor:
        parts = keras.tree.flatten(state)
        shapes = [None if part is None else tuple(part.shape[1:]) for part in parts]
        if shapes != (expected := [tuple(part.shape[1:]) for part in self._parts]):
            raise ValueError(
                f"Expected `policy_step` to return a state like `initial_state`'s, with rows of shapes {expected}. "
                f"Received: {shapes}."
            )
        parts = [_reshaped(ops.cast(part, "float32"), (size,)) for part, size in zip(parts, self._sizes)]
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)

    def unpack(self, packed: Tensor) -> Nest:
        parts, start = [], 0
        for example, size in zip(self._parts, self._sizes):
            part = packed if size == self.size else packed[:, start : start + size]
            parts.append(ops.cast(_reshaped(part, tuple(example.shape[1:])), example.dtype))
            start += size
        return keras.tree.pack_sequence_as(self._example, parts)


def _reshaped(batch: Tensor, shape: tuple[int, ...]) -> Tensor:
    return batch if tuple(batch.shape[1:]) == shape else ops.reshape(batch, (-1, *shape))
