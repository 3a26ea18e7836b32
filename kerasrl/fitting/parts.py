"""What an agent, or each agent of a team, lends to `fit` and `evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras

from kerasrl.acting.policy import Policy
from kerasrl.envs.make import Fallback
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.past import PastSelves
from kerasrl.experience.trajectory import Trajectory
from kerasrl.learning.clock import Clock
from kerasrl.learning.learner import Learner
from kerasrl.learning.memory import Memory
from kerasrl.learning.updates import Training
from kerasrl.spaces.spec import Spec

# The name of an agent that is in no team.
ALONE = ""


@dataclass(frozen=True)
class Parts(Training):
    """All parts of a built agent."""

    clock: Clock
    policy: Policy
    memory: Memory
    past: PastSelves

    def adopt_masks(self, offered: bool) -> None:
        self.masking.adopt(offered, has_trained=bool(self.clock.steps) or not self.memory.is_empty())

    def adopt_logged(self, steps: Trajectory) -> Trajectory:
        """Logged steps as `memory` takes them."""
        self.adopt_masks(steps.observation.masked)
        return (
            steps._replace(state=self.states.for_logged(self.policy.first_state(), steps))
            if self.states.size
            else steps
        )


class Member(Protocol):
    """An agent that may not know its spaces yet.

    Attributes:
        parts: None until it is built.
    """

    agent: Any
    parts: Parts | None
    learner: Learner
    default_num_envs: int
    learns_from_unrolls: bool
    has_central_critic: bool

    def build_for(self, theirs: Spec, source: str) -> Parts:
        """Builds it for these spaces, or checks that it was. `source` says where they come from."""

    def build_for_dataset(self, dataset: Dataset) -> Parts: ...


class Members(NamedTuple):
    """An agent under the name `ALONE`, or the members of a team.

    Attributes:
        scripts: The members that are "random" or a function.
        clock: The agent's, or the team's own.
    """

    agents: Mapping[str, Member]
    scripts: Mapping[str, object]
    clock: Clock

    def spaces(self) -> Fallback:
        agent = self.agents[ALONE].agent if ALONE in self.agents else None
        return (None, None) if agent is None else (agent.observation_space, agent.action_space)

    def costs(self) -> dict[str, str]:
        """What the agents have limits on, as `info_keys`."""
        return {name: "sum" for member in self.agents.values() for name in getattr(member.agent, "limits", None) or ()}

    def choose_from(self) -> str | int | None:
        return getattr(self.agents[ALONE].agent, "choose_from", None) if ALONE in self.agents else None

    def alone(self) -> Member:
        if ALONE not in self.agents:
            raise ValueError("A team needs a PettingZoo game. For an environment of one player, use an agent itself.")
        return self.agents[ALONE]


def log_name(member: str, key: str) -> str:
    return key if member == ALONE else f"{member}_{key}"


def metrics_of(members: Mapping[str, Parts]) -> dict[str, keras.Metric]:
    """The compiled metrics, by their logs' names."""
    return {log_name(name, metric.name): metric for name, parts in members.items() for metric in parts.learner.metrics}
