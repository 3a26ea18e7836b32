"""A pool whose environments live in actors: other processes, here or on other machines.

An actor is a `Server` with a few environments, and holds no model. A transport, `workers` or `ray`,
supplies an `Actor` to reach each one.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np

from kerasrl.envs.frame import Frame, concatenate
from kerasrl.envs.interface import Interface
from kerasrl.envs.observations import BadValue
from kerasrl.envs.pool import ALL, End, Ids, Pool, Step
from kerasrl.envs.server import Answer, Opened, Recipe, Reply
from kerasrl.envs.spaces import from_config

# An actor that is silent for this long is reported, and again each time that its silence has doubled.
SILENCE_SECONDS = 60.0


class ActorFailed(RuntimeError):
    """An actor raised, died or hung. The message has its traceback, where there is one."""


def maker_of(env: Callable[[], object] | str, max_steps: int | None = None) -> Callable[[], object]:
    """For an id, a function that makes the environment in any process. A function is returned as it is."""
    if not isinstance(env, str):
        return env
    # The user's limit replaces the entry's.
    return partial(gymnasium.make, gymnasium.registry.get(env, env), max_episode_steps=max_steps)


class Actor:
    """The learner's handle on one `Server`. Making one must not wait long. One request is open at a time."""

    def request(self, method: str, *arguments: object) -> None:
        """Sends a request without waiting. A failure shows in `result`."""
        raise NotImplementedError

    def result(self, timeout: float) -> Answer | None:
        """The server's answer, or None if the time is up. Raises `ActorFailed` if the actor is gone."""
        raise NotImplementedError

    def share(self, interface: Interface, rows: int) -> list[np.ndarray] | None:
        """Shared memory into which the server will write its frames, if the transport has any."""
        return None

    def started(self) -> bool:
        """False if the server never ran, as on a machine that is gone. Its environments are not to blame for that."""
        return True

    def stop(self, gently: bool) -> None:
        """Ends the actor. `gently` is for one that is idle, and so can be asked to close its environments."""
        raise NotImplementedError

    @classmethod
    def wait(cls, actors: Sequence[Self], timeout: float) -> list[Self]:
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
        super().__init__()
        self.num_envs, self.launch = recipe.count, launch
        self.spans = np.array_split(np.arange(recipe.count), workers)
        self.recipes = [dataclasses.replace(recipe, count=len(span)) for span in self.spans]
        self.actors: list[Actor] = []
        # The actors whose request is open.
        self.busy: set[int] = set()
        try:
            for index, own in enumerate(self.recipes):
                self.actors.append(launch())
                self.request(index, "open", own)
            opened: Opened = [self.result(index) for index in range(workers)].pop()
            self.interface = Interface(from_config(opened.observation_space), from_config(opened.action_space))
            self.time_limited = opened.time_limited
            self.shared = [actor.share(self.interface, len(span)) for actor, span in zip(self.actors, self.spans)]
        except BaseException:
            self.stop()
            raise

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        for index in list(self.busy):
            self.busy.discard(index)
            self._await(index)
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
            self.request(index, "step", actions[start:stop], self.info_keys, self.step_keys)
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

    def request(self, index: int, method: str, *arguments: object) -> None:
        self.actors[index].request(method, *arguments)
        self.busy.add(index)

    def result(self, index: int) -> Any:
        span = self.spans[index]
        try:
            outcome, value = self._await(index)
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
        infos: list[dict[str, object]] = []
        for index, reply in replies.items():
            rows = len(self.spans[index])
            for message in reply.warnings:
                self.warn_once(message)
            if reply.masked != self.masked:
                raise BadValue("action masks unlike the others'", "Give masks in all or none.", self.spans[index][0])
            frames.append(reply.frame or self.interface.from_arrays((self.shared[index] or [])[:width]))
            rewards.append(np.zeros(rows) if reply.reward is None else reply.reward)
            for end in reply.ends:
                end.row += len(valid)
                ends.append(end)
            valid += [reply.reward is not None] * rows
            infos += reply.infos or [{}] * rows
        frame = concatenate(frames)
        return Step(
            frame, np.concatenate(rewards), ends, infos.__getitem__, None if all(valid) else np.array(valid), ids
        )

    def _await(self, index: int) -> Answer:
        span, silence, timeout = self.spans[index], 0.0, SILENCE_SECONDS
        while (answer := self.actors[index].result(timeout)) is None:
            silence = timeout = silence + timeout
            self.show_warning(
                f"The worker for environments {span[0]} to {span[-1]} has not answered for {silence:g} seconds, and "
                "the run is waiting for it. If one of them hangs, give its simulator a timeout, or train with IMPALA, "
                "which replaces such a worker."
            )
        return answer
