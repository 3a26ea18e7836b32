"""Actors on a Ray cluster."""

import collections
import contextlib
import functools
import pickle
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from kerasrl._checks import count, require
from kerasrl.envs.environment import Info
from kerasrl.envs.host import Answer, Call, Recipe, encode
from kerasrl.envs.worker_group import WorkerFailed, WorkerGroup, WorkerHandle, maker_of
from kerasrl.envs.worker_pool import WorkerPool
from kerasrl.spaces.observations import BadValue

# How long an actor has to finish a step that nobody wants any more, or to close its environments.
_GRACE_SECONDS = 5.0


class RayVectorEnv(VectorEnv):
    """A Gymnasium vector environment on the Ray cluster that you started with `ray start`.

    Any agent can fit on it, and IMPALA drives it asynchronously. It uses this process's connection to Ray, and
    without one calls `ray.init(address="auto")`, which joins a cluster and never starts one.

    Example:

    ```python
    env = kerasrl.envs.RayVectorEnv(lambda: gymnasium.make("CartPole-v1"), num_envs=64, workers=16)
    agent = kerasrl.IMPALA()
    agent.compile()
    agent.fit(env, steps=1_000_000)
    env.close()
    ```

    Args:
        make_env: A function that makes one environment or game, or a Gymnasium id. It is sent by cloudpickle.
        num_envs: How many environments there are in all.
        workers: How many Ray actors share them. By default each environment has its own. Fewer actors cost
            the learner less a step, but an actor's environments wait for each other.
    """

    def __init__(self, make_env: Callable[[], object] | str, *, num_envs: int, workers: int | None = None) -> None:
        self.num_envs = count("num_envs", num_envs)
        workers = self.num_envs if workers is None else count("workers", workers)
        if not (isinstance(make_env, str) or callable(make_env)):
            raise TypeError(
                "Expected `make_env` to be a Gymnasium id or a function that makes an environment, as in "
                f"`lambda: MyEnv()`. Received: {make_env!r:.200}."
            )
        _join_cluster()
        self._pool = _ClusterPool(Recipe(maker_of(make_env), self.num_envs, (None, None), None), workers)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self._pool.spec.observations.space
        self.single_action_space = self._pool.spec.actions.space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        # Which environments the next step resets. None until there are episodes to go on with.
        self._ended: np.ndarray | None = None
        # Under a vector wrapper, this is where an agent finds the masks.
        self._pool.group.request(0, "has_mask_method")
        if self._pool.group.result(0):
            self.action_masks = lambda: self._pool.call([Call("action_masks")] * self.num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, object] | None = None
    ) -> tuple[Any, dict[str, object]]:
        """Starts new episodes, environment `i` with `seed + i` or `seed[i]`. Replaces actors that are lost."""
        if self._pool.roster is not None:
            raise ValueError("A RayVectorEnv of games has no vector API. Pass it to `fit`, `evaluate` or `Versus`.")
        seeds: Sequence[int | None]
        if isinstance(seed, int | np.integer):
            seeds = range(seed, seed + self.num_envs)
        else:
            seeds = [None] * self.num_envs if seed is None else seed
        if len(seeds) != self.num_envs:
            raise ValueError(f"Expected `seed` to be one number, or a list of {self.num_envs}. Received: {seed!r}.")
        if "reset_mask" in (options or {}):
            raise ValueError("RayVectorEnv resets all its environments together. Leave out `reset_mask`.")
        self._start_over(None)
        calls = [Call("reset", keywords={"seed": own, "options": options}) for own in seeds]
        observations, infos = zip(*self._pool.call(calls))
        self._ended = np.zeros(self.num_envs, bool)
        return self._batch(observations, infos)

    def step(self, actions: object) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, object]]:
        """Steps all environments. One whose episode ended in the last step is reset in this one."""
        self._require_free()
        if (ended := self._ended) is None:
            raise ResetNeeded("Call `reset` before `step`: at first, after an error, and after `fit` or `evaluate`.")
        each = list(iterate(self.action_space, actions))
        if len(each) != self.num_envs:
            raise ValueError(f"Expected {self.num_envs} actions, one for each environment. Received: {len(each)}.")
        self._ended = None
        results = self._pool.call([Call("reset") if end else Call("step", (a,)) for end, a in zip(ended, each)])
        rows = [(result[0], 0.0, False, False, result[1]) if end else result for end, result in zip(ended, results)]
        observations, rewards, terminations, truncations, infos = zip(*rows)
        terminated, truncated = np.array(terminations, bool), np.array(truncations, bool)
        observation, info = self._batch(observations, infos)
        self._ended = terminated | truncated
        return observation, np.array(rewards, np.float64), terminated, truncated, info

    def close_extras(self, **kwargs: object) -> None:
        """Closes the environments and ends the actors. The cluster, and the connection to it, stay."""
        with contextlib.suppress(ConnectionError):
            self._pool.drain(self._pool.group.busy)
        self._pool.group.stop()

    def lend(self, max_steps: int | None) -> WorkerPool:
        """The actors, for `fit` or `evaluate` to drive until it closes the pool."""
        self._start_over(max_steps)
        self._pool.lent = True
        return self._pool

    def _start_over(self, max_steps: int | None) -> None:
        self._require_free()
        self._ended = None
        self._pool.revive(max_steps)

    def _require_free(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("This RayVectorEnv is closed. Make a new one.")
        if self._pool.lent:
            raise ValueError("This RayVectorEnv is in use by a `fit` or `evaluate` that is running. Make a second one.")

    def _batch(self, observations: Sequence[object], infos: Sequence[Info]) -> tuple[Any, dict[str, object]]:
        space = self.single_observation_space
        merged: dict[str, object] = {}
        for row, info in enumerate(infos):
            merged = self._add_info(merged, dict(info), row)
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, observations, empty), merged


