"""What a built agent lends to `fit` and `evaluate`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import keras

from kerasrl.acting.policy import Policy
from kerasrl.envs.make import Fallback
from kerasrl.experience.past import PastSelves
from kerasrl.learning.clock import Clock
from kerasrl.learning.learner import Learner
from kerasrl.learning.masking import Masking
from kerasrl.learning.memory import Memory
from kerasrl.learning.rehearsal import Rehearsal
from kerasrl.learning.scaling import Scaling
from kerasrl.spaces.spec import Spec

# The name of an agent that is in no team.
ALONE = ""


@dataclass(frozen=True)
class Parts:
    clock: Clock
    policy: Policy
    learner: Learner
    memory: Memory
    scaling: Scaling
    masking: Masking
    past: PastSelves
    rehearsal: Rehearsal

    def adopt_masks(self, offered: bool) -> None:
        self.masking.adopt(offered, has_trained=bool(self.clock.steps) or not self.memory.is_empty())


class Builder(NamedTuple):
    """An agent that may not know its spaces yet.

    Attributes:
        spaces: Gives those that it knows.
        build_for: Builds it for an interface, or checks that it was. The text says where that comes from.
    """

    spaces: Callable[[], Fallback]
    build_for: Callable[[Spec, str], Parts]


class Member(NamedTuple):
    """An agent, in a team or alone.

    Attributes:
        actor_timeout: None, unless the agent learns from unrolls.
    """

    builder: Builder
    is_built: bool
    is_learning: Callable[[], bool]
    has_central_critic: bool
    default_num_envs: int
    actor_timeout: Callable[[], float] | None

    @property
    def from_unrolls(self) -> bool:
        return self.actor_timeout is not None


class Cast(NamedTuple):
    """Those who play: an agent under the name `ALONE`, or the members of a team.

    Attributes:
        scripts: The members that are "random" or a function.
        clock: The agent's, or the team's own.
    """

    members: Mapping[str, Member]
    scripts: Mapping[str, object]
    clock: Clock

    def spaces(self) -> Fallback:
        return self.members[ALONE].builder.spaces() if ALONE in self.members else (None, None)

    def alone(self) -> Member:
        if ALONE not in self.members:
            raise ValueError("A team needs a PettingZoo game. For an environment of one player, use an agent itself.")
        return self.members[ALONE]


def log_name(member: str, key: str) -> str:
    return key if member == ALONE else f"{member}_{key}"


def metrics_of(members: Mapping[str, Parts]) -> dict[str, keras.Metric]:
    """The compiled metrics, by their logs' names."""
    return {log_name(name, metric.name): metric for name, parts in members.items() for metric in parts.learner.metrics}
