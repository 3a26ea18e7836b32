"""Who acts for which player of a game, and how their episodes add up to the game's."""

import numbers
from collections.abc import Sequence
from typing import Any, SupportsFloat, TypeGuard

import numpy as np

from kerasrl.acting.collector import Assignment, Controller, Episode, Shares
from kerasrl.envs.environment import Info
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.games.versus import outcome
from kerasrl.envs.pool import TimeStep

# The controller of each player.
Lineup = Sequence[Controller]


class PlayerAssignment(Assignment):
    """Each controller chooses for all its players that are due, in all games, in one batch.

    Args:
        lineups: Episodes take them in turn. With two, the games are duels, and their outcomes are logged.
    """

    def __init__(self, roster: Roster, games: int, lineups: Sequence[Lineup]) -> None:
        super().__init__(list(dict.fromkeys(lineups[0])))
        self._names, self._games = roster.names, games
        # By lineup and player: the number of its controller, and its rank among that one's players.
        self._owners = np.array([[self.controllers.index(each) for each in lineup] for lineup in lineups])
        self._ranks = np.array([[lineup[:p].count(each) for p, each in enumerate(lineup)] for lineup in lineups])
        self.restart()

    def restart(self) -> None:
        self._lineups = np.arange(self._games) - 1
        # For each game, the episodes of the players who have left it.
        self._left: list[list[tuple[Controller, Episode]]] = [[] for _ in self._lineups]

    def split(self, step: TimeStep) -> Shares:
        for game in step.starts:
            self._lineups[game], self._left[game] = (self._lineups[game] + 1) % len(self._owners), []
        games, players = np.divmod(np.asarray(step.ids), len(self._names))
        owners, ranks = (table[self._lineups[games], players] for table in (self._owners, self._ranks))
        self._is_due = np.ones(len(games), bool)
        self._is_due[[end.row for end in step.ends]] = False
        self._games_of_rows, self._rows, shares = games, [], []
        for number, controller in enumerate(self.controllers):
            if len(rows := np.flatnonzero(owners == number)):
                share = step.select(rows)
                share.ids = games[rows] * self._players_of(controller) + ranks[rows]
                self._rows.append(rows)
                shares.append((controller, share))
        return shares

    def choose(self, shares: Shares, is_watched: bool) -> np.ndarray:
        """None for a player whose episode has ended."""
        actions = np.full(len(self._is_due), None)
        for rows, (controller, share) in zip(self._rows, shares):
            if (due := self._is_due[rows]).any():
                chosen = controller.choose(share if due.all() else share.select(np.flatnonzero(due)), is_watched)
                for row, action in zip(rows[due].tolist(), chosen.tolist() if chosen.ndim == 1 else chosen):
                    actions[row] = action
        return actions

    def place(self, controller: Controller, stream: int) -> dict[str, object]:
        game, rank = divmod(stream, self._players_of(controller))
        players = np.flatnonzero(self._owners[self._lineups[game]] == self.controllers.index(controller))
        return {"environment": game, "player": self._names[players[rank]]}

    def finished(self, ended: Sequence[tuple[Controller, Episode]]) -> list[Episode]:
        for controller, episode in ended:
            self._left[episode.environment // self._players_of(controller)].append((controller, episode))
        over = np.setdiff1d(self._games_of_rows, self._games_of_rows[self._is_due])
        return [self._whole(game) for game in over.tolist()]

    def give_up(self, steps: int) -> list[Episode]:
        lengths = [controller.lengths.reshape(self._games, -1) for controller in self.controllers]
        endless = np.flatnonzero(np.hstack(lengths).max(axis=1) >= steps).tolist()
        for game in endless:
            for controller, each in zip(self.controllers, lengths):
                streams = game * each.shape[1] + np.flatnonzero(each[game])
                self._left[game] += [(controller, controller.finish(stream, {})) for stream in streams.tolist()]
        return [self._whole(game) for game in endless]

    def _players_of(self, controller: Controller) -> int:
        return len(controller.streams) // self._games

    def _whole(self, game: int) -> Episode:
        players = self._left[game]
        whole = _mean(game, [episode for controller, episode in players if controller.counts])
        whole.players = {self.place(each, episode.environment)["player"]: episode.total for each, episode in players}
        if len(self._owners) > 1:
            theirs = sum(episode.total for controller, episode in players if not controller.counts)
            whole.figures |= {key: (share, 1) for key, share in outcome(whole.total, theirs).items()}
        for member in dict.fromkeys(controller for controller, _ in players if controller.name):
            own = _mean(game, [episode for controller, episode in players if controller is member])
            figures = {"episode_return": (own.total, 1.0), "episode_length": (own.length, 1.0)}
            figures |= {"reward_per_step": (own.total, own.length)} if own.length else {}
            whole.figures |= {f"{member.name}_{key}": figure for key, figure in (figures | own.figures).items()}
        return whole


def _mean(game: int, episodes: Sequence[Episode]) -> Episode:
    count = max(len(episodes), 1)
    total, length = sum(episode.total for episode in episodes), sum(episode.length for episode in episodes)
    figures = _mean_info([{key: value for key, (value, _) in episode.figures.items()} for episode in episodes])
    info = _mean_info([episode.info for episode in episodes])
    return Episode(total / count, length / count, game, info, {key: (mean, 1) for key, mean in figures.items()})


def _mean_info(infos: Sequence[Info]) -> Info:
    """Numbers are averaged over the infos that have them. Any other entry is the last info's."""
    if len(infos) == 1:
        return infos[0]
    values: dict[str, list[Any]] = {key: [i[key] for i in infos if key in i] for info in infos for key in info}
    return {key: float(np.mean(each)) if all(map(_is_number, each)) else each[-1] for key, each in values.items()}


def _is_number(value: object) -> TypeGuard[SupportsFloat]:
    if isinstance(value, np.ndarray):
        return value.shape == () and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | np.bool_)
