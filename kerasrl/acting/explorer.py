"""A policy in the middle of episodes."""

from collections.abc import Callable

import numpy as np

from kerasrl.acting.policy import Choice, Mode, Policy, Step
from kerasrl.acting.recorder import Recorder
from kerasrl.envs.games.opponents import Chooser
from kerasrl.envs.pool import ALL, Ids, TimeStep
from kerasrl.experience.past import Weights
from kerasrl.spaces.actions import Actions
from kerasrl.spaces.observations import Observation


class Explorer(Chooser):
    """Chooses actions for several streams, and keeps each one's recurrent state and drifting noise.

    Args:
        actions: The environment's, which may know the agent's labels by their positions.

    Attributes:
        state: Each stream's recurrent state after its last action, or None.
        recorder: Gets its steps, if it learns from them.
    """

    def __init__(self, policy: Policy, streams: int, rng: np.random.Generator, actions: Actions | None = None) -> None:
        self._policy, self._actions, self.rng = policy, actions or policy.spec.actions, rng
        self.state = policy.first_state().repeat(streams, axis=0) if policy.spec.state_size else None
        self._drift = np.zeros((streams, self._actions.noise_width), np.float32)
        # None while actions are random.
        self._step: Step | None = None
        self._first_state: np.ndarray | None = None
        self.recorder: Recorder | None = None

    def refresh(self, mode: Mode, masked: bool, rows: int, weights: Weights | None = None) -> None:
        """Takes the agent's present schedules, and its present weights or these, for about `rows` actions."""
        policy = self._policy
        self._explores, self._masked, self._rows = mode is not Mode.BEST, masked, rows
        self._step = None if self._explores and policy.is_warming_up() else policy.bind(mode, masked, weights)
        self._correlation = policy.agent.noise_correlation() if self._explores else 0.0
        self._noise, self._drawn, self._first_state = self._drift[:0], 0, None

    def decide(self, observation: Observation, ids: Ids = ALL) -> Choice:
        """Actions as the agent holds them."""
        state = None if self.state is None else self.state[ids]
        spec = self._policy.spec
        if self._step is None:
            action = spec.actions.random(self.rng, observation.size, spec.legal(observation))
            choice = Choice(action, None, None if state is None else self._policy.states.after(state, action, np))
        else:
            choice = self._step(observation, state, self._next_noise(observation, ids) if self._explores else None)
        if self.state is not None:
            self.state[ids] = choice.state
        return choice

    def choose(self, step: TimeStep) -> np.ndarray:
        state = None if self.state is None else self.state[step.ids].copy()
        # In a game, others may need the masks that this agent ignores.
        observation = step.observation if self._masked else Observation(step.observation.leaves)
        action, log_prob, _ = self.decide(observation, step.ids)
        if self.recorder is not None:
            self.recorder.begin(step, action, log_prob, state)
        return self._actions.to_env(action)

    def hear(self, step: TimeStep) -> None:
        self.take_reward(step.ids, step.reward)
        if self.recorder is not None:
            self.recorder.complete(step, self.state)

    def take_reward(self, ids: Ids, reward: np.ndarray | float) -> None:
        if self.state is not None and self._policy.states.has_previous:
            self.state[ids, -1] = reward

    def start_episode(self, stream: int) -> None:
        if self.state is not None:
            if self._first_state is None:
                self._first_state = self._policy.first_state()[0]
            self.state[stream] = self._first_state
        self._drift[stream] = 0

    def _next_noise(self, observation: Observation, ids: Ids) -> np.ndarray:
        rows = observation.size
        if among := self._policy.spec.actions.among:
            return self.rng.gumbel(size=(rows, observation.leaves[among.mask].shape[1] + 1)).astype(np.float32)
        if self._drawn + rows > len(self._noise):
            self._noise, self._drawn = self._actions.noise(self.rng, (max(self._rows, rows),)), 0
        self._drawn += rows
        noise = self._noise[self._drawn - rows : self._drawn]
        if self._correlation:
            noise = self._drift[ids] = self._correlation * self._drift[ids] + noise
        return noise


class PastSelf(Chooser):
    """Plays each episode as one of the learner's earlier copies.

    Args:
        copies: Gives those to draw from.
    """

    def __init__(
        self, policy: Policy, copies: Callable[[], list[Weights]], streams: int, rng: np.random.Generator
    ) -> None:
        self._policy, self._copies, self._streams, self._rng = policy, copies, streams, rng
        self._playing: dict[int, tuple[Weights, Explorer]] = {}
        self._fresh: set[Explorer] = set()

    def refresh(self) -> None:
        """Follows the learner's schedules and warm-up."""
        self._fresh = set()

    def start_episode(self, stream: int) -> None:
        copies = self._copies()
        weights = copies[self._rng.integers(len(copies))]
        in_use = (explorer for theirs, explorer in self._playing.values() if theirs is weights)
        explorer = next(in_use, None) or Explorer(self._policy, self._streams, self._rng)
        explorer.start_episode(stream)
        self._playing[stream] = weights, explorer

    def choose(self, step: TimeStep) -> np.ndarray:
        spec, streams = self._policy.spec, np.asarray(step.ids)
        playing = [self._playing[stream] for stream in streams.tolist()]
        actions = np.empty((len(streams), *spec.actions.shape), spec.actions.dtype)
        for explorer, weights in {explorer: weights for weights, explorer in playing}.items():
            if explorer not in self._fresh:
                explorer.refresh(Mode.EXPLORE, step.observation.masked, 64, weights)
                self._fresh.add(explorer)
            rows = [row for row, (_, theirs) in enumerate(playing) if theirs is explorer]
            actions[rows] = explorer.decide(step.observation.at(rows), streams[rows]).action
        return spec.actions.to_env(actions)

    def hear(self, step: TimeStep) -> None:
        for row in step.valid_rows():
            stream = np.asarray(step.ids)[[row]]
            self._playing[stream.item()][1].take_reward(stream, step.reward[row])
