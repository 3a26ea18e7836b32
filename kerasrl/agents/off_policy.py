"""The family of agents that learn from a replay."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasrl import _checks, backend
from kerasrl._types import Batch, Tensor
from kerasrl.acting.policy import Policy
from kerasrl.acting.streams import read_logged
from kerasrl.agents.agent import Agent
from kerasrl.agents.settings import Setting, takes_every_setting
from kerasrl.envs.interface import Interface
from kerasrl.envs.spaces import as_gymnasium
from kerasrl.learning.masking import Masking
from kerasrl.learning.replays import ReplayHooks, ReplayMemory, ReplaySettings
from kerasrl.learning.scaling import Scaling
from kerasrl.memory.replay import Horizon, Owner, ReplayBuffer
from kerasrl.networks.replica import Replica
from kerasrl.networks.states import StateLayout


def _check_replay(name: str, replay: ReplayBuffer) -> ReplayBuffer:
    if _checks.instance_of(ReplayBuffer, "kerasrl.ReplayBuffer(100_000)")(name, replay).owner is not None:
        raise ValueError("This replay buffer belongs to another agent. Give each agent its own.")
    return replay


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

    replay = Setting(_check_replay, fixed=True)
    batch_size = Setting(_checks.count)
    warmup_steps = Setting(_checks.integer(0))
    updates_per_step = Setting(_checks.positive)
    n_step = Setting(_checks.count)
    target_update_period = Setting(_checks.count)
    target_update_rate = Setting(_checks.number(0, 1, above=True))

    @takes_every_setting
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

    def sample_batch(self) -> Batch:
        """One batch of raw arrays to learn from. Override it to choose with `replay.get`, or to add keys."""
        return self.replay.sample(self.batch_size)

    def prepare_batch(self, data: Batch) -> Batch:
        """Changes a batch of coded tensors on its way to `train_step`."""
        return data

    def status_logs(self) -> dict[str, float]:
        return {"replay_size": len(self.replay)}

    def add_target(self, network: keras.Model) -> keras.Model:
        """Returns a copy of a built network, which `update_targets` keeps near it."""
        if not network.built:
            raise ValueError(f"`add_target` needs a built network. Start {network.name} with a `keras.Input`.")
        target, targets = Replica(network, f"target_{network.name}"), self._learner.targets
        # An attribute, so that Keras counts it among the agent's layers.
        setattr(self, f"_target_{len(targets.targets)}", target)
        targets.add(target)
        return target

    def update_targets(self, *, when: Tensor | None = None) -> None:
        """Moves all targets by `target_update_rate`, in every `target_update_period`-th update.

        Args:
            when: A scalar condition that replaces the period.
        """
        targets, rate = self._learner.targets, self.target_update_rate
        if when is None and self.target_update_period > 1:
            when = (self.updates + 1) % self.target_update_period == 0
        if when is None:
            targets.follow(rate)
        else:
            backend.when(when, lambda: targets.follow(rate), lambda: (), self._learner.variables())

    def build(self, input_shape: object) -> None:
        if "_interface" in vars(self):
            self.replay.store = self.replay.make_store(self._interface, self._extras)
        super().build(input_shape)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "replay" and self._assignments.recording:
            self._own_replay()

    def _finish_construction(
        self, args: tuple[object, ...], kwargs: dict[str, object], assigned: Mapping[str, object] | None = None
    ) -> None:
        super()._finish_construction(args, kwargs, assigned)
        # Only now, so that a constructor that fails leaves the replay free.
        self._own_replay()

    def _own_replay(self) -> None:
        self.replay.owner = Owner(self._clock.rng, self._horizon, self._take_logged)

    def _horizon(self) -> Horizon:
        settings = self._settings()
        return Horizon(settings.gamma, settings.n_step)

    def _replay(self) -> ReplayBuffer:
        return self.replay

    def _settings(self) -> ReplaySettings:
        def read() -> ReplaySettings:
            return ReplaySettings(**{name: getattr(self, name) for name in ReplaySettings._fields})

        return self._compiler.cached(ReplaySettings, read)

    def _make_memory(self, policy: Policy, states: StateLayout, scaling: Scaling, masking: Masking) -> ReplayMemory:
        own_sampling = type(self).sample_batch is not OffPolicyAgent.sample_batch
        hooks = ReplayHooks(self._settings, self.prepare_batch, self.sample_batch if own_sampling else None)
        self._memory = ReplayMemory(self.replay, hooks, policy.spec, self._learner, scaling, masking)
        return self._memory

    def _take_logged(self, data: Any) -> None:
        """All of its steps, or none."""
        with self._compiler.lock, self._unbuilt_on_failure():
            if hasattr(data, "iterate_episodes"):
                declared = (as_gymnasium(name, getattr(data, name)) for name in ("observation_space", "action_space"))
                self._build_for(Interface(*declared), "the dataset")
            parts = self._built_parts()
            logged = read_logged(parts.policy.spec, parts.masking, data)
            if (total := sum(map(len, logged))) > self.replay.capacity:
                raise ValueError(
                    f"{total:,} steps do not fit a replay of capacity {self.replay.capacity:,}, so the oldest would "
                    f"be lost. Pass `replay=kerasrl.ReplayBuffer({total})` to the agent."
                )
            for rows in logged:
                parts.adopt_masks(rows.frame.masked)
                self._memory.add_logged(rows)
