"""Twin delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477)."""

import math
from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl._schedules import Schedule
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.settings import Scheduled, Setting, takes_every_setting

# The paper clips the target's noise at 0.5 for a standard deviation of 0.2.
_NOISE_CLIP = 2.5


@keras.saving.register_keras_serializable("kerasrl")
class TD3(DDPG):
    """DDPG with three guards against overestimation: twin critics, a noisy target action and a slower actor.

    Example:

    ```python
    agent = kerasrl.TD3(seed=0)
    agent.compile()
    agent.fit("Pendulum-v1", steps=20_000)
    ```

    Args:
        policy_delay: Critic updates for each update of the actor and the targets.
        target_noise: The standard deviation of the noise on the target action, in [-1, 1] units. A
            number or a schedule. The noise is clipped at 2.5 deviations.
        **kwargs: See `DDPG`.

    Attributes:
        twin_critic (keras.Model): The second critic.
    """

    has_twin_critic = True

    policy_delay = Setting(_checks.count)
    target_noise = Scheduled(_checks.non_negative)

    @takes_every_setting
    def __init__(self, *, policy_delay: int = 2, target_noise: Schedule = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.policy_delay, self.target_noise = policy_delay, target_noise

    def train_step(self, data: Batch) -> Logs:
        following = data["next_observation"]
        logs = self.fit_critics(data, self.lowest_value(following, self._smoothed(following), target=True))
        due = (self.updates + 1) % self.policy_delay == 0
        actor_loss = self.minimize(
            self.actor_optimizer, self.actor_only_variables(), lambda: self.policy_loss(data), when=due
        )
        self.update_targets(when=(self.updates + 1) % math.lcm(self.policy_delay, self.target_update_period) == 0)
        # NaN keeps the skipped updates out of the mean.
        return {"loss": logs["critic_loss"] + actor_loss, "actor_loss": ops.where(due, actor_loss, math.nan), **logs}

    def _smoothed(self, observation: Nest) -> Tensor:
        units = self.actor_range()
        action = units.to_unit(self.action_by(self.target_actor, observation))
        noise = ops.clip(self.normal_like(action), -_NOISE_CLIP, _NOISE_CLIP)
        return units.from_unit(ops.clip(action + self.target_noise * noise, -1.0, 1.0))
