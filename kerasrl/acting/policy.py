"""An agent's policy on raw observations: as tensors, and compiled for arrays."""

import enum
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Nest, Tensor
from kerasrl.experience.past import Weights
from kerasrl.learning.clock import Time
from kerasrl.learning.updates import Training
from kerasrl.ops import Distribution
from kerasrl.ops.losses import one_hot_along
from kerasrl.spaces.observations import Observation


class Mode(enum.IntEnum):
    BEST = enum.auto()
    EXPLORE = enum.auto()
    EXPLORE_WITH_LOG_PROB = enum.auto()


class Choice(NamedTuple):
    """Actions, their log-probabilities if those were asked for, and a recurrent policy's next state."""

    action: Tensor
    log_prob: Tensor | None
    state: Tensor | None


# From an observation, a packed state or None, and noise or None.
Step = Callable[[Observation, Tensor | None, Tensor | None], Choice]
# From an observation, and a packed state or None.
Query = Callable[[Observation, Tensor | None], Tensor]


class Policy:
    """Holds no state of an episode, so any number of streams and threads can share it.

    Args:
        clips: Whether exploring Box actions are clipped to [-1, 1] before they are stored.

    Attributes:
        is_warming_up: Whether exploring actions should still be random.
        explores: False while the agent has learned from logs last. It then takes its best actions, whatever the noise.
    """

    def __init__(self, training: Training, clips: bool) -> None:
        self.agent, self.spec, self.states = training.learner.agent, training.spec, training.states
        self._scaling, self._clock, self._compiler = training.scaling, training.learner.clock, training.learner.compiler
        self._clips = clips
        self.is_warming_up: Callable[[], bool] = lambda: False
        self.explores: Callable[[], bool] = lambda: True

    # On tensors.

    def step(
        self, frame: Observation, state: Tensor | None, noise: Tensor | None, with_log_prob: bool = False
    ) -> Choice:
        """Without noise, the best actions."""
        distribution, next_state = self._distribution(frame, state)
        action = distribution.mode() if noise is None or not self.explores() else distribution.sample(noise)
        if noise is not None and self._clips:
            action = ops.clip(action, -1.0, 1.0)
        log_prob = distribution.log_prob(action) if with_log_prob else None
        return Choice(action, log_prob, None if state is None else self.states.pack(next_state, action))

    def initial_state(self, rows: Tensor) -> Tensor:
        return ops.broadcast_to(self.states.pack(self.agent.initial_state(1)), (rows, self.spec.state_size))

    def state_value(self, frame: Observation, state: Tensor | None) -> Tensor:
        """In the units that the agent learns in."""
        return self.agent.value_step(*self._arguments(frame, state), **self.states.previous(state))

    def value(self, frame: Observation, state: Tensor | None) -> Tensor:
        """In the environment's units."""
        return self._scaling.in_reward_units(self.state_value(frame, state))

    def action_values(self, frame: Observation, state: Tensor | None) -> Tensor:
        distribution = self._distribution(frame, state)[0]
        if not hasattr(distribution, "values"):
            raise ValueError("This agent has no value for each action, as DQN has. Use `value`.")
        values, legal = self._scaling.in_reward_units(distribution.values), getattr(distribution, "legal", None)
        return values if legal is None else ops.where(legal, values, -np.inf)

    def probabilities(self, frame: Observation, state: Tensor | None) -> Tensor:
        distribution = self._distribution(frame, state)[0]
        if self.explores() or not self.spec.actions.single:
            return distribution.probabilities()
        if self.spec.actions.among:
            return one_hot_along(distribution.probabilities(), -1, distribution.mode())
        return ops.one_hot(distribution.mode(), self.spec.actions.width, dtype="float32")

    # On arrays.

    def bind(self, mode: Mode, masked: bool, weights: Weights | None = None) -> Step:
        """`step` with the present schedules, and the present weights or these."""
        call = self._bind(mode, masked) if weights is None else self._bind_weights(mode, masked, weights)
        with_log_prob = mode is Mode.EXPLORE_WITH_LOG_PROB

        def step(frame: Observation, state: Tensor | None, noise: Tensor | None) -> Choice:
            arrays = frame.arrays if state is None else (*frame.arrays, state)
            outputs = call(*arrays) if noise is None else call(*arrays, noise)
            return Choice(outputs[0], outputs[1] if with_log_prob else None, None if state is None else outputs[-1])

        return step

    def best_action(self, frame: Observation) -> np.ndarray:
        """For a policy with no state, in one call."""
        return self._bind(Mode.BEST, frame.mask is not None)(*frame.arrays)[0]

    def bind_query(self, query: Query, masked: bool) -> Query:
        """One of the methods above, such as `value`, with the present weights."""
        call = self._bind(query, masked)
        return lambda frame, state: call(*frame.arrays, *([] if state is None else [state]))[0]

    def state_values(self, frame: Observation, state: np.ndarray | None) -> np.ndarray:
        return self.bind_query(self.state_value, frame.masked)(frame, state)

    def first_state(self) -> np.ndarray:
        """One row."""
        return ops.convert_to_numpy(self.states.pack(self.agent.initial_state(1)))

    def _bind(self, task: Mode | Query, masked: bool) -> Callable[..., list[np.ndarray]]:
        compiler = self._compiler
        with compiler.lock:
            if (function := compiler.functions.get((task, masked))) is None:
                function = compiler.functions[task, masked] = self._compile(task, masked)
            return function.bind(self._clock.now)

    def _bind_weights(self, mode: Mode, masked: bool, weights: Weights) -> Callable[..., list[np.ndarray]]:
        with self._compiler.lock:
            function = self._compiler.cached((mode, masked, "weights"), lambda: self._compile(mode, masked, weights))
            return function.bind(lambda: (*self._clock.now(), *weights))

    def _compile(self, task: Mode | Query, masked: bool, weights: Sequence[np.ndarray] = ()) -> backend.Inference:
        """A function of the frame's arrays, then the state if there is one, then the noise if it explores.

        It is bound to the time and, given an example of `weights`, to such arrays in place of the agent's own.
        """
        takes_noise = task in (Mode.EXPLORE, Mode.EXPLORE_WITH_LOG_PROB)
        spec, state_size = self.spec, self.spec.state_size
        example = list(spec.zeros((1,), masked).arrays)
        count = len(example)
        example += [np.zeros((1, state_size), np.float32)] if state_size else []
        example += [np.zeros((1, spec.actions.noise_width), np.float32)] if takes_noise else []

        def flat(fixed: list[Tensor], batches: list[Tensor]) -> list[Tensor]:
            time, others = Time(*fixed[:2]), list(zip(self.agent.weights, fixed[2:]))
            state, noise = batches[count] if state_size else None, batches[-1] if takes_noise else None
            frame = spec.from_arrays(batches[:count])
            with self._clock.at(self._clock.unpack(time)), keras.StatelessScope(others) if others else nullcontext():
                if not isinstance(task, Mode):
                    return [task(frame, state)]
                choice = self.step(frame, state, noise, with_log_prob=task is Mode.EXPLORE_WITH_LOG_PROB)
                return [tensor for tensor in choice if tensor is not None]

        compiler, fixed = self._compiler, (*self._clock.now(), *weights)
        return backend.Inference(flat, fixed, example, self.agent.variables, compiler.jit(), compiler.run_eagerly)

    def _distribution(self, frame: Observation, state: Tensor | None) -> tuple[Distribution, Nest]:
        return self.agent.policy_step(*self._arguments(frame, state), **self.states.previous(state))

    def _arguments(self, frame: Observation, state: Tensor | None) -> tuple[Nest, Nest, Tensor | None]:
        return self._scaling.encode(frame), self.states.unpack(state), frame.mask
