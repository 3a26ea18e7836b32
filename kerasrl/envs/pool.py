"""The protocol of a pool of environments, which a collector drives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.environment import Env, Info
from kerasrl.envs.leases import EnvLease, close_unleased
from kerasrl.envs.masks import Source, refuse_unread_mask
from kerasrl.spaces.observations import Observation
from kerasrl.spaces.spec import Spec

# Which environments the rows of a step belong to: all of them in lockstep, or an array of indices.
Ids = slice | np.ndarray
ALL = slice(None)


@dataclass(slots=True)
class End:
    """An episode that ended in `row` of a step, with its final frame, one row long.

    The collector adds the recurrent `state` that goes with that frame.
    """

    row: int
    terminated: bool
    frame: Observation
    info: dict[str, Any]
    state: np.ndarray | None = None


@dataclass(slots=True)
class TimeStep:
    """One step of some environments. Its arrays are good until the pool's next `send`.

    Attributes:
        frame: What to act on next. After an end, the first frame of the next episode.
        valid: None, or False for rows that only reset their environment and are no transition.
        info: Gives the info of a row.
    """

    frame: Observation
    reward: np.ndarray
    ends: Sequence[End]
    info: Callable[[int], dict[str, Any]]
    valid: np.ndarray | None = None
    ids: Ids = field(default_factory=lambda: ALL)


class Pool:
    """Environments that reset themselves. `reset` once, then `send` actions and `recv` the steps.

    Attributes:
        use_masks: Set before `reset`: whether to look for action masks.
        masked: Set by `reset`: whether frames end with a mask.
        info_keys: The entries of final infos that will be read, or None for all of every info.
        step_keys: The entries that will be read from every info.
        seed_stride: Set before `reset`. Unless it is 0, each episode is seeded so much above its environment's last.
        time_limited: Whether episodes are known to end.
    """

    interface: Spec
    num_envs: int
    use_masks = True
    masked = False
    time_limited = False
    seed_stride = 0
    info_keys: Sequence[str] | None = None
    step_keys: Sequence[str] = ()

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Observation:
        """Starts new episodes, environment `i` with `seed + i`.

        A pool of one environment seeds each later episode from `later_seeds`, where it can.
        """
        raise NotImplementedError

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        self._actions = actions

    def recv(self) -> TimeStep:
        return self.step(self._actions)

    def step(self, actions: np.ndarray) -> TimeStep:
        raise NotImplementedError

    def count_objects(self) -> int:
        return self.num_envs

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        raise NotImplementedError

    def was_disturbed(self) -> bool:
        """Whether another pool has reset or stepped one of these environments since this pool's last `reset`.

        Their episodes cannot go on. If `reset` is not called, the next step starts new ones, in rows that are
        not valid.
        """
        return False

    def follow_edits(self, retrace: bool = False) -> None:
        """For a pool that compiles its environment: takes up attributes that were assigned.

        With `retrace`, which is slower, it takes up every other change too.
        """

    def close(self) -> None:
        """Closes the environments that the pool made."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ObjectPool(Pool):
    """A pool of environment objects in this process, which another pool may borrow."""

    def __init__(self, envs: Sequence[Env], interface: Spec, owned: bool) -> None:
        self.interface = interface
        self._lease, self._owned = EnvLease(envs), envs if owned else ()

    def was_disturbed(self) -> bool:
        return self._lease.disturbed

    def close(self) -> None:
        self._lease.release()
        close_unleased(self._owned)

    def _take_turn(self, seed: int) -> None:
        """The first thing that `reset` does."""
        self._lease.take_turn()
        self._seed, self._first_step = seed, True
        self._seen_keys: set[str] = set()

    def _start_over(self, later_seeds: Iterable[int] | None = None) -> TimeStep:
        # Seeded, or each such episode would follow from the borrower's seed, which may always be the same.
        frame = self.reset(int(np.random.default_rng(self._seed).integers(2**30)), later_seeds)
        return TimeStep(frame, np.zeros(self.num_envs), (), lambda row: {}, np.zeros(self.num_envs, bool))

    def _look_for_unread_mask(self, env: object, info: Info, rows: int = 0) -> None:
        if self._unmasked:
            refuse_unread_mask(env, info or {}, self.interface, rows)
            self._seen_keys.update(info or ())

    def _mask_source(self, in_info: bool, has_method: bool) -> Source | None:
        source: Source | None = None
        if self.use_masks and self.interface.actions.mask_width > 0:
            in_observation = self.interface.mask_leaf is not None
            source = "observation" if in_observation else "info" if in_info else "method" if has_method else None
        self.masked = source is not None
        # Masks that start after `reset` would otherwise be ignored in silence.
        self._unmasked = self.use_masks and self.interface.actions.mask_width > 0 and not self.masked
        return source
