"""Other people's callbacks: tuners, pruners, and those with a monitor that they never read."""

import csv
import math
from unittest import mock

import keras_tuner
import numpy as np
import pytest
from keras import callbacks

import kerasrl
from tests.toys import Scores, Steady, fit, recording, small

RETURN = "val_episode_return"


def test_a_figure_is_left_out_until_measured_but_keeps_its_column(tmp_path):
    seen = []

    def look(epoch, logs):
        seen.append((RETURN in logs, logs.get(RETURN), logs[RETURN], logs.get("episode_return")))
        logs["mine"] = epoch
        with pytest.raises(KeyError):
            logs["typo"]

    used = [
        callbacks.LambdaCallback(on_epoch_end=look),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.ModelCheckpoint(tmp_path / "{val_episode_return}.weights.h5", save_weights_only=True),
    ]
    options = {"validation_env": Scores([7]), "validation_episodes": 1, "validation_freq": 2}
    logs = fit(recording(kerasrl.A2C), Steady(length=40), 48, epochs=3, callbacks=used, **options)
    np.testing.assert_equal(seen, [(False, None, math.nan, None), (True, 7, 7, None), (True, 7, 7, 40)])
    np.testing.assert_equal((logs[RETURN], logs["mine"]), ([math.nan, 7, 7], [0, 1, 2]))
    with open(tmp_path / "log.csv") as file:
        assert [(row[RETURN], row["mine"]) for row in csv.DictReader(file)] == [
            ("nan", "0"),
            ("7.0", "1"),
            ("7.0", "2"),
        ]


def test_a_monitor_that_may_be_idle_is_not_refused():
    class Other(callbacks.Callback):
        monitor, mode = "val_loss", "auto"

    with pytest.warns(UserWarning, match='Other monitors "val_loss"'):
        assert fit(recording(kerasrl.A2C), Steady, callbacks=[Other()])["steps"] == [32, 64]


@pytest.mark.parametrize(("options", "saved"), [({}, 4), ({"monitor": RETURN, "save_best_only": True}, 1)])
@pytest.mark.filterwarnings("error:.*monitors")
def test_orbax_checkpoint(options, saved, tmp_path):
    with mock.patch("keras.src.callbacks.orbax_checkpoint.ocp", mock.MagicMock()):
        checkpoint = callbacks.OrbaxCheckpoint(tmp_path, **options)
    validation = {"validation_env": Scores([2, 1]), "validation_episodes": 1, "validation_freq": 2}
    with mock.patch.object(checkpoint, "_save_checkpoint") as save:
        fit(recording(kerasrl.A2C), Steady, epochs=4, callbacks=[checkpoint], **validation)
    assert save.call_count == saved


def build(hp):
    hp.Float("unused", 0, 1)
    return small(kerasrl.A2C, compile_with={"run_eagerly": True})


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("objective", "score"),
    [
        (keras_tuner.Objective(RETURN, "max"), -1),
        (keras_tuner.Objective(RETURN, "min"), -3),
        ([keras_tuner.Objective(RETURN, "max"), keras_tuner.Objective("episode_return", "max")], -39),
    ],
)
@pytest.mark.slow
def test_a_trial_scores_its_best_measured_epoch(objective, score, tmp_path):
    tuner = keras_tuner.GridSearch(build, objective, max_trials=1, directory=tmp_path)
    options = {"validation_env": Scores([-3, -1]), "validation_episodes": 1, "validation_freq": 2}
    tuner.search(Steady(length=40), steps=64, epochs=4, verbose=0, **options)
    assert [trial.score for trial in tuner.oracle.trials.values()] == [score]


@pytest.mark.tensorflow
@pytest.mark.slow
def test_hyperband(tmp_path):
    def search(name, **budget):
        tuner = keras_tuner.Hyperband(
            build, keras_tuner.Objective(RETURN, "max"), 2, 2, seed=0, directory=tmp_path / name
        )
        tuner.oracle.max_trials = 1 if "steps" in budget else None
        tuner.search(Steady, validation_env=Steady, validation_episodes=1, validation_freq=2, verbose=0, **budget)
        return list(tuner.oracle.trials.values())

    trials = search("right", steps_per_epoch=16)
    lengths = {(t.hyperparameters["tuner/initial_epoch"], t.hyperparameters["tuner/epochs"]) for t in trials}
    assert lengths == {(0, 1), (1, 2), (0, 2)}
    for trial in trials:
        assert (trial.score, trial.metrics.get_last_value("steps")) == (5, 16 * trial.hyperparameters["tuner/epochs"])
    with pytest.warns(UserWarning, match="Pass `steps_per_epoch`"):
        search("wrong", steps=32)
