"""The workers of one run: other processes, here or on other machines.

A worker is an `EnvHost` with a few environments, and holds no model. A transport, `workers` or `ray`,
supplies a `WorkerHandle` to reach each one.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import gymnasium
import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.host import Answer, Opened, Recipe
from kerasrl.spaces.observations import BadValue
from kerasrl.spaces.spec import Spec

# A worker that is silent for this long is reported, and again each time that its silence has doubled.
SILENCE_SECONDS = 60.0


class WorkerFailed(RuntimeError):
    """A worker raised, died or hung. The message has its traceback, where there is one."""


def maker_of(env: Callable[[], object] | str, max_steps: int | None = None) -> Callable[[], object]:
    """For an id, a function that makes the environment in any process. A function is returned as it is."""
    if not isinstance(env, str):
        return env
    # The user's limit replaces the entry's.
    return partial(gymnasium.make, gymnasium.registry.get(env, env), max_episode_steps=max_steps)


class WorkerHandle:
    """The learner's handle on one `EnvHost`. Making one must not wait long. One request is open at a time."""

    def request(self, method: str, *arguments: object) -> None:
        """Sends a request without waiting. A failure shows in `result`."""
        raise NotImplementedError

    def result(self, timeout: float) -> Answer | None:
        """The host's answer, or None if the time is up. Raises `WorkerFailed` if the worker is gone."""
        raise NotImplementedError

    def share(self, spec: Spec, rows: int) -> list[np.ndarray] | None:
        """Shared memory into which the host will write its observations, if the transport has any."""
        return None

    def started(self) -> bool:
        """False if the host never ran, as on a machine that is gone. Its environments are not to blame for that."""
        return True

    def stop(self, gently: bool) -> None:
        """Ends the worker. `gently` is for one that is idle, and so can be asked to close its environments."""
        raise NotImplementedError

    @classmethod
    def wait(cls, workers: Sequence[Self], timeout: float) -> list[Self]:
        """Those whose `result` will not block, as soon as there is one or the time is up."""
        raise NotImplementedError


class WorkerGroup:
    """Spreads environments evenly over workers, and passes requests to them.

    Attributes:
        spans: Each worker's environments.
        busy: The workers whose request is open.
    """

    def __init__(self, launch: Callable[[], WorkerHandle], recipe: Recipe, workers: int) -> None:
        if workers > recipe.count:
            raise ValueError(
                f"`workers` is {workers}, which is more than the {recipe.count} environments. Raise `num_envs`."
            )
        self.num_envs, self._launch = recipe.count, launch
        self.spans = np.array_split(np.arange(recipe.count), workers)
        self.recipes = [dataclasses.replace(recipe, count=len(span)) for span in self.spans]
        self.workers: list[WorkerHandle] = []
        self.busy: set[int] = set()

    def start(self) -> Opened:
        """Starts the workers, and returns what they made."""
        try:
            for index, recipe in enumerate(self.recipes):
                self.workers.append(self._launch())
                self.request(index, "open", recipe)
            return [self.result(index) for index in range(len(self.workers))].pop()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Ends the workers."""
        for index, worker in enumerate(self.workers):
            worker.stop(gently=index not in self.busy)
        self.workers = []

    def replace(self, index: int) -> None:
        """Ends a worker and starts another, which has no environments until it gets its recipe."""
        self.workers[index].stop(gently=False)
        self.busy.discard(index)
        self.workers[index] = self._launch()

    def request(self, index: int, method: str, *arguments: object) -> None:
        self.workers[index].request(method, *arguments)
        self.busy.add(index)

    def result(self, index: int) -> Any:
        span = self.spans[index]
        try:
            outcome, value = self._await(index)
        except WorkerFailed as error:
            outcome, value = "failed", str(error)
        self.busy.discard(index)
        if outcome == "bad value":
            raise BadValue(value[0], value[1], int(span[value[2]]))
        if outcome == "failed":
            raise WorkerFailed(f"The worker for environments {span[0]} to {span[-1]} failed:\n\n{value}")
        return value

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        """One for each environment. No request may be open."""
        shares = [[calls[row] for row in span] for span in self.spans]
        try:
            for index, share in enumerate(shares):
                self.request(index, "run_calls", share)
            answers = [self.result(index) for index in range(len(shares))]
        except (WorkerFailed, TypeError):
            self.drop_requests()
            raise
        for answer in answers:
            if isinstance(answer, AttributeError):
                raise answer
        if calls[0].verb == "set":
            for recipe, share in zip(self.recipes, shares):
                recipe.assigned = {**recipe.assigned, calls[0].name: share}
        return [result for answer in answers for result in answer]

    def drop_requests(self) -> None:
        """Waits for the open ones, and ignores their answers."""
        for index in list(self.busy):
            self.busy.discard(index)
            self._await(index)

    def _await(self, index: int) -> Answer:
        span, silence, timeout = self.spans[index], 0.0, SILENCE_SECONDS
        while (answer := self.workers[index].result(timeout)) is None:
            silence = timeout = silence + timeout
            warnings.warn(
                f"The worker for environments {span[0]} to {span[-1]} has not answered for {silence:g} seconds, and "
                "the run is waiting for it. If one of them hangs, give its simulator a timeout, or train with IMPALA, "
                "which replaces such a worker.",
                stacklevel=1,
            )
        return answer
