"""The family of agents that learn from their latest rollout and then discard it."""

from collections.abc import Mapping
from typing import Any

import keras
from gymnasium import spaces
from keras import ops

from kerasrl import _checks
from kerasrl._schedules import Schedule
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.acting.policy import Policy, Query
from kerasrl.agents.agent import Agent, takes, without_none
from kerasrl.agents.settings import Scheduled, Setting, refuse_beside, takes_every_setting
from kerasrl.learning.limits import Prices, check_limits, cost_spaces
from kerasrl.learning.optimizers import Plan
from kerasrl.learning.rollouts import RolloutMemory
from kerasrl.learning.unrolling import OverTime, scan_states
from kerasrl.learning.updates import Training
from kerasrl.networks.actor_critic import ActorCritic, Models
from kerasrl.networks.central import CentralCritic
from kerasrl.ops import Categorical, Distribution, Joint, Normal, generalized_advantages
from kerasrl.spaces.extras import CENTRAL
from kerasrl.spaces.item_actions import check_choose_from
from kerasrl.spaces.observations import Observation


class _Limits(Setting):
    """On a built agent their numbers can change, and their names cannot."""

    def __set__(self, agent: keras.Model, value: Any) -> None:
        if agent.built and list(self._check(self._name, value) or ()) != list(agent.limits or ()):
            raise ValueError("The names in `limits` cannot change once the agent is built. Make a new agent.")
        super().__set__(agent, value)
        vars(agent)["_assignments"].note(self._name, shapes_networks=not agent.built)


