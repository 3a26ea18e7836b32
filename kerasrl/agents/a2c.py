"""Advantage actor-critic: A3C (Mnih et al., 2016, arXiv:1602.01783) with its actors in lockstep."""

from typing import Any

import keras

from kerasrl._schedules import falling
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.agents.on_policy import OnPolicyAgent
from kerasrl.agents.settings import takes_every_setting
from kerasrl.ops import Distribution, weighted_mean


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

    @takes_every_setting
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"rollout_steps": 80, **kwargs})

    def compute_losses(self, data: Batch) -> tuple[Tensor, Logs]:
        policy, value = self.policy_and_value(data)
        return self.policy_gradient_losses(data, policy, value, data["advantage"], data["return"])

    def policy_gradient_losses(
        self, data: Batch, policy: Distribution, value: Tensor, advantage: Tensor, target: Tensor
    ) -> tuple[Tensor, Logs]:
        """The loss and its logs, for these advantages and these targets of the value."""
        weight = data["weight"]
        logs = {
            "actor_loss": -weighted_mean(policy.log_prob(data["action"]) * advantage, weight),
            "critic_loss": self.value_loss(target, value, weight),
            "entropy": weighted_mean(policy.entropy(), weight),
        }
        loss = logs["actor_loss"] + self.critic_weight * logs["critic_loss"] - self.entropy_weight * logs["entropy"]
        return loss, logs

    def make_policy_optimizer(self) -> keras.Optimizer:
        return keras.optimizers.Adam(falling(1e-3, 500_000), beta_1=0.0, beta_2=0.99, epsilon=1e-5)
