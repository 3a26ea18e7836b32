"""Games in worker processes, played in lockstep."""

from collections.abc import Sequence
from typing import Any

from kerasrl.envs.access import EnvCall
from kerasrl.envs.games.game import Rules, Turn
from kerasrl.envs.games.game_pool import Games, Move
from kerasrl.envs.games.roster import Roster
from kerasrl.envs.worker_group import WorkerGroup


class RemoteGames(Games):
    def __init__(self, group: WorkerGroup, roster: Roster) -> None:
        self._group, self.roster, self.count = group, roster, group.num_envs

    def set_rules(self, rules: Rules) -> None:
        self._ask_all("set_rules", rules)

    def central_size(self) -> int:
        return int(self._ask_all("central_size")[0])

    def masks_in_info(self) -> bool:
        return bool(self._ask_all("masks_in_info")[0])

    def play(self, moves: Sequence[Move]) -> list[list[Turn]]:
        group, results = self._group, []
        for index, span in enumerate(group.spans):
            group.request(index, "play", [moves[row] for row in span], self.info_keys)
        for index in range(len(group.spans)):
            results += group.result(index)
        return results

    def run_calls(self, calls: Sequence[EnvCall]) -> list[object]:
        return self._group.run_calls(calls)

    def close(self) -> None:
        self._group.stop()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        everyone = range(len(self._group.spans))
        for index in everyone:
            self._group.request(index, "ask_games", method, arguments)
        return [self._group.result(index) for index in everyone]
