"""Drives games with their sides, and keeps count of each player's episode."""

import numbers
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, TypeGuard

import numpy as np

from kerasrl.acting.collector import Episode, Hook, blaming, frame_logs
from kerasrl.acting.sides import Side
from kerasrl.envs.environment import Info
from kerasrl.envs.games.game import Turn
from kerasrl.envs.games.game_pool import Games, Move, Reset
from kerasrl.envs.games.versus import outcome
from kerasrl.envs.infos import InfoKeys, Tally
from kerasrl.spaces.observations import BadValue

# The side of each player.
Lineup = Sequence[Side]


@dataclass(slots=True)
class _Player:
    """One that has joined the present episode of a game. `turn` and `action` are its last."""

    side: Side
    seat: int
    turn: Turn
    tally: Tally
    action: object = None
    total: float = 0.0
    length: int = 0


@dataclass(slots=True)
class _Table:
    """One game. With nobody `due`, its episode is over."""

    episodes: int = 0
    lineup: Lineup = ()
    players: dict[int, _Player] = field(default_factory=dict)
    due: list[_Player] = field(default_factory=list)


class GameCollector:
    """Plays all games in lockstep. Each side chooses for all its players that are due in one batch.

    Args:
        lineups: Episodes take them in turn. With two, the games are duels, and their outcomes are logged.
        info_keys: What to log from infos, also for each side that has a name.

    Attributes:
        steps, episodes, finished, env_seconds: As in `Collector`.
        longest: The most steps that a player has made in an episode that has ended.
    """

    def __init__(self, games: Games, lineups: Sequence[Lineup], info_keys: InfoKeys) -> None:
        self.games, self._lineups, self._info_keys = games, lineups, info_keys
        self.step_hooks: list[Hook] = []
        self.episode_hooks: list[Hook] = []
        self.finished: list[Episode] = []
        self.steps, self.episodes, self.longest, self.env_seconds = 0, 0, 0, 0.0

    def start(self, seed: int, seeds_all: bool = False) -> None:
        """Starts a new episode in every game. With `seeds_all`, the later ones go on counting from `seed`."""
        self._first_seed = seed if seeds_all else None
        self._tables = [_Table() for _ in range(self.games.count)]
        for side in set(self._lineups[0]):
            side.restart()
        with blaming(lambda row: "from `reset`"):
            self._play([Reset(seed + index) for index in range(self.games.count)])

    def advance(self) -> None:
        """Every game takes the actions of those who are due in it, or else starts anew."""
        actions: list[dict[int, object]] = [{} for _ in self._tables]
        by_side: dict[Side, list[tuple[int, _Player]]] = {}
        for index, table in enumerate(self._tables):
            for player in table.due:
                by_side.setdefault(player.side, []).append((index, player))
        for side, due in by_side.items():
            chosen = side.choose([player.turn for _, player in due], np.array([player.seat for _, player in due]))
            for (index, player), action in zip(due, chosen.tolist() if chosen.ndim == 1 else chosen):
                player.action = actions[index][player.turn.player] = action
        self._play([move or Reset(self._next_seed(index)) for index, move in enumerate(actions)])

    def blame(self) -> AbstractContextManager[None]:
        """Says which game gave a bad value, and when."""
        return blaming(lambda row: f"at step {self.steps + 1:,}")

    def _next_seed(self, index: int) -> int | None:
        if self._first_seed is None:
            return None
        return self._first_seed + index + self._tables[index].episodes * self.games.count

    def _play(self, moves: Sequence[Move]) -> None:
        start = time.perf_counter()
        results = self.games.play(moves)
        self.env_seconds += time.perf_counter() - start
        for index, (table, move, turns) in enumerate(zip(self._tables, moves, results)):
            if isinstance(move, Reset):
                table.lineup, table.players = self._lineups[(index + table.episodes) % len(self._lineups)], {}
                table.episodes += 1
            try:
                players = [self._tell(index, turn) for turn in turns]
            except BadValue as error:
                error.row = index
                raise
            table.due = [player for player in players if not player.turn.ended]
            if not table.due:
                self._finish(index)

    def _tell(self, index: int, turn: Turn) -> _Player:
        table = self._tables[index]
        if (player := table.players.get(turn.player)) is None:
            side = table.lineup[turn.player]
            seat = index * table.lineup.count(side) + table.lineup[: turn.player].count(side)
            player = table.players[turn.player] = _Player(side, seat, turn, Tally(self._info_keys))
        if player.action is None:
            player.side.start_episode(player.seat)
        else:
            player.side.hear(turn, player.seat)
            player.length += 1
            player.tally.add(turn.info)
            if player.side.counts:
                self._report(index, player, turn)
        player.turn, player.action = turn, None
        player.total += turn.reward
        return player

    def _report(self, index: int, player: _Player, turn: Turn) -> None:
        self.steps += 1
        if not self.step_hooks:
            return
        roster = self.games.roster
        logs = {
            "environment": index,
            "player": roster.names[turn.player],
            **frame_logs(roster.interfaces[turn.player].observations, player.turn.frame.at(0), turn.frame.at(0)),
            "action": player.action,
            "reward": turn.reward,
            "terminated": turn.terminated,
            "truncated": turn.ended and not turn.terminated,
            "info": turn.info,
        }
        for hook in self.step_hooks:
            hook(self.steps - 1, logs)

    def _finish(self, index: int) -> None:
        players = list(self._tables[index].players.values())
        counted = [player for player in players if player.side.counts]
        episode = self._episode(index, counted)
        episode.players = {self.games.roster.names[p.turn.player]: p.total for p in players}
        if len(self._lineups) > 1:
            theirs = sum(player.total for player in players if not player.side.counts)
            episode.figures |= {key: (share, 1) for key, share in outcome(episode.total, theirs).items()}
        for side in dict.fromkeys(player.side for player in players if player.side.name):
            own = self._episode(index, [player for player in players if player.side is side])
            figures: dict[str, tuple[float, float]] = {
                "episode_return": (own.total, 1),
                "episode_length": (own.length, 1),
            }
            figures |= {"reward_per_step": (own.total, own.length)} if own.length else {}
            figures |= own.figures
            episode.figures |= {f"{side.name}_{key}": figure for key, figure in figures.items()}
        self.finished.append(episode)
        self.episodes += 1
        self.longest = max(self.longest, *(player.length for player in players))
        for hook in self.episode_hooks:
            hook(self.episodes - 1, episode.logs())

    def _episode(self, index: int, players: Sequence[_Player]) -> Episode:
        """The mean of these players' episodes."""
        count = max(len(players), 1)
        total, length = sum(player.total for player in players), sum(player.length for player in players)
        info = _mean_info([player.turn.info for player in players])
        reported = _mean_info([player.tally.figures(player.turn.info) for player in players])
        return Episode(total / count, length / count, index, info, {key: (mean, 1) for key, mean in reported.items()})


def _mean_info(infos: Sequence[Info]) -> Info:
    """Numbers are averaged over the infos that have them. Any other entry is the last info's."""
    if len(infos) == 1:
        return infos[0]
    values: Mapping[str, list[Any]] = {key: [i[key] for i in infos if key in i] for info in infos for key in info}
    return {key: float(np.mean(each)) if all(map(_is_number, each)) else each[-1] for key, each in values.items()}


def _is_number(value: object) -> TypeGuard[SupportsFloat]:
    if isinstance(value, np.ndarray):
        return value.shape == () and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | np.bool_)
