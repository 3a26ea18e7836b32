"""A policy in the middle of episodes."""

import numpy as np

from kerasrl.acting.policy import Choice, Mode, Policy, Step
from kerasrl.envs.pool import ALL, Ids
from kerasrl.experience.past import Weights
from kerasrl.spaces.observations import Observation


class Explorer:
    """Chooses actions for several streams, and keeps each one's recurrent state and drifting noise.

    Attributes:
        state: Each stream's recurrent state after its last action, or None.
    """

    def __init__(self, policy: Policy, width: int, rng: np.random.Generator) -> None:
        self._policy, self._actions, self.rng = policy, policy.spec.interface.actions, rng
        self.state = policy.first_state().repeat(width, axis=0) if policy.spec.state_size else None
        self._drift = np.zeros((width, self._actions.noise_width), np.float32)
        # None while actions are random.
        self._step: Step | None = None
        self._first_state: np.ndarray | None = None

    def refresh(self, mode: Mode, masked: bool, rows: int, weights: Weights | None = None) -> None:
        """Takes the agent's present schedules, and its present weights or these, for about `rows` actions."""
        hooks = self._policy.hooks
        self._explores, self._rows = mode is not Mode.BEST, rows
        self._step = None if self._explores and hooks.is_warming_up() else self._policy.bind(mode, masked, weights)
        self._correlation = hooks.noise_correlation() if self._explores else 0.0
        self._noise, self._drawn, self._first_state = self._drift[:0], 0, None

    def choose(self, frame: Observation, ids: Ids = ALL) -> Choice:
        if self._step is None:
            return Choice(self._actions.random(self.rng, frame.size, frame.mask), None, None)
        noise = self._next_noise(frame.size, ids) if self._explores else None
        if self.state is None:
            return self._step(frame, None, noise)
        choice = self._step(frame, self.state[ids], noise)
        self.state[ids] = choice.state
        return choice

    def start_episode(self, index: int | np.ndarray) -> None:
        if self.state is not None:
            if self._first_state is None:
                self._first_state = self._policy.first_state()[0]
            self.state[index] = self._first_state
        self._drift[index] = 0

    def _next_noise(self, rows: int, ids: Ids) -> np.ndarray:
        if self._drawn + rows > len(self._noise):
            self._noise, self._drawn = self._actions.noise(self.rng, (max(self._rows, rows),)), 0
        self._drawn += rows
        noise = self._noise[self._drawn - rows : self._drawn]
        if self._correlation:
            noise = self._drift[ids] = self._correlation * self._drift[ids] + noise
        return noise
