"""What DDPG, TD3 and SAC share: an actor for Box actions, and critics of observation and action."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.agents.settings import Setting, refuse_beside, takes_every_setting
from kerasrl.learning.optimizers import Plan
from kerasrl.networks.outputs import flat, require_free, require_width
from kerasrl.networks.replica import Replica
from kerasrl.ops import Distribution, weighted_mean
from kerasrl.spaces.actions import Actions

_CLONING_ON_LOGS = 0.4


class ContinuousAgent(OffPolicyAgent):
    default_hidden_units = (128, 128)
    has_twin_critic = True
    """Whether there are two critics."""

    cloning_weight = Setting(_checks.optional(_checks.non_negative))

    @takes_every_setting
    def __init__(
        self,
        *,
        actor: keras.Model | None = None,
        critic: keras.Model | None = None,
        cloning_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"batch_size": 128, "updates_per_step": 0.25, **kwargs})
        self.cloning_weight = cloning_weight
        self.accept_network("actor", actor)
        self.accept_network("critic", critic, takes_action=True)
        if actor is not None and critic is not None:
            refuse_beside("`actor` with `critic`", encoder=self.encoder, hidden_units=self.hidden_units)

    def default_optimizers(self) -> Plan:
        return {
            "actor_optimizer": (self.make_optimizer(), self.actor_only_variables()),
            "critic_optimizer": (self.make_optimizer(), self._critic_variables()),
        }

    def make_optimizer(self) -> keras.Optimizer:
        """A new default optimizer, for the actor or the critics."""
        return keras.optimizers.Adam(1e-3)

    def state_value(self, observation: Nest, action_mask: None = None) -> Tensor:
        return self.lowest_value(observation, self.policy(observation).mode())

    def cloning_loss(self, policy: Distribution, action: Tensor) -> Tensor:
        return ops.mean(ops.square(policy.mode() - action), axis=1)

    def build_critics(self) -> None:
        """Makes or checks the critic, and adds its twin and their targets. Call it once the actor is there."""
        if self.critic is None:
            self.critic = self.make_network(1, takes_action=True, name="critic")
        else:
            require_width("critic", self.probe_network("critic"), 1, "a value")
            # Now, so that files hold it.
            self.output_range("critic")
        critics = [self.critic]
        if self.has_twin_critic:
            self.twin_critic = Replica(self.critic, "twin_critic", self._factory.rng, shared=self.actor.weights)
            self._learner.targets.add(self.twin_critic)
            critics.append(self.twin_critic)
        self._critics, self._target_critics = critics, [self.add_target(critic) for critic in critics]

    def actor_only_variables(self) -> list[keras.Variable]:
        """The actor's trainable variables, without those that it shares with the critic.

        A shared encoder learns from the critics alone: the actor's loss would bend it to flatter the actor.
        """
        shared = {id(variable) for variable in self.critic.variables}
        return [variable for variable in self.actor.trainable_variables if id(variable) not in shared]

    def lowest_value(self, observation: Nest, action: Tensor, *, target: bool = False) -> Tensor:
        """The lowest of the critics' values, or of their targets'."""
        critics = self._target_critics if target else self._critics
        values = [self.value_by(critic, observation, action) for critic in critics]
        return values[0] if len(values) == 1 else ops.minimum(*values)

    def value_by(self, critic: keras.Model, observation: Nest, action: Tensor, *, training: bool = False) -> Tensor:
        """One critic's values."""
        return flat(self.call_network(critic, observation, action, training=training))[:, 0]

    def normal_like(self, action: Tensor) -> Tensor:
        """Standard normal draws. Each replica takes its own rows of one draw for the whole batch."""
        index, replicas = backend.replica()
        return keras.random.normal((replicas, *action.shape), dtype="float32", seed=self.seed_generator)[index]

    def fit_critics(self, data: Batch, next_value: Tensor) -> Logs:
        """One update of the critics, towards the reward plus the discounted `next_value`.

        Returns `critic_loss`, `q_value` and `priority`.
        """
        if self._given.models["critic"] is not None:
            require_free("critic", self.output_range("critic"), "a value")
        target = data["reward"] + data["discount"] * next_value

        def critic_loss() -> tuple[Tensor, Tensor]:
            observation = self.recall(data)
            values = [self.value_by(critic, observation, data["action"], training=True) for critic in self._critics]
            return sum(self.value_loss(target, value, data["weight"]) for value in values) / len(values), values[0]

        loss, value = self.minimize(self.critic_optimizer, self._critic_variables(), critic_loss, has_aux=True)
        return {"critic_loss": loss, "q_value": ops.mean(value), "priority": ops.abs(target - value)}

    def actor_objective(self, data: Batch, value: Tensor, action: Tensor, logged: Tensor) -> Tensor:
        """The actor's loss, from its actions' values, those actions, and the ones in `data`, both in [-1, 1] units."""
        weight = _CLONING_ON_LOGS * self.is_offline if self.cloning_weight is None else self.cloning_weight
        if not weight:
            return -weighted_mean(value, data["weight"])
        # Values are scaled to size 1, so that one weight suits rewards of any size.
        value /= ops.stop_gradient(weighted_mean(ops.abs(value), ops.sign(data["weight"]))) + 1e-8
        offset = action - logged
        if self.cloning_weight is None:
            # As for actions that fill the Box, however narrow the logged ones are.
            offset /= math.sqrt(3) * ops.stop_gradient(ops.std(logged, axis=0) + 1e-3)
        return weighted_mean(weight * ops.mean(ops.square(offset), axis=1) - value, data["weight"])

    def _critic_variables(self) -> list[keras.Variable]:
        return [
            variable for critic in self._critics for variable in critic.trainable_variables
        ] + self.recurrent_variables

    def check_actions(self, actions: Actions) -> None:
        name = type(self).__name__
        if actions.sizes:
            other = "DQN or PPO" if actions.discrete else "PPO"
            raise ValueError(f"{name} needs Box actions. Received: {actions.space}. Use {other}.")
        if not actions.bounded.all():
            raise ValueError(
                f"{name} needs bounded actions, and dimensions {np.flatnonzero(~actions.bounded).tolist()} of "
                f"{actions.space} are not. Give them finite bounds, or use PPO or A2C."
            )
