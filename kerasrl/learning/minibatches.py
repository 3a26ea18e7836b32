"""From a rollout to an on-policy agent's batches, on tensors: values, `prepare_rollout`, and minibatches.

The weights do not change during a rollout. So acting need not record values or log-probabilities: one
batched pass before the first update gives them, and gives them exactly as the loss will.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl._types import Batch, Nest, Tensor
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.updates import BatchAt
from kerasrl.networks.states import StateLayout
from kerasrl.ops import Distribution
from kerasrl.spaces.observations import Observation

# By default, sequences have this many steps, or up to twice as many if that divides the rollout.
SEQUENCE_LENGTH = 16


class Rollout(NamedTuple):
    """`[time, stream]`. `frames` and `states` have one more row, for what the last step left to act on.

    Attributes:
        truncation_value: The value of a truncated episode's final observation, at its last step, and 0 elsewhere.
        log_prob: For unrolls, which older weights acted on.
        resumes: As in `Segment`.
    """

    frames: Observation
    next_frames: Observation
    action: Tensor
    reward: Tensor
    terminated: Tensor
    ended: Tensor
    valid: Tensor
    truncation_value: Tensor
    extras: Mapping[str, Tensor]
    states: Tensor | None
    log_prob: Tensor | None
    resumes: Tensor | None = None


class RolloutSettings(NamedTuple):
    gamma: float
    rollout_steps: int
    # None, unless the agent learns from whole unrolls.
    unroll_length: int | None
    sequence_length: int | None


class RolloutHooks(NamedTuple):
    """The agent's bound methods. `evaluate` maps an observation, a state and a mask to the policy and the values."""

    settings: Callable[[], RolloutSettings]
    evaluate: Callable[[Nest, Nest, Tensor | None], tuple[Distribution, Tensor]]
    prepare_rollout: Callable[[Batch], Batch]
    plan_minibatches: Callable[[int, int], tuple[int, int]]


