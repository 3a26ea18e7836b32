"""The goal convention of Gymnasium-Robotics: goals in the observation, and methods that judge them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from kerasrl.envs.access import Access, EnvCall
from kerasrl.envs.environment import is_instance, layers
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.leases import close_unleased
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.envs.worker_group import maker_of

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_COMPARED_ROWS = 64
_WRAPPER_FIX = "A wrapper that changes goals, rewards or ends needs its own `compute_reward` and `compute_terminated`."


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
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"The environment's `{self._name}` failed on the goals that the agent sees: {error}. {_WRAPPER_FIX}"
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


class GoalSteps(NamedTuple):
    """Steps as they happened. `achieved` and `next_desired` are from after each, and `infos` has a dict for each."""

    achieved: np.ndarray
    desired: np.ndarray
    next_desired: np.ndarray
    infos: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


class GoalReward:
    """What any goal earns, and whether it ends the episode: by the environment that was named, or else by `fit`'s."""

    def __init__(self) -> None:
        self._reward: GoalFunction | None = None
        self._terminated: GoalFunction | None = None
        self._is_kept = self._was_edited = False

    @property
    def has_env(self) -> bool:
        return self._reward is not None

    def keep(self, env: object) -> None:
        self._take(env)
        self._is_kept = True

    @contextlib.contextmanager
    def training_on(self, env: Any, access: Access | None = None) -> Iterator[None]:
        """Lasts for a `fit`, with what the user passed as `env`. If that is out of reach, it makes one more copy."""
        with contextlib.ExitStack() as stack:
            copy: Any = None
            if not self._is_kept:
                if not is_instance(env):
                    env = copy = maker_of(env)()
                    stack.callback(close_unleased, [copy])
                vector = getattr(env, "unwrapped", env)
                if isinstance(vector, AsyncVectorEnv) and not _find(env, "compute_reward"):
                    env = copy = vector.env_fns[0]()
                    stack.callback(close_unleased, [copy])
                self._take(env)
            if copy is not None and not is_tensor_env(copy):
                # It may set up in `reset` what it needs to judge goals.
                with own_global_randomness(0):
                    copy.reset()

            def follow(call: EnvCall) -> None:
                self._was_edited = True
                if copy is not None:
                    call.run(copy)

            if access is not None:
                access.follow(follow)
            yield

    def __call__(self, steps: GoalSteps, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of these steps under other goals, and whether they terminate."""
        terminated = steps.terminated.copy()
        if self._terminated is not None:
            # An end that the old goal does not explain, such as a crash, stays.
            if len(ended := np.flatnonzero(terminated)):
                was_met = self._terminated(steps.achieved[ended], steps.desired[ended], steps.infos[ended])
                terminated[ended] = was_met == 0
            terminated |= self._terminated(steps.achieved, goals, steps.infos) != 0
        return self.require_env()(steps.achieved, goals, steps.infos), terminated

    def require_env(self) -> GoalFunction:
        if self._reward is None:
            raise ValueError(
                "A HindsightReplayBuffer needs the environment's `compute_reward`, which files do not hold. Train "
                "with `fit(env)`, or call `agent.replay.set_env(env)`."
            )
        return self._reward

    def check(self, steps: GoalSteps) -> None:
        """Refuses steps whose real rewards or ends are not what their own goals would be given."""
        reward = self.require_env()
        if self._was_edited:
            # Some of these may have been taken before the edit.
            self._was_edited = False
            return
        if len(wrong := _unexplained(reward, steps, steps.reward, np.arange(len(steps.reward)))):
            computed = reward(steps.achieved[wrong[:1]], steps.desired[wrong[:1]], steps.infos[wrong[:1]])
            raise ValueError(
                f"A step's reward was {steps.reward[wrong[0]]:.4g}, and `compute_reward` gives {computed[0]:.4g} for "
                f"it, so steps with a new goal would be rewarded differently from the others. {_WRAPPER_FIX} Whatever "
                "else the reward depends on must come from `info`, and be declared in the agent's `extras`."
            )
        if self._terminated is None:
            if steps.terminated.any():
                raise ValueError(
                    "An episode terminated, and the environment has no `compute_terminated(achieved_goal, "
                    "desired_goal, info)` to say whether its goal was the cause. Add that method. If reaching a goal "
                    "never ends an episode, let it return False."
                )
        elif len(_unexplained(self._terminated, steps, steps.terminated, np.flatnonzero(~steps.terminated))):
            raise ValueError(f"`compute_terminated` is true for a step that did not terminate. {_WRAPPER_FIX}")

    def _take(self, env: object) -> None:
        if (reward := _find(env, "compute_reward")) is None:
            raise ValueError(
                "A HindsightReplayBuffer needs the environment's method `compute_reward(achieved_goal, desired_goal, "
                f"info)`, and {type(getattr(env, 'unwrapped', env)).__name__} has none."
            )
        self._reward, self._terminated = reward, _find(env, "compute_terminated")


def _unexplained(function: GoalFunction, steps: GoalSteps, real: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of the `rows` for which `function` does not give the real value."""
    # A goal may be replaced in the step itself, and rounding to float32 may carry a step across a threshold.
    for desired, stretch in itertools.product((steps.desired, steps.next_desired), (0, -1e-3, 1e-3)):
        if not len(rows):
            break
        achieved = steps.achieved[rows]
        if stretch and achieved.dtype.kind == "f":
            achieved = achieved + stretch * (achieved - desired[rows])
        computed = function(achieved, desired[rows], steps.infos[rows])
        rows = rows[np.abs(computed - real[rows]) > 1e-4 + 1e-3 * np.abs(computed)]
    return rows


def _find(env: object, name: str) -> GoalFunction | None:
    """The outermost layer's, since a wrapper that changes rewards must change this method too."""
    if (owner := next((layer for layer in layers(env) if hasattr(layer, name)), None)) is None:
        return None
    seen, own = _goal_form(env), _goal_form(owner)
    if seen and own and seen != own:
        raise ValueError(
            f"A wrapper changes the shape or the bounds of the goals that `{name}` of {type(owner).__name__} "
            f"expects. {_WRAPPER_FIX}"
        )
    return GoalFunction(name, getattr(owner, name))


def _goal_form(env: object) -> list[object]:
    """The shapes and bounds of its goals, if it declares any."""
    space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
    parts = getattr(space, "spaces", None)
    goals = [parts.get(key) for key in (ACHIEVED, DESIRED)] if isinstance(parts, Mapping) else []
    bounds = [np.float32(getattr(goal, end, 0)).tolist() for goal in goals for end in ("low", "high")]
    return [*(getattr(goal, "shape", None) for goal in goals), *bounds]
