"""keras-rl's `rl.core`: the base classes that scripts extend."""

from typing import Any

import numpy as np

from kerasrl._types import Nest
from kerasrl.compat._lacking import lacking

__all__ = ["Env", "Processor", "Space"]


class Processor:
    """Translates between an environment and an agent. Each method changes nothing until it is overridden."""

    def process_step(self, observation: Nest, reward: float, done: bool, info: Nest) -> tuple[Nest, float, bool, Nest]:
        """Gets each step in the old API's form, whichever API the environment has."""
        return self.process_observation(observation), self.process_reward(reward), done, self.process_info(info)

    def process_observation(self, observation: Nest) -> Nest:
        """What the agent sees and stores."""
        return observation

    def process_reward(self, reward: float) -> float:
        """What the agent learns from, and what its logs sum."""
        return reward

    def process_info(self, info: Nest) -> Nest:
        return info

    def process_action(self, action: Nest) -> Nest:
        """What the environment gets. The agent stores its own action."""
        return action

    def process_state_batch(self, batch: np.ndarray) -> Nest:
        """From `[batch, window_length, ...]` to the model's input, or to a list or dict of its inputs.

        It runs each time a state is used, so the memory can hold a smaller form, such as uint8 pixels.
        """
        return batch

    @property
    def metrics_names(self) -> list[str]:
        return []

    @property
    def metrics(self) -> list[float]:
        """A value for each of `metrics_names`, logged with each update."""
        return []


class Env:
    """An optional base for an environment in the old Gym API."""

    action_space: Any = None
    observation_space: Any = None
    reward_range = (-np.inf, np.inf)

    def reset(self) -> Nest:
        raise NotImplementedError(f"{type(self).__name__} must override `reset`.")

    def step(self, action: Nest) -> tuple[Nest, float, bool, dict[str, Nest]]:
        raise NotImplementedError(f"{type(self).__name__} must override `step`.")

    def render(self, mode: str = "human") -> object:
        raise NotImplementedError(f"{type(self).__name__} has no `render`. Add one, or pass `visualize=False`.")

    def close(self) -> None:
        pass


class Space:
    """An optional base for an environment's spaces. Only `nb_max_start_steps` uses one, to `sample`."""

    def sample(self, seed: int | None = None) -> Nest:
        raise NotImplementedError(f"{type(self).__name__} must override `sample`.")

    def contains(self, x: object) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must override `contains`.")


__getattr__ = lacking(__name__, Agent="For a new algorithm, subclass kerasrl.OffPolicyAgent or kerasrl.OnPolicyAgent.")
