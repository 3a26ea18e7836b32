"""`Agent`: the Keras front of every algorithm. It holds the layers and the settings, and its parts do the work."""

import inspect
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import keras
import numpy as np
from keras import ops

from kerasrl import _checks
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.acting.policy import Query
from kerasrl.agents import presets, settings
from kerasrl.agents.attributes import Attributes
from kerasrl.agents.building import AgentMember, Building
from kerasrl.agents.fittable import FittableModel
from kerasrl.agents.presets import Presets
from kerasrl.agents.settings import AgentType, Setting, takes_every_setting
from kerasrl.fitting.collecting import collect
from kerasrl.fitting.imitate import ImitateOptions, demonstrate, open_imitate
from kerasrl.fitting.parts import ALONE, Members, Parts
from kerasrl.fitting.scoring import EvaluateOptions
from kerasrl.learning.learner import explaining_float_types
from kerasrl.learning.minimize import minimize
from kerasrl.learning.optimizers import Plan
from kerasrl.learning.unrolling import OverTime, scan_states
from kerasrl.networks.outputs import Range
from kerasrl.ops import Distribution
from kerasrl.spaces.actions import Actions
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.extras import check_extras
from kerasrl.spaces.sets import MAX_ITEMS


class _MaxItems(Setting):
    """It can be raised on a built agent."""

    def __set__(self, agent: keras.Model, value: object) -> None:
        super().__set__(agent, value)
        if (spec := vars(agent).get("_spec")) is not None:
            spec.max_items = agent.max_items or MAX_ITEMS


