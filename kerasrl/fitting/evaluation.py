"""Scoring a policy over whole episodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.acting.collector import Episode
from kerasrl.acting.policy import Mode
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.fitting.hooks import Hooks
from kerasrl.fitting.logs import EpisodeFigures, check_info_keys
from kerasrl.fitting.parts import Cast
from kerasrl.fitting.progress import Progress, check_verbose
from kerasrl.fitting.scorers import Scorer, open_scorer
from kerasrl.learning.clock import Clock


@dataclass
class Validation:
    """Scores the policy between epochs, with the same seeds each time.

    Attributes:
        freq: Every so many epochs, or after the listed ones, counted from 1.
    """

    scorer: Scorer
    clock: Clock
    episodes: int
    freq: int | tuple[int, ...]
    info_keys: list[str]

    def is_due(self, epoch: int) -> bool:
        return (epoch + 1) % self.freq == 0 if isinstance(self.freq, int) else epoch + 1 in self.freq

    def run(self, hooks: Hooks) -> dict[str, float]:
        seed = self.clock.validation_seed
        hooks.each("on_test_begin", None)
        with own_global_randomness(seed):
            playing = self.scorer.play(self.episodes, seed, Mode.BEST, [])
            played = _watch(self.scorer, playing, self.episodes, hooks, lambda number, episode: None)
        figures = summarize(played, self.info_keys, self.scorer.keys)
        hooks.each("on_test_end", dict(figures))
        return figures


def evaluate(
    model: keras.Model,
    cast: Cast,
    env: object,
    *,
    episodes: int,
    deterministic: bool,
    max_episode_steps: int | None,
    info_keys: Sequence[str],
    return_episodes: bool,
    seed: int | None,
    callbacks: object,
    verbose: int | str,
) -> dict[str, Any]:
    episodes, info_keys = _checks.count("episodes", episodes), check_info_keys(info_keys)
    max_steps = _checks.optional(_checks.count)("max_episode_steps", max_episode_steps)
    seed, verbose = _checks.optional(_checks.integer(0))("seed", seed), check_verbose("verbose", verbose)
    with open_scorer(env, cast, episodes, max_steps, info_keys, "this environment") as scorer:
        hooks = Hooks(model, callbacks, {"verbose": verbose, "epochs": 1, "steps": episodes})
        progress = Progress(verbose, episodes, unit="episode")
        seed = int(cast.clock.user_rng.integers(2**30)) if seed is None else seed

        def on_scored(number: int, episode: Episode) -> None:
            for hook in hooks.extra("on_episode_end"):
                hook(number, episode.logs())
            progress.advance(number + 1)

        try:
            hooks.each("on_test_begin", None)
            playing = scorer.play(
                episodes, seed, Mode.BEST if deterministic else Mode.EXPLORE, hooks.extra("on_env_step")
            )
            played = _watch(scorer, playing, episodes, hooks, on_scored)
            figures = summarize(played, info_keys, scorer.keys)
            hooks.each("on_test_end", dict(figures))
        finally:
            progress.close()
    progress.report(figures)
    if not return_episodes:
        return figures
    return {**figures, "episode_returns": [e.total for e in played], "episode_lengths": [e.length for e in played]}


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


def summarize(played: list[Episode], info_keys: list[str], other_keys: Sequence[str]) -> dict[str, float]:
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
