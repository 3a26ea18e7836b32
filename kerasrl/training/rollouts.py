"""From a segment to an on-policy agent's batches: values, advantages and minibatches, in the update's own call."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl.memory.limits import require_memory
from kerasrl.memory.segment import Segment
from kerasrl.ops import generalized_advantages
from kerasrl.training import acting
from kerasrl.training.updates import Report, Updates

# A recurrent agent learns from sequences of at least this many steps, where the rollout is that long.
_MIN_SEQUENCE = 16


class RolloutUpdates:
    """The updates for segments of one shape.

    The weights do not change during a rollout. So acting need not record values or log-probabilities:
    one batched pass before the first update gives them, and gives them exactly as the loss will.
    """

    def __init__(self, agent: keras.Model, shape: tuple[int, int]) -> None:
        self.agent, self.shape = agent, shape
        length, width = shape
        frame_bytes = sum(array.nbytes for array in agent._interface.zeros((1,), False))
        require_memory(
            f"A rollout of {length * width:,} steps", 2.0 * frame_bytes * length * width, "Lower `rollout_steps`."
        )
        # Each row lists the steps of one sample, as positions in the flattened segment.
        self._rows = np.arange(length * width, dtype=np.int32)
        steps_per_row = 1
        if agent._state_size:
            steps_per_row = next((n for n in range(_MIN_SEQUENCE, length) if length % n == 0), length)
            self._rows = self._rows.reshape(-1, steps_per_row, width).swapaxes(1, 2).reshape(-1, steps_per_row)
        self._passes, self._splits = agent._minibatches(len(self._rows), steps_per_row)
        self._batch_size = -(-len(self._rows) // self._splits)
        # Only an algorithm of the user's can want them, and for images they double the data.
        self._wants_next = not type(agent).train_step.__module__.startswith("kerasrl.agents")
        self._updates = Updates(agent, self._batches, self._passes * self._splits)

    def trace(self) -> list[str] | None:
        agent = self.agent
        segment = Segment(agent._interface, *self.shape, bool(agent._state.masked), agent._state_size)
        self._updates.trace(self._inputs(segment, np.random.default_rng(0)))
        return self._updates.names

    def __call__(self, segment: Segment) -> Report:
        return self._updates(self._inputs(segment, self.agent._state.rng), self._updates.most)

    def _inputs(self, segment: Segment, rng: np.random.Generator) -> dict[str, Any]:
        flags = [
            segment.reward,
            segment.terminated,
            segment.ended,
            segment.valid,
            truncation_values(self.agent, segment),
        ]
        inputs = {"frames": segment.frames, "action": segment.action, "flags": np.array(flags, np.float32)}
        if segment.states is not None:
            inputs["states"] = segment.states
        if self._wants_next:
            inputs["next_frames"] = segment.next_frames()
        if self._splits > 1:
            # -1 is padding, spread over the last column so that no batch is left nearly empty.
            order = np.full((self._passes, self._batch_size * self._splits), -1, np.int32)
            for row in order:
                row[: len(self._rows)] = rng.permutation(len(self._rows))
            inputs["order"] = order.reshape(self._passes, -1, self._splits).swapaxes(1, 2).reshape(-1, self._batch_size)
        return inputs

    def _batches(self, inputs: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
        agent, interface = self.agent, self.agent._interface
        steps = self._steps(inputs)
        if agent._state_size:
            steps = keras.tree.map_structure(lambda x: ops.take(x, self._rows, axis=0), steps)
            steps["initial_state"] = steps["initial_state"][:, 0]

        def batch_at(index: Any) -> dict[str, Any]:
            data = dict(steps)
            if "order" in inputs:
                rows = inputs["order"][index]
                data = keras.tree.map_structure(lambda x: ops.take(x, ops.maximum(rows, 0), axis=0), steps)
                real = ops.cast(rows >= 0, "float32")
                data["weight"] *= real[:, None] if agent._state_size else real
            for prefix in ("", "next_") if self._wants_next else ("",):
                leaves, mask = interface.split(data.pop(prefix + "frame"))
                data[prefix + "observation"] = agent._coder.encode(leaves)
                if mask is not None:
                    data[prefix + "action_mask"] = mask
            return data

        return batch_at

    def _steps(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Everything that `train_step` gets, with a row for each step."""
        agent, (length, width) = self.agent, self.shape
        size = length * width
        reward, terminated, ended, valid, truncation_value = (inputs["flags"][row] for row in range(5))
        frame, action = list(map(_rows, inputs["frames"])), _rows(inputs["action"])
        leaves, mask = agent._interface.split(frame)
        options = {} if mask is None else {"action_mask": mask}
        if agent._state_size:
            options["state"] = _rows(inputs["states"])
        policy, values = agent._policy_and_value(agent._coder.encode(leaves), options, training=False)
        values = ops.reshape(values, (length + 1, width))
        reward, discount = agent._scale_rewards(reward), agent.gamma * (1 - terminated)
        advantage = generalized_advantages(
            rewards=ops.transpose(reward),
            discounts=ops.transpose(discount),
            values=ops.transpose(values[:-1]),
            next_values=ops.transpose(ops.where(ended > 0, truncation_value, values[1:])),
            ends=ops.transpose(ended > 0),
            lambda_=agent.gae_lambda,
        )
        advantage = ops.transpose(advantage)
        figures = {"reward": reward, "discount": discount, "weight": valid}
        figures |= {"advantage": advantage, "return": advantage + values[:-1]}
        steps = {name: _rows(value) for name, value in figures.items()}
        steps["frame"], steps["action"] = [array[:size] for array in frame], action
        steps["log_prob"] = policy.log_prob(ops.concatenate([action, action[:width]]))[:size]
        if self._wants_next:
            steps["next_frame"] = list(map(_rows, inputs["next_frames"]))
        if agent._state_size:
            steps["initial_state"] = options["state"][:size]
            broke = ops.logical_or(ended > 0, valid == 0)
            steps["episode_start"] = _rows(ops.concatenate([ops.zeros_like(broke[:1]), broke[:-1]]))
        return steps


def truncation_values(agent: keras.Model, segment: Segment) -> np.ndarray:
    """The value of each truncated episode's final observation, at its last step, and 0 elsewhere."""
    values = np.zeros(segment.shape, np.float32)
    finals = [final for final in segment.finals if not segment.terminated[final.time, final.column]]
    if finals:
        arrays = [final.frame if final.state is None else [*final.frame, final.state] for final in finals]
        state_value = acting.bind(agent, "state_value", bool(agent._state.masked))
        times, columns = [final.time for final in finals], [final.column for final in finals]
        values[times, columns] = state_value(*map(np.concatenate, zip(*arrays)))[0]
    return values


def _rows(tensor: Any) -> Any:
    return ops.reshape(tensor, (-1, *tensor.shape[2:]))
