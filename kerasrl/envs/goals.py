"""The goal convention of Gymnasium-Robotics: goals in the observation, and methods that judge them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from kerasrl.envs.claims import close_unclaimed
from kerasrl.envs.crew import maker_of
from kerasrl.envs.environment import is_instance, layers

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_COMPARED_ROWS = 64


def require_goals(space: spaces.Space) -> None:
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    if missing := [f'"{key}"' for key in (ACHIEVED, DESIRED) if key not in parts]:
        raise ValueError(
            f'A HindsightReplayBuffer needs a Dict observation with "{ACHIEVED}" and "{DESIRED}". The observation '
            f"space lacks {' and '.join(missing)}: {space}."
        )
    achieved, desired = parts[ACHIEVED], parts[DESIRED]
    if achieved.shape is None or (type(achieved), achieved.shape) != (type(desired), desired.shape):
        raise ValueError(
            f'Expected "{ACHIEVED}" and "{DESIRED}" to be one array each, of one kind and shape, since the first '
            f"will stand in for the second. Received: {achieved} and {desired}."
        )


class GoalFunction:
    """An environment's method of `(achieved_goal, desired_goal, info)`, for many rows.

    Some take a batch, and others give a wrong answer for one. So the first rows are tried both ways.
    """

    def __init__(self, name: str, method: Callable[[object, object, object], object]) -> None:
        self._name, self._method = name, method
        self._takes_batches: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        try:
            if self._takes_batches is None and len(infos) >= _COMPARED_ROWS:
                self._takes_batches = self._agrees(*(part[:_COMPARED_ROWS] for part in (achieved, desired, infos)))
            values = self._apply(achieved, desired, infos)
        except KeyError as error:
            raise ValueError(
                f"The environment's `{self._name}` reads {error} from `info`, which the replay does not hold. "
                f"Declare it to the agent, as in `extras={{{error}: spaces.Box(0, 1, ())}}`."
            ) from error
        if not np.isfinite(values).all():
            raise ValueError(f"The environment's `{self._name}` gave NaN or infinity for a goal that it had achieved.")
        return values

    def _apply(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        if self._takes_batches:
            return self._as_batch(achieved, desired, infos)
        try:
            return self._by_rows(achieved, desired, infos)
        except (IndexError, TypeError, ValueError):
            # One that was written for batches alone.
            return self._as_batch(achieved, desired, infos)

    def _agrees(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> bool:
        # Half of the goals are met, so that the answers differ.
        desired = np.concatenate([achieved[::2], desired[1::2]])
        achieved, infos = (np.concatenate([part[::2], part[1::2]]) for part in (achieved, infos))
        try:
            together = self._as_batch(achieved, desired, infos)
        except Exception:
            return False
        return bool(np.allclose(together, self._apply(achieved, desired, infos), atol=1e-6))

    def _as_batch(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        return self._numbers(self._method(achieved, desired, infos), len(infos))

    def _by_rows(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        return self._numbers(list(map(self._method, achieved, desired, infos)), len(infos))

    def _numbers(self, values: object, rows: int) -> np.ndarray:
        array = np.asarray(values, np.float32)
        if array.size != rows:
            raise ValueError(f"Expected `{self._name}` to give one number for each goal. Received: {values!r:.100}.")
        return array.ravel()


class GoalRules:
    """What an environment makes of any goal."""

    def __init__(self, env: object) -> None:
        if (reward := _find(env, "compute_reward")) is None:
            raise ValueError(
                "A HindsightReplayBuffer needs the environment's method `compute_reward(achieved_goal, desired_goal, "
                f"info)`, and {type(getattr(env, 'unwrapped', env)).__name__} has none."
            )
        self.reward, self.terminated = reward, _find(env, "compute_terminated")


@contextlib.contextmanager
def goal_rules_of(env: Any) -> Iterator[GoalRules]:
    """From what a user passed as `env`. Unless that is an environment in this process, it makes one more copy."""
    with contextlib.ExitStack() as stack:
        if not is_instance(env):
            env = maker_of(env)()
            stack.callback(close_unclaimed, [env])
        if isinstance(vector := getattr(env, "unwrapped", env), AsyncVectorEnv) and not _find(env, "compute_reward"):
            env = vector.env_fns[0]()
            stack.callback(close_unclaimed, [env])
        yield GoalRules(env)


def _find(env: object, name: str) -> GoalFunction | None:
    """The outermost layer's, since a wrapper that changes rewards must change this method too."""
    method = next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)
    return None if method is None else GoalFunction(name, method)
