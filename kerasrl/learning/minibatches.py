"""From a rollout to an on-policy agent's batches, on tensors: values, `prepare_rollout`, and minibatches.

The weights do not change during a rollout. So acting need not record values or log-probabilities: one
batched pass before the first update gives them, and gives them exactly as the loss will.
"""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Nest, Tensor
from kerasrl.experience.limits import require_rollout_memory
from kerasrl.experience.trajectory import Trajectory
from kerasrl.learning.algorithm import OnPolicyAlgorithm
from kerasrl.learning.limits import Prices
from kerasrl.learning.unrolling import merge_axes, swap_axes
from kerasrl.learning.updates import BatchAt, Training
from kerasrl.networks.actor_critic import ActorCritic
from kerasrl.ops import Distribution, weighted_mean
from kerasrl.spaces.extras import CENTRAL, NEXT_CENTRAL
from kerasrl.spaces.observations import Observation

# By default, sequences have this many steps, or up to twice as many if that divides the rollout.
SEQUENCE_LENGTH = 16


class Rollout(NamedTuple):
    """What one call learns from.

    Attributes:
        truncation_value: The value of a truncated episode's final observation, at its last step, and 0 elsewhere.
        permutations: For each pass, an order of the samples. None if one batch holds them all.
    """

    trajectory: Trajectory
    truncation_value: Tensor
    permutations: Tensor | None


