"""`Agent`: the Keras face of every algorithm."""

import os
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kerasrl import _checks
from kerasrl.agents import settings
from kerasrl.agents.algorithm import Algorithm
from kerasrl.envs import spaces
from kerasrl.envs.interface import Interface
from kerasrl.saving import checkpoint, sharing, state
from kerasrl.saving.export import export
from kerasrl.training import acting, evaluation, queries
from kerasrl.training.fit import fit
from kerasrl.training.optimizers import as_optimizer
from kerasrl.training.streams import Streams


class Agent(Algorithm):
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
        hidden_units: The widths of the default networks' hidden layers. After an encoder or a CNN there
            are none unless you ask.
        activation: Their activation.
        normalize_observations: Standardises Box observations, other than images, by running statistics.
        normalize_rewards: Scales rewards so that values are near 1. Logs stay in the environment's units.
        use_action_mask: "auto" uses masks if the environment gives them, True insists, False ignores them.
        seed: Covers default networks, environments, exploration and sampling. None follows
            `keras.utils.set_random_seed`.
        name: The model's name.
    """

    def compile(
        self,
        optimizer: Any = None,
        *,
        actor_optimizer: Any = None,
        critic_optimizer: Any = None,
        loss: Any = None,
        metrics: Sequence[Any] | None = None,
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
        **other_optimizers: Any,
    ) -> None:
        """Prepares for training. With no arguments, the agent takes its tuned optimizers.

        Args:
            optimizer: For all variables. An agent that needs several optimizers clones it.
            actor_optimizer: For the actor alone.
            critic_optimizer: For the critic alone.
            loss: Compares value predictions with their targets, in place of the agent's own.
            metrics: Likewise, for the logs.
            jit_compile: Whether to use XLA. "auto" does, except for the gradients of convolutions on a CPU.
            run_eagerly: Compiles nothing, so that a breakpoint in `train_step` works.
            **other_optimizers: Any other name from `default_optimizers`, such as SAC's `entropy_optimizer`.
        """
        if unknown := [name for name in other_optimizers if not name.endswith("_optimizer")]:
            raise TypeError(f"An agent's `compile` has no argument {', '.join(unknown)}.")
        named = {"optimizer": optimizer, "actor_optimizer": actor_optimizer, "critic_optimizer": critic_optimizer}
        jit_compile = _checks.one_of("auto", False, True)("jit_compile", jit_compile)
        run_eagerly = _checks.flag("run_eagerly", run_eagerly)
        listed = [] if metrics is None else keras.tree.flatten(metrics)
        runtime = self._runtime
        with runtime.devices.scope():
            given = {name: as_optimizer(name, o) for name, o in (named | other_optimizers).items() if o is not None}
            made = list(map(_as_metric, listed))
        runtime.loss, runtime.metrics = None if loss is None else keras.losses.get(loss), made
        runtime.given_optimizers, runtime.jit_compile, self.run_eagerly = given, jit_compile, run_eagerly
        runtime.compile_options = {"loss": loss, "metrics": listed, "jit_compile": jit_compile}
        runtime.functions.clear()
        if self.built:
            self._build_optimizers()
        self.compiled, self.stop_training = True, False

    def fit(
        self,
        env: Any,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        num_envs: int | None = None,
        workers: int = 0,
        max_episode_steps: int | None = None,
        validation_env: Any = None,
        validation_episodes: int = 10,
        validation_freq: int | Sequence[int] = 1,
        info_keys: Sequence[str] = (),
        callbacks: Any = None,
        initial_epoch: int = 0,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains on an environment. A further call goes on from where this one ends, with new episodes.

        Args:
            env: A Gymnasium id, `Env` or `VectorEnv`, any object with `reset` and `step`, or a function
                that makes one. None learns from the replay alone, and then steps count updates.
            steps: This call's environment steps, summed over environments.
            epochs: By default 10. Any two of `steps`, `epochs` and `steps_per_epoch` fix the third.
            steps_per_epoch: By default 10,000, if `steps` is not given.
            num_envs: Copies to make of an id or a function. By default 1 off-policy and 8 on-policy.
            workers: Processes to spread those copies over. With 0 they run in this one.
            max_episode_steps: Truncates longer episodes, in validation too.
            validation_env: Like `env`. The policy is scored on it without exploring.
            validation_episodes: Episodes in each validation, with the same seeds each time.
            validation_freq: Validates every so many epochs, or after the listed ones.
            info_keys: Entries of an episode's last `info` to log.
            callbacks: Keras callbacks. They may also define `on_episode_end` and `on_env_step`.
            initial_epoch: Epochs to skip, which count as spent.
            verbose: 0 is silent, 1 is a bar, and 2 is a line for each epoch. "auto" is 1 in a terminal
                or a notebook, and otherwise 2.
        """
        return fit(
            self,
            env,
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

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        *,
        deterministic: bool = True,
        max_episode_steps: int | None = None,
        info_keys: Sequence[str] = (),
        return_episodes: bool = False,
        seed: int | None = None,
        callbacks: Any = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Plays whole episodes without learning. Episode `i` has the seed `seed + i`.

        Returns:
            The means `episode_return`, `episode_length`, `reward_per_step` and each of `info_keys`, and
            `episode_return_std`. With `return_episodes`, also the lists `episode_returns` and
            `episode_lengths`.
        """
        return evaluation.evaluate(
            self, env, episodes, deterministic, max_episode_steps, info_keys, return_episodes, seed, callbacks, verbose
        )

    def act(self, observation: Any, *, deterministic: bool = True, action_mask: Any = None) -> Any:
        """One action for one observation. `deterministic=False` explores as training now would."""
        self._require_built()
        return queries.act(self, observation, action_mask, deterministic)

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool = False,
        stream: Any = 0,
        *,
        action_mask: Any = None,
        next_action_mask: Any = None,
    ) -> None:
        """Takes one step from a loop of your own. It counts as a step of `fit` does. Then call `update`.

        Args:
            stream: Any key that tells concurrent episodes apart.
        """
        columns = {"observation": observation, "action": action, "reward": reward}
        columns |= {"next_observation": next_observation, "terminated": terminated, "truncated": truncated}
        self._streams().observe(columns | {"action_mask": action_mask, "next_action_mask": next_action_mask}, stream)

    def update(self) -> dict[str, float]:
        """Runs the updates that observed steps have made due. Returns their mean logs, or `{}` if none was."""
        if not self.compiled:
            raise ValueError("Call `agent.compile()` before `update`.")
        return self._streams().update()

    def reset_state(self) -> None:
        """Tells `act` that a new episode starts, which clears recurrent state and correlated noise."""
        self._runtime.explorer = None

    def predict(
        self,
        observations: Any,
        batch_size: int | None = None,
        verbose: Any = 0,
        *,
        action_mask: Any = None,
        state: Any = None,
    ) -> Any:
        """Deterministic actions for a batch. A recurrent agent returns `(actions, next_state)`."""
        self._require_built()
        return queries.predict(self, observations, action_mask, state, _checks.count("batch_size", batch_size or 1024))

    def call(self, observations: Any, action_mask: Any = None, state: Any = None) -> Any:
        """`predict` on tensors."""
        layout = self._interface.observations
        leaves = [ops.cast(value, leaf.dtype.name) for leaf, value in zip(layout.leaves, layout.flatten(observations))]
        if action_mask is None and self._state.masked and not self._mask_in_observation():
            raise ValueError("This agent was trained with action masks. Pass `action_mask=`.")
        if state is None and self._state_size:
            state = ops.zeros((ops.shape(leaves[0])[0], self._state_size))
        action, next_state = self._serve(leaves, action_mask, state, None)
        return action if next_state is None else (action, next_state)

    def value(self, observation: Any, *, action_mask: Any = None) -> float:
        """The expected discounted return from one observation, in the environment's reward units."""
        self._require_built()
        return float(queries.ask(self, "value", observation, action_mask))

    def action_values(self, observation: Any, *, action_mask: Any = None) -> np.ndarray:
        """The value of each action, in the environment's reward units. Illegal actions have `-inf`."""
        self._require_built()
        return queries.ask(self, "action_values", observation, action_mask)

    def action_probabilities(self, observation: Any, *, action_mask: Any = None) -> np.ndarray:
        """The probability of each discrete action while the agent explores."""
        self._require_built()
        if not self._interface.actions.discrete:
            raise ValueError(f"Only discrete actions have probabilities. Received: {self.action_space}. Use `act`.")
        return queries.ask(self, "probabilities", observation, action_mask)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self._require_built()
        super().summary(*args, **kwargs)

    def save(self, filepath: Any, overwrite: bool = True) -> None:
        """Writes a `.keras` file with all that training needs. A path with no suffix is exported instead."""
        path = self._runtime.locate(filepath)
        if path.endswith(".keras"):
            self._require_built()
            checkpoint.save(self, path, overwrite)
        elif os.path.splitext(path)[1]:
            raise ValueError(
                f"Expected a path that ends in .keras. Received: {path}. Use `save_weights` for a .weights.h5 "
                "file, and `export` for serving."
            )
        else:
            checkpoint.require_writable(self, path, overwrite)
            self.export(path)
            self._runtime.warn_once(f"Only the policy was written to {path}. To train on later, save {path}.keras.")

    def save_weights(self, filepath: Any, overwrite: bool = True) -> None:
        """Writes a `.weights.h5` file, which holds what `save` does but for the agent's config."""
        path = self._runtime.locate(filepath)
        if not path.endswith(".weights.h5"):
            raise ValueError(f"Expected a path that ends in .weights.h5. Received: {path}.")
        self._require_built()
        checkpoint.save(self, path, overwrite)

    def load_weights(self, filepath: Any, training_state: bool = True) -> None:
        """Reads a `.weights.h5` or `.keras` file. It builds and compiles an agent that is not yet.

        Args:
            filepath: A path or a URL.
            training_state: False reads the weights alone, and leaves optimizers, counters and replay.
        """
        checkpoint.load_weights(self, str(filepath), _checks.flag("training_state", training_state))

    def export(self, filepath: Any, format: str = "tf_saved_model") -> None:
        """Writes the policy alone: raw observations in, actions for the environment out.

        Args:
            filepath: A path or a URL.
            format: "tf_saved_model", "litert" or "onnx". Each needs only its own runtime.
        """
        self._require_built()
        export(self, str(filepath), format, self._serve)

    def _streams(self) -> Streams:
        self._require_built()
        if self._UNROLLS:
            raise ValueError("IMPALA collects its own steps. In a loop of your own, use A2C or PPO.")
        self._runtime.streams = self._runtime.streams or Streams(self)
        return self._runtime.streams

    def _serve(self, leaves: list[Any], mask: Any, state: Any, noise: Any) -> tuple[Any, Any]:
        """Actions for the environment, and the next state or None, from raw tensors."""
        actions = self._interface.actions
        if mask is None and self._mask_in_observation():
            mask = leaves[self._interface.mask_leaf or 0]
        frame = leaves if mask is None else [*leaves, ops.reshape(ops.cast(mask, "bool"), (-1, actions.width))]
        action, *next_state = acting.answer(self, "mode" if noise is None else "sample", frame, noise, state)
        return actions.decode(action, ops), next_state[0] if next_state else None

    # What Keras calls.

    def __getattr__(self, name: str) -> Any:
        # Optimizers are not plain attributes, so that Keras's saving leaves them to ours, which checks them.
        if name.endswith("optimizer") and "_runtime" in self.__dict__:
            built = self._runtime.optimizers
            if name == "optimizer" and (built is None or len(built.named) > 1 or name not in built.named):
                return built or self._runtime.given_optimizers.get(name)
            if built is not None and name in built.named:
                return built.named[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    @property
    def metrics(self) -> list[Any]:
        return self._runtime.metrics + super().metrics

    def get_config(self) -> dict[str, Any]:
        runtime = self._runtime
        config = dict(runtime.arguments)
        # What a subclass's own constructor passes up is its business, and must not be passed twice.
        if type(self).__init__.__module__.startswith("kerasrl.agents"):
            config = {name: self.__dict__[name] for name in settings.setting_names(type(self))}
            config |= {**runtime.given_networks, "seed": self.seed, "name": self.name}
        shared = sharing.find_shared_layers(config)
        config = {name: settings.serialize(name, value) for name, value in config.items()}
        return {**config, "shared_layers": shared, "format_version": state.FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        state.require_known_version(config.pop("format_version", state.FORMAT_VERSION))
        shared = config.pop("shared_layers", [])
        arguments = {name: settings.deserialize(name, value, custom_objects) for name, value in config.items()}
        return cls(**sharing.share_layers(arguments, shared))

    def get_build_config(self) -> dict[str, Any] | None:
        return {"spaces": [spaces.to_config(space) for space in self._spaces()]} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        self._meet(Interface(*map(spaces.from_config, config["spaces"])), "the file")

    def get_compile_config(self) -> dict[str, Any]:
        runtime = self._runtime
        if not self.compiled:
            return {}
        # The optimizers in use, so that a later release's defaults cannot change a saved agent.
        optimizers = runtime.optimizers.named if runtime.optimizers else runtime.given_optimizers
        options = {**optimizers, **runtime.compile_options, "run_eagerly": self.run_eagerly}
        return keras.saving.serialize_keras_object(options)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        state.write_state(self, store)

    def load_own_variables(self, store: Any) -> None:
        checkpoint.load_own_variables(self, store)

    def save_assets(self, folder: str) -> None:
        checkpoint.save_assets(self, folder)

    def load_assets(self, folder: str | None) -> None:
        checkpoint.load_assets(self, folder)


def _as_metric(identifier: Any) -> keras.Metric:
    """A metric under the name that Keras would log it by."""
    metric = keras.metrics.get(identifier)
    if not isinstance(metric, keras.Metric):
        metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", None))
    if isinstance(identifier, str):
        metric.name = identifier
    return metric
