"""Playing episodes as keras-rl does: through a processor, with repeated actions, start steps and its callbacks."""

import copy
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np

from kerasrl import _checks
from kerasrl._types import Nest
from kerasrl.compat.core import Processor
from kerasrl.envs.make import is_instance
from kerasrl.envs.vector import vector_size
from kerasrl.spaces.spec import as_rewards

# To a plain Keras callback, an episode is an epoch and a step is a batch.
_KERAS_HOOKS = {
    "on_episode_begin": "on_epoch_begin",
    "on_episode_end": "on_epoch_end",
    "on_step_begin": "on_batch_begin",
    "on_step_end": "on_batch_end",
}


class Listeners:
    """Calls keras-rl's hooks, or the Keras hooks that stand for them."""

    def __init__(
        self, callbacks: list[keras.callbacks.Callback], agent: object, env: object, params: dict[str, int]
    ) -> None:
        self._callbacks = callbacks
        for callback in callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise TypeError(f"Expected `callbacks` to list keras-rl or Keras callbacks. Received: {callback!r}.")
            callback.set_model(agent)
            callback.set_params(params)
            callback.env = env

    def tell(self, hook: str, *arguments: object) -> None:
        for callback in self._callbacks:
            if method := getattr(callback, hook, None) or getattr(callback, _KERAS_HOOKS.get(hook, hook), None):
                method(*arguments)


@dataclass
class Outcome:
    """What followed an action. An episode that is `done` and not `terminated` was truncated."""

    observation: Nest
    reward: float
    done: bool
    terminated: bool
    info: dict[str, Nest]


class Stage:
    """An environment of either API, as the agent meets it.

    Attributes:
        length, total: The steps and the summed reward of the present episode.
    """

    def __init__(
        self,
        env: object,
        processor: Processor,
        listeners: Listeners,
        *,
        action_repetition: int,
        nb_max_start_steps: int,
        start_step_policy: Callable[[Nest], Nest] | None,
        nb_max_episode_steps: int | None,
    ) -> None:
        if not is_instance(env) or vector_size(env):
            raise TypeError(
                f"Expected `env` to be one environment, with `reset` and `step`. Received: {env!r:.200}. For an id "
                "or a vector environment, use kerasrl.DQN or kerasrl.DDPG."
            )
        self._env, self._processor, self.listeners = env, processor, listeners
        self._repetition = _checks.count("action_repetition", action_repetition)
        self._start_steps = _checks.integer(0)("nb_max_start_steps", nb_max_start_steps)
        self._start_policy = start_step_policy or (lambda _: env.action_space.sample())
        self._cap = _checks.optional(_checks.count)("nb_max_episode_steps", nb_max_episode_steps or None)

    def start(self) -> Nest:
        """Begins an episode, and returns the first observation that the agent acts on."""
        self.length, self.total = 0, 0.0
        observation = self._reset()
        for _ in range(np.random.randint(self._start_steps) if self._start_steps else 0):
            outcome = self._act(self._processor.process_action(self._start_policy(observation)))
            if outcome.done:
                warnings.warn("An episode ended during its start steps. Lower `nb_max_start_steps`.", stacklevel=2)
                return self._reset()
            observation = outcome.observation
        return observation

    def step(self, action: Nest) -> Outcome:
        """Repeats a processed action, and sums its rewards and the numbers in its infos."""
        reward = 0.0
        info: dict[str, Nest] = {}
        for _ in range(self._repetition):
            last = self._act(action)
            reward += last.reward
            info |= {key: info.get(key, 0) + value for key, value in last.info.items() if _is_numeric(value)}
            if last.done:
                break
        self.length += 1
        self.total += reward
        return Outcome(last.observation, reward, last.done or self.length == self._cap, last.terminated, info)

    def _reset(self) -> Nest:
        result = self._env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        return self._processor.process_observation(copy.deepcopy(result[0] if has_info else result))

    def _act(self, action: Nest) -> Outcome:
        self.listeners.tell("on_action_begin", action, {})
        match self._env.step(action):
            case (observation, reward, terminated, truncated, info):
                done, truncated = terminated or truncated, truncated and not terminated
            case (observation, reward, done, info):
                truncated = info and info.get("TimeLimit.truncated")
            case other:
                raise ValueError(
                    "Expected `step` to return (observation, reward, done, info) or (observation, reward, "
                    f"terminated, truncated, info). Received: {other!r:.100}."
                )
        # A copy, since processors often work in place, and the array may be the environment's own state.
        observation, reward, done, info = self._processor.process_step(copy.deepcopy(observation), reward, done, info)
        self.listeners.tell("on_action_end", action, {})
        return Outcome(
            observation, as_rewards([reward], 1).item(), bool(done), bool(done and not truncated), info or {}
        )


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real)
