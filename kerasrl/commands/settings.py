"""The settings of `kerasrl train`: from a TOML file, flags and `--set`, to one checked experiment."""

import dataclasses
import functools
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium

from kerasrl import _checks
from kerasrl.agents import presets
from kerasrl.agents.agent import Agent
from kerasrl.agents.assignments import OPTIMIZER_NAMES
from kerasrl.agents.settings import argument_names
from kerasrl.commands import names
from kerasrl.fitting.logs import check_info_keys
from kerasrl.searching.candidates import argument_names_of_all

AUTO = "auto"
_MOST_BYTES, _MOST_SEEDS = 2**20, 1000
_EPOCHS = 20
_text = _checks.instance_of(str, '"text", in quotes')
_count = _checks.optional(_checks.count)
_ASSIGNMENT = re.compile(r"""((?:"[^"]*"|'[^']*'|[^="'])*)=(.*)""", re.DOTALL)


@dataclass
class Run:
    """All that decides a seed's result. `arguments` are the agent's, with those of the preset written out."""

    agent: str
    env: str
    env_kwargs: dict[str, Any] | None = None
    preset: str | None = None
    steps: int | None = None
    minutes: float | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    num_envs: int | None = None
    workers: int = 0
    max_episode_steps: int | None = None
    validation_env: str | None = None
    validation_env_kwargs: dict[str, Any] | None = None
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
        if "epoch" in self.info_keys:
            raise ValueError('A run counts an "epoch" of its own. Rename that entry of `info` and of `info_keys`.')
        for name in ("env_kwargs", "validation_env_kwargs"):
            setattr(self, name, check_kwargs(name, getattr(self, name)))
        if self.steps is None and self.minutes is None:
            raise ValueError("Give a budget: `steps`, `minutes` or both.")
        if self.epochs and self.steps_per_epoch:
            raise ValueError("`epochs` splits the budget. Give it without `steps_per_epoch`.")

    def environments(self) -> tuple[object, object]:
        """For training, and for validation."""
        env = names.environment(_text("env", self.env), self.env_kwargs, self.max_episode_steps)
        spec = gymnasium.registry.get(env_id := self.env.rpartition(":")[2])
        name, kwargs = self.validation_env, self.validation_env_kwargs
        if name is None:
            name, kwargs = self.env, _merge_deep(self.env_kwargs or {}, kwargs or {})
        validation_env = names.environment(_text("validation_env", name), kwargs, self.max_episode_steps)
        if spec is not None and gymnasium.registry.get(env_id) is not spec:
            raise ValueError(f"The module of {name} registers {env_id} again, in place of `env`'s. Give it another id.")
        return env, validation_env

    def make_agent(self, seed: int) -> Agent:
        arguments, optimizers = presets.split(self.arguments)
        agent = names.agent_class(self.agent)(seed=seed, **arguments)
        agent.compile(**optimizers)
        return agent

    def budget(self, cycle: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        totals = {"steps": self.steps, "minutes": self.minutes}
        if self.steps_per_epoch:
            return totals | {"steps_per_epoch": self.steps_per_epoch}
        most = _EPOCHS if self.steps is None else max(self.steps // cycle, 1)
        return totals | {"epochs": self.epochs or min(_EPOCHS, most)}

    def to_json(self, seed: int) -> str:
        return json.dumps({"seed": seed, **dataclasses.asdict(self)}, indent=2) + "\n"

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """From what an earlier command wrote with `to_json`."""
        ours, theirs = (_flat(values) for values in (json.loads(self.to_json(saved["seed"])), saved))
        keys = [key for key in {**ours, **theirs} if not _is_same(ours.get(key), theirs.get(key))]
        return [f"{key} was {_shown(theirs.get(key))}, and is now {_shown(ours.get(key))}" for key in keys]


@dataclass
class Experiment:
    run: Run
    seeds: list[int]
    out: Path
    jobs: int | None
    baseline: object = None


RUN_KEYS = [entry.name for entry in dataclasses.fields(Run) if entry.name != "arguments"]
OWN_KEYS = [*RUN_KEYS, "seeds", "out", "jobs", "baseline"]
# A search decides these itself.
_NOT_FOR_AUTO = ["preset", "steps", "epochs", "steps_per_epoch", "num_envs", "workers", "validation_episodes"]
_NOT_FOR_AUTO += ["stop_at", "info_keys"]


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
    """`key=value`, where the key "a.b" is inside the table "a". As in TOML, a part in quotes may hold anything."""
    if not (match := _ASSIGNMENT.fullmatch(text)) or not match[1].strip():
        raise ValueError(f"Expected `--set key=value`. Received: {text}.")
    parts = re.findall(r"""(?:"[^"]*"|'[^']*'|[^."'])+""", match[1])
    first, *inner = [re.sub(r"""^(["'])(.*)\1$""", r"\2", part.strip()) for part in parts] or [match[1]]
    first = first.replace("-", "_")
    # Inside other tables, the names are the user's.
    if first.endswith("optimizer") or first in presets.OBJECTS:
        inner = [key.replace("-", "_") for key in inner]
    value = read_value(match[2].strip())
    for key in reversed([first, *inner]):
        value = {key: value}
    return value


def read_assignments(texts: Iterable[str]) -> dict[str, Any]:
    """As one file would hold them, so that a `class` may come after its arguments."""
    return functools.reduce(_merge_deep, map(read_assignment, texts), {})


def override(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a file, with those of `--set` on top. A rate wins however either spells it."""
    base = dict(base)
    for values in (base, changes):
        if "learning_rate" in values and _has_rate(values.get("optimizer")):
            raise ValueError("`learning_rate` and `optimizer.learning_rate` are one setting. Give one of them.")
    if "learning_rate" in changes:
        for name, table in base.items():
            if name.endswith("optimizer") and _has_rate(table):
                rate = table["learning_rate"] if name == "optimizer" else None
                base[name] = {key: value for key, value in table.items() if key != "learning_rate"}
                if isinstance(rate, dict):
                    base["learning_rate"] = rate
    elif _has_rate(changes.get("optimizer")):
        base.pop("learning_rate", None)
    if isinstance(changes.get("info_keys"), dict) and isinstance(base.get("info_keys"), str | list):
        base["info_keys"] = check_info_keys(base["info_keys"])
    kwargs = [{key: value for key, value in each.items() if key.endswith("env_kwargs")} for each in (base, changes)]
    return presets.merge(base, changes) | _merge_deep(*kwargs)


def check_kwargs(name: str, kwargs: object) -> dict[str, Any] | None:
    if kwargs is not None and not isinstance(kwargs, dict):
        raise TypeError(f"Expected `{name}` to be a table, as in `--set {name}.size=8`. Received: {kwargs!r}.")
    try:
        json.dumps(kwargs)
    except TypeError:
        raise TypeError(
            f'`{name}` holds a date or a time. Write it as "text", in quotes. Received: {kwargs}.'
        ) from None
    return kwargs or None


def make_experiment(values: Mapping[str, Any]) -> Experiment:
    """Checks all that can be checked without training."""
    for key in ("agent", "env"):
        if key not in values:
            typos = [other for other in values if _checks.nearest(other, [key])]
            hint = f" `{typos[0]}` is no setting. Did you mean `{key}`?" if typos else ""
            raise ValueError(f"No `{key}` is given.{hint} Start as in `kerasrl train PPO CartPole-v1`, or with a file.")
    run = _auto_run(values) if _text("agent", values["agent"]).lower() == AUTO else _agent_run(values)
    name = "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in f"{run.agent}-{run.env}")
    out = Path(_text("out", values.get("out", f"runs/{name}"))).expanduser()
    if "://" in values.get("out", ""):
        raise ValueError(f"Expected `out` to be a local folder. Received: {values['out']}.")
    jobs = _count("jobs", values.get("jobs"))
    return Experiment(run, _seeds(values.get("seeds", 1)), out, jobs, values.get("baseline"))


def _refuse_unknown(values: Mapping[str, Any], arguments: Iterable[str], owner: str) -> None:
    known = [name for name in (*OWN_KEYS, *arguments, "learning_rate", *OPTIMIZER_NAMES) if name != "seed"]
    for key in values:
        if key not in known:
            hint = _checks.nearest("learning_rate" if key == "lr" else key, known)
            raise ValueError(f"`{key}` is no setting of a run or of {owner}.{hint}")


def _auto_run(values: Mapping[str, Any]) -> Run:
    _refuse_unknown(values, argument_names_of_all(), "an agent")
    if refused := [key for key in _NOT_FOR_AUTO if key in values]:
        raise ValueError(f"`auto` takes no `{refused[0]}`. Give it `minutes`, or name an agent.")
    own: dict[str, Any] = {"minutes": 5, **{key: values[key] for key in RUN_KEYS if key in values}, "agent": AUTO}
    run = Run(**own, arguments={key: value for key, value in values.items() if key not in OWN_KEYS})
    run.environments()
    return run


def _agent_run(values: Mapping[str, Any]) -> Run:
    cls = names.agent_class(values["agent"])
    _refuse_unknown(values, argument_names(cls), cls.__name__)
    if isinstance(rate := values.get("learning_rate"), dict) and "class" not in rate:
        # It edits the preset's schedule.
        others = {key: value for key, value in values.items() if key != "learning_rate"}
        values = _merge_deep(others, {"optimizer": {"learning_rate": rate}})
    preset = {} if values.get("preset") is None else presets.choose(cls.presets, values["preset"], cls.__name__)
    arguments = presets.merge(preset, {key: value for key, value in values.items() if key not in OWN_KEYS})
    run = Run(**{key: values[key] for key in RUN_KEYS if key in values}, arguments=arguments)
    if ":" not in run.agent:
        run.agent = cls.__name__
    run.environments()
    run.make_agent(0)
    return run


def _seeds(value: object) -> list[int]:
    seeds = value if isinstance(value, list) else range(_checks.count("seeds", value))
    if len(seeds) > _MOST_SEEDS:
        raise ValueError(f"`seeds` counts the runs, up to {_MOST_SEEDS:,}. For one with that seed, write [{value}].")
    checked = [_checks.integer(0)("seeds", seed) for seed in seeds]
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"Expected `seeds` to be a count, or a list of different seeds. Received: {value}.")
    return checked


def _merge_deep(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_deep(base[key], value) if both else value
    return merged


def _has_rate(table: object) -> bool:
    return isinstance(table, dict) and "learning_rate" in table


def _is_same(first: object, second: object) -> bool:
    """NaN is the same as NaN."""
    return first == second or json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**{key: value for key, value in settings.items() if key != "arguments"}, **settings["arguments"]}


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value)
