"""An on-policy agent's memory: the latest rollout, which it learns from once and discards."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerasrl._types import Tensor
from kerasrl.experience.limits import require_memory
from kerasrl.experience.segment import Segment, StepSpec
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory, OwnStep, PlayerSteps, as_segment
from kerasrl.learning.minibatches import Minibatches, Rollout, RolloutHooks, sequence_steps
from kerasrl.learning.packing import pack, packed_shape
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.updates import Report, Updates
from kerasrl.networks.normalizers import Moments
from kerasrl.networks.states import StateLayout
from kerasrl.spaces.extras import CENTRAL
from kerasrl.spaces.observations import Observation, concatenate


class _Inputs(NamedTuple):
    rollout: Rollout
    # For each pass, an order of the samples. None if one batch holds them all.
    permutations: Tensor | None


class _Compiled(NamedTuple):
    minibatches: Minibatches
    updates: Updates[_Inputs]


class RolloutMemory(Memory):
    """Hands each segment to one compiled call.

    Args:
        state_values: The values of a frame of arrays, given their recurrent states or None.
        central: The statistics of what a central critic sees.
    """

    def __init__(
        self,
        hooks: RolloutHooks,
        state_values: Callable[[Observation, np.ndarray | None], np.ndarray],
        spec: StepSpec,
        states: StateLayout,
        learner: Learner,
        scaling: Scaling,
        masking: Masking,
        central: Moments | None,
    ) -> None:
        self._central = central
        self.hooks, self._state_values, self._spec, self._states = hooks, state_values, spec, states
        self._learner, self._clock, self._scaling, self._masking = learner, learner.clock, scaling, masking
        # Steps from `observe` that do not fill a rollout yet.
        self._waiting: list[OwnStep] = []

    def segment_shape(self, num_envs: int) -> tuple[int, int]:
        _, steps, unroll_length, _ = self.hooks.settings()
        if unroll_length is None:
            return -(-steps // num_envs), num_envs
        return unroll_length, -(-steps // unroll_length)

    def minibatches(self, shape: tuple[int, int]) -> Minibatches:
        steps = shape[0] * shape[1]
        frame_bytes = sum(array.nbytes for array in self._spec.interface.zeros((1,), False).arrays)
        require_memory(f"A rollout of {steps:,} steps", 2.0 * frame_bytes * steps, "Lower `rollout_steps`.")
        return Minibatches(shape, self.hooks, self._scaling, self._states)

    def trace(self, shape: tuple[int, int], packed: bool = False) -> list[str] | None:
        compiled = self._compiled(shape, resumes=packed and bool(self._states.size))

        def example() -> _Inputs:
            segment = Segment(self._spec, shape[0], np.zeros(shape[1], int), bool(self._masking.used))
            segment.resumes = np.zeros(shape, bool) if packed and self._states.size else None
            return self._inputs(segment, compiled.minibatches, np.random.default_rng(0))

        return compiled.updates.trace(example)

    def learn(self, segment: Segment) -> Report:
        self._count(segment)
        return self._learn(segment)

    def trace_players(self, seats: int) -> list[str] | None:
        return self.trace(self._packing(seats)[0], packed=True)

    def learn_players(self, steps: PlayerSteps, seats: int) -> Report:
        self._scaling.see_player_rewards(steps.rows, self.hooks.settings().gamma)
        self._clock.steps += len(steps.rows)
        if self._central is not None:
            # Unlike the observations' statistics, these play no part in acting.
            self._central.update(steps.rows.extras[CENTRAL])
        return self._learn(pack(self._spec, steps, *self._packing(seats)))

    def observe(self, step: OwnStep) -> None:
        self._count(as_segment(self._spec, [step]))
        self._waiting.append(step)

    def see_demonstrated(self, frame: Observation) -> None:
        self._scaling.see_observations(frame)

    def has_updates_due(self) -> bool:
        return len(self._waiting) >= self.hooks.settings().rollout_steps

    def update(self) -> Report | None:
        total, size = None, self.hooks.settings().rollout_steps
        while self.has_updates_due():
            steps, self._waiting = self._waiting[:size], self._waiting[size:]
            report = self._learn(as_segment(self._spec, sorted(steps, key=lambda step: step.rows.stream[0])))
            total = report if total is None else total + report
        return total

    def is_warming_up(self) -> bool:
        return False

    def is_empty(self) -> bool:
        return not self._waiting

    def cut(self) -> None:
        self._scaling.cut()

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._waiting = []

    def _packing(self, seats: int) -> tuple[tuple[int, int], int]:
        """The shape of a rollout of players' steps, and the length of its sequences."""
        shape = self.segment_shape(seats)
        sequence = sequence_steps(shape[0], self.hooks.settings()) if self._states.size else 1
        return packed_shape(shape, seats, sequence), sequence

    def _count(self, segment: Segment) -> None:
        self._scaling.see_rewards(segment, self.hooks.settings().gamma)
        self._clock.steps += len(segment)
        self._clock.episodes += len(segment.finals)

    def _learn(self, segment: Segment) -> Report:
        minibatches, updates = self._compiled(segment.shape, resumes=segment.resumes is not None)
        report = updates(self._inputs(segment, minibatches, self._clock.rng), minibatches.count)
        # Only now, so that the rollout was learned from as it was acted on.
        if self._scaling.coder.moments:
            self._scaling.see_observations(segment.frames.map(lambda array: array[:-1][segment.valid]))
        return report

    def _compiled(self, shape: tuple[int, int], resumes: bool) -> _Compiled:
        def make() -> _Compiled:
            minibatches = self.minibatches(shape)
            return _Compiled(
                minibatches, Updates(self._learner, lambda inputs: minibatches(*inputs), minibatches.count)
            )

        return self._learner.compiler.cached((RolloutMemory, shape, resumes, bool(self._masking.used)), make)

    def _inputs(self, segment: Segment, minibatches: Minibatches, rng: np.random.Generator) -> _Inputs:
        rollout = Rollout(
            frames=segment.frames,
            next_frames=segment.next_frames(),
            action=segment.action,
            reward=segment.reward,
            terminated=segment.terminated,
            ended=segment.ended,
            valid=segment.valid,
            truncation_value=self._truncation_values(segment),
            extras=segment.extras,
            states=segment.states,
            log_prob=None if self.hooks.settings().unroll_length is None else segment.log_prob,
            resumes=segment.resumes,
        )
        if minibatches.splits == 1:
            return _Inputs(rollout, None)
        permutations = [rng.permutation(minibatches.samples) for _ in range(minibatches.passes)]
        return _Inputs(rollout, np.array(permutations, np.int32))

    def _truncation_values(self, segment: Segment) -> np.ndarray:
        values = np.zeros(segment.shape, np.float32)
        finals = [final for final in segment.finals if not segment.terminated[final.time, final.column]]
        if finals:
            states = [final.state for final in finals if final.state is not None]
            frame = concatenate([final.frame for final in finals])
            times, columns = [final.time for final in finals], [final.column for final in finals]
            values[times, columns] = self._state_values(frame, np.concatenate(states) if states else None)
        return values
