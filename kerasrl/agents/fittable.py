"""`fit` and `evaluate`, which an agent and a team share."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kerasrl.agents.saveable import SaveableModel
from kerasrl.envs.access import Access
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting.evaluation import estimate, evaluate
from kerasrl.fitting.fit import FitOptions, open_fit
from kerasrl.fitting.logs import warn_of_breaches, with_costs
from kerasrl.fitting.parts import Members
from kerasrl.fitting.scoring import EvaluateOptions


class FittableModel(SaveableModel):
    _NOUN = "agent"
    _access: Access

    def fit(
        self,
        env: object,
        steps: int | None = None,
        *,
        minutes: float | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        num_envs: int | None = None,
        workers: int = 0,
        max_episode_steps: int | None = None,
        validation_env: object = None,
        validation_data: Dataset | None = None,
        validation_split: float = 0.0,
        validation_episodes: int = 10,
        validation_freq: int | Sequence[int] = 1,
        info_keys: Sequence[str] | Mapping[str, str] = (),
        callbacks: object = None,
        initial_epoch: int = 0,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains on an environment. A further call goes on from where this one ends, with new episodes.

        In a game, a step is one decision of any player that learns.

        Args:
            env: A Gymnasium id, `Env` or `VectorEnv`, any object with `reset` and `step`, a PettingZoo
                game, or a function that makes one. An off-policy agent also takes a `Dataset`, or None for its
                replay alone, and then steps count updates.
            steps: This call's environment steps, summed over environments.
            minutes: This call's time, with compiling and validation. With `steps` too, the first to run out ends it.
            epochs: By default 10. Any two of `steps`, `epochs` and `steps_per_epoch` fix the third.
            steps_per_epoch: By default 10,000, without `steps` or `minutes`. For a `Dataset` it follows the size.
            num_envs: Copies to make of an id or a function. By default 1 off-policy and 8 on-policy, and at least
                `workers`.
            workers: Processes to spread those copies over. With 0 they run in this one.
            max_episode_steps: Truncates longer episodes, in validation too.
            validation_env: Like `env`. The policy is scored on it without exploring. A dict of several, by name,
                logs `val_<name>_<key>`.
            validation_data: A `Dataset`, from which the policy's return is estimated as in `evaluate`.
            validation_split: The share of a `Dataset`'s episodes to hold out for that.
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
                f"Call `{self._NOUN}.compile()` before `fit`. With no arguments it takes tuned optimizers."
            )
        options = FitOptions(
            env=env,
            steps=steps,
            minutes=minutes,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            num_envs=num_envs,
            workers=workers,
            max_episode_steps=max_episode_steps,
            validation_env=validation_env,
            validation_data=validation_data,
            validation_split=validation_split,
            validation_episodes=validation_episodes,
            validation_freq=validation_freq,
            info_keys=with_costs(info_keys, self._as_members()),
            callbacks=callbacks,
            initial_epoch=initial_epoch,
            verbose=verbose,
        )
        with contextlib.ExitStack() as stack:
            for member in (members := self._as_members()).agents.values():
                stack.enter_context(member.learner.one_fit())
            opened = open_fit(self, members, options, self._checkpoints, self._access, self.status_logs)
            run, budget = stack.enter_context(opened)
            run.run(budget, options.initial_epoch, options.verbose)
        warn_of_breaches({name: member.parts for name, member in self._as_members().agents.items() if member.parts})
        return self.history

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
        confidence: float | None = None,
        callbacks: object = None,
        verbose: int | str = "auto",
    ) -> dict[str, Any]:
        """Plays whole episodes without learning. The arguments that `fit` has too mean the same here.

        Given a `Dataset`, it estimates what that would give. It refuses a policy that the logs do not cover.

        Args:
            confidence: For a `Dataset`: how often its intervals should hold the truth. By default 0.95.
            deterministic: False explores as training now would.
            num_envs: Copies of an id or a function to play side by side. By default 1, or one for each worker.
            seed: Episode `i` has the seed `seed + i`, unless you bring a vector or a `TensorEnv`. None draws one.

        Returns:
            The means `episode_return`, `episode_length`, `reward_per_step` and each of `info_keys`, and
            `episode_return_std`. With `return_episodes`, also the lists `episode_returns` and
            `episode_lengths`. For a `Dataset`: `episode_return` and its `gain` over `logged_return`, each with a
            `_low` and a `_high`, and `coverage`, the share of the policy's decisions that the logs support.
        """
        if isinstance(env, Dataset):
            if (
                episodes != 10
                or not deterministic
                or any([num_envs, workers, max_episode_steps, info_keys, return_episodes])
            ):
                raise ValueError("On a `Dataset`, `evaluate` takes only `confidence`, `callbacks` and `verbose`.")
            return estimate(
                self, self._as_members(), env, 0.95 if confidence is None else confidence, callbacks, verbose
            )
        if confidence is not None:
            raise ValueError("`confidence` applies to a `Dataset`. For an environment, pass `return_episodes=True`.")
        options = EvaluateOptions(env, episodes, deterministic, seed, max_episode_steps, num_envs, workers)
        info_keys = with_costs(info_keys, self._as_members())
        return evaluate(self, self._as_members(), options, info_keys, return_episodes, callbacks, verbose)

    def _as_members(self) -> Members:
        raise NotImplementedError
