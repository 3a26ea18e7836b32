"""Scoring a policy over whole episodes."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.acting.collector import Episode
from kerasrl.acting.policy import Mode
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.infos import InfoKeys
from kerasrl.fitting.hooks import Hooks
from kerasrl.fitting.logs import EPISODE_KEYS, EpisodeFigures, check_info_keys
from kerasrl.fitting.parts import Cast
from kerasrl.fitting.progress import Progress, check_verbose
from kerasrl.fitting.scorers import Scorer, Setup, open_scorer
from kerasrl.learning.clock import Clock


@dataclass
class Validation:
    """Scores the policy between epochs, with the same seeds each time.

    Attributes:
        scorers: By what each one's logs start with.
        freq: Every so many epochs, or after the listed ones, counted from 1.
    """

    scorers: Mapping[str, Scorer]
    clock: Clock
    episodes: int
    freq: int | tuple[int, ...]
    info_keys: InfoKeys

    def keys(self) -> list[str]:
        each = self.scorers.items()
        return [prefix + key for prefix, scorer in each for key in (*EPISODE_KEYS, *self.info_keys, *scorer.keys)]

    def is_due(self, epoch: int) -> bool:
        return (epoch + 1) % self.freq == 0 if isinstance(self.freq, int) else epoch + 1 in self.freq

    def run(self, hooks: Hooks) -> dict[str, float]:
        seed, figures = self.clock.validation_seed, dict[str, float]()
        hooks.each("on_test_begin", None)
        for prefix, scorer in self.scorers.items():
            with own_global_randomness(seed):
                playing = scorer.play(self.episodes, seed, Mode.BEST, [])
                played = _watch(scorer, playing, self.episodes, hooks, lambda number, episode: None)
            figures |= {prefix + key: value for key, value in summarize(played, self.info_keys, scorer.keys).items()}
        hooks.each("on_test_end", dict(figures))
        return figures


@dataclass
class Trial:
    """The arguments that `evaluate` and `collect` share, checked."""

    env: object
    episodes: int
    deterministic: bool
    seed: int | None
    max_episode_steps: int | None
    num_envs: int | None
    workers: int

    def __post_init__(self) -> None:
        self.episodes = _checks.count("episodes", self.episodes)
        self.seed = _checks.optional(_checks.integer(0))("seed", self.seed)
        self.max_episode_steps = _checks.optional(_checks.count)("max_episode_steps", self.max_episode_steps)
        self.num_envs = _checks.optional(_checks.count)("num_envs", self.num_envs)
        self.workers = _checks.integer(0)("workers", self.workers)

    @property
    def mode(self) -> Mode:
        return Mode.BEST if self.deterministic else Mode.EXPLORE

    def setup(self, info_keys: InfoKeys) -> Setup:
        return Setup(self.env, self.episodes, self.max_episode_steps, info_keys, self.num_envs, self.workers)

    def first_seed(self, clock: Clock) -> int:
        return int(clock.user_rng.integers(2**30)) if self.seed is None else self.seed


def evaluate(
    model: keras.Model,
    cast: Cast,
    trial: Trial,
    info_keys: Iterable[str],
    return_episodes: bool,
    callbacks: object,
    verbose: int | str,
) -> dict[str, Any]:
    episodes, keys, verbose = trial.episodes, check_info_keys(info_keys), check_verbose("verbose", verbose)
    with open_scorer(trial.setup(keys), cast, "this environment") as scorer:
        hooks = Hooks(model, callbacks, {"verbose": verbose, "epochs": 1, "steps": episodes})
        progress, episode_hooks = Progress(verbose, episodes, unit="episode"), hooks.extra("on_episode_end")
        seed = trial.first_seed(cast.clock)

        def on_scored(number: int, episode: Episode) -> None:
            for hook in episode_hooks:
                hook(number, episode.logs())
            progress.advance(number + 1)

        try:
            hooks.each("on_test_begin", None)
            playing = scorer.play(episodes, seed, trial.mode, hooks.extra("on_env_step"), bool(episode_hooks))
            played = _watch(scorer, playing, episodes, hooks, on_scored)
            figures = summarize(played, keys, scorer.keys)
            hooks.each("on_test_end", dict(figures))
        finally:
            progress.close()
    progress.report(figures)
    if not return_episodes:
        return figures
    if trial.num_envs or trial.workers:
        played = [played[index] for index in in_order_of_seeds(played)]
    return {**figures, "episode_returns": [e.total for e in played], "episode_lengths": [e.length for e in played]}


def in_order_of_seeds(played: Sequence[Episode]) -> list[int]:
    """The positions of each environment's first episode, then of each one's second, and so on."""
    counts, places = collections.Counter[int](), []
    for episode in played:
        places.append((counts[episode.environment], episode.environment))
        counts[episode.environment] += 1
    return sorted(range(len(played)), key=places.__getitem__)


def _watch(
    scorer: Scorer, playing: Iterator[Episode], count: int, hooks: Hooks, on_scored: Callable[[int, Episode], None]
) -> list[Episode]:
    """The episodes that are played, each of which is a batch to the callbacks."""
    played: list[Episode] = []
    hooks.each("on_test_batch_begin", 0, None)
    for episode in playing:
        on_scored(len(played), episode)
        played.append(episode)
        hooks.each("on_test_batch_end", len(played) - 1, {"episode_return": episode.total})
        if len(played) < count and not scorer.capped:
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
