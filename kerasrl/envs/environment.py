"""What counts as an environment, and how to look through its wrappers."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import gymnasium

Info = Mapping[str, Any]


class Env(Protocol):
    """One environment or a vector of them. What its methods take and return depends on its API's age."""

    def reset(self, *arguments: Any, **keywords: Any) -> Any: ...

    def step(self, action: Any, /) -> Any: ...


def is_instance(env: object) -> TypeGuard[Any]:
    """Whether `env` is an `Env`. It may have any other attribute too, hence the type."""
    return hasattr(env, "step") and hasattr(env, "reset") and not isinstance(env, type)


def vector_size(env: object) -> int:
    """How many environments `env` holds, or 0 if it is a single one."""
    return int(getattr(env, "num_envs", 0)) if hasattr(env, "single_action_space") else 0


def layers(env: object) -> list[object]:
    """`env` and all that it wraps, outermost first, with the members of a vector that lives in this process."""
    found, seen = [env], {id(env)}
    for layer in found:
        members = getattr(layer, "envs", None) if vector_size(layer) else None
        members = members if isinstance(members, list | tuple) else ()
        for inner in (getattr(layer, "env", None), getattr(layer, "unwrapped", None), *members):
            if is_instance(inner) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def attribute(env: object, name: str) -> Any:
    """An attribute of `env` or of what it wraps, or None."""
    try:
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    except AttributeError:
        return None


def jax_kind(env: object) -> str | None:
    """The library whose kind it is, if any. gymnax's may come with its parameters, as from `gymnax.make`."""
    if isinstance(env, tuple) and len(env) == 2:
        return "gymnax" if jax_kind(env[0]) == "gymnax" else None
    if isinstance(env, type | gymnasium.Env | gymnasium.vector.VectorEnv):
        return None
    if all(hasattr(type(env), name) for name in ("initial", "transition", "observation", "reward", "terminal")):
        return "FuncEnv"
    if all(hasattr(type(env), name) for name in ("reset", "step", "observation_size", "action_size", "backend")):
        return "Brax"
    return "gymnax" if hasattr(env, "step_env") and hasattr(env, "default_params") else None
