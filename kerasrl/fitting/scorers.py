"""Plays whole episodes without learning, in environments or in games."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from kerasrl.acting.collector import Collector, Episode, Hook
from kerasrl.acting.policy import Mode
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.local import LocalPool
from kerasrl.envs.open import Contest, open_pool
from kerasrl.envs.pool import Pool
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.fitting.casting import Casting
from kerasrl.fitting.parts import Cast, Parts

# For environments that state no limit of their own.
STEP_CAP = 100_000
# A `TensorEnv` plays up to this many episodes side by side.
_MOST_COPIES = 1024


class Scorer(Protocol):
    """An open environment, and who plays it.

    Attributes:
        keys: The logs of an episode, besides the usual ones.
        capped: Whether the last `play` has met an endless episode, and so stops early.
    """

    keys: tuple[str, ...] = ()
    capped: bool = False

    def check(self) -> None:
        """Raises now what playing would raise later, where that is cheap."""
        return

    def play(
        self, episodes: int, seed: int, mode: Mode, step_hooks: list[Hook], whole_infos: bool = False
    ) -> Iterator[Episode]:
        """Without `whole_infos` or a step hook, workers send only the entries that are logged."""


class Setup(NamedTuple):
    """Where episodes are played, and what is read from them."""

    env: object
    episodes: int
    max_steps: int | None
    info_keys: InfoKeys
    num_envs: int | None = None
    workers: int = 0


@contextlib.contextmanager
def open_scorer(setup: Setup, cast: Cast, source: str) -> Iterator[Scorer]:
    with open_pool(
        setup.env,
        cast.spaces(),
        num_envs=setup.num_envs,
        workers=setup.workers,
        max_steps=setup.max_steps,
        default_copies=min(setup.episodes, _MOST_COPIES),
    ) as pool:
        if isinstance(pool, Contest):
            casting = Casting(pool, cast, setup.max_steps or STEP_CAP, setup.info_keys, source, trains=False)
            yield _GameScorer(casting, setup)
        else:
            yield _PoolScorer(cast.alone().builder.build_for(pool.interface, source), pool, setup.info_keys)


class _PoolScorer(Scorer):
    def __init__(self, parts: Parts, pool: Pool, info_keys: InfoKeys) -> None:
        self._parts, self._pool, self._info_keys = parts, pool, info_keys

    def check(self) -> None:
        if isinstance(self._pool, TensorPool):
            self._pool.use_masks = self._parts.masking.wanted
            self._pool.trace()

    def play(
        self, episodes: int, seed: int, mode: Mode, step_hooks: list[Hook], whole_infos: bool = False
    ) -> Iterator[Episode]:
        parts, pool = self._parts, self._pool
        collector = Collector(parts.policy, pool, np.random.default_rng(seed), parts.masking.wanted)
        collector.listen(step_hooks, [], self._info_keys)
        if whole_infos:
            pool.info_keys = None
        # One environment here is not reset after its last episode. Several play on until all are done.
        pool.seed_stride = 0 if isinstance(pool, LocalPool) and pool.num_envs == 1 else pool.num_envs
        collector.start(seed, range(seed + 1, seed + episodes))
        parts.masking.require(pool.masked)
        collector.explorer.refresh(mode, pool.masked, 256)
        owed = _shares(episodes, pool.num_envs)
        self.capped, ticks = False, 0
        with collector.blame():
            while episodes and not self.capped:
                collector.advance()
                ticks += 1
                if ticks >= STEP_CAP and not pool.time_limited:
                    for index in np.flatnonzero((collector.lengths >= STEP_CAP) & (owed > 0)).tolist():
                        collector.finish(index, {})
                        self.capped = True
                while collector.finished:
                    episode = collector.finished.pop(0)
                    if owed[episode.environment]:
                        owed[episode.environment] -= 1
                        episodes -= 1
                        yield episode
        if self.capped:
            _warn_of_cap()


class _GameScorer(Scorer):
    def __init__(self, casting: Casting, setup: Setup) -> None:
        self._casting, self._setup, self.keys = casting, setup, casting.keys

    def play(
        self, episodes: int, seed: int, mode: Mode, step_hooks: list[Hook], whole_infos: bool = False
    ) -> Iterator[Episode]:
        casting, members = self._casting, self._casting.cast.members
        seating = casting.seat(np.random.default_rng(seed))
        collector, learners = seating.collector, [name for name, member in members.items() if member.is_learning()]
        for name, side in seating.agents.items():
            side.counts = name in (learners or members)
        casting.games.info_keys = None if whole_infos or step_hooks else list(self._setup.info_keys)
        collector.start(seed, seeds_all=True)
        for name, side in seating.agents.items():
            side.masked = casting.masked(name)
            casting.parts[name].masking.require(side.masked)
            side.refresh(mode, keeps_steps=False)
        collector.step_hooks, self.capped = step_hooks, False
        owed = _shares(episodes, casting.games.count)
        with collector.blame():
            while owed.any():
                while not collector.finished:
                    collector.advance()
                episode = collector.finished.pop(0)
                self.capped = self._setup.max_steps is None and collector.longest >= STEP_CAP
                if owed[episode.environment]:
                    owed[episode.environment] -= 1
                    yield episode
                if self.capped:
                    return _warn_of_cap()


def _shares(episodes: int, environments: int) -> np.ndarray:
    """Each environment owes a fixed number, or short episodes would be counted more often than long ones."""
    return np.bincount(np.arange(episodes) % environments, minlength=environments)


def _warn_of_cap() -> None:
    warnings.warn(
        f"An episode had not ended after {STEP_CAP:,} steps, so evaluation stopped there. "
        "Pass `max_episode_steps` to set your own limit.",
        stacklevel=6,
    )
