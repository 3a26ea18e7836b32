"""Players that do not learn: random ones, functions, and agents through their public `predict`."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from kerasrl._types import Nest
from kerasrl.envs.pool import TimeStep
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.sets import as_given
from kerasrl.spaces.spec import Spec


class Chooser(Protocol):
    """Acts in streams that have one spec."""

    def start_episode(self, stream: int) -> None:
        return

    def choose(self, step: TimeStep) -> np.ndarray:
        """An action for each row, as the environment takes it."""

    def hear(self, step: TimeStep) -> None:
        """What came of its actions."""
        return


def is_agent(value: object) -> bool:
    return all(hasattr(value, name) for name in ("predict", "act", "observation_space"))


def opponent_for(opponent: Any, spec: Spec, rng: np.random.Generator) -> Chooser:
    """From "random", a function or an agent."""
    if isinstance(opponent, str):
        return _Random(spec, rng)
    return _Agent(opponent, spec) if is_agent(opponent) else _Function(opponent, spec)


class _Random(Chooser):
    def __init__(self, spec: Spec, rng: np.random.Generator) -> None:
        self._spec, self._rng = spec, rng

    def choose(self, step: TimeStep) -> np.ndarray:
        actions, observation = self._spec.actions, step.observation
        return actions.to_env(actions.random(self._rng, observation.size, self._spec.legal(observation)))


class _Function(Chooser):
    def __init__(self, function: Callable[[Nest, np.ndarray | None], object], spec: Spec) -> None:
        self._function, self._spec = function, spec

    def choose(self, step: TimeStep) -> np.ndarray:
        spec, frame, chosen = self._spec, step.observation, []
        for row in map(frame.at, range(frame.size)):
            # As PettingZoo gives it, and `action_space.sample` takes it.
            mask = None if row.mask is None else row.mask.astype(np.int8)
            chosen.append(self._function(as_given(spec.observations, row.leaves), mask))
        name = getattr(self._function, "__name__", "function")
        try:
            actions = spec.actions.encode(chosen, frame.size)
        except BadValue as error:
            raise ValueError(f"The player `{name}` returned {error.what}. {error.fix}") from error
        if (flags := spec.legal(frame)) is not None and not (legal := spec.actions.allows(flags, actions)).all():
            raise ValueError(
                f"The player `{name}` returned the action {chosen[legal.argmin()]}, which its mask forbids."
            )
        return spec.actions.to_env(actions)


class _Agent(Chooser):
    """Plays its best. A recurrent one has a state for each stream."""

    def __init__(self, agent: Any, spec: Spec) -> None:
        if not agent.built:
            raise ValueError("The opponent has no weights yet. Train it or load it first.")
        ours = Spec(agent.observation_space, agent.action_space, choose_from=getattr(agent, "choose_from", None))
        ours.require_match(spec, "the game that it is to play")
        self._agent, self._observations, self._actions = agent, spec.observations, spec.actions
        self._is_recurrent = agent.is_recurrent
        self._states: dict[int, np.ndarray] = {}

    def start_episode(self, stream: int) -> None:
        self._states.pop(stream, None)

    def hear(self, step: TimeStep) -> None:
        for stream, reward in zip(np.asarray(step.ids).tolist(), step.reward):
            # Where a policy that takes `previous` has left room for it.
            if stream in self._states and np.isnan(self._states[stream][-1]):
                self._states[stream][-1] = reward

    def choose(self, step: TimeStep) -> np.ndarray:
        frame, streams = step.observation, np.asarray(step.ids)
        known = np.isin(streams, list(self._states))
        if known.all() or not known.any():
            return self._predict(frame, streams)
        actions = np.concatenate([self._predict(frame.at(rows), streams[rows]) for rows in (known, ~known)])
        order = np.concatenate([np.flatnonzero(known), np.flatnonzero(~known)])
        return actions[order.argsort()]

    def _predict(self, frame: Observation, streams: np.ndarray) -> np.ndarray:
        state = np.stack([self._states[stream] for stream in streams.tolist()]) if streams[0] in self._states else None
        result = self._agent.predict(self._observations.nest(frame.leaves), action_mask=frame.mask, state=state)
        if self._is_recurrent:
            result, state = result
            self._states.update(zip(streams.tolist(), state))
        return self._actions.unstack(result)
