"""Deep deterministic policy gradient (Lillicrap et al., 2016, arXiv:1509.02971)."""

from typing import Any

import keras
from keras import ops

from kerasrl import _checks
from kerasrl._schedules import value_at
from kerasrl.agents.algorithm import Batch, Logs
from kerasrl.agents.continuous import ContinuousAgent
from kerasrl.agents.noise import GaussianNoise
from kerasrl.agents.settings import Live
from kerasrl.networks.outputs import Range, find_range, flat, require_width
from kerasrl.ops import Normal, weighted_mean
from kerasrl.ops.losses import Tensor


@keras.saving.register_keras_serializable("kerasrl")
class DDPG(ContinuousAgent):
    """A deterministic actor that climbs its critic's gradient. `TD3` is its steadier successor.

    Example:

    ```python
    agent = kerasrl.DDPG(noise=kerasrl.OrnsteinUhlenbeckNoise(0.2))
    agent.compile()
    agent.fit("Pendulum-v1", steps=20_000)
    ```

    Args:
        actor: From the observation to the action. The range of its last activation is mapped onto the
            Box, and a linear output is squashed by tanh.
        critic: From `[observation, action]` to a value, with the action in the actor's range.
        noise: A `GaussianNoise` or an `OrnsteinUhlenbeckNoise`.
        **kwargs: See `OffPolicyAgent`.
    """

    _HAS_TWIN = False

    noise = Live(_checks.instance_of(GaussianNoise, "kerasrl.GaussianNoise(0.1)"))

    def __init__(self, *, noise: GaussianNoise | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.noise = GaussianNoise() if noise is None else noise

    def build_networks(self) -> None:
        width = self._interface.actions.width
        self._range, self._squashes = Range.of(-1, 1, width), False
        if self.actor is None:
            self.actor = self.make_network(width, activation="tanh", name="actor")
        else:
            require_width("actor", self._probe("actor", self.actor), width, "the action")
            example = self._example()
            found = find_range(lambda: flat(self.call_network(self.actor, example)), self.actor.weights)
            if found.one_sided:
                raise ValueError(
                    "Expected `actor` to end in a tanh, a sigmoid, a softmax or no activation. Received one that "
                    "is never negative and has no upper bound, like relu, which could reach only half of the Box."
                )
            self._range, self._squashes = (found, False) if found.bounded else (self._range, True)
        self.target_actor = self.add_target(self.actor)
        self._build_critics()

    def policy(self, observation: Any, action_mask: None = None) -> Normal:
        traced = self._runtime.traced
        stddev = traced["noise"] if traced else value_at(self.noise.stddev, self.steps)
        return Normal(self._range.to_unit(self._action_of(self.actor, observation)), stddev)

    def train_step(self, data: Batch) -> Logs:
        next_action = self._action_of(self.target_actor, data["next_observation"])
        logs = self._update_critics(
            data, self._lowest_value(self._target_critics, data["next_observation"], next_action)
        )
        actor_loss = self.minimize(self.actor_optimizer, self._actor_variables(), lambda: self._actor_loss(data))
        self.update_targets()
        return {"loss": logs["critic_loss"] + actor_loss, "actor_loss": actor_loss, **logs}

    def _actor_loss(self, data: Batch) -> Tensor:
        action = self._action_of(self.actor, data["observation"], training=True)
        return -weighted_mean(self._value_of(self.critic, data["observation"], action), data["weight"])

    def _action_of(self, actor: keras.Model, observation: Any, training: bool = False) -> Tensor:
        action = flat(self.call_network(actor, observation, training=training))
        return ops.tanh(action) if self._squashes else action

    def _to_actor_units(self, action: Tensor) -> Tensor:
        return self._range.from_unit(action)

    def _schedules(self) -> dict[str, Any]:
        return {**super()._schedules(), "noise": self.noise.stddev}

    def _assigned(self) -> set[str]:
        return super()._assigned() | ({"noise"} if self.noise._changed else set())

    def _noise_memory(self) -> float:
        return self.noise._memory()
