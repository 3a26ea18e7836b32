"""Scoring a policy over whole episodes."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.acting.collector import Episode
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.infos import InfoKeys
from kerasrl.experience.datasets import Dataset
from kerasrl.fitting.estimating import LoggedEvaluation
from kerasrl.fitting.hooks import Hooks
from kerasrl.fitting.logs import EpisodeFigures, check_info_keys
from kerasrl.fitting.parts import Members
from kerasrl.fitting.progress import Progress, check_verbose
from kerasrl.fitting.scoring import EvaluateOptions, Scorer, open_scorer
from kerasrl.learning.clock import Clock


class Measure(NamedTuple):
    """One way to validate, and the names of what it finds."""

    keys: Sequence[str]
    run: Callable[[Hooks], Mapping[str, Any]]


@dataclass
class Validation:
    """Measures the policy between epochs.

    Attributes:
        measures: By what each one's logs start with.
        freq: Every so many epochs, or after the listed ones, counted from 1.
        returns: Of the episodes of each validation in the environment that has no name.
    """

    measures: Mapping[str, Measure]
    freq: int | Sequence[int] = 1
    returns: list[np.ndarray] = field(default_factory=list)

    def keys(self) -> list[str]:
        return [prefix + key for prefix, measure in self.measures.items() for key in measure.keys]

    def is_due(self, epoch: int) -> bool:
        return (epoch + 1) % self.freq == 0 if isinstance(self.freq, int) else epoch + 1 in self.freq

    def run(self, hooks: Hooks) -> dict[str, float]:
        hooks.each("on_test_begin", None)
        figures: dict[str, float] = {}
        for prefix, measure in self.measures.items():
            found = dict(measure.run(hooks))
            if (returns := found.pop("episode_returns", None)) is not None and not prefix:
                self.returns.append(returns)
            figures |= {prefix + key: value for key, value in found.items()}
        hooks.each("on_test_end", dict(figures))
        return figures


def score(scorer: Scorer, clock: Clock, hooks: Hooks) -> dict[str, Any]:
    """For validation, with the same seeds each time."""
    with own_global_randomness(clock.validation_seed):
        played = _watch(scorer, scorer.play(clock.validation_seed, []), hooks, lambda number, episode: None)
    return summarize(played, scorer.info_keys, scorer.keys) | {"episode_returns": returns_by_seed(played)}


def evaluate(
    model: keras.Model,
    members: Members,
    options: EvaluateOptions,
    info_keys: Iterable[str],
    return_episodes: bool,
    callbacks: object,
    verbose: int | str,
) -> dict[str, Any]:
    keys, verbose = check_info_keys(info_keys), check_verbose("verbose", verbose)
    with open_scorer(options, members, keys, "this environment") as scorer:
        if clashes := keys.keys() & set(scorer.keys):
            raise ValueError(f"Expected `info_keys` to list names that no other log has. Received: {clashes}.")
        hooks = Hooks(model, callbacks, {"verbose": verbose, "epochs": 1, "steps": options.episodes})
        progress, episode_hooks = Progress(verbose, options.episodes, unit="episode"), hooks.extra("on_episode_end")
        seed = options.first_seed(members.clock)

        def on_scored(number: int, episode: Episode) -> None:
            for hook in episode_hooks:
                hook(number, episode.logs())
            progress.advance(number + 1)

        try:
            hooks.each("on_test_begin", None)
            played = _watch(
                scorer, scorer.play(seed, hooks.extra("on_env_step"), bool(episode_hooks)), hooks, on_scored
            )
            figures = summarize(played, keys, scorer.keys)
            hooks.each("on_test_end", dict(figures))
        finally:
            progress.close()
    progress.report(figures)
    if not return_episodes:
        return figures
    if options.num_envs or options.workers:
        played = [played[index] for index in in_order_of_seeds(played)]
    return {**figures, "episode_returns": [e.total for e in played], "episode_lengths": [e.length for e in played]}


def estimate(
    model: keras.Model, members: Members, dataset: Dataset, confidence: float, callbacks: object, verbose: int | str
) -> dict[str, float]:
    confidence = _checks.number(0, 0.9999, above=True)("confidence", confidence)
    hooks = Hooks(model, callbacks, {"verbose": check_verbose("verbose", verbose), "epochs": 1, "steps": 1})
    evaluation = LoggedEvaluation(members.alone().build_for_dataset(dataset), dataset)
    hooks.each("on_test_begin", None)
    figures = evaluation.estimate(confidence)
    hooks.each("on_test_end", dict(figures))
    Progress(verbose and 2, 1).report(figures)
    return figures


def in_order_of_seeds(played: Sequence[Episode]) -> list[int]:
    """The positions of each environment's first episode, then of each one's second, and so on."""
    counts, places = collections.Counter[int](), []
    for episode in played:
        places.append((counts[episode.environment], episode.environment))
        counts[episode.environment] += 1
    return sorted(range(len(played)), key=places.__getitem__)


def returns_by_seed(played: Sequence[Episode]) -> np.ndarray:
    return np.array([played[index].total for index in in_order_of_seeds(played)])


def _watch(
    scorer: Scorer, playing: Iterator[Episode], hooks: Hooks, on_scored: Callable[[int, Episode], None]
) -> list[Episode]:
    """The episodes that are played, each of which is a batch to the callbacks."""
    played: list[Episode] = []
    hooks.each("on_test_batch_begin", 0, None)
    for episode in playing:
        on_scored(len(played), episode)
        played.append(episode)
        hooks.each("on_test_batch_end", len(played) - 1, {"episode_return": episode.total})
        if len(played) < scorer.options.episodes and not scorer.capped:
            hooks.each("on_test_batch_begin", len(played), None)
    return played


def summarize(played: list[Episode], info_keys: InfoKeys, other_keys: Sequence[str]) -> dict[str, float]:
    figures = EpisodeFigures(info_keys)
    figures.add(played)
    means = figures.means()
    return {
        "episode_return": means["episode_return"],
        "episode_return_std": float(np.std([episode.total for episode in played])),
        "episode_length": means["episode_length"],
        "reward_per_step": means["episode_return"] / (means["episode_length"] or math.nan),
        **{key: means.get(key, math.nan) for key in (*info_keys, *other_keys)},
    }
