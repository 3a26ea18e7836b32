"""The figures of an epoch."""

import collections
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from kerasrl import _checks
from kerasrl.acting.collector import Episode
from kerasrl.envs.infos import REDUCTIONS, InfoKeys
from kerasrl.fitting.loops import Cycle
from kerasrl.fitting.parts import Members, Parts, log_name
from kerasrl.learning.clock import Clock
from kerasrl.learning.updates import Report

EPISODE_KEYS = ("episode_return", "episode_length", "reward_per_step")
_RUN_KEYS = ("episodes", "steps", "steps_per_second", "env_seconds", "agent_seconds", "loss")
_EVALUATE_KEYS = ("episode_return_std", "episode_returns", "episode_lengths")


def check_info_keys(info_keys: str | Iterable[str]) -> InfoKeys:
    names = [info_keys] if isinstance(info_keys, str) else list(info_keys)
    for key in names:
        if not isinstance(key, str) or key in EPISODE_KEYS + _RUN_KEYS + _EVALUATE_KEYS or key.startswith("val_"):
            raise ValueError(f"Expected `info_keys` to list names that no other log has. Received: {key!r}.")
    if not isinstance(info_keys, Mapping):
        return dict.fromkeys(names, "last")
    return {key: _checks.one_of(*REDUCTIONS)(f'info_keys["{key}"]', info_keys[key]) for key in names}


def with_costs(info_keys: str | Iterable[str], members: Members) -> InfoKeys:
    """A cost that has a limit is always logged, as its episode's sum."""
    given, costs = check_info_keys(info_keys), check_info_keys(members.costs())
    if clashes := [name for name in costs if isinstance(info_keys, Mapping) and given.get(name, "sum") != "sum"]:
        raise ValueError(f'"{clashes[0]}" has a limit, so its log is its sum. Leave it out of `info_keys`.')
    return {**given, **costs}


def warn_of_breaches(members: Mapping[str, Parts]) -> None:
    for name, parts in members.items():
        for breach in parts.memory.breaches() if parts.learner.agent.trainable else ():
            warnings.warn(f"{name}: {breach}" if name else breach, stacklevel=3)


def warn_of_missing(key: str) -> None:
    warnings.warn(f'`info_keys` names "{key}", but an episode ended without it in its info.', stacklevel=1)


