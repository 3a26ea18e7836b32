"""A game in PettingZoo's AEC API, where one player acts at a time."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from kerasrl.envs.games.game import Game, Turn
from kerasrl.envs.observations import BadValue


class TurnBasedGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(**{} if seed is None else {"seed": seed})
        self._look_for_masks(self.env.infos)
        self._decisions: collections.Counter[Hashable] = collections.Counter()
        # `last` tells only the player on turn what it has earned, and a time limit ends the game for all.
        self._earned: dict[Hashable, Any] = collections.defaultdict(float)
        if not self.env.agents:
            raise BadValue("no player in `agents`", "List in it those who start the game.")
        return self._next_turns()

    def step(self, actions: Mapping[int, object]) -> list[Turn]:
        ((player, action),) = actions.items()
        name = self.roster.names[player]
        self._decisions[name] += 1
        self._earned[name] = 0.0
        self._step(action)
        return self._next_turns()

    def _step(self, action: object) -> None:
        self.env.step(action)
        if self.rules.max_steps:
            for name, reward in self.env.rewards.items():
                self._earned[name] += reward

    def _next_turns(self) -> list[Turn]:
        """Takes out the players who are done, until one is due to act or none is left."""
        env, left = self.env, set()
        turns: list[Turn] = []
        while env.agents:
            name = env.agent_selection
            player = self._player(name)
            if name in left:
                fix = "When `step` gets None, remove the player from `agents`, as `_was_dead_step` does."
                raise BadValue(f"{name} as the next player, after its end,", fix)
            observation, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated) and self._decisions[name] == self.rules.max_steps:
                return turns + self._truncate_all(name, reward)
            turns.append(self._with_central(self._turn(player, observation, reward, terminated, truncated, info)))
            if not turns[-1].ended:
                break
            left.add(name)
            self._step(None)
        return turns

    def _truncate_all(self, on_turn: Hashable, reward: object) -> list[Turn]:
        env, turns = self.env, []
        for name in env.agents:
            earned = reward if name == on_turn else self._earned[name]
            turn = self._turn(
                self._player(name), env.observe(name), earned, env.terminations[name], True, env.infos[name]
            )
            turns.append(self._with_central(turn))
        return turns

    def _with_central(self, turn: Turn) -> Turn:
        if not self.rules.central or turn.terminated:
            return turn
        views = self.central.read(lambda name: self.env.observe(name) if name in self.env.agents else None)
        return turn._replace(central=views[turn.player])
