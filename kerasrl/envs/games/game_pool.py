"""Copies of a game as a pool. Each step has a row for every player who is due, or whose episode has ended."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kerasrl.envs.access import EnvCall, run_here
from kerasrl.envs.games.game import Game, Rules, Turn
from kerasrl.envs.games.parallel import ParallelGame
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.games.turn_based import TurnBasedGame
from kerasrl.envs.pool import End, ObjectPool, TimeStep
from kerasrl.spaces.observations import BadValue


class GamePool(ObjectPool):
    """A game in which nobody is due starts anew in the next step."""

    roster: Roster

    def __init__(self, envs: Sequence[Any], max_steps: int | None, owned: bool) -> None:
        self.roster, self.envs, self.num_envs = Roster.of(envs[0]), envs, len(envs)
        self._games = [as_game(env, self.roster) for env in envs]
        self.limit(max_steps)
        super().__init__(envs, self.roster.specs[0], owned)

    def limit(self, max_steps: int | None) -> None:
        self._max_steps, self.time_limited = max_steps, bool(max_steps)

    def reset(self, seed: int, later_seeds: Iterable[int] | None = None) -> TimeStep:
        self._take_turn(seed)
        self._seeds = list(range(seed, seed + self.num_envs))
        for game in self._games:
            game.rules = Rules(self._max_steps, self.use_masks, self.use_central, self.refuses_unread_masks)
        step, found = self._play([{} for _ in self._games], self._seeds), [game.masks_in_info for game in self._games]
        if len(set(found)) > 1:
            raise BadValue("action masks unlike the others'", "Give masks in all or none.", found.index(not found[0]))
        self.masked = found[0]
        return step

    def step(self, actions: np.ndarray) -> TimeStep:
        if self._lease.disturbed:
            return self._start_over()
        moves: list[dict[int, object]] = [{} for _ in self._games]
        for (game, turn), action in zip(self._rows, actions):
            if not turn.ended:
                moves[game][turn.player] = action
        self._seeds = [seed if move else seed + self.seed_stride for seed, move in zip(self._seeds, moves)]
        return self._play(moves, self._seeds if self.seed_stride else [None] * self.num_envs)

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return run_here(self.envs, calls)

    def _play(self, moves: Sequence[dict[int, object]], seeds: Sequence[int | None]) -> TimeStep:
        self._rows: list[tuple[int, Turn]] = []
        valid = []
        for number, (game, move, seed) in enumerate(zip(self._games, moves, seeds)):
            game.acted = game.acted | move.keys() if move else set()
            try:
                turns = game.step(move) if move else game.reset(seed)
            except BadValue as error:
                error.row = number
                raise
            self._rows += [(number, turn) for turn in turns]
            valid += [turn.player in game.acted for turn in turns]
            game.acted -= {turn.player for turn in turns}
        turns = [turn for _, turn in self._rows]
        return TimeStep(
            observation=[turn.observation for turn in turns],
            reward=np.array([turn.reward for turn in turns]),
            ends=[End(row, t.terminated, t.observation, t.info) for row, t in enumerate(turns) if t.ended],
            info=[turn.info for turn in turns].__getitem__,
            valid=np.array(valid, bool),
            ids=np.array([number * len(self.roster.names) + turn.player for number, turn in self._rows], int),
            starts=[number for number, move in enumerate(moves) if not move],
            central=[turn.central for turn in turns] if self.use_central else (),
        )


def as_game(env: object, roster: Roster) -> Game:
    return TurnBasedGame(env, roster) if hasattr(env, "last") else ParallelGame(env, roster)
