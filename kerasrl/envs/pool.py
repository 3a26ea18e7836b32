"""The protocol of a pool of environments, which a collector drives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from kerasrl.envs.interface import Frame, Interface
from kerasrl.envs.observations import BadValue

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
    frame: Frame
    info: dict[str, Any]
    state: np.ndarray | None = None


@dataclass(slots=True)
class Step:
    """One step of some environments. Its arrays are good until the pool's next `send`.

    Attributes:
        frame: What to act on next. After an end, the first frame of the next episode.
        valid: None, or False for rows that only reset their environment and are no transition.
        info: Gives the info of a row.
    """

    frame: Frame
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
        time_limited: Whether episodes are known to end.
    """

    interface: Interface
    num_envs: int
    use_masks = True
    masked = False
    time_limited = False
    info_keys: Sequence[str] | None = None

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> Frame:
        """Starts new episodes, environment `i` with `seed + i`.

        A pool of one environment seeds each later episode from `later_seeds`, where it can.
        """
        raise NotImplementedError

    def send(self, ids: Ids, actions: np.ndarray) -> None:
        self._actions = actions

    def recv(self) -> Step:
        return self.step(self._actions)

    def step(self, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def close(self) -> None:
        """Closes the environments that the pool made."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mask_source(self, in_info: bool, has_method: bool) -> str | None:
        source = None
        if self.use_masks and self.interface.actions.discrete:
            in_observation = self.interface.mask_leaf is not None
            source = "observation" if in_observation else "info" if in_info else "method" if has_method else None
        self.masked = source is not None
        # Masks that start after `reset` would otherwise be ignored in silence.
        self._unmasked = self.use_masks and self.interface.actions.discrete and not self.masked
        return source


def missing_mask(row: int = 0, where: str = "") -> BadValue:
    return BadValue(f'no info["action_mask"]{where}', "Give the mask from `reset` and from every `step`.", row)
