"""`Agent`: the Keras front of every algorithm. It holds the layers and the settings, and its parts do the work."""

import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import gymnasium
import keras
import numpy as np
from keras import ops

from kerasrl import _checks, backend
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.acting.policy import Policy, PolicyHooks, Query
from kerasrl.acting.queries import Queries
from kerasrl.acting.streams import Streams
from kerasrl.agents import assignments, presets, settings
from kerasrl.agents.assignments import Assignments
from kerasrl.agents.config import Config
from kerasrl.agents.normalizing import Normalizers
from kerasrl.agents.presets import Presets
from kerasrl.agents.saveable import Saveable
from kerasrl.agents.settings import AgentType, Setting, takes_every_setting
from kerasrl.backend import private
from kerasrl.backend.private_layers import replace_layers
from kerasrl.envs.access import Access
from kerasrl.experience.past import PastSelves
from kerasrl.experience.replay import ReplayBuffer
from kerasrl.experience.segment import StepSpec
from kerasrl.fitting import evaluation
from kerasrl.fitting.collecting import collect
from kerasrl.fitting.fit import Request, Trainee, fit
from kerasrl.fitting.imitate import Lesson, imitate
from kerasrl.fitting.parts import ALONE, Builder, Cast, Member, Parts
from kerasrl.learning.clock import Clock
from kerasrl.learning.cloning import Cloner, CloningHooks
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.learner import Learner, LearnerHooks, explaining_float_types
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory
from kerasrl.learning.minibatches import SEQUENCE_LENGTH
from kerasrl.learning.minimize import minimize
from kerasrl.learning.optimizers import Plan
from kerasrl.learning.rehearsal import Rehearsal
from kerasrl.learning.scaling import Scaling
from kerasrl.networks.defaults import NetworkFactory, Shape
from kerasrl.networks.given import GivenNetworks
from kerasrl.networks.layers import all_layers
from kerasrl.networks.normalizers import ObservationCoder, RewardScaler
from kerasrl.networks.outputs import Range
from kerasrl.networks.states import StateLayout
from kerasrl.ops import Distribution
from kerasrl.spaces.actions import Actions
from kerasrl.spaces.config import as_gymnasium, from_config, to_config
from kerasrl.spaces.extras import CENTRAL, NEXT_CENTRAL, Extras, check_extras
from kerasrl.spaces.spec import Spec


