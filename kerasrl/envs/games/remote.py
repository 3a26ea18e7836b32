"""Games in worker processes, played in lockstep."""

from collections.abc import Sequence
from typing import Any

from kerasrl.envs.access import Errand
from kerasrl.envs.crew import Crew
from kerasrl.envs.games.game import Rules, Turn
from kerasrl.envs.games.pool import Games, Move
from kerasrl.envs.games.roster import Roster


class RemoteGames(Games):
    def __init__(self, crew: Crew, roster: Roster) -> None:
        self._crew, self.roster, self.count = crew, roster, crew.num_envs

    def set_rules(self, rules: Rules) -> None:
        self._ask_all("set_rules", rules)

    def central_size(self) -> int:
        return int(self._ask_all("central_size")[0])

    def masks_in_info(self) -> bool:
        return bool(self._ask_all("masks_in_info")[0])

    def play(self, moves: Sequence[Move]) -> list[list[Turn]]:
        crew, results = self._crew, []
        for index, span in enumerate(crew.spans):
            crew.request(index, "play", [moves[row] for row in span], self.info_keys)
        for index in range(len(crew.spans)):
            results += crew.result(index)
        return results

    def run_errands(self, errands: Sequence[Errand]) -> list[object]:
        return self._crew.run_errands(errands)

    def close(self) -> None:
        self._crew.stop()

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        everyone = range(len(self._crew.spans))
        for index in everyone:
            self._crew.request(index, "ask_games", method, arguments)
        return [self._crew.result(index) for index in everyone]
