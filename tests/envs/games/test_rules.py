"""Ends, rewards and masks that a game gives in an unusual way are read rightly or refused."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import turn_based_aec_to_parallel

from kerasrl.envs import Versus
from kerasrl.envs.games.game import Rules
from kerasrl.envs.games.game_pool import as_game
from kerasrl.envs.games.roster import Roster
from tests.envs.pools import opened


class Scripted:
    """Each step takes the next `(agents, rewards, terminations, truncations)`."""

    possible_agents, info = ("a", "b"), ()

    def __init__(self, *script):
        self.script = list(script)

    def observation_space(self, name):
        return spaces.Discrete(2)

    def action_space(self, name):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": 0, "b": 0}, {"a": {}, "b": {}}

    def step(self, actions):
        self.agents, *results = self.script.pop(0)
        return {"a": 0, "b": 0}, *results, {"a": dict(self.info)}


class InTurns(Scripted):
    def reset(self, seed=None, options=None):
        self.agents, self.rewards, self.terminations, self.truncations, self.infos = ["a", "b"], {}, {}, {}, {}

    @property
    def agent_selection(self):
        return self.agents[0]

    def last(self):
        return 0, 0.0, self.terminations.get(self.agent_selection, False), False, {}

    def step(self, action):
        self.agents, self.rewards, self.terminations, self.truncations = self.script.pop(0)


def last_turns(env, **rules):
    game = as_game(env, Roster.of(env))
    game.rules = Rules(**rules)
    turns = game.reset(None)
    while env.script:
        turns = game.step({turn.player: 0 for turn in turns if not turn.ended})
    return [(turn.ended, turn.terminated) for turn in turns]


def test_a_flag_for_all_ends_each_player_that_has_none():
    both, over = ["a", "b"], {"__all__": True}
    assert last_turns(Scripted((both, {}, over, {}))) == [(True, True)] * 2
    assert last_turns(Scripted(([], {}, {}, over))) == [(True, False)] * 2
    assert last_turns(Scripted((both, {}, over, {"b": True}))) == [(True, True), (True, False)]
    with pytest.raises(ValueError, match="__all__"):
        last_turns(InTurns((both, {}, over, {})))


@pytest.mark.parametrize("agents", [["b"], ["a", "b"]])
def test_a_reward_after_a_players_end_is_refused(agents):
    end = (agents, {}, {"a": True}, {})
    assert last_turns(Scripted(end, (agents, {"a": 0.0}, {"a": True}, {}))) == [(False, False)]
    with pytest.raises(ValueError, match="a reward for a, who is not in the game"):
        last_turns(Scripted(end, (agents, {"a": 1.0}, {"a": True}, {})))


def test_so_it_is_in_a_game_of_turns():
    leaves = [(["a", "b"], {"a": 2.0}, {"a": True}, {}), (["b"], {"a": 2.0}, {}, {})]
    assert last_turns(InTurns(*leaves, leaves[1])) == [(False, False)]
    with pytest.raises(ValueError, match="a reward for a, who is not in the game"):
        last_turns(InTurns(*leaves, (["b"], {"a": 1.0}, {}, {})))


@pytest.mark.parametrize("agents", [[], ["a"]])
def test_a_player_must_have_its_last_turn(agents):
    with pytest.raises(ValueError, match="has not been told of its end"):
        last_turns(InTurns((agents, {"b": 1.0}, {"b": True}, {})))


def test_an_unread_mask_is_refused_unless_masks_are_off():
    def make():
        env = Scripted((["a", "b"], {}, {}, {}))
        env.info = {"legal_moves": np.array([1])}
        return env

    with pytest.raises(ValueError, match=r"legal_moves.*use_action_mask=False"):
        last_turns(make())
    assert last_turns(make(), use_masks=False) == last_turns(make(), refuses_unread_masks=False)


def test_turns_in_the_parallel_form_are_refused():
    with pytest.raises(ValueError, match="AEC"):
        opened(turn_based_aec_to_parallel(tictactoe_v3.env()))


def test_the_order_of_an_actions_keys_makes_players_differ():
    env, parts = Scripted(), [("move", spaces.Discrete(2)), ("say", spaces.Discrete(2))]
    env.action_space = lambda name: spaces.Dict(parts if name == "a" else parts[::-1])
    assert not Roster.of(env).are_alike([0, 1])


@pytest.mark.parametrize(("name", "value"), [("opponent", lambda observation, mask: 0), ("game", InTurns)])
def test_a_versus_changes_only_between_runs(name, value):
    versus = Versus(Scripted())
    with opened(versus), pytest.raises(AttributeError, match=name):
        setattr(versus, name, value)
    setattr(versus, name, value)
    assert getattr(versus, name) is value
    with pytest.raises(TypeError, match=name):
        setattr(versus, name, "best")
