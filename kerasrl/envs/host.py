"""An actor's side: a few environments, and no model. It answers the requests of a `WorkerGroup`."""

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
from kerasrl.envs.games.game import Turn
from kerasrl.envs.games.game_pool import LocalGames, Move, Reset
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.local import LocalPool
from kerasrl.envs.make import Fallback, make_pool
from kerasrl.envs.masks import read_masks
from kerasrl.envs.pool import End
from kerasrl.envs.registry import pack_registry, unpack_registry
from kerasrl.spaces.config import Config, to_config
from kerasrl.spaces.observations import BadValue, Observation


@dataclass
class Recipe:
    """What an actor needs to make its environments. `assigned` is what `set_attr` has changed, for a replacement."""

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


@dataclass
class Reply:
    """`frame` is None when it was written to shared memory."""

    frame: Observation | None
    masked: bool
    reward: np.ndarray | None = None
    ends: Sequence[End] = ()
    infos: list[dict[str, object]] | None = None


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
        return (pickle if method in ("step", "play") else cloudpickle).dumps((method, *arguments))
    except (TypeError, pickle.PicklingError) as error:
        if method == "run_calls":
            raise TypeError(f"This value cannot be sent to a worker: {error}.") from error
        raise TypeError(
            f"The `env` function cannot be sent to a worker: {error}. Let it open files and connections "
            "itself, in place of using ones made outside it."
        ) from error


class EnvHost:
    _pool: LocalPool
    _games: LocalGames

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

    def open(self, recipe: Recipe) -> Opened | Roster:
        unpack_registry(recipe.registry)
        pool = make_pool(recipe.make, recipe.fallback, recipe.count, 1, recipe.max_steps)
        if isinstance(pool, Versus):
            raise ValueError("Opponents act in the main process. Pass the `Versus` itself, and a function to it.")
        if isinstance(pool, LocalGames):
            self._games = pool
            return pool.roster
        if not isinstance(pool, LocalPool):
            pool.close()
            raise ValueError("With `workers`, `env` must make one environment, and this makes a vector or a TensorEnv.")
        self._pool = pool
        for calls in recipe.assigned.values():
            pool.run_calls(calls)
        observations, actions = pool.interface.observations, pool.interface.actions
        return Opened(to_config(observations.space), to_config(actions.space), pool.time_limited)

    def reset(self, seed: int, use_masks: bool, recipe: Recipe | None = None, seed_stride: int = 0) -> Reply:
        if recipe is not None:
            self.open(recipe)
        _seed_global_generators(seed)
        self._pool.use_masks, self._pool.seed_stride = use_masks, seed_stride
        return Reply(self._deliver(self._pool.reset(seed)), self._pool.masked)

    def step(self, actions: np.ndarray, keys: Sequence[str] | None, step_keys: Sequence[str] = ()) -> Reply:
        """Only the `keys` of final infos and the `step_keys` of all infos travel, or everything for None.

        An info may hold things that are large, or that cannot be sent.
        """
        step = self._pool.step(actions)
        each = [step.info(row) for row in range(len(actions))] if keys is None or step_keys else None
        if keys is not None:
            each = each and [infos.only(info, step_keys) for info in each]
            for end in step.ends:
                end.info = infos.only(end.info, [*keys, *step_keys])
        return Reply(self._deliver(step.frame), self._pool.masked, step.reward, step.ends, each)

    def play(self, moves: Sequence[Move], keys: Sequence[str] | None) -> list[list[Turn]]:
        """The turns of each game, with only these `keys` of their infos."""
        if isinstance(first := moves[0], Reset) and first.seed is not None:
            _seed_global_generators(first.seed)
        results = self._games.play(moves)
        if keys is not None:
            results = [[turn._replace(info=infos.only(turn.info, keys)) for turn in turns] for turns in results]
        return results

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object] | AttributeError:
        try:
            return (self._pool if hasattr(self, "_pool") else self._games).run_calls(calls)
        except AttributeError as error:
            return AttributeError(str(error))

    def ask_games(self, method: str, arguments: tuple[object, ...]) -> object:
        return getattr(self._games, method)(*arguments)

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
            if call.name == "reset":
                self._pool.check_spaces(row)
        return results

    def has_mask_method(self) -> bool:
        return attribute(self._pool.envs[0], "action_masks") is not None

    def close(self) -> None:
        # A native simulator may complain if it is still referred to when the process ends.
        for name in vars(self).keys() & {"_pool", "_games"}:
            vars(self).pop(name).close()

    def _deliver(self, frame: Observation) -> Observation | None:
        if self.shared is None:
            return frame
        for array, value in zip(self.shared, frame.arrays):
            array[:] = value
        return None


def _seed_global_generators(seed: int) -> None:
    """For environments that draw from them."""
    np.random.seed(seed)
    random.seed(seed)
