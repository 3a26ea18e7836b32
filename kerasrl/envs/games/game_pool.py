"""Several copies of a game, which a collector drives."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from kerasrl.envs.access import EnvCall, run_here
from kerasrl.envs.games.game import Game, Rules, Turn
from kerasrl.envs.games.parallel import ParallelGame
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.games.turn_based import TurnBasedGame
from kerasrl.envs.leases import EnvLease, close_unleased
from kerasrl.spaces.observations import BadValue


class Reset(NamedTuple):
    seed: int | None = None


# What a game does next: it starts anew, or takes the actions of the players who are due.
Move = Reset | Mapping[int, object]


class Games:
    """Unlike a `Pool`, it leaves resets to its caller.

    Attributes:
        info_keys: The entries of infos that will be read, or None for all.
    """

    roster: Roster
    count: int
    info_keys: Sequence[str] | None = None

    def set_rules(self, rules: Rules) -> None:
        raise NotImplementedError

    def central_size(self) -> int:
        """How many numbers a central critic sees. It resets a game to find out."""
        raise NotImplementedError

    def masks_in_info(self) -> bool:
        """Known once the games have been reset."""
        raise NotImplementedError

    def play(self, moves: Sequence[Move]) -> list[list[Turn]]:
        """A move for each game, and the turns that follow it."""
        raise NotImplementedError

    def count_objects(self) -> int:
        return self.count

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        raise NotImplementedError

    def was_disturbed(self) -> bool:
        """Whether another pool has used one of these games since all of them were last reset."""
        return False

    def close(self) -> None:
        """Closes the games that it made."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalGames(Games):
    """Games in this process."""

    def __init__(self, envs: Sequence[Any], owned: bool) -> None:
        self.roster, self.count, self._envs = Roster.of(envs[0]), len(envs), envs
        self._games = [as_game(env, self.roster) for env in envs]
        self._lease, self._owned = EnvLease(envs), envs if owned else ()

    def set_rules(self, rules: Rules) -> None:
        for game in self._games:
            game.rules = rules

    def central_size(self) -> int:
        self._lease.take_turn()
        return next(len(turn.central) for turn in self._games[0].reset(0) if turn.central is not None)

    def masks_in_info(self) -> bool:
        found = [game.masks_in_info for game in self._games]
        if len(set(found)) > 1:
            raise BadValue("action masks unlike the others'", "Give masks in all or none.", found.index(not found[0]))
        return found[0]

    def play(self, moves: Sequence[Move]) -> list[list[Turn]]:
        if all(isinstance(move, Reset) for move in moves):
            self._lease.take_turn()
        results: list[list[Turn]] = []
        try:
            for game, move in zip(self._games, moves):
                results.append(game.reset(move.seed) if isinstance(move, Reset) else game.step(move))
        except BadValue as error:
            error.row = len(results)
            raise
        return results

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return run_here(self._envs, calls)

    def was_disturbed(self) -> bool:
        return self._lease.disturbed

    def close(self) -> None:
        self._lease.release()
        close_unleased(self._owned)


def as_game(env: object, roster: Roster) -> Game:
    return TurnBasedGame(env, roster) if hasattr(env, "last") else ParallelGame(env, roster)
