"""Learning through time with a policy that is written for one step."""

from collections.abc import Callable, Sequence

import keras
from keras import ops

from kerasrl._types import Batch, Nest, Tensor
from kerasrl.ops import Distribution

# From an observation, a state and a mask to the policy, the value and the next state.
Step = Callable[[Nest, Nest, Tensor | None], tuple[Distribution, Tensor, Nest]]


def step_through(data: Batch, step: Step, initial_state: Callable[[int], Nest]) -> tuple[Distribution, Tensor]:
    """The policy and the values for a `[batch, time]` batch. The state starts afresh where an episode does."""
    state, policies, values = data.get("initial_state"), [], []
    first = initial_state(1)
    for t in range(data["weight"].shape[1]):
        if state is not None and t:
            state = restarted(state, first, data["episode_start"][:, t])
        observation = keras.tree.map_structure(lambda x, t=t: x[:, t], data["observation"])
        policy, value, state = step(observation, state, data["action_mask"][:, t] if "action_mask" in data else None)
        policies.append(policy)
        values.append(value)
    return _OverTime(policies), ops.stack(values, axis=1)


def restarted(state: Nest, first: Nest, starts: Tensor) -> Nest:
    """`state`, with `first` in the rows where an episode starts."""

    def choose(part: Tensor, fresh: Tensor) -> Tensor:
        return ops.where(ops.reshape(starts, (-1,) + (1,) * (len(part.shape) - 1)), fresh, part)

    return keras.tree.pack_sequence_as(first, list(map(choose, keras.tree.flatten(state), keras.tree.flatten(first))))


class _OverTime(Distribution):
    """A distribution for each step, as one whose second axis is time."""

    def __init__(self, steps: Sequence[Distribution]) -> None:
        self._steps = steps

    def mode(self) -> Tensor:
        return ops.stack([step.mode() for step in self._steps], axis=1)

    def sample(self, noise: Tensor) -> Tensor:
        return ops.stack([step.sample(noise[:, t]) for t, step in enumerate(self._steps)], axis=1)

    def log_prob(self, action: Tensor) -> Tensor:
        return ops.stack([step.log_prob(action[:, t]) for t, step in enumerate(self._steps)], axis=1)

    def entropy(self) -> Tensor:
        return ops.stack([step.entropy() for step in self._steps], axis=1)

    def probabilities(self) -> Tensor:
        return ops.stack([step.probabilities() for step in self._steps], axis=1)
