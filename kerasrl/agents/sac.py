"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasrl import _checks
from kerasrl._schedules import Schedule, falling
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.continuous import ContinuousAgent
from kerasrl.agents.settings import Scheduled, takes_every_setting
from kerasrl.learning.optimizers import Plan
from kerasrl.networks.outputs import Range, flat, require_free, require_width
from kerasrl.ops import SquashedNormal, weighted_mean

_LOG_STDDEV_RANGE = (-20.0, 2.0)
# Scaled rewards are about this size, where the usual first temperature of 1 would drown them.
_SCALED_TEMPERATURE = 0.01


def _entropy_weight(name: str, value: object) -> object:
    return _checks.one_of("auto")(name, value) if isinstance(value, str) else _checks.non_negative(name, value)


@keras.saving.register_keras_serializable("kerasrl")
class SAC(ContinuousAgent):
    """A stochastic actor that maximises return plus entropy. For Box actions it needs the fewest steps.

    Example:

    ```python
    agent = kerasrl.SAC(seed=0)
    agent.compile()
    agent.fit("Pendulum-v1", steps=20_000)
    ```

    Args:
        actor (keras.Model | None): From the observation to `[mean, log_std]`, as two outputs or side by side in one,
            before tanh. A second part that is never negative, as after a softplus, is the deviation itself.
        critic (keras.Model | None): From `[observation, action]` to a value, with the action in [-1, 1].
        entropy_weight: The temperature: a number, a schedule, or "auto" to learn the one that holds the
            entropy at -1 for each action dimension. Its present value is in the logs.
        cloning_weight (float | None): Keeps the actor near the data's actions (Fujimoto and Gu, arXiv:2106.06860).
            None is 0 in live play. On logs it is the paper's 0.4, and more where their actions vary little.
        **kwargs: See `OffPolicyAgent`.

    Attributes:
        twin_critic (keras.Model): The second critic.
        log_entropy_weight (keras.Variable): Behind the learned temperature.
    """

    default_n_step = 2

    entropy_weight = Scheduled(_entropy_weight)
    # The order of the outputs of a user's actor.
    _actor_outputs: tuple[int, ...] = ()

    @takes_every_setting
    def __init__(self, *, entropy_weight: Schedule | str = "auto", **kwargs: Any) -> None:
        # It keeps the discount of 0.99. At 0.985 a cheetah gains a few percent, and a hopper learns to stand still.
        super().__init__(**{"activation": "silu", "rollout_steps": 128, "target_update_rate": 0.02, **kwargs})
        self.entropy_weight = entropy_weight

    @property
    def needs_reward_units(self) -> bool:
        return super().needs_reward_units or not isinstance(self.entropy_weight, str)

    def build_networks(self) -> None:
        width = self.action_layout.width
        if self.actor is None:
            self.actor = self.make_network(2 * width, name="actor")
        else:
            self._check_actor(width)
        self.build_critics()
        scaled = "normalize_rewards" in self.auto_settings and not self.needs_reward_units
        initial = keras.initializers.Constant(math.log(_SCALED_TEMPERATURE) if scaled else 0.0)
        self.log_entropy_weight = self.add_weight(shape=(), initializer=initial, name="log_entropy_weight")

    def default_optimizers(self) -> Plan:
        entropy = self.make_optimizer(), [self.log_entropy_weight]
        return {**super().default_optimizers(), "entropy_optimizer": entropy}

    def make_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(falling(3e-3 if self.has_small_networks else 1e-3, 200_000))

    def policy(self, observation: Nest, action_mask: None = None) -> SquashedNormal:
        return self._policy_of(observation, training=False)

    def train_step(self, data: Batch) -> Logs:
        if self._actor_outputs:
            means = self._actor_range()[: self.action_layout.width]
            require_free("actor", means, "a mean, to which SAC applies its own tanh")
        learns_weight = isinstance(self.entropy_weight, str)
        temperature = ops.exp(self.log_entropy_weight) if learns_weight else self.entropy_weight
        next_value, *_ = self._soft_value(data["next_observation"], temperature, target=True)
        logs = self.fit_critics(data, next_value)

        def actor_loss() -> tuple[Tensor, Tensor]:
            value, log_prob, action = self._soft_value(data["observation"], temperature, target=False)
            loss = self.actor_objective(data, value, action, data["action"])
            return loss, -weighted_mean(log_prob, ops.sign(data["weight"]))

        loss, entropy = self.minimize(self.actor_optimizer, self.actor_only_variables(), actor_loss, has_aux=True)
        if learns_weight and self.log_entropy_weight.trainable:
            surplus = entropy + self.action_layout.width
            self.minimize(self.entropy_optimizer, [self.log_entropy_weight], lambda: self.log_entropy_weight * surplus)
        self.update_targets()
        logs |= {"actor_loss": loss, "entropy": entropy, "entropy_weight": temperature}
        return {"loss": logs["critic_loss"] + loss, **logs}

    def _soft_value(self, observation: Nest, temperature: Tensor, target: bool) -> tuple[Tensor, Tensor, Tensor]:
        """A drawn action's value plus the entropy bonus, its log-probability, and itself."""
        policy = self._policy_of(observation, training=not target)
        action, log_prob = policy.sample_with_log_prob(self.normal_like(policy.mode()))
        return self.lowest_value(observation, action, target=target) - temperature * log_prob, log_prob, action

    def _policy_of(self, observation: Nest, training: bool) -> SquashedNormal:
        output = _side_by_side(self.call_network(self.actor, observation, training=training))
        width = self.action_layout.width
        spread = output[:, width:]
        if self._actor_outputs and not (found := self._actor_range()[width:]).as_trained and np.any(found.low >= 0):
            spread = ops.where(found.low >= 0, ops.log(ops.maximum(spread, 1e-20)), spread)
        return SquashedNormal(output[:, :width], ops.clip(spread, *_LOG_STDDEV_RANGE))

    def _check_actor(self, width: int) -> None:
        outputs = self.probe_network("actor")
        require_width("actor", _side_by_side(outputs), 2 * width, "[mean, log_std]")
        self._actor_outputs = tuple(_mean_first(outputs))
        # Now, so that files hold it.
        self._actor_range()

    def _actor_range(self) -> Range:
        return Range.joined([self.output_range("actor", index) for index in self._actor_outputs])


def _mean_first(outputs: Nest) -> list[int]:
    """An order of the flattened outputs."""
    names = [str(path) for path, _ in keras.tree.flatten_with_path(outputs)]
    return sorted(range(len(names)), key=lambda i: any(word in names[i] for word in ("std", "sigma", "scale")))


def _side_by_side(outputs: Nest) -> Tensor:
    parts = [flat(keras.tree.flatten(outputs)[index]) for index in _mean_first(outputs)]
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)
