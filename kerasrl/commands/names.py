"""From the text that names an agent or an environment to the thing itself."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from kerasrl import _checks
from kerasrl.agents.a2c import A2C
from kerasrl.agents.agent import Agent
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.dqn import DQN
from kerasrl.agents.impala import IMPALA
from kerasrl.agents.iql import IQL
from kerasrl.agents.ppo import PPO
from kerasrl.agents.sac import SAC
from kerasrl.agents.td3 import TD3
from kerasrl.commands import modules

_AGENTS = {cls.__name__: cls for cls in (A2C, DDPG, DQN, IMPALA, IQL, PPO, SAC, TD3)}


def agent_class(name: str) -> type[Agent]:
    if ":" not in name:
        if name.upper() not in _AGENTS:
            hint = _checks.nearest(name.upper(), _AGENTS)
            raise ValueError(
                f"There is no agent {name!r}.{hint} Name one of {', '.join(_AGENTS)}, auto, or module:Class."
            )
        return _AGENTS[name.upper()]
    found = _attribute(name)
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise TypeError(f"Expected {name} to be a subclass of an agent. Received: {found!r}.")
    return found


def environment(
    name: str, kwargs: Mapping[str, object] | None = None, max_episode_steps: int | None = None
) -> str | Callable[..., object]:
    """An id, or a function. "module:Id-v0" is Gymnasium's way to name an id that a module registers.

    Args:
        kwargs: For the environment's constructor, or the function.
        max_episode_steps: Replaces the limit of an id that has `kwargs`, as `fit` does for a bare one.
    """
    path, _, rest = name.rpartition(":")
    module = modules.load(path) if path else None
    versions = [key for key in gymnasium.registry if key.startswith(f"{rest}-v")]
    if path and rest.isidentifier() and rest not in gymnasium.registry and (hasattr(module, rest) or not versions):
        if not callable(found := _attribute(name)):
            raise TypeError(f"Expected {name} to be a function or a class that makes an environment.")
        if kwargs:
            _require_takes(name, found, kwargs)
        return functools.partial(found, **kwargs) if kwargs else found
    if versions and not re.search(r"-v\d+$", rest):
        raise ValueError(f"Name a version, so that the run can be repeated: {', '.join(versions)}.")
    spec = gymnasium.spec(rest)
    if not kwargs:
        return rest
    make = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    own = inspect.signature(gymnasium.make).parameters
    _require_takes(name, make, spec.kwargs | {key: value for key, value in kwargs.items() if key not in own})
    arguments: dict[str, Any] = {"max_episode_steps": max_episode_steps, **kwargs}
    return functools.partial(gymnasium.make, spec, **arguments)


def rendering(env: str | Callable[..., object]) -> str | Callable[[], object]:
    """The same, but with a function asked for frames, if it takes a `render_mode`."""
    if isinstance(env, str):
        return env
    parameters = inspect.signature(env).parameters.values()
    takes_mode = any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)
    return functools.partial(env, render_mode="rgb_array") if takes_mode else env


def _attribute(name: str) -> Any:
    path, _, attribute = name.rpartition(":")
    module = modules.load(path)
    if not hasattr(module, attribute):
        raise ValueError(f"{path} has no `{attribute}`.{_checks.nearest(attribute, vars(module))}")
    return getattr(module, attribute)


def _require_takes(name: str, make: Any, kwargs: Mapping[str, object]) -> None:
    try:
        signature = inspect.signature(make)
    except ValueError:
        # A compiled function may not tell.
        return
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in kwargs.keys() - signature.parameters.keys():
            raise ValueError(f"{name} has no argument `{key}`.{_checks.nearest(key, signature.parameters)}")
