"""A game in PettingZoo's Parallel API, where all players that are present act at once."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from kerasrl.envs.environment import layers
from kerasrl.envs.games.game import EVERYONE, Game, Turn, late_reward
from kerasrl.envs.games.roster import Roster
from kerasrl.spaces.actions import copy_of
from kerasrl.spaces.observations import BadValue

ByName = Mapping[Hashable, Any]


class ParallelGame(Game):
    def __init__(self, env: Any, roster: Roster) -> None:
        if any(type(layer).__name__ == "turn_based_aec_to_parallel_wrapper" for layer in layers(env)):
            raise ValueError(
                "`turn_based_aec_to_parallel` asks all players for actions, and ignores all but one. Pass the AEC "
                "game that it wraps."
            )
        super().__init__(env, roster)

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
        acted = {self.roster.names[player]: copy_of(action) for player, action in actions.items()}
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        observations, rewards, terminations, truncations, infos = _dicts(self.env.step(dict(acted)), "step", names)
        self._rounds += 1
        is_cut, present = self._rounds == self.rules.max_steps, dict.fromkeys(self.env.agents)
        turns = []
        for name in acted | present:
            terminated, truncated = terminations.get(name, False), truncations.get(name, False)
            if not (terminated or truncated) and EVERYONE not in self._players:
                terminated, truncated = terminations.get(EVERYONE, False), truncations.get(EVERYONE, False)
            truncated = truncated or is_cut
            if name not in present and not (terminated or truncated):
                fix = "Set one of them in the step that removes it."
                raise BadValue(f"neither a termination nor a truncation for {name}, who has left `agents`,", fix)
            # A game may leave a player in `agents` after its end.
            if name in acted or not (terminated or truncated):
                turns.append(self._told(name, observations, rewards.get(name, 0.0), terminated, truncated, infos))
        told = {self.roster.names[turn.player] for turn in turns}
        for name, reward in rewards.items():
            if name not in told and np.any(reward):
                raise late_reward(name)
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
        views = self.central.read(observations.get, [turn.player for turn in turns])
        return [turn._replace(central=view) for turn, view in zip(turns, views)]


def _dicts(result: object, method: str, names: tuple[str, ...]) -> tuple[ByName, ...]:
    if not (isinstance(result, tuple) and len(result) == len(names) and all(isinstance(x, Mapping) for x in result)):
        raise BadValue(f"{result!r:.100} from `{method}`", f"Expected ({', '.join(names)}), each a dict by player.")
    return result
