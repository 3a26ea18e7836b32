"""`fit(minutes=)`, on a clock that only the environment moves."""

import types

import keras
import pytest

import kerasrl
from kerasrl.fitting import budget
from kerasrl.fitting import fit as fitting
from tests import tensor_toys
from tests.toys import Steady, small


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0)
    clock.monotonic = lambda: clock.now
    for module in (budget, fitting):
        monkeypatch.setattr(module, "time", clock)
    return clock


def slow(clock, seconds):
    class Slow(Steady):
        def step(self, action):
            clock.now += seconds
            return super().step(action)

    return Slow


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [96 * (epoch + 1) for epoch in range(10)]),
        ({"epochs": 2}, [480, 960]),
        ({"steps": 10**6, "epochs": 2}, [480, 960]),
        ({"steps": 64, "epochs": 2}, [32, 64]),
        ({"steps_per_epoch": 400}, [400, 800, 960]),
        ({"steps_per_epoch": 32, "epochs": 2}, [32, 64]),
        ({"epochs": 4, "initial_epoch": 3}, [240]),
    ],
)
def test_the_first_budget_to_run_out_ends_training(clock, options, steps):
    history = small(kerasrl.A2C).fit(slow(clock, 1 / 16), minutes=1, verbose=0, **options).history
    assert history["steps"] == steps


def test_validation_counts_and_the_last_one_fits(clock):
    options = {"validation_env": slow(clock, 1), "validation_episodes": 1, "epochs": 4, "verbose": 0}
    history = small(kerasrl.A2C).fit(slow(clock, 1 / 16), minutes=1, **options).history
    assert (clock.now, history["steps"][-1], history["val_episode_return"]) == (1060, 40 * 16, [5] * 4)


def test_slow_validation_leaves_time_to_train(clock):
    options = {"validation_env": slow(clock, 2), "validation_episodes": 1, "verbose": 0}
    history = small(kerasrl.A2C).fit(slow(clock, 1 / 16), minutes=1, **options).history
    assert (clock.now, history["steps"]) == (1060, [6 * 16, 18 * 16, 30 * 16])


def test_a_backup_holds_the_time_that_was_spent(clock, tmp_path):
    def fail(epoch, logs):
        if epoch == 3:
            raise RuntimeError

    def run(*callbacks):
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path), *callbacks]
        return small(kerasrl.A2C).fit(slow(clock, 1 / 16), minutes=1, epochs=4, callbacks=callbacks, verbose=0)

    with pytest.raises(RuntimeError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=fail))
    clock.now += 5000
    history = run()
    assert (history.epoch, history.history["steps"], clock.now) == ([3], [960], 6060)


def test_the_bar_shows_time_and_no_count_of_epochs_is_made_up(clock, capsys):
    small(kerasrl.A2C).fit(slow(clock, 1 / 16), minutes=1, steps_per_epoch=480, verbose=1)
    shown = capsys.readouterr().out
    assert "Epoch 2 - steps: 960" in shown and "100%|" in shown and "step/s" not in shown


def test_a_compiled_environment_takes_an_edit_between_epochs_of_time(clock):
    env = tensor_toys.Steady()

    def tick(batch, logs):
        clock.now += 10

    def edit(epoch, logs):
        env.reward = 3.0

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=tick, on_epoch_end=edit)
    history = small(kerasrl.A2C).fit(env, minutes=1, epochs=2, callbacks=[callback], verbose=0).history
    assert (history["steps"], history["reward_per_step"]) == ([48, 96], [1, 3])


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), "2"])
def test_bad_minutes_are_refused(minutes):
    with pytest.raises((ValueError, TypeError), match="`minutes`"):
        small(kerasrl.A2C).fit(Steady, minutes=minutes)
