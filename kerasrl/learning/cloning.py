"""Behaviour cloning: updates that move a policy towards demonstrated actions, in `imitate` and for a while after."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Logs, Tensor
from kerasrl.experience.trajectory import Trajectory, shuffled_pass
from kerasrl.learning.clock import Time
from kerasrl.learning.learner import Learner
from kerasrl.learning.minimize import trained_layers
from kerasrl.learning.scaling import Scaling
from kerasrl.learning.unrolling import OverTime, merge_axes
from kerasrl.networks.added_losses import added_losses
from kerasrl.networks.states import StateLayout
from kerasrl.ops import weighted_mean
from kerasrl.spaces.spec import Spec

_HELD_SHARE = 0.2


class CloningPlan(NamedTuple):
    """`trained` lists positions among the agent's weights."""

    trained: Sequence[int]
    batch_size: int
    learning_rate: float


class BehaviorCloning:
    """Has an optimizer of its own, so that the agent's keep their state.

    Attributes:
        state: A recurrent policy's, at the end of each row of the last batch.
        own_variables: All that it changes, but for the agent's.
    """

    def __init__(self, learner: Learner, scaling: Scaling, states: StateLayout, length: int, plan: CloningPlan) -> None:
        self._agent, self._learner, self._scaling, self._states, self.plan = (
            learner.agent,
            learner,
            scaling,
            states,
            plan,
        )
        weights = self._agent.weights
        self.variables = [weights[position] for position in plan.trained]
        self._shape = (-(-plan.batch_size // length), length)
        with learner.compiler.devices.scope():
            self.state = keras.Variable(np.zeros((self._shape[0], states.size), np.float32), trainable=False)
            self.optimizer = keras.optimizers.Adam(plan.learning_rate)
            self.optimizer.build(self.variables)
        self.own_variables = [*self.optimizer.variables, self.state]

    def shuffled(self, steps: Trajectory, rng: np.random.Generator) -> np.ndarray:
        """The positions of each batch of one pass. They must be learned from in this order."""
        return shuffled_pass(steps, *self._shape, rng)

    def batches(self, steps: Trajectory, positions: np.ndarray, most: int) -> Batch:
        """Raw, as `[batch, row, time]`, and padded to `most` batches."""
        index = np.full((most, *self._shape), -1)
        index[: len(positions)] = positions
        data = {"observation": steps.observation.at(index), "action": steps.action[index]}
        data |= {"weight": (index >= 0).astype(np.float32), "episode_start": (index == 0) | steps.ended[index - 1]}
        return data | {"stored_state": steps.state[index]} if self._states.has_previous else data

    def run(self, steps: Trajectory, positions: np.ndarray, most: int, learns: bool) -> float:
        """The summed loss of up to `most` batches."""
        clock, compiler = self._learner.clock, self._learner.compiler

        def run(arguments: tuple[Batch, Time, Tensor]) -> list[Tensor]:
            with clock.at(clock.unpack(arguments[1])):
                return [self.update(arguments[0], 0, arguments[2], learns)]

        key = (self, learns, *(variable.trainable for variable in self.variables))
        function = compiler.cached(
            key, lambda: backend.Function(run, self._everything(), compiler.jit(), compiler.run_eagerly)
        )
        return float(
            function((self.batches(steps, positions, most), clock.now(), np.array(len(positions), np.int32)))[0]
        )

    def update(self, batches: Batch, first: Tensor, count: Tensor, learns: bool = True) -> Tensor:
        """On tensors: takes `count` batches from the `first` on, and returns the sum of their steps' losses."""
        clock, moment = self._learner.clock, self._learner.clock.moment
        assert moment is not None

        def step(data: Batch) -> Logs:
            # Again, since each replica has its own thread.
            with clock.at(moment):
                return self._learn(data) if learns else self._loss(data)[1]

        def advance(index: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            data = keras.tree.map_structure(lambda x: x if x is None else x[first + index], batches)
            data["observation"], mask = self._scaling.encode(data["observation"]), data["observation"].mask
            data |= self._states.previous(data.pop("stored_state", None)) | (
                {} if mask is None else {"action_mask": mask}
            )
            logs = self._learner.compiler.devices.run(step, data | {"state": ops.convert_to_tensor(self.state)})
            if "state" in logs:
                self.state.assign(logs["state"])
            return index + 1, total + logs["loss"] * ops.sum(data["weight"])

        start = ops.zeros((), "int32"), ops.zeros((), "float32")
        return backend.loop(lambda index, _: index < count, advance, start, self._everything())[1]

    def _everything(self) -> list[keras.Variable]:
        return self._learner.variables() + self.own_variables

    def _learn(self, data: Batch) -> Logs:
        variables, everything = [variable for variable in self.variables if variable.trainable], self._everything()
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
        action, weight = data["action"], data["weight"]
        with added_losses(trained_layers(self._agent.layers, self.variables)) as added:
            policy, state = self._agent.unroll(data, self._states.unpack(data["state"]))
        if isinstance(policy, OverTime):
            policy, action, weight = policy.rows, merge_axes(action), merge_axes(weight)
        loss = sum(added, weighted_mean(self._agent.cloning_loss(policy, action), weight))
        return loss, {"loss": loss} | (
            {} if state is None else {"state": self._states.pack(state, data["action"][:, -1])}
        )


def _penalty_gradient(variable: keras.Variable, state: list[keras.Variable]) -> Tensor:
    return backend.gradients(lambda: (variable.regularizer(variable), ()), [variable], state)[1][0]


@dataclass
class _Progress:
    """`held` lists the policy's variables, as positions among those that cloning trains."""

    updates: int
    held: Sequence[int]
    done: int = 0
    # The pass over the demonstrations, and the next batch in it.
    epoch: int = 0
    batch: int = 0


class Demonstrated(NamedTuple):
    """What a compiled call needs to go on cloning: the next batches, and how many came before them."""

    batches: Batch
    done: Tensor


class CloningRegularizer:
    """Keeps reinforcement learning from undoing what `imitate` taught.

    A new critic knows nothing, so the first updates would only push the policy about. For a while, therefore, each
    update is followed by one of cloning, at a rate that falls to 0. In the first part of that time, what an update does
    to the policy is undone, and so only the critic learns from rewards.

    Args:
        length: Of the sequences that it clones from.

    Attributes:
        cloning: None once it has ended. Until then it holds the demonstrations, and so do the agent's files.
    """

    def __init__(self, learner: Learner, spec: Spec, scaling: Scaling, states: StateLayout, length: int) -> None:
        self._learner, self._spec, self._scaling, self._states, self._length = learner, spec, scaling, states, length
        self.has_imitated = False
        self.cloning: BehaviorCloning | None = None

    def make_cloning(self, plan: CloningPlan) -> BehaviorCloning:
        return BehaviorCloning(self._learner, self._scaling, self._states, self._length, plan)

    def start(self, cloning: BehaviorCloning, steps: Trajectory, updates: int, moved: Sequence[int]) -> None:
        """`moved` says which of the cloned variables the policy depends on."""
        self.has_imitated, self.cloning, self._steps = True, cloning, steps
        # If that is all of them, as in DQN, there is no critic to wait for.
        self._progress = _Progress(updates, moved if len(moved) < len(cloning.variables) else [])
        self._pass: tuple[int, np.ndarray] = (-1, np.zeros(0))

    def upcoming(self, count: int) -> Demonstrated | None:
        if self.cloning is None:
            return None
        positions = np.array(list(self._advance(replace(self._progress), count)))
        return Demonstrated(
            self.cloning.batches(self._steps, positions, count), np.array(self._progress.done, np.int32)
        )

    def commit(self, updates: int) -> None:
        """Takes note that so many updates have run, and lets go of the demonstrations after the last."""
        if self.cloning is not None:
            list(self._advance(self._progress, updates))
            if self._progress.done >= self._progress.updates:
                self.cloning = None
                del self._steps

    def policy_values(self) -> list[Tensor]:
        """On tensors, before a cycle's updates."""
        assert self.cloning is not None
        return [ops.copy(self.cloning.variables[index]) for index in self._progress.held]

    def clone(self, before: Sequence[Tensor], given: Demonstrated, earlier: Tensor, updates: Tensor) -> None:
        """On tensors, after them. `earlier` updates of the same call have used the first batches."""
        cloning, total = self.cloning, self._progress.updates
        assert cloning is not None
        share = ops.minimum(ops.cast(given.done + earlier, "float32") / max(total, 1), 1.0)
        for index, value in zip(self._progress.held, before):
            cloning.variables[index].assign(ops.where(share < _HELD_SHARE, value, cloning.variables[index].value))
        cloning.optimizer.learning_rate.assign(cloning.plan.learning_rate * (1 - share))
        cloning.update(given.batches, earlier, ops.minimum(updates, total - given.done - earlier))

    def describe(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """For a file."""
        if (cloning := self.cloning) is None:
            return {"imitated": self.has_imitated}, []
        steps, header = self._steps, {"plan": cloning.plan._asdict(), "progress": asdict(self._progress)}
        arrays = [*(variable.numpy() for variable in cloning.own_variables), steps.action, steps.starts()]
        return {"imitated": True, **header}, [
            *arrays,
            *steps.observation.arrays,
            *[steps.state] * self._states.has_previous,
        ]

    def restore(self, header: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
        self.has_imitated, self.cloning = header.get("imitated", False), None
        if "plan" not in header:
            return
        cloning = self.make_cloning(CloningPlan(**header["plan"]))
        for variable, array in zip(cloning.own_variables, arrays):
            variable.assign(array.astype(variable.dtype))
        action, starts, *seen = arrays[len(cloning.own_variables) :]
        state = seen.pop() if self._states.has_previous else None
        steps = Trajectory.zeros(self._spec, (len(action),), masked=False)
        steps = steps._replace(
            observation=self._spec.from_arrays(seen), action=action, ended=np.roll(starts, -1), state=state
        )
        self.start(cloning, steps, 0, [])
        self._progress = _Progress(**header["progress"])

    def _advance(self, progress: _Progress, count: int) -> Iterator[np.ndarray]:
        assert self.cloning is not None
        for _ in range(count):
            if self._pass[0] != progress.epoch:
                rng = np.random.default_rng([progress.epoch, self._learner.clock.keras_seed])
                self._pass = progress.epoch, self.cloning.shuffled(self._steps, rng)
            yield self._pass[1][progress.batch]
            progress.done, progress.batch = progress.done + 1, (progress.batch + 1) % len(self._pass[1])
            progress.epoch += not progress.batch
