"""From whatever a user passes as `env` to a pool."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from kerasrl.envs.interface import Interface
from kerasrl.envs.local import LocalPool
from kerasrl.envs.pool import Pool
from kerasrl.envs.spaces import as_gymnasium
from kerasrl.envs.vector import VectorPool, vector_size

# The observation and action spaces to assume for an environment that declares none.
Fallback = tuple[gymnasium.Space | None, gymnasium.Space | None]


def open_pool(
    env: Any,
    fallback: Fallback,
    *,
    num_envs: int | None = None,
    default_num_envs: int = 1,
    workers: int = 0,
    max_steps: int | None = None,
) -> Pool:
    if is_instance(env):
        if num_envs not in (None, vector_size(env) or 1) or workers:
            raise ValueError(
                "`num_envs` and `workers` need an id or a function that makes the environment, as in "
                f"`fit(lambda: MyEnv(), num_envs=8)`. Received an environment that is already made: {env!r}."
            )
        return _pool_of([env], fallback, max_steps, owned=False)
    if isinstance(env, str):
        # The user's limit replaces the id's own, so it may be longer.
        env = partial(gymnasium.make, env, max_episode_steps=max_steps)
    if not callable(env):
        raise TypeError(
            "Expected `env` to be a Gymnasium id, an object with `reset` and `step`, or a function that "
            f"makes one. Received: {env!r:.200}."
        )
    return make_pool(env, fallback, num_envs, default_num_envs, max_steps)


def is_instance(env: Any) -> bool:
    return hasattr(env, "step") and hasattr(env, "reset") and not isinstance(env, type)


def make_pool(
    make: Callable[[], Any], fallback: Fallback, num_envs: int | None, default_num_envs: int, max_steps: int | None
) -> Pool:
    envs = [make()]
    if not is_instance(envs[0]):
        raise TypeError(f"Expected the `env` function to return an environment. Received: {envs[0]!r:.200}.")
    try:
        if size := vector_size(envs[0]):
            if num_envs not in (None, size):
                raise ValueError(f"`num_envs` is {num_envs}, but `env` makes a vector of {size}. Leave it out.")
        else:
            envs.extend(make() for _ in range((num_envs or default_num_envs) - 1))
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            envs = []
            raise ValueError("The `env` function returned one object twice. Make a new environment in each call.")
        return _pool_of(envs, fallback, max_steps, owned=True)
    except BaseException:
        for env in envs:
            getattr(env, "close", lambda: None)()
        raise


def _pool_of(envs: list[Any], fallback: Fallback, max_steps: int | None, owned: bool) -> Pool:
    env = envs[0]
    prefix = "single_" if vector_size(env) else ""
    if not prefix and hasattr(env, "step_async"):
        raise TypeError(
            f"{type(env).__name__} is not a Gymnasium vector environment. Pass a function that makes one "
            "environment, and `num_envs`."
        )
    found = []
    for name, default in zip(("observation_space", "action_space"), fallback):
        space = getattr(env, prefix + name, None)
        if space is None and default is None:
            raise ValueError(f"The environment has no `{name}`. Add it there, or pass `{name}=` to the agent.")
        found.append(as_gymnasium(name, default if space is None else space))
    interface = Interface(*found)
    return VectorPool(env, interface, max_steps, owned) if prefix else LocalPool(envs, interface, max_steps, owned)
