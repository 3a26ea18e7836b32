"""What DDPG, TD3 and SAC share: an actor for Box actions, and critics of observation and action."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.networks.outputs import flat, require_width
from kerasrl.networks.replica import Replica
from kerasrl.ops.losses import Tensor


class ContinuousAgent(OffPolicyAgent):
    _DEFAULT_HIDDEN_UNITS = (256, 256)
    _ACTION_CRITICS = ("critic",)
    _HAS_TWIN = True
    _LEARNING_RATE = 1e-3

    def __init__(self, *, actor: keras.Model | None = None, critic: keras.Model | None = None, **kwargs: Any) -> None:
        super().__init__(**{"rollout_steps": 8, **kwargs})
        self._take_networks(actor=actor, critic=critic)
        if actor is not None and critic is not None:
            self._refuse_beside("`actor` with `critic`", encoder=self.encoder, hidden_units=self.hidden_units)

    def default_optimizers(self) -> dict[str, tuple[keras.Optimizer, Any]]:
        return {
            "actor_optimizer": (keras.optimizers.Adam(self._LEARNING_RATE), self._actor_variables()),
            "critic_optimizer": (keras.optimizers.Adam(self._LEARNING_RATE), self._critic_variables()),
        }

    def state_value(self, observation: Any, action_mask: None = None) -> Tensor:
        action = self._to_actor_units(self.policy(observation).mode())
        return self._lowest_value(self._critics, observation, action)

    def _build_critics(self) -> None:
        if self.critic is None:
            self.critic = self.make_network(1, takes_action=True, name="critic")
        else:
            require_width("critic", self._probe("critic", self.critic), 1, "a value")
        critics = [self.critic]
        if self._HAS_TWIN:
            self.twin_critic = Replica(self.critic, "twin_critic", self._runtime.factory.rng, shared=self.actor.weights)
            critics.append(self.twin_critic)
        self._critics, self._target_critics = critics, [self.add_target(critic) for critic in critics]

    def _critic_variables(self) -> list[Any]:
        return [variable for critic in self._critics for variable in critic.trainable_variables]

    def _actor_variables(self) -> list[Any]:
        # A shared encoder learns from the critics alone: the actor's loss would bend it to flatter the actor.
        shared = {id(variable) for variable in self.critic.variables}
        return [variable for variable in self.actor.trainable_variables if id(variable) not in shared]

    def _value_of(self, critic: keras.Model, observation: Any, action: Tensor, training: bool = False) -> Tensor:
        return flat(self.call_network(critic, observation, action, training=training))[:, 0]

    def _lowest_value(self, critics: list[keras.Model], observation: Any, action: Tensor) -> Tensor:
        values = [self._value_of(critic, observation, action) for critic in critics]
        return values[0] if len(values) == 1 else ops.minimum(*values)

    def _noise_like(self, action: Tensor) -> Tensor:
        """Standard normal draws. Each replica takes its own rows of one draw for the whole batch."""
        index, replicas = backend.replica()
        return keras.random.normal((replicas, *action.shape), dtype="float32", seed=self.seed_generator)[index]

    def _update_critics(self, data: Batch, next_value: Tensor) -> Logs:
        target = data["reward"] + data["discount"] * next_value

        def critic_loss() -> tuple[Tensor, Tensor]:
            values = [self._value_of(c, data["observation"], data["action"], training=True) for c in self._critics]
            return sum(self.value_loss(target, value, data["weight"]) for value in values) / len(values), values[0]

        loss, value = self.minimize(self.critic_optimizer, self._critic_variables(), critic_loss, has_aux=True)
        return {"critic_loss": loss, "q_value": ops.mean(value), "priority": ops.abs(target - value)}

    def _check_actions(self, actions: Any) -> None:
        name = type(self).__name__
        if actions.discrete:
            raise ValueError(f"{name} needs Box actions. Received: {actions.space}. Use DQN or PPO.")
        if not actions.bounded.all():
            raise ValueError(
                f"{name} needs bounded actions, and dimensions {np.flatnonzero(~actions.bounded).tolist()} of "
                f"{actions.space} are not. Give them finite bounds, or use PPO or A2C."
            )