class _ClusterPool(WorkerPool):
    """A pool that outlives each `fit`: `close` only hands it back."""

    def __init__(self, recipe: Recipe, workers: int) -> None:
        self.lent = False
        self.group = WorkerGroup(lambda: _RayWorker(_choose_node(self.group.workers)), recipe, workers)
        super().__init__(self.group)

    def close(self) -> None:
        self.lent = False

    def revive(self, max_steps: int | None) -> None:
        """Forgets the last user, and replaces the actors that have died or hang since."""
        everyone = set(range(len(self.group.workers)))
        self.info_keys, self.step_keys, self.seed_stride, self.use_central = None, (), 0, False
        self.in_lockstep = True
        for recipe in self.group.recipes:
            recipe.max_steps = max_steps
        self.drain(self.group.busy)
        idle = everyone - self.group.busy
        for index in idle:
            self.group.request(index, "limit", max_steps)
        answers = self.drain(idle)
        lost = sorted(everyone - answers.keys())
        for index in lost:
            warnings.warn(f"Actor {index} is being replaced. It has died or does not answer.", stacklevel=1)
            self.replace(index)
        answers |= {index: self.group.result(index).time_limited for index in lost}
        self.time_limited = bool(answers[0])

    def drain(self, indices: Iterable[int]) -> dict[int, object]:
        """The results of those actors that succeed soon. Those that do not answer stay busy."""
        waiting, answers = {self.group.workers[index]: index for index in indices}, {}
        deadline = time.monotonic() + _GRACE_SECONDS
        while waiting and (left := deadline - time.monotonic()) > 0:
            for index in map(waiting.pop, self.group.workers[0].wait(list(waiting), left)):
                with contextlib.suppress(WorkerFailed, BadValue):
                    answers[index] = self.group.result(index)
        return answers

    def call(self, calls: Sequence[Call]) -> list[Any]:
        """Calls one method of each environment."""
        for index, span in enumerate(self.group.spans):
            self.group.request(index, "call", [calls[row] for row in span])
        return [result for index in range(len(self.group.spans)) for result in self.group.result(index)]


