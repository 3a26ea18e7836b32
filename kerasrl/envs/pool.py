"""The protocol of a pool of environments, which a collector drives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from kerasrl.envs.access import EnvCall
from kerasrl.envs.environment import Env, Info
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.leases import EnvLease, close_unleased
from kerasrl.envs.masks import MaskSource, refuse_unread_mask
from kerasrl.spaces.observations import Observation, concatenate
from kerasrl.spaces.spec import Spec

# Which streams the rows of a step belong to: all environments in lockstep, or an array of numbers.
Ids = slice | np.ndarray
ALL = slice(None)


@dataclass(slots=True)
class End:
    """An episode that ended in `row` of a step, with its final observation, one row long."""

    row: int
    terminated: bool
    observation: Observation
    info: dict[str, Any]


@dataclass(slots=True)
class TimeStep:
    """What some streams are told. Its arrays are good until the pool's next `send`.

    A stream is an environment, or else player `p` of `P` in game `g`, which has the number `g * P + p`.

    Attributes:
        observation: What to act on next, which after an environment's end is from its next episode. Players may differ
            in their spaces, so a game gives a list with one row for each, and `select` joins those that are alike.
        reward: All that each has earned since it last acted.
        valid: None, or False for rows that start an episode, and so follow no action.
        info: Gives the info of a row.
        starts: The games that have begun anew.
        central: What a central critic sees in each row, if there is one.
    """

    observation: Any
    reward: np.ndarray
    ends: Sequence[End]
    info: Callable[[int], dict[str, Any]]
    valid: np.ndarray | None = None
    ids: Ids = field(default_factory=lambda: ALL)
    starts: Sequence[int] = ()
    central: Sequence[Any] = ()

    @classmethod
    def first(cls, observation: Observation) -> Self:
        return cls(observation, np.zeros(observation.size), (), lambda row: {}, np.zeros(observation.size, bool))

    def valid_rows(self) -> list[int]:
        return list(range(len(self.reward))) if self.valid is None else np.flatnonzero(self.valid).tolist()

    def select(self, rows: np.ndarray) -> "TimeStep":
        """Some rows of a step whose `ids` are an array."""
        listed, seen = rows.tolist(), self.observation
        places = {row: place for place, row in enumerate(listed)} if self.ends else {}
        return TimeStep(
            observation=concatenate([seen[row] for row in listed]) if isinstance(seen, list) else seen.at(rows),
            reward=self.reward[rows],
            ends=[replace(end, row=places[end.row]) for end in self.ends if end.row in places],
            info=lambda row: self.info(listed[row]),
            valid=None if self.valid is None else self.valid[rows],
            ids=np.asarray(self.ids)[rows],
            central=self.central and [self.central[row] for row in listed],
        )


class Source(Protocol):
    """A pool, or a supervisor of its workers, which gives None while none of them is ready."""

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        """An action for each row of the last step, which is None for a player whose episode has ended."""

    def recv(self) -> TimeStep | None: ...


class Pool:
    """Environments or games that reset themselves. `reset` once, then `send` actions and `recv` the steps.

    Attributes:
        roster, versus: The players of a game, and the `Versus` that it came in.
        use_masks: Set before `reset`: whether to look for action masks.
        refuses_unread_masks: Likewise. False if a game's masks are used only for the sake of opponents and scripts.
        use_central: Likewise: whether steps carry what a central critic sees.
        choose_from: That of the agent that plays in it, which rules and opponents follow too.
        masked: Set by `reset`: whether observations have masks, or in a game, whether its infos do.
        info_keys: The entries of final infos that will be read, or None for all of every info.
        step_keys: The entries that will be read from every info.
        seed_stride: Set before `reset`. Unless it is 0, each episode is seeded so much above its environment's last.
        time_limited: Whether episodes are known to end.
    """

    spec: Spec
    num_envs: int
    roster: Roster | None = None
    versus: Any = None
    use_masks = refuses_unread_masks = True
    use_central = False
    choose_from: str | int | None = None
    masked = False
    time_limited = False
    seed_stride = 0
    info_keys: Sequence[str] | None = None
    step_keys: Sequence[str] = ()

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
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
        self.versus = None
        self.close()


class ObjectPool(Pool):
    """A pool of environment objects in this process, which another pool may borrow."""

    def __init__(self, envs: Sequence[Env], spec: Spec, owned: bool) -> None:
        self.spec = spec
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
        return self.reset(int(np.random.default_rng(self._seed).integers(2**30)), later_seeds)

    def _look_for_unread_mask(self, env: object, info: Info, rows: int = 0) -> None:
        if self._unmasked:
            refuse_unread_mask(env, info or {}, self.spec, rows)
            self._seen_keys.update(info or ())

    def _mask_source(self, in_info: bool, has_method: bool) -> MaskSource | None:
        source: MaskSource | None = None
        if self.use_masks and self.spec.actions.mask_width > 0:
            in_observation = self.spec.mask_leaf is not None
            source = "observation" if in_observation else "info" if in_info else "method" if has_method else None
        self.masked = source is not None
        # Masks that start after `reset` would otherwise be ignored in silence.
        self._unmasked = self.use_masks and self.spec.actions.mask_width > 0 and not self.masked
        return source
