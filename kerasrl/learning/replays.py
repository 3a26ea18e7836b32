"""From a replay to an off-policy agent's batches. A cycle's samples go to the device together, and raw."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Tensor
from kerasrl.experience import batches
from kerasrl.experience.batches import Horizon, Sample, Window
from kerasrl.experience.storage import HostStorage
from kerasrl.experience.trajectory import LOGGED_STREAM, Trajectory
from kerasrl.learning.algorithm import OffPolicyAlgorithm
from kerasrl.learning.memory import Memory
from kerasrl.learning.recall import Recall
from kerasrl.learning.updates import BatchAt, Report, Training, TrainSteps, Updates

# One call's samples stay below this, so that a long cycle on images needs no more memory than a short one.
_BYTES_PER_CALL = 1 << 26
_UPDATES_PER_CALL = 256


@dataclass
class Source:
    """What an off-policy agent has learned from.

    Attributes:
        is_offline: Whether that was last logs, and not its own steps.
        began_offline: Whether it first learned from logs, and so has a policy to warm up with.
        has_own_n_step: Whether the user chose `n_step`. Otherwise, logs are learned from one step at a time, since
            longer returns would be those of the policy that was logged.
    """

    is_offline: bool = False
    began_offline: bool = False
    has_own_n_step: bool = False


class ReplayMemory(Memory):
    """Stores steps, and learns from samples of them.

    Args:
        samples_itself: Whether the agent has its own `sample_batch`. Otherwise one draw serves a whole call.
        recall: For an agent with `recurrent_units`.

    Attributes:
        window: None, unless samples are windows of an episode.
        updates_due: With the fraction that carries over.
        obstacle: Why it cannot learn, if it cannot.
    """

    def __init__(
        self, agent: OffPolicyAlgorithm, training: Training, samples_itself: bool, recall: Recall | None, source: Source
    ) -> None:
        self.source = source
        self.agent, self.replay, self.samples_itself, self._recall = agent, agent.replay, samples_itself, recall
        self._training, self._clock, self._scaling = training, training.learner.clock, training.scaling
        self.window = recall.window if recall else Window(agent.window) if agent.window > 1 else None
        self.storage = self.replay._make_storage(
            training.spec, keeps_states=bool(self.window and training.spec.state_size)
        )
        self.updates_due = self._usual = 0.0
        self.obstacle: str | None = None
        self._scaling.has_goals = self.replay.hindsight is not None

    def cycle_shape(self, streams: int) -> tuple[int, int]:
        return -(-self.agent.rollout_steps // streams), streams

    def add(self, trajectory: Trajectory) -> None:
        if not (count := len((steps := trajectory.steps()).reward)):
            return
        self._scaling.see_rewards(trajectory, self.agent.gamma)
        self.replay._add(steps)
        self._scaling.see_observations(steps.observation)
        if steps.stream[0] != LOGGED_STREAM:
            self.set_offline(False)
            self._clock.steps += count
            # By the replay's count: one that was not saved must fill again, however long the agent has lived.
            past_warmup, rate = self.storage.added - self.agent.warmup_steps, self.agent.updates_per_step
            self.updates_due += max(min(count, past_warmup), 0) * rate
            self._usual = trajectory.reward.size * rate

    def set_offline(self, offline: bool) -> None:
        """Compiled code holds this as a constant, and offline also the number of steps."""
        if offline or self.source.is_offline:
            self._training.learner.compiler.forget()
        self.source.is_offline = offline
        self.source.began_offline |= offline and not self._clock.steps

    @contextlib.contextmanager
    def borrowing(self, steps: Trajectory) -> Iterator[None]:
        """Meanwhile it draws from these logged steps alone."""
        own = self.storage
        self.replay._lent = HostStorage(len(steps.reward), own.spec, own.keeps_states, own.prioritized)
        try:
            self.add(steps)
            del steps
            yield
        finally:
            self.replay._lent = None

    def horizon(self) -> Horizon:
        return Horizon(
            self.agent.gamma, 1 if self.source.is_offline and not self.source.has_own_n_step else self.agent.n_step
        )

    def is_due(self) -> bool:
        return self.updates_due + 1e-9 >= 1

    def learn(self) -> Report | None:
        due = int(self.updates_due + 1e-9)
        self.updates_due -= due
        return self.run_updates(due, self._usual) if due else None

    def run_updates(self, count: int, usual: float) -> Report | None:
        """Runs `count` updates, in calls that were compiled for about `usual`."""
        updates, total = self._updates(usual), None
        while count > 0:
            now = min(count, updates.most)
            count -= now
            sample = self._draw(now, updates.most)
            report = updates(sample._replace(slots=None), now)
            if report.priority is not None and sample.slots is not None:
                self.replay._prioritize(sample.slots.ravel(), report.priority)
            total = report if total is None else total + report
        self.require_recall()
        return total

    def trace(self, example: Trajectory) -> list[str] | None:
        return self.trace_updates(example.reward.size * self.agent.updates_per_step)

    def trace_updates(self, usual: float) -> list[str] | None:
        updates = self._updates(usual)
        try:
            names = updates.trace(lambda: self._example(updates.most * self.draws))
        except KeyError:
            # `train_step` wants a key that the user's `sample_batch` will add.
            if not self.samples_itself:
                raise
            return None
        self.require_recall()
        return names

    def require_recall(self) -> None:
        if self._recall is not None:
            self._recall.require_training()

    @property
    def draws(self) -> int:
        """The steps or the windows in a batch."""
        return -(-self.agent.batch_size // (self.window.length if self.window else 1))

    def train_steps(self, most: int, may_skip: bool = False) -> TrainSteps:
        if self.obstacle:
            raise ValueError(self.obstacle)
        rows = self.draws * (self.window.length if self.window else 1)
        return TrainSteps(self._training, most, rows if self.storage.prioritized else 0, may_skip)

    def batch(self, sample: Sample) -> Batch:
        """What `train_step` gets, from raw tensors."""
        coder, states = self._scaling.coder, self._training.states
        if self._recall is not None:
            data = self._recall.encode(sample, coder)
        else:
            data = dict(sample.steps)
            for name in ("observation", "next_observation"):
                data[name] = coder.encode(coder.observations.flatten(data[name]))
            if sample.state is not None:
                first = states.unpack(sample.state[:, 0])
                data |= states.previous(sample.state) | ({} if first is None else {"initial_state": first})
        data["reward"] = self._scaling.scale_rewards(data["reward"])
        return self.agent.prepare_batch(data)

    def random_steps(self) -> int:
        """How many of the agent's first actions are random."""
        return 0 if self._training.regularizer.has_imitated or self.source.began_offline else self.agent.warmup_steps

    def is_warming_up(self) -> bool:
        return max(self._clock.steps, len(self.storage)) < self.random_steps()

    def is_empty(self) -> bool:
        return not len(self.replay)

    def cut(self) -> None:
        self._scaling.cut()
        self.storage.cut()

    def get_state(self) -> dict[str, Any]:
        return {"debt": self.updates_due, "source": asdict(self.source)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.updates_due = state["debt"]
        if (source := state.get("source", {})) and source != asdict(self.source):
            vars(self.source).update(source)
            self._training.learner.compiler.forget()

    def _updates(self, usual: float) -> Updates[Sample]:
        def make() -> Updates[Sample]:
            row_bytes = 2 * sum(array.nbytes for array in self.storage.spec.zeros((1,), False, slots=256).arrays)
            most = min(math.ceil(usual), _UPDATES_PER_CALL, _BYTES_PER_CALL // (row_bytes * self.agent.batch_size))
            return Updates(self.train_steps(max(most, 1)), self._batches)

        return self._training.cached((ReplayMemory, math.ceil(usual)), make)

    def _draw(self, count: int, most: int) -> Sample:
        """A call's `most` batches end to end, of which the first `count` will be used."""
        size = self.draws
        if self.window is not None:
            return self.replay._draw(most * size, self.window)
        if self.samples_itself:
            drawn = [self.agent.sample_batch() for _ in range(count)]
            if (sizes := {len(array) for array in keras.tree.flatten(drawn)}) != {size}:
                raise ValueError(f"Expected `sample_batch` to give arrays of {size} rows. Received: {sizes}.")
            steps = keras.tree.map_structure(_join, *drawn, *[drawn[0]] * (most - count))
        else:
            steps = self.replay.sample(most * size)
        return Sample(steps, steps.pop("index", None))

    def _example(self, size: int) -> Sample:
        """Drawn from a storage that holds one step of zeros."""
        spec, first = self.storage.spec, np.zeros(size, int)
        storage = HostStorage(1, spec, self.storage.keeps_states)
        storage.add(Trajectory.zeros(spec, (1,), bool(self._training.masking.used)))
        return batches.sample(storage, first, None, self.horizon(), self.window, first)._replace(slots=None)

    def _batches(self, sample: Sample) -> BatchAt:
        most = sample.steps["reward"].shape[0] // self.draws

        def split(rows: Tensor) -> Tensor:
            return None if rows is None else ops.reshape(rows, (most, rows.shape[0] // most, *rows.shape[1:]))

        stacked = keras.tree.map_structure(split, sample)

        def batch_at(index: Tensor) -> Batch:
            return self.batch(keras.tree.map_structure(lambda x: x if x is None else backend.gather(x, index), stacked))

        return batch_at


def _join(*arrays: np.ndarray) -> np.ndarray:
    joined = np.concatenate(arrays)
    return joined.astype(np.float32) if joined.dtype == np.float64 else joined
