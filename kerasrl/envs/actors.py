"""A pool whose environments live in actors: other processes, here or on other machines.

An actor is a `Server` with a few environments, and holds no model. A transport, `workers` or `ray`,
supplies an `Actor` to reach each one.
"""

import pickle
import random
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from kerasrl.envs import spaces
from kerasrl.envs.interface import Frame, Interface
from kerasrl.envs.local import LocalPool
from kerasrl.envs.make import Fallback, make_pool
from kerasrl.envs.observations import BadValue
from kerasrl.envs.pool import ALL, End, Ids, Pool, Step

# A method of an environment: its name, arguments and keyword arguments.
Call = tuple[str, tuple[Any, ...], dict[str, Any]]


class ActorFailed(RuntimeError):
    """An actor raised, died or hung. The message has its traceback, where there is one."""


@dataclass
class Recipe:
    """What an actor needs to make its environments."""

    make: Callable[[], Any]
    count: int
    fallback: Fallback
    max_steps: int | None


@dataclass
class Reply:
    """`frame` is None when it was written to shared memory."""

    frame: Frame | None
    masked: bool
    reward: np.ndarray | None = None
    ends: Sequence[End] = ()
    infos: list[dict[str, Any]] | None = None


def maker_of(env: Any, max_steps: int | None = None) -> Any:
    """For an id, a function that makes the environment in any process. Anything else is returned as it is."""
    if not isinstance(env, str):
        return env
    # The entry, not the id, since an actor has its own registry. The user's limit replaces the entry's.
    return partial(gymnasium.make, gymnasium.registry.get(env, env), max_episode_steps=max_steps)


def encode(method: str, *arguments: Any) -> bytes:
    """A request, for `Server.answer`."""
    try:
        return (pickle if method == "step" else cloudpickle).dumps((method, *arguments))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The `env` function cannot be sent to a worker: {error}. Let it open files and connections "
            "itself, in place of using ones made outside it."
        ) from error


class Server:
    """The actor's side. `handle` takes `(method, *arguments)`, and returns `(outcome, value)`."""

    def __init__(self) -> None:
        self._pool: Any = None
        self.shared: Frame | None = None

    def answer(self, message: bytes) -> bytes:
        """`handle`, from what `encode` made to a pickle."""
        # Through `handle`, so that an environment that fails to unpickle reports its traceback too.
        outcome, value = self.handle("decode", message)
        try:
            return cloudpickle.dumps(self.handle(*value) if outcome == "done" else (outcome, value))
        except (TypeError, pickle.PicklingError) as error:
            return pickle.dumps(("failed", f"An info cannot be sent from the worker: {error}"))

    def decode(self, message: bytes) -> Any:
        return pickle.loads(message)

    def handle(self, method: str, *arguments: Any) -> tuple[str, Any]:
        try:
            return "done", getattr(self, method)(*arguments)
        except BadValue as error:
            return "bad value", (error.what, error.fix, error.row)
        except (Exception, SystemExit):
            return "failed", traceback.format_exc()

    def open(self, recipe: Recipe) -> tuple[Any, ...]:
        self._pool = make_pool(recipe.make, recipe.fallback, recipe.count, 1, recipe.max_steps)
        if not isinstance(self._pool, LocalPool):
            raise ValueError("With `workers`, `env` must make one environment, and this makes a vector of them.")
        interface = self._pool.interface
        return [
            spaces.to_config(part.space) for part in (interface.observations, interface.actions)
        ], self._pool.time_limited

    def reset(self, seed: int, use_masks: bool, recipe: Recipe | None = None) -> Reply:
        if recipe is not None:
            self.open(recipe)
        # For environments that draw from the global generators.
        np.random.seed(seed)
        random.seed(seed)
        self._pool.use_masks = use_masks
        return Reply(self._deliver(self._pool.reset(seed)), self._pool.masked)

    def step(self, actions: np.ndarray, keys: Sequence[str] | None) -> Reply:
        """Only the `keys` of infos travel, or all for None. An info may hold things that are large or cannot."""
        step = self._pool.step(actions)
        infos = [step.info(row) for row in range(len(actions))] if keys is None else None
        for end in step.ends if keys is not None else ():
            end.info = {key: end.info[key] for key in keys or () if key in end.info}
        return Reply(self._deliver(step.frame), self._pool.masked, step.reward, step.ends, infos)

    def limit(self, max_steps: int | None) -> bool:
        """Gives the same environments a new time limit, and says whether their episodes are known to end."""
        self._pool = LocalPool(self._pool.envs, self._pool.interface, max_steps, owned=True)
        return self._pool.time_limited

    def call(self, calls: Sequence[Call]) -> list[Any]:
        """Calls one method of each environment, and returns the results untouched."""
        return [
            _attribute(env, name)(*arguments, **keywords)
            for env, (name, arguments, keywords) in zip(self._pool.envs, calls, strict=True)
        ]

    def has_mask_method(self) -> bool:
        try:
            return callable(_attribute(self._pool.envs[0], "action_masks"))
        except AttributeError:
            return False

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _deliver(self, frame: Frame) -> Frame | None:
        if self.shared is None:
            return frame
        for array, value in zip(self.shared, frame):
            array[:] = value
        return None


