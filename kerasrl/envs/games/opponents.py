"""Players that do not learn: random ones, functions, and agents through their public `predict`."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from kerasrl._types import Nest
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.spec import Spec


class Chooser(Protocol):
    """Acts for players that have one interface. A *seat* is the number of one such player in one game."""

    def start_episode(self, seat: int) -> None:
        return

    def choose(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        """An action for each row, as the environment takes it."""


def is_agent(value: object) -> bool:
    return all(hasattr(value, name) for name in ("predict", "act", "observation_space"))


def opponent_for(opponent: Any, interface: Spec, rng: np.random.Generator) -> Chooser:
    """From "random", a function or an agent."""
    if isinstance(opponent, str):
        return _Random(interface, rng)
    return _Agent(opponent, interface) if is_agent(opponent) else _Function(opponent, interface)


class _Random(Chooser):
    def __init__(self, interface: Spec, rng: np.random.Generator) -> None:
        self._interface, self._rng = interface, rng

    def choose(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        return self._interface.actions.to_env(self._interface.actions.random(self._rng, frame.size, frame.mask))


class _Function(Chooser):
    def __init__(self, function: Callable[[Nest, np.ndarray | None], object], interface: Spec) -> None:
        self._function, self._interface = function, interface

    def choose(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        interface, chosen = self._interface, []
        for row in map(frame.at, range(frame.size)):
            # As PettingZoo gives it, and `action_space.sample` takes it.
            mask = None if row.mask is None else row.mask.astype(np.int8)
            chosen.append(self._function(interface.observations.nest(row.leaves), mask))
        name = getattr(self._function, "__name__", "function")
        try:
            actions = interface.actions.encode(chosen, frame.size)
        except BadValue as error:
            raise ValueError(f"The player `{name}` returned {error.what}. {error.fix}") from error
        if frame.mask is not None and not (legal := interface.actions.allows(frame.mask, actions)).all():
            raise ValueError(
                f"The player `{name}` returned the action {chosen[legal.argmin()]}, which its mask forbids."
            )
        return interface.actions.to_env(actions)


class _Agent(Chooser):
    """Plays its best. A recurrent one has a state for each seat."""

    def __init__(self, agent: Any, interface: Spec) -> None:
        if not agent.built:
            raise ValueError("The opponent has no weights yet. Train it or load it first.")
        Spec(agent.observation_space, agent.action_space).require_match(interface, "the game that it is to play")
        self._agent, self._observations, self._actions = agent, interface.observations, interface.actions
        self._is_recurrent = agent.initial_state(1) is not None
        self._states: dict[int, np.ndarray] = {}

    def start_episode(self, seat: int) -> None:
        self._states.pop(seat, None)

    def choose(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        known = np.isin(seats, list(self._states))
        if known.all() or not known.any():
            return self._predict(frame, seats)
        actions = np.concatenate([self._predict(frame.at(rows), seats[rows]) for rows in (known, ~known)])
        order = np.concatenate([np.flatnonzero(known), np.flatnonzero(~known)])
        return actions[order.argsort()]

    def _predict(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        state = np.stack([self._states[seat] for seat in seats.tolist()]) if seats[0] in self._states else None
        result = self._agent.predict(self._observations.nest(frame.leaves), action_mask=frame.mask, state=state)
        if self._is_recurrent:
            result, state = result
            self._states.update(zip(seats.tolist(), state))
        return self._actions.unstack(result)
