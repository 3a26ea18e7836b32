"""The copies of an agent's networks: targets, which trail them, and twins, which learn beside them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from kerasrl import backend
from kerasrl.networks.replica import Replica

# Twins that are equal would stay so, and check nothing. So each takes an edit with this much relative noise.
_TWIN_NOISE = 0.02


class Targets:
    """Moves the targets, and carries edits of a network over to its copies. The layers belong to the agent.

    An edit is a change to a weight between two spells of training, as by `agent.network.load_weights`. It
    reaches each copy of that weight, unless the copy was edited too, as when the whole agent is restored.
    """

    def __init__(self) -> None:
        self.targets: tuple[Replica, ...] = ()
        self.twins: tuple[Replica, ...] = ()
        self._read: Callable[[], list[np.ndarray]] = list
        # Of each copied weight and its source. None during training.
        self._sums: list[bytes] | None = []
        # Positions among the followed weights whose edit a file told of.
        self._pending: set[int] = set()

    def add(self, replica: Replica) -> None:
        if replica.is_twin:
            self.twins += (replica,)
        else:
            self.targets += (replica,)
        self._read = backend.reader([weight for pair in self._pairs() for weight in pair])
        self.pause()

    def follow(self, rate: float) -> tuple[()]:
        """The last made goes first, so that a target of a target lags it."""
        for target in reversed(self.targets):
            target.follow(rate)
        return ()

    def copy_sources(self) -> None:
        for target in self.targets:
            target.follow(1.0)

    def follow_freezing(self) -> None:
        for twin in self.twins:
            twin.follow_freezing()

    def pause(self) -> None:
        """Training stops here, so any later change is the user's."""
        self._sums = self._measure()

    def resume(self) -> None:
        """Training is about to go on."""
        edited, self._pending, self._sums = self._edited(), set(), None
        if not edited:
            return
        of_twins = sum(len(twin.link.followed) for twin in self.twins)
        # Twins come first, so that an edit passes through them to their own targets.
        assigned: set[int] = set()
        for position, (copy, source) in enumerate(self._pairs()):
            if position in edited or id(source) in assigned:
                value = source.numpy()
                if position < of_twins and source.trainable:
                    noise = np.random.default_rng(position).standard_normal(value.shape)
                    value = np.asarray(value * (1 + _TWIN_NOISE * noise), value.dtype)
                copy.assign(value)
                assigned.add(id(copy))

    def get_state(self) -> dict[str, Any]:
        return {"edited": sorted(self._edited())}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """All weights have been replaced, targets too, so only what the state tells of is an edit."""
        if self._sums is not None:
            self._pending = set(state.get("edited", ()))
            self.pause()

    def _edited(self) -> set[int]:
        if self._sums is None or (now := self._measure()) == self._sums:
            return self._pending
        changed = [new != old for new, old in zip(now, self._sums)]
        pairs = enumerate(zip(changed[::2], changed[1::2]))
        return {position for position, (copy, source) in pairs if not copy and (source or position in self._pending)}

    def _pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        return [pair for replica in (*self.twins, *self.targets) for pair in replica.link.followed]

    def _measure(self) -> list[bytes]:
        # Weighted sums, which notice a shuffle too. As bytes, so that NaN equals itself.
        return [np.dot(array.astype("f", copy=False).ravel(), _factors(array.size)).tobytes() for array in self._read()]


@functools.lru_cache(maxsize=64)
def _factors(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size, np.float32)
