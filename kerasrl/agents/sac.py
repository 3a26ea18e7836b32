"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.continuous import ContinuousAgent
from kerasrl.agents.settings import Scheduled
from kerasrl.networks.outputs import flat, require_width
from kerasrl.ops import SquashedNormal, weighted_mean
from kerasrl.ops.losses import Tensor

_LOG_STDDEV_RANGE = (-20.0, 2.0)


def _entropy_weight(name: str, value: Any) -> Any:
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
        actor: From the observation to `[mean, log_std]`, as two outputs or side by side in one, before tanh.
        critic: From `[observation, action]` to a value, with the action in [-1, 1].
        entropy_weight: The temperature: a number, a schedule, or "auto" to learn the one that holds the
            entropy at -1 for each action dimension. Its present value is in the logs.
        **kwargs: See `OffPolicyAgent`.
    """

    entropy_weight = Scheduled(_entropy_weight)

    def __init__(self, *, entropy_weight: Any = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entropy_weight = entropy_weight

    def build_networks(self) -> None:
        width = self._interface.actions.width
        if self.actor is None:
            self.actor = self.make_network(2 * width, name="actor")
        else:
            outputs = _side_by_side(self._probe("actor", self.actor))
            require_width("actor", outputs, 2 * width, "[mean, log_std]")
        self._build_critics()
        self.log_entropy_weight = self.add_weight(shape=(), initializer="zeros", name="log_entropy_weight")

    def default_optimizers(self) -> dict[str, tuple[keras.Optimizer, Any]]:
        entropy = keras.optimizers.Adam(self._LEARNING_RATE), [self.log_entropy_weight]
        return {**super().default_optimizers(), "entropy_optimizer": entropy}

    def policy(self, observation: Any, action_mask: None = None) -> SquashedNormal:
        return self._policy_of(observation, training=False)

    def train_step(self, data: Batch) -> Logs:
        learns_weight = isinstance(self.entropy_weight, str)
        temperature = ops.exp(self.log_entropy_weight) if learns_weight else self.entropy_weight
        next_value, _ = self._soft_value(self._target_critics, data["next_observation"], temperature, training=False)
        logs = self._update_critics(data, next_value)

        def actor_loss() -> tuple[Tensor, Tensor]:
            value, log_prob = self._soft_value(self._critics, data["observation"], temperature, training=True)
            return -weighted_mean(value, data["weight"]), -weighted_mean(log_prob, ops.sign(data["weight"]))

        loss, entropy = self.minimize(self.actor_optimizer, self._actor_variables(), actor_loss, has_aux=True)
        if learns_weight:
            surplus = entropy + self._interface.actions.width
            self.minimize(self.entropy_optimizer, [self.log_entropy_weight], lambda: self.log_entropy_weight * surplus)
        self.update_targets()
        logs |= {"actor_loss": loss, "entropy": entropy, "entropy_weight": temperature}
        return {"loss": logs["critic_loss"] + loss, **logs}

    def _soft_value(self, critics: Any, observation: Any, temperature: Any, training: bool) -> tuple[Tensor, Tensor]:
        """From one drawn action: its value plus the entropy bonus, and its log-probability."""
        policy = self._policy_of(observation, training)
        action, log_prob = policy.sample_with_log_prob(self._noise_like(policy.mode()))
        return self._lowest_value(critics, observation, action) - temperature * log_prob, log_prob

    def _policy_of(self, observation: Any, training: bool) -> SquashedNormal:
        output = _side_by_side(self.call_network(self.actor, observation, training=training))
        width = self._interface.actions.width
        return SquashedNormal(output[:, :width], ops.clip(output[:, width:], *_LOG_STDDEV_RANGE))


def _side_by_side(outputs: Any) -> Tensor:
    if isinstance(outputs, dict):
        outputs = [
            outputs[key] for key in sorted(outputs, key=lambda key: "std" in key or "sigma" in key or "scale" in key)
        ]
    parts = list(map(flat, keras.tree.flatten(outputs)))
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)
