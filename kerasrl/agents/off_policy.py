"""The family of agents that learn from a replay."""

import math
from typing import Any

import keras
from keras import ops

from kerasrl import _checks, backend
from kerasrl.agents.agent import Agent
from kerasrl.agents.algorithm import Batch
from kerasrl.agents.settings import Setting
from kerasrl.memory.replay import ReplayBuffer
from kerasrl.memory.segment import Segment, Transitions
from kerasrl.networks.replica import Replica
from kerasrl.ops.losses import Tensor
from kerasrl.training import streams
from kerasrl.training.replays import ReplayUpdates
from kerasrl.training.updates import Report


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
        if self.replay._intake is not None:
            raise ValueError("This replay buffer belongs to another agent. Give each agent its own.")
        self.replay._intake = lambda transitions: streams.extend(self, transitions)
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
        self._owe_updates(len(rows))
        return self._run_due_updates(segment.shape[0] * segment.shape[1])

    def _store(self, rows: Transitions, consecutive: bool) -> None:
        self.replay._add(rows, consecutive)
        self._coder.update(rows.frame)

    def _owe_updates(self, new_steps: int) -> None:
        # By the replay's count: one that was not saved must fill again, however long the agent has lived.
        past_warmup = self.replay._added - self.warmup_steps
        self._state.debt += max(min(new_steps, past_warmup), 0) * self.updates_per_step

    def _run_due_updates(self, cycle: int) -> Report | None:
        due = int(self._state.debt + 1e-9)
        self._state.debt -= due
        return self._updates_for(cycle * self.updates_per_step)(due)

    def _updates_for(self, count: float) -> ReplayUpdates:
        """The compiled updates for cycles of about `count`."""
        key, functions = ("updates", math.ceil(count), bool(self._state.masked)), self._runtime.functions
        if key not in functions:
            functions[key] = ReplayUpdates(self, key[1], type(self).sample_batch is not OffPolicyAgent.sample_batch)
        return functions[key]

    def _trace_updates(self, shape: tuple[int, int]) -> list[str] | None:
        return self._updates_for(shape[0] * shape[1] * self.updates_per_step).trace_on_example()
