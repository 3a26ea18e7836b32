"""Scoring a policy over whole episodes."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.acting.collector import Collector, Episode
from kerasrl.acting.policy import Mode
from kerasrl.envs.global_seeds import own_global_randomness
from kerasrl.envs.open import open_pool
from kerasrl.envs.pool import Pool
from kerasrl.fitting.hooks import Hooks
from kerasrl.fitting.logs import EpisodeFigures, check_info_keys
from kerasrl.fitting.parts import Builder, Parts
from kerasrl.fitting.progress import Progress, check_verbose

# For environments that state no limit of their own.
STEP_CAP = 100_000
# A `TensorEnv` plays up to this many episodes side by side.
MOST_COPIES = 1024


@dataclass
class Validation:
    """Scores the policy between epochs, with the same seeds each time.

    Attributes:
        freq: Every so many epochs, or after the listed ones, counted from 1.
    """

    pool: Pool
    episodes: int
    freq: int | tuple[int, ...]
    info_keys: list[str]

    def is_due(self, epoch: int) -> bool:
        return (epoch + 1) % self.freq == 0 if isinstance(self.freq, int) else epoch + 1 in self.freq

    def run(self, parts: Parts, hooks: Hooks) -> dict[str, float]:
        seed = parts.clock.validation_seed
        hooks.each("on_test_begin", None)
        with own_global_randomness(seed):
            collector = _start(parts, self.pool, self.episodes, seed, Mode.BEST)
            figures = summarize(_play(collector, self.episodes, hooks, lambda number, episode: None), self.info_keys)
        hooks.each("on_test_end", dict(figures))
        return figures


def evaluate(
    model: keras.Model,
    builder: Builder,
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
    with open_pool(env, builder.spaces(), max_steps=max_steps, default_copies=min(episodes, MOST_COPIES)) as pool:
        parts = builder.build_for(pool.interface, "this environment")
        hooks = Hooks(model, callbacks, {"verbose": verbose, "epochs": 1, "steps": episodes})
        progress = Progress(verbose, episodes, unit="episode")
        seed = int(parts.clock.user_rng.integers(2**30)) if seed is None else seed

        def on_scored(number: int, episode: Episode) -> None:
            for hook in hooks.extra("on_episode_end"):
                hook(number, episode.logs())
            progress.advance(number + 1)

        try:
            hooks.each("on_test_begin", None)
            collector = _start(parts, pool, episodes, seed, Mode.BEST if deterministic else Mode.EXPLORE)
            collector.step_hooks = hooks.extra("on_env_step")
            played = _play(collector, episodes, hooks, on_scored)
            figures = summarize(played, info_keys)
            hooks.each("on_test_end", dict(figures))
        finally:
            progress.close()
    progress.report(figures)
    if not return_episodes:
        return figures
    return {**figures, "episode_returns": [e.total for e in played], "episode_lengths": [e.length for e in played]}


def _start(parts: Parts, pool: Pool, episodes: int, seed: int, mode: Mode) -> Collector:
    collector = Collector(parts.policy, pool, np.random.default_rng(seed), parts.masking.wanted)
    collector.start(seed, range(seed + 1, seed + episodes))
    parts.masking.require(pool.masked)
    collector.explorer.refresh(mode, pool.masked, 256)
    return collector


def _play(
    collector: Collector, episodes: int, hooks: Hooks, on_scored: Callable[[int, Episode], None]
) -> list[Episode]:
    pool = collector.pool
    # Each environment owes a fixed number, or short episodes would be counted more often than long ones.
    owed = np.bincount(np.arange(episodes) % pool.num_envs, minlength=pool.num_envs)
    played: list[Episode] = []
    capped, ticks = False, 0
    hooks.each("on_test_batch_begin", 0, None)
    with collector.blame():
        while len(played) < episodes and not capped:
            collector.advance()
            ticks += 1
            if ticks >= STEP_CAP and not pool.time_limited and (capped := _cut_endless(collector, owed)):
                warnings.warn(
                    f"An episode had not ended after {STEP_CAP:,} steps, so evaluation stopped there. "
                    "Pass `max_episode_steps` to set your own limit.",
                    stacklevel=4,
                )
            while collector.finished:
                episode = collector.finished.pop(0)
                if owed[episode.environment]:
                    owed[episode.environment] -= 1
                    on_scored(len(played), episode)
                    played.append(episode)
                    hooks.each("on_test_batch_end", len(played) - 1, {"episode_return": episode.total})
                    if len(played) < episodes and not capped:
                        hooks.each("on_test_batch_begin", len(played), None)
    return played


def summarize(played: list[Episode], info_keys: list[str]) -> dict[str, float]:
    figures = EpisodeFigures(info_keys)
    figures.add(played)
    means = figures.means()
    return {
        "episode_return": means["episode_return"],
        "episode_return_std": float(np.std([episode.total for episode in played])),
        "episode_length": means["episode_length"],
        "reward_per_step": means["episode_return"] / means["episode_length"],
        **{key: means.get(key, math.nan) for key in info_keys},
    }


def _cut_endless(collector: Collector, owed: np.ndarray) -> bool:
    endless = np.flatnonzero((collector.lengths >= STEP_CAP) & (owed > 0)).tolist()
    for index in endless:
        collector.finish(index, {})
    return bool(endless)
