"""What a built agent lends to `fit` and `evaluate`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kerasrl.acting.policy import Policy
from kerasrl.envs.interface import Interface
from kerasrl.envs.make import Fallback
from kerasrl.learning.clock import Clock
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory
from kerasrl.learning.scaling import Scaling


@dataclass(frozen=True)
class Parts:
    clock: Clock
    policy: Policy
    learner: Learner
    memory: Memory
    scaling: Scaling
    masking: Masking

    def adopt_masks(self, offered: bool) -> None:
        self.masking.adopt(offered, has_trained=bool(self.clock.steps) or not self.memory.is_empty())


class Builder(NamedTuple):
    """An agent that may not know its spaces yet.

    Attributes:
        spaces: Gives those that it knows.
        build_for: Builds it for an interface, or checks that it was. The text says where that comes from.
    """

    spaces: Callable[[], Fallback]
    build_for: Callable[[Interface, str], Parts]