class Minibatches:
    """The batches of rollouts of one shape.

    Args:
        steps: In each sequence, or 0 if samples are single steps.

    Attributes:
        count: How many updates a rollout gets.
        samples: How many steps, or sequences, a pass shuffles.
    """

    def __init__(
        self,
        agent: OnPolicyAlgorithm,
        training: Training,
        networks: ActorCritic,
        shape: tuple[int, ...],
        steps: int,
        prices: Prices | None,
    ) -> None:
        self._agent, self._networks, self._shape, self._prices = agent, networks, shape, prices
        self._scaling, self._states = training.scaling, training.states
        length, width = shape
        require_rollout_memory(training.spec, length * width)
        # Each row lists the steps of one sequence, as positions in the flattened rollout. -1 is padding.
        self._sequences: np.ndarray | None = None
        if steps:
            positions = np.full(-(-length // steps) * steps * width, -1, np.int32)
            positions[: length * width] = np.arange(length * width)
            self._sequences = positions.reshape(-1, steps, width).swapaxes(1, 2).reshape(-1, steps)
        self.samples = length * width if self._sequences is None else len(self._sequences)
        self.passes, self.splits = agent.plan_minibatches(self.samples, steps or 1)
        self.count, self._batch_size = self.passes * self.splits, -(-self.samples // self.splits)

    def _arrange(self, permutations: Tensor) -> Tensor:
        """Each batch's samples, from a permutation of all of them for each pass.

        -1 is padding, spread over the last column so that no batch is left nearly empty.
        """
        padding = self._batch_size * self.splits - self.samples
        order = ops.pad(permutations, [(0, 0), (0, padding)], constant_values=-1) if padding else permutations
        order = ops.swapaxes(ops.reshape(order, (self.passes, -1, self.splits)), 1, 2)
        return ops.reshape(order, (-1, self._batch_size))

    def __call__(self, rollout: Rollout) -> BatchAt:
        if self._prices is not None:
            rollout = rollout._replace(
                trajectory=self._prices.charge(rollout.trajectory, self._agent.limits, self.count)
            )
        steps = keras.tree.map_structure(merge_axes, self._prepare(rollout))
        if self._sequences is not None:
            steps = _take(steps, self._sequences)
        if "initial_state" in steps:
            steps["initial_state"] = steps["initial_state"][:, 0]
        order = None if rollout.permutations is None else self._arrange(rollout.permutations)

        def batch_at(index: Tensor) -> Batch:
            data = dict(steps) if order is None else _take(steps, order[index])
            for name in ("observation", "next_observation"):
                if isinstance(data.get(name), _Raw):
                    data[name] = self._scaling.coder.encode(data[name].leaves)
            if "initial_state" in data:
                data["initial_state"] = self._states.unpack(data["initial_state"])
            return data

        return batch_at

    def _prepare(self, rollout: Rollout) -> Batch:
        """Everything that `train_step` gets, as `[time, stream]`."""
        grid, state = self._grid(rollout), rollout.trajectory.state
        given = keras.tree.map_structure(swap_axes, grid)
        for name in ("observation", "next_observation"):
            given[name] = self._scaling.coder.encode(given[name].leaves)
        if (first := self._states.unpack(None if state is None else state[0])) is not None:
            given["initial_state"] = first
        if (central := self._networks.central) is not None:
            for name in given.keys() & {"next_value", "final_value"}:
                given[name] += central(given["next_observation"], given[NEXT_CENTRAL])
            if "value" in given:
                given["value"] += central(given["observation"], given[CENTRAL])
            grid |= {name: swap_axes(given[name]) for name in given.keys() & {"value", "next_value", "final_value"}}
        # A copy, in which the hook may also replace a part of a nested observation.
        data = self._agent.prepare_rollout(keras.tree.map_structure(lambda x: x, given))
        if not isinstance(data, Mapping) or "weight" not in data:
            raise TypeError(f"Expected `prepare_rollout` to return `data`, with your changes. Received: {data!r:.100}.")
        if "advantage" in data and tuple(data["advantage"].shape) == tuple(data["weight"].shape):
            deviation = data["advantage"] - weighted_mean(data["advantage"], data["weight"])
            data = {**data, "advantage_stddev": ops.sqrt(weighted_mean(ops.square(deviation), data["weight"]))}
        # What the hook left alone stays as it was. So images stay bytes until a minibatch is drawn.
        prepared = {
            name: grid[name] if name in given and _is_same(value, given[name]) else self._from_hook(name, value)
            for name, value in data.items()
            if name != "initial_state"
        }
        return prepared if first is None else prepared | {"initial_state": state}

    def _grid(self, rollout: Rollout) -> Batch:
        steps = rollout.trajectory
        broke = ops.logical_or(steps.ended, ops.logical_not(steps.valid))[:-1]
        if steps.state is not None:
            # Where a column goes on with another stream, that one takes up its stored state.
            broke = ops.logical_and(broke, ops.equal(steps.stream[1:], steps.stream[:-1]))
        discount = self._agent.gamma * (1 - ops.cast(steps.terminated, "float32"))
        if self._prices is not None and self._scaling.scaler is not None:
            reward = self._prices.standardize(steps, discount)
        else:
            reward = self._scaling.scale_rewards(steps.reward)
        grid = {
            **steps.extras,
            **self._states.previous(steps.state),
            "observation": _Raw(steps.observation.leaves),
            "next_observation": _Raw(steps.next_observation.leaves),
            "action": steps.action,
            "reward": reward,
            "discount": discount,
            "weight": ops.cast(steps.valid, "float32"),
            "episode_start": ops.concatenate([ops.zeros_like(steps.ended[:1]), broke]),
            "episode_end": steps.ended,
        }
        if steps.observation.masked:
            grid |= {"action_mask": steps.observation.mask, "next_action_mask": steps.next_observation.mask}
        return grid | (self._final_values(rollout) if self._agent.learns_from_unrolls else self._values(rollout))

    def _values(self, rollout: Rollout) -> Batch:
        steps, shape = rollout.trajectory, (self._shape[0] + 1, self._shape[1])

        def with_last(acted_on: Tensor, following: Tensor) -> Tensor:
            return None if acted_on is None else merge_axes(ops.concatenate([acted_on, following[-1:]]))

        pairs = (steps.observation, steps.state), (steps.next_observation, steps.next_state)
        policy, values = self._evaluate(*keras.tree.map_structure(with_last, *pairs))
        values = ops.reshape(values, shape)
        # The last observations have no action yet, so any will do.
        log_prob = policy.log_prob(with_last(steps.action, steps.action))
        return {
            "log_prob": ops.reshape(log_prob, shape)[:-1],
            "value": values[:-1],
            "next_value": ops.where(steps.ended, rollout.truncation_value, values[1:]),
        }

    def _final_values(self, rollout: Rollout) -> Batch:
        """Unrolls leave the other values to `train_step`."""
        last = rollout.trajectory.at(-1)
        values = ops.where(
            last.ended, rollout.truncation_value[-1], self._evaluate(last.next_observation, last.next_state)[1]
        )
        final_value = ops.concatenate([rollout.truncation_value[:-1], values[None]])
        return {"log_prob": rollout.trajectory.log_prob, "final_value": final_value}

    def _evaluate(self, observation: Observation, packed: Tensor | None) -> tuple[Distribution, Tensor]:
        arguments = self._scaling.encode(observation), self._states.unpack(packed), observation.mask
        previous = self._states.previous(packed)
        with self._networks.one_pass():
            return self._agent.policy_step(*arguments, **previous)[0], self._agent.value_step(*arguments, **previous)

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
            return swap_axes(part)

        return keras.tree.map_structure(convert, value)


class _Raw(NamedTuple):
    """Observations that are not coded yet."""

    leaves: tuple[Tensor, ...]


def sequence_steps(length: int, wanted: int | None) -> int:
    """The steps in each sequence that a recurrent agent's rollout of this length is cut into."""
    if wanted is not None:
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
    rows = ops.maximum(index, 0)
    taken: Batch = keras.tree.map_structure(lambda x: backend.gather(x, rows), data)
    real = ops.cast(index >= 0, "float32")
    taken["weight"] *= real if len(real.shape) == len(taken["weight"].shape) else real[:, None]
    return taken


def _is_same(first: Nest, second: Nest) -> bool:
    return list(map(id, keras.tree.flatten(first))) == list(map(id, keras.tree.flatten(second)))
