"""From a replay to an off-policy agent's batches. A cycle's samples go to the device together, and raw."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl.memory.prioritized import PrioritizedReplayBuffer
from kerasrl.training.updates import Report, Updates

# One call's samples stay below this, so that a long cycle on images needs no more memory than a short one.
_BYTES_PER_CALL = 1 << 26
_UPDATES_PER_CALL = 256


class ReplayUpdates:
    """Runs any number of updates, in calls of about `usual`.

    Args:
        own_sampling: Whether the agent overrides `sample_batch`. If not, one draw serves a whole call.
    """

    def __init__(self, agent: keras.Model, usual: int, own_sampling: bool) -> None:
        self.agent, self._own_sampling, self._size = agent, own_sampling, agent.batch_size
        batch_bytes = 2 * sum(array.nbytes for array in agent._interface.zeros((1,), False)) * self._size
        most = max(min(usual, _UPDATES_PER_CALL, _BYTES_PER_CALL // batch_bytes), 1)
        prioritized = isinstance(agent.replay, PrioritizedReplayBuffer)
        self._updates = Updates(agent, self._batches, most, self._size if prioritized else 0)

    def trace_on_example(self) -> list[str] | None:
        rows, interface = (self._updates.most * self._size,), self.agent._interface
        samples: dict[str, Any] = {name: np.zeros(rows, np.float32) for name in ("reward", "discount", "weight")}
        samples["action"] = np.zeros(rows + interface.actions.shape, interface.actions.dtype)
        leaves, mask = interface.split(interface.zeros(rows, bool(self.agent._state.masked)))
        for prefix in ("", "next_"):
            samples[prefix + "observation"] = interface.observations.nest(leaves)
            if mask is not None:
                samples[prefix + "action_mask"] = mask
        try:
            self._updates.trace({"samples": samples})
        except KeyError:
            # `train_step` wants a key that the user's `sample_batch` will add.
            if not self._own_sampling:
                raise
        return self._updates.names

    def __call__(self, count: int) -> Report | None:
        total = None
        while count > 0:
            now = min(count, self._updates.most)
            count -= now
            samples = self._sample(now)
            index = samples.pop("index", None)
            report = self._updates({"samples": samples}, now)
            if report.priority is not None and index is not None:
                self.agent.replay._prioritize(index[: now * self._size], report.priority.ravel())
            total = report if total is None else total + report
        return total

    def _sample(self, count: int) -> Any:
        """A call's batches end to end, of which the first `count` will be used."""
        most = self._updates.most
        if not self._own_sampling:
            return self.agent.replay.sample(most * self._size)
        batches = [self.agent.sample_batch() for _ in range(count)]
        if (sizes := {len(array) for array in keras.tree.flatten(batches)}) != {self._size}:
            raise ValueError(f"Expected `sample_batch` to give arrays of {self._size} rows. Received: {sizes}.")
        return keras.tree.map_structure(_join, *batches, *[batches[0]] * (most - count))

    def _batches(self, inputs: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
        agent = self.agent
        samples = keras.tree.map_structure(lambda x: ops.reshape(x, (-1, self._size, *x.shape[1:])), inputs["samples"])

        def batch_at(index: Any) -> dict[str, Any]:
            data: dict[str, Any] = keras.tree.map_structure(lambda x: x[index], samples)
            for name in ("observation", "next_observation"):
                data[name] = agent._coder.encode(agent._interface.observations.flatten(data[name]))
            data["reward"], data["action"] = agent._scale_rewards(data["reward"]), agent._to_actor_units(data["action"])
            return data

        return batch_at


def _join(*arrays: Any) -> np.ndarray:
    joined = np.concatenate(arrays)
    return joined.astype(np.float32) if joined.dtype == np.float64 else joined
