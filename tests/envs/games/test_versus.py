"""One agent against an opponent, and the games of PettingZoo and mpe2."""

import importlib
import pkgutil

import gymnasium
import keras
import mpe2
import numpy as np
import pytest
from pettingzoo.classic import rps_v2, tictactoe_v3

import kerasrl
from kerasrl.envs import Versus
from tests.games import Guess, InTurn
from tests.toys import assert_same_weights, fit, small


def first_legal(observation, action_mask):
    return int(np.flatnonzero(action_mask)[0])


class Listener(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps, self.games = [], []

    def on_env_step(self, number, logs):
        self.steps.append(logs)

    def on_episode_end(self, number, logs):
        self.games.append(logs)


def test_seats_alternate_and_the_higher_return_wins():
    # The second player earns more.
    game = Versus(lambda: InTurn("abab", masked=True), first_legal)
    agent, listener = small(kerasrl.DQN, warmup_steps=10**6), Listener()
    logs = fit(agent, game, 32, epochs=1, validation_env=game, validation_episodes=3, callbacks=[listener])
    assert [step["player"] for step in listener.steps[:8]] == list("aabbaabb")
    assert [game["episode_return"] for game in listener.games[:3]] == [100, 104, 100]
    assert logs["win_rate"] == logs["loss_rate"] == [0.5] and logs["episode_length"] == [2]
    assert (logs["val_win_rate"], logs["val_loss_rate"]) == ([1 / 3], [2 / 3])


def test_callbacks_know_the_directions_of_its_logs():
    stoppers = [keras.callbacks.EarlyStopping(key) for key in ("val_win_rate", "loss_rate")]
    game = Versus(tictactoe_v3.env)
    fit(small(kerasrl.A2C), game, validation_env=game, validation_episodes=1, callbacks=stoppers)
    assert [stopper.mode for stopper in stoppers] == ["max", "min"]


def test_it_is_an_ordinary_environment_too():
    env = gymnasium.wrappers.RecordEpisodeStatistics(Versus(tictactoe_v3.env, first_legal))
    for seed, reward in ((0, 1), (1, -1)):
        (observation, info), ended = env.reset(seed=seed), False
        while not ended:
            assert env.observation_space.contains(observation)
            observation, last, ended, _, info = env.step(first_legal(observation, info["action_mask"]))
        assert (last, info["win_rate"]) == (reward, reward > 0)


def test_an_agent_as_the_opponent_plays_as_it_would_alone():
    opponent = small(kerasrl.PPO, recurrent_units=4)
    fit(opponent, tictactoe_v3.env)
    opponent.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in opponent.get_weights()])
    moves = []

    class Watched(tictactoe_v3.raw_env):
        def reset(self, seed=None, options=None):
            super().reset(seed)
            self.played = []
            moves.append(self.played)

        def step(self, action):
            if action is not None:
                self.played.append((self.observe(self.agent_selection), action))
            super().step(action)

    fit(small(kerasrl.A2C), Versus(Watched, opponent), 100, num_envs=3)
    assert len(moves) > 20
    for game in moves:
        followed = []
        for seat in (0, 1):
            opponent.reset_state()
            followed.append(all(opponent.act(seen) == action for seen, action in game[seat::2]))
        assert any(followed)


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DQN])
def test_the_pool_is_bounded_and_saved(cls, tmp_path):
    game = Versus(tictactoe_v3.env, kerasrl.SelfPlay(pool_size=3, period=32))
    agent = small(cls, normalize_observations=True)
    fit(agent, game, 256, num_envs=4)
    assert len(agent._parts.past.copies) == 3 and agent._parts.past.taken_at == 224
    agent.save(tmp_path / "agent.keras")
    loaded = kerasrl.load_agent(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, game, 128, num_envs=4)
    assert_same_weights(agent, loaded)


def test_self_play_meets_earlier_weights_and_not_the_present_ones():
    def always(action):
        agent.actor.layers[-1].bias.assign(50 * np.eye(3)[action])

    # Rock, paper, scissors. Paper beats rock.
    game = Versus(lambda: rps_v2.parallel_env(max_cycles=1), kerasrl.SelfPlay(period=10**6))
    agent = small(kerasrl.A2C, keras.optimizers.SGD(0.0))
    agent.evaluate(game, 1, verbose=0)
    always(0)
    assert fit(agent, game, epochs=1)["win_rate"] == [0]
    always(1)
    assert fit(agent, game, epochs=1)["win_rate"] == [1]
    assert agent.evaluate(game, 4, verbose=0)["win_rate"] == 1


def test_a_film_of_a_game(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    filmed = Versus(lambda: tictactoe_v3.env(render_mode="rgb_array", screen_height=100))
    fit(small(kerasrl.A2C), tictactoe_v3.env, epochs=1, callbacks=[kerasrl.callbacks.RecordVideo(filmed, tmp_path)])
    assert (tmp_path / "epoch-0001.mp4").stat().st_size > 1000


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (lambda: Versus(Guess), "needs two players with equal spaces"),
        (lambda: Versus(tictactoe_v3.env, lambda observation, mask: 0), "action 0, which its mask forbids"),
        (lambda: Versus(tictactoe_v3.env, kerasrl.PPO()), "no weights yet"),
        (lambda: Versus(tictactoe_v3.env, "minimax"), "Expected `opponent`"),
    ],
)
def test_a_mistake_is_named(game, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(small(kerasrl.DQN), game)


BOARDS = ["chess_v6", "connect_four_v3", "go_v6", "rps_v2", "tictactoe_v3"]
PARTICLES = [module.name for module in pkgutil.iter_modules(mpe2.__path__) if module.name[-3:-1] == "_v"]


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", [f"pettingzoo.classic.{b}" for b in BOARDS] + [f"mpe2.{p}" for p in PARTICLES])
@pytest.mark.long
def test_a_public_game_trains_with_one_policy_or_with_the_team_that_the_error_shows(name):
    module = importlib.import_module(name)
    make = getattr(module, "parallel_env", module.env)
    model = small(kerasrl.A2C)
    try:
        logs = fit(model, make, num_envs=1)
    except ValueError as error:
        code = str(error).split("`")[1].replace("kerasrl.PPO()", "small(kerasrl.DQN, warmup_steps=0)")
        model = eval(code)
        model.compile()
        logs = fit(model, make, num_envs=1)
    assert np.isfinite(logs["loss"][-1])
    assert np.isfinite(model.evaluate(module.env, 1, max_episode_steps=5, verbose=0)["episode_return"])