class EpisodeFigures:
    """Running means over episodes."""

    def __init__(self, info_keys: InfoKeys) -> None:
        self._info_keys = info_keys
        self._totals: dict[str, list[float]] = {}
        self._reported: set[str] = set()

    def add(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self.count("episode_return", episode.total)
            self.count("episode_length", episode.length)
            for key, (total, count) in episode.figures.items():
                self.count(key, total, count)
                self._reported.add(key)
            for key, reduction in self._info_keys.items():
                if key not in self._reported:
                    warn_of_missing(key)
                if key not in episode.figures and reduction == "sum":
                    self.count(key, 0.0)

    def means(self) -> dict[str, float]:
        return {key: total / count for key, (total, count) in self._totals.items()}

    def count(self, key: str, total: float, count: float = 1) -> None:
        entry = self._totals.setdefault(key, [0.0, 0])
        entry[0] += total
        entry[1] += count


class EpochLogs:
    """Keeps every figure's last value, which is NaN until it has one.

    Args:
        validated_keys: What validation logs, without the `val_`.

    Attributes:
        fresh: The keys that the present epoch has measured, as of the last `read`.
    """

    def __init__(
        self,
        clock: Clock,
        status: Callable[[], Mapping[str, float]],
        info_keys: InfoKeys,
        validated_keys: Sequence[str],
        update_keys: list[str],
    ) -> None:
        self._clock, self._status, self.info_keys = clock, status, info_keys
        others = [*update_keys, *status()]
        if clashes := set(info_keys) & set(others):
            raise ValueError(f"Expected `info_keys` to list names that no other log has. Received: {clashes}.")
        keys = [*EPISODE_KEYS, *info_keys, *_RUN_KEYS, *others, *(f"val_{key}" for key in validated_keys)]
        # `loss` is the one of our names that `train_step` fills in.
        self._counts = collections.Counter(keys) - collections.Counter({"loss"}.intersection(update_keys))
        self._untraced = set(keys) - {*update_keys, "loss"}
        self.values = dict.fromkeys(keys, math.nan)
        self.fresh: set[str] = set()
        self._only: Collection[str] | None = None

    def keep_only(self, *keys: str) -> None:
        self._only, self.values = keys, {key: value for key, value in self.values.items() if key in keys}

    def require_distinct(self, metrics: Collection[str]) -> None:
        """As in Keras, `train_step` may return the results of compiled metrics, which are logged anyway."""
        repeatable = set(metrics) - {*EPISODE_KEYS, *_RUN_KEYS, *self._status()}
        _refuse_clashes([key for key, count in self._counts.items() if count > 1 + (key in repeatable)])

    def info_logs(self) -> set[str]:
        """The logs of `info_keys`, also those of validation sets and members."""
        ours = [key for key in self.values if key.endswith("episode_length") and key not in self.info_keys]
        return {key.removesuffix("episode_length") + name for key in ours for name in self.info_keys}

    def start_epoch(self) -> None:
        self._episodes = EpisodeFigures(self.info_keys)
        self._reports: dict[str, Report] = {}
        self._validation: dict[str, float] = {}
        self._latest: Mapping[str, float] = {}
        self._steps, self._reward, self._env_seconds, self._seconds = 0, 0.0, 0.0, 0.0
        self._started = time.perf_counter()

    def add_cycle(self, cycle: Cycle) -> None:
        self._steps += cycle.steps
        self._reward += cycle.reward
        self._episodes.add(cycle.episodes)
        for key, (total, count) in cycle.totals.items():
            self._episodes.count(key, total, count)
        self._latest = cycle.latest
        self._env_seconds += cycle.env_seconds
        self._seconds = time.perf_counter() - self._started
        for name, report in cycle.reports.items():
            self._reports[name] = self._reports[name] + report if name in self._reports else report

    def add_validation(self, figures: dict[str, float]) -> None:
        self._validation = {f"val_{k}": v for k, v in figures.items() if f"val_{k}" in self.values and v == v}

    def read(self) -> dict[str, float]:
        measured = {
            **self._episodes.means(),
            **self._update_figures(),
            **self._status(),
            **self._validation,
            **self._latest,
            "episodes": self._clock.episodes,
            "steps": self._clock.steps,
            "steps_per_second": self._steps / self._seconds,
            "env_seconds": self._env_seconds,
            "agent_seconds": max(self._seconds - self._env_seconds, 0.0),
        }
        if self._steps and not math.isnan(self._reward):
            measured["reward_per_step"] = self._reward / self._steps
        if self._only is not None:
            measured = {key: value for key, value in measured.items() if key in self._only}
        self.fresh = set(measured)
        self.values.update(measured)
        return dict(self.values)

    def _update_figures(self) -> dict[str, float]:
        """A team's `loss` is the mean of its members'."""
        means = {name: report.means() for name, report in self._reports.items()}
        figures = {log_name(name, key): value for name, own in means.items() for key, value in own.items()}
        # An eager `train_step` shows its names only now.
        _refuse_clashes(figures.keys() & self._untraced)
        losses = [own["loss"] for own in means.values() if "loss" in own]
        return figures | {"loss": sum(losses) / len(losses)} if losses else figures

    def unmeasured(self) -> set[str]:
        """The keys that have no value yet, as of the last `read`. A loss that became NaN has one."""
        return {key for key, value in self.values.items() if math.isnan(value)} - (self.fresh & {"loss"})


def _refuse_clashes(keys: Collection[str]) -> None:
    if keys:
        raise ValueError(
            f"Two logs would be `{min(keys)}`. Rename the one of yours: a member of the team, a set of "
            "`validation_env`, an entry of `info_keys`, a metric, or a log of `train_step` or `status_logs`."
        )


class Measured(dict[str, float]):
    """Logs without the figures that have yet to be measured, as in Keras. Indexing one of those gives NaN."""

    def __init__(self, logs: Mapping[str, float], unmeasured: Collection[str]) -> None:
        super().__init__({key: value for key, value in logs.items() if key not in unmeasured})
        self._unmeasured = unmeasured

    def __missing__(self, key: str) -> float:
        if key in self._unmeasured:
            return math.nan
        raise KeyError(key)
