"""From the text that names an agent or an environment to the thing itself."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium

from kerasrl import _checks
from kerasrl.agents.a2c import A2C
from kerasrl.agents.agent import Agent
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.dqn import DQN
from kerasrl.agents.impala import IMPALA
from kerasrl.agents.ppo import PPO
from kerasrl.agents.sac import SAC
from kerasrl.agents.td3 import TD3

_AGENTS = {cls.__name__: cls for cls in (A2C, DDPG, DQN, IMPALA, PPO, SAC, TD3)}


def agent_class(name: str) -> type[Agent]:
    if ":" not in name:
        if name.upper() not in _AGENTS:
            hint = _checks.nearest(name.upper(), _AGENTS)
            raise ValueError(f"There is no agent {name!r}.{hint} Name one of {', '.join(_AGENTS)}, or module:Class.")
        return _AGENTS[name.upper()]
    found = _attribute(name)
    if not (isinstance(found, type) and issubclass(found, Agent)):
        raise TypeError(f"Expected {name} to be a subclass of an agent. Received: {found!r}.")
    return found


def environment(name: str) -> str | Callable[..., object]:
    """An id, or a function. "module:Id-v0" is Gymnasium's way to name an id that a module registers."""
    module, _, rest = name.rpartition(":")
    if module and rest.isidentifier():
        if not callable(found := _attribute(name)):
            raise TypeError(f"Expected {name} to be a function or a class that makes an environment.")
        return found
    if module:
        _import(module)
    if not re.search(r"-v\d+$", rest) and (known := [key for key in gymnasium.registry if key.startswith(f"{rest}-v")]):
        raise ValueError(f"Name a version, so that the run can be repeated: {', '.join(known)}.")
    gymnasium.spec(rest)
    return rest


def rendering(env: str | Callable[..., object]) -> str | Callable[[], object]:
    """The same, but with a function asked for frames, if it takes a `render_mode`."""
    if isinstance(env, str):
        return env
    parameters = inspect.signature(env).parameters.values()
    takes_mode = any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)
    return functools.partial(env, render_mode="rgb_array") if takes_mode else env


def _attribute(name: str) -> Any:
    path, _, attribute = name.rpartition(":")
    module = _import(path)
    if not hasattr(module, attribute):
        raise ValueError(f"{path} has no `{attribute}`.{_checks.nearest(attribute, vars(module))}")
    return getattr(module, attribute)


def _import(name: str) -> object:
    """A module's name, which may be in the working folder, or a file's path."""
    folder, module = (
        (str(Path(name).resolve().parent), Path(name).stem) if name.endswith(".py") else (os.getcwd(), name)
    )
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if module.partition(".")[0] not in sys.modules and importlib.util.find_spec(module.partition(".")[0]) is None:
        raise ValueError(f"There is no module `{module}` in {folder}, and none is installed.")
    return importlib.import_module(module)
