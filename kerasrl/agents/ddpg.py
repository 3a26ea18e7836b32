"""Deep deterministic policy gradient (Lillicrap et al., 2016, arXiv:1509.02971)."""

from typing import Any

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import PolynomialDecay

from kerasrl import _checks
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.continuous import ContinuousAgent
from kerasrl.agents.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from kerasrl.agents.settings import Live, takes_every_setting
from kerasrl.networks.outputs import Range, flat, require_width
from kerasrl.ops import Normal


@keras.saving.register_keras_serializable("kerasrl")
class DDPG(ContinuousAgent):
    """A deterministic actor that climbs its critic's gradient. `TD3` is its steadier successor.

    Example:

    ```python
    agent = kerasrl.DDPG(noise=kerasrl.GaussianNoise(0.1))
    agent.compile()
    agent.fit("Pendulum-v1", steps=20_000)
    ```

    Args:
        actor (keras.Model | None): From the observation to the action. The range of its last activation is mapped
            onto the Box, and a linear output is squashed by tanh.
        critic (keras.Model | None): From `[observation, action]` to a value, with the action in the actor's range.
        noise: A `GaussianNoise` or an `OrnsteinUhlenbeckNoise`. By default the second, which finds rewards that take
            momentum, with a `stddev` that falls from 0.3 to 0.08 over 100,000 steps.
        cloning_weight (float | None): Keeps the actor near the data's actions (Fujimoto and Gu, arXiv:2106.06860).
            None is 0 in live play. On logs it is the paper's 0.4, and more where their actions vary little.
        **kwargs: See `OffPolicyAgent`.

    Attributes:
        target_actor (keras.Model): The slow copy of `actor`.
    """

    default_n_step = 3
    has_twin_critic = False

    noise = Live(_checks.instance_of(GaussianNoise, "kerasrl.GaussianNoise(0.1)"), lambda noise: noise.stddev)

    @takes_every_setting
    def __init__(self, *, noise: GaussianNoise | None = None, **kwargs: Any) -> None:
        super().__init__(**{"rollout_steps": 64, **kwargs})
        self.noise = OrnsteinUhlenbeckNoise(PolynomialDecay(0.3, 100_000, 0.08)) if noise is None else noise

    def build_networks(self) -> None:
        width = self.action_layout.width
        self._has_default_actor = self.actor is None
        if self._has_default_actor:
            self.actor = self.make_network(width, activation="tanh", name="actor")
        else:
            require_width("actor", self.probe_network("actor"), width, "the action")
            if self.output_range("actor").one_sided:
                raise ValueError(
                    "Expected `actor` to end in a tanh, a sigmoid, a softmax or no activation. Received one that "
                    "is never negative and has no upper bound, like relu, which could reach only half of the Box."
                )
        self.target_actor = self.add_target(self.actor)
        self.build_critics()

    def policy(self, observation: Nest, action_mask: None = None) -> Normal:
        action = self.action_by(self.actor, observation)
        return Normal(self.actor_range().to_unit(action), DDPG.noise.present(self))

    def noise_correlation(self) -> float:
        return self.noise.correlation()

    def state_value(self, observation: Nest, action_mask: None = None) -> Tensor:
        return self.lowest_value(observation, self.actor_range().from_unit(self.policy(observation).mode()))

    def prepare_batch(self, data: Batch) -> Batch:
        return {**data, "action": self.actor_range().from_unit(data["action"])}

    def train_step(self, data: Batch) -> Logs:
        next_action = self.action_by(self.target_actor, data["next_observation"])
        logs = self.fit_critics(data, self.lowest_value(data["next_observation"], next_action, target=True))
        actor_loss = self.minimize(self.actor_optimizer, self.actor_only_variables(), lambda: self.policy_loss(data))
        self.update_targets()
        return {"loss": logs["critic_loss"] + actor_loss, "actor_loss": actor_loss, **logs}

    def action_by(self, actor: keras.Model, observation: Nest, *, training: bool = False) -> Tensor:
        """What the actor or its target gives, where a tanh bounds each output that has no bounds."""
        action, found = flat(self.call_network(actor, observation, training=training)), self._read_range()
        action, bounded = ops.clip(action, found.low, found.high) if found.clips else action, found.is_bounded
        if np.all(bounded) or not np.any(bounded):
            return action if np.all(bounded) else ops.tanh(action)
        return ops.where(bounded, action, ops.tanh(action))

    def actor_range(self) -> Range:
        """The range of `action_by`. Critics take actions in it."""
        return self._read_range().where_bounded()

    def _read_range(self) -> Range:
        return Range.of(-1, 1, self.action_layout.width) if self._has_default_actor else self.output_range("actor")

    def policy_loss(self, data: Batch) -> Tensor:
        """What the actor minimises."""
        action, units = self.action_by(self.actor, data["observation"], training=True), self.actor_range()
        value = self.value_by(self.critic, data["observation"], action)
        return self.actor_objective(data, value, units.to_unit(action), units.to_unit(data["action"]))
