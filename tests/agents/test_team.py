"""Several agents in one game."""

import csv

import keras
import numpy as np
import pytest

import kerasrl
from tests.games import Guess
from tests.toys import VECTOR, Steady, assert_same_weights, fit, small


def make_team(left=kerasrl.DQN, right=kerasrl.PPO):
    team = kerasrl.Team(
        {
            "left": small(left, keras.optimizers.Adam(0.01)),
            "right_0": small(right, keras.optimizers.Adam(0.01), rollout_steps=32),
        }
    )
    team.compile()
    return team


@keras.saving.register_keras_serializable("tests")
def push(observation, action_mask):
    return observation[:1]


def test_members_of_different_algorithms_learn_and_have_their_own_logs():
    team = make_team()
    logs = fit(team, Guess, 3000, num_envs=4, validation_env=Guess, info_keys=["earned"])
    assert logs["val_left_episode_return"][-1] == 1 and logs["val_right_0_episode_return"][-1] > 0.8
    last = {key: values[-1] for key, values in logs.items()}
    assert last["episode_return"] == pytest.approx((2 * last["left_episode_return"] + last["right_0_earned"]) / 3)
    assert last["steps"] == team.steps == last["left_steps"] + last["right_0_steps"]
    assert last["loss"] == pytest.approx((last["left_loss"] + last["right_0_loss"]) / 2)
    assert {"left_epsilon", "right_0_entropy", "left_reward_per_step"} <= logs.keys()
    actions = team.act({"left_0": [1.0], "left_1": [-1.0], "right_0": [-1.0, -1.0]})
    assert (actions["left_0"], actions["left_1"]) == (1, 0) and actions["right_0"] < 0


def test_a_frozen_member_plays_and_does_not_learn_until_it_is_thawed():
    team = make_team()
    fit(team, Guess, num_envs=2)
    left = team.agents["left"]
    left.trainable, before = False, (left.get_weights(), left.steps, len(left.replay))
    logs = fit(team, Guess, num_envs=2)
    assert logs["episode_return"] == logs["right_0_episode_return"]
    assert all(map(np.array_equal, before[0], left.get_weights())) and before[1:] == (left.steps, len(left.replay))
    thaw = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(left, "trainable", True))
    logs = fit(team, Guess, 256, num_envs=2, callbacks=[thaw])
    assert logs["left_steps"][0] == before[1] < logs["left_steps"][1]
    assert not all(map(np.array_equal, before[0], left.get_weights()))


def test_random_and_scripted_members(tmp_path):
    team = kerasrl.Team({"left_0": small(kerasrl.A2C), "left": "random", "right": push})
    team.compile()
    fit(team, Guess, num_envs=2)
    team.save(tmp_path / "team.keras")
    figures = kerasrl.load_agent(tmp_path / "team.keras").evaluate(Guess, 200, seed=0, verbose=0)
    assert figures["right_episode_return"] == 1 and 0.35 < figures["left_episode_return"] < 0.65
    assert figures["episode_return"] == figures["left_0_episode_return"]


@pytest.mark.slow
def test_one_file_resumes_it_exactly(tmp_path):
    team = make_team(right=kerasrl.SAC)
    fit(team, Guess, 200, num_envs=2)
    team.save(tmp_path / "team.keras")
    team.save_weights(tmp_path / "team.weights.h5")
    keras.saving.save_model(team, tmp_path / "direct.keras")
    assert len(list(tmp_path.iterdir())) == 3
    others = [kerasrl.load_agent(tmp_path / "team.keras"), keras.saving.load_model(tmp_path / "direct.keras")]
    others.append(make_team(right=kerasrl.SAC))
    others[-1].load_weights(tmp_path / "team.weights.h5")
    for each in (team, *others):
        fit(each, Guess, 100, num_envs=2)
    for other in others:
        assert other.steps == team.steps
        assert_same_weights(team, other)


def test_a_file_that_does_not_fit_changes_no_member(tmp_path):
    team, other, path = make_team(), make_team(right=kerasrl.A2C), tmp_path / "team.weights.h5"
    for each in (team, other):
        fit(each, Guess, 100 if each is team else 300, num_envs=2)
    team.save_weights(path)
    before = other.get_weights()
    with pytest.raises(ValueError, match="holds a PPO, and this agent is a A2C"):
        other.load_weights(path)
    assert all(map(np.array_equal, before, other.get_weights()))
    with pytest.raises(ValueError, match="holds a team"):
        other.agents["left"].load_weights(path)


