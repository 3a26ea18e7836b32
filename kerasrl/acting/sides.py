"""The sides of a game: an agent that may keep its players' steps, or an opponent.

A *seat* is the number of one of a side's players in one game.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kerasrl.acting.explorer import Explorer
from kerasrl.acting.policy import Mode, Policy
from kerasrl.envs.games.game import Turn
from kerasrl.envs.games.opponents import Chooser
from kerasrl.experience.past import Weights
from kerasrl.experience.segment import Transitions, new_streams
from kerasrl.learning.memory import PlayerSteps
from kerasrl.spaces.extras import CENTRAL, NEXT_CENTRAL
from kerasrl.spaces.observations import Observation, concatenate


class Side:
    """Plays with a chooser, and learns nothing.

    Attributes:
        name: What its logs start with, or "" if it has none of its own.
        counts: Whether its players count in `episode_return`, and step hooks hear of them.
    """

    counts = False

    def __init__(self, name: str, chooser: Chooser) -> None:
        self.name, self._chooser = name, chooser

    def restart(self) -> None:
        """All open episodes are given up."""

    def start_episode(self, seat: int) -> None:
        self._chooser.start_episode(seat)

    def choose(self, turns: Sequence[Turn], seats: np.ndarray) -> np.ndarray:
        """An action for each turn, as the environment takes it."""
        return self._chooser.choose(concatenate([turn.frame for turn in turns]), seats)

    def hear(self, turn: Turn, seat: int) -> None:
        """What followed from the seat's last action."""


class _Decision(NamedTuple):
    turn: Turn
    action: np.ndarray
    log_prob: float
    state: np.ndarray | None
    next_state: np.ndarray | None


class _Step(NamedTuple):
    decision: _Decision
    following: Turn
    stream: int
    extras: dict[str, np.ndarray]


class AgentSide(Side):
    """An agent's players. A step is whole only at the player's next turn, when all its reward is known.

    Attributes:
        masked: Whether the agent gets masks. Set it before the first `refresh`.
    """

    def __init__(self, name: str, policy: Policy, seats: int, rng: np.random.Generator) -> None:
        self.name, self.seats, self._policy = name, seats, policy
        self.masked = self._keeps = False
        self._explorer = Explorer(policy, seats, rng)
        self.restart()

    @property
    def waiting(self) -> int:
        """How many whole steps it has kept."""
        return len(self._steps)

    def restart(self) -> None:
        self._streams = new_streams(self.seats).tolist()
        self._open: dict[int, _Decision] = {}
        self._steps: list[_Step] = []

    def refresh(self, mode: Mode, keeps_steps: bool) -> None:
        """Takes the agent's present weights."""
        if self._keeps and not keeps_steps:
            self.restart()
        self._keeps = keeps_steps
        self._explorer.refresh(mode, self.masked, 256)

    def start_episode(self, seat: int) -> None:
        self._explorer.start_episode(seat)

    def choose(self, turns: Sequence[Turn], seats: np.ndarray) -> np.ndarray:
        state = None if self._explorer.state is None else self._explorer.state[seats]
        action, log_prob, next_state = self._explorer.choose(self._joined(turns), seats)
        for row, seat in enumerate(seats.tolist()) if self._keeps else ():
            self._open[seat] = _Decision(
                turns[row],
                action[row],
                0.0 if log_prob is None else log_prob[row],
                None if state is None else state[row],
                None if next_state is None else next_state[row],
            )
        return self._policy.spec.interface.actions.to_env(action)

    def hear(self, turn: Turn, seat: int) -> None:
        if (decision := self._open.pop(seat, None)) is None:
            return
        info, central = turn.info, decision.turn.central
        if self._policy.spec.interface.central is not None:
            # After a termination it counts for nothing.
            info = {**info, CENTRAL: central, NEXT_CENTRAL: central if turn.central is None else turn.central}
        self._steps.append(_Step(decision, turn, self._streams[seat], self._policy.spec.extras.read(info)))

    def take(self, count: int) -> PlayerSteps:
        """The oldest of the steps that it has kept."""
        steps, self._steps = self._steps[:count], self._steps[count:]
        decisions, following = [step.decision for step in steps], [step.following for step in steps]
        rows = Transitions(
            frame=self._joined([decision.turn for decision in decisions]),
            action=np.array([decision.action for decision in decisions], self._policy.spec.interface.actions.dtype),
            reward=np.array([turn.reward for turn in following], np.float32),
            next_frame=self._joined(following),
            terminated=np.array([turn.terminated for turn in following]),
            ended=np.array([turn.ended for turn in following]),
            stream=np.array([step.stream for step in steps]),
            extras={name: np.concatenate([step.extras[name] for step in steps]) for name in steps[0].extras},
        )
        log_prob = np.array([decision.log_prob for decision in decisions], np.float32)
        if not self._policy.spec.state_size:
            return PlayerSteps(rows, log_prob)
        state, next_state = np.array([d.state for d in decisions]), np.array([d.next_state for d in decisions])
        return PlayerSteps(rows, log_prob, state, next_state)

    def _joined(self, turns: Sequence[Turn]) -> Observation:
        frame = concatenate([turn.frame for turn in turns])
        return frame if self.masked else Observation(frame.leaves)


class PastChooser(Chooser):
    """Plays each episode as one of the learner's earlier copies.

    Args:
        copies: Gives those to draw from.
    """

    def __init__(
        self, policy: Policy, copies: Callable[[], list[Weights]], seats: int, rng: np.random.Generator
    ) -> None:
        self._policy, self._copies, self._seats, self._rng = policy, copies, seats, rng
        self._playing: dict[int, _Copy] = {}

    def refresh(self) -> None:
        """Follows the learner's schedules and warm-up."""
        for copy in self._playing.values():
            copy.is_fresh = False

    def start_episode(self, seat: int) -> None:
        copies = self._copies()
        weights = copies[self._rng.integers(len(copies))]
        in_use = next((copy for copy in self._playing.values() if copy.weights is weights), None)
        self._playing[seat] = in_use or _Copy(weights, Explorer(self._policy, self._seats, self._rng))
        self._playing[seat].explorer.start_episode(seat)

    def choose(self, frame: Observation, seats: np.ndarray) -> np.ndarray:
        interface = self._policy.spec.interface
        rows_of: dict[_Copy, list[int]] = {}
        for row, seat in enumerate(seats.tolist()):
            rows_of.setdefault(self._playing[seat], []).append(row)
        actions = np.empty((frame.size, *interface.actions.shape), interface.actions.dtype)
        for copy, rows in rows_of.items():
            if not copy.is_fresh:
                copy.explorer.refresh(Mode.EXPLORE, frame.masked, 64, copy.weights)
                copy.is_fresh = True
            actions[rows] = copy.explorer.choose(frame.at(rows), seats[rows]).action
        return interface.actions.to_env(actions)


class _Copy:
    def __init__(self, weights: Weights, explorer: Explorer) -> None:
        self.weights, self.explorer, self.is_fresh = weights, explorer, False
