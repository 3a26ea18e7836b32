"""`kerasrl.search`. Most tests with workers are `long`, since each worker imports Keras."""

import os
import threading
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import kerasrl
from kerasrl.commands import main as command_line
from kerasrl.searching import candidates, race
from kerasrl.searching.task import Source, Task
from kerasrl.searching.trial import Check, Record, Trial
from tests import tensor_toys
from tests.toys import Bandit, Steady, small

QUICK = {"name": "quick", "needs": [], "agent": "PPO", "settings": {"rollout_steps": 64, "update_epochs": 4}}


@pytest.fixture
def processes(monkeypatch):
    started = []

    class Noted(race.Worker):
        def __init__(self, environ):
            super().__init__(environ)
            started.append(self._process)

    monkeypatch.setattr(race, "Worker", Noted)
    return started


def only(monkeypatch, *rows):
    monkeypatch.setattr(candidates, "_rows", lambda: rows)


def interrupt_above(monkeypatch, score):
    def poll(self, original=race.Race._poll):
        original(self)
        if any(each.record.score(1) > score for each in self._trials):
            raise KeyboardInterrupt

    monkeypatch.setattr(race.Race, "_poll", poll)


def bandit(before_step=lambda: None):
    """A class that no worker can import, as in a notebook."""

    class Third(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return np.ones(1, np.float32), {}

        def step(self, action):
            before_step()
            return np.ones(1, np.float32), float(action == 2), True, False, {}

    return Third


def trial(*scores, error=None):
    checks = [Check(100 * (i + 1), [score], "file") for i, score in enumerate(scores)]
    return Trial(None, 0, Path(str(scores)), 1, error, Record(100 * len(scores), 0.0, checks))


@pytest.mark.parametrize(
    ("listed", "jobs", "seconds", "counts"),
    [(7, 2, 165, [6, 2]), (7, 2, 285, [8, 4, 2]), (7, 16, 285, [16]), (7, 2, 30, [2]), (7, 1, 60, [2, 1])],
)
def test_every_round_keeps_all_jobs_busy(listed, jobs, seconds, counts):
    assert race.plan(listed, jobs, seconds, 20) == counts


def test_the_leader_and_those_that_climb_go_on():
    leader, flat, climbing, steeper = trial(9, 9), trial(8, 8), trial(0, 6), trial(-9, 5)
    trials = [flat, climbing, leader, trial(99, error="x"), steeper]
    assert race.survivors(trials, 1, 3) == [leader, steeper, climbing]


def test_all_are_judged_on_the_same_episodes():
    many, few = trial(), trial()
    many.record.checks, few.record.checks = [Check(1, [1, 1, 100], "a")], [Check(1, [2, 2], "b")]
    assert race.ranked([many, few]) == [few, many]


def test_episodes_follow_their_seeds_however_many_the_time_allows():
    class Seeded(Steady):
        def reset(self, *, seed=None, options=None):
            self.reward = seed
            return super().reset()

    source, agent = Source.of("env", Seeded(length=1), None), small(kerasrl.PPO)
    assert source.returns(agent, 7, -1, 100) == [7, 8, 9]
    assert source.returns(agent, 7, 1000, 5) == [7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("env", "seconds", "traits"),
    [
        (Bandit(spaces.Discrete(2), float), 1e6, {"cheap", "discrete"}),
        (lambda: Steady(spaces.Box(-1, 1, (1,)), length=500), 1e6, {"cheap", "box", "sequential", "long"}),
        (Steady(spaces.Box(-np.inf, np.inf, (1,)), length=2), 1e-3, {"costly", "sequential"}),
        (tensor_toys.Steady(), 1e6, {"cheap", "discrete", "sequential"}),
    ],
)
def test_traits(env, seconds, traits):
    assert Task.of(env, None, None, 0).probe(seconds, {})[0] == traits


def test_self_play_is_judged_against_a_fixed_opponent():
    games = [kerasrl.envs.Versus(tictactoe_v3.env, opponent) for opponent in (kerasrl.SelfPlay(), "random")]
    assert Task.of(*games, None, 0).probe(1e6, {})[0] == {"cheap", "discrete", "sequential"}


def test_logs_are_split_in_three():
    table = {"x": np.arange(100.0), "a": ["p", "q"] * 50, "r": np.ones(100)}
    task = Task.of(kerasrl.Dataset.from_table(table, observation="x", action="a", reward="r"), None, None, 0)
    assert [len(source.data) for source in (task.training, task.validation, task.test)] == [70, 15, 15]
    assert task.probe(60, {})[0] == {"logs", "discrete"}


@pytest.mark.parametrize("kind", ["cheap", "costly", "logs"])
@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_each_candidate_s_code_makes_it(kind, actions):
    fixed = {"hidden_units": [8], "learning_rate": 0.25}
    for candidate in candidates.choose({kind, actions, "sequential", "long"}, fixed, True):
        made, names = candidate.make(fixed, 3), {"kerasrl": kerasrl}
        exec(candidate.code(fixed, 3), names)
        for agent in (made, names["agent"]):
            assert (agent.compiled, agent.seed, agent.hidden_units) == (True, 3, (8,))
            assert "0.25" in str(agent.get_compile_config())
        assert names["agent"].get_config() | {"name": ""} == made.get_config() | {"name": ""}


def test_fixed_arguments_narrow_the_candidates():
    traits = {"cheap", "discrete", "sequential"}
    assert {each.agent for each in candidates.choose(traits, {"clip_range": 0.1}, True)} == {"PPO"}
    assert all("gamma" not in each.settings for each in candidates.choose(traits, {"gamma": 0.5}, True))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Steady, {"gama": 0.9}, "Did you mean `gamma`"),
        (Steady, {"gamma": 2}, "`gamma`"),
        (Steady, {"clip_range": 0.1, "dueling": True}, "takes all of these"),
        (Steady, {"minutes": 0}, "`minutes`"),
        (Steady, {"jobs": 0}, "`jobs`"),
        (Steady, {"limits": {"cost": 1}}, "cannot keep `limits`"),
        (tictactoe_v3.env, {}, "another's loss"),
        (kerasrl.envs.Versus(tictactoe_v3.env, kerasrl.SelfPlay()), {}, "own copies"),
        (None, {}, "Expected `env`"),
        (lambda lock=threading.Lock(): Steady(), {}, "cannot be sent"),  # noqa: B008
        (type("Edited", (Steady, gymnasium.utils.EzPickle), {})(), {}, "would lose any edits"),
    ],
)
def test_bad_arguments_are_refused_before_any_worker_starts(env, options, message, processes):
    with pytest.raises((TypeError, ValueError), match=message):
        kerasrl.search(env, **{"minutes": 1000, **options})
    assert not processes