class Agent(Saveable, metaclass=AgentType):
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
    """The widths for `hidden_units=None`: (256, 256) in DQN, DDPG, TD3 and SAC, and otherwise (64, 64)."""
    presets = Presets()
    # What the two families set.
    _DEFAULT_NUM_ENVS = 1
    _ON_POLICY = False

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
        self.seed_generator = keras.random.SeedGenerator(self._clock.keras_seed)
        self.accept_network("encoder", encoder)

    @classmethod
    def from_preset(cls, name: str, /, **overrides: object) -> Self:
        """A compiled agent with tuned settings. `presets` is a dict of them all, by name.

        Args:
            name: "fast" gets the best score for each minute, where steps are cheap. "frugal" gets the best for each
                step, where they are costly. An environment's id has settings for that environment.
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

    def fit(
        self,
        env: object,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        num_envs: int | None = None,
        workers: int = 0,
        max_episode_steps: int | None = None,
        validation_env: object = None,
        validation_episodes: int = 10,
        validation_freq: int | Sequence[int] = 1,
        info_keys: Sequence[str] | Mapping[str, str] = (),
        callbacks: object = None,
        initial_epoch: int = 0,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains on an environment. A further call goes on from where this one ends, with new episodes.

        Args:
            env: A Gymnasium id, `Env` or `VectorEnv`, any object with `reset` and `step`, a PettingZoo
                game, or a function that makes one. None learns from the replay alone, and then steps
                count updates.
            steps: This call's environment steps, summed over environments.
            epochs: By default 10. Any two of `steps`, `epochs` and `steps_per_epoch` fix the third.
            steps_per_epoch: By default 10,000, if `steps` is not given.
            num_envs: Copies to make of an id or a function. By default 1 off-policy and 8 on-policy, and at least
                `workers`.
            workers: Processes to spread those copies over. With 0 they run in this one.
            max_episode_steps: Truncates longer episodes, in validation too.
            validation_env: Like `env`. The policy is scored on it without exploring. A dict of several, by name,
                logs `val_<name>_<key>`.
            validation_episodes: Episodes in each validation, with the same seeds each time.
            validation_freq: Validates every so many epochs, or after the listed ones, counted from 1.
            info_keys: Entries of an episode's last `info` to log. Or a dict that says of each whether an episode's
                figure is its "last", "sum", "mean" or "max". "a.b" reads `info["a"]["b"]`.
            callbacks: Keras callbacks. They may also define `on_episode_end` and `on_env_step`.
            initial_epoch: Epochs to skip, which count as spent.
            verbose: 0 is silent, 1 is a bar, and 2 is a line for each epoch. "auto" is 1 in a terminal
                or a notebook, and otherwise 2.
        """
        if not self.compiled:
            raise ValueError(
                "Call `agent.compile()` before `fit`. With no arguments it takes the agent's tuned optimizer."
            )
        request = Request(
            env=env,
            steps=steps,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            num_envs=num_envs,
            workers=workers,
            max_episode_steps=max_episode_steps,
            validation_env=validation_env,
            validation_episodes=validation_episodes,
            validation_freq=validation_freq,
            info_keys=info_keys,
            callbacks=callbacks,
            initial_epoch=initial_epoch,
            verbose=verbose,
        )
        with self._learner.one_fit():
            return fit(
                self, Trainee(self._cast(), self._parts, self._checkpoints, self.status_logs, self._access), request
            )

    def imitate(
        self,
        demonstrations: object,
        epochs: int = 10,
        validation_split: float = 0.0,
        callbacks: object = None,
        *,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        rehearsal_updates: int = 10_000,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains the policy to take demonstrated actions, and adapts the normaliser to their observations.

        Args:
            demonstrations: A Minari dataset, or a dict of raw arrays with a row for each step: `observation`,
                `action`, and any `action_mask`. A recurrent agent needs `terminated` or `truncated` too.
            epochs: Passes over them.
            validation_split: The share of the last rows that only measure `val_loss`.
            callbacks: Keras callbacks, other than `BackupAndRestore`.
            batch_size: Steps in an update.
            learning_rate: Of an Adam of its own, which callbacks find as `agent.optimizer`.
            rehearsal_updates: For so many updates from here, training also goes on cloning, ever more weakly.
        """
        lesson = Lesson(
            demonstrations, epochs, validation_split, callbacks, batch_size, learning_rate, rehearsal_updates, verbose
        )
        with self._learner.one_fit():
            self._build_for_dataset(demonstrations)
            self._refuse_guesses()
            return imitate(self, self._built_parts(), self._checkpoints, lesson)

    def evaluate(
        self,
        env: object,
        episodes: int = 10,
        *,
        deterministic: bool = True,
        num_envs: int | None = None,
        workers: int = 0,
        max_episode_steps: int | None = None,
        info_keys: Sequence[str] | Mapping[str, str] = (),
        return_episodes: bool = False,
        seed: int | None = None,
        callbacks: object = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Plays whole episodes without learning. The arguments that `fit` has too mean the same here.

        Args:
            deterministic: False explores as training now would.
            num_envs: Copies of an id or a function to play side by side. By default 1, or one for each worker.
            seed: Episode `i` has the seed `seed + i`, unless you bring a vector or a `TensorEnv`. None draws one.

        Returns:
            The means `episode_return`, `episode_length`, `reward_per_step` and each of `info_keys`, and
            `episode_return_std`. With `return_episodes`, also the lists `episode_returns` and
            `episode_lengths`.
        """
        trial = evaluation.Trial(env, episodes, deterministic, seed, max_episode_steps, num_envs, workers)
        return evaluation.evaluate(self, self._cast(), trial, info_keys, return_episodes, callbacks, verbose)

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
        trial = evaluation.Trial(env, episodes, deterministic, seed, max_episode_steps, num_envs, workers)
        return collect(self._cast(), trial, info_keys, list(self.extras or ()))

    def act(self, observation: Nest, *, deterministic: bool = True, action_mask: object = None) -> Nest:
        """One action for one observation. `deterministic=False` explores as training now would."""
        learner = (self._parts or self._built_parts()).learner
        with learner.compiler.lock:
            learner.follow_layer_numbers()
            return self._queries.act(observation, action_mask, deterministic)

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
        if extras and not self.extras:
            raise ValueError("This agent stores no `extras`. Declare them in its constructor, with their spaces.")
        columns = {**(extras or {}), "observation": observation, "action": action, "reward": reward}
        columns |= {"next_observation": next_observation, "terminated": terminated, "truncated": truncated}
        columns |= {"action_mask": action_mask, "next_action_mask": next_action_mask}
        with self._compiler.lock:
            step = self._streams.step(columns, stream)
            parts.adopt_masks(step.rows.frame.masked)
            parts.memory.observe(step)

    def update(self) -> dict[str, float]:
        """Runs the updates that observed steps have made due. Returns their mean logs, or `{}` if none was."""
        if not self.compiled:
            raise ValueError("Call `agent.compile()` before `update`.")
        parts = self._own_loop_parts()
        with self._compiler.lock:
            if not parts.memory.has_updates_due():
                return {}
            with self._learner.training():
                report = parts.memory.update()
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
                self._queries.reset()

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
            choice = self._queries.predict(observations, action_mask, state, batch_size)
        return choice.action if choice.state is None else (choice.action, choice.state)

    def call(self, observations: Nest, action_mask: Tensor | None = None, state: Tensor | None = None) -> Nest:
        """`predict` on tensors."""
        with self._compiler.lock:
            action, next_state = self._queries.serve(observations, action_mask, state, None)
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
        """The distribution over actions, and the next state. The default calls `policy`."""
        return self.policy(observation, **without_none(action_mask=action_mask)), state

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
        sum or a Box's dimensions; `shape`, of one action in `data`; and `bounded`, for each dimension.
        """
        return self._interface.actions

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
        name: str | None = None,
    ) -> keras.Model:
        """A default network with `width` outputs, which follows `encoder`, `hidden_units` and `seed`.

        Call it in `build_networks`.

        Args:
            width: A list gives a head for each, on the same hidden layers.
            takes_action: Makes it map `[observation, action]` for a Box.
            share_encoder: False gives it an encoder of its own: a new CNN, or a copy of your `encoder` with the
                trainable weights shuffled.
        """
        widths = list(width) if isinstance(width, Sequence) else [width]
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
        interface = self._interface
        pairs = zip(interface.leaves, interface.observations.flatten(observations))
        return self._coder.encode([ops.cast(ops.convert_to_tensor(value), leaf.dtype.name) for leaf, value in pairs])

    def value_loss(
        self, targets: Tensor, predictions: Tensor, weight: Tensor, default: Callable[[Tensor], Tensor] = ops.square
    ) -> Tensor:
        """The mean of `compile`'s loss, or else of `default(errors)`. It updates `compile`'s metrics too."""
        return self._learner.value_loss(targets, predictions, weight, default)

    # What the two families override.

    def _make_memory(self, policy: Policy, states: StateLayout, scaling: Scaling, masking: Masking) -> Memory:
        raise TypeError(f"{type(self).__name__} must subclass `OffPolicyAgent` or `OnPolicyAgent`.")

    def _refuse_guesses(self) -> None:
        self._given.refuse_guesses()

    def _replay(self) -> ReplayBuffer | None:
        return None

    def _actor_timeout(self) -> Callable[[], float] | None:
        return None

    def _has_central_critic(self) -> bool:
        return False

    def _build_recurrence(self) -> None:
        """Makes what comes before the algorithm's own networks."""

    def _sequence_length(self) -> int:
        return SEQUENCE_LENGTH

    # Making the parts.

    def _make_first_parts(self, seed: int) -> None:
        """Those that need no spaces."""
        self._compiler = Compiler(functools.partial(all_layers, self))
        self._clock = Clock(seed, functools.partial(settings.schedules, type(self), vars(self)))
        self._assignments = Assignments(vars(self), functools.partial(setattr, self))
        self._given, self._access = GivenNetworks(), Access()
        hooks = LearnerHooks(
            # Looked up in each trace, since a user may assign another to the instance.
            train_step=lambda data: self.train_step(data),
            keeps_updating=self.keeps_updating,
            default_optimizers=self.default_optimizers,
            variables=lambda: self.variables,
            metrics=lambda: self.metrics,
        )
        self._learner = Learner(hooks, self._clock, self._compiler)
        self._checkpoints = self._make_checkpoints()
        self._parts: Parts | None = None
        # The two settings as they were given, once the attributes hold what they came to.
        self._asked_normalizers: Normalizers | None = None

    def _finish_construction(
        self, args: tuple[object, ...], kwargs: dict[str, object], assigned: Mapping[str, object] | None = None
    ) -> None:
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        self._assignments.arguments, self._assignments.recording = dict(zip(names, args)) | kwargs, True
        for name, value in (assigned or {}).items():
            setattr(self, name, value)
        # A central critic has to see a game first.
        if self.observation_space is not None and self.action_space is not None and not self._has_central_critic():
            self._build_for(Spec(self.observation_space, self.action_space), "the constructor")

    def _cast(self) -> Cast:
        return Cast({ALONE: self._as_member(lambda: True)}, {}, self._clock)

    def _as_member(self, is_learning: Callable[[], bool]) -> Member:
        builder = Builder(lambda: (self.observation_space, self.action_space), self._build_for)
        central = self._has_central_critic()
        return Member(
            builder, self._parts is not None, is_learning, central, self._DEFAULT_NUM_ENVS, self._actor_timeout()
        )

    def _build_for(self, theirs: Spec, source: str) -> Parts:
        """Builds the agent for these spaces, or checks that it was built for them."""
        backend.require_usual_settings()
        with self._compiler.lock:
            if self._parts is not None:
                self._interface.require_match(theirs, source)
                self._learner.follow_layer_numbers()
                return self._parts
            ours = Spec(
                theirs.observations.space if self.observation_space is None else self.observation_space,
                theirs.actions.space if self.action_space is None else self.action_space,
                theirs.central if self._has_central_critic() else None,
            )
            ours.require_match(theirs, source)
            if self._has_central_critic() and ours.central is None:
                raise ValueError(
                    f"An agent with `central_critic` is built for a PettingZoo game, and not for {source}."
                )
            self.check_actions(ours.actions)
            if self.use_action_mask is True and not ours.actions.sizes:
                raise ValueError(f"`use_action_mask` applies to discrete actions. Received: {ours.actions.space}.")
            with self._unbuilt_on_failure():
                self._assignments.recording = False
                self._build_layers(ours)
                parts = self._make_last_parts()
                self._learner.watch_layer_numbers()
                if self.compiled:
                    self._learner.build_optimizers()
                self._assignments.recording = True
            return parts

    def _build_for_dataset(self, data: Any) -> None:
        """A Minari dataset declares its spaces."""
        if hasattr(data, "iterate_episodes"):
            names = ("observation_space", "action_space")
            self._build_for(Spec(*(as_gymnasium(name, getattr(data, name)) for name in names)), "the dataset")

    def _build_layers(self, interface: Spec) -> None:
        """Keras names a file's groups by the order of these, so that order is part of the format."""
        central = {} if interface.central is None else dict.fromkeys((CENTRAL, NEXT_CENTRAL), interface.central)
        self._interface, self._extras = interface, Extras({**(self.extras or {}), **central})
        self.observation_space, self.action_space = interface.observations.space, interface.actions.space
        with self._compiler.devices.scope():
            codings = self._given.wire(interface, self.scale_images)
            chosen = asked = self._normalizers()
            left = [name for name, value in asked._asdict().items() if value == "auto"]
            self._given.auto_settings = (self._given.saved or {}).get("auto_settings", left)
            if self._asked_normalizers is None:
                # Any layer so far is the user's.
                keeps_inputs = any(layer is not self.activation for layer in self.layers)
                chosen = asked.resolved(interface.leaves, codings, keeps_inputs, self.needs_reward_units)
                self._asked_normalizers = asked
            self._coder = ObservationCoder(interface.observations, codings, chosen.normalize_observations)
            self._reward_scaler = RewardScaler() if chosen.normalize_rewards else None
            with self._given.building(self._coder):
                self.build(None)
            if asked.normalize_observations == "auto" and not self._factory.has_coded_inputs:
                # A subclass made all of its networks itself.
                chosen = chosen._replace(normalize_observations=False)
                self._coder.set_normalizing(False)
            vars(self).update(chosen._asdict())

    def _normalizers(self) -> Normalizers:
        return Normalizers(self.normalize_observations, self.normalize_rewards)

    def _adopt_normalizers(self, observations: bool | str, rewards: bool) -> None:
        """Before a file is loaded: settings that were left open take the file's."""
        before = self._normalizers()
        self._asked_normalizers = asked = self._asked_normalizers or before
        chosen = asked.for_file(Normalizers(observations, rewards))
        vars(self).update(chosen._asdict())
        if self._parts is not None and chosen != before:
            with self._compiler.devices.scope():
                if chosen.normalize_observations != before.normalize_observations:
                    self._coder.set_normalizing(chosen.normalize_observations)
                self._set_reward_scaler((self._reward_scaler or RewardScaler()) if chosen.normalize_rewards else None)

    @contextlib.contextmanager
    def _normalizers_kept_on_failure(self) -> Iterator[None]:
        if self._parts is None:
            yield
            return
        before, moments, scaler = self._normalizers(), list(self._coder.moments), self._reward_scaler
        try:
            yield
        except BaseException:
            if self._normalizers() != before:
                vars(self).update(before._asdict())
                self._coder.set_normalizing(before.normalize_observations, moments)
                self._set_reward_scaler(scaler)
            raise

    def _set_reward_scaler(self, scaler: RewardScaler | None) -> None:
        replace_layers(self, "_reward_scaler", scaler, private.inner_layers(self).index(self._coder) + 1)
        self._built_parts().scaling.scaler = scaler
        self._compiler.forget()

    def _make_last_parts(self) -> Parts:
        states = StateLayout(self.initial_state(1))
        spec = StepSpec(self._interface, self._extras, states.size)
        scaling, masking = (
            Scaling(self._coder, self._reward_scaler),
            Masking(spec.interface, lambda: self.use_action_mask),
        )
        hooks = PolicyHooks(
            step=self.policy_step,
            value=self._value_of_state,
            initial_state=self.initial_state,
            noise_correlation=self.noise_correlation,
            is_warming_up=lambda: memory.is_warming_up(),
            variables=lambda: self.variables,
            weights=lambda: self.weights,
        )
        clips = not (self._ON_POLICY or spec.interface.actions.discrete)
        policy = Policy(hooks, spec, states, scaling, self._clock, self._compiler, clips)
        cloning = CloningHooks(
            self.policy_step, self.cloning_loss, self.initial_state, hooks.weights, self._sequence_length
        )
        make_cloner = functools.partial(Cloner, cloning, self._learner, scaling, states)
        rehearsal = self._learner.rehearsal = Rehearsal(make_cloner, spec.interface, self._clock)
        memory: Memory = self._make_memory(policy, states, scaling, masking)
        self._queries = Queries(policy, masking, self._clock.user_rng)
        self._streams = Streams(policy, masking, self._queries if self._ON_POLICY else None)
        past = PastSelves(lambda: [np.array(weight) for weight in self.get_weights()])
        self._parts = Parts(self._clock, policy, self._learner, memory, scaling, masking, past, rehearsal)
        return self._parts

    @contextlib.contextmanager
    def _unbuilt_on_failure(self) -> Iterator[None]:
        """If the block builds the agent and then fails, the agent is as it was before."""
        if self._parts is not None:
            yield
            return
        undo, targets, learner = private.undo_changes(self), copy.copy(self._learner.targets), self._learner
        try:
            yield
        except BaseException:
            undo()
            learner.targets, learner.optimizers = targets, None
            self._given.saved, self._assignments.recording = None, True
            self._compiler.forget()
            if (replay := self._replay()) is not None:
                replay.store = None
            raise

    def _built_parts(self) -> Parts:
        if self._parts is None and self._has_central_critic():
            raise ValueError("An agent with `central_critic` is built by its first game. Call `fit` first.")
        if self._parts is None:
            raise ValueError(
                "The agent does not know its spaces yet. Call `fit` first, or pass `observation_space` and "
                "`action_space` to the constructor."
            )
        return self._parts

    def _own_loop_parts(self) -> Parts:
        if self._actor_timeout() is not None:
            raise ValueError("IMPALA collects its own steps. In a loop of your own, use A2C or PPO.")
        if self._has_central_critic():
            raise ValueError("A central critic reads the game itself. Train it with `fit`.")
        return self._built_parts()

    def _value_of_state(self, observation: Nest, state: Nest, mask: Tensor | None) -> Tensor:
        """`state_value`, which gets a recurrent state if it has a parameter for one."""
        parameters = inspect.signature(self.state_value).parameters
        takes_state = "state" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return self.state_value(observation, **without_none(action_mask=mask, state=state if takes_state else None))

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
            return self._queries.ask(query, observation, mask)

    # Attributes. An assignment takes effect, or is refused.

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if "_clock" in own and own["_clock"].moment is not None:
            own["_compiler"].constants.add(name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        # Optimizers are not plain attributes, so that Keras's saving leaves them to ours, which checks them.
        if name.endswith("optimizer") and "_learner" in vars(self):
            found = self._learner.find_optimizer(name)
            if found is not None or name == "optimizer":
                return found
        # Not a property, so that a subclass may have an `envs` of its own.
        if name == "envs" and "_access" in vars(self):
            return self._access.envs
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: object) -> None:
        own = vars(self)
        if "_assignments" not in own or not self._assignments.recording:
            super().__setattr__(name, value)
        elif name in ("jit_compile", "trainable"):
            # TensorFlow skips an assignment of what a property reads now, which for these two is not idle.
            object.__setattr__(self, name, value)
            # Now, or a critic that is thawed next would seem never to have been frozen.
            self._learner.targets.follow_freezing()
        elif name.startswith("_"):
            self._assign_constant(name, value)
        elif name.endswith("optimizer") and name not in own and self._takes_optimizer(name):
            self._learner.replace_optimizer(name, value, self.compiled)
        elif name in self._given.models or isinstance(own.get(name), keras.Layer):
            self._replace_network(name, value)
        elif name in assignments.KERAS_NAMES or isinstance(getattr(type(self), name, None), Setting):
            super().__setattr__(name, value)
        else:
            exists = name in own or hasattr(type(self), name)
            assignments.refuse_if_idle(name, value, own.get(name), exists)
            self._assign_constant(name, value)
            if exists and self._clock.moment is None and assignments.is_plain(value):
                self._assignments.note(name, shapes_networks=not self.built)

    def _takes_optimizer(self, name: str) -> bool:
        return name in assignments.OPTIMIZER_NAMES or self._learner.find_optimizer(name) is not None

    def _replace_network(self, name: str, network: keras.Model | None) -> None:
        if network is getattr(self, name):
            return
        if self.built:
            raise ValueError(
                f"`{name}` cannot be replaced once the agent is built. Copy the weights, as in "
                f"`agent.{name}.set_weights(model.get_weights())`, or make a new agent."
            )
        if name in self._given.models:
            self.accept_network(name, network)
            self._assignments.note(name, shapes_networks=True)
        else:
            super().__setattr__(name, network)

    def _assign_constant(self, name: str, value: object) -> None:
        """An attribute that a subclass or a callback made up. Compiled code may hold its old value."""
        before = vars(self).get(name)
        super().__setattr__(name, value)
        is_held = name in self._compiler.constants and self._clock.moment is None
        if is_held and not assignments.is_unchanged(before, value):
            self._compiler.forget()

    @property
    def jit_compile(self) -> bool | str:
        return bool(self._compiler.jit())

    @jit_compile.setter
    def jit_compile(self, value: bool | str) -> None:
        if (value := _checks.one_of("auto", False, True)("jit_compile", value)) != self._compiler.jit_compile:
            self._compiler.jit_compile = value
            self._compiler.forget()

    @property
    def run_eagerly(self) -> bool:
        return self._compiler.run_eagerly

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        if (value := _checks.flag("run_eagerly", value)) != self._compiler.run_eagerly:
            self._compiler.run_eagerly = value
            self._compiler.forget()

    # What Keras calls.

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._learner.metrics + super().metrics

    def build(self, input_shape: object) -> None:
        if "_interface" not in vars(self):
            self._built_parts()
        encoder = self._given.models["encoder"]
        if encoder is not None:
            self.probe_network("encoder")
        centered = "normalize_observations" in self.auto_settings and bool(self._coder.moments)
        shape = Shape(
            self.hidden_units,
            self.default_hidden_units,
            self.activation,
            self._ON_POLICY,
            centered and not self._ON_POLICY,
        )
        self._factory = NetworkFactory(self._coder, encoder, self._given.arguments, shape, self._clock.network_rng())
        self._build_recurrence()
        self.build_networks()
        self.encoder = self._factory.encoder

    def get_config(self) -> dict[str, Any]:
        own, record = vars(self), self._assignments
        if getattr(type(self).__init__, "takes_every_setting", False):
            arguments = {name: own[name] for name in settings.settings_of(type(self))}
            arguments |= {**self._given.models, "seed": self.seed, "name": self.name}
        else:
            # What a subclass's own constructor passes up is its business, and must not be passed twice.
            arguments = record.arguments
        assigned = record.assigned() | {name: own[name] for name in record.before_build if name in own}
        if self.built and arguments is record.arguments:
            assigned |= self._normalizers()._asdict()
        return Config(arguments, assigned, self._given.readings() if self.built else None).to_dict()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        return cls._from_saved(config, custom_objects)

    @classmethod
    def _from_saved(cls, config: Mapping[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        arguments, assigned, readings = Config.from_dict(config, custom_objects)
        # Not `cls(...)`, which would build the agent before it has the readings.
        agent: Self = type.__call__(cls, **arguments)
        agent._given.saved = readings
        if readings is not None or config.get("format_version", 3) < 3:
            # Before format 3, what a subclass's constructor left out was off.
            held = [assigned.get(name, getattr(agent, name)) for name in Normalizers._fields]
            agent._adopt_normalizers(*(False if value == "auto" else value for value in held))
        agent._finish_construction((), arguments, assigned)
        return agent

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        return {"spaces": [to_config(space) for space in self._interface.all_spaces]}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._build_for(Spec(*map(from_config, config["spaces"])), "the file")

    def get_compile_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(self._learner.compile_arguments()) if self.compiled else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))


def without_none(**options: Nest) -> dict[str, Nest]:
    """A hook gets a mask or a state only if there is one, so an algorithm without them need not take them."""
    return {name: value for name, value in options.items() if value is not None}
