"""Who plays which player of a game: one agent all of them, an agent and its opponent, or a team's members."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from kerasrl.acting.game_collector import GameCollector
from kerasrl.acting.sides import AgentSide, PastChooser, Side
from kerasrl.envs.games.game import Rules, is_masked
from kerasrl.envs.games.opponents import Chooser, opponent_for
from kerasrl.envs.games.roster import Roster, member_for
from kerasrl.envs.games.versus import OUTCOME_KEYS, SelfPlay, require_duel
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.open import Contest
from kerasrl.fitting.parts import ALONE, Cast, Member, Parts
from kerasrl.spaces.spec import Spec

_OPPONENT = "opponent"
_MEMBER_KEYS = ("episode_return", "episode_length", "reward_per_step")


class Casting:
    """Matches a cast with a game's players, and builds its agents for them.

    Args:
        source: What errors call the game.
        trains: Whether the agents will learn from it.

    Attributes:
        parts: Of each agent.
        keys: The logs of an episode, besides the usual ones.
    """

    def __init__(
        self, contest: Contest, cast: Cast, max_steps: int | None, info_keys: InfoKeys, source: str, trains: bool
    ) -> None:
        self.games, self.opponent = contest
        self.cast, self._info_keys = cast, info_keys
        self._lineups = _lineups(self.games.roster, cast, self.opponent)
        self.parts = {name: self._build(name, member, source, trains) for name, member in cast.members.items()}
        has_scripts = bool(cast.scripts) or self.opponent is not None
        self._rules = Rules(
            max_steps,
            use_masks=has_scripts or any(parts.masking.wanted for parts in self.parts.values()),
            refuses_unread_masks=any(parts.masking.wanted for parts in self.parts.values()),
            central=trains and any(member.has_central_critic for member in cast.members.values()),
        )
        self.games.set_rules(self._rules)
        named = [name for name in (*cast.members, *cast.scripts) if name != ALONE]
        self.keys = tuple(f"{name}_{key}" for name in named for key in (*_MEMBER_KEYS, *info_keys))
        self.keys += () if self.opponent is None else OUTCOME_KEYS

    def seats(self, name: str) -> int:
        return self.games.count * self._lineups[0].count(name)

    def masked(self, name: str) -> bool:
        """Whether an agent gets masks. Known once the games have been reset."""
        uses_masks = self._rules.use_masks and self.parts[name].masking.wanted
        return is_masked(self.games.roster, self._lineups[0].index(name), uses_masks, self.games.masks_in_info())

    def seat(self, rng: np.random.Generator | None) -> "Seating":
        """New sides, which all draw from `rng`, or else as training does."""
        agents = {
            name: AgentSide(name, parts.policy, self.seats(name), rng or parts.clock.rng)
            for name, parts in self.parts.items()
        }
        rng = rng or self.cast.clock.rng
        sides: dict[str, Side] = dict(agents)
        for name, script in self.cast.scripts.items():
            sides[name] = Side(name, opponent_for(script, self._interface(name), rng))
        chooser: Chooser | None = None
        if self.opponent is not None:
            chooser = self._opponent(rng)
            sides[_OPPONENT] = Side("", chooser)
        lineups = [[sides[name] for name in lineup] for lineup in self._lineups]
        past = chooser if isinstance(chooser, PastChooser) else None
        return Seating(GameCollector(self.games, lineups, self._info_keys), agents, past)

    def _opponent(self, rng: np.random.Generator) -> Chooser:
        if not isinstance(self.opponent, SelfPlay):
            return opponent_for(self.opponent, self._interface(_OPPONENT), rng)
        policy, past = self.parts[ALONE].policy, self.parts[ALONE].past
        # An agent that has not trained by self-play meets its present self.
        present = [] if past.copies else [past.present()]
        return PastChooser(policy, lambda: past.copies or present, self.seats(_OPPONENT), rng)

    def _interface(self, name: str) -> Spec:
        return self.games.roster.interfaces[self._lineups[0].index(name)]

    def _build(self, name: str, member: Member, source: str, trains: bool) -> Parts:
        interface = self._interface(name)
        if member.has_central_critic and (trains or not member.is_built):
            self.games.set_rules(Rules(use_masks=False, central=True))
            central = spaces.Box(-np.inf, np.inf, (self.games.central_size(),), np.float32)
            interface = Spec(interface.observations.space, interface.actions.space, central)
        player = self.games.roster.names[self._lineups[0].index(name)]
        return member.builder.build_for(interface, f"{player} in {source}")


class Seating:
    """A collector, and those of its sides that follow an agent's weights."""

    def __init__(self, collector: GameCollector, agents: dict[str, AgentSide], past: PastChooser | None) -> None:
        self.collector, self.agents, self.past = collector, agents, past


def _lineups(roster: Roster, cast: Cast, opponent: object) -> list[list[str]]:
    """For each lineup, the member that plays each player."""
    everyone = range(len(roster.names))
    if ALONE not in cast.members:
        if opponent is not None:
            raise ValueError("A team plays all sides itself. Pass the game, and make the opponent a member.")
        return [_team_lineup(roster, [*cast.members, *cast.scripts])]
    if opponent is not None:
        require_duel(roster)
        return [[ALONE, _OPPONENT], [_OPPONENT, ALONE]]
    if not roster.are_alike(everyone):
        raise ValueError(
            f"The players {roster.names} have different spaces, so one policy cannot play them all. Train a team: "
            f"`{roster.fitting_team()}`."
        )
    return [[ALONE for _ in everyone]]


def _team_lineup(roster: Roster, members: Sequence[str]) -> list[str]:
    found = [member_for(name, members) for name in roster.names]
    fix = f"The players are {roster.names}, and this team fits them: `{roster.fitting_team()}`."
    if None in found:
        raise ValueError(f"No member of the team plays {roster.names[found.index(None)]}. {fix}")
    for member in members:
        if not (players := [player for player, name in enumerate(found) if name == member]):
            raise ValueError(f'The member "{member}" has no player. {fix}')
        if not roster.are_alike(players):
            raise ValueError(f'The players of the member "{member}" have different spaces. {fix}')
    return [name for name in found if name is not None]
