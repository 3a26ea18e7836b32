"""The family of agents that learn from a replay."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl.agents.agent import Agent
from kerasrl.agents.algorithm import Batch
from kerasrl.agents.settings import Setting
from kerasrl.memory.prioritized import PrioritizedReplayBuffer
from kerasrl.memory.replay import ReplayBuffer
from kerasrl.memory.segment import Segment, Transitions
from kerasrl.networks.replica import Replica
from kerasrl.ops.losses import Tensor
from kerasrl.training.updates import Report, Updates

# One call's samples stay below this, so that a long cycle on images needs no more memory than a short one.
_BYTES_PER_CALL = 1 << 26
_UPDATES_PER_CALL = 256


class OffPolicyAgent(Agent):
    """An agent that stores its steps and learns from samples of them. See `Agent` for more arguments.

    Args:
        replay: A `ReplayBuffer` or a `PrioritizedReplayBuffer`. By default, 100,000 steps.
        batch_size: Samples in each update.
        warmup_steps: Steps of random actions before the first update.
        updates_per_step: Updates for each environment step. A fraction carries over.
        n_step: Rewards to sum before bootstrapping. More is quicker, and biased by old actions.
        target_update_period: Updates between moves of the target networks.
        target_update_rate: How far they move. 1 copies.
    """

    replay = Setting(_checks.instance_of(ReplayBuffer, "kerasrl.ReplayBuffer(100_000)"), fixed=True)
    batch_size = Setting(_checks.count)
    warmup_steps = Setting(_checks.integer(0))
    updates_per_step = Setting(_checks.positive)
    n_step = Setting(_checks.count)
    target_update_period = Setting(_checks.count)
    target_update_rate = Setting(_checks.number(0, 1, above=True))

    def __init__(
        self,
        *,
        replay: ReplayBuffer | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1_000,
        updates_per_step: float = 1.0,
        n_step: int = 1,
        target_update_period: int = 1,
        target_update_rate: float = 0.005,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.replay = ReplayBuffer() if replay is None else replay
        self.batch_size, self.warmup_steps, self.updates_per_step = batch_size, warmup_steps, updates_per_step
        self.n_step = n_step
        self.target_update_period, self.target_update_rate = target_update_period, target_update_rate
        self._targets: list[Replica] = []

    def sample_batch(self) -> Batch:
        """One batch of raw arrays to learn from. Override it to choose with `replay.get`, or to add keys."""
        return self.replay.sample(self.batch_size)

    def add_target(self, network: keras.Model) -> keras.Model:
        """Returns a copy of a built network, which `update_targets` keeps near it."""
        if not network.built:
            raise ValueError(f"`add_target` needs a built network. Start {network.name} with a `keras.Input`.")
        self._targets.append(Replica(network, f"target_{network.name}"))
        return self._targets[-1]

    def update_targets(self, *, when: Any = None) -> None:
        """Moves all targets by `target_update_rate`, in every `target_update_period`-th update.

        Args:
            when: A scalar condition that replaces the period.
        """

        def follow() -> tuple[()]:
            for target in self._targets:
                target.follow(self.target_update_rate)
            return ()

        if when is None and self.target_update_period > 1:
            when = (self.updates + 1) % self.target_update_period == 0
        if when is None:
            follow()
        else:
            backend.when(when, follow, lambda: (), self._all_variables())

    def build(self, input_shape: Any) -> None:
        if self._interface is not None:
            self.replay._bind(self._interface, self._state.rng, lambda: (self.gamma, self.n_step))
        super().build(input_shape)

    def _replay(self) -> ReplayBuffer:
        return self.replay

    def _status(self) -> dict[str, float]:
        return {"replay_size": len(self.replay)}

    def _cut_episodes(self) -> None:
        super()._cut_episodes()
        self.replay._cut()

    def _warming_up(self) -> bool:
        return max(self._state.steps, len(self.replay)) < self.warmup_steps

    def _bound_action(self, action: Tensor) -> Tensor:
        return action if self._interface.actions.discrete else ops.clip(action, -1.0, 1.0)

    def _to_actor_units(self, action: Tensor) -> Tensor:
        return action

    def _learn(self, segment: Segment) -> Report | None:
        rows = segment.transitions()
        self._store(rows, consecutive=True)
        return self._update(self._take_due_updates(len(rows)), segment.shape)

    def _store(self, rows: Transitions, consecutive: bool) -> None:
        self.replay._add(rows, consecutive)
        self._coder.update(rows.frame)

    def _take_due_updates(self, new_steps: int) -> int:
        state, replay = self._state, self.replay
        # A replay that was not saved must fill again, however many steps the agent has lived.
        ready = replay._added - self.warmup_steps
        state.debt += max(min(new_steps, ready), 0) * self.updates_per_step
        due = int(state.debt + 1e-9)
        state.debt -= due
        return due

    def _updates_for(self, shape: tuple[int, int]) -> Updates:
        key = ("updates", shape[0] * shape[1], bool(self._state.masked))
        functions = self._runtime.functions
        if key not in functions:
            batch_bytes = 2 * sum(array.nbytes for array in self._interface.zeros((1,), False)) * self.batch_size
            most = min(math.ceil(key[1] * self.updates_per_step), _UPDATES_PER_CALL, _BYTES_PER_CALL // batch_bytes)
            prioritized = isinstance(self.replay, PrioritizedReplayBuffer)
            functions[key] = Updates(self, self._batches, max(most, 1), self.batch_size if prioritized else 0)
        return functions[key]

    def _update(self, count: int, shape: tuple[int, int]) -> Report | None:
        updates, total = self._updates_for(shape), None
        while count > 0:
            now = min(count, updates.most)
            count -= now
            samples = self._sample(now, updates.most)
            index = samples.pop("index", None)
            report = updates({"samples": samples}, now)
            if report.priority is not None and index is not None:
                self.replay._prioritize(index[: now * self.batch_size], report.priority.ravel())
            total = report if total is None else total + report
        return total

    def _sample(self, count: int, most: int) -> Batch:
        """`most` batches end to end, of which the first `count` will be used."""
        if type(self).sample_batch is OffPolicyAgent.sample_batch:
            return self.replay.sample(most * self.batch_size)
        batches = [self.sample_batch() for _ in range(count)]
        if (sizes := {len(array) for array in keras.tree.flatten(batches)}) != {self.batch_size}:
            raise ValueError(f"Expected `sample_batch` to give arrays of {self.batch_size} rows. Received: {sizes}.")
        return keras.tree.map_structure(_join, *batches, *[batches[0]] * (most - count))

    def _trace_updates(self, shape: tuple[int, int]) -> list[str] | None:
        updates = self._updates_for(shape)
        rows, interface = (updates.most * self.batch_size,), self._interface
        samples = {name: np.zeros(rows, np.float32) for name in ("reward", "discount", "weight")}
        samples["action"] = np.zeros(rows + interface.actions.shape, interface.actions.dtype)
        leaves, mask = interface.split(interface.zeros(rows, bool(self._state.masked)))
        for prefix in ("", "next_"):
            samples[prefix + "observation"] = interface.observations.nest(leaves)
            if mask is not None:
                samples[prefix + "action_mask"] = mask
        try:
            updates.trace({"samples": samples})
        except KeyError:
            # `train_step` wants a key that the user's `sample_batch` will add.
            if type(self).sample_batch is OffPolicyAgent.sample_batch:
                raise
        return updates.names

    def _batches(self, inputs: dict[str, Any]) -> Callable[[Any], Batch]:
        samples = keras.tree.map_structure(
            lambda x: ops.reshape(x, (-1, self.batch_size, *x.shape[1:])), inputs["samples"]
        )

        def batch_at(index: Any) -> Batch:
            data = keras.tree.map_structure(lambda x: x[index], samples)
            for name in ("observation", "next_observation"):
                data[name] = self._coder.encode(self._interface.observations.flatten(data[name]))
            data["reward"], data["action"] = self._scale_rewards(data["reward"]), self._to_actor_units(data["action"])
            return data

        return batch_at


def _join(*arrays: Any) -> np.ndarray:
    joined = np.concatenate(arrays)
    return joined.astype(np.float32) if joined.dtype == np.float64 else joined
