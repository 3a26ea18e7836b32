"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., arXiv:1509.06461),
dueling heads (Wang et al., arXiv:1511.06581) and quantiles (Dabney et al., arXiv:1710.10044)."""

import functools
import math
from typing import Any, cast

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import PolynomialDecay

from kerasrl import _checks
from kerasrl._schedules import Schedule, falling
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.agents.settings import Scheduled, Setting, refuse_beside, takes_every_setting
from kerasrl.learning.optimizers import Plan
from kerasrl.networks.defaults import functional
from kerasrl.networks.outputs import flat, require_free, require_unbounded, require_width
from kerasrl.ops import (
    Categorical,
    Distribution,
    EpsilonGreedy,
    masked_argmax,
    quantile_loss,
    select,
    weighted_mean,
)
from kerasrl.spaces.actions import Actions
from kerasrl.spaces.item_actions import ItemActions, check_choose_from

_MAX_COMBINATIONS = 1024
_MARGIN = 0.8
_LAST_EPSILON = 0.05
_PUSH_ON_LOGS = 0.005


@keras.saving.register_keras_serializable("kerasrl")
class DQN(OffPolicyAgent):
    """Learns the value of each discrete action, and takes the best one.

    Example:

    ```python
    agent = kerasrl.DQN(seed=0)
    agent.compile()
    agent.fit("CartPole-v1", steps=100_000)
    ```

    Args:
        network: From the observation to one value for each action. For MultiDiscrete and MultiBinary
            actions, one for each combination, in row-major order.
        choose_from: The key of a `Sequence` in the observation, or True for its only one. The Discrete action is then
            the index of an item, and one network values them all.
        epsilon: The probability of a random action. A number or a schedule. By default it falls from 1
            to 0.05 over 20,000 steps, and after `imitate` or logs it is 0.05 at once.
        double: Lets the online network choose the action that the target network values, which curbs
            overestimation.
        dueling: Splits the default head into a state's value and each action's advantage. None does, unless
            `network` is yours.
        quantiles: Learns this many quantiles of each return, shifted so that their mean is the return's.
        conservative_weight: For learning from logged data: pushes down the values of actions that the
            data does not hold (CQL; Kumar et al., arXiv:2006.04779). None is a light push on logs, and
            none in live play. A number counts in the rewards' own units.
        **kwargs: See `OffPolicyAgent`.

    Attributes:
        target_network (keras.Model): The slow copy of `network`.
    """

    default_hidden_units = (128, 128)
    default_n_step = 3
    _has_users_network = False

    choose_from = Setting(_checks.optional(check_choose_from), fixed=True)
    epsilon = Scheduled(_checks.fraction)
    double = Setting(_checks.flag)
    dueling = Setting(_checks.flag, fixed=True)
    quantiles = Setting(_checks.optional(_checks.integer(2, 4096)), fixed=True)
    conservative_weight = Setting(_checks.optional(_checks.non_negative))

    @takes_every_setting
    def __init__(
        self,
        *,
        network: keras.Model | None = None,
        choose_from: str | int | None = None,
        epsilon: Schedule | None = None,
        double: bool = True,
        dueling: bool | None = None,
        quantiles: int | None = None,
        conservative_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        defaults = {"rollout_steps": 64, "updates_per_step": 0.125}
        defaults["batch_size"] = 256 if kwargs.get("recurrent_units") else 128
        super().__init__(**{**defaults, "target_update_period": 100, "target_update_rate": 1.0, **kwargs})
        self.accept_network("network", network)
        self.epsilon = _default_epsilon() if epsilon is None else epsilon
        self.double, self.quantiles = double, quantiles
        self.dueling = network is None if dueling is None else dueling
        self.conservative_weight, self.choose_from = conservative_weight, choose_from
        if network is not None:
            shaping = {"encoder": self.encoder, "hidden_units": self.hidden_units}
            refuse_beside("`network`", dueling=dueling, quantiles=quantiles, **shaping)

    @property
    def needs_reward_units(self) -> bool:
        return super().needs_reward_units or bool(self.conservative_weight)

    @functools.wraps(OffPolicyAgent.imitate)
    def imitate(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        before = vars(self)["epsilon"]
        self.prepare_for_logs()
        try:
            return super().imitate(*args, **kwargs)
        except Exception:
            self.epsilon = before
            raise

    def prepare_for_logs(self) -> None:
        epsilon = vars(self)["epsilon"]
        if type(epsilon) is PolynomialDecay and epsilon.get_config() == _default_epsilon().get_config():
            # Or live play would start with random actions, and not from what was learned here.
            self.epsilon = _LAST_EPSILON

    def build_networks(self) -> None:
        count = None if self.action_layout.among else math.prod(self.action_layout.sizes)
        if self.network is None:
            self.network = self._item_network() if count is None else self._default_network(count)
        else:
            require_width("network", self.probe_network("network"), count, "a value for each action")
            require_unbounded("network", self.output_range("network"), "action values")
            self._has_users_network = True
        self.target_network = self.add_target(self.network)

    def default_optimizers(self) -> Plan:
        if self.quantiles and self.loss is not None:
            raise ValueError("With `quantiles`, DQN needs its own quantile loss. Leave `loss` out of `compile`.")
        rate = falling(1e-3, 50_000 if self.has_small_networks else 200_000)
        # No clipping, which would cut the gradients of rare, large rewards alone.
        return {"optimizer": (keras.optimizers.Adam(rate), self._trained())}

    def policy(self, observation: Nest, action_mask: Tensor | None = None) -> EpsilonGreedy:
        return self._greedy(self._returns(self.network, observation), observation, action_mask)

    def state_value(self, observation: Nest, action_mask: Tensor | None = None) -> Tensor:
        policy = self._greedy(self._returns(self.network, observation), observation, action_mask)
        return select(policy.values, masked_argmax(policy.values, policy.legal))

    def train_step(self, data: Batch) -> Logs:
        if self._has_users_network:
            require_free("network", self.output_range("network"), "action values")
        target = self._td_target(data)
        loss, logs = self.minimize(self.optimizer, self._trained(), lambda: self._loss(data, target), has_aux=True)
        self.update_targets()
        return {"loss": loss, **logs}

    def cloning_loss(self, policy: Distribution, action: Tensor) -> Tensor:
        """The action's value should lead all others by a margin (Hester et al., arXiv:1704.03732)."""
        assert isinstance(policy, EpsilonGreedy)
        taken = self._combination(action)
        raised = policy.values + _MARGIN * (1 - ops.one_hot(taken, policy.values.shape[-1], dtype="float32"))
        return select(raised, masked_argmax(raised, policy.legal)) - select(policy.values, taken)

    def _trained(self) -> list[keras.Variable]:
        return [*self.network.trainable_variables, *self.recurrent_variables]

    def _td_target(self, data: Batch) -> Tensor:
        returns = self._returns(self.target_network, data["next_observation"])
        chooser = self._returns(self.network, data["next_observation"]) if self.double else returns
        policy = self._greedy(chooser, data["next_observation"], data.get("next_action_mask"))
        reward, discount = data["reward"], data["discount"]
        if policy.legal is not None:
            # A truncated episode may end with no legal action, and then nothing more is to be had.
            discount = ops.where(ops.any(policy.legal, axis=-1), discount, 0.0)
        if self.quantiles:
            reward, discount = reward[:, None], discount[:, None]
        return reward + discount * select(returns, masked_argmax(policy.values, policy.legal))

    def _loss(self, data: Batch, target: Tensor) -> tuple[Tensor, Logs]:
        returns = self._returns(self.network, self.recall(data), training=True)
        taken = select(returns, self._combination(data["action"]))
        if self.quantiles:
            # A few quantiles miss a rare, large reward. So their loss sets only their spread, and not their mean.
            center = ops.mean(taken, axis=-1, keepdims=True)
            losses = quantile_loss(targets=target, quantiles=taken - center + ops.stop_gradient(center))
            target, taken = ops.mean(target, axis=-1), ops.mean(taken, axis=-1)
            # Only for the metrics of `compile`.
            self.value_loss(target, taken, data["weight"])
            loss = weighted_mean(losses + self.quantiles * _half_square(target - taken), data["weight"])
        else:
            loss = self.value_loss(target, taken, data["weight"], _half_square)
        push = _PUSH_ON_LOGS * self.is_offline if self.conservative_weight is None else self.conservative_weight
        if push:
            policy = self._greedy(returns, data["observation"], data.get("action_mask"))
            surprise = -Categorical(policy.values, policy.legal).log_prob(self._combination(data["action"]))
            loss += push * weighted_mean(surprise, data["weight"])
        return loss, {"q_value": ops.mean(taken), "priority": ops.abs(target - taken)}

    def _returns(self, network: keras.Model, observation: Nest, training: bool = False) -> Tensor:
        """`[batch, actions]`, or with quantiles `[batch, actions, quantiles]`."""
        output = self.call_network(network, observation, training=training)
        return output if self.quantiles else flat(output)

    def _greedy(self, returns: Tensor, observation: Nest, mask: Tensor | None) -> EpsilonGreedy:
        actions = self.action_layout
        mask = actions.legal(observation, mask, ops)
        values = ops.mean(returns, axis=-1) if self.quantiles else returns
        return EpsilonGreedy(values, self.epsilon, mask, None if actions.single else actions.sizes)

    def _combination(self, action: Tensor) -> Tensor:
        actions = self.action_layout
        strides = np.cumprod((1, *actions.sizes[:0:-1]))[::-1].astype(np.int32)
        return action if actions.single else ops.sum(action * strides, axis=-1)

    def _default_network(self, count: int) -> keras.Model:
        rows = [count, 1] if self.dueling else [count]
        model = self.make_network([size * (self.quantiles or 1) for size in rows], name="network")
        if not (self.dueling or self.quantiles):
            return model
        heads = model.outputs
        if self.quantiles:
            heads = [ops.reshape(head, (-1, size, self.quantiles)) for head, size in zip(heads, rows)]
        returns = heads[1] + heads[0] - ops.mean(heads[0], axis=1, keepdims=True) if self.dueling else heads[0]
        return functional(model.input, returns, name="network")

    def _item_network(self) -> keras.Model:
        """What all items have in common is most of their value, so that has a head of its own."""
        model = self.make_network([self.quantiles or 1] * 2, for_each_item=True, name="network")
        items, whole = model.outputs
        if self.dueling:
            present = ops.expand_dims(cast(ItemActions, self.action_layout).present(model.input), -1)
            whole -= ops.sum(items * present, axis=1) / ops.maximum(ops.sum(present, axis=1), 1.0)
        return functional(model.input, items + ops.expand_dims(whole, 1), name="network")

    def check_actions(self, actions: Actions) -> None:
        if actions.among and self.recurrent_units:
            raise ValueError("DQN cannot combine `choose_from` with `recurrent_units`. PPO can.")
        if not actions.discrete:
            other = "PPO" if actions.sizes else "SAC, TD3 or PPO"
            raise ValueError(f"DQN needs discrete actions. Received: {actions.space}. Use {other}.")
        if not actions.single and math.prod(actions.sizes) > _MAX_COMBINATIONS:
            raise ValueError(
                f"DQN values every combination of choices, up to {_MAX_COMBINATIONS:,}, and {actions.space} has "
                f"{math.prod(actions.sizes):,}. Use PPO or A2C, which make each choice separately."
            )

    def status_logs(self) -> dict[str, float]:
        return {"epsilon": self.epsilon, **super().status_logs()}


def _default_epsilon() -> PolynomialDecay:
    return PolynomialDecay(1.0, 20_000, _LAST_EPSILON)


def _half_square(errors: Tensor) -> Tensor:
    return 0.5 * ops.square(errors)
