"""A game in PettingZoo's Parallel API, where all players that are present act at once."""

from collections.abc import Hashable, Mapping
from typing import Any

from kerasrl.envs.games.game import Game, Turn
from kerasrl.envs.observations import BadValue

ByName = Mapping[Hashable, Any]


class ParallelGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        observations, infos = _dicts(result, "reset", ("observations", "infos"))
        self._look_for_masks(infos)
        self._rounds = 0
        if not self.env.agents:
            raise BadValue("no player in `agents`", "List in it those who act first.")
        turns = [self._told(name, observations, 0.0, False, False, infos) for name in self.env.agents]
        return self._with_central(turns, observations)

    def step(self, actions: Mapping[int, object]) -> list[Turn]:
        acted = {self.roster.names[player]: action for player, action in actions.items()}
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        observations, rewards, terminations, truncations, infos = _dicts(self.env.step(dict(acted)), "step", names)
        self._rounds += 1
        is_cut, present = self._rounds == self.rules.max_steps, dict.fromkeys(self.env.agents)
        turns = []
        for name in acted | present:
            terminated, truncated = terminations.get(name, False), truncations.get(name, False) or is_cut
            if name not in present and not (terminated or truncated):
                fix = "Set one of them in the step that removes it."
                raise BadValue(f"neither a termination nor a truncation for {name}, who has left `agents`,", fix)
            # A game may leave a player in `agents` after its end.
            if name in acted or not (terminated or truncated):
                turns.append(self._told(name, observations, rewards.get(name, 0.0), terminated, truncated, infos))
        if absent := [name for name in rewards if name not in acted and name not in present and rewards[name]]:
            self.show_warning(
                f"The game rewards {absent[0]}, who is not in it at the time, so no step gets that reward. To reward a "
                "player for what happens after its last action, keep it in the game until then."
            )
        return self._with_central(turns, observations)

    def _told(
        self, name: Hashable, observations: ByName, reward: object, terminated: bool, truncated: bool, infos: ByName
    ) -> Turn:
        player = self._player(name)
        if observations.get(name) is None and not terminated:
            raise BadValue(f"no observation for {name}", "Give one to each player that goes on, or is truncated.")
        return self._turn(player, observations.get(name), reward, terminated, truncated, infos.get(name))

    def _with_central(self, turns: list[Turn], observations: ByName) -> list[Turn]:
        if not self.rules.central or all(turn.terminated for turn in turns):
            return turns
        views = self.central.read(observations.get)
        return [turn._replace(central=views[turn.player]) for turn in turns]


def _dicts(result: object, method: str, names: tuple[str, ...]) -> tuple[ByName, ...]:
    if not (isinstance(result, tuple) and len(result) == len(names) and all(isinstance(x, Mapping) for x in result)):
        raise BadValue(f"{result!r:.100} from `{method}`", f"Expected ({', '.join(names)}), each a dict by player.")
    return result
