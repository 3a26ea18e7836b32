"""An on-policy agent's memory: the latest rollout, which it learns from once and discards."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerasrl.experience.limits import require_rollout_memory
from kerasrl.experience.trajectory import Trajectory, concatenate, end_to_end
from kerasrl.learning.algorithm import OnPolicyAlgorithm
from kerasrl.learning.limits import Prices, with_episode_costs
from kerasrl.learning.memory import Memory
from kerasrl.learning.minibatches import Minibatches, Rollout, sequence_steps
from kerasrl.learning.updates import Report, Training, TrainSteps, Updates
from kerasrl.networks.actor_critic import ActorCritic
from kerasrl.spaces.extras import CENTRAL
from kerasrl.spaces.observations import Observation


class RolloutMemory(Memory):
    """Hands each rollout to one compiled call. `[time, stream]` is one, and `[step]` wait until there are enough.

    Args:
        state_values: The values of observations as arrays, given their recurrent states or None.
        prices: Of the costs that have limits, if any do.
    """

    def __init__(
        self,
        agent: OnPolicyAlgorithm,
        training: Training,
        networks: ActorCritic,
        state_values: Callable[[Observation, np.ndarray | None], np.ndarray],
        prices: Prices | None,
    ) -> None:
        self._prices = prices
        # For each cost, its sum so far in each stream whose episode is open.
        self._open_costs: dict[str, dict[int, float]] = {name: {} for name in training.spec.extras.costs}
        self._agent, self._training, self._networks, self._state_values = agent, training, networks, state_values
        self._clock, self._scaling = training.learner.clock, training.scaling
        self._waiting: list[Trajectory] = []
        self._rollouts: list[Trajectory] = []
        self._waiting_steps = 0

    def cycle_shape(self, streams: int) -> tuple[int, int]:
        agent = self._agent
        if agent.learns_from_unrolls:
            return agent.unroll_length, -(-agent.rollout_steps // agent.unroll_length)
        return -(-agent.rollout_steps // streams), streams

    def add(self, trajectory: Trajectory) -> None:
        if not (count := int(np.count_nonzero(trajectory.valid))):
            return
        self._scaling.see_rewards(trajectory, self._agent.gamma)
        self._clock.steps += count
        if self._networks.central is not None:
            # Unlike the observations' statistics, these play no part in acting.
            self._networks.central.moments.update(trajectory.extras[CENTRAL][trajectory.valid])
        if self._open_costs:
            trajectory = with_episode_costs(trajectory, self._open_costs)
        self._waiting.append(trajectory)
        self._waiting_steps += trajectory.reward.size
        if len(trajectory.shape) == 2 or self._waiting_steps >= self._agent.rollout_steps:
            self._rollouts.append(concatenate(self._waiting) if len(trajectory.shape) == 1 else trajectory)
            self._waiting, self._waiting_steps = [], 0

    def is_due(self) -> bool:
        return bool(self._rollouts)

    def learn(self) -> Report | None:
        total = None
        while self._rollouts:
            trajectory, minibatches, updates = self._laid_out(self._rollouts.pop(0))
            report = updates(self._rollout(trajectory, minibatches, self._clock.rng), minibatches.count)
            total = report if total is None else total + report
            # Only now, so that the rollout was learned from as it was acted on.
            if self._scaling.coder.moments:
                self._scaling.see_observations(trajectory.observation.at(trajectory.valid))
        return total

    def trace(self, example: Trajectory) -> list[str] | None:
        if self._open_costs:
            example = with_episode_costs(example, {name: {} for name in self._open_costs})
        example, minibatches, updates = self._laid_out(example)
        example.ended[:] = False
        return updates.trace(lambda: self._rollout(example, minibatches, np.random.default_rng(0)))

    def minibatches(self, shape: tuple[int, ...], length: int) -> Minibatches:
        """`length` is that of the rollout before any padding."""
        return Minibatches(
            self._agent, self._training, self._networks, shape, self._sequence_steps(length), self._prices
        )

    def breaches(self) -> list[str]:
        return [] if self._prices is None else self._prices.breaches(self._agent.limits)

    def is_warming_up(self) -> bool:
        return False

    def is_empty(self) -> bool:
        return not (self._waiting or self._rollouts)

    def cut(self) -> None:
        self._scaling.cut()
        self._open_costs = {name: {} for name in self._open_costs}

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._waiting, self._rollouts, self._waiting_steps = [], [], 0

    def _sequence_steps(self, length: int) -> int:
        if self._agent.learns_from_unrolls:
            return length
        return sequence_steps(length, self._agent.sequence_length) if self._training.states.size else 0

    def _laid_out(self, trajectory: Trajectory) -> tuple[Trajectory, Minibatches, Updates[Rollout]]:
        """As `[time, stream]`, and what is compiled for that shape."""
        length, spec = trajectory.shape[0], self._training.spec
        if spec.sets:
            first, second = trajectory.observation, trajectory.next_observation
            first, second = spec.fitted(first, beside=second), spec.fitted(second, beside=first)
            trajectory = trajectory._replace(observation=first, next_observation=second)
            require_rollout_memory(spec, trajectory.reward.size, sum(first.leaves[s.mask].shape[-1] for s in spec.sets))
        if len(trajectory.shape) == 1:
            trajectory = end_to_end(trajectory, self._sequence_steps(length) or 1)

        def make() -> tuple[Minibatches, Updates[Rollout]]:
            minibatches = self.minibatches(trajectory.shape, length)
            return minibatches, Updates(TrainSteps(self._training, minibatches.count), minibatches)

        return trajectory, *self._training.cached((RolloutMemory, trajectory.shape, length), make)

    def _rollout(self, trajectory: Trajectory, minibatches: Minibatches, rng: np.random.Generator) -> Rollout:
        values = np.zeros(trajectory.shape, np.float32)
        if (truncated := trajectory.ended & ~trajectory.terminated & trajectory.valid).any():
            states = None if trajectory.next_state is None else trajectory.next_state[truncated]
            values[truncated] = self._state_values(trajectory.next_observation.at(truncated), states)
        if minibatches.splits == 1:
            return Rollout(trajectory, values, None)
        permutations = [rng.permutation(minibatches.samples) for _ in range(minibatches.passes)]
        return Rollout(trajectory, values, np.array(permutations, np.int32))
