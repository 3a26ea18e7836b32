"""Running a policy that is written for one step over `[batch, time]`."""

from typing import NamedTuple

import keras
from keras import ops

from kerasrl import backend
from kerasrl._types import Batch, Nest, Tensor
from kerasrl.learning.algorithm import Algorithm
from kerasrl.networks.added_losses import added_losses
from kerasrl.networks.states import StateLayout
from kerasrl.ops import Distribution


class Unrolled(NamedTuple):
    """The arguments of `policy_step`, with a row for each step, and the state after each sequence."""

    arguments: tuple[Nest, Nest, Tensor | None]
    keywords: dict[str, Nest]
    last_state: Nest


def scan_states(agent: Algorithm, data: Batch, state: Nest) -> Unrolled:
    """Only the state goes through the loop, which starts it afresh where an episode does.

    The rest is left to one call on all steps, since a distribution cannot come out of a compiled loop.
    """
    inputs = {name: data[name] for name in ("observation", "action_mask", "previous", "episode_start") if name in data}
    rows = keras.tree.map_structure(merge_axes, inputs)

    def keywords(step: Batch) -> dict[str, Nest]:
        return {"previous": step["previous"]} if "previous" in step else {}

    states = None
    if state is not None:
        layout = StateLayout(first := agent.initial_state(1))

        def advance(packed: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
            step = keras.tree.map_structure(lambda x: ops.take(x, time, axis=1), inputs)
            if "episode_start" in step:
                packed = ops.where(step["episode_start"][:, None], layout.pack(first), packed)
            _, after = agent.policy_step(
                step["observation"], layout.unpack(packed), step.get("action_mask"), **keywords(step)
            )
            return ops.reshape(layout.pack(after), packed.shape), packed

        # Penalties are left to that call too.
        with added_losses(()):
            last, stacked = backend.recur(advance, layout.pack(state), data["weight"].shape[1], agent.variables)
        state, states = layout.unpack(last), layout.unpack(merge_axes(swap_axes(stacked)))
    return Unrolled((rows["observation"], states, rows.get("action_mask")), keywords(rows), state)


class OverTime(Distribution):
    """A distribution with a row for each step, as one whose leading shape is `[batch, time]`."""

    def __init__(self, rows: Distribution, time: int) -> None:
        self.rows, self._time = rows, time

    @property
    def values(self) -> Tensor:
        """Of an `EpsilonGreedy`."""
        return self.split(self.rows.values)  # type: ignore[attr-defined]

    def mode(self) -> Tensor:
        return self.split(self.rows.mode())

    def sample(self, noise: Tensor) -> Tensor:
        return self.split(self.rows.sample(merge_axes(noise)))

    def log_prob(self, action: Tensor) -> Tensor:
        return self.split(self.rows.log_prob(merge_axes(action)))

    def entropy(self) -> Tensor:
        return self.split(self.rows.entropy())

    def probabilities(self) -> Tensor:
        return self.split(self.rows.probabilities())

    def split(self, rows: Tensor) -> Tensor:
        return ops.reshape(rows, (-1, self._time, *rows.shape[1:]))


def merge_axes(tensor: Tensor) -> Tensor:
    """The first two."""
    return ops.reshape(tensor, (-1, *tensor.shape[2:]))


def swap_axes(tensor: Tensor) -> Tensor:
    return ops.transpose(tensor, (1, 0, *range(2, len(tensor.shape))))