class _RayWorker(WorkerHandle):
    def __init__(self, node: str | None) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves no CPU, so the actors of a lost node always fit on the nodes that are left.
        # With no options, Ray waits for a node that has CPUs, and reserves none either.
        place = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, False)} if node else {}
        self._handle = _connected_ray().remote(enable_task_events=False, **place)(_host_class()).remote()
        self._greeting = self._handle.greet.remote()
        self.node, self.stopped = node, False
        self.reply: object = None

    def request(self, method: str, *arguments: object) -> None:
        _connected_ray()
        self.reply = self._handle.answer.remote(encode(method, *arguments))

    def result(self, timeout: float) -> Answer | None:
        ray = _connected_ray()
        try:
            return pickle.loads(ray.get(self.reply, timeout=timeout))
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError as error:
            raise WorkerFailed(str(error)) from None

    def started(self) -> bool:
        ray = _connected_ray()
        try:
            return ray.get(self._greeting, timeout=0)
        except ray.exceptions.RayError:
            return False

    def stop(self, gently: bool) -> None:
        self.stopped = True
        # Actors end with the connection, so without one there is nothing to do.
        with contextlib.suppress(ConnectionError):
            if gently:
                self.request("close")
                self.wait([self], _GRACE_SECONDS)
            _connected_ray().kill(self._handle)

    @classmethod
    def wait(cls, actors: Sequence[Self], timeout: float) -> list[Self]:
        ray, replies = _connected_ray(), [actor.reply for actor in actors]
        ready, rest = ray.wait(replies, timeout=timeout)
        # Ray returns no more than it was asked to wait for.
        if ready and rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        found = set(ready)
        return [actor for actor in actors if actor.reply in found]


def _choose_node(known: Sequence[WorkerHandle]) -> str | None:
    """The node with the fewest actors for each CPU. Ray's own spreading goes by reservations, so it is uneven."""
    actors = [actor for actor in known if isinstance(actor, _RayWorker)]
    nodes = [node for node in _connected_ray().nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cpus = {node["NodeID"]: node["Resources"]["CPU"] for node in nodes}
    load = collections.Counter(actor.node for actor in actors)
    # Ray lists a dead node as alive for up to a minute, so a replacement goes elsewhere if it can.
    suspects = {actor.node for actor in actors if actor.stopped}
    return min(cpus, key=lambda node: (node in suspects, (load[node] + 1) / cpus[node]), default=None)


@functools.cache
def _host_class() -> type:
    """The class that Ray runs.

    It is local and uses no global, so it is pickled by value, and loading it does not run `import kerasrl`,
    which loads Keras. Messages are bytes for the same reason.
    """

    class EnvironmentActor:
        def __init__(self) -> None:
            import importlib.util
            import pathlib
            import runpy
            import sys

            if "kerasrl" not in sys.modules:
                spec = importlib.util.find_spec("kerasrl")
                if spec is None or spec.origin is None:
                    raise ImportError(f"Every node needs kerasrl, and {sys.executable} on this one does not have it.")
                runpy.run_path(str(pathlib.Path(spec.origin).parent / "envs" / "worker_entry.py"))["defer_package"]()
            self._server = importlib.import_module("kerasrl.envs.host").EnvHost()

        def greet(self) -> bool:
            return True

        def answer(self, message: bytes) -> bytes:
            return self._server.answer(message)

    return EnvironmentActor


def _join_cluster() -> None:
    ray = require("ray", "ray", "RayVectorEnv")
    if ray.is_initialized():
        return
    try:
        ray.init(address="auto")
    except ConnectionError as error:
        error.add_note(
            "RayVectorEnv joins a running Ray cluster, and starts none. Run `ray start --head` on this machine, "
            "or `ray start --address=HEAD:6379` to make it a node of one, with that cluster's token."
        )
        raise


def _connected_ray() -> ModuleType:
    """The `ray` module. Without a connection, most of its functions would start a cluster of their own."""
    import ray

    if not ray.is_initialized():
        raise ConnectionError("Ray was shut down, which ended the actors of this RayVectorEnv. Make a new one.")
    return ray
