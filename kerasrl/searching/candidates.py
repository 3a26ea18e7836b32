"""The agents that a search may try, from `candidates.toml`."""

import importlib.resources
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from kerasrl import _checks
from kerasrl.agents import presets
from kerasrl.agents.agent import Agent
from kerasrl.agents.assignments import OPTIMIZER_NAMES
from kerasrl.agents.dqn import DQN
from kerasrl.agents.iql import IQL
from kerasrl.agents.ppo import PPO
from kerasrl.agents.sac import SAC
from kerasrl.agents.settings import argument_names
from kerasrl.agents.td3 import TD3

_AGENTS: dict[str, type[Agent]] = {cls.__name__: cls for cls in (PPO, DQN, SAC, TD3, IQL)}


@dataclass(frozen=True)
class Candidate:
    """`settings` leave out those that the user has fixed."""

    name: str = field(compare=False)
    agent: str
    preset: str | None
    settings: Mapping[str, Any]
    num_envs: int | None

    def make(self, fixed: Mapping[str, object], seed: int) -> Agent:
        cls, settings = _AGENTS[self.agent], {**self.settings, **fixed, "seed": seed}
        if self.preset:
            return cls.from_preset(self.preset, **settings)
        arguments, optimizers = presets.split(settings)
        agent = cls(**arguments)
        agent.compile(**optimizers)
        return agent

    def code(self, fixed: Mapping[str, object], seed: int) -> str:
        """Python that does what `make` does. An object of the user's goes by its argument's name."""
        settings = {**self.settings, **fixed, "seed": seed}
        if self.preset:
            return f'agent = kerasrl.{self.agent}.from_preset("{self.preset}", {_written(settings)})'
        if "learning_rate" in settings:
            settings["optimizer"] = {"learning_rate": settings.pop("learning_rate")}
        optimizers = {name: settings.pop(name) for name in list(settings) if name.endswith("optimizer")}
        return f"agent = kerasrl.{self.agent}({_written(settings)})\nagent.compile({_written(optimizers)})"


def choose(traits: Collection[str], fixed: Mapping[str, object], takes_copies: bool) -> list[Candidate]:
    """Those that suit the traits and take the fixed arguments, the most promising first."""
    rows = [row for row in _rows() if set(row["needs"]) <= set(traits)]
    if not rows:
        raise ValueError("On logs, `search` needs Discrete actions or a Box with bounds. Fit an agent yourself.")
    takes = {row["agent"]: _argument_names(_AGENTS[row["agent"]]) for row in rows}
    known = set().union(*takes.values())
    for name in fixed.keys() - known:
        hint = _checks.nearest(name, [*known, "minutes", "validation_env", "jobs", "max_episode_steps"])
        raise TypeError(f"`{name}` is no argument of `search`, or of the agents that suit: {', '.join(takes)}.{hint}")
    chosen: list[Candidate] = []
    for row in rows:
        replaced = {*fixed, *(["learning_rate"] if "optimizer" in fixed else [])}
        settings = {name: value for name, value in row.get("settings", {}).items() if name not in replaced}
        copies = row.get("num_envs") if takes_copies else None
        candidate = Candidate(row["name"], row["agent"], row.get("preset"), settings, copies)
        if fixed.keys() <= takes[row["agent"]] and candidate not in chosen:
            chosen.append(candidate)
    if not chosen:
        raise TypeError(f"None of {', '.join(takes)} takes all of these arguments: {', '.join(fixed)}.")
    return chosen


def argument_names_of_all() -> set[str]:
    return set().union(*map(_argument_names, _AGENTS.values()))


def _rows() -> list[dict[str, Any]]:
    text = importlib.resources.files(__package__).joinpath("candidates.toml").read_text("utf-8")
    return list(tomllib.loads(text)["candidate"])


def _argument_names(cls: type) -> set[str]:
    return {*argument_names(cls), "learning_rate", *OPTIMIZER_NAMES}


def _written(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={repr(value) if _is_plain(value) else name}" for name, value in settings.items())


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, int, float, bool)
