import json

import keras
import numpy as np
import pytest

from kerasrl.compat.callbacks import Callback, FileLogger, ModelIntervalCheckpoint
from tests.compat.parts import Counter, dqn


def test_hooks_come_in_keras_rls_order():
    calls, callback, env = [], Callback(), Counter(1)
    for part in ("train", "episode", "step", "action"):
        for hook in (f"{part}_begin", f"{part}_end"):
            setattr(callback, f"on_{hook}", lambda *arguments, hook=hook: calls.append((hook, *arguments[:-1])))
    agent = dqn()
    agent.fit(env, 1, callbacks=[callback], verbose=0)
    begins = [("train_begin",), ("episode_begin", 0), ("step_begin", 0), ("action_begin", 1)]
    assert calls == [*begins, ("action_end", 1), ("step_end", 0), ("episode_end", 0), ("train_end",)]
    assert (callback.model, callback.env, callback.params) == (agent, env, {"nb_steps": 1})


def test_a_keras_callback_sees_episodes_as_epochs_and_may_stop():
    stop = keras.callbacks.EarlyStopping("episode_reward", mode="max", patience=2)
    assert dqn().fit(Counter(), 100, callbacks=[stop], verbose=0).history["nb_steps"] == [3, 6, 9]


def test_ctrl_c_ends_fit_and_the_script_goes_on():
    class Interrupting(Callback):
        def on_episode_begin(self, episode, logs=None):
            if episode == 2:
                raise KeyboardInterrupt

        def on_train_end(self, logs=None):
            self.logs = logs

    callback = Interrupting()
    assert dqn().fit(Counter(), 100, callbacks=[callback], verbose=0).history["nb_steps"] == [3, 6]
    assert callback.logs == {"did_abort": True}


def test_a_callback_may_test_in_the_middle_of_fit():
    class Testing(Callback):
        def on_episode_end(self, episode, logs=None):
            self.model.test(Counter(7), visualize=False, verbose=0)

    agent = dqn()
    assert agent.fit(Counter(), 6, callbacks=[Testing()], verbose=0).history["nb_steps"] == [3, 6]
    assert agent.training and agent.memory.nb_entries == 6


def test_file_logger_writes_a_row_for_each_episode(tmp_path):
    path, rows_on_disk = tmp_path / "log.json", []
    peek = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: rows_on_disk.append(len(json.loads(path.read_text())["episode"]))
    )
    dqn(nb_steps_warmup=1).fit(Counter(1), 4, callbacks=[FileLogger(path, interval=2), peek], verbose=0)
    data = json.loads(path.read_text())
    assert rows_on_disk == [1, 1, 3, 3]
    assert min(data.pop("duration")) > 0
    figures = {"loss": [np.nan, np.nan, 0.5, 0.5], "mean_q": [np.nan, np.nan, 2, 2], "episode_reward": [1] * 4}
    counts = {"nb_episode_steps": [1] * 4, "nb_steps": [1, 2, 3, 4], "episode": [0, 1, 2, 3]}
    np.testing.assert_equal(data, figures | counts)


def test_checkpoints_count_steps_across_fits(tmp_path):
    agent, checkpoint = dqn(), ModelIntervalCheckpoint(tmp_path / "{step}_{episode}.h5f", interval=4)
    for _ in range(2):
        agent.fit(Counter(), 5, callbacks=[checkpoint], verbose=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4_1.h5f", "8_0.h5f"]


@pytest.mark.parametrize(
    ("verbose", "lines"),
    [
        (0, []),
        (1, [f"nb_steps: {steps} - reward: 1 - coins: 2 - episode_reward: 2" for steps in (4, 6)]),
        (2, [f"episode: {i} - episode_reward: 2 - nb_episode_steps: 2 - nb_steps: {2 * i}" for i in (1, 2, 3)]),
    ],
)
def test_verbose_prints_these_lines(verbose, lines, capsys):
    dqn().fit(Counter(2), 6, verbose=verbose, log_interval=4)
    output = capsys.readouterr().out
    assert [line for line in output.splitlines() if "reward" in line] == lines
    assert ("6/6" in output) == (verbose == 1)