def test_a_load_that_fails_late_changes_no_member(tmp_path):
    team, other, path = make_team(), make_team(), tmp_path / "team.weights.h5"
    team.agents["left"].gamma = 0.5
    other.agents["right_0"].optimizer = keras.optimizers.SGD()
    fit(team, Guess, 100, num_envs=2)
    fit(other, Guess, 200, num_envs=2)
    team.save_weights(path)

    def describe(left):
        arrays = [other.get_weights(), [variable.numpy() for variable in left.optimizer.variables]]
        return [*arrays, other.steps, left.steps, left.updates, left.gamma, len(left.replay)]

    before = describe(other.agents["left"])
    with pytest.raises(ValueError, match="optimizers"):
        other.load_weights(path)
    np.testing.assert_equal(describe(other.agents["left"]), before)


def test_layers_that_members_share_load_as_one(tmp_path):
    def make(shares):
        first = keras.layers.Dense(4)
        encoders = [keras.Sequential([keras.Input((3,)), first, keras.layers.Dense(2)])]
        encoders.append(keras.Sequential([keras.Input((3,)), first if shares else keras.layers.Dense(4)]))
        given = {"observation_space": VECTOR, "action_space": Steady().action_space}
        return kerasrl.Team({name: small(kerasrl.A2C, encoder=e, **given) for name, e in zip("ba", encoders)})

    team = make(True)
    team.save(tmp_path / "team.keras")
    for load in (kerasrl.load_agent, keras.saving.load_model):
        loaded = load(tmp_path / "team.keras")
        assert loaded.agents["a"].encoder.weights[0] is loaded.agents["b"].encoder.weights[0]
        assert_same_weights(team, loaded)
    make(False).save_weights(tmp_path / "apart.weights.h5")
    with pytest.raises(ValueError, match="share other layers"):
        loaded.load_weights(tmp_path / "apart.weights.h5")
    assert_same_weights(team, loaded)


def test_compile_changes_only_what_it_is_given():
    left = small(kerasrl.DQN, keras.optimizers.SGD(0.5), compile_with={"loss": "mae", "run_eagerly": True})
    team, loss = kerasrl.Team({"left": left, "right": kerasrl.A2C()}), left.loss
    with pytest.raises(ValueError, match="jit_compile"):
        team.compile("adam", jit_compile="yes")
    team.compile(jit_compile=False)
    assert (type(left.optimizer), left.loss, left.run_eagerly) == (keras.optimizers.SGD, loss, True)
    team.compile("adam")
    assert (type(left.optimizer), left.loss, left.run_eagerly) == (keras.optimizers.Adam, loss, True)


def test_stock_callbacks(tmp_path):
    callbacks = keras.callbacks

    def listed():
        return [
            callbacks.BackupAndRestore(tmp_path / "backup"),
            callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_left_episode_return", save_best_only=True),
            callbacks.EarlyStopping("val_episode_return", patience=9, restore_best_weights=True),
            callbacks.ReduceLROnPlateau("right_0_loss", patience=9),
            callbacks.TensorBoard(tmp_path / "board"),
            callbacks.CSVLogger(tmp_path / "log.csv", append=True),
            callbacks.TerminateOnNaN(),
        ]

    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    options = {"epochs": 4, "num_envs": 2, "validation_env": Guess}
    with pytest.raises(KeyboardInterrupt):
        fit(make_team(), Guess, 800, callbacks=[*listed(), callbacks.LambdaCallback(on_epoch_begin=crash)], **options)
    team = make_team()
    logs = fit(team, Guess, 800, callbacks=listed(), **options)
    assert logs["learning_rate_left"] == pytest.approx([0.01 / 8, 0.01 / 16])
    assert 800 <= team.steps < 1000
    with open(tmp_path / "log.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]
    assert list(kerasrl.load_agent(tmp_path / "best.keras").agents) == ["left", "right_0"]


@pytest.mark.parametrize(
    ("members", "env", "message"),
    [
        (["left"], Guess, "No member of the team plays right_0"),
        (["left", "right", "middle"], Guess, '"middle" has no player'),
        (["left", "right"], Steady, "needs a PettingZoo game"),
    ],
)
def test_a_team_that_does_not_fit_is_refused(members, env, message):
    team = kerasrl.Team({name: kerasrl.PPO() for name in members})
    team.compile()
    with pytest.raises(ValueError, match=message):
        fit(team, env)
