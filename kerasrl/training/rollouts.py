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
        self._rows: np.ndarray = np.arange(length * width, dtype=np.int32)
        steps_per_row = self._sequence_length()
        self._sequences = steps_per_row > 0
        if self._sequences:
            self._rows = self._rows.reshape(-1, steps_per_row, width).swapaxes(1, 2).reshape(-1, steps_per_row)
        self._passes, self._splits = agent._minibatches(len(self._rows), steps_per_row or 1)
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
        if self._sequences:
            steps = keras.tree.map_structure(lambda x: ops.take(x, self._rows, axis=0), steps)
        if agent._state_size:
            steps["initial_state"] = steps["initial_state"][:, 0]

        def batch_at(index: Any) -> dict[str, Any]:
            data = dict(steps)
            if "order" in inputs:
                rows = inputs["order"][index]
                data = keras.tree.map_structure(lambda x: ops.take(x, ops.maximum(rows, 0), axis=0), steps)
                real = ops.cast(rows >= 0, "float32")
                data["weight"] *= real[:, None] if self._sequences else real
            for prefix in ("", "next_") if self._wants_next else ("",):
                leaves, mask = interface.split(data.pop(prefix + "frame"))
                data[prefix + "observation"] = agent._coder.encode(leaves)
                if mask is not None:
                    data[prefix + "action_mask"] = mask
            return data

        return batch_at

    def _sequence_length(self) -> int:
        """0 for single steps."""
        length = self.shape[0]
        return self.agent._state_size and next((n for n in range(_MIN_SEQUENCE, length) if length % n == 0), length)

    def _steps(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Everything that `train_step` gets, with a row for each step."""
        agent = self.agent
        reward, terminated, ended, valid, truncation_value = (inputs["flags"][row] for row in range(5))
        grid = {"reward": agent._scale_rewards(reward), "discount": agent.gamma * (1 - terminated), "weight": valid}
        grid |= self._targets(inputs, grid, ended > 0, truncation_value)
        grid |= {"frame": [array[:-1] for array in inputs["frames"]], "action": inputs["action"]}
        if self._wants_next:
            grid["next_frame"] = inputs["next_frames"]
        if self._sequences:
            broke = ops.logical_or(ended > 0, valid == 0)
            grid["episode_start"] = ops.concatenate([ops.zeros_like(broke[:1]), broke[:-1]])
        if agent._state_size:
            grid["initial_state"] = inputs["states"][:-1]
        return keras.tree.map_structure(_rows, grid)

    def _targets(
        self, inputs: dict[str, Any], grid: dict[str, Any], ends: Any, truncation_value: Any
    ) -> dict[str, Any]:
        length, width = self.shape
        policy, values = self._evaluate(inputs, slice(None))
        values = ops.reshape(values, (length + 1, width))
        advantage = generalized_advantages(
            rewards=ops.transpose(grid["reward"]),
            discounts=ops.transpose(grid["discount"]),
            values=ops.transpose(values[:-1]),
            next_values=ops.transpose(ops.where(ends, truncation_value, values[1:])),
            ends=ops.transpose(ends),
            lambda_=self.agent.gae_lambda,
        )
        advantage = ops.transpose(advantage)
        # The last frames have no action yet, so any will do.
        log_prob = policy.log_prob(_rows(ops.concatenate([inputs["action"], inputs["action"][:1]])))
        log_prob = ops.reshape(log_prob, (length + 1, width))[:-1]
        return {"advantage": advantage, "return": advantage + values[:-1], "log_prob": log_prob}

    def _evaluate(self, inputs: dict[str, Any], times: slice) -> Any:
        """The policy and the values at these times, with a row for each frame."""
        agent = self.agent
        leaves, mask = agent._interface.split([_rows(array[times]) for array in inputs["frames"]])
        options = {} if mask is None else {"action_mask": mask}
        if agent._state_size:
            options["state"] = _rows(inputs["states"][times])
        with agent._one_pass():
            return agent._policy_and_value(agent._coder.encode(leaves), options)


class UnrollUpdates(RolloutUpdates):
    """One update from whole unrolls, which older weights acted on. Targets are left to `train_step`."""

    def _inputs(self, segment: Segment, rng: np.random.Generator) -> dict[str, Any]:
        return {**super()._inputs(segment, rng), "log_prob": segment.log_prob}

    def _sequence_length(self) -> int:
        return self.shape[0]

    def _targets(
        self, inputs: dict[str, Any], grid: dict[str, Any], ends: Any, truncation_value: Any
    ) -> dict[str, Any]:
        last = ops.where(ends[-1], truncation_value[-1], self._evaluate(inputs, slice(-1, None))[1])
        final_value = ops.concatenate([truncation_value[:-1], last[None]])
        return {"log_prob": inputs["log_prob"], "episode_end": ends, "final_value": final_value}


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