class Minibatches:
    """The batches of rollouts of one shape.

    Attributes:
        count: How many updates a rollout gets.
        samples: How many steps, or sequences, a pass shuffles.
    """

    def __init__(self, shape: tuple[int, int], hooks: RolloutHooks, scaling: Scaling, states: StateLayout) -> None:
        self._shape, self._hooks, self._scaling, self._states = shape, hooks, scaling, states
        length, width = shape
        self._unrolls = hooks.settings().unroll_length is not None
        steps = sequence_steps(length, hooks.settings()) if self._unrolls or states.size else 0
        # Each row lists the steps of one sequence, as positions in the flattened rollout. -1 is padding.
        self._sequences: np.ndarray | None = None
        if steps:
            positions = np.full(-(-length // steps) * steps * width, -1, np.int32)
            positions[: length * width] = np.arange(length * width)
            self._sequences = positions.reshape(-1, steps, width).swapaxes(1, 2).reshape(-1, steps)
        self.samples = length * width if self._sequences is None else len(self._sequences)
        self.passes, self.splits = hooks.plan_minibatches(self.samples, steps or 1)
        self.count, self._batch_size = self.passes * self.splits, -(-self.samples // self.splits)

    def arrange(self, permutations: Tensor) -> Tensor:
        """Each batch's samples, from a permutation of all of them for each pass.

        -1 is padding, spread over the last column so that no batch is left nearly empty.
        """
        padding = self._batch_size * self.splits - self.samples
        order = ops.pad(permutations, [(0, 0), (0, padding)], constant_values=-1) if padding else permutations
        order = ops.swapaxes(ops.reshape(order, (self.passes, -1, self.splits)), 1, 2)
        return ops.reshape(order, (-1, self._batch_size))

    def __call__(self, rollout: Rollout, permutations: Tensor | None) -> BatchAt:
        steps = keras.tree.map_structure(_rows, self._prepare(rollout))
        if self._sequences is not None:
            steps = _take(steps, self._sequences)
        if self._states.size:
            steps["initial_state"] = steps["initial_state"][:, 0]
        order = None if permutations is None else self.arrange(permutations)

        def batch_at(index: Tensor) -> Batch:
            data = dict(steps) if order is None else _take(steps, order[index])
            for name in ("observation", "next_observation"):
                if isinstance(data.get(name), _Raw):
                    data[name] = self._scaling.coder.encode(data[name].leaves)
            if self._states.size:
                data["initial_state"] = self._states.unpack(data["initial_state"])
            return data

        return batch_at

    def _prepare(self, rollout: Rollout) -> Batch:
        """Everything that `train_step` gets, as `[time, stream]`."""
        grid = self._grid(rollout)
        given = keras.tree.map_structure(_swap, grid)
        for name in ("observation", "next_observation"):
            given[name] = self._scaling.coder.encode(given[name].leaves)
        if rollout.states is not None:
            given["initial_state"] = self._states.unpack(rollout.states[0])
        # A copy, in which the hook may also replace a part of a nested observation.
        data = self._hooks.prepare_rollout(keras.tree.map_structure(lambda x: x, given))
        if not isinstance(data, Mapping) or "weight" not in data:
            raise TypeError(f"Expected `prepare_rollout` to return `data`, with your changes. Received: {data!r:.100}.")
        # What the hook left alone stays as it was. So images stay bytes until a minibatch is drawn.
        prepared = {
            name: grid[name] if name in given and _is_same(value, given[name]) else self._from_hook(name, value)
            for name, value in data.items()
            if name != "initial_state"
        }
        return prepared if rollout.states is None else prepared | {"initial_state": rollout.states[:-1]}

    def _grid(self, rollout: Rollout) -> Batch:
        broke = ops.logical_or(rollout.ended, ops.logical_not(rollout.valid))
        starts = ops.concatenate([ops.zeros_like(broke[:1]), broke[:-1]])
        if rollout.resumes is not None:
            starts = ops.logical_and(starts, ops.logical_not(rollout.resumes))
        acted_on = rollout.frames.at(slice(None, -1))
        grid = {
            "observation": _Raw(acted_on.leaves),
            "next_observation": _Raw(rollout.next_frames.leaves),
            "action": rollout.action,
            "reward": self._scaling.scale_rewards(rollout.reward),
            "discount": self._hooks.settings().gamma * (1 - ops.cast(rollout.terminated, "float32")),
            "weight": ops.cast(rollout.valid, "float32"),
            "episode_start": starts,
            "episode_end": rollout.ended,
            **rollout.extras,
        }
        if acted_on.masked:
            grid |= {"action_mask": acted_on.mask, "next_action_mask": rollout.next_frames.mask}
        return grid | (self._final_values(rollout) if self._unrolls else self._values(rollout))

    def _values(self, rollout: Rollout) -> Batch:
        shape = (self._shape[0] + 1, self._shape[1])
        policy, values = self._evaluate(rollout, slice(None))
        values = ops.reshape(values, shape)
        # The last frames have no action yet, so any will do.
        log_prob = policy.log_prob(_rows(ops.concatenate([rollout.action, rollout.action[:1]])))
        return {
            "log_prob": ops.reshape(log_prob, shape)[:-1],
            "value": values[:-1],
            "next_value": ops.where(rollout.ended, rollout.truncation_value, values[1:]),
        }

    def _final_values(self, rollout: Rollout) -> Batch:
        """Unrolls leave the other values to `train_step`."""
        values = self._evaluate(rollout, slice(-1, None))[1]
        last = ops.where(rollout.ended[-1], rollout.truncation_value[-1], values)
        final_value = ops.concatenate([rollout.truncation_value[:-1], last[None]])
        return {"log_prob": rollout.log_prob, "final_value": final_value}

    def _evaluate(self, rollout: Rollout, times: slice) -> tuple[Distribution, Tensor]:
        """The policy and the values at these times, with a row for each frame."""
        frame = rollout.frames.map(lambda x: _rows(x[times]))
        state = None if rollout.states is None else self._states.unpack(_rows(rollout.states[times]))
        return self._hooks.evaluate(self._scaling.encode(frame), state, frame.mask)

    def _from_hook(self, name: str, value: Nest) -> Nest:
        leading = self._shape[::-1]

        def convert(part: Tensor) -> Tensor:
            part = ops.convert_to_tensor(part)
            if not len(part.shape):
                part = ops.broadcast_to(part, leading)
            if len(part.shape) < 2 or any(size not in (None, ours) for size, ours in zip(part.shape, leading)):
                raise ValueError(
                    f'Expected data["{name}"] from `prepare_rollout` to be a scalar, or to have the leading shape '
                    f"[batch, time], which is {leading}. Received: {tuple(part.shape)}."
                )
            return _swap(part)

        return keras.tree.map_structure(convert, value)


class _Raw(NamedTuple):
    """Observations that are not coded yet."""

    leaves: tuple[Tensor, ...]


def sequence_steps(length: int, settings: RolloutSettings) -> int:
    """The steps in each sequence that a rollout of this length is cut into."""
    if settings.unroll_length is not None:
        return length
    if (wanted := settings.sequence_length) is not None:
        if wanted > length:
            raise ValueError(
                f"`sequence_length` is {wanted}, but a rollout has only {length} steps of each environment. Raise "
                "`rollout_steps`, or use fewer environments."
            )
        return wanted
    longest = 2 * SEQUENCE_LENGTH
    even = (steps for steps in range(SEQUENCE_LENGTH, longest + 1) if length % steps == 0)
    return next(even, length if length <= longest else SEQUENCE_LENGTH)


def _take(data: Batch, index: Tensor) -> Batch:
    """The rows at `index`. Where that is -1, the weight is 0."""
    taken: Batch = keras.tree.map_structure(lambda x: ops.take(x, ops.maximum(index, 0), axis=0), data)
    real = ops.cast(index >= 0, "float32")
    taken["weight"] *= real if len(real.shape) == len(taken["weight"].shape) else real[:, None]
    return taken


def _is_same(first: Nest, second: Nest) -> bool:
    return list(map(id, keras.tree.flatten(first))) == list(map(id, keras.tree.flatten(second)))


def _rows(tensor: Tensor) -> Tensor:
    return ops.reshape(tensor, (-1, *tensor.shape[2:]))


def _swap(tensor: Tensor) -> Tensor:
    return ops.transpose(tensor, (1, 0, *range(2, len(tensor.shape))))
