"""One game, as a series of turns. What the Parallel and the AEC API have in common is here."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerasrl.envs.environment import Info
from kerasrl.envs.games.central_view import CentralView
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.masks import missing_mask, refuse_unread_mask
from kerasrl.spaces.observations import BadValue, Observation
from kerasrl.spaces.spec import as_rewards

# The key under which games that come from RLlib end for all players.
EVERYONE = "__all__"


class Turn(NamedTuple):
    """What a player is told. Unless its episode has `ended`, it must act next.

    Attributes:
        observation: One row, which nothing changes later.
        reward: All that it has earned since it last acted, on anyone's turn.
        central: What a central critic sees, if there is one.
    """

    player: int
    observation: Observation
    reward: float
    ended: bool
    terminated: bool
    info: dict[str, Any]
    central: np.ndarray | None = None


class Rules(NamedTuple):
    """How games are to be run.

    Attributes:
        max_steps: Truncates a game in which a player is due to act more often than this.
        central: Whether turns carry what a central critic sees.
        refuses_unread_masks: False if masks are used only for the sake of opponents and scripts.
    """

    max_steps: int | None = None
    use_masks: bool = True
    central: bool = False
    refuses_unread_masks: bool = True


class Game:
    """`reset` and `step` return the turns that follow. The game is over when none of them asks for an action.

    Attributes:
        masks_in_info: Set by `reset`: whether the players' infos have masks.
        acted: For its pool: the players who have yet to hear what came of their action.
    """

    def __init__(self, env: Any, roster: Roster) -> None:
        self.env, self.roster, self.rules = env, roster, Rules()
        self.central = CentralView(env, roster)
        self.masks_in_info, self.acted = False, set[int]()
        self._players = {name: player for player, name in enumerate(roster.names)}
        self._has_started = False
        # The players that have given a mask, and so must go on doing so.
        self._masked: set[int] = set()
        # For each player with no mask, the keys of its infos that were searched for one.
        self._seen_keys: dict[int, set[str]] = {}

    def reset(self, seed: int | None) -> list[Turn]:
        raise NotImplementedError

    def step(self, actions: Mapping[int, object]) -> list[Turn]:
        raise NotImplementedError

    def _player(self, name: Hashable) -> int:
        if name not in self._players:
            raise BadValue(f"the unknown player {name!r}", "List every player that may join in `possible_agents`.")
        return self._players[name]

    def _look_for_masks(self, infos: Mapping[Hashable, Info]) -> None:
        """In the first episode, from the infos that `reset` gave."""
        if self._has_started or not self.rules.use_masks:
            return
        self._has_started = True
        self.masks_in_info = any("action_mask" in (infos.get(name) or {}) for name in self.roster.names)

    def _look_for_unread_mask(self, player: int, info: Info) -> None:
        seen = self._seen_keys.get(player)
        if self.rules.refuses_unread_masks and (seen is None or not seen.issuperset(info)):
            refuse_unread_mask(self.env, info, self.roster.specs[player])
            self._seen_keys[player] = {*(seen or ()), *info}

    def _turn(
        self, player: int, observation: object, reward: object, terminated: bool, truncated: bool, info: Info | None
    ) -> Turn:
        spec, info = self.roster.specs[player], dict(info or {})
        ended = bool(terminated or truncated)
        try:
            if terminated and observation is None:
                frame = spec.zeros((1,), self._is_masked(player))
            else:
                frame = spec.convert(observation, self._mask(player, observation, info, ended)).copy()
                spec.check(frame, live=not ended)
            earned = float(as_rewards([reward], 1)[0])
        except BadValue as error:
            raise BadValue(f"{error.what} for {self.roster.names[player]}", error.fix) from error.__cause__
        if ended and frame.mask is not None and not frame.mask.any():
            # Games show no legal action to a player who is not on turn. A time limit must bootstrap all the same.
            frame.mask[:] = True
        return Turn(player, frame, earned, ended, bool(terminated), info)

    def _is_masked(self, player: int) -> bool:
        spec = self.roster.specs[player]
        has_source = self.masks_in_info or spec.mask_leaf is not None
        return self.rules.use_masks and spec.actions.mask_width > 0 and has_source

    def _mask(self, player: int, observation: object, info: Info, final: bool) -> object:
        spec = self.roster.specs[player]
        if not (self.rules.use_masks and spec.actions.mask_width > 0):
            return None
        if spec.mask_leaf is not None:
            return spec.mask_in(observation)
        if (mask := info.get("action_mask")) is not None:
            if not self.masks_in_info:
                raise missing_mask(where=" from `reset`")
            self._masked.add(player)
            return mask
        if player in self._masked and not final:
            raise missing_mask()
        if not self.masks_in_info:
            self._look_for_unread_mask(player, info)
        return np.ones(spec.actions.mask_width, bool) if self.masks_in_info else None


def late_reward(name: Hashable) -> BadValue:
    return BadValue(
        f"a reward for {name}, who is not in the game at the time,",
        "No step could get it. To reward a player for what happens after its last action, keep it in the game until "
        "then.",
    )
