"""A worker's side: a few environments, and no model. It answers the requests of a `WorkerGroup`."""

import pickle
import random
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np

from kerasrl.envs import infos
from kerasrl.envs.access import EnvCall
from kerasrl.envs.environment import attribute
from kerasrl.envs.games.game_pool import GamePool
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.local import LocalPool
from kerasrl.envs.make import Fallback, make_pool
from kerasrl.envs.masks import read_masks
from kerasrl.envs.pool import TimeStep
from kerasrl.envs.registry import pack_registry, unpack_registry
from kerasrl.spaces.config import Config, to_config
from kerasrl.spaces.observations import BadValue


@dataclass
class Recipe:
    """What a worker needs to make its environments. `assigned` is what `set_attr` has changed, for a replacement."""

    make: Callable[[], object]
    count: int
    fallback: Fallback
    max_steps: int | None
    registry: list[bytes] = field(default_factory=pack_registry, repr=False)
    assigned: Mapping[str, Sequence[EnvCall]] = field(default_factory=dict)


class Opened(NamedTuple):
    observation_space: Config
    action_space: Config
    time_limited: bool
    roster: Roster | None


class Reply(NamedTuple):
    """The step's `observation` is None when it was written to shared memory."""

    step: TimeStep
    masked: bool


class Call(NamedTuple):
    """A call of one of an environment's methods."""

    name: str
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = {}


class Answer(NamedTuple):
    """`value` is the method's result, the arguments of a `BadValue`, or a traceback."""

    outcome: Literal["done", "bad value", "failed"]
    value: Any


def encode(method: str, *arguments: object) -> bytes:
    """A request, for `EnvHost.answer`."""
    try:
        return (pickle if method == "step" else cloudpickle).dumps((method, *arguments))
    except (TypeError, pickle.PicklingError) as error:
        if method == "run_calls":
            raise TypeError(f"This value cannot be sent to a worker: {error}.") from error
        raise TypeError(
            f"The `env` function cannot be sent to a worker: {error}. Let it open files and connections "
            "itself, in place of using ones made outside it."
        ) from error


class EnvHost:
    _pool: LocalPool | GamePool

    def __init__(self) -> None:
        self.shared: Sequence[np.ndarray] | None = None

    def answer(self, message: bytes) -> bytes:
        """Runs the request that `encode` made, and returns a pickled `Answer`."""
        try:
            method, *arguments = pickle.loads(message)
            answer = Answer("done", getattr(self, method)(*arguments))
        except BadValue as error:
            answer = Answer("bad value", (error.what, error.fix, error.row))
        except (Exception, SystemExit):
            answer = Answer("failed", traceback.format_exc())
        try:
            return cloudpickle.dumps(answer)
        except (TypeError, pickle.PicklingError) as error:
            return pickle.dumps(Answer("failed", f"An info cannot be sent from the worker: {error}"))

    def open(self, recipe: Recipe) -> Opened:
        unpack_registry(recipe.registry)
        pool = make_pool(recipe.make, recipe.fallback, recipe.count, 1, recipe.max_steps)
        if isinstance(pool, Versus):
            raise ValueError("Opponents act in the main process. Pass the `Versus` itself, and a function to it.")
        if not isinstance(pool, LocalPool | GamePool):
            pool.close()
            raise ValueError("With `workers`, `env` must make one environment, and this makes a vector or a TensorEnv.")
        self._pool = pool
        for calls in recipe.assigned.values():
            pool.run_calls(calls)
        observations, actions = pool.spec.observations, pool.spec.actions
        return Opened(to_config(observations.space), to_config(actions.space), pool.time_limited, pool.roster)

    def reset(self, seed: int, settings: Mapping[str, object], recipe: Recipe | None = None) -> Reply:
        """`settings` are attributes of the pool."""
        if recipe is not None:
            self.open(recipe)
        _seed_global_generators(seed)
        vars(self._pool).update(settings)
        return self._reply(self._pool.reset(seed), (), ())

    def step(self, actions: np.ndarray, keys: Sequence[str] | None, step_keys: Sequence[str] = ()) -> Reply:
        return self._reply(self._pool.step(actions), keys, step_keys)

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object] | AttributeError:
        try:
            return self._pool.run_calls(calls)
        except AttributeError as error:
            return AttributeError(str(error))

    def limit(self, max_steps: int | None) -> bool:
        """Gives the same environments a new time limit, and says whether their episodes are known to end."""
        self._pool.limit(max_steps)
        return self._pool.time_limited

    def call(self, calls: Sequence[Call]) -> list[object]:
        """Calls one method of each environment, and returns the results untouched."""
        results = []
        for row, (env, call) in enumerate(zip(self._pool.envs, calls, strict=True)):
            if call.name == "action_masks":
                results.append(read_masks(env))
            else:
                results.append(getattr(env, call.name)(*call.arguments, **call.keywords))
            if call.name == "reset" and isinstance(self._pool, LocalPool):
                self._pool.check_spaces(row)
        return results

    def has_mask_method(self) -> bool:
        return attribute(self._pool.envs[0], "action_masks") is not None

    def close(self) -> None:
        # A native simulator may complain if it is still referred to when the process ends.
        if "_pool" in vars(self):
            vars(self).pop("_pool").close()

    def _reply(self, step: TimeStep, keys: Sequence[str] | None, step_keys: Sequence[str]) -> Reply:
        """Only the `keys` of final infos and the `step_keys` of all infos travel, or everything for None.

        An info may hold things that are large, or that cannot be sent.
        """
        rows = range(len(step.reward))
        each: list[dict[str, Any]] = [step.info(row) for row in rows] if keys is None or step_keys else [{}] * len(rows)
        if keys is not None:
            each = [infos.only(info, step_keys) for info in each] if step_keys else each
            for end in step.ends:
                end.info = infos.only(end.info, [*keys, *step_keys])
        step.info = each.__getitem__
        if self.shared is not None:
            for array, value in zip(self.shared, step.observation.arrays):
                array[:] = value
            step.observation = None
        return Reply(step, self._pool.masked)


def _seed_global_generators(seed: int) -> None:
    """For environments that draw from them."""
    np.random.seed(seed)
    random.seed(seed)
