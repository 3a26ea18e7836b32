"""An agent's policy on raw frames: as tensors, and compiled for arrays."""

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
from kerasrl.experience.segment import StepSpec
from kerasrl.learning.clock import Clock, Time
from kerasrl.learning.compiler import Compiler
from kerasrl.learning.scaling import Scaling
from kerasrl.networks.states import StateLayout
from kerasrl.ops import Distribution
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


class PolicyHooks(NamedTuple):
    """The agent's bound methods. `step` and `value` take a coded observation, a state and a mask."""

    step: Callable[[Nest, Nest, Tensor | None], tuple[Distribution, Nest]]
    value: Callable[[Nest, Nest, Tensor | None], Tensor]
    initial_state: Callable[[int], Nest]
    noise_correlation: Callable[[], float]
    is_warming_up: Callable[[], bool]
    variables: Callable[[], list[keras.Variable]]
    weights: Callable[[], list[keras.Variable]]


# From a frame, a packed state or None, and noise or None.
Step = Callable[[Observation, Tensor | None, Tensor | None], Choice]
# From a frame, and a packed state or None.
Query = Callable[[Observation, Tensor | None], Tensor]


class Policy:
    """Holds no state of an episode, so any number of streams and threads can share it.

    Args:
        clips: Whether exploring Box actions are clipped to [-1, 1] before they are stored.
    """

    def __init__(
        self,
        hooks: PolicyHooks,
        spec: StepSpec,
        states: StateLayout,
        scaling: Scaling,
        clock: Clock,
        compiler: Compiler,
        clips: bool,
    ) -> None:
        self.hooks, self.spec, self._states, self._scaling = hooks, spec, states, scaling
        self._clock, self._compiler, self._clips = clock, compiler, clips

    # On tensors.

    def step(
        self, frame: Observation, state: Tensor | None, noise: Tensor | None, with_log_prob: bool = False
    ) -> Choice:
        """Without noise, the best actions."""
        distribution, next_state = self._distribution(frame, state)
        action = distribution.mode() if noise is None else distribution.sample(noise)
        if noise is not None and self._clips:
            action = ops.clip(action, -1.0, 1.0)
        log_prob = distribution.log_prob(action) if with_log_prob else None
        return Choice(action, log_prob, None if state is None else self._states.pack(next_state))

    def initial_state(self, rows: Tensor) -> Tensor:
        return ops.broadcast_to(self._states.pack(self.hooks.initial_state(1)), (rows, self.spec.state_size))

    def state_value(self, frame: Observation, state: Tensor | None) -> Tensor:
        """In the units that the agent learns in."""
        return self.hooks.value(self._scaling.encode(frame), self._unpack(state), frame.mask)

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
        return self._distribution(frame, state)[0].probabilities()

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
        return ops.convert_to_numpy(self._states.pack(self.hooks.initial_state(1)))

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
        interface, state_size = self.spec.interface, self.spec.state_size
        example = list(interface.zeros((1,), masked).arrays)
        count = len(example)
        example += [np.zeros((1, state_size), np.float32)] if state_size else []
        example += [np.zeros((1, interface.actions.noise_width), np.float32)] if takes_noise else []

        def flat(fixed: list[Tensor], batches: list[Tensor]) -> list[Tensor]:
            time, others = Time(*fixed[:2]), list(zip(self.hooks.weights(), fixed[2:]))
            state, noise = batches[count] if state_size else None, batches[-1] if takes_noise else None
            frame = interface.from_arrays(batches[:count])
            with self._clock.at(self._clock.unpack(time)), keras.StatelessScope(others) if others else nullcontext():
                if not isinstance(task, Mode):
                    return [task(frame, state)]
                choice = self.step(frame, state, noise, with_log_prob=task is Mode.EXPLORE_WITH_LOG_PROB)
                return [tensor for tensor in choice if tensor is not None]

        compiler, fixed = self._compiler, (*self._clock.now(), *weights)
        return backend.Inference(flat, fixed, example, self.hooks.variables(), compiler.jit(), compiler.run_eagerly)

    def _distribution(self, frame: Observation, state: Tensor | None) -> tuple[Distribution, Nest]:
        return self.hooks.step(self._scaling.encode(frame), self._unpack(state), frame.mask)

    def _unpack(self, state: Tensor | None) -> Nest:
        return None if state is None else self._states.unpack(state)
