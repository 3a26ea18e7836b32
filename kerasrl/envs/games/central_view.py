"""What a central critic sees: the game's state, or else all observations, and whose value is asked for."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl.envs.games.roster import Roster
from kerasrl.spaces.observations import BadValue

# It goes through dense layers, and each step stores it twice.
MOST_NUMBERS = 20_000


class CentralView:
    def __init__(self, env: Any, roster: Roster) -> None:
        self._env, self._roster = env, roster
        self._has_state: bool | None = None
        self._size: int | None = None

    def read(self, observe: Callable[[Hashable], object], players: Sequence[int]) -> list[np.ndarray]:
        """A vector for each of `players`. `observe` gives a player's observation, or None if it is not present."""
        if self._has_state is None:
            self._has_state = self._finds_state()
        state = self._state() if self._has_state else self._joined(observe)
        if self._size not in (None, state.size):
            raise BadValue(f"a `state()` of {state.size} numbers", f"Expected {self._size}, as before.")
        if state.size > MOST_NUMBERS:
            source = "`state()` has" if self._has_state else "observations have"
            raise ValueError(
                f"The game's {source} {state.size:,} numbers, and a central critic takes up to {MOST_NUMBERS:,}. Give "
                "the game a `state()` with positions in place of pixels, or leave out `central_critic`."
            )
        if not np.isfinite(state).all():
            raise BadValue("NaN or infinity in `state()`", "Fill or drop missing values in the environment.")
        self._size, everyone = state.size, np.arange(len(self._roster.names))
        return [np.concatenate([state, everyone == player], dtype=np.float32) for player in players]

    def _finds_state(self) -> bool:
        # Many games keep an attribute of their own under this name.
        if not callable(getattr(getattr(self._env, "unwrapped", self._env), "state", None)):
            return False
        try:
            return self._env.state() is not None
        except NotImplementedError:
            return False

    def _state(self) -> np.ndarray:
        state, space = self._env.state(), getattr(self._env, "state_space", None)
        try:
            if isinstance(space, spaces.Space) and not isinstance(space, spaces.Box):
                state = spaces.flatten(space, state)
            return np.ravel(np.asarray(state, np.float32))
        except (TypeError, ValueError) as error:
            raise BadValue(f"the `state()` {state!r:.100}", "Return an array, or declare `state_space`.") from error

    def _joined(self, observe: Callable[[Hashable], object]) -> np.ndarray:
        parts = []
        for name, spec in zip(self._roster.names, self._roster.specs):
            space, observation = spec.observations.space, observe(name)
            flat = np.zeros(spaces.flatdim(space)) if observation is None else spaces.flatten(space, observation)
            parts.append(np.asarray(flat))
        return np.concatenate(parts, dtype=np.float32)
