"""A recurrent policy's state: any nest of tensors in the agent's hooks, and one vector everywhere else."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl._types import Nest, Tensor
from kerasrl.experience.trajectory import Trajectory
from kerasrl.spaces.actions import Actions


class Previous(NamedTuple):
    """The last step's action and reward, as `data` has them. Both are zeros where an episode starts."""

    action: Tensor
    reward: Tensor


class StateLayout:
    """Packs states like `example`, which is `initial_state(1)`, or None for a policy without one.

    Args:
        previous: The actions, if the policy takes `previous`. The vector then ends with the last action and reward.
        scale: Brings that reward into the units of `data`.

    Attributes:
        size: The length of a packed state, or 0.
    """

    def __init__(
        self, example: Nest, previous: Actions | None = None, scale: Callable[[Tensor], Tensor] = ops.copy
    ) -> None:
        self._example, self._actions, self._scale, self.has_previous = example, previous, scale, previous is not None
        self._parts = [] if example is None else [ops.convert_to_tensor(x) for x in keras.tree.flatten(example)]
        if any(tuple(part.shape[:1]) != (1,) for part in self._parts):
            shapes = [tuple(part.shape) for part in self._parts]
            raise ValueError(f"Expected `initial_state(1)` to return tensors with one row. Received: {shapes}.")
        self._sizes = [math.prod(part.shape) for part in self._parts]
        self._own = sum(self._sizes)
        self.size = self._own + (0 if previous is None else math.prod(previous.shape) + 1)

    def pack(self, state: Nest, action: Tensor | None = None) -> Tensor:
        """Without an `action`, it is the one row with which an episode starts."""
        parts = [] if state is None and not self._parts else keras.tree.flatten(state)
        shapes = [None if part is None else tuple(part.shape[1:]) for part in parts]
        if shapes != (expected := [tuple(part.shape[1:]) for part in self._parts]):
            raise ValueError(
                f"Expected `policy_step` to return a state like `initial_state`'s, with rows of shapes {expected}. "
                f"Received: {shapes}."
            )
        parts = [_reshaped(ops.cast(part, "float32"), (size,)) for part, size in zip(parts, self._sizes)]
        if self.has_previous:
            parts += [ops.zeros((1, self.size - self._own))] if action is None else self._previous_parts(action, ops)
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)

    def unpack(self, packed: Tensor | None) -> Nest:
        if packed is None or not self._parts:
            return None
        parts, start = [], 0
        for example, size in zip(self._parts, self._sizes):
            part = packed if size == self.size else packed[:, start : start + size]
            parts.append(ops.cast(_reshaped(part, tuple(example.shape[1:])), example.dtype))
            start += size
        return keras.tree.pack_sequence_as(self._example, parts)

    def after(self, packed: Tensor, action: Tensor, xp: ModuleType, reward: Tensor | None = None) -> Tensor:
        """The same state, with this for its last action."""
        if not self.has_previous:
            return packed
        return xp.concatenate([packed[:, : self._own], *self._previous_parts(action, xp, reward)], axis=1)

    def for_logged(self, first: np.ndarray, steps: Trajectory) -> np.ndarray:
        """Logged `[step]` have no states, so each gets the `first`, with the action and the reward before it."""
        states = np.broadcast_to(first, (len(steps.reward), self.size))
        if not self.has_previous:
            return states
        following = np.roll(self.after(states, steps.action, np, steps.reward), 1, axis=0)
        return np.where(steps.starts()[:, None], first, following)

    def previous(self, packed: Tensor | None) -> dict[str, Previous]:
        """The keyword for a policy that takes it, from states under any leading axes."""
        if self._actions is None or packed is None:
            return {}
        action, reward = packed[..., self._own : -1], packed[..., -1]
        action = ops.cast(action if self._actions.shape else action[..., 0], self._actions.dtype.name)
        return {"previous": Previous(action, self._scale(reward))}

    def _previous_parts(self, action: Tensor, xp: ModuleType, reward: Tensor | None = None) -> list[Tensor]:
        """A reward that is still to come is NaN, so that it cannot be forgotten."""
        action = np.asarray(action, np.float32) if xp is np else ops.cast(action, "float32")
        action = xp.reshape(action, (-1, self.size - self._own - 1))
        return [action, action[:, :1] * math.nan if reward is None else reward[:, None]]


def _reshaped(batch: Tensor, shape: tuple[int, ...]) -> Tensor:
    return batch if tuple(batch.shape[1:]) == shape else ops.reshape(batch, (-1, *shape))
