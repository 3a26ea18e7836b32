"""Who plays a game, and in which spaces."""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from kerasrl.envs.environment import is_instance
from kerasrl.spaces.config import as_gymnasium
from kerasrl.spaces.spec import Spec


def is_game(env: object) -> bool:
    """Whether `env` has a space for each player, as PettingZoo's environments do."""
    return is_instance(env) and all(
        callable(getattr(env, name, None)) for name in ("observation_space", "action_space")
    )


class Roster(NamedTuple):
    """Elsewhere a player is known by its position here."""

    names: list[Hashable]
    specs: list[Spec]

    @classmethod
    def of(cls, env: Any) -> "Roster":
        if not (names := list(getattr(env, "possible_agents", None) or ())):
            raise ValueError(
                "The game has no `possible_agents`. Set it in `__init__`, to the name of every player that may join."
            )
        if len(set(map(str, names))) < len(names):
            raise ValueError(f"Expected a name of its own for each of `possible_agents`. Received: {names}.")
        specs = []
        for name in names:
            observations = as_gymnasium(f"observation_space({name!r})", env.observation_space(name))
            specs.append(Spec(observations, as_gymnasium(f"action_space({name!r})", env.action_space(name))))
        return cls(names, specs)

    def are_alike(self, players: Sequence[int]) -> bool:
        """Whether one policy can play all of these."""
        first, *others = (self.specs[player] for player in players)
        return all(first.observations.matches(o.observations) and first.has_actions_of(o) for o in others)

    def fitting_team(self) -> str:
        """The code for a `Team` that can play this game."""
        roles: dict[str, list[int]] = {}
        for player, name in enumerate(self.names):
            roles.setdefault(role_of(name), []).append(player)
        members = []
        for role, players in roles.items():
            members += [role] if self.are_alike(players) else [str(self.names[player]) for player in players]
        return "kerasrl.Team({" + ", ".join(f'"{member}": kerasrl.PPO()' for member in members) + "})"


def role_of(name: Hashable) -> str:
    """A player's name without its number: "agent" for "agent_0"."""
    return re.sub(r"_\d+$", "", str(name))


def member_for(name: Hashable, members: Collection[str]) -> str | None:
    """The member of a team that plays a player: the one of its name, or else the one of its role."""
    return next((member for member in (str(name), role_of(name)) if member in members), None)
