"""`compare`, on tasks whose answers are known."""

import math
import warnings

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import kerasrl
from kerasrl import compare
from kerasrl.analysis.comparison import Played
from tests import tensor_toys
from tests.fitting.test_logged_decisions import logs_of, shop
from tests.games import Guess
from tests.toys import Random, Steady, small


class Weather(gymnasium.Env):
    """Each of two steps pays wild luck, and 1 more for naming the sign that is shown. Action 2 is illegal."""

    observation_space, action_space = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def look(self):
        self.sign = self.draw() > 0
        return np.float32([2 * self.sign - 1]), {"action_mask": np.array([True, True, False]), "cost": 2.0}

    def draw(self):
        return self.np_random.normal()

    def step(self, action):
        self.t, reward = self.t + 1, 100 * self.draw() + float(action == self.sign)
        observation, info = self.look()
        return observation, reward, self.t == 2, False, info


def right(observation):
    return int(observation[0] > 0)


def wrong(observation):
    return 1 - right(observation)


def built(env, cls=kerasrl.PPO, **options):
    return small(cls, observation_space=env.observation_space, action_space=env.action_space, **options)


@pytest.mark.filterwarnings("error::UserWarning")
def test_shared_luck_cancels_and_the_figures_are_those_of_evaluate():
    agent = built(Weather)
    found = compare({"wrong": wrong, "right": right, "agent": agent, "chance": "random"}, Weather, 100, 7)
    assert [found["right"][key] for key in ("gain_low", "gain", "gain_high")] == pytest.approx([2, 2, 2])
    assert found["right"]["episode_return_high"] - found["right"]["episode_return_low"] > 40
    assert 0.7 < found["chance"]["gain_low"] < 1 < found["chance"]["gain_high"] < 1.3
    assert (found["wrong"]["gain_low"], found["wrong"]["gain_high"], found["wrong"]["coverage"]) == (0, 0, 1)
    scores = agent.evaluate(Weather, 100, seed=7, verbose=0)
    assert found["agent"]["episode_return"] == pytest.approx(scores["episode_return"])
    assert [line.split()[0] for line in str(found).splitlines()] == ["Policy", "wrong", "right", "agent", "chance"]


def test_copies_and_workers_play_the_same_episodes():
    policies, costs = {"zero": lambda _: 0, "right": right}, {"cost": "sum"}
    found = compare(policies, Weather, 10, info_keys=costs, num_envs=3)
    assert found["right"] == pytest.approx(compare(policies, Weather(), 10, info_keys=costs)["right"], nan_ok=True)
    assert found["right"]["cost"] == 4
    policies = {"zero": lambda _: 0, "lean": lambda observation: int(observation[2] > 0)}
    assert compare(policies, "CartPole-v1", 6, num_envs=4, workers=2) == compare(policies, "CartPole-v1", 6)


@pytest.mark.long
def test_equal_policies_are_told_apart_in_about_one_trial_of_twenty():
    policies = {"zero": lambda _: 0, "one": lambda _: 1}
    found = [compare(policies, Weather, 20, 20 * trial)["one"] for trial in range(400)]
    assert 0.025 < np.mean([not each["gain_low"] <= 0 <= each["gain_high"] for each in found]) < 0.075


def test_the_interval_is_students():
    assert Played(np.array([3.0, 5, 10])).gain_over(Played(np.array([2.0, 3, 7]))) == pytest.approx(
        (2, 2 - 4.303 / math.sqrt(3), 2 + 4.303 / math.sqrt(3))
    )


def test_a_rule_gets_the_mask_if_it_asks_and_its_own_copy_of_the_observation():
    seen = []

    def by_name(observation, spare=5, *, action_mask):
        seen.append(observation)
        return np.arange(3)[action_mask][-1]

    policies = {"name": by_name, "second": lambda _, legal: legal.sum() - 1, "default": lambda _, one=1: one}
    assert [row["gain"] for row in compare(policies, Weather, 10).values()] == [0, 0, 0]
    assert {each[0] for each in seen} == {-1, 1}
    with pytest.raises(ValueError, match=r"(?s)mask forbids.*\"bad\""):
        compare({"bad": lambda _: 2}, Weather)


