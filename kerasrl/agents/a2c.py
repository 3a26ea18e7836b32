"""Advantage actor-critic: A3C (Mnih et al., 2016, arXiv:1602.01783) with its actors in lockstep."""

from typing import Any

import keras

from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.on_policy import OnPolicyAgent
from kerasrl.ops import weighted_mean


@keras.saving.register_keras_serializable("kerasrl")
class A2C(OnPolicyAgent):
    """One policy-gradient update from each short rollout. `gae_lambda=0` makes it one-step TD.

    Example:

    ```python
    agent = kerasrl.A2C(gae_lambda=0.0, entropy_weight=1e-4)
    agent.compile()
    agent.fit("CartPole-v1", steps=300_000)
    ```

    Args:
        **kwargs: See `OnPolicyAgent`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"rollout_steps": 40, "gae_lambda": 1.0, **kwargs})

    def train_step(self, data: Batch) -> Logs:
        loss, logs = self.minimize(self.optimizer, self.policy_variables, lambda: self._losses_of(data), has_aux=True)
        return {"loss": loss, **logs}

    def _losses_of(self, data: Batch) -> tuple[Any, Logs]:
        policy, value = self.policy_and_value(data)
        return self._policy_gradient_losses(data, policy, value, data["advantage"], data["return"])

    def _policy_gradient_losses(
        self, data: Batch, policy: Any, value: Any, advantage: Any, target: Any
    ) -> tuple[Any, Logs]:
        weight = data["weight"]
        logs = {
            "actor_loss": -weighted_mean(policy.log_prob(data["action"]) * advantage, weight),
            "critic_loss": self.value_loss(target, value, weight),
            "entropy": weighted_mean(policy.entropy(), weight),
        }
        loss = logs["actor_loss"] + self.critic_weight * logs["critic_loss"] - self.entropy_weight * logs["entropy"]
        return loss, logs

    def _default_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(7e-4, beta_1=0.0, beta_2=0.99, epsilon=1e-5, global_clipnorm=0.5)
