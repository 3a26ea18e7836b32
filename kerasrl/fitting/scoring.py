"""Plays whole episodes without learning."""

import contextlib
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from kerasrl import _checks
from kerasrl.acting.collector import Episode, Hook
from kerasrl.acting.policy import Mode
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.local import LocalPool
from kerasrl.envs.make import Fallback
from kerasrl.envs.open import open_pool
from kerasrl.envs.pool import Pool
from kerasrl.envs.tensor.tensor_pool import TensorPool
from kerasrl.fitting.parts import ALONE, Members
from kerasrl.fitting.playing import Playing
from kerasrl.fitting.rules import RulePlaying
from kerasrl.learning.clock import Clock

# For environments that state no limit of their own.
STEP_CAP = 100_000
# A `TensorEnv` plays up to this many episodes side by side.
_MOST_COPIES = 1024
check_episodes = _checks.integer(1, 10**7)


@dataclass
class EvaluateOptions:
    """The arguments that `evaluate`, `collect` and validation share, checked."""

    env: object
    episodes: int
    deterministic: bool = True
    seed: int | None = None
    max_episode_steps: int | None = None
    num_envs: int | None = None
    workers: int = 0

    def __post_init__(self) -> None:
        self.episodes = check_episodes("episodes", self.episodes)
        self.deterministic = _checks.flag("deterministic", self.deterministic)
        self.seed = _checks.optional(_checks.integer(0))("seed", self.seed)
        self.max_episode_steps = _checks.optional(_checks.count)("max_episode_steps", self.max_episode_steps)

    def first_seed(self, clock: Clock) -> int:
        return int(clock.user_rng.integers(2**30)) if self.seed is None else self.seed

    def open(self, spaces: Fallback) -> Pool:
        return open_pool(
            self.env,
            spaces,
            num_envs=self.num_envs,
            workers=self.workers,
            max_steps=self.max_episode_steps,
            default_copies=min(self.episodes, _MOST_COPIES),
        )


class Scorer:
    """An open environment or game, and who plays it.

    Args:
        members: A script under the name `ALONE` plays in the place of an agent, which is then only built.
        source: What errors call the pool.

    Attributes:
        keys: The logs of an episode, besides the usual ones.
        capped: Whether the last `play` has met an endless episode, and so stops early.
    """

    def __init__(
        self, pool: Pool, members: Members, options: EvaluateOptions, info_keys: InfoKeys, source: str
    ) -> None:
        self._playing: Playing | RulePlaying
        if members.agents:
            self._playing = Playing(pool, members, info_keys, source, trains=False)
        if ALONE in members.scripts:
            self._playing = RulePlaying(pool, members.scripts[ALONE])
        self.options, self.info_keys, self.keys, self.capped = options, info_keys, self._playing.keys, False

    def check(self) -> None:
        """Raises now what playing would raise later, where that is cheap."""
        if isinstance(self._playing.pool, TensorPool):
            self._playing.pool.trace()

    def play(self, seed: int, step_hooks: list[Hook], whole_infos: bool = False) -> Generator[Episode, None, None]:
        """Without `whole_infos` or a step hook, workers send only the entries that are logged."""
        playing, pool, episodes = self._playing, self._playing.pool, self.options.episodes
        collector, explorers = playing.seat(np.random.default_rng(seed))
        if isinstance(playing, Playing) and not any(map(playing.learns, explorers)):
            for name in explorers:
                playing.controller(name).counts = True
        collector.listen(step_hooks, [], self.info_keys)
        if whole_infos:
            pool.info_keys = None
        # One environment here is not reset after its last episode. Several play on until all are done.
        pool.seed_stride = 0 if isinstance(pool, LocalPool) and pool.num_envs == 1 else pool.num_envs
        collector.start(seed, range(seed + 1, seed + episodes))
        if isinstance(playing, Playing):
            for name, explorer in explorers.items():
                playing.parts[name].masking.require(playing.masked(name))
                explorer.refresh(Mode.BEST if self.options.deterministic else Mode.EXPLORE, playing.masked(name), 256)
        # Each environment owes a fixed number, or short episodes would be counted more often than long ones.
        owed = episodes // pool.num_envs + (np.arange(pool.num_envs) < episodes % pool.num_envs)
        self.capped, ticks = False, 0
        with collector.blame():
            while episodes and not self.capped:
                collector.send()
                collector.receive()
                ticks += 1
                if ticks >= STEP_CAP and not pool.time_limited:
                    self.capped = any(owed[episode.environment] for episode in collector.give_up(STEP_CAP))
                while collector.finished:
                    episode = collector.finished.pop(0)
                    if owed[episode.environment]:
                        owed[episode.environment] -= 1
                        episodes -= 1
                        yield episode
        if self.capped:
            warnings.warn(
                f"An episode had not ended after {STEP_CAP:,} steps, so evaluation stopped there. "
                "Pass `max_episode_steps` to set your own limit.",
                stacklevel=5,
            )


@contextlib.contextmanager
def open_scorer(options: EvaluateOptions, members: Members, info_keys: InfoKeys, source: str) -> Iterator[Scorer]:
    with options.open(members.spaces()) as pool:
        yield Scorer(pool, members, options, info_keys, source)
