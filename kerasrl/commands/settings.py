"""The settings of `kerasrl train`: from a TOML file, flags and `--set`, to one checked experiment."""

import dataclasses
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerasrl import _checks
from kerasrl.agents import presets
from kerasrl.agents.agent import Agent
from kerasrl.agents.assignments import OPTIMIZER_NAMES
from kerasrl.agents.settings import argument_names
from kerasrl.commands import names
from kerasrl.fitting.logs import check_info_keys

_MOST_BYTES, _MOST_SEEDS = 2**20, 1000
_EPOCHS = 20
_text = _checks.instance_of(str, '"text", in quotes')
_count = _checks.optional(_checks.count)


@dataclass
class Run:
    """All that decides a seed's result. `arguments` are the agent's, with those of the preset written out."""

    agent: str
    env: str
    preset: str | None = None
    steps: int | None = None
    minutes: float | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    num_envs: int | None = None
    workers: int = 0
    max_episode_steps: int | None = None
    validation_env: str | None = None
    validation_episodes: int = 10
    episodes: int = 20
    stop_at: float | None = None
    info_keys: Any = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("steps", "epochs", "steps_per_epoch", "num_envs", "max_episode_steps"):
            setattr(self, name, _count(name, getattr(self, name)))
        for name in ("validation_episodes", "episodes"):
            setattr(self, name, _checks.count(name, getattr(self, name)))
        self.workers = _checks.integer(0)("workers", self.workers)
        self.minutes = _checks.optional(_checks.positive)("minutes", self.minutes)
        self.stop_at = _checks.optional(_checks.number())("stop_at", self.stop_at)
        if not isinstance(self.info_keys, str | list | dict):
            raise TypeError(f'Expected `info_keys` to be like ["cost"]. Received: {self.info_keys!r}.')
        self.info_keys = check_info_keys(self.info_keys)
        if self.steps is None and self.minutes is None:
            raise ValueError("Give a budget: `steps`, `minutes` or both.")
        if self.epochs and (self.steps is None or self.steps_per_epoch):
            raise ValueError("`epochs` splits `steps`. Give it with `steps`, and without `steps_per_epoch`.")

    def make_agent(self, seed: int) -> Agent:
        arguments, optimizers = presets.split(self.arguments)
        agent = names.agent_class(self.agent)(seed=seed, **arguments)
        agent.compile(**optimizers)
        return agent

    def budget(self, cycle: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        if self.steps is None:
            return {"steps": 10**12, "steps_per_epoch": self.steps_per_epoch or 50_000}
        if self.steps_per_epoch:
            return {"steps": self.steps, "steps_per_epoch": self.steps_per_epoch}
        return {"steps": self.steps, "epochs": self.epochs or max(min(_EPOCHS, self.steps // cycle), 1)}

    def to_json(self, seed: int) -> str:
        return json.dumps({"seed": seed, **dataclasses.asdict(self)}, indent=2) + "\n"

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """From what an earlier command wrote with `to_json`."""
        ours, theirs = (_flat(values) for values in (json.loads(self.to_json(saved["seed"])), saved))
        keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
        return [f"{key} was {_shown(theirs.get(key))}, and is now {_shown(ours.get(key))}" for key in keys]


@dataclass
class Experiment:
    run: Run
    seeds: list[int]
    out: Path
    jobs: int


RUN_KEYS = [entry.name for entry in dataclasses.fields(Run) if entry.name != "arguments"]
OWN_KEYS = [*RUN_KEYS, "seeds", "out", "jobs"]


def read_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over {_MOST_BYTES:,} bytes, so it is no file of settings.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f'{path} is not TOML: {error}. Write lines such as `env = "CartPole-v1"`.') from error
    settings = {key.replace("-", "_"): value for key, value in values.items()}
    if len(settings) < len(values):
        raise ValueError(f"{path} has a key twice, once with - and once with _. Keep one.")
    return settings


def read_value(text: str) -> Any:
    """A value on the command line is TOML, but text needs no quotes, and Python's spellings will do."""
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(text)
        except ValueError:
            return {"True": True, "False": False, "None": None}.get(text, text)


def read_assignment(text: str) -> dict[str, Any]:
    """`key=value`, where the key "a.b" is inside the table "a"."""
    path, equals, written = text.partition("=")
    if not equals:
        raise ValueError(f"Expected `--set key=value`. Received: {text}.")
    value = read_value(written.strip())
    for key in reversed(path.strip().replace("-", "_").split(".")):
        value = {key: value}
    return value


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A table changes the keys that it has. One that names a `class` replaces the whole table."""
    merged = dict(base)
    for key, value in changes.items():
        edits = isinstance(value, Mapping) and isinstance(base.get(key), Mapping) and "class" not in value
        merged[key] = merge(base[key], value) if edits else value
    return merged


def make_experiment(values: Mapping[str, Any]) -> Experiment:
    """Checks all that can be checked without training."""
    for key in ("agent", "env"):
        if key not in values:
            typos = [other for other in values if _checks.nearest(other, [key])]
            hint = f" `{typos[0]}` is no setting. Did you mean `{key}`?" if typos else ""
            raise ValueError(f"No `{key}` is given.{hint} Start as in `kerasrl train PPO CartPole-v1`, or with a file.")
    cls = names.agent_class(_text("agent", values["agent"]))
    known = [*OWN_KEYS, *argument_names(cls), "learning_rate", *OPTIMIZER_NAMES]
    known.remove("seed")
    for key in values:
        if key not in known:
            hint = _checks.nearest("learning_rate" if key == "lr" else key, known)
            raise ValueError(f"`{key}` is no setting of a run or of {cls.__name__}.{hint}")
    preset = {} if values.get("preset") is None else presets.choose(cls.presets, values["preset"], cls.__name__)
    arguments = merge(preset, {key: value for key, value in values.items() if key not in OWN_KEYS})
    run = Run(**{key: values[key] for key in RUN_KEYS if key in values}, arguments=arguments)
    if ":" not in run.agent:
        run.agent = cls.__name__
    names.environment(_text("env", run.env))
    if run.validation_env is not None:
        names.environment(_text("validation_env", run.validation_env))
    run.make_agent(0)
    name = "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in f"{run.agent}-{run.env}")
    out = Path(_text("out", values.get("out", f"runs/{name}"))).expanduser()
    if "://" in values.get("out", ""):
        raise ValueError(f"Expected `out` to be a local folder. Received: {values['out']}.")
    return Experiment(run, _seeds(values.get("seeds", 1)), out, _checks.count("jobs", values.get("jobs", 1)))


def _seeds(value: object) -> list[int]:
    seeds = value if isinstance(value, list) else range(_checks.count("seeds", value))
    if len(seeds) > _MOST_SEEDS:
        raise ValueError(f"`seeds` counts the runs, up to {_MOST_SEEDS:,}. For one with that seed, write [{value}].")
    checked = [_checks.integer(0)("seeds", seed) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"Expected `seeds` to be a count, or a list of different seeds. Received: {value}.")
    return checked


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**{key: value for key, value in settings.items() if key != "arguments"}, **settings["arguments"]}


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value)
