"""Whether an agent uses action masks."""

from collections.abc import Mapping
from typing import Any

from kerasrl._types import Nest
from kerasrl.learning.algorithm import Algorithm
from kerasrl.spaces.spec import Spec


class Masking:
    """Training's first steps settle it, for good.

    Attributes:
        used: Whether training has had masks. None before it has seen a step.
    """

    def __init__(self, spec: Spec, agent: Algorithm) -> None:
        self._spec, self._agent = spec, agent
        self.used: bool | None = None

    @property
    def wanted(self) -> bool:
        return bool(self._agent.use_action_mask)

    @property
    def in_observation(self) -> bool:
        return self._spec.mask_leaf is not None and self._spec.actions.mask_width > 0 and self.wanted

    def find(self, observation: Nest, mask: Nest) -> Nest:
        """The mask that was given, or else the one that the observation carries, or None."""
        if mask is None and self.in_observation:
            return self._spec.mask_in(observation)
        return mask

    def require(self, offered: bool) -> None:
        if not offered and (self.used or self._agent.use_action_mask is True):
            raise ValueError(
                'This agent uses action masks, but the environment gives none. Give them in info["action_mask"], '
                'under the "action_mask" key of a Dict observation, or from a method `action_masks()`.'
            )

    def adopt(self, offered: bool, has_trained: bool) -> None:
        self.require(offered)
        if offered and self.used is False and has_trained:
            raise ValueError(
                "This agent has trained without action masks, and now it is given some. Set "
                "`agent.use_action_mask = False` to ignore them, or make a new agent."
            )
        self.used = offered

    def get_state(self) -> dict[str, Any]:
        return {"masked": self.used}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.used = self.used if state["masked"] is None else state["masked"]
