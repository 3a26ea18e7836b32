"""The family of agents that learn from their latest rollout and then discard it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import _checks
from kerasrl.agents.agent import Agent
from kerasrl.agents.algorithm import Batch
from kerasrl.agents.settings import Scheduled, Setting
from kerasrl.memory.segment import Segment
from kerasrl.networks import actor_critic
from kerasrl.ops import Categorical, Distribution, Normal
from kerasrl.ops.losses import Tensor
from kerasrl.training.rollouts import RolloutUpdates, UnrollUpdates
from kerasrl.training.updates import Report


class OnPolicyAgent(Agent):
    """An actor and a critic that learn from fresh rollouts. See `Agent` for more arguments.

    Args:
        actor: From the observation to logits, or to probabilities if it ends in a softmax. For a Box, to
            the mean action, where -1 and 1 are the Box's bounds.
        critic: From the observation to its value.
        network: In place of both: one model with the two outputs.
        recurrent_units: Gives the default actor and critic a GRU each, for tasks that need memory.
        gae_lambda: 0 is one-step TD, and 1 is the whole return.
        entropy_weight: The bonus for an undecided policy. A number or a schedule.
        critic_weight: The critic's share of the loss.
    """

    _DEFAULT_NUM_ENVS = 8
    _ORTHOGONAL = True

    recurrent_units = Setting(_checks.optional(_checks.count), fixed=True)
    gae_lambda = Setting(_checks.fraction)
    entropy_weight = Scheduled(_checks.non_negative)
    critic_weight = Setting(_checks.non_negative)

    def __init__(
        self,
        *,
        actor: keras.Model | None = None,
        critic: keras.Model | None = None,
        network: keras.Model | None = None,
        recurrent_units: int | None = None,
        gae_lambda: float = 0.95,
        entropy_weight: Any = 0.0,
        critic_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"rollout_steps": 128, "activation": "tanh", **kwargs})
        self._take_networks(actor=actor, critic=critic, network=network)
        self.recurrent_units, self.gae_lambda = recurrent_units, gae_lambda
        self.entropy_weight, self.critic_weight = entropy_weight, critic_weight
        self._state_size = 2 * (self.recurrent_units or 0)
        self._pass = actor_critic.Pass()
        shaping = {"encoder": self.encoder, "hidden_units": self.hidden_units}
        if network is not None:
            self._refuse_beside("`network`", actor=actor, critic=critic, recurrent_units=recurrent_units, **shaping)
        elif actor is not None or critic is not None:
            whole = actor is not None and critic is not None
            self._refuse_beside("`actor` or `critic`", recurrent_units=recurrent_units, **shaping if whole else {})

    def build_networks(self) -> None:
        actions = self._interface.actions
        self._form = actor_critic.build(self, self._runtime.factory, actions)
        if not actions.discrete:
            initial = keras.initializers.Constant(-0.5)
            self.log_stddev = self.add_weight(shape=actions.shape, initializer=initial, name="log_stddev")

    @property
    def policy_variables(self) -> list[Any]:
        """The trainable variables of the actor and the critic."""
        models = [model for model in (self.network, self.actor, self.critic) if model is not None]
        variables = [variable for model in models for variable in model.trainable_variables]
        variables += [] if self._interface.actions.discrete else [self.log_stddev]
        return list({id(variable): variable for variable in variables}.values())

    def default_optimizers(self) -> dict[str, tuple[keras.Optimizer, Any]]:
        if not {"actor_optimizer", "critic_optimizer"} & self._runtime.given_optimizers.keys():
            return {"optimizer": (self._default_optimizer(), self.policy_variables)}
        if self.actor is None:
            raise ValueError(
                "With `network` or `recurrent_units`, actor and critic are one model. Pass one `optimizer`."
            )
        # A shared trunk goes with the actor, and gets the gradients of both losses.
        critics = {id(v) for v in self.critic.variables} - {id(v) for v in self.actor.variables}
        return {
            f"{role}_optimizer": (
                self._default_optimizer(),
                [v for v in self.policy_variables if (id(v) in critics) == (role == "critic")],
            )
            for role in ("actor", "critic")
        }

    def policy(self, observation: Any, action_mask: Tensor | None = None, **memory: Any) -> Distribution:
        """As in `Agent`. A recurrent agent also gets `state`, and for sequences `episode_start`."""
        actions = self._interface.actions
        output = self._form.policy_output(self, observation, memory)
        if actions.discrete:
            return Categorical(output, action_mask, None if actions.single else actions.sizes)
        return Normal(output, ops.exp(self.log_stddev))

    def state_value(self, observation: Any, action_mask: Tensor | None = None, **memory: Any) -> Tensor:
        return self._form.value(self, observation, memory)

    def policy_and_value(self, data: Batch) -> tuple[Distribution, Tensor]:
        """The present policy and values for a batch, with one pass through what actor and critic share."""
        options = {"action_mask": data["action_mask"]} if "action_mask" in data else {}
        if self._state_size:
            options |= {"state": data["initial_state"], "episode_start": data["episode_start"]}
        with self._one_pass(training=True, time=data["weight"].shape[1] if len(data["weight"].shape) > 1 else None):
            return self._policy_and_value(data["observation"], options)

    def _default_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(1e-3, epsilon=1e-5, global_clipnorm=0.5)

    def _minibatches(self, rows: int, steps_per_row: int) -> tuple[int, int]:
        """How many passes to make over a rollout of `rows` steps or sequences, and in how many batches each."""
        return 1, 1

    def _policy_and_value(self, observation: Any, options: dict[str, Any]) -> tuple[Distribution, Tensor]:
        return self.policy(observation, **options), self.state_value(observation, **options)

    def _policy_and_state(self, observation: Any, options: dict[str, Any]) -> tuple[Distribution, Any]:
        with self._one_pass():
            policy = self.policy(observation, **options)
            return policy, self._form.next_state(self, observation, options["state"]) if self._state_size else None

    @contextlib.contextmanager
    def _one_pass(self, training: bool = False, time: int | None = None) -> Iterator[None]:
        self._pass.outputs, self._pass.training, self._pass.time = [], training, time
        try:
            yield
        finally:
            self._pass.outputs, self._pass.training, self._pass.time = None, False, None

    def _updates_for(self, shape: tuple[int, int]) -> RolloutUpdates:
        key, functions = ("updates", shape, bool(self._state.masked)), self._runtime.functions
        if key not in functions:
            functions[key] = (UnrollUpdates if self._UNROLLS else RolloutUpdates)(self, shape)
        return functions[key]

    def _trace_updates(self, shape: tuple[int, int]) -> list[str] | None:
        return self._updates_for(shape).trace()

    def _learn(self, segment: Segment) -> Report | None:
        report = self._updates_for(segment.shape)(segment)
        # Only now, so that the rollout was learned from as it was acted on.
        if self.normalize_observations:
            self._coder.update([np.asarray(array[:-1][segment.valid]) for array in segment.frames])
        return report