def test_it_survives_a_failure_and_takes_the_user_s_encoder(monkeypatch, processes, tmp_path):
    class Double(keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    # SAC refuses Discrete actions only once it meets them, in the worker.
    only(monkeypatch, {"name": "wrong", "needs": [], "agent": "SAC"}, QUICK)
    encoder = keras.Sequential([keras.Input((1,)), Double(), keras.layers.Dense(4)])
    before = encoder.get_weights()
    with pytest.warns(UserWarning, match="Give it more `minutes`"):
        result = kerasrl.search(bandit(), 0.01, jobs=1, encoder=encoder, gamma=0.5, verbose=0)

    assert [(row["name"], bool(row["error"])) for row in result.trials] == [("quick", False), ("wrong", True)]
    assert "wrong failed. ValueError: SAC needs Box actions" in str(result)
    assert "encoder=encoder, gamma=0.5, seed=0" in str(result)
    assert result.score["episode_return"] == result.trials[0]["val_episode_return"] == (result.agent.act([1.0]) == 2)
    assert result.agent.gamma == 0.5 and type(result.agent.encoder.layers[0]) is Double
    np.testing.assert_equal(encoder.get_weights(), before)
    assert [process.poll() is None for process in processes] == [False]


@pytest.mark.long
def test_it_replaces_a_worker_that_dies_and_on_ctrl_c_gives_the_best_so_far(monkeypatch, processes, tmp_path):
    parent, marker = os.getpid(), tmp_path / "died"

    def die_once():
        if os.getpid() != parent and not marker.exists():
            marker.touch()
            os._exit(3)

    only(monkeypatch, QUICK | {"name": "dies", "num_envs": 2}, QUICK)
    interrupt_above(monkeypatch, 0.9)
    result = kerasrl.search(bandit(die_once), 5, jobs=1, verbose=0)
    assert result.interrupted and result.score["episode_return"] == 1 and "exit code 3" in result.trials[1]["error"]
    assert [process.poll() is None for process in processes] == [False, False]
    steps = result.agent.steps
    assert result.agent.fit(bandit(), 64, verbose=0).history["steps"] == [steps + 64]


@pytest.mark.long
def test_on_logs_it_finds_the_better_action(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=4000), "offer": rng.choice(["low", "high"], 4000), "p": 0.5})
    table["margin"] = ((table["x"] > 0) == (table["offer"] == "high")) + rng.normal(0, 0.1, 4000)
    logs = kerasrl.Dataset.from_table(table, observation="x", action="offer", reward="margin", propensity="p")
    interrupt_above(monkeypatch, 0.9)
    result = kerasrl.search(logs, 5, jobs=1, verbose=0)
    assert list(result.agent.predict(pd.DataFrame({"x": [-1.0, 1.0]}))) == ["low", "high"]
    assert result.score["gain"] == pytest.approx(0.5, abs=0.1) and result.score["episodes"] == 600


@pytest.mark.long
def test_the_command_line(tmp_path, monkeypatch, capsys):
    only(monkeypatch, QUICK)
    words = ["train", "auto", "CartPole-v1", "--minutes", "0.01", "--jobs", "1", "--out", str(tmp_path)]
    command_line.main([*words, "--set", "gamma=0.9"])
    assert kerasrl.load_agent(tmp_path / "seed-0/best.keras").gamma == 0.9
    assert "The best is quick" in (tmp_path / "seed-0/search.txt").read_text()
    assert list(pd.read_csv(tmp_path / "scores.csv")) == ["seed", "steps", "best"]
    capsys.readouterr()
    command_line.main([*words, "--set", "gamma=0.9"])
    assert "searches" not in capsys.readouterr().out


def test_the_command_line_refuses_what_a_search_decides():
    with pytest.raises(SystemExit, match="`auto` takes no `steps`"):
        command_line.main(["train", "auto", "CartPole-v1", "--steps", "9"])
