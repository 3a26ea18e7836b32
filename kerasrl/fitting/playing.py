"""Who acts in a pool: one agent everywhere, an agent and its opponent, or the members of a team."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from kerasrl.acting.collector import Assignment, Collector, Controller
from kerasrl.acting.explorer import Explorer, PastSelf
from kerasrl.acting.players import PlayerAssignment
from kerasrl.envs.games.opponents import Chooser, opponent_for
from kerasrl.envs.games.roster import Roster, member_for
from kerasrl.envs.games.versus import OUTCOME_KEYS, SelfPlay, require_duel
from kerasrl.envs.infos import InfoKeys
from kerasrl.envs.pool import Pool
from kerasrl.fitting.parts import ALONE, Member, Members, Parts
from kerasrl.spaces.spec import Spec

_OPPONENT = "opponent"
_MEMBER_KEYS = ("episode_return", "episode_length", "reward_per_step")


class Playing:
    """Matches agents with a pool's players, and builds them for those.

    Args:
        source: What errors call the pool.
        trains: Whether the agents will learn from it.

    Attributes:
        parts: Of each agent.
        keys: The logs of an episode, besides the usual ones.
    """

    def __init__(self, pool: Pool, members: Members, info_keys: InfoKeys, source: str, trains: bool) -> None:
        self.pool, self.members, self.clock, self._scripts = pool, members.agents, members.clock, members.scripts
        self._opponent = None if pool.versus is None else pool.versus.opponent
        if pool.roster is None and members.alone().has_central_critic and trains:
            raise ValueError("`central_critic` needs a PettingZoo game. With one player, the critic sees all there is.")
        # For each way to seat them, the member that plays each player.
        self._lineups = [[ALONE]] if pool.roster is None else _lineups(pool.roster, members, self._opponent)
        self.parts = {name: self._build(name, member, source, trains) for name, member in self.members.items()}
        pool.refuses_unread_masks = any(parts.masking.wanted for parts in self.parts.values())
        pool.use_masks = pool.refuses_unread_masks or bool(self._scripts) or self._opponent is not None
        pool.choose_from = pool.choose_from if members.choose_from() is None else members.choose_from()
        pool.use_central = trains and any(member.has_central_critic for member in self.members.values())
        named = [name for name in (*self.members, *self._scripts) if name != ALONE]
        self.keys = tuple(f"{name}_{key}" for name in named for key in (*_MEMBER_KEYS, *info_keys))
        self.keys += () if self._opponent is None else OUTCOME_KEYS
        self._past: PastSelf | None = None

    def seat(self, rng: np.random.Generator) -> tuple[Collector, dict[str, Explorer]]:
        """A new collector, and each agent in it. All draw from `rng`, so that equal seeds do not act in step."""
        explorers = {
            name: Explorer(parts.policy, self._streams(name), rng, self._spec(name).actions)
            for name, parts in self.parts.items()
        }
        self._controllers = {
            name: Controller(name, self.parts[name].spec, explorer, self._streams(name), self.learns(name))
            for name, explorer in explorers.items()
        }
        for name, script in {
            **self._scripts,
            **({} if self._opponent is None else {_OPPONENT: self._opponent}),
        }.items():
            label = name if name in self._scripts else ""
            chooser = self._chooser(name, script, rng)
            self._controllers[name] = Controller(label, self._spec(name), chooser, self._streams(name), counts=False)
        lineups = [[self._controllers[name] for name in lineup] for lineup in self._lineups]
        roster = self.pool.roster
        assignment = Assignment(lineups[0]) if roster is None else PlayerAssignment(roster, self.pool.num_envs, lineups)
        return Collector(self.pool, assignment), explorers

    def controller(self, name: str) -> Controller:
        return self._controllers[name]

    def learns(self, name: str) -> bool:
        return name == ALONE or bool(self.members[name].agent.trainable)

    def masked(self, name: str) -> bool:
        """Whether an agent gets masks. Known once the pool has been reset."""
        spec, masking = self.parts[name].spec, self.parts[name].masking
        return masking.wanted and (masking.in_observation or (self.pool.masked and spec.actions.mask_width > 0))

    def follow_edits(self, starts_epoch: bool) -> None:
        self.pool.follow_edits(retrace=starts_epoch)
        self.follow_self_play()

    def follow_self_play(self) -> None:
        if self._past is not None and isinstance(opponent := self._opponent, SelfPlay):
            self.parts[ALONE].past.keep_up(self.clock.steps, opponent.pool_size, opponent.period)
            self._past.refresh()

    def _chooser(self, name: str, script: object, rng: np.random.Generator) -> Chooser:
        if not isinstance(script, SelfPlay):
            return opponent_for(script, self._spec(name).choosing_from(self.pool.choose_from), rng)
        policy, past = self.parts[ALONE].policy, self.parts[ALONE].past
        # An agent that has not trained by self-play meets its present self.
        present = [] if past.copies else [past.present()]
        self._past = PastSelf(policy, lambda: past.copies or present, self._streams(name), rng)
        return self._past

    def _streams(self, name: str) -> int:
        return self.pool.num_envs * self._lineups[0].count(name)

    def _spec(self, name: str) -> Spec:
        return self.pool.spec if self.pool.roster is None else self.pool.roster.specs[self._lineups[0].index(name)]

    def _build(self, name: str, member: Member, source: str, trains: bool) -> Parts:
        spec, pool = self._spec(name), self.pool
        if pool.roster is None:
            return member.build_for(spec, source)
        if member.has_central_critic and (trains or member.parts is None):
            pool.use_masks, pool.use_central = False, True
            size = next(len(view) for view in pool.reset(0).central or () if view is not None)
            spec = Spec(spec.observations.space, spec.actions.space, spaces.Box(-np.inf, np.inf, (size,), np.float32))
        return member.build_for(spec, f"{pool.roster.names[self._lineups[0].index(name)]} in {source}")


def _lineups(roster: Roster, members: Members, opponent: object) -> list[list[str]]:
    everyone = range(len(roster.names))
    if ALONE not in members.agents:
        if opponent is not None:
            raise ValueError("A team plays all sides itself. Pass the game, and make the opponent a member.")
        return [_team_lineup(roster, [*members.agents, *members.scripts])]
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
