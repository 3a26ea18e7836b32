"""What DQNAgent and DDPGAgent share: keras-rl's methods, and its rules for when to update."""

import contextlib
import copy
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from gymnasium import Space
from keras.callbacks import History

from kerasrl import _checks
from kerasrl._types import Batch, Nest
from kerasrl.agents.paced import PacedAgent
from kerasrl.compat import _weights
from kerasrl.compat._display import EpisodePrinter, IntervalPrinter, Renderer
from kerasrl.compat._episodes import Listeners, Outcome, Stage
from kerasrl.compat._lacking import refuse_overrides
from kerasrl.compat._models import StateInputs
from kerasrl.compat.core import Processor
from kerasrl.compat.memory import SequentialMemory
from kerasrl.compat.policy import Policy
from kerasrl.fitting.hooks import as_list
from kerasrl.fitting.interrupts import Interrupts
from kerasrl.fitting.progress import Progress
from kerasrl.ops import huber_loss

_UNCHANGED = Processor()


class BaseAgent:
    """keras-rl's front for a `PacedAgent`.

    Attributes:
        step: The steps so far in the present `fit` or `test`. Warm-ups and annealing follow it.
        training: Whether `forward` explores. `fit` sets it, and `test` clears it.
        stop_training: A callback may set it to end `fit`.
    """

    _inputs: StateInputs
    _learner: PacedAgent
    # The space of the actions that the memory holds.
    _actions: Space

    def __init__(
        self,
        *,
        nb_actions: int,
        memory: SequentialMemory,
        gamma: float,
        batch_size: int,
        train_interval: int,
        memory_interval: int,
        target_model_update: float,
        delta_range: Sequence[float] | None,
        delta_clip: float,
        processor: Processor | None,
    ) -> None:
        self.memory = _checks.instance_of(SequentialMemory, "SequentialMemory(50_000, window_length=1)")(
            "memory", memory
        )
        self.processor = _checks.optional(_checks.instance_of(Processor, "Processor()"))("processor", processor)
        refuse_overrides(type(self), BaseAgent, "backward")
        refuse_overrides(type(memory), SequentialMemory, "append", "sample")
        if memory_interval != 1:
            raise ValueError(
                f"kerasrl.compat supports only `memory_interval=1`, since a step is stored with the one that "
                f"follows it. Received: {memory_interval!r}. To skip frames, pass `action_repetition` to `fit`."
            )
        if delta_range is not None:
            warnings.warn("`delta_range` is deprecated, and its upper end is used as `delta_clip`.", stacklevel=3)
            delta_clip = delta_range[1]
        self.nb_actions, self.gamma = _checks.count("nb_actions", nb_actions), _checks.fraction("gamma", gamma)
        self.batch_size = _checks.count("batch_size", batch_size)
        self.train_interval = _checks.count("train_interval", train_interval)
        update = _checks.non_negative("target_model_update", target_model_update)
        self.target_model_update = update if update < 1 else int(update)
        self.delta_clip = delta_clip if delta_clip == math.inf else _checks.positive("delta_clip", delta_clip)
        self.step = 0
        self.training = self.compiled = self.stop_training = self._fitting = False
        self.recent_observation: Nest = None

    def fit(
        self,
        env: object,
        nb_steps: int,
        action_repetition: int = 1,
        callbacks: object = None,
        verbose: int = 1,
        visualize: bool = False,
        nb_max_start_steps: int = 0,
        start_step_policy: Callable[[Nest], Nest] | None = None,
        log_interval: int = 10_000,
        nb_max_episode_steps: int | None = None,
    ) -> History:
        """Trains for `nb_steps`, or until Ctrl-C, after which the script goes on.

        Args:
            env: One environment, in the old or the new API. It is neither seeded nor closed.
            nb_steps: The agent's steps. A repeated action counts once.
            action_repetition: How many times the environment gets each action.
            callbacks: keras-rl callbacks, or Keras callbacks, to which an episode is an epoch.
            verbose: 0 is silent, 1 is a bar with a line every `log_interval` steps, 2 is a line for each episode.
            visualize: Renders after each action.
            nb_max_start_steps: Each episode opens with fewer unlearned steps than this, a random number.
            start_step_policy: From an observation to the action of such a step. By default, a random action.
            log_interval: See `verbose`.
            nb_max_episode_steps: Truncates longer episodes.

        Returns:
            A History of `episode_reward`, `nb_episode_steps` and `nb_steps`, for each finished episode.
        """
        self._require_compiled("fit")
        nb_steps, log_interval = _checks.count("nb_steps", nb_steps), _checks.count("log_interval", log_interval)
        verbose, history, aborted = _check_verbose(verbose), History(), False
        with contextlib.closing(Progress(verbose, nb_steps)) as progress:
            printer = IntervalPrinter(progress, log_interval) if verbose == 1 else EpisodePrinter(progress)
            ours = [history, *([printer] if verbose else []), *([Renderer()] if visualize else [])]
            listeners = Listeners([*as_list(callbacks), *ours], self, env, {"nb_steps": nb_steps})
            stage = Stage(
                env,
                self.processor or _UNCHANGED,
                listeners,
                action_repetition=action_repetition,
                nb_max_start_steps=nb_max_start_steps,
                start_step_policy=start_step_policy,
                nb_max_episode_steps=nb_max_episode_steps,
            )
            self.training, self.step, self.stop_training = True, 0, False
            listeners.tell("on_train_begin", {})
            try:
                self._fitting = True
                with Interrupts() as interrupts:
                    for _ in itertools.islice(self._play(stage, itertools.count(), interrupts), nb_steps):
                        if self.stop_training:
                            break
            except KeyboardInterrupt:
                aborted = True
            finally:
                self._fitting = False
            self.reset_states()
            listeners.tell("on_train_end", {"did_abort": aborted})
        return history

    def test(
        self,
        env: object,
        nb_episodes: int = 1,
        action_repetition: int = 1,
        callbacks: object = None,
        visualize: bool = True,
        nb_max_episode_steps: int | None = None,
        nb_max_start_steps: int = 0,
        start_step_policy: Callable[[Nest], Nest] | None = None,
        verbose: int = 1,
    ) -> History:
        """Plays `nb_episodes` without learning. The other arguments are those of `fit`.

        Returns:
            A History of each episode's `episode_reward` and `nb_steps`.
        """
        self._require_compiled("test")
        nb_episodes, history = _checks.count("nb_episodes", nb_episodes), History()
        printer = EpisodePrinter(Progress(2 if _check_verbose(verbose) else 0, nb_episodes))
        ours = [history, printer, *([Renderer()] if visualize else [])]
        listeners = Listeners([*as_list(callbacks), *ours], self, env, {"nb_episodes": nb_episodes})
        stage = Stage(
            env,
            self.processor or _UNCHANGED,
            listeners,
            action_repetition=action_repetition,
            nb_max_start_steps=nb_max_start_steps,
            start_step_policy=start_step_policy,
            nb_max_episode_steps=nb_max_episode_steps,
        )
        fit_step = self.step
        self.training, self.step = False, 0
        listeners.tell("on_train_begin", {})
        for _ in self._play(stage, range(nb_episodes), None):
            pass
        self.reset_states()
        listeners.tell("on_train_end", {})
        # Called from a callback, it must not restart the warm-up or end the exploration of its `fit`.
        if self._fitting:
            self.training, self.step = True, fit_step
        return history

    def forward(self, observation: Nest) -> Nest:
        """The action for an observation that has been through the processor. It explores if `training` is set."""
        self.recent_observation = observation
        return self._choose(self.memory.get_recent_state(observation))

    def backward(self, reward: float, terminal: bool = False) -> list[float]:
        """Moves the window on after `forward`, in a loop that does not learn."""
        if self.training:
            raise NotImplementedError(
                "In kerasrl.compat, `backward` does not learn. Train with `fit`. To act in a loop of your own, "
                "set `agent.training = False` first."
            )
        self.memory.see(self.recent_observation)
        if terminal:
            self.memory.end_episode()
        return [math.nan] * len(self.metrics_names)

    def reset_states(self) -> None:
        """Starts a new episode."""
        self.memory.end_episode()

    def process_state_batch(self, batch: Nest) -> Nest:
        return (self.processor or _UNCHANGED).process_state_batch(np.asarray(batch))

    def save_weights(self, filepath: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the networks' weights alone, under any name. Without `overwrite`, it asks before replacing a file."""
        _weights.save(self._files(os.fspath(filepath)), overwrite)

    def load_weights(self, filepath: str | os.PathLike[str]) -> None:
        """Reads what `save_weights` wrote, or an HDF5 file from keras-rl, into the networks and their targets."""
        _weights.load(self._files(os.fspath(filepath)))
        if self.compiled:
            self._learner.copy_targets()

    @property
    def metrics_names(self) -> list[str]:
        """What each entry of a step's `logs["metrics"]` is."""
        self._require_compiled("metrics_names")
        others = [name for source in self._metric_sources() for name in source.metrics_names]
        return ["loss", *self._learner.metric_names, "mean_q", *others]

    # What each agent supplies.

    def _choose(self, state: np.ndarray) -> Nest:
        raise NotImplementedError

    def _files(self, path: str) -> dict[str, keras.Model]:
        raise NotImplementedError

    def _warmup(self) -> int:
        raise NotImplementedError

    def _loss_and_mean_q(self, logs: dict[str, float]) -> tuple[float, float] | None:
        """From an update's logs, or None if the update left the value network alone."""
        raise NotImplementedError

    def _metric_sources(self) -> list[Processor | Policy]:
        return [self.processor or _UNCHANGED]

    # The learner.

    def _compile(
        self, kind: type[PacedAgent], optimizers: Mapping[str, Any], metrics: Sequence[object], **arguments: Any
    ) -> None:
        rate = self.target_model_update if self.target_model_update < 1 else 0.0
        learner = kind(draw=self._draw, soft_rate=rate, observation_space=self._inputs.space, **arguments)
        delta = self.delta_clip
        learner.compile(**optimizers, loss=lambda y, value: huber_loss(y - value, delta)[:, 0], metrics=metrics)
        self._learner, self.compiled = learner, True

    def _require_compiled(self, what: str) -> None:
        if not self.compiled:
            raise RuntimeError(f"Call `agent.compile(optimizer)` before `{what}`.")

    def _network_inputs(self, states: Nest) -> tuple[np.ndarray, ...]:
        self._require_compiled("forward")
        return self._inputs.convert(self.process_state_batch(states))

    def _draw(self, batch_size: int) -> Batch:
        batch = self.memory.draw(batch_size)
        for key in ("observation", "next_observation"):
            batch[key] = self._inputs.convert(self.process_state_batch(batch[key]))
        batch["discount"] *= self.gamma
        return batch

    def _update(self) -> list[float]:
        """Does what is due at this step, and returns a value for each of `metrics_names`."""
        learner, metrics = self._learner, [math.nan] * len(self.metrics_names)
        if self.step > self._warmup() and self.step % self.train_interval == 0:
            # Only on a change, since setting it compiles the update again.
            if learner.batch_size != self.batch_size:
                learner.batch_size = self.batch_size
            logs = learner.learn(self.step)
            if figures := self._loss_and_mean_q(logs):
                others = [value for source in self._metric_sources() for value in source.metrics]
                metrics = [figures[0], *(logs[name] for name in learner.metric_names), figures[1], *others]
        if self.target_model_update >= 1 and self.step % self.target_model_update == 0:
            learner.copy_targets()
        return metrics

    # The loop.

    def _play(self, stage: Stage, episodes: Iterable[int], interrupts: Interrupts | None) -> Iterator[None]:
        """Yields after each step. With `interrupts`, it learns from them."""
        tell = stage.listeners.tell
        for episode in episodes:
            tell("on_episode_begin", episode, {})
            self.reset_states()
            observation, done = stage.start(), False
            while not done:
                outcome = self._take_step(stage, observation, episode, interrupts)
                observation, done = outcome.observation, outcome.done
                self.step += 1
                if done:
                    self.memory.see(observation)
                    counts = {"nb_episode_steps": stage.length, "nb_steps": self.step}
                    logs = {"episode_reward": stage.total, **(counts if interrupts else {"nb_steps": stage.length})}
                    tell("on_episode_end", episode, logs)
                yield

    def _take_step(self, stage: Stage, observation: Nest, episode: int, interrupts: Interrupts | None) -> Outcome:
        memory, index = self.memory, stage.length
        stage.listeners.tell("on_step_begin", index, {})
        state, action = memory.get_recent_state(observation), self.forward(observation)
        # A copy, or a processor that scales in place would change the action that is stored.
        sent = (self.processor or _UNCHANGED).process_action(copy.copy(action))
        outcome = stage.step(sent)
        memory.see(state[-1])
        logs = {"action": sent, "observation": outcome.observation, "reward": outcome.reward, "info": outcome.info}
        if interrupts:
            interrupts.held = True
            next_state = memory.get_recent_state(outcome.observation)
            memory.store_step(state, action, outcome.reward, next_state, outcome.terminated, self._actions)
            logs["metrics"] = self._update()
            interrupts.release()
        stage.listeners.tell("on_step_end", index, {**logs, "episode": episode})
        return outcome


def _check_verbose(verbose: object) -> int:
    """keras-rl takes True as 1, and anything higher as 2."""
    return min(_checks.integer(0)("verbose", int(verbose) if isinstance(verbose, bool) else verbose), 2)
