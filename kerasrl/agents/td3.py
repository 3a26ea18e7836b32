"""Twin delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477)."""

import math
from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.settings import Scheduled, Setting
from kerasrl.ops.losses import Tensor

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
            number or a schedule.
        **kwargs: See `DDPG`.
    """

    _HAS_TWIN = True

    policy_delay = Setting(_checks.count)
    target_noise = Scheduled(_checks.non_negative)

    def __init__(self, *, policy_delay: int = 2, target_noise: Any = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.policy_delay, self.target_noise = policy_delay, target_noise

    def train_step(self, data: Batch) -> Logs:
        following = data["next_observation"]
        logs = self._update_critics(
            data, self._lowest_value(self._target_critics, following, self._smoothed(following))
        )
        due = (self.updates + 1) % self.policy_delay == 0
        actor_loss = self.minimize(
            self.actor_optimizer, self._actor_variables(), lambda: self._actor_loss(data), when=due
        )
        self.update_targets(when=(self.updates + 1) % math.lcm(self.policy_delay, self.target_update_period) == 0)
        # NaN keeps the skipped updates out of the mean.
        return {"loss": logs["critic_loss"] + actor_loss, "actor_loss": ops.where(due, actor_loss, math.nan), **logs}

    def _smoothed(self, observation: Any) -> Tensor:
        action = self._range.to_unit(self._action_of(self.target_actor, observation))
        noise = ops.clip(
            keras.random.normal(ops.shape(action), dtype="float32", seed=self.seed_generator), -_NOISE_CLIP, _NOISE_CLIP
        )
        return self._range.from_unit(ops.clip(action + self.target_noise * noise, -1.0, 1.0))