def test_it_says_when_an_environment_ignores_its_seeds():
    class Global(Weather):
        def draw(self):
            return np.random.normal()

    class Fixed(Weather):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=0)

    with pytest.warns(UserWarning, match="one seed gave two different episodes"):
        assert "ignores its seeds" in str(compare({"right": right}, Global, 5))
    with pytest.warns(UserWarning, match="Every seed gave the same episode"):
        compare({"chance": "random", "right": right, "agent": built(Weather)}, Fixed, 5)
    with warnings.catch_warnings(action="error"):
        compare({"coin": lambda _: np.random.randint(2)}, Weather, 5)


def test_games_and_compiled_environments():
    lines = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])

    def careful(observation, action_mask):
        ours, theirs = observation["observation"].reshape(9, 2)[lines].sum(axis=1).T
        wanted = [*lines[ours == 2].ravel(), *lines[theirs == 2].ravel(), 4, *range(9)]
        return next(cell for cell in wanted if action_mask[cell])

    duel = kerasrl.envs.Versus(tictactoe_v3.env)
    found = compare({"chance": "random", "rule": careful, "agent": built(duel)}, duel, 40)
    assert found["rule"]["gain_low"] > 0 and found["rule"]["win_rate"] > 0.6 > found["chance"]["win_rate"]
    with pytest.raises(ValueError, match="one's gain is another's loss"):
        compare({"rule": careful}, tictactoe_v3.env, 5)
    with pytest.raises(ValueError, match="SelfPlay"):
        compare({"rule": careful}, kerasrl.envs.Versus(tictactoe_v3.env, kerasrl.SelfPlay()))

    def signs(observation):
        return observation[:1] if len(observation) == 2 else int(observation[0] > 0)

    assert compare({"chance": "random", "signs": signs}, Guess, 20)["signs"]["episode_return"] == 1
    with pytest.raises(ValueError, match="counts the player right"):
        compare({"team": kerasrl.Team({"left": kerasrl.PPO(), "right": "random"}), "signs": signs}, Guess)
    found = compare({"zero": lambda _: 0, "one": lambda _: 1}, tensor_toys.Cue(), 50)
    assert found["zero"]["episode_return"] + found["one"]["episode_return"] == 1


def test_on_a_dataset_gains_are_paired_estimates():
    logs = logs_of(shop(1500))

    def best(row):
        return "sell" if row["step"] == 0 or row["Town name"] == "Ayr" else "wait"

    agent = built(logs, kerasrl.IQL)
    found = compare({"now": "logged", "best": best, "agent": agent, "chance": "random"}, logs)
    assert found["agent"] == pytest.approx(agent.evaluate(logs, verbose=0))
    assert found["best"]["episode_return_low"] < 100 < found["best"]["episode_return_high"]
    assert found["chance"]["gain_low"] < 0 < found["chance"]["gain_high"] < 30
    found = compare({"always": lambda _: "sell", "best": best}, logs)
    assert 40 < found["best"]["gain_low"] < 200 / 3 < found["best"]["gain_high"] < 95


def test_a_policy_that_the_logs_do_not_cover_has_no_figures():
    table = shop()
    table = table[table.customer.isin(table[(table.step == 0) & (table.offer == "sell")].customer)]
    table = table.assign(offer=np.where(table.customer == table.customer.iloc[0], "wait", "sell"), p=0.999)
    with pytest.warns(UserWarning, match='"never" has no estimate'):
        found = compare({"now": "logged", "never": lambda _: "wait"}, logs_of(table))
    assert math.isnan(found["never"]["gain_low"]) and found["never"]["coverage"] < 0.5


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        ([right], {}, "dict by name"),
        ({"a": "logged"}, {}, "for a `Dataset`"),
        ({"a": keras.Sequential()}, {}, "function of one observation"),
        ({"a": kerasrl.PPO()}, {}, "no weights yet"),
        ({"a": right}, {"episodes": 1}, "at least 2"),
        ({"a": right}, {"info_keys": ["gain"]}, "no other log"),
        ({"a": lambda _: 7}, {}, "Expected a member"),
    ],
)
def test_bad_arguments_are_refused(policies, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(policies, Random, **options)


def test_an_endless_episode_is_refused(monkeypatch):
    monkeypatch.setattr("kerasrl.fitting.scoring.STEP_CAP", 50)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="max_episode_steps"):
        compare({"a": "random"}, Steady(length=None))
