"""A replay's steps in variables, where a compiled cycle writes and samples them without the host."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Tensor
from kerasrl.backend.nests import arrays_of, filled, outline
from kerasrl.experience.limits import require_memory
from kerasrl.experience.segment import Transitions, new_streams
from kerasrl.experience.storage import Store
from kerasrl.spaces.observations import Observation


class Steps(NamedTuple):
    """A row for each slot, or `[time, copy]` on the way in.

    Attributes:
        link: The slot of the step that follows, or -1.
    """

    frame: Observation
    next_frame: Observation
    action: Tensor
    reward: Tensor
    terminated: Tensor
    extras: Mapping[str, Tensor]
    link: Tensor = None


class DeviceReplay:
    """While it is attached, it holds the store's steps in the same slots, and newer ones that the store lacks.

    The store takes those over whenever it is read, and drops this copy when anyone else writes to it.
    One further slot takes the steps that must not be kept.

    Attributes:
        ahead: How many steps the store has yet to take over.
    """

    def __init__(self, store: Store, copies: int, masked: bool) -> None:
        self._store, self._copies, self._capacity = store, copies, store.capacity
        frame, actions = store.interface.zeros((1,), masked), store.interface.actions
        example = Steps(
            frame=frame,
            next_frame=frame,
            action=np.zeros((1, *actions.shape), actions.dtype),
            reward=np.zeros(1, np.float32),
            terminated=np.zeros(1, bool),
            extras=store.extras.zeros((1,)),
            link=np.zeros(1, np.int32),
        )
        self._outline, arrays = outline(example), arrays_of(example)
        size = store.capacity * sum(array.nbytes for array in arrays)
        require_memory(f"A replay of {store.capacity:,} steps on the device", size, "Lower its `capacity`.")
        self.variables = [
            keras.Variable(ops.zeros((store.capacity + 1, *array.shape[1:]), array.dtype.name), trainable=False)
            for array in arrays
        ]
        self.ahead = 0

    def attach(self) -> None:
        """Takes the store's steps, unless it has them. Later steps start new windows."""
        store = self._store
        if store.mirror is self:
            return
        store.drop_mirror()
        if len(store):
            rows, link = store.contents()
            steps = Steps(rows.frame, rows.next_frame, rows.action, rows.reward, rows.terminated, rows.extras, link)
            for variable, array in zip(self.variables, arrays_of(steps)):
                variable.assign(np.pad(array, [(0, self._capacity + 1 - len(array))] + [(0, 0)] * (array.ndim - 1)))
        store.mirror, self._streams = self, new_streams(self._copies)

    def detach(self) -> None:
        if self._store.mirror is self:
            self._store.drop_mirror()

    def take_newest(self, added: int) -> Transitions:
        """Those of the steps ahead that it still holds, oldest first. `added` counts them too."""
        count, self.ahead = min(self.ahead, self._capacity), 0
        slots = np.arange(added - count, added) % self._capacity
        steps: Steps = filled(self._outline, [variable.numpy()[slots] for variable in self.variables])
        return Transitions(
            frame=steps.frame,
            action=steps.action,
            reward=steps.reward,
            next_frame=steps.next_frame,
            terminated=steps.terminated,
            ended=steps.link < 0,
            stream=self._streams[np.arange(-count, 0) % self._copies],
            extras=dict(steps.extras),
        )

    # On tensors.

    def write(self, steps: Steps, ended: Tensor, position: Tensor, keep: Tensor) -> None:
        """Stores `[time, copy]` steps from this slot on. So each copy's next step lies `copies` slots further."""
        slots = (position + ops.arange(ended.shape[0] * self._copies, dtype="int32")) % self._capacity
        link = ops.where(ended, -1, ops.reshape((slots + self._copies) % self._capacity, ended.shape))
        slots = ops.where(keep, slots, self._capacity)
        for variable, values in zip(self.variables, arrays_of(steps._replace(link=link))):
            backend.scatter(variable, slots, ops.reshape(values, (-1, *values.shape[2:])))

    def reader(self, end: Tensor, gamma: float, n_step: int) -> Callable[[Tensor], Batch]:
        """`Store.gather`, for the steps as they are now. `end` is the slot after the newest."""
        columns: Steps = filled(self._outline, [variable.value for variable in self.variables])
        observations = self._store.interface.observations

        def gather(index: Tensor) -> Batch:
            last, reward = index, backend.gather(columns.reward, index)
            discount = ops.full_like(reward, gamma)
            for _ in range(n_step - 1):
                following = backend.gather(columns.link, last)
                # The newest steps point at slots that are still to be written.
                goes_on = ops.logical_and(following >= 0, (end - 1 - last) % self._capacity >= self._copies)
                last = ops.where(goes_on, following, last)
                reward += ops.where(goes_on, discount * backend.gather(columns.reward, last), 0.0)
                discount = ops.where(goes_on, discount * gamma, discount)
            batch = {name: backend.gather(column, index) for name, column in columns.extras.items()}
            batch |= {
                "action": backend.gather(columns.action, index),
                "reward": reward,
                "weight": ops.ones_like(reward),
            }
            batch["discount"] = ops.where(backend.gather(columns.terminated, last), 0.0, discount)
            for prefix, frames, slots in (("", columns.frame, index), ("next_", columns.next_frame, last)):
                batch[prefix + "observation"] = observations.nest(
                    [backend.gather(leaf, slots) for leaf in frames.leaves]
                )
                if frames.mask is not None:
                    batch[prefix + "action_mask"] = backend.gather(frames.mask, slots)
            return batch

        return gather
