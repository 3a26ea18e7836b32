"""Tiny games with known answers, on PettingZoo's own base classes."""

import itertools

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

SEEN = spaces.Box(0, 1000, (3,), np.float32)


class Scripted:
    """Plays a script: for each tick, the players who act in it.

    A player is present from `joins[player]`, or the start, until it `leaves` after a tick. The others are truncated
    after the last one. It observes `[player, episode, tick]`, in one array that changes in place. Every tick pays each
    player who is present `reward(player, tick)`. With `masked`, only `tick % 3` is legal.
    """

    metadata = {"name": "scripted"}

    def __init__(self, script, joins=None, leaves=None, masked=False):
        self.script, self.joins, self.leaves, self.masked = script, joins or {}, leaves or {}, masked
        self.possible_agents = sorted(set("".join(script)))
        self.episode, self.array = -1, np.zeros(3, np.float32)

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return spaces.Discrete(3)

    def number(self, agent):
        return self.possible_agents.index(agent)

    def reward(self, agent, tick):
        return 10.0 * (tick + 1) + self.number(agent)

    def info(self, agent):
        return {"tick": self.tick} | ({"action_mask": np.arange(3) == self.tick % 3} if self.masked else {})

    def observe(self, agent):
        self.array[:] = self.number(agent), self.episode, self.tick
        return self.array

    def start(self):
        self.episode, self.tick = self.episode + 1, 0
        self.agents = [agent for agent in self.possible_agents if agent not in self.joins]

    def expected_steps(self, limit=None):
        """Of one episode, as `(player, tick, reward, next tick, terminated)`. `limit` is the tick that ends it."""
        steps, length = [], limit or len(self.script)
        for agent in self.possible_agents:
            end = min(self.leaves.get(agent, length) + 1, length)
            ticks = [tick for tick in range(end) if agent in self.script[tick]]
            for tick, following in itertools.pairwise([*ticks, end]):
                reward = sum(self.reward(agent, t) for t in range(tick, following))
                terminated = following == self.leaves.get(agent, -2) + 1
                steps.append((self.number(agent), tick, reward, following, terminated))
        return steps


class InTurn(Scripted, AECEnv):
    def reset(self, seed=None, options=None):
        self.start()
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        for agent in self.agents:
            self.enter(agent)
        self.agent_selection = self.script[0]

    def enter(self, agent):
        self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = self.info(agent)

    def step(self, action):
        acting = self.agent_selection
        if self.terminations[acting] or self.truncations[acting]:
            return self._was_dead_step(action)
        assert type(action) is int and (not self.masked or action == self.tick % 3)
        self._cumulative_rewards[acting] = 0.0
        self.rewards = {agent: self.reward(agent, self.tick) for agent in self.agents}
        self._accumulate_rewards()
        self.tick += 1
        for agent in self.agents:
            self.terminations[agent] = self.leaves.get(agent) == self.tick - 1
            self.truncations[agent] = self.tick == len(self.script) and not self.terminations[agent]
            self.infos[agent] = self.info(agent)
        for agent in (agent for agent, tick in self.joins.items() if tick == self.tick):
            self.agents.append(agent)
            self.enter(agent)
        self.agent_selection = self.script[self.tick % len(self.script)]
        self._deads_step_first()


class AtOnce(Scripted, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.start()
        return self.seen(self.agents), {agent: self.info(agent) for agent in self.agents}

    def seen(self, agents):
        return {agent: self.observe(agent).copy() for agent in agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.script[self.tick])
        assert not self.masked or set(actions.values()) == {self.tick % 3}
        rewards = {agent: self.reward(agent, self.tick) for agent in actions}
        self.tick += 1
        told = [*actions, *(agent for agent, tick in self.joins.items() if tick == self.tick)]
        terminations = {agent: self.leaves.get(agent) == self.tick - 1 for agent in told}
        truncations = {agent: self.tick == len(self.script) and not terminations[agent] for agent in told}
        self.agents = [agent for agent in told if not (terminations[agent] or truncations[agent])]
        return self.seen(told), rewards, terminations, truncations, {agent: self.info(agent) for agent in told}


ORDERS = {
    "in turn": lambda **options: InTurn("ababa", leaves={"a": 4, "b": 4}, **options),
    "twice in a row": lambda **options: InTurn("aabbbab", **options),
    "joins late": lambda **options: InTurn("ababcabc", joins={"c": 4}, **options),
    "leaves on another's turn": lambda **options: InTurn("abcbcbc", leaves={"a": 2}, **options),
    "at once": lambda **options: AtOnce(["ab"] * 4, **options),
    "at once, joining and leaving": lambda **options: AtOnce(
        ["ab", "ab", "abc", "bc", "bc"], joins={"c": 2}, leaves={"a": 2}, **options
    ),
}


class Guess(ParallelEnv):
    """One step. The "left" players earn 1 for naming their own sign, and "right_0" for pushing in its direction."""

    metadata = {"name": "guess"}
    possible_agents = ["left_0", "left_1", "right_0"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2 if agent == "right_0" else 1,), np.float32)

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,), np.float32) if agent == "right_0" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.signs = {agent: self.rng.choice([-1.0, 1.0]) for agent in self.agents}
        return self.seen(), {agent: {} for agent in self.agents}

    def seen(self):
        return {agent: np.full(self.observation_space(agent).shape, sign) for agent, sign in self.signs.items()}

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {agent: float(actions[agent] == (self.signs[agent] > 0)) for agent in ("left_0", "left_1")}
        rewards["right_0"] = float(actions["right_0"][0] * self.signs["right_0"])
        self.agents = []
        infos = {agent: {"earned": reward} for agent, reward in rewards.items()}
        return self.seen(), rewards, dict.fromkeys(rewards, True), dict.fromkeys(rewards, False), infos


class Hidden(ParallelEnv):
    """Three steps, cut by a time limit. Each pays a coin that stays as it fell, and that only `state` shows."""

    metadata = {"name": "hidden"}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.array([100.0 * self.coin])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.coin, self.t = self.possible_agents[:], float(self.rng.integers(2)), 0
        return self.each(np.ones(1)), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def step(self, actions):
        self.t += 1
        self.agents = [] if self.t == 3 else self.agents
        return self.each(np.ones(1)), self.each(self.coin), self.each(False), self.each(self.t == 3), self.each({})
