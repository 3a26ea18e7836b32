"""Implicit Q-learning (Kostrikov et al., 2021, arXiv:2110.06169)."""

import math
from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.agents.settings import Setting, takes_every_setting
from kerasrl.learning.optimizers import Plan
from kerasrl.ops import Categorical, Distribution, EpsilonGreedy, Normal, select, weighted_mean
from kerasrl.spaces.actions import Actions

_MOST_WEIGHT = 100.0
_EPSILON = 0.05
# An action is rare below this share of the chance that it would have at random.
_RARE = 0.4
# The share of each batch's error that enters its running mean.
_SMOOTHING = 0.01


@keras.saving.register_keras_serializable("kerasrl")
class IQL(OffPolicyAgent):
    """Learns from logs without ever asking what an action that they lack is worth. The agent to try first on them.

    For a Box, the actor clones the logged actions, and weighs each by its advantage. For a Discrete, the actor learns
    how often each was logged, and the agent takes the best value after a discount for that value's standard error.

    Example:

    ```python
    agent = kerasrl.IQL()
    agent.compile()
    agent.fit(dataset)
    ```

    Args:
        expectile: Which of the logged actions' values a state is credited with. 0.5 is their mean, and 1 the best.
        advantage_weight: For a Box: a clone's weight grows by `e` to this power with each deviation of advantage.
        caution: For a Discrete: the discount, in standard errors.
        prior_weight: Pulls the networks' weights towards 0 as strongly as so many steps would, so that small logs are
            not learned by heart.
        **kwargs: See `OffPolicyAgent`. The hidden layers are (256, 256) for a Box, and otherwise (64, 64).
    """

    expectile = Setting(_checks.number(0.5, 0.999))
    advantage_weight = Setting(_checks.non_negative)
    caution = Setting(_checks.non_negative)
    prior_weight = Setting(_checks.non_negative)

    @takes_every_setting
    def __init__(
        self,
        *,
        expectile: float = 0.8,
        advantage_weight: float = 2.0,
        caution: float = 1.0,
        prior_weight: float = 40.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"rollout_steps": 32, **kwargs})
        self.expectile, self.advantage_weight = expectile, advantage_weight
        self.caution, self.prior_weight = caution, prior_weight

    @property
    def default_hidden_units(self) -> tuple[int, ...]:  # type: ignore[override]
        return (64, 64) if self.action_layout.discrete else (256, 256)

    def check_actions(self, actions: Actions) -> None:
        if not (actions.single or (not actions.sizes and actions.bounded.all())):
            raise ValueError(f"IQL needs Discrete actions, or a Box with bounds. Received: {actions.space}.")

    def build_networks(self) -> None:
        box, width = not self.action_layout.discrete, self.action_layout.width
        self.actor = self.make_network(width, activation="tanh" if box else None, name="actor")
        self.critic, self.twin_critic = map(self._make_critic, ("critic", "twin_critic"))
        self.value_network = self.make_network(1, name="value_network")
        self.target_critic, self.target_twin_critic = self.add_target(self.critic), self.add_target(self.twin_critic)
        if box:
            self.log_stddev = self.add_weight(shape=(width,), initializer="zeros", name="log_stddev")
        self.squared_error = self.add_weight(shape=(), initializer="ones", trainable=False, name="squared_error")
        self.steps_held = self.add_weight(shape=(), initializer="ones", trainable=False, name="steps_held")

    def default_optimizers(self) -> Plan:
        return {"optimizer": (keras.optimizers.Adam(1e-3), self.trainable_variables)}

    def policy(self, observation: Nest, action_mask: Tensor | None = None) -> Distribution:
        if not self.action_layout.discrete:
            return Normal(self.actor(observation), ops.exp(ops.clip(self.log_stddev, -5.0, 1.0)))
        values = (self.target_critic(observation) + self.target_twin_critic(observation)) / 2
        logged = Categorical(self.actor(observation), action_mask).probabilities()
        # A rare action's value leans on other states too, and so is less sure than its count alone would say.
        count = self.steps_held * logged / (1 + (_RARE / (self.action_layout.width * logged + 1e-6)) ** 3)
        values -= self.caution * ops.sqrt(self.squared_error / (count + 1e-8))
        # Below this share of the commonest action's, the actor cannot tell a rare action from an untried one.
        tried = logged >= ops.clip(30 / self.steps_held, 0.003, 0.05) * ops.max(logged, axis=-1, keepdims=True)
        return EpsilonGreedy(
            ops.where(tried, values, ops.min(values, axis=-1, keepdims=True) - 1), _EPSILON, action_mask
        )

    def state_value(self, observation: Nest, action_mask: Tensor | None = None) -> Tensor:
        return self.value_network(observation)[:, 0]

    def train_step(self, data: Batch) -> Logs:
        self.steps_held.assign(
            float(len(self.replay)) if self.is_offline else self.steps_held + 1 / self.updates_per_step
        )
        target = data["reward"] + data["discount"] * self.state_value(data["next_observation"])
        taken = ops.minimum(
            *(self._taken(each, data["observation"], data) for each in (self.target_critic, self.target_twin_critic))
        )
        loss, logs = self.minimize(
            self.optimizer, self.trainable_variables, lambda: self._loss(data, target, taken), has_aux=True
        )
        self.squared_error.assign(self.squared_error + _SMOOTHING * (logs["critic_loss"] - self.squared_error))
        self.update_targets()
        return {"loss": loss, **logs}

    def _make_critic(self, name: str) -> keras.Model:
        """With a linear path that is spared the normal prior. So small logs teach it just a regression."""
        actions = self.action_layout
        if not actions.discrete:
            return self.make_network(1, takes_action=True, name=name)
        hidden = self.make_network(actions.width, name=name)
        if len(hidden.inputs) > 1 or len(hidden.inputs[0].shape) != 2:
            return hidden
        linear = keras.layers.Dense(actions.width, kernel_initializer="zeros", name="linear", dtype="float32")
        return keras.Model(hidden.input, hidden.output + linear(hidden.inputs[0]), name=name)

    def _loss(self, data: Batch, target: Tensor, taken: Tensor) -> tuple[Tensor, Logs]:
        observation, weight = self.recall(data), data["weight"]
        values = [self._taken(critic, observation, data, training=True) for critic in (self.critic, self.twin_critic)]
        advantage = taken - self.value_network(observation, training=True)[:, 0]
        slope = ops.where(advantage > 0, self.expectile, 1 - self.expectile)
        logs = {
            "critic_loss": sum(self.value_loss(target, value, weight) for value in values) / 2,
            "value_loss": weighted_mean(slope * ops.square(advantage), weight),
            "actor_loss": self._actor_loss(observation, data, ops.stop_gradient(advantage)),
        }
        # A normal prior, beside errors of the size that the critics make.
        prior = (
            self.squared_error * (_squares(self.critic) + _squares(self.twin_critic)) / 2 + _squares(self.actor) / 10
        )
        loss = sum(logs.values(), self.prior_weight * prior / self.steps_held)
        for layer in (
            each for critic in (self.critic, self.twin_critic) for each in critic.layers if each.name == "linear"
        ):
            # A group lasso: an input tells actions apart only if the evidence exceeds the noise.
            differences = ops.sqrt(ops.var(layer.kernel, axis=1) * layer.units + 1e-10)
            loss += ops.sqrt(self.squared_error / self.steps_held) * ops.sum(_spread(observation) * differences) / 2
        return loss, logs | {"q_value": ops.mean(values[0]), "priority": ops.abs(target - values[0])}

    def _actor_loss(self, observation: Nest, data: Batch, advantage: Tensor) -> Tensor:
        if self.action_layout.discrete:
            logged = Categorical(self.actor(observation, training=True), data.get("action_mask"))
            return -weighted_mean(logged.log_prob(data["action"]), data["weight"])
        centered = advantage - weighted_mean(advantage, data["weight"])
        # In deviations, so that one weight suits rewards of any size.
        advantage /= ops.sqrt(weighted_mean(ops.square(centered), data["weight"])) + 1e-8
        share = ops.exp(ops.minimum(self.advantage_weight * advantage, math.log(_MOST_WEIGHT)))
        return -weighted_mean(share * self.policy(observation).log_prob(data["action"]), data["weight"])

    def _taken(self, critic: keras.Model, observation: Nest, data: Batch, training: bool = False) -> Tensor:
        """A critic's value of each logged action."""
        if self.action_layout.discrete:
            return select(critic(observation, training=training), data["action"])
        return critic([observation, data["action"]], training=training)[:, 0]


def _squares(network: keras.Model) -> Tensor:
    layers = [layer for layer in network.layers if isinstance(layer, keras.layers.Dense) and layer.name != "linear"]
    return sum(ops.sum(ops.square(layer.kernel)) for layer in layers)


def _spread(observation: Nest) -> Tensor:
    return ops.stop_gradient(ops.std(keras.tree.flatten(observation)[0], axis=0))
