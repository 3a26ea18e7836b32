"""The family of agents that learn from a replay."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Batch, Nest, Tensor
from kerasrl.acting.policy import Policy
from kerasrl.agents.agent import Agent, without_none
from kerasrl.agents.settings import Setting, refuse_beside, takes_every_setting
from kerasrl.experience.batches import Horizon, Window
from kerasrl.experience.replay import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from kerasrl.learning.logged import read_logged
from kerasrl.learning.recall import Recall
from kerasrl.learning.replays import ReplayMemory, Source
from kerasrl.learning.updates import Training
from kerasrl.networks.recurrent import RecurrentEncoder
from kerasrl.networks.replica import Replica
from kerasrl.ops import Distribution
from kerasrl.spaces.observations import Leaf

_BURN_IN = 8

# Registered here, because `experience` does not import Keras.
for _class in (ReplayBuffer, PrioritizedReplayBuffer, HindsightReplayBuffer):
    keras.saving.register_keras_serializable("kerasrl")(_class)


def _check_replay(name: str, replay: ReplayBuffer) -> ReplayBuffer:
    if _checks.instance_of(ReplayBuffer, "kerasrl.ReplayBuffer(100_000)")(name, replay).owner is not None:
        raise ValueError("This replay buffer belongs to another agent. Give each agent its own.")
    return replay


class OffPolicyAgent(Agent):
    """An agent that stores its steps and learns from samples of them. See `Agent` for more arguments.

    Args:
        replay: A `ReplayBuffer`, a `PrioritizedReplayBuffer` or a `HindsightReplayBuffer`. By default, 100,000 steps.
        batch_size: Samples in each update.
        warmup_steps: Steps of random actions before the first update.
        updates_per_step: Updates for each environment step. A fraction carries over.
        n_step: Rewards to sum before bootstrapping. More is quicker, and biased by old actions. By default it is
            `default_n_step`, and 1 on logs.
        target_update_period: Updates between moves of the target networks.
        target_update_rate: How far they move. 1 copies.
        recurrent_units: Puts one GRU before the default networks, for tasks that need memory. The value loss
            trains it. A batch's steps then come in sequences.
        sequence_length: The steps in each. By default 16.
        burn_in: Steps before a sequence that only bring its stored state up to date. By default 8.
        window: For an algorithm of your own, as an argument or a class attribute. Above 1, `train_step` gets
            `[batch, time]` steps of one episode, and any stored `initial_state`, from which to call `unroll`.

    Attributes:
        recurrent_network (keras.Model): What `recurrent_units` adds.
    """

    default_n_step = 1
    """For `n_step=None`: 3 in DQN, DDPG and TD3, 2 in SAC, and otherwise 1."""

    replay = Setting(_check_replay, fixed=True)
    batch_size = Setting(_checks.integer(1, 2**20))
    warmup_steps = Setting(_checks.integer(0))
    updates_per_step = Setting(_checks.number(0, 10_000, above=True))
    n_step = Setting(_checks.length)
    target_update_period = Setting(_checks.count)
    target_update_rate = Setting(_checks.number(0, 1, above=True))
    recurrent_units = Setting(_checks.optional(_checks.units), fixed=True)
    sequence_length = Setting(_checks.optional(_checks.length), fixed=True)
    burn_in = Setting(_checks.optional(_checks.integer(0, 10_000)), fixed=True)
    window = Setting(_checks.length, fixed=True)

    @takes_every_setting
    def __init__(
        self,
        *,
        replay: ReplayBuffer | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1_000,
        updates_per_step: float = 1.0,
        n_step: int | None = None,
        target_update_period: int = 1,
        target_update_rate: float = 0.005,
        recurrent_units: int | None = None,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        window: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.replay = ReplayBuffer() if replay is None else replay
        self.batch_size, self.warmup_steps, self.updates_per_step = batch_size, warmup_steps, updates_per_step
        self._source = Source(has_own_n_step=n_step is not None)
        self.n_step = self.default_n_step if n_step is None else n_step
        self.target_update_period, self.target_update_rate = target_update_period, target_update_rate
        self.recurrent_units, self.sequence_length, self.burn_in = recurrent_units, sequence_length, burn_in
        if recurrent_units is None and (sequence_length, burn_in) != (None, None):
            raise ValueError("`sequence_length` and `burn_in` apply to recurrent agents. Pass `recurrent_units` too.")
        if window is not None or not hasattr(self, "window"):
            self.window = 1 if window is None else window
        self._recall: Recall | None = None

    @property
    def is_offline(self) -> bool:
        """True from `fit` on a dataset or the replay alone, until its next live step. Meanwhile it never explores."""
        return self._source.is_offline

    def prepare_for_logs(self) -> None:
        """Called before it first learns, if that is from logs. It may change settings that were meant for live play."""

    def sample_batch(self) -> Batch:
        """`batch_size` raw rows to learn from. Override it to choose with `replay.get`, or to add keys. Not traced."""
        return self.replay.sample(self.batch_size)

    def prepare_batch(self, data: Batch) -> Batch:
        """Changes a batch of coded tensors on its way to `train_step`."""
        return data

    def status_logs(self) -> dict[str, float]:
        return {"replay_size": len(self.replay)}

    def initial_state(self, batch_size: int) -> Nest:
        return ops.zeros((batch_size, self.recurrent_units), "float32") if self.recurrent_units else None

    def policy_step(self, observation: Nest, state: Nest, action_mask: Tensor | None) -> tuple[Distribution, Nest]:
        if self.recurrent_units:
            observation, state = self.recurrent_network.step(observation, state)
        return self.policy(observation, **without_none(action_mask=action_mask)), state

    def value_step(self, observation: Nest, state: Nest, action_mask: Tensor | None, **previous: Nest) -> Tensor:
        if self.recurrent_units:
            observation, state = self.recurrent_network.step(observation, state)[0], None
        return super().value_step(observation, state, action_mask, **previous)

    @property
    def recurrent_variables(self) -> list[keras.Variable]:
        """The trainable variables that `recurrent_units` adds, if any."""
        return self.recurrent_network.trainable_variables if self.recurrent_units else []

    def recall(self, data: Batch) -> Nest:
        """`data["observation"]`, for a loss that also trains `recurrent_variables`."""
        return data["observation"] if self._recall is None else self._recall.with_gradients(data)

    def add_target(self, network: keras.Model) -> keras.Model:
        """Returns a copy of a built network, which `update_targets` keeps near it, or else its `follow(rate)`."""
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

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "replay" and self._assignments.recording:
            self._own_replay()
        if name == "n_step" and self._assignments.recording:
            self._source.has_own_n_step = True

    def _finish_construction(
        self, args: tuple[object, ...], kwargs: dict[str, object], assigned: Mapping[str, object] | None = None
    ) -> None:
        self._check_recurrence()
        super()._finish_construction(args, kwargs, assigned)
        # Only now, so that a constructor that fails leaves the replay free.
        self._own_replay()

    def _check_recurrence(self) -> None:
        if _checks.length("window", self.window) > 1:
            if self.recurrent_units or type(self).train_step.__module__.startswith("kerasrl.agents."):
                raise ValueError(
                    "`window` is for a `train_step` of your own, which takes `[batch, time]`. For memory without "
                    "one, pass `recurrent_units` alone."
                )
        elif not self.recurrent_units:
            return
        for name, model in self._given.models.items():
            if name != "encoder" and model is not None:
                refuse_beside(f"`{name}`", recurrent_units=self.recurrent_units)
        if self._has_own_sampling() or type(self.replay).sample is not ReplayBuffer.sample:
            source = "your `sample_batch`" if self._has_own_sampling() else f"a {type(self.replay).__name__}"
            raise ValueError(
                f"`{'recurrent_units' if self.recurrent_units else 'window'}` needs sequences, and {source} gives "
                "single steps. To show such an agent the past, stack observations, as "
                "`gymnasium.wrappers.FrameStackObservation` does."
            )

    def _build_first_layers(self) -> None:
        self._check_recurrence()
        if self.recurrent_units:
            self.recurrent_network = RecurrentEncoder(self._factory, self.recurrent_units, self.sequence_length)
            self._factory.feature_width = self.recurrent_network.width
            window = Window(self._sequence_length(), _BURN_IN if self.burn_in is None else self.burn_in)
            self._recall = Recall(self.recurrent_network, self.add_target(self.recurrent_network), window)

    def _sequence_length(self) -> int:
        return self.sequence_length or (self.window if self.window > 1 else super()._sequence_length())

    def _has_own_sampling(self) -> bool:
        return type(self).sample_batch is not OffPolicyAgent.sample_batch

    def _own_replay(self) -> None:
        self.replay.owner = _ReplayOwner(self)

    def _replay(self) -> ReplayBuffer:
        return self.replay

    def _make_memory(self, training: Training, policy: Policy) -> ReplayMemory:
        self._memory = ReplayMemory(self, training, self._has_own_sampling(), self._recall, self._source)
        policy.explores = lambda: not self._source.is_offline
        if self.window == 1 and not self._has_own_sampling() and self._needs_windows(policy):
            self._memory.obstacle = (
                "This policy learns what to remember, or takes `previous`, and single steps cannot train that. Set "
                '`window`, and in your `train_step` get the policy from `self.unroll(data, data["initial_state"])`. '
                "If its state is not meant to learn, pass that through `keras.ops.stop_gradient`."
            )
        return self._memory

    def _needs_windows(self, policy: Policy) -> bool:
        """Whether it takes `previous`, or its state depends on weights that `recurrent_units` does not train."""
        if policy.states.has_previous or type(self).policy_step is OffPolicyAgent.policy_step or not policy.states.size:
            return policy.states.has_previous
        trained = set(map(id, self.recurrent_variables))
        variables = [variable for variable in self.trainable_variables if id(variable) not in trained]
        observation = self._spec.zeros((2,), masked=False, slots=2)
        observation = observation._replace(leaves=tuple(map(_filled, self._spec.leaves, observation.leaves)))

        def state() -> tuple[Tensor, tuple[()]]:
            following = policy.step(observation.map(ops.convert_to_tensor), policy.initial_state(2) + 0.5, None).state
            return ops.sum(ops.sin(following)), ()

        found = backend.gradients(state, variables, self.variables)[1] if variables else []
        return any(gradient is not None and np.any(ops.convert_to_numpy(gradient)) for gradient in found)

    def _take_logged(self, data: Any) -> None:
        """All of its steps, or none."""
        with self._compiler.lock, self._unbuilt_on_failure():
            self._build_for_dataset(data)
            parts = self._built_parts()
            if (steps := read_logged(parts.spec, parts.masking, data)) is None:
                return
            held, new = len(self.replay), len(steps.reward)
            if held + new > self.replay.capacity:
                raise ValueError(
                    f"{new:,} steps do not fit a replay of capacity {self.replay.capacity:,} that holds {held:,}, so "
                    f"the oldest would be lost. Pass `replay=kerasrl.ReplayBuffer({held + new})` to the agent."
                )
            parts.memory.add(parts.adopt_logged(steps))


def _filled(leaf: Leaf, zeros: np.ndarray) -> np.ndarray:
    """Valid values that are not all 0, where gradients may vanish by chance."""
    return zeros + np.asarray(1 if leaf.sizes is None else leaf.start, zeros.dtype)


class _ReplayOwner:
    def __init__(self, agent: OffPolicyAgent) -> None:
        self._agent, self.rng = agent, agent._clock.rng

    def horizon(self) -> Horizon:
        return self._agent._memory.horizon()

    def add_logged(self, data: object) -> None:
        self._agent._take_logged(data)
