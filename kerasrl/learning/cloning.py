"""Behaviour cloning: updates that move a policy towards demonstrated actions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Logs, Nest, Tensor
from kerasrl.experience.demonstrations import Demonstrations
from kerasrl.learning.clock import Time
from kerasrl.learning.learner import Learner
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.sequences import restarted
from kerasrl.networks.states import StateLayout
from kerasrl.ops import Distribution, weighted_mean


class CloningHooks(NamedTuple):
    """The agent's bound methods. `step` takes a coded observation, a state and a mask."""

    step: Callable[[Nest, Nest, Tensor | None], tuple[Distribution, Nest]]
    loss: Callable[[Distribution, Tensor], Tensor]
    initial_state: Callable[[int], Nest]
    weights: Callable[[], list[keras.Variable]]
    sequence_length: Callable[[], int]


class CloningPlan(NamedTuple):
    """`trained` lists positions among the agent's weights."""

    trained: Sequence[int]
    batch_size: int
    learning_rate: float


class Cloner:
    """Has an optimizer of its own, so that the agent's keep their state.

    Attributes:
        state: A recurrent policy's, at the end of each lane of the last batch.
    """

    def __init__(
        self, hooks: CloningHooks, learner: Learner, scaling: Scaling, states: StateLayout, plan: CloningPlan
    ) -> None:
        self._hooks, self._learner, self._scaling, self._states, self.plan = hooks, learner, scaling, states, plan
        weights = hooks.weights()
        self.variables = [weights[position] for position in plan.trained]
        self._length = hooks.sequence_length() if states.size else 1
        self._lanes = -(-plan.batch_size // self._length)
        self.state = np.zeros((self._lanes, states.size), np.float32)
        with learner.compiler.devices.scope():
            self.optimizer = keras.optimizers.Adam(plan.learning_rate)
            self.optimizer.build(self.variables)

    def batches(self, demonstrations: Demonstrations, rng: np.random.Generator) -> np.ndarray:
        return demonstrations.batches(self._lanes, self._length, rng)

    def run(self, demonstrations: Demonstrations, rows: np.ndarray, learns: bool) -> float:
        """The loss on one of `batches`. They must come in their order."""
        frame, action, starts = demonstrations.at(rows)
        data = {"frame": frame, "action": action, "weight": (rows >= 0).astype(np.float32)}
        if self._states.size:
            data |= {"episode_start": starts, "state": self.state}
        key = (self, learns, *(variable.trainable for variable in self.variables))
        function = self._learner.compiler.cached(key, lambda: self._compile(learns))
        loss, *state = function((data, self._learner.clock.now()))
        if state:
            self.state = state[0]
        return float(loss)

    def _compile(self, learns: bool) -> backend.Function:
        clock, compiler = self._learner.clock, self._learner.compiler
        everything = self._learner.variables() + self.optimizer.variables

        def run(arguments: tuple[Batch, Time]) -> list[Tensor]:
            def step(data: Batch) -> Logs:
                with clock.at(clock.unpack(arguments[1])):
                    return self._update(data, everything) if learns else self._loss(data)[1]

            logs = compiler.devices.run(step, arguments[0])
            return [logs[name] for name in ("loss", "state") if name in logs]

        return backend.Function(run, everything, compiler.jit(), compiler.run_eagerly)

    def _update(self, data: Batch, everything: list[keras.Variable]) -> Logs:
        variables = [variable for variable in self.variables if variable.trainable]
        if not variables:
            return self._loss(data)[1]
        logs, found = backend.gradients(lambda: self._loss(data), variables, everything)
        grads = [ops.zeros_like(v) if g is None else ops.convert_to_tensor(g) for g, v in zip(found, variables)]
        for index, variable in enumerate(variables):
            if variable.regularizer:
                # Only where the policy depends on the variable, so that a critic is left alone.
                penalty = _penalty_gradient(variable, everything)
                grads[index] += ops.where(ops.any(grads[index] != 0), penalty, 0.0)
        backend.apply(self.optimizer, grads, variables)
        return logs

    def _loss(self, data: Batch) -> tuple[Tensor, Logs]:
        state, losses = self._states.unpack(data["state"]) if self._states.size else None, []
        for time in range(self._length):
            if state is not None:
                state = restarted(state, self._hooks.initial_state(1), data["episode_start"][:, time])
            frame = data["frame"].map(lambda array, time=time: array[:, time])
            policy, state = self._hooks.step(self._scaling.encode(frame), state, frame.mask)
            losses.append(self._hooks.loss(policy, data["action"][:, time]))
        loss = weighted_mean(ops.stack(losses, axis=1), data["weight"])
        return loss, {"loss": loss} | ({"state": self._states.pack(state)} if self._states.size else {})


def _penalty_gradient(variable: keras.Variable, state: list[keras.Variable]) -> Tensor:
    return backend.gradients(lambda: (variable.regularizer(variable), ()), [variable], state)[1][0]