def _attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


class Actor:
    """The learner's handle on one `Server`. Making one must not wait long. One request is open at a time."""

    def request(self, method: str, *arguments: Any) -> None:
        """Sends a request without waiting. A failure shows in `result`."""
        raise NotImplementedError

    def result(self) -> tuple[str, Any]:
        """Waits for what `Server.handle` returned. Raises `ActorFailed` if the actor is gone."""
        raise NotImplementedError

    def share(self, interface: Interface, rows: int) -> Frame | None:
        """Shared memory into which the server will write its frames, if the transport has any."""
        return None

    def started(self) -> bool:
        """False if the server never ran, as on a machine that is gone. Its environments are not to blame for that."""
        return True

    def stop(self, gently: bool) -> None:
        """Ends the actor. `gently` gives it a moment to close its environments."""
        raise NotImplementedError

    @staticmethod
    def wait(actors: Sequence[Any], timeout: float) -> list[Any]:
        """Those whose `result` will not block, as soon as there is one or the time is up."""
        raise NotImplementedError


class ActorPool(Pool):
    """Spreads environments evenly over actors, and steps them in lockstep.

    Attributes:
        spans: Each actor's environments.
    """

    def __init__(self, launch: Callable[[], Actor], recipe: Recipe, workers: int) -> None:
        if workers > recipe.count:
            raise ValueError(
                f"`workers` is {workers}, which is more than the {recipe.count} environments. Raise `num_envs`."
            )
        self.num_envs, self.launch = recipe.count, launch
        self.spans = np.array_split(np.arange(recipe.count), workers)
        self.recipes = [Recipe(recipe.make, len(span), recipe.fallback, recipe.max_steps) for span in self.spans]
        self.actors: list[Actor] = []
        # The actors whose request is open.
        self.busy: set[int] = set()
        try:
            for index, own in enumerate(self.recipes):
                self.actors.append(launch())
                self.request(index, "open", own)
            configs, self.time_limited = [self.result(index) for index in range(workers)].pop()
            self.interface = Interface(*map(spaces.from_config, configs))
            self.shared = [actor.share(self.interface, len(span)) for actor, span in zip(self.actors, self.spans)]
        except BaseException:
            self.stop()
            raise

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        for index in list(self.busy):
            self.busy.discard(index)
            self.actors[index].result()
        for index, span in enumerate(self.spans):
            self.request(index, "reset", seed + int(span[0]), self.use_masks)
        replies = {index: self.result(index) for index in range(len(self.actors))}
        self.masked = replies[0].masked
        return self.merge(replies, ALL).frame

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        """`ids` are all environments, or those of a step."""
        ids, start = np.arange(self.num_envs)[ids].tolist(), 0
        firsts = {int(span[0]): index for index, span in enumerate(self.spans)}
        while start < len(ids):
            index = firsts[ids[start]]
            stop = start + len(self.spans[index])
            self.request(index, "step", actions[start:stop], self.info_keys)
            start = stop

    def recv(self) -> Step:
        return self.merge({index: self.result(index) for index in range(len(self.actors))}, ALL)

    def close(self) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends the actors."""
        for index, actor in enumerate(self.actors):
            actor.stop(gently=index not in self.busy)
        self.actors = []

    def replace(self, index: int) -> None:
        """Ends an actor and starts another, which has no environments until it gets its recipe."""
        self.actors[index].stop(gently=False)
        self.busy.discard(index)
        self.actors[index], self.shared[index] = self.launch(), None

    def request(self, index: int, method: str, *arguments: Any) -> None:
        self.actors[index].request(method, *arguments)
        self.busy.add(index)

    def result(self, index: int) -> Any:
        span = self.spans[index]
        try:
            outcome, value = self.actors[index].result()
        except ActorFailed as error:
            outcome, value = "failed", str(error)
        self.busy.discard(index)
        if outcome == "bad value":
            raise BadValue(value[0], value[1], int(span[value[2]]))
        if outcome == "failed":
            raise ActorFailed(f"The worker for environments {span[0]} to {span[-1]} failed:\n\n{value}")
        return value

    def merge(self, replies: dict[int, Reply], ids: Ids) -> Step:
        """The replies of some actors as one step. A reply to a reset has no rewards, and its rows are not valid."""
        width = len(self.interface.leaves) + self.masked
        frames, rewards = [], []
        valid: list[bool] = []
        ends: list[End] = []
        infos: list[dict[str, Any]] = []
        for index, reply in replies.items():
            rows = len(self.spans[index])
            if reply.masked != self.masked:
                raise BadValue("action masks unlike the others'", "Give masks in all or none.", self.spans[index][0])
            frames.append(reply.frame or (self.shared[index] or [])[:width])
            rewards.append(np.zeros(rows) if reply.reward is None else reply.reward)
            for end in reply.ends:
                end.row += len(valid)
                ends.append(end)
            valid += [reply.reward is not None] * rows
            infos += reply.infos or [{}] * rows
        frame = [np.concatenate(parts) for parts in zip(*frames)]
        return Step(
            frame, np.concatenate(rewards), ends, infos.__getitem__, None if all(valid) else np.array(valid), ids
        )
