"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561), with the central inference of SEED RL."""

from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl._schedules import falling
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.agents.a2c import A2C
from kerasrl.agents.settings import Setting, takes_every_setting
from kerasrl.ops import vtrace


@keras.saving.register_keras_serializable("kerasrl")
class IMPALA(A2C):
    """An actor-critic whose environments never wait for it to learn. V-trace corrects for the older policy.

    It pays off where environments are slow or uneven, and run in `workers` or on a cluster.

    Example:

    ```python
    agent = kerasrl.IMPALA()
    agent.compile()
    agent.fit("CartPole-v1", steps=500_000, num_envs=16, workers=2)
    ```

    Args:
        unroll_length: Consecutive steps of one environment that are learned from together. A batch is
            `rollout_steps / unroll_length` unrolls, from whichever environments finish first.
        rho_clip: The most that a step's importance ratio may count in targets and advantages.
        trace_clip: The same, for carrying later errors back.
        actor_timeout: Seconds that an actor may take over one step before it is replaced.
        **kwargs: See `OnPolicyAgent`.
    """

    learns_from_unrolls = True

    unroll_length = Setting(_checks.length)
    rho_clip = Setting(_checks.positive)
    trace_clip = Setting(_checks.positive)
    actor_timeout = Setting(_checks.positive)

    @takes_every_setting
    def __init__(
        self,
        *,
        unroll_length: int = 16,
        rho_clip: float = 1.0,
        trace_clip: float = 1.0,
        actor_timeout: float = 60.0,
        **kwargs: Any,
    ) -> None:
        unroll_length = _checks.length("unroll_length", unroll_length)
        super().__init__(**{"rollout_steps": 8 * unroll_length, "gae_lambda": 1.0, "entropy_weight": 0.01, **kwargs})
        self.unroll_length, self.rho_clip, self.trace_clip = unroll_length, rho_clip, trace_clip
        self.actor_timeout = actor_timeout

    def compute_losses(self, data: Batch) -> tuple[Tensor, Logs]:
        policy, value = self.policy_and_value(data)
        values, ends = ops.stop_gradient(value), data["episode_end"]
        next_values = ops.concatenate([values[:, 1:], data["final_value"][:, -1:]], axis=1)
        log_ratio = ops.stop_gradient(policy.log_prob(data["action"])) - data["log_prob"]
        target, advantage = vtrace(
            rewards=data["reward"],
            discounts=data["discount"],
            values=values,
            next_values=ops.where(ends, data["final_value"], next_values),
            ends=ends,
            # 0 for padding, so that the step before it bootstraps as a truncated one does.
            ratios=ops.where(data["weight"] > 0, ops.exp(log_ratio), 0.0),
            lambda_=self.gae_lambda,
            rho_clip=self.rho_clip,
            trace_clip=self.trace_clip,
        )
        return self.policy_gradient_losses(data, policy, value, advantage, target)

    def make_policy_optimizer(self) -> keras.Optimizer:
        rate = falling(2e-3 if self.has_small_networks else 1e-3, 500_000)
        return keras.optimizers.Adam(rate, beta_1=0.0, beta_2=0.99, epsilon=1e-5)
