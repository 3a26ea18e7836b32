"""Scoring a policy over whole episodes."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from kerasrl import _checks
from kerasrl.envs.open import open_pool
from kerasrl.envs.pool import Pool
from kerasrl.training.collector import Collector, Episode
from kerasrl.training.hooks import Hooks
from kerasrl.training.logs import EpisodeFigures, check_info_keys
from kerasrl.training.progress import Progress, check_verbose

# For environments that state no limit of their own.
STEP_CAP = 100_000


def evaluate(
    agent: keras.Model,
    env: Any,
    episodes: int,
    deterministic: bool,
    max_episode_steps: int | None,
    info_keys: Any,
    return_episodes: bool,
    seed: int | None,
    callbacks: Any,
    verbose: Any,
) -> dict[str, Any]:
    episodes, info_keys = _checks.count("episodes", episodes), check_info_keys(info_keys)
    max_steps = _checks.optional(_checks.count)("max_episode_steps", max_episode_steps)
    seed, verbose = _checks.optional(_checks.integer(0))("seed", seed), check_verbose("verbose", verbose)
    with open_pool(env, agent._spaces(), max_steps=max_steps) as pool:
        agent._meet(pool.interface, "this environment")
        hooks = Hooks(agent, callbacks, {"verbose": verbose, "epochs": 1, "steps": episodes})
        progress = Progress(verbose, episodes, unit="episode")
        seed = int(agent._state.user_rng.integers(2**30)) if seed is None else seed
        try:
            hooks.each("on_test_begin", None)
            played = play(agent, pool, episodes, seed, deterministic, hooks, progress.advance, tells_episodes=True)
            figures = summarize(played, info_keys)
            hooks.each("on_test_end", dict(figures))
        finally:
            progress.close()
    progress.report(figures)
    if not return_episodes:
        return figures
    return {**figures, "episode_returns": [e.total for e in played], "episode_lengths": [e.length for e in played]}


def validate(agent: keras.Model, pool: Pool, episodes: int, info_keys: list[str], hooks: Hooks) -> dict[str, float]:
    seed = agent._state.validation_seed
    hooks.each("on_test_begin", None)
    with own_global_randomness(seed):
        figures = summarize(play(agent, pool, episodes, seed, True, hooks), info_keys)
    hooks.each("on_test_end", dict(figures))
    return figures


def play(
    agent: keras.Model,
    pool: Pool,
    episodes: int,
    seed: int,
    deterministic: bool,
    hooks: Hooks,
    on_progress: Callable[[int], Any] = lambda done: None,
    tells_episodes: bool = False,
) -> list[Episode]:
    collector = Collector(agent, pool, np.random.default_rng(seed))
    if tells_episodes:
        collector.step_hooks, collector.episode_hooks = hooks.extra("on_env_step"), hooks.extra("on_episode_end")
    collector.start(seed, range(seed + 1, seed + episodes))
    agent._require_masks(pool.masked)
    collector.explorer.refresh("mode" if deterministic else "sample", pool.masked, 256)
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
                    played.append(episode)
                    on_progress(len(played))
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


@contextmanager
def own_global_randomness(seed: int) -> Iterator[None]:
    """For environments that draw from `np.random` or `random`: the same draws each time, and none of training's."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
