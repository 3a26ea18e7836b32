"""The inward half of `Agent`: settings, building, and the hooks and helpers of an algorithm."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._schedules import value_at
from kerasrl.agents import settings
from kerasrl.agents.runtime import Runtime
from kerasrl.agents.settings import AgentType, Scheduled, Setting, setting_names
from kerasrl.envs.interface import Interface
from kerasrl.envs.spaces import as_gymnasium
from kerasrl.memory.segment import Segment
from kerasrl.networks.defaults import NetworkFactory
from kerasrl.networks.layers import all_layers
from kerasrl.networks.normalizers import ObservationCoder, RewardScaler
from kerasrl.networks.replica import Replica
from kerasrl.networks.wiring import Wiring, agree_on_codings
from kerasrl.ops import Distribution, weighted_mean
from kerasrl.ops.losses import Tensor
from kerasrl.saving.state import TrainingState
from kerasrl.training import optimizers
from kerasrl.training.updates import Report

Batch = dict[str, Any]
Logs = dict[str, Any]


class Algorithm(keras.Model, metaclass=AgentType):
    _DEFAULT_NUM_ENVS = 1
    _DEFAULT_HIDDEN_UNITS: tuple[int, ...] = (64, 64)
    _ORTHOGONAL = False
    # Whether experience comes as unrolls, which older weights may have acted on.
    _UNROLLS = False
    # The networks that take `[observation, action]`.
    _ACTION_CRITICS: tuple[str, ...] = ()
    _state_size = 0

    actor: keras.Model
    critic: keras.Model
    network: keras.Model

    observation_space = Setting(_checks.optional(as_gymnasium), fixed=True)
    action_space = Setting(_checks.optional(as_gymnasium), fixed=True)
    gamma = Setting(_checks.fraction)
    rollout_steps = Setting(_checks.count)
    hidden_units = Setting(_checks.optional(_checks.counts), fixed=True)
    activation = Setting(settings.activation, fixed=True)
    normalize_observations = Setting(_checks.flag, fixed=True)
    normalize_rewards = Setting(_checks.flag, fixed=True)
    use_action_mask = Setting(_checks.one_of("auto", False, True))

    def __init__(
        self,
        *,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
        gamma: float = 0.99,
        rollout_steps: int = 1,
        encoder: keras.Model | None = None,
        hidden_units: Sequence[int] | None = None,
        activation: Any = "relu",
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
        use_action_mask: bool | str = "auto",
        seed: int | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            hint = " Give it to the optimizer in `compile`." if {"learning_rate", "lr"} & unknown.keys() else ""
            raise TypeError(
                f"{type(self).__name__} has no argument {', '.join(unknown)}.{hint} "
                f"Its arguments are: {', '.join(_argument_names(type(self)))}."
            )
        super().__init__(name=name, dtype="float32", autocast=False)
        # `keras.utils.set_random_seed` seeds this.
        seed = random.randrange(2**31) if seed is None else _checks.integer(0)("seed", seed)
        self._state, self._runtime = TrainingState(seed), Runtime()
        self._interface: Interface = None  # type: ignore[assignment]
        self.observation_space, self.action_space = observation_space, action_space
        self.gamma, self.rollout_steps = gamma, rollout_steps
        self.hidden_units, self.activation = hidden_units, activation
        self.normalize_observations, self.normalize_rewards = normalize_observations, normalize_rewards
        self.use_action_mask = use_action_mask
        self.seed_generator = keras.random.SeedGenerator(int(self._state.stream(3).integers(2**30)))
        self._take_networks(encoder=encoder)

    @property
    def seed(self) -> int:
        return self._state.seed

    @property
    def steps(self) -> Any:
        """Lifetime environment steps: an int, or inside `train_step` a tensor."""
        return self._runtime.traced["steps"] if self._runtime.traced else self._state.steps

    @property
    def updates(self) -> Any:
        """Lifetime calls of `train_step` before this one: an int, or inside `train_step` a tensor."""
        return (self._runtime.traced or {}).get("updates", self._state.updates)

    # What an algorithm overrides.

    def build_networks(self) -> None:
        """Makes networks and variables. The spaces are known by now."""
        raise NotImplementedError(f"{type(self).__name__} must override `build_networks`.")

    def default_optimizers(self) -> dict[str, tuple[keras.Optimizer, Sequence[Any]]]:
        """Maps each optimizer's name to its tuned default and the variables that it trains.

        A name is `optimizer` or ends in `_optimizer`. It becomes an attribute, and an argument of `compile`.
        """
        return {"optimizer": (keras.optimizers.Adam(1e-3), self.trainable_variables)}

    def train_step(self, data: Batch) -> Logs:
        """Does one update from a dict of tensors, and returns its logs."""
        raise NotImplementedError(f"{type(self).__name__} must override `train_step`.")

    def policy(self, observation: Any, action_mask: Tensor | None = None) -> Distribution:
        """The distribution over actions for a batch of coded observations. Box actions span [-1, 1]."""
        raise NotImplementedError(f"{type(self).__name__} must override `policy`.")

    def state_value(self, observation: Any, action_mask: Tensor | None = None) -> Tensor:
        """The value of each of a batch of coded observations, in the units of `data["reward"]`."""
        raise NotImplementedError(f"{type(self).__name__} must override `state_value`.")

    # What an algorithm calls.

    def minimize(
        self,
        optimizer: Any,
        variables: Sequence[Any],
        loss_fn: Callable[[], Any],
        *,
        has_aux: bool = False,
        when: Any = None,
    ) -> Any:
        """Takes one optimizer step on `loss_fn()`, plus the variables' regularisers, and returns the loss.

        Args:
            has_aux: `loss_fn` returns `(loss, aux)`, and so does this. JAX allows no other way out of it.
            when: A scalar condition. Where it is false, nothing changes and all results are 0.
        """
        return optimizers.minimize(optimizer, variables, loss_fn, has_aux, when, self._all_variables())

    def make_network(
        self, width: int, *, activation: str | None = None, takes_action: bool = False, name: str | None = None
    ) -> keras.Model:
        """A default network with `width` outputs, which follows `encoder`, `hidden_units` and `seed`.

        Call it in `build_networks`. With `takes_action`, it maps `[observation, action]` for a Box.
        """
        factory = self._runtime.factory
        if takes_action:
            return factory.action_critic(name, self._interface.actions.width, width, activation)
        return factory.model(name, width, activation)

    def call_network(
        self, network: keras.Model, observation: Any, action: Any = None, *, training: bool = False
    ) -> Any:
        """Calls a network, a target or a twin with its inputs in the order and shape that it declares."""
        outputs = network(self._arrange(network, observation, action), training=training)
        return keras.tree.map_structure(lambda output: ops.cast(output, "float32"), outputs)

    def value_loss(
        self, targets: Tensor, predictions: Tensor, weight: Tensor, default: Callable[[Tensor], Tensor] = ops.square
    ) -> Tensor:
        """The mean of `compile`'s loss, or else of `default(errors)`. It updates `compile`'s metrics too."""
        self._update_metrics(targets, predictions, weight)
        if (loss := self._runtime.loss) is None:
            return weighted_mean(default(targets - predictions), weight)
        per_sample = loss.call if isinstance(loss, keras.Loss) else loss
        return weighted_mean(per_sample(targets[..., None], predictions[..., None]), weight)

    # What a family overrides.

    def _check_actions(self, actions: Any) -> None:
        """Refuses an action space that the algorithm cannot handle."""

    def _segment_shape(self, num_envs: int) -> tuple[int, int]:
        return -(-self.rollout_steps // num_envs), num_envs

    def _trace_updates(self, shape: tuple[int, int]) -> list[str] | None:
        raise NotImplementedError

    def _learn(self, segment: Segment) -> Report | None:
        raise NotImplementedError

    def _keeps_updating(self, logs: Logs) -> Any:
        return True

    def _policy_and_state(self, observation: Any, options: dict[str, Any]) -> tuple[Distribution, Any]:
        return self.policy(observation, **options), None

    def _bound_action(self, action: Tensor) -> Tensor:
        return action

    def _warming_up(self) -> bool:
        return False

    def _noise_memory(self) -> float:
        """How much of one step's exploration noise carries into the next."""
        return 0.0

    def _status(self) -> dict[str, float]:
        return {}

    def _replay(self) -> Any:
        return None

    def _cut_episodes(self) -> None:
        self._state.open_returns = {}

    def _schedules(self) -> dict[str, Any]:
        """The source of each live value."""
        sources = {name: self.__dict__[name] for name in setting_names(type(self), Scheduled)}
        return {name: source for name, source in sources.items() if not isinstance(source, str)}

    def _assigned(self) -> set[str]:
        """The live settings that changed after construction."""
        return self._state.assigned

    # Building.

    def _take_networks(self, **networks: Any) -> None:
        for name, network in networks.items():
            _checks.refuse_legacy_keras(name, network)
            _checks.optional(_checks.instance_of(keras.Model, "keras.Sequential([...])"))(name, network)
            self._runtime.given_networks[name] = network
            setattr(self, name, network)

    def _refuse_beside(self, network: str, **others: Any) -> None:
        """Refuses settings that shape a default network, where the user brought the whole `network`."""
        if clashes := [f"`{name}`" for name, value in others.items() if value]:
            raise ValueError(
                f"{network} replaces the default layers, so it cannot be combined with {', '.join(clashes)}. Pass "
                "your layers as `encoder` instead, without their last one, and the agent adds its own heads."
            )

    def _constructed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(inspect.signature(self.__init__).parameters)  # type: ignore[misc]
        self._runtime.arguments, self._runtime.constructed = dict(zip(names, args)) | kwargs, True
        if self.observation_space is not None and self.action_space is not None:
            self._meet(Interface(self.observation_space, self.action_space), "the constructor")

    def _spaces(self) -> tuple[Any, Any]:
        return self.observation_space, self.action_space

    def _meet(self, interface: Interface, source: str) -> None:
        """Builds the agent for these spaces, or checks that it was built for them."""
        if self.built:
            self._interface.require_match(interface, source)
            return
        theirs = interface.observations.space, interface.actions.space
        ours = Interface(*(their if our is None else our for our, their in zip(self._spaces(), theirs)))
        ours.require_match(interface, source)
        self._check_actions(ours.actions)
        if self.use_action_mask is True and not ours.actions.discrete:
            raise ValueError(f"`use_action_mask` applies to discrete actions. Received: {ours.actions.space}.")
        given = {role: model for role, model in self._runtime.given_networks.items() if model is not None}
        wirings = {role: Wiring(role, model, ours, role in self._ACTION_CRITICS) for role, model in given.items()}
        codings = agree_on_codings(wirings, ours.leaves)
        self._runtime.wirings = {id(given[role]): wiring for role, wiring in wirings.items()}
        self._interface = ours
        self.observation_space, self.action_space = ours.observations.space, ours.actions.space
        with self._runtime.devices.scope():
            self._coder = ObservationCoder(ours.observations, codings, self.normalize_observations)
            self._reward_scaler = RewardScaler() if self.normalize_rewards else None
            self.build(None)
        if self.compiled:
            self._build_optimizers()

    def build(self, input_shape: Any) -> None:
        if self._interface is None:
            self._require_built()
        encoder = self._runtime.given_networks["encoder"]
        if encoder is not None:
            self._probe("encoder", encoder)
        self._runtime.factory = NetworkFactory(
            self._coder,
            encoder,
            self._arrange,
            self.hidden_units,
            self._DEFAULT_HIDDEN_UNITS,
            self.activation,
            self._ORTHOGONAL,
            self._state.stream(4),
        )
        self.build_networks()
        self.encoder = self._runtime.factory.encoder

    def _build_optimizers(self) -> None:
        runtime = self._runtime
        halves = any(layer.compute_dtype == "float16" for layer in all_layers(self))
        if halves and not backend.scales_loss:
            halves = False
            runtime.warn_once("Only TensorFlow scales float16 losses, so small gradients vanish. Use mixed_bfloat16.")
        given = [variable for optimizer in runtime.given_optimizers.values() for variable in optimizer.variables]
        runtime.devices.require_own(self.variables + given)
        with runtime.devices.scope():
            runtime.optimizers = optimizers.Optimizers(
                self.default_optimizers(), runtime.given_optimizers, runtime.optimizers, lambda: self.steps, halves
            )

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(
                "The agent does not know its spaces yet. Call `fit` first, or pass `observation_space` and "
                "`action_space` to the constructor."
            )

    def _arrange(self, network: keras.Model, observation: Any, action: Any = None) -> Any:
        origin = network.link.origin if isinstance(network, Replica) else network
        if wiring := self._runtime.wirings.get(id(origin)):
            return wiring.inputs(observation, action)
        return observation if action is None else [observation, action]

    def _example(self) -> Any:
        """A batch of two coded observations."""
        frame = self._interface.zeros((2,), masked=False)
        return self._coder.encode([
            ops.convert_to_tensor(array if leaf.sizes is None else array + leaf.start.astype(np.int32))
            for leaf, array in zip(self._interface.leaves, frame)
        ])  # fmt: skip

    def _probe(self, role: str, network: keras.Model) -> Any:
        """Calls a user's network once, which builds it, and returns its outputs."""
        observation = self._example()
        action = ops.zeros((2, self._interface.actions.width)) if role in self._ACTION_CRITICS else None
        try:
            if isinstance(network, keras.Sequential) and not network.built and ops.is_tensor(observation):
                # A call would fix its batch size at two.
                network.build((None, *observation.shape[1:]))
            outputs = self.call_network(network, observation, action)
        except Exception as error:
            shapes = keras.tree.map_structure(
                lambda x: str(tuple(x.shape)), self._arrange(network, observation, action)
            )
            raise ValueError(f"`{role}` failed on a batch of two, with shapes {shapes}: {error}") from error
        if len(network.losses) > sum(weight.regularizer is not None for weight in network.trainable_weights):
            self._runtime.warn_once(
                f"`{role}` has activity regularisers or calls `add_loss`, which agents leave out of their losses. "
                "Weight regularisers count. Add other terms in your own `train_step`."
            )
        return outputs

    # Masks.

    def _mask_in_observation(self) -> bool:
        interface = self._interface
        return interface.mask_leaf is not None and interface.actions.discrete and bool(self.use_action_mask)

    def _require_masks(self, offered: bool) -> None:
        if not offered and (self._state.masked or self.use_action_mask is True):
            raise ValueError(
                'This agent uses action masks, but the environment gives none. Give them in info["action_mask"], '
                'under the "action_mask" key of a Dict observation, or from a method `action_masks()`.'
            )

    def _adopt_masks(self, offered: bool) -> None:
        """Training's first steps settle whether the agent uses masks."""
        self._require_masks(offered)
        if offered and self._state.masked is False and (self._state.steps or len(self._replay() or ())):
            raise ValueError(
                "This agent has trained without action masks, and now it is given some. Set "
                "`agent.use_action_mask = False` to ignore them, or make a new agent."
            )
        self._state.masked = offered

    # Compiled code.

    def _scalars(self) -> np.ndarray:
        """The step count and the live values, as compiled functions take them."""
        runtime, steps = self._runtime, self._state.steps
        key = (steps, *self._schedules().values())
        if runtime.scalars is None or runtime.scalars[0] != key:
            runtime.scalars = key, np.array([steps, *(value_at(source, steps) for source in key[1:])], np.float32)
        return runtime.scalars[1]

    @contextlib.contextmanager
    def _tracing(self, scalars: Any, updates: Any = None) -> Iterator[None]:
        """Makes `steps`, `updates` and the live values read as these tensors."""
        runtime, outer = self._runtime, self._runtime.traced
        runtime.traced = {name: scalars[index] for index, name in enumerate(("steps", *self._schedules()))}
        if updates is not None:
            runtime.traced["updates"] = updates
        try:
            yield
        finally:
            runtime.traced = outer

    def _all_variables(self) -> list[Any]:
        runtime = self._runtime
        variables = self.variables + [v for metric in self.metrics for v in metric.variables]
        variables += runtime.optimizers.variables if runtime.optimizers else []
        return list({id(variable): variable for variable in variables}.values())

    def _update_metrics(self, targets: Tensor, predictions: Tensor, weight: Tensor) -> None:
        for metric in self._runtime.metrics:
            pair = (ops.reshape(ops.stop_gradient(values), (-1, 1)) for values in (targets, predictions))
            metric.update_state(*pair, sample_weight=ops.reshape(ops.sign(weight), (-1,)))

    def _scale_rewards(self, reward: Tensor) -> Tensor:
        return reward if self._reward_scaler is None else reward / self._reward_scaler.scale()

    def _in_reward_units(self, value: Tensor) -> Tensor:
        return value if self._reward_scaler is None else value * self._reward_scaler.scale()


def _argument_names(cls: type) -> list[str]:
    signatures = [inspect.signature(base.__init__) for base in cls.__mro__ if issubclass(base, Algorithm)]  # type: ignore[misc]
    return sorted({p.name for s in signatures for p in s.parameters.values() if p.kind is p.KEYWORD_ONLY})
