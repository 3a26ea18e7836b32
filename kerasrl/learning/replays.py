"""From a replay to an off-policy agent's batches. A cycle's samples go to the device together, and raw."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl._types import Batch, Tensor
from kerasrl.experience.hindsight import HindsightReplayBuffer, with_achieved_goals
from kerasrl.experience.prioritized import PrioritizedReplayBuffer
from kerasrl.experience.replay import Horizon, ReplayBuffer
from kerasrl.experience.segment import Segment, StepSpec, Transitions
from kerasrl.experience.sequences import STATE
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory, OwnStep, PlayerSteps, as_segment
from kerasrl.learning.recall import Recall
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.updates import BatchAt, Report, Updates
from kerasrl.spaces.observations import Observation

# One call's samples stay below this, so that a long cycle on images needs no more memory than a short one.
_BYTES_PER_CALL = 1 << 26
_UPDATES_PER_CALL = 256


class ReplaySettings(NamedTuple):
    gamma: float
    n_step: int
    rollout_steps: int
    batch_size: int
    warmup_steps: int
    updates_per_step: float


class ReplayHooks(NamedTuple):
    """The agent's bound methods. Without a `sample_batch` of the user's, one draw serves a whole call."""

    settings: Callable[[], ReplaySettings]
    prepare_batch: Callable[[Batch], Batch]
    sample_batch: Callable[[], Batch] | None


class ReplayMemory(Memory):
    """Stores steps, and learns from samples of them.

    Attributes:
        recall: Makes samples sequences, for an agent with `recurrent_units`.
        updates_due: With the fraction that carries over.
    """

    def __init__(
        self,
        replay: ReplayBuffer,
        hooks: ReplayHooks,
        spec: StepSpec,
        learner: Learner,
        scaling: Scaling,
        masking: Masking,
        recall: Recall | None,
    ) -> None:
        assert replay.store is not None
        self.replay, self.store, self.hooks = replay, replay.store, hooks
        self._spec, self._learner, self._scaling, self._masking = spec, learner, scaling, masking
        self._clock, self.recall = learner.clock, recall
        self.updates_due = 0.0

    def segment_shape(self, num_envs: int) -> tuple[int, int]:
        return -(-self.hooks.settings().rollout_steps // num_envs), num_envs

    def trace(self, shape: tuple[int, int]) -> list[str] | None:
        return self.trace_updates(shape[0] * shape[1] * self.hooks.settings().updates_per_step)

    def trace_updates(self, usual: float) -> list[str] | None:
        updates = self._updates(usual)
        try:
            names = updates.trace(lambda: self._example(updates.most * self._batch_size()))
        except KeyError:
            # `train_step` wants a key that the user's `sample_batch` will add.
            if self.hooks.sample_batch is None:
                raise
            return None
        if self.recall is not None:
            self.recall.require_training()
        return names

    def learn(self, segment: Segment) -> Report | None:
        settings = self.hooks.settings()
        self._take(segment, segment.transitions(), settings, consecutive=True)
        return self._run_due(segment.shape[0] * segment.shape[1] * settings.updates_per_step)

    def learn_players(self, steps: PlayerSteps, seats: int) -> Report | None:
        settings = self.hooks.settings()
        self._scaling.see_player_rewards(steps.rows, settings.gamma)
        self._store(steps.rows, steps.state, settings, consecutive=True)
        return self._run_due(len(steps.rows) * settings.updates_per_step)

    def observe(self, step: OwnStep) -> None:
        self._take(as_segment(self._spec, [step]), step.rows, self.hooks.settings(), consecutive=False)

    def add_logged(self, rows: Transitions) -> None:
        self._scaling.see_logged_rewards(rows, self.hooks.settings().gamma)
        # Logged steps have no state, so theirs comes from the burn-in alone.
        self._add(rows, np.zeros((len(rows), self._spec.state_size), np.float32), consecutive=False)

    def see_demonstrated(self, frame: Observation) -> None:
        self._see(frame)

    def has_updates_due(self) -> bool:
        return self.updates_due + 1e-9 >= 1

    def update(self) -> Report | None:
        return self._run_due(self.hooks.settings().updates_per_step)

    def run_updates(self, count: int, usual: float) -> Report | None:
        """Runs `count` updates, in calls that were compiled for about `usual`."""
        updates, total = self._updates(usual), None
        while count > 0:
            now = min(count, updates.most)
            count -= now
            samples = self._sample(now, updates.most)
            index = samples.pop("index", None)
            report = updates(samples, now)
            if report.priority is not None and index is not None:
                self.store.prioritize(index[: report.priority.size], report.priority.ravel())
            total = report if total is None else total + report
        if self.recall is not None:
            self.recall.require_training()
        return total

    def batch(self, samples: Batch) -> Batch:
        """What `train_step` gets, from raw tensors."""
        coder, observations = self._scaling.coder, self._spec.interface.observations
        if self.recall is None:
            data = dict(samples)
            for name in ("observation", "next_observation"):
                data[name] = coder.encode(observations.flatten(data[name]))
        else:
            data = self.recall.encode(samples, coder)
        data["reward"] = self._scaling.scale_rewards(data["reward"])
        return self.hooks.prepare_batch(data)

    def random_steps(self) -> int:
        """How many of the agent's first actions are random."""
        return 0 if self._learner.rehearsal.has_imitated else self.hooks.settings().warmup_steps

    def is_warming_up(self) -> bool:
        return max(self._clock.steps, len(self.store)) < self.random_steps()

    def is_empty(self) -> bool:
        return not len(self.store)

    def cut(self) -> None:
        self._scaling.cut()
        self.store.cut()

    def get_state(self) -> dict[str, Any]:
        return {"debt": self.updates_due}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.updates_due = state["debt"]

    def _take(self, segment: Segment, rows: Transitions, settings: ReplaySettings, consecutive: bool) -> None:
        self._scaling.see_rewards(segment, settings.gamma)
        self._clock.episodes += len(segment.finals)
        self._store(rows, None if segment.states is None else segment.states[:-1][segment.valid], settings, consecutive)

    def _add(self, rows: Transitions, states: np.ndarray | None, consecutive: bool) -> None:
        if self.recall is not None:
            assert states is not None
            rows.extras[STATE] = states
        self.store.add(rows, consecutive)
        self._see(rows.frame)

    def _see(self, frame: Observation) -> None:
        if self._scaling.coder.moments and isinstance(self.replay, HindsightReplayBuffer):
            frame = with_achieved_goals(frame, self._spec.interface)
        self._scaling.see_observations(frame)

    def _store(self, rows: Transitions, states: np.ndarray | None, settings: ReplaySettings, consecutive: bool) -> None:
        self._clock.steps += len(rows)
        self._add(rows, states, consecutive)
        # By the replay's count: one that was not saved must fill again, however long the agent has lived.
        past_warmup = self.store.added - settings.warmup_steps
        self.updates_due += max(min(len(rows), past_warmup), 0) * settings.updates_per_step

    def _run_due(self, usual: float) -> Report | None:
        due = int(self.updates_due + 1e-9)
        self.updates_due -= due
        return self.run_updates(due, usual) if due else None

    def _updates(self, usual: float) -> Updates[Batch]:
        def make() -> Updates[Batch]:
            size = self._batch_size()
            batch_bytes = 2 * size * sum(array.nbytes for array in self._spec.interface.zeros((1,), False).arrays)
            most = max(min(math.ceil(usual), _UPDATES_PER_CALL, _BYTES_PER_CALL // batch_bytes), 1)
            prioritized = isinstance(self.replay, PrioritizedReplayBuffer)
            return Updates(self._learner, self._batches, most, size if prioritized else 0)

        return self._learner.compiler.cached((ReplayMemory, math.ceil(usual), bool(self._masking.used)), make)

    def _batch_size(self) -> int:
        size = self.hooks.settings().batch_size
        return size if self.recall is None else self.recall.rows(size)

    def _sample(self, count: int, most: int) -> Batch:
        """A call's `most` batches end to end, of which the first `count` will be used."""
        size = self._batch_size()
        if self.recall is not None:
            settings = self.hooks.settings()
            return self.recall.sample(
                self.replay, most * size, Horizon(settings.gamma, settings.n_step), self._clock.rng
            )
        if self.hooks.sample_batch is None:
            return self.replay.sample(most * size)
        batches = [self.hooks.sample_batch() for _ in range(count)]
        if (sizes := {len(array) for array in keras.tree.flatten(batches)}) != {size}:
            raise ValueError(f"Expected `sample_batch` to give arrays of {size} rows. Received: {sizes}.")
        return keras.tree.map_structure(_join, *batches, *[batches[0]] * (most - count))

    def _example(self, rows: int) -> Batch:
        interface = self._spec.interface
        samples: Batch = {name: np.zeros(rows, np.float32) for name in ("reward", "discount", "weight")}
        samples["action"] = np.zeros((rows, *interface.actions.shape), interface.actions.dtype)
        frame = interface.zeros((rows,), bool(self._masking.used))
        for prefix in ("", "next_"):
            samples[prefix + "observation"] = interface.observations.nest(frame.leaves)
            if frame.masked:
                samples[prefix + "action_mask"] = frame.mask
        samples |= self._spec.extras.zeros((rows,))
        return samples if self.recall is None else self.recall.example(samples, interface, self.hooks.settings().n_step)

    def _batches(self, samples: Batch) -> BatchAt:
        most = samples["reward"].shape[0] // self._batch_size()
        stacked = keras.tree.map_structure(lambda x: ops.reshape(x, (most, x.shape[0] // most, *x.shape[1:])), samples)

        def batch_at(index: Tensor) -> Batch:
            return self.batch(keras.tree.map_structure(lambda x: x[index], stacked))

        return batch_at


def _join(*arrays: np.ndarray) -> np.ndarray:
    joined = np.concatenate(arrays)
    return joined.astype(np.float32) if joined.dtype == np.float64 else joined
