"""A game in PettingZoo's AEC API, where one player acts at a time."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from kerasrl.envs.games.game import EVERYONE, Game, Turn, late_reward
from kerasrl.spaces.actions import copy_of
from kerasrl.spaces.observations import BadValue


class TurnBasedGame(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        self.env.reset(**{} if seed is None else {"seed": seed})
        self._look_for_masks(self.env.infos)
        self._decisions: collections.Counter[Hashable] = collections.Counter()
        # `last` tells only the player on turn what it has earned, and a time limit ends the game for all.
        self._earned: dict[Hashable, Any] = collections.defaultdict(float)
        self._present = set(self.env.agents)
        # What `rewards` still held for each player when it left, since a game need not clear that.
        self._left: dict[Hashable, object] = {}
        if not self.env.agents:
            raise BadValue("no player in `agents`", "List in it those who start the game.")
        return self._next_turns()

    def step(self, actions: Mapping[int, object]) -> list[Turn]:
        ((player, action),) = actions.items()
        name = self.roster.names[player]
        self._decisions[name] += 1
        self._earned[name] = 0.0
        self._step(copy_of(action))
        for other, last in self._left.items():
            reward = getattr(self.env, "rewards", {}).get(other, 0.0)
            if other not in self._present and np.any(reward) and np.any(reward != last):
                raise late_reward(other)
        return self._next_turns()

    def _step(self, action: object, leaver: Hashable = None) -> None:
        self.env.step(action)
        before, self._present = self._present, set(self.env.agents)
        if gone := before - self._present - {leaver}:
            raise BadValue(
                f"`agents` without {min(map(str, gone))}, who has not been told of its end,",
                "In the AEC API, set the player's termination or truncation and leave it in `agents`, so that `last` "
                "gives its final reward. Remove it when `step` gets None, as `_was_dead_step` does.",
            )
        if action is None:
            self._left[leaver] = getattr(self.env, "rewards", {}).get(leaver, 0.0)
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
            if not (terminated or truncated) and self._ends_for_everyone():
                raise BadValue(f'an end under "{EVERYONE}" alone', "Set the flag of each player.")
            if not (terminated or truncated) and self._decisions[name] == self.rules.max_steps:
                return turns + self._truncate_all(name, reward)
            turns.append(self._with_central(self._turn(player, observation, reward, terminated, truncated, info)))
            if not turns[-1].ended:
                break
            left.add(name)
            self._step(None, name)
        return turns

    def _ends_for_everyone(self) -> bool:
        flags = (getattr(self.env, name, {}) for name in ("terminations", "truncations"))
        return EVERYONE not in self._players and any(each.get(EVERYONE) for each in flags)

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
        env = self.env
        (view,) = self.central.read(lambda name: env.observe(name) if name in env.agents else None, [turn.player])
        return turn._replace(central=view)
