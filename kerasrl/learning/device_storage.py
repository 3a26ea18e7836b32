"""A replay's steps in variables, where a compiled cycle writes and samples them without the host."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Tensor
from kerasrl.experience.limits import require_memory
from kerasrl.experience.priorities import Priorities, tree_of
from kerasrl.experience.storage import HostStorage
from kerasrl.experience.trajectory import Trajectory, new_streams
from kerasrl.spaces.observations import Observation


class DeviceStorage:
    """While it is attached, it holds the host's steps in the same slots, and newer ones that the host lacks.

    The host takes those over whenever it is read, and drops this copy when anyone else writes to it.
    One further slot takes the steps that must not be kept.

    Attributes:
        ahead: How many steps the host has yet to take over.
    """

    xp = ops

    def __init__(self, host: HostStorage, copies: int, masked: bool) -> None:
        self._host, self._copies, self._capacity, self.spec = host, copies, host.capacity, host.spec
        example = self._stored(Trajectory.zeros(host.spec, (1,), masked))
        size = host.capacity * (sum(array.nbytes for array in example.arrays) + 8)
        require_memory(f"A replay of {host.capacity:,} steps on the device", size, "Lower its `capacity`.")
        self.variables: list[keras.Variable] = []
        self._columns = example.map(lambda row: self._variable((host.capacity + 1, *row.shape[1:]), row.dtype.name))
        self._neighbours = [self._variable((host.capacity + 1,), "int32") for _ in ("earlier", "later")]
        if host.prioritized:
            levels = [self._variable(level.shape, "float32") for level in tree_of(np.zeros(0), host.capacity)]
            self.priorities = Priorities(self, host.capacity, levels, self._variable((1,), "float32"))
        self.ahead = 0

    def attach(self) -> None:
        """Takes the host's steps, unless it has them. Later steps start new episodes."""
        host = self._host
        if host.mirror is self:
            return
        host.drop_mirror()
        if len(slots := np.arange(len(host))):
            arrays = [*host.contents().arrays, host.preceding(slots), host.following(slots)]
            for variable, array in zip(self.variables, arrays):
                padding = [(0, self._capacity + 1 - len(array))] + [(0, 0)] * (array.ndim - 1)
                variable.assign(np.pad(array, padding).astype(variable.dtype, copy=False))
        if host.prioritized:
            values, highest = (host.priorities.levels[0], host.priorities.highest) if len(slots) else (slots, [1.0])
            levels = tree_of(values[: self._capacity].astype(np.float32), self._capacity)
            for variable, array in zip([*self.priorities.levels, self.priorities.highest], [*levels, highest]):
                variable.assign(np.asarray(array, np.float32))
        host.mirror, self._streams = self, new_streams(self._copies)

    def detach(self) -> None:
        if self._host.mirror is self:
            self._host.drop_mirror()

    def take_newest(self, added: int) -> Trajectory:
        """Those of the steps ahead that it still holds, oldest first. `added` counts them too."""
        count, self.ahead = min(self.ahead, self._capacity), 0
        slots = np.arange(added - count, added) % self._capacity
        steps = self._columns.map(lambda variable: variable.numpy()[slots])
        return steps._replace(stream=self._streams[np.arange(-count, 0) % self._copies])

    def read_priorities(self) -> tuple[np.ndarray, float]:
        return self.priorities.levels[0].numpy(), self.priorities.highest.numpy().item()

    def write(self, trajectory: Trajectory, position: Tensor, keep: Tensor) -> None:
        """Stores `[time, copy]` from this slot on. So each copy's next step lies `copies` slots further."""
        size, capacity = trajectory.shape[0] * self._copies, self._capacity
        slots = (position + ops.arange(size, dtype="int32")) % capacity
        steps = self._stored(trajectory).map(lambda values: ops.reshape(values, (size, *values.shape[2:])))
        neighbours = [
            (slots - self._copies) % capacity,
            ops.where(steps.ended, slots, (slots + self._copies) % capacity),
        ]
        slots = ops.where(keep, slots, capacity)
        for variable, values in zip(self.variables, [*steps.arrays, *neighbours]):
            backend.scatter(variable, slots, values)
        if self._host.prioritized:
            self.priorities.add(slots)
        # On JAX, the loop of updates can read only values from outside it, and no variable that it does not carry.
        self._steps, self._newest = self._columns.map(lambda variable: variable.value), position + size - 1
        self._earlier, self._later = (variable.value for variable in self._neighbours)

    # As a `Storage`, after `write`.

    def observation(self, slots: Tensor) -> Observation:
        return self._steps.observation.map(lambda column: backend.gather(column, slots))

    def next_observation(self, slots: Tensor) -> Observation:
        return self._steps.next_observation.map(lambda column: backend.gather(column, slots))

    def outcome(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return backend.gather(self._steps.reward, slots), backend.gather(self._steps.terminated, slots)

    def action(self, slots: Tensor) -> Tensor:
        return backend.gather(self._steps.action, slots)

    def extras(self, slots: Tensor) -> dict[str, Tensor]:
        return {name: backend.gather(column, slots) for name, column in self._steps.extras.items()}

    def state(self, slots: Tensor) -> Tensor | None:
        return None if self._steps.state is None else backend.gather(self._steps.state, slots)

    def following(self, slots: Tensor) -> Tensor:
        # The newest steps point at slots that are still to be written.
        is_written = (self._newest - slots) % self._capacity >= self._copies
        return ops.where(is_written, backend.gather(self._later, slots), slots)

    def preceding(self, slots: Tensor) -> Tensor:
        earlier = backend.gather(self._earlier, slots)
        return ops.where(ops.equal(self.following(earlier), slots), earlier, slots)

    def walk(self, move: Callable[[Tensor], Tensor], slots: Tensor, count: int) -> Tensor:
        return ops.transpose(backend.scan(lambda at, _: (move(at), at), slots, ops.arange(count + 1), [])[1])

    def take(self, column: keras.Variable, index: Tensor) -> Tensor:
        return backend.gather(column.value, index)

    def put(self, column: keras.Variable, index: Tensor, values: Tensor) -> None:
        backend.scatter(column, index, values)

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        return ops.cast(values, dtype)

    def _stored(self, steps: Trajectory) -> Trajectory:
        state = steps.state if self._host.keeps_states else None
        return steps._replace(valid=None, stream=None, state=state, next_state=None)

    def _variable(self, shape: tuple[int, ...], dtype: str) -> keras.Variable:
        self.variables.append(keras.Variable(ops.zeros(shape, dtype), trainable=False))
        return self.variables[-1]
