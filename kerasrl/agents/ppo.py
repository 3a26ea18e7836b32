"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import PolynomialDecay

from kerasrl import _checks
from kerasrl._schedules import Schedule, falling
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.agents.on_policy import OnPolicyAgent
from kerasrl.agents.settings import Scheduled, Setting, takes_every_setting
from kerasrl.ops import clipped_surrogate_loss, weighted_mean


@keras.saving.register_keras_serializable("kerasrl")
class PPO(OnPolicyAgent):
    """Several passes of minibatches over each rollout, with the policy kept near the one that acted.

    The first agent to try: it takes every kind of action, and is the least sensitive to its settings.

    Example:

    ```python
    agent = kerasrl.PPO(seed=0)
    agent.compile()
    agent.fit("CartPole-v1", steps=100_000)
    ```

    Args:
        batch_size: The most steps in a minibatch. A rollout is split evenly.
        update_epochs: Passes over each rollout. More gets more from each step, and takes longer. None is 5, and 10
            with `limits`, where `gae_lambda` is 0.8 and `entropy_weight` 0 by default.
        clip_range: How far an action's probability ratio may move from 1. A number or a schedule.
        target_kl: Ends a rollout's updates once the policy has moved by 1.5 times this KL divergence.
        **kwargs: See `OnPolicyAgent`.
    """

    batch_size = Setting(_checks.integer(1, 10**8))
    update_epochs = Setting(_checks.integer(1, 10_000))
    clip_range = Scheduled(_checks.positive)
    target_kl = Setting(_checks.optional(_checks.positive))

    @takes_every_setting
    def __init__(
        self,
        *,
        batch_size: int = 256,
        update_epochs: int | None = None,
        clip_range: Schedule = 0.2,
        target_kl: float | None = None,
        **kwargs: Any,
    ) -> None:
        # Advantages lean on the returns while the critic is young, and later on the critic, which is less noisy.
        traces = PolynomialDecay(0.95, 200_000, 0.85)
        # At a discount of 0.99 a lander hovers for long, and at 0.995 a hopper learns to stand still. It keeps tanh:
        # with relu, a policy that has seen no reward yet may settle before it finds one.
        defaults = {"rollout_steps": 2048, "gamma": 0.992, "gae_lambda": traces, "entropy_weight": 0.003}
        if kwargs.get("limits"):
            # A policy must follow its prices closely, and explore little, to stay near a limit.
            defaults |= {"gae_lambda": 0.8, "entropy_weight": 0.0}
        super().__init__(**{**defaults, **kwargs})
        self.batch_size = batch_size
        self.update_epochs = (10 if self.limits else 5) if update_epochs is None else update_epochs
        self.clip_range, self.target_kl = clip_range, target_kl

    def compute_losses(self, data: Batch) -> tuple[Tensor, Logs]:
        weight = data["weight"]
        policy, value = self.policy_and_value(data)
        log_ratio = ops.where(weight > 0, policy.log_prob(data["action"]) - data["log_prob"], 0.0)
        ratio = ops.exp(log_ratio)
        # By the rollout's deviation: a minibatch's own would shrink just those that hold a rare, large reward.
        advantage = (data["advantage"] - weighted_mean(data["advantage"], weight)) / (data["advantage_stddev"] + 1e-8)
        surrogate = clipped_surrogate_loss(ratios=ratio, advantages=advantage, clip_range=self.clip_range)
        logs = {
            "actor_loss": weighted_mean(surrogate, weight),
            "critic_loss": self.value_loss(data["return"], value, weight),
            "entropy": weighted_mean(policy.entropy(), weight),
            "approx_kl": weighted_mean(ratio - 1 - log_ratio, weight),
            "clip_fraction": weighted_mean(ops.cast(ops.abs(ratio - 1) > self.clip_range, "float32"), weight),
        }
        loss = logs["actor_loss"] + self.critic_weight * logs["critic_loss"] - self.entropy_weight * logs["entropy"]
        return loss, logs

    def make_policy_optimizer(self) -> keras.Optimizer:
        rate = falling(3e-3, 100_000) if self.has_small_networks else falling(1e-3, 500_000)
        return keras.optimizers.Adam(rate, epsilon=1e-5)

    def plan_minibatches(self, samples: int, steps_per_sample: int) -> tuple[int, int]:
        return self.update_epochs, -(-samples // max(self.batch_size // steps_per_sample, 1))

    def keeps_updating(self, logs: Logs) -> Tensor:
        return True if self.target_kl is None else logs["approx_kl"] <= 1.5 * self.target_kl