class OnPolicyAgent(Agent):
    """An actor and a critic that learn from fresh rollouts. See `Agent` for more arguments.

    Args:
        actor: From the observation to logits, or to probabilities if it ends in a softmax. For a Box, to
            the mean action, where -1 and 1 are the Box's bounds. For a Dict or a Tuple, to all logits
            and then all means, side by side.
        critic: From the observation to its value.
        network: In place of both: one model with the two outputs.
        recurrent_units: Gives the default actor and critic a GRU each, for tasks that need memory.
        sequence_length: The steps that a recurrent agent learns through, and so about how far back it learns to
            remember. By default 16, or up to 32 if that divides an environment's steps in a rollout.
        central_critic: In a game, lets the critic also see its `state()`, or else all players' observations.
        choose_from: The key of a `Sequence` in the observation, or True for its only one. The Discrete action is then
            the index of an item, and one network scores them all. `actor` gives a logit for each.
        limits: Such as `{"cost": 25}`, which keeps the mean of an episode's sum of `info["cost"]` at or under 25. The
            agent learns a price for each cost, and `data["reward"]` and `value` are net of those.
        gae_lambda: 0 is one-step TD, and 1 is the whole return. A number or a schedule.
        entropy_weight: The bonus for an undecided policy. A number or a schedule.
        critic_weight: The critic's share of the loss.

    Attributes:
        log_stddev (keras.Variable): Behind the deviation of Box actions.
    """

    learns_from_unrolls = False
    """True collects as IMPALA does, and adds no advantages. The agent needs `unroll_length` and `actor_timeout`."""
    _DEFAULT_NUM_ENVS = 8
    _ON_POLICY = True

    recurrent_units = Setting(_checks.optional(_checks.units), fixed=True)
    sequence_length = Setting(_checks.optional(_checks.length), fixed=True)
    central_critic = Setting(_checks.flag, fixed=True)
    choose_from = Setting(_checks.optional(check_choose_from), fixed=True)
    limits = _Limits(_checks.optional(check_limits))
    gae_lambda = Scheduled(_checks.fraction)
    entropy_weight = Scheduled(_checks.non_negative)
    critic_weight = Setting(_checks.non_negative)

    @takes_every_setting
    def __init__(
        self,
        *,
        actor: keras.Model | None = None,
        critic: keras.Model | None = None,
        network: keras.Model | None = None,
        recurrent_units: int | None = None,
        sequence_length: int | None = None,
        central_critic: bool = False,
        choose_from: str | int | None = None,
        limits: Mapping[str, float] | None = None,
        gae_lambda: Schedule = 0.95,
        entropy_weight: Schedule = 0.0,
        critic_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"rollout_steps": 128, "activation": "tanh", **kwargs})
        for name, model in (("actor", actor), ("critic", critic), ("network", network)):
            self.accept_network(name, model)
        self.recurrent_units, self.central_critic, self.gae_lambda = recurrent_units, central_critic, gae_lambda
        self.sequence_length, self.choose_from, self.limits = sequence_length, choose_from, limits
        if sequence_length is not None and self.learns_from_unrolls:
            raise ValueError(f"{type(self).__name__} learns through whole unrolls. Set `unroll_length` instead.")
        if sequence_length is not None and not (recurrent_units or self._has_own_steps()):
            raise ValueError("`sequence_length` applies to recurrent agents. Pass `recurrent_units` too.")
        self._central: CentralCritic | None = None
        self._prices: Prices | None = None
        self.entropy_weight, self.critic_weight = entropy_weight, critic_weight
        self._actor_critic = ActorCritic(lambda: Models(self.actor, self.critic, self.network), self._given)
        shaping = {"encoder": self.encoder, "hidden_units": self.hidden_units}
        if network is not None:
            refuse_beside("`network`", actor=actor, critic=critic, recurrent_units=recurrent_units, **shaping)
        elif actor is not None or critic is not None:
            whole = actor is not None and critic is not None
            refuse_beside("`actor` or `critic`", recurrent_units=recurrent_units, **shaping if whole else {})

    def build_networks(self) -> None:
        actions = self.action_layout
        models = self._actor_critic.build(self._factory, actions, self.recurrent_units, self.sequence_length)
        self.actor, self.critic, self.network = models
        if not actions.discrete:
            initial = keras.initializers.Constant(-0.5)
            shape = (actions.width - actions.mask_width,)
            self.log_stddev = self.add_weight(shape=shape, initializer=initial, name="log_stddev")
        if (central := self._spec.central) is not None:
            self._central = CentralCritic(self._factory, spaces.flatdim(central))

    @property
    def policy_variables(self) -> list[keras.Variable]:
        """The trainable variables of the actor and the critic, which `train_step` trains. Override it to add more."""
        models = [model for model in (self.network, self.actor, self.critic, self._central) if model is not None]
        variables = [variable for model in models for variable in model.trainable_variables]
        variables += [self.log_stddev] if not self.action_layout.discrete and self.log_stddev.trainable else []
        return list({id(variable): variable for variable in variables}.values())

    def make_policy_optimizer(self) -> keras.Optimizer:
        """A new default optimizer, for the actor, the critic or both. Clipping would undervalue rare, large rewards."""
        return keras.optimizers.Adam(1e-3, epsilon=1e-5)

    def default_optimizers(self) -> Plan:
        if not {"actor_optimizer", "critic_optimizer"} & self._learner.given.keys():
            return {"optimizer": (self.make_policy_optimizer(), self.policy_variables)}
        if self.actor is None:
            raise ValueError(
                "With `network` or `recurrent_units`, actor and critic are one model. Pass one `optimizer`."
            )
        # A shared trunk goes with the actor, and gets the gradients of both losses.
        values = self.critic.variables + ([] if self._central is None else self._central.variables)
        critics = {id(v) for v in values} - {id(v) for v in self.actor.variables}
        return {
            f"{role}_optimizer": (
                self.make_policy_optimizer(),
                [v for v in self.policy_variables if (id(v) in critics) == (role == "critic")],
            )
            for role in ("actor", "critic")
        }

    def policy(self, observation: Nest, action_mask: Tensor | None = None, **memory: Nest) -> Distribution:
        """As in `Agent`. A recurrent agent also gets `state`, and for sequences `episode_start`."""
        actions = self.action_layout
        output = self._actor_critic.policy_output(observation, memory)
        if actions.discrete:
            legal = actions.legal(observation, action_mask, ops)
            return Categorical(output, legal, None if actions.single else actions.sizes)
        if not actions.sizes:
            return Normal(output, ops.exp(self.log_stddev))
        logits, mean = output[..., : actions.mask_width], output[..., actions.mask_width :]
        return Joint(Categorical(logits, action_mask, actions.sizes), Normal(mean, ops.exp(self.log_stddev)))

    def state_value(self, observation: Nest, action_mask: Tensor | None = None, **memory: Nest) -> Tensor:
        return self._actor_critic.value(observation, memory)

    def initial_state(self, batch_size: int) -> Nest:
        return ops.zeros((batch_size, 2 * self.recurrent_units), "float32") if self.recurrent_units else None

    def policy_step(self, observation: Nest, state: Nest, action_mask: Tensor | None) -> tuple[Distribution, Nest]:
        if not self.recurrent_units:
            return super().policy_step(observation, state, action_mask)
        with self._actor_critic.one_pass():
            policy = self.policy(observation, **without_none(action_mask=action_mask), state=state)
            return policy, self._actor_critic.next_state(observation, state)

    def prepare_rollout(self, data: Batch) -> Batch:
        """Changes a whole rollout, as `[batch, time]`, before its updates. Here it adds `advantage` and `return`."""
        if self.learns_from_unrolls:
            return data
        advantage = generalized_advantages(
            rewards=data["reward"],
            discounts=data["discount"],
            values=data["value"],
            next_values=data["next_value"],
            ends=data["episode_end"],
            lambda_=self.gae_lambda,
        )
        return {**data, "advantage": advantage, "return": advantage + data["value"]}

    def status_logs(self) -> dict[str, float]:
        return {} if self._prices is None else self._prices.logs()

    def plan_minibatches(self, samples: int, steps_per_sample: int) -> tuple[int, int]:
        """How many passes to make over a rollout of so many steps or sequences, and in how many batches each."""
        return 1, 1

    def compute_losses(self, data: Batch) -> tuple[Tensor, Logs]:
        """The loss that `train_step` minimises, and the logs to go with it."""
        raise NotImplementedError(f"{type(self).__name__} must override `compute_losses` or `train_step`.")

    def train_step(self, data: Batch) -> Logs:
        loss, logs = self.minimize(
            self.optimizer, self.policy_variables, lambda: self.compute_losses(data), has_aux=True
        )
        return {"loss": loss, **{name: value for name, value in logs.items() if name != "loss"}}

    def policy_and_value(self, data: Batch) -> tuple[Distribution, Tensor]:
        """The present policy and values for a batch, with one pass through what actor and critic share."""
        policy, value = self._policy_and_own_value(data)
        return policy, value if self._central is None else value + self._central(data["observation"], data[CENTRAL])

    def _policy_and_own_value(self, data: Batch) -> tuple[Distribution, Tensor]:
        time = data["weight"].shape[1] if len(data["weight"].shape) > 1 else None
        if self._has_own_steps():
            with self._actor_critic.one_pass(training=True):
                if time:
                    return self._unroll_with_values(data, time)
                arguments = data["observation"], None, data.get("action_mask")
                return self.policy_step(*arguments)[0], self.value_step(*arguments)
        options = without_none(action_mask=data.get("action_mask"))
        if self.recurrent_units:
            options |= {"state": data["initial_state"], "episode_start": data["episode_start"]}
        with self._actor_critic.one_pass(training=True, time=time):
            return self.policy(data["observation"], **options), self.state_value(data["observation"], **options)

    def _has_own_steps(self) -> bool:
        """Whether the policy can be run only through `policy_step`, one step at a time."""
        cls = type(self)
        return cls.policy_step is not OnPolicyAgent.policy_step or cls.initial_state is not OnPolicyAgent.initial_state

    def _unroll_with_values(self, data: Batch, time: int) -> tuple[Distribution, Tensor]:
        state, cls = data.get("initial_state"), type(self)
        if cls.unroll is Agent.unroll:
            rows = scan_states(self, data, state)
            policy: Distribution = OverTime(self.policy_step(*rows.arguments, **rows.keywords)[0], time)
        else:
            # Only a critic that reads the state needs the scan that `unroll` has replaced.
            is_default = cls.state_value is OnPolicyAgent.state_value and not self.recurrent_units
            reads_state = cls.value_step is not Agent.value_step or (
                not is_default and takes(self.state_value, "state")
            )
            policy, rows = self.unroll(data, state)[0], scan_states(self, data, state if reads_state else None)
        return policy, ops.reshape(self.value_step(*rows.arguments, **rows.keywords), (-1, time))

    def _query(self, name: str) -> Query:
        query = super()._query(name)
        return self._net_value if name == "value" and self._prices is not None and self.normalize_rewards else query

    def _net_value(self, observation: Observation, state: Tensor | None) -> Tensor:
        assert self._prices is not None
        return self._prices.in_reward_units(self._built_parts().policy.state_value(observation, state))

    def _limited(self) -> list[str]:
        return list(self.limits or ())

    def _extra_spaces(self) -> Mapping[str, spaces.Space]:
        given = super()._extra_spaces()
        if wide := [name for name in self._limited() if name in given and given[name].shape != ()]:
            raise ValueError(f'`limits` needs one number in info["{wide[0]}"], and `extras` declares {given[wide[0]]}.')
        return {**cost_spaces(self.limits or {}), **given}

    def _build_first_layers(self) -> None:
        if self.limits:
            self._prices = Prices(self._limited())

    def _has_central_critic(self) -> bool:
        return bool(self.central_critic)

    def _sequence_length(self) -> int:
        return self.unroll_length if self.learns_from_unrolls else self.sequence_length or super()._sequence_length()

    def _make_memory(self, training: Training, policy: Policy) -> RolloutMemory:
        if self.central_critic and self._central is None:
            raise ValueError("`central_critic` needs `build_networks` to call `super().build_networks()`.")
        self._actor_critic.central = self._central
        return RolloutMemory(self, training, self._actor_critic, policy.state_values, self._prices)