class Agent(Building, FittableModel, Attributes, metaclass=AgentType):
    """A `keras.Model` that learns from an environment. Its memory is its dataset.

    To write an algorithm, subclass `OffPolicyAgent`, `OnPolicyAgent` or an existing agent.

    Args:
        observation_space: With `action_space`, builds the agent at once. Otherwise both come from the
            first environment.
        action_space: See above.
        gamma: The discount.
        rollout_steps: Environment steps between rounds of updates, rounded up to a multiple of the
            environments. More is faster, and acts on older weights.
        encoder: A model from the observation to features, which all default networks share.
        hidden_units: The widths of the default networks' hidden layers. None is `default_hidden_units`, and no
            layers after an encoder or a CNN.
        activation: Their activation.
        normalize_observations: True standardises Box observations by running statistics, and scales up small codes
            in a uint8 grid, in which case it reads "codes" once the agent is built. "all" standardises every image
            too. "auto" is True, unless a network or an encoder is yours.
        normalize_rewards: Scales rewards so that values are near 1. Logs stay in the environment's units. "auto"
            does, unless the agent `needs_reward_units`.
        scale_images: Whether networks get pixels in [0, 1]. "auto" scales them unless your network does.
        extras: Entries of each step's `info` to store, and their spaces. They reach `train_step` in `data`.
        use_action_mask: "auto" uses masks if the environment gives them, True insists, False ignores them.
        max_items: The most that a `Sequence` in an observation may hold in training. None is 4,096.
        seed: Covers default networks, environments, exploration and sampling. None follows
            `keras.utils.set_random_seed`, which also seeds your own networks.
        name: The model's name.

    Attributes:
        presets (dict): The settings of each of the class's presets, by name.
        envs (Environments): During `fit`, the way to its environments.
        network (keras.Model): As are `actor`, `critic` and `encoder`, the Keras model, where the agent has it.
        optimizer (keras.Optimizer): With several, it stands for all of them. Each also has its own name.
        loss (object): The one given to `compile`, or None.
        seed_generator (keras.random.SeedGenerator): For `keras.random`. Its state is saved.
        needs_reward_units (bool): Whether something of yours counts in the environment's rewards: a network that gives
            values, a `prepare_rollout` or `prepare_batch`, DQN's `conservative_weight`, or a number for SAC's
            `entropy_weight`. An algorithm may override it.
        auto_settings (list): Which of the two normalisers were left at "auto". First weights are chosen to suit those.

    The constructor's arguments are attributes too.
    """

    default_hidden_units: tuple[int, ...] = (64, 64)
    """The widths for `hidden_units=None`: (128, 128) in DQN, DDPG, TD3 and SAC, and otherwise (64, 64)."""
    presets = Presets()

    actor: keras.Model
    critic: keras.Model
    network: keras.Model

    observation_space = Setting(_checks.optional(as_gymnasium), fixed=True)
    action_space = Setting(_checks.optional(as_gymnasium), fixed=True)
    gamma = Setting(_checks.fraction)
    rollout_steps = Setting(_checks.integer(1, 10**8))
    hidden_units = Setting(_checks.optional(_checks.counts), fixed=True)
    activation = Setting(settings.activation, fixed=True)
    normalize_observations = Setting(_checks.one_of("auto", False, True, "codes", "all"), fixed=True)
    normalize_rewards = Setting(_checks.one_of("auto", False, True), fixed=True)
    scale_images = Setting(_checks.one_of("auto", False, True), fixed=True)
    extras = Setting(_checks.optional(check_extras), fixed=True)
    use_action_mask = Setting(_checks.one_of("auto", False, True))
    max_items = _MaxItems(_checks.optional(_checks.count))

    @takes_every_setting
    def __init__(
        self,
        *,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
        gamma: float = 0.99,
        rollout_steps: int = 1,
        encoder: keras.Model | None = None,
        hidden_units: Sequence[int] | None = None,
        activation: object = "relu",
        normalize_observations: bool | str = "auto",
        normalize_rewards: bool | str = "auto",
        scale_images: bool | str = "auto",
        extras: Mapping[str, gymnasium.Space] | None = None,
        use_action_mask: bool | str = "auto",
        max_items: int | None = None,
        seed: int | None = None,
        name: str | None = None,
        **unknown: object,
    ) -> None:
        settings.refuse_unknown(type(self), unknown)
        super().__init__(name=name, dtype="float32", autocast=False)
        # `keras.utils.set_random_seed` seeds this.
        seed = random.randrange(2**31) if seed is None else _checks.integer(0)("seed", seed)
        self._make_first_parts(seed)
        self.observation_space, self.action_space = observation_space, action_space
        self.gamma, self.rollout_steps = gamma, rollout_steps
        self.hidden_units, self.activation = hidden_units, activation
        self.normalize_observations, self.normalize_rewards = normalize_observations, normalize_rewards
        self.scale_images, self.extras, self.use_action_mask = scale_images, extras, use_action_mask
        self.max_items = max_items
        self.seed_generator = keras.random.SeedGenerator(self._clock.keras_seed)
        self.accept_network("encoder", encoder)

    @classmethod
    def from_preset(cls, name: str, /, **overrides: object) -> Self:
        """A compiled agent with tuned settings. `presets` is a dict of them all, by name.

        Args:
            name: "frugal" gets the best score for each step, where steps are costly. "fast" names the defaults, which
                get the best for each minute. An environment's id has settings for that environment.
            **overrides: Arguments of the constructor, the optimizers of `compile`, or `learning_rate`.
        """
        return presets.make_agent(cls, name, overrides)

    @property
    def seed(self) -> int:
        return self._clock.seed

    @property
    def steps(self) -> Tensor:
        """Lifetime environment steps: an int, or inside compiled code a scalar."""
        return (self._clock.moment or self._clock).steps

    @property
    def updates(self) -> Tensor:
        """Lifetime calls of `train_step` before this one: an int, or inside compiled code a scalar."""
        return (self._clock.moment or self._clock).updates

    @property
    def needs_reward_units(self) -> bool:
        # The user's own hooks may add bonuses or costs to the reward.
        hooks = [getattr(type(self), name, None) for name in ("prepare_rollout", "prepare_batch")]
        if any(hook is not None and not hook.__module__.startswith("kerasrl.") for hook in hooks):
            return True
        return any(self._given.models.get(role) is not None for role in ("network", "critic"))

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy has a state, which `predict` then takes and returns."""
        return self._parts is not None and self._spec.state_size > 0

    @property
    def auto_settings(self) -> list[str]:
        return self._given.auto_settings

    # What a user calls.

    def compile(
        self,
        optimizer: object = None,
        *,
        actor_optimizer: object = None,
        critic_optimizer: object = None,
        loss: object = None,
        metrics: Sequence[object] | None = None,
        jit_compile: bool | str | None = None,
        run_eagerly: bool | None = None,
        **other_optimizers: object,
    ) -> None:
        """Prepares for training. It changes only what it is given, and the agent starts with its tuned optimizers.

        Args:
            optimizer: For all variables. An agent that needs several optimizers clones it.
            actor_optimizer: For the actor alone.
            critic_optimizer: For the critic alone.
            loss: Compares value predictions with their targets, in place of the agent's own: the squared
                error, which learns their mean.
            metrics: Likewise, for the logs.
            jit_compile: Whether to use XLA. At first it is "auto", which does, except for the gradients of
                convolutions on a CPU, and under a strategy. JAX always does.
            run_eagerly: Compiles nothing, so that a breakpoint in `train_step` works.
            **other_optimizers: Any other name from `default_optimizers`, such as SAC's `entropy_optimizer`.
        """
        if unknown := [name for name in other_optimizers if not name.endswith("_optimizer")]:
            raise TypeError(f"An agent's `compile` has no argument {', '.join(unknown)}.")
        named = {"optimizer": optimizer, "actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
        with self._compiler.lock:
            if jit_compile is not None:
                self.jit_compile = jit_compile
            if run_eagerly is not None:
                self.run_eagerly = run_eagerly
            self._learner.configure(named | other_optimizers, loss, metrics)
            object.__setattr__(self, "loss", self._learner.loss)
            if self.built:
                self._learner.build_optimizers()
            self.compiled, self.stop_training = True, False

    def imitate(
        self,
        demonstrations: object,
        epochs: int = 10,
        validation_split: float = 0.0,
        callbacks: object = None,
        *,
        env: object = None,
        episodes: int | None = None,
        max_episode_steps: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        rehearsal_updates: int = 10_000,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains the policy to take demonstrated actions, and adapts the normaliser to their observations.

        Args:
            demonstrations: A `Dataset`, a Minari dataset, or a dict of raw arrays with a row for each step:
                `observation`, `action`, and any `action_mask`. A recurrent agent needs `terminated` or
                `truncated` too. Or a rule, as `compare` takes one.
            epochs: Passes over them.
            validation_split: The share of the last rows that only measure `val_loss`.
            callbacks: Keras callbacks.
            env: Where a rule plays, for `episodes`, by default 100, of up to `max_episode_steps`.
            batch_size: Steps in an update.
            learning_rate: Of an Adam of its own, which callbacks find as `agent.optimizer`.
            rehearsal_updates: For so many updates from here, training also goes on cloning, ever more weakly.
        """
        options = ImitateOptions(
            demonstrations, epochs, validation_split, callbacks, batch_size, learning_rate, rehearsal_updates, verbose
        )
        with self._learner.one_fit():
            self._build_for_dataset(demonstrations)
            options.demonstrations = demonstrate(self._as_members(), demonstrations, env, episodes, max_episode_steps)
            self._refuse_guesses()
            with open_imitate(self, self._built_parts(), self._checkpoints, options) as (run, budget):
                run.run(budget, 0, options.verbose)
        return self.history

    def collect(
        self,
        env: object,
        episodes: int,
        deterministic: bool = True,
        info_keys: Sequence[str] = (),
        seed: int | None = None,
        *,
        num_envs: int | None = None,
        workers: int = 0,
        max_episode_steps: int | None = None,
    ) -> dict[str, Any]:
        """Plays as `evaluate` does, and returns every step, in a form that `replay.extend` and `imitate` take.

        Args:
            info_keys: Entries of each step's `info` to add as columns. A step that lacks one has NaN.

        Returns:
            Arrays with a row for each step, episode after episode: `observation`, `action`, `reward`,
            `next_observation`, `terminated`, `truncated`, `episode`, any `action_mask` and `next_action_mask`, and
            each of `extras` and `info_keys`. Nested spaces give nests of arrays. In a game, each player's steps
            are an episode.
        """
        options = EvaluateOptions(env, episodes, deterministic, seed, max_episode_steps, num_envs, workers)
        return collect(self._as_members(), options, info_keys, list(self._extra_spaces()))

    def act(
        self, observation: Nest, *, deterministic: bool = True, action_mask: object = None, reward: float | None = None
    ) -> Nest:
        """One action for one observation. `deterministic=False` explores as training now would.

        A policy that takes `previous` needs the `reward` of the step before.
        """
        learner = (self._parts or self._built_parts()).learner
        with learner.compiler.lock:
            learner.follow_layer_numbers()
            return self._predictor.act(observation, action_mask, deterministic, reward)

    def observe(
        self,
        observation: Nest,
        action: Nest,
        reward: float,
        next_observation: Nest,
        terminated: bool,
        truncated: bool = False,
        stream: Hashable = 0,
        *,
        action_mask: object = None,
        next_action_mask: object = None,
        extras: Mapping[str, object] | None = None,
    ) -> None:
        """Takes one step from a loop of your own. It counts as a step of `fit` does. Then call `update`.

        Args:
            stream: Any key that tells concurrent episodes apart.
            extras: A value for each of the agent's `extras`. The step's whole `info` will do.
        """
        parts = self._own_loop_parts()
        if extras and not parts.spec.extras.leaves:
            raise ValueError("This agent stores no `extras`. Declare them in its constructor, with their spaces.")
        columns = {**(extras or {}), "observation": observation, "action": action, "reward": reward}
        columns |= {"next_observation": next_observation, "terminated": terminated, "truncated": truncated}
        columns |= {"action_mask": action_mask, "next_action_mask": next_action_mask}
        with self._compiler.lock:
            step = self._step_recorder.record(columns, stream)
            parts.adopt_masks(step.observation.masked)
            parts.memory.add(step)
            self._clock.episodes += int(step.ended[0])

    def update(self) -> dict[str, float]:
        """Runs the updates that observed steps have made due. Returns their mean logs, or `{}` if none was."""
        if not self.compiled:
            raise ValueError("Call `agent.compile()` before `update`.")
        parts = self._own_loop_parts()
        with self._compiler.lock:
            if not parts.memory.is_due():
                return {}
            with self._learner.training():
                report = parts.memory.learn()
            assert report is not None
            if report.diverged:
                raise FloatingPointError(parts.scaling.explain_divergence(self.steps))
            if report.metrics:
                self.reset_metrics()
            return report.means()

    def reset_state(self) -> None:
        """Tells `act` that a new episode starts, which clears recurrent state and correlated noise."""
        with self._compiler.lock:
            if self._parts is not None:
                self._predictor.reset()

    def predict(
        self,
        observations: Nest,
        batch_size: int | None = None,
        verbose: object = 0,
        *,
        action_mask: object = None,
        state: object = None,
    ) -> Nest:
        """Deterministic actions for a batch. A recurrent agent returns `(actions, next_state)`."""
        batch_size = _checks.count("batch_size", batch_size or 1024)
        with self._compiler.lock:
            self._built_parts().learner.follow_layer_numbers()
            choice = self._predictor.predict(observations, action_mask, state, batch_size)
        return choice.action if choice.state is None else (choice.action, choice.state)

    def call(self, observations: Nest, action_mask: Tensor | None = None, state: Tensor | None = None) -> Nest:
        """`predict` on tensors."""
        with self._compiler.lock:
            action, next_state = self._predictor.serve(observations, action_mask, state, None)
        return action if next_state is None else (action, next_state)

    def value(self, observation: Nest, *, action_mask: object = None) -> float:
        """The expected discounted return from one observation, in the environment's reward units."""
        return float(self._ask(self._query("value"), observation, action_mask))

    def action_values(self, observation: Nest, *, action_mask: object = None) -> np.ndarray:
        """The value of each action, in the environment's reward units. Illegal actions have `-inf`."""
        return self._ask(self._built_parts().policy.action_values, observation, action_mask)

    def action_probabilities(self, observation: Nest, *, action_mask: object = None) -> np.ndarray:
        """The probability of each discrete action while the agent explores."""
        return self._ask(self._query("probabilities"), observation, action_mask)

    def summary(self, *args: object, **kwargs: object) -> None:
        """As in Keras."""
        self._built_parts()
        super().summary(*args, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        """As in Keras."""
        with self._compiler.lock:
            return super().get_weights()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """As in Keras. Targets and twins get theirs too."""
        with self._compiler.lock:
            super().set_weights(weights)
            self._learner.targets.set_state({})

    # What an algorithm overrides.

    def check_actions(self, actions: Actions) -> None:
        """Refuses an action space that the algorithm cannot handle. `actions` is like `action_layout`."""

    def build_networks(self) -> None:
        """Makes networks and variables. The spaces are known by now."""
        raise NotImplementedError(f"{type(self).__name__} must override `build_networks`.")

    def default_optimizers(self) -> Plan:
        """Maps each optimizer's name to its tuned default and the variables that it trains.

        A name is `optimizer` or ends in `_optimizer`. It becomes an attribute, and an argument of `compile`.
        """
        return {"optimizer": (keras.optimizers.Adam(1e-3), self.trainable_variables)}

    def train_step(self, data: Batch) -> Logs:
        """Does one update from a dict of tensors, and returns its logs."""
        raise NotImplementedError(f"{type(self).__name__} must override `train_step`.")

    def policy(self, observation: Nest, action_mask: Tensor | None = None) -> Distribution:
        """The distribution over actions for a batch of coded observations. Box actions span [-1, 1]."""
        raise NotImplementedError(f"{type(self).__name__} must override `policy`.")

    def state_value(self, observation: Nest, action_mask: Tensor | None = None) -> Tensor:
        """The value of each of a batch of coded observations, in the units of `data["reward"]`.

        A recurrent agent's also gets `state`, if it has that parameter.
        """
        raise NotImplementedError(f"{type(self).__name__} must override `state_value`.")

    def initial_state(self, batch_size: int) -> Nest:
        """A recurrent policy's state at the start of an episode: a tensor or a nest of them. None has no state."""
        return None

    def policy_step(self, observation: Nest, state: Nest, action_mask: Tensor | None) -> tuple[Distribution, Nest]:
        """The distribution over actions, and the next state. The default calls `policy`.

        Add a parameter `previous` to get the last step's `action` and `reward`, which start as zeros.
        """
        return self.policy(observation, **without_none(action_mask=action_mask)), state

    def value_step(self, observation: Nest, state: Nest, action_mask: Tensor | None, **previous: Nest) -> Tensor:
        """The value, from the arguments of `policy_step`. The default gives `state_value` those that it takes."""
        optional = {
            name: value for name, value in {"state": state, **previous}.items() if takes(self.state_value, name)
        }
        return self.state_value(observation, **without_none(action_mask=action_mask, **optional))

    def unroll(self, data: Batch, state: Nest) -> tuple[Distribution, Nest]:
        """The policy over `[batch, time]` steps that start in `state`, and the state after them.

        The default scans `policy_step`, afresh wherever `data` has an `episode_start`. Override it to do one pass.
        """
        rows = scan_states(self, data, state)
        return OverTime(self.policy_step(*rows.arguments, **rows.keywords)[0], data["weight"].shape[1]), rows.last_state

    def cloning_loss(self, policy: Distribution, action: Tensor) -> Tensor:
        """For `imitate`: how far the policy is from each row's demonstrated action."""
        return -policy.log_prob(action)

    def keeps_updating(self, logs: Logs) -> Tensor:
        """From an update's logs, whether the rest of its cycle's updates should run."""
        return True

    def noise_correlation(self) -> float:
        """How much of one step's exploration noise carries into the next."""
        return 0.0

    def status_logs(self) -> dict[str, float]:
        """Logs that are read when an epoch ends, and not averaged over its updates. It is not traced."""
        return {}

    # What an algorithm calls.

    @property
    def action_layout(self) -> Actions:
        """How the agent holds actions.

        It has `space`; `discrete`; `single`, true for a Discrete; `sizes`, the choices of each factor; `width`, their
        sum or a Box's dimensions; `shape`, of one action in `data`; and `bounded`, for each dimension. With
        `choose_from`, `legal(observation, action_mask, keras.ops)` is the mask that also leaves out a set's padding.
        """
        return self._spec.actions

    @property
    def has_small_networks(self) -> bool:
        """Whether they are the default dense layers, which stand a higher rate than a CNN or a user's own may."""
        is_default = self.hidden_units is None or max(self.hidden_units, default=0) <= max(self.default_hidden_units)
        is_users = any(model is not None for model in self._given.models.values())
        return is_default and self._factory.has_coded_inputs and not (is_users or self._factory.has_encoder)

    def minimize(
        self,
        optimizer: keras.Optimizer,
        variables: Sequence[keras.Variable],
        loss_fn: Callable[[], Nest],
        *,
        has_aux: bool = False,
        when: Tensor | None = None,
    ) -> Nest:
        """Takes one optimizer step on `loss_fn()`, plus its networks' regularisers and `add_loss`, and returns that.

        Args:
            has_aux: `loss_fn` returns `(loss, aux)`, and so does this. JAX allows no other way out of it.
            when: A scalar condition. Where it is false, nothing changes and all results are 0.
        """
        self._refuse_guesses()
        with explaining_float_types(variables):
            return minimize(optimizer, variables, loss_fn, has_aux, when, self._learner.variables(), self.layers)

    def make_network(
        self,
        width: int | Sequence[int],
        *,
        activation: str | None = None,
        takes_action: bool = False,
        share_encoder: bool = True,
        for_each_item: bool = False,
        name: str | None = None,
    ) -> keras.Model:
        """A default network with `width` outputs, which follows `encoder`, `hidden_units` and `seed`.

        Call it in `build_networks`.

        Args:
            width: A list gives a head for each, on the same hidden layers.
            takes_action: Makes it map `[observation, action]` for a Box.
            share_encoder: False gives it an encoder of its own: a new CNN, or a copy of your `encoder` with the
                trainable weights shuffled.
            for_each_item: Makes the first head `[batch, slots, width]`, for the items of `choose_from`.
        """
        widths = list(width) if isinstance(width, Sequence) else [width]
        if for_each_item:
            if takes_action or activation or not share_encoder or not self.action_layout.among:
                raise ValueError("`for_each_item` needs `choose_from`, and goes only with `width` and `name`.")
            return self._factory.item_model(name, widths)
        action_width = self.action_layout.width if takes_action else 0
        return self._factory.model(name, widths, activation, action_width=action_width, share_encoder=share_encoder)

    def accept_network(self, name: str, network: keras.Model | None, *, takes_action: bool = False) -> None:
        """In a constructor, makes a user's model, or None, the attribute `name`, and has its inputs read."""
        self._given.add(name, network, takes_action)
        super().__setattr__(name, network)

    def probe_network(self, name: str) -> Nest:
        """In `build_networks`, calls the user's model of this name on a batch of two, and returns its outputs."""
        return self._given.probe(name, getattr(self, name))

    def output_range(self, name: str, output: int = 0) -> Range:
        """The values that an output of the user's model of this name can take. Files hold what was read.

        The result has the arrays `low` and `high`, and `to_unit` and `from_unit`, which map to and from [-1, 1].
        """
        return self._given.output_range(name, getattr(self, name), output)

    def call_network(
        self, network: keras.Model, observation: Nest, action: Tensor | None = None, *, training: bool = False
    ) -> Nest:
        """Calls a network, a target or a twin with inputs in the order and shape that it declares. Gives float32."""
        return self._given.call(network, observation, action, training)

    def encode(self, observations: Nest) -> Nest:
        """What the networks take, from raw observations with any leading axes."""
        spec = self._spec
        pairs = zip(spec.leaves, spec.observations.flatten(observations))
        return self._coder.encode([ops.cast(ops.convert_to_tensor(value), leaf.dtype.name) for leaf, value in pairs])

    def value_loss(
        self, targets: Tensor, predictions: Tensor, weight: Tensor, default: Callable[[Tensor], Tensor] = ops.square
    ) -> Tensor:
        """The mean of `compile`'s loss, or else of `default(errors)`. It updates `compile`'s metrics too."""
        return self._learner.value_loss(targets, predictions, weight, default)

    # Behind those.

    def _as_members(self) -> Members:
        return Members({ALONE: AgentMember(self)}, {}, self._clock)

    def _own_loop_parts(self) -> Parts:
        if getattr(self, "learns_from_unrolls", False):
            raise ValueError("IMPALA collects its own steps. In a loop of your own, use A2C or PPO.")
        if self._has_central_critic():
            raise ValueError("A central critic reads the game itself. Train it with `fit`.")
        return self._built_parts()

    def _query(self, name: str) -> Query:
        """The policy's "value" or its "probabilities", if it has that."""
        if name == "value" and self._has_central_critic():
            raise ValueError("With `central_critic`, a value depends on the whole game, and not on one observation.")
        policy = self._built_parts().policy
        if name == "probabilities" and not self.action_layout.sizes:
            raise ValueError(f"Only discrete actions have probabilities. Received: {self.action_space}. Use `act`.")
        return policy.value if name == "value" else policy.probabilities

    def _ask(self, query: Query, observation: Nest, mask: object) -> np.ndarray:
        with self._compiler.lock:
            self._learner.follow_layer_numbers()
            return self._predictor.ask(query, observation, mask)

    # What Keras calls.

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._learner.metrics + super().metrics


def without_none(**options: Nest) -> dict[str, Nest]:
    """A hook gets a mask or a state only if there is one, so an algorithm without them need not take them."""
    return {name: value for name, value in options.items() if value is not None}


def takes(hook: Callable[..., object], name: str) -> bool:
    parameters = inspect.signature(hook).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
