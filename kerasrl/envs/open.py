"""From whatever a user passes as `env` to a pool of environments, or of games."""

import functools
from collections.abc import Callable

from kerasrl import _checks
from kerasrl.envs.environment import is_instance, vector_size
from kerasrl.envs.games.versus import IN_PLAY, Versus
from kerasrl.envs.host import Recipe
from kerasrl.envs.make import MOST_OBJECTS, Fallback, make_pool, pool_of, tensor_pool
from kerasrl.envs.pool import Pool
from kerasrl.envs.ray import RayVectorEnv
from kerasrl.envs.tensor_env import TensorEnv, is_tensor_env
from kerasrl.envs.worker_group import WorkerGroup, maker_of
from kerasrl.envs.worker_pool import WorkerPool
from kerasrl.envs.workers import Worker


def open_pool(
    env: object,
    fallback: Fallback,
    *,
    num_envs: int | None = None,
    default_num_envs: int = 1,
    workers: int = 0,
    max_steps: int | None = None,
    default_copies: int | None = None,
) -> Pool:
    """`default_copies` replaces `default_num_envs` for a `TensorEnv`, whose copies cost almost nothing."""
    num_envs = _checks.optional(_checks.integer(1, MOST_OBJECTS if workers else 2**20))("num_envs", num_envs)
    workers = _checks.integer(0, 1024)("workers", workers)
    open_any: Callable[[object], Pool | Versus] = functools.partial(
        _open,
        fallback=fallback,
        num_envs=num_envs,
        default_num_envs=default_num_envs,
        workers=workers,
        max_steps=max_steps,
        default_copies=default_copies,
    )
    opened = env if isinstance(env, Versus) else open_any(env)
    if not isinstance(opened, Versus):
        return opened
    games = open_any(opened.game)
    if isinstance(games, Versus) or games.roster is None:
        games.close()
        raise TypeError(f"Expected the `game` of a `Versus` to make a PettingZoo game. Received: {opened.game!r:.200}.")
    games.versus = opened
    IN_PLAY.add(games)
    return games


def _open(
    env: object,
    fallback: Fallback,
    num_envs: int | None,
    default_num_envs: int,
    workers: int,
    max_steps: int | None,
    default_copies: int | None,
) -> Pool | Versus:
    if workers and (is_tensor_env(env) or (isinstance(env, type) and issubclass(env, TensorEnv))):
        raise ValueError(
            "All copies of a TensorEnv run in one compiled call. Leave out `workers`, and raise `num_envs`."
        )
    if is_tensor_env(env):
        return tensor_pool(env, num_envs or default_copies or default_num_envs, max_steps)
    if is_instance(env):
        if num_envs not in (None, vector_size(env) or 1) or workers:
            raise ValueError(
                "`num_envs` and `workers` need an id or a function that makes the environment, as in "
                f"`fit(lambda: MyEnv(), num_envs=8)`. Received an environment that is already made: {env!r}."
            )
        if isinstance(env, RayVectorEnv):
            return env.lend(max_steps)
        return pool_of([env], fallback, max_steps, owned=False)
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(
            "Expected `env` to be a Gymnasium id, an object with `reset` and `step`, or a function that "
            f"makes one. Logs go in a `kerasrl.Dataset`. Received: {env!r:.200}."
        )
    make = maker_of(env, max_steps)
    if not workers:
        return make_pool(make, fallback, num_envs, default_num_envs, max_steps, default_copies)
    recipe = Recipe(make, num_envs or max(default_num_envs, workers), fallback, max_steps)
    return WorkerPool(WorkerGroup(Worker, recipe, workers))
