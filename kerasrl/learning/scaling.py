"""The size of the numbers that networks get: the normalisers, and warnings where they are off but needed."""

import warnings

import numpy as np

from kerasrl._types import Nest, Tensor
from kerasrl.experience.hindsight import with_achieved_goals
from kerasrl.experience.trajectory import Trajectory, running_returns
from kerasrl.networks.normalizers import ObservationCoder, RewardScaler
from kerasrl.spaces.observations import Observation

_LARGE_REWARD = 1e4
_LARGE_OBSERVATION = 2e3


class Scaling:
    """Feeds the normalisers, whose layers belong to the agent, and applies them.

    Attributes:
        has_goals: Whether samples get other goals than they were stored with.
    """

    def __init__(self, coder: ObservationCoder, scaler: RewardScaler | None) -> None:
        self.coder, self.scaler, self.has_goals = coder, scaler, False
        # The discounted return so far of each stream whose episode is open.
        self._open_returns: dict[int, float] = {}
        # For each normaliser that is off but needed, the evidence.
        self._too_large: dict[str, str] = {}
        leaves = enumerate(zip(coder.observations.leaves, coder.codings))
        numeric = [i for i, (leaf, coding) in leaves if leaf.is_box and leaf.dtype.itemsize > 1 and coding == "coded"]
        self._watched = [] if coder.moments else numeric

    def encode(self, frame: Observation) -> Nest:
        return self.coder.encode(frame.leaves)

    def scale_rewards(self, reward: Tensor) -> Tensor:
        return reward if self.scaler is None else reward / self.scaler.scale()

    def in_reward_units(self, value: Tensor) -> Tensor:
        return value if self.scaler is None else value * self.scaler.scale()

    def see_observations(self, observation: Observation) -> None:
        if self.has_goals and self.coder.moments:
            observation = with_achieved_goals(observation, self.coder.observations)
        self.coder.update(observation.leaves)

    def see_rewards(self, trajectory: Trajectory, gamma: float) -> None:
        self.warn_of_large_values(trajectory.observation, trajectory.reward)
        if self.scaler is not None:
            self.scaler.moments.update(running_returns(trajectory, gamma, self._open_returns))

    def cut(self) -> None:
        """Forgets the open episodes."""
        self._open_returns = {}

    def warn_of_large_values(self, frame: Observation, reward: np.ndarray) -> None:
        if self._too_large:
            return
        if self.scaler is None and (size := np.abs(reward).max()) > _LARGE_REWARD:
            self._too_large["normalize_rewards"] = f"rewards reach {size:.3g}"
        for index in self._watched:
            if (size := np.abs(frame.leaves[index]).max()) > _LARGE_OBSERVATION:
                label = self.coder.observations.leaves[index].label
                self._too_large["normalize_observations"] = f"values in {label} reach {size:.3g}"
        if self._too_large:
            warnings.warn(f"Networks learn badly from large numbers, and {self._evidence()}", stacklevel=2)

    def explain_divergence(self, steps: int) -> str:
        if self._too_large:
            cause = f"The likely cause is that {self._evidence()}"
        else:
            cause = (
                "Observations and rewards were finite, so the likely cause is a learning rate that is too high, or "
                "a log, root or division in your own network or loss. Lower the rate, or set `global_clipnorm`."
            )
        return f"The loss stopped being finite at step {steps:,}. {cause} Checkpoints were left as they were."

    def _evidence(self) -> str:
        arguments = " and ".join(f"`{name}=True`" for name in self._too_large)
        return f"{' and '.join(self._too_large.values())}. Pass {arguments} to the agent."
