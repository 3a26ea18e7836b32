"""Pools of environments in this process."""

from collections.abc import Callable

import gymnasium

from kerasrl.envs.environment import Env, is_instance, vector_size
from kerasrl.envs.games.game_pool import GamePool
from kerasrl.envs.games.roster import is_game
from kerasrl.envs.games.versus import Versus
from kerasrl.envs.leases import close_unleased
from kerasrl.envs.local import LocalPool
from kerasrl.envs.pool import Pool
from kerasrl.envs.tensor_env import is_tensor_env
from kerasrl.envs.vector import VectorPool
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.spec import Spec

# The observation and action spaces to assume for an environment that declares none.
Fallback = tuple[gymnasium.Space | None, gymnasium.Space | None]
MOST_OBJECTS = 16_384


def make_pool(
    make: Callable[[], object],
    fallback: Fallback,
    num_envs: int | None,
    default_num_envs: int,
    max_steps: int | None,
    default_copies: int | None = None,
) -> Pool | Versus:
    """`default_copies` replaces `default_num_envs` for a `TensorEnv`. A `Versus` makes its own copies."""
    if isinstance(first := make(), Versus):
        return first
    if is_tensor_env(first):
        return tensor_pool(first, num_envs or default_copies or default_num_envs, max_steps)
    envs = [_checked(first)]
    try:
        if size := vector_size(envs[0]):
            if num_envs not in (None, size):
                raise ValueError(f"`num_envs` is {num_envs}, but `env` makes a vector of {size}. Leave it out.")
        elif (num_envs or 1) > MOST_OBJECTS:
            raise ValueError(
                f"Expected `num_envs` to be at most {MOST_OBJECTS:,}, or a TensorEnv. Received: {num_envs:,}."
            )
        else:
            envs.extend(_checked(make()) for _ in range((num_envs or default_num_envs) - 1))
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            envs = []
            raise ValueError("The `env` function returned one object twice. Make a new environment in each call.")
        return pool_of(envs, fallback, max_steps, owned=True)
    except BaseException:
        close_unleased(envs)
        raise


def pool_of(envs: list[Env], fallback: Fallback, max_steps: int | None, owned: bool) -> Pool:
    env = envs[0]
    if is_game(env):
        return GamePool(envs, max_steps, owned)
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
            raise ValueError(
                f"The environment has no `{name}`. Set it in `__init__`, since it is read before `reset`, or pass "
                f"`{name}=` to the agent."
            )
        found.append(as_gymnasium(name, default if space is None else space))
    spec = Spec(*found)
    return VectorPool(env, spec, max_steps, owned) if prefix else LocalPool(envs, spec, max_steps, owned)


def tensor_pool(env: object, copies: int, max_steps: int | None) -> Pool:
    # Imported here, since a worker must not load Keras.
    from kerasrl.envs.tensor.tensor_pool import TensorPool

    return TensorPool(env, copies, max_steps)


def _checked(env: object) -> Env:
    if not is_instance(env):
        raise TypeError(f"Expected the `env` function to return an environment. Received: {env!r:.200}.")
    return env
