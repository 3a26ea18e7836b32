"""Stock callbacks, unmodified, each by its effect."""

import contextlib
import csv
import io
import os
import signal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import callbacks
from keras.optimizers import SGD, Adam
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm.keras import TqdmCallback

import kerasrl
from kerasrl.fitting import monitors
from kerasrl.fitting.zero_sum import ZeroSumWatch
from tests.toys import VECTOR, Counter, Random, Scores, Steady, fit, random_for, recording, small


def scored(agent, scores, *used, **options):
    """One epoch of one cycle for each validation score."""
    options = {"epochs": len(scores), "validation_episodes": 1, "callbacks": used, **options}
    space = agent.action_space
    return fit(agent, Steady(space), 16 * options["epochs"], validation_env=Scores(scores, space), **options)


def test_early_stopping_restores_the_best_weights_and_nothing_else():
    agent, weights = small(kerasrl.DQN, warmup_steps=0), []
    keep = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: weights.append(agent.get_weights()))
    stop = callbacks.EarlyStopping("val_episode_return", patience=2, restore_best_weights=True)
    assert scored(agent, [1, 5, 2, 3, 9], keep, stop)["val_episode_return"] == [1, 5, 2, 3]
    np.testing.assert_equal(agent.get_weights(), weights[1])
    assert (agent.steps, len(agent.replay)) == (64, 64)


def test_figures_that_were_not_measured_use_no_patience_and_never_win(tmp_path):
    agent = small(kerasrl.A2C, Adam(0.1))
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_episode_return", save_best_only=True)
    stop = callbacks.EarlyStopping("val_episode_return", patience=1)
    reduce = callbacks.ReduceLROnPlateau("val_episode_return", patience=1)
    logs = scored(agent, [-3, -1, -2], best, stop, reduce, epochs=12, validation_freq=3)
    assert (len(logs["steps"]), best.best) == (9, -1)
    assert logs["learning_rate"] == pytest.approx([0.1] * 9)
    assert float(agent.optimizer.learning_rate) == pytest.approx(0.01)
    assert keras.saving.load_model(tmp_path / "best.keras").steps == 96


def test_checkpoints_by_batch(tmp_path):
    every = callbacks.ModelCheckpoint(tmp_path / "{steps:.0f}.weights.h5", save_freq=2, save_weights_only=True)
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", "episode_return", save_best_only=True, save_freq=1)
    fit(small(kerasrl.DQN), Steady(length=40), 64, epochs=1, callbacks=[every, best])
    assert sorted(os.listdir(tmp_path)) == ["32.weights.h5", "64.weights.h5", "best.keras"]
    assert keras.saving.load_model(tmp_path / "best.keras").steps == 48


@keras.saving.register_keras_serializable("tests")
class Logging(kerasrl.DQN):
    def __init__(self, *, factor=1.0, **kwargs):
        super().__init__(gamma=0.5, **kwargs)
        self.factor = factor

    def train_step(self, data):
        return {**super().train_step(data), "scaled_reward": self.factor * keras.ops.mean(data["reward"])}


def test_a_subclass_logs_to_history_and_csv_and_survives_loading(tmp_path):
    agent = small(Logging, factor=3.0, n_step=1, normalize_rewards=False)
    logs = fit(agent, Steady(), 32, callbacks=[callbacks.CSVLogger(tmp_path / "log.csv")])
    with open(tmp_path / "log.csv") as file:
        assert [row["scaled_reward"] for row in csv.DictReader(file)] == ["nan", "3.0"]
    assert logs["scaled_reward"][1] == 3
    agent.save(tmp_path / "agent.keras")
    assert fit(keras.saving.load_model(tmp_path / "agent.keras"), Steady())["scaled_reward"] == [3, 3]


@pytest.mark.tensorflow
def test_tensorboard(tmp_path):
    agent = small(kerasrl.SAC, action_space=random_for(kerasrl.SAC)().action_space)
    scored(agent, [4, 7], callbacks.TensorBoard(tmp_path, histogram_freq=1))
    runs = {name: EventAccumulator(str(tmp_path / name), {"tensors": 0}).Reload() for name in ("train", "validation")}
    tags = {name: run.Tags()["tensors"] + run.Tags()["scalars"] for name, run in runs.items()}
    assert {"epoch_episode_return", "epoch_critic_loss"} <= set(tags["train"])
    # Only a Keras that knows of several optimizers logs their rates.
    assert ("epoch_learning_rate_actor" in tags["train"]) == hasattr(keras.optimizers, "MultiOptimizer")
    assert "epoch_episode_return" in tags["validation"]


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.SAC])
def test_learning_rate_scheduler_reaches_every_optimizer(cls):
    agent, weights = small(cls, warmup_steps=0) if cls is kerasrl.SAC else small(cls), []
    schedule = callbacks.LearningRateScheduler(lambda epoch: 0.01 if epoch % 2 == 0 else 0.0)
    keep = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(np.hstack([np.ravel(v.numpy()) for v in agent.trainable_variables]))
    )
    fit(agent, random_for(cls), 96, epochs=3, callbacks=[schedule, keep])
    assert np.array_equal(weights[0], weights[1])
    assert not np.array_equal(weights[1], weights[2])


def test_terminate_on_nan_ignores_warm_up_and_protects_checkpoints(tmp_path):
    def poison(epoch, logs):
        if epoch == 3:
            agent.optimizer.learning_rate = 1e38

    def run(*used):
        savers = [callbacks.ModelCheckpoint(tmp_path / "last.keras"), callbacks.BackupAndRestore(tmp_path / "backup")]
        return fit(
            agent, Random, 160, epochs=10, callbacks=[callbacks.LambdaCallback(on_epoch_begin=poison), *savers, *used]
        )

    agent = small(kerasrl.DQN, SGD(0.01), warmup_steps=32)
    with pytest.warns(UserWarning, match="stopped being finite at step 64.*learning rate"):
        assert len(run(callbacks.TerminateOnNaN())["loss"]) == 4
    assert keras.saving.load_model(tmp_path / "last.keras").steps == 48
    with pytest.raises(FloatingPointError, match="was left as it was"):
        agent.save(tmp_path / "last.keras")
    with pytest.raises(FloatingPointError, match="stopped being finite at step 64"):
        run()


def test_tqdm_callback():
    output = io.StringIO()
    fit(recording(kerasrl.A2C), Counter, callbacks=[TqdmCallback(verbose=2, file=output)])
    assert "2/2" in output.getvalue()
    assert "episode_return=" in output.getvalue()


def test_episode_and_step_hooks():
    episodes, steps, batches = [], [], []
    watcher = callbacks.LambdaCallback(
        on_episode_end=lambda episode, logs: episodes.append((episode, logs)),
        on_env_step=lambda step, logs: steps.append((step, *logs["observation"], logs["reward"], logs["truncated"])),
        on_train_batch_end=lambda batch, logs: batches.append((batch, logs["steps"])),
    )
    fit(recording(kerasrl.A2C), Counter, num_envs=2, callbacks=[watcher])
    assert episodes[3] == (3, {"episode_return": 36, "episode_length": 3, "environment": 1, "info": {"step": 3}})
    assert (len(steps), steps[11]) == (64, (11, 1, 2, 13, True))
    assert batches == [(0, 16), (1, 32), (0, 48), (1, 64)]


def test_stop_at():
    stop = kerasrl.callbacks.StopAt
    assert scored(recording(kerasrl.A2C), [1, 5, 9], stop("val_episode_return", 5))["val_episode_return"] == [1, 5]
    assert fit(recording(kerasrl.A2C), Counter(), 1000, callbacks=[stop("episodes", 8)])["episodes"] == [10]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (callbacks.EarlyStopping(), 'monitors "val_loss".*one of: episode_return.*approx_kl.*`validation_env`'),
        (callbacks.ReduceLROnPlateau("reward"), 'monitors "reward"'),
        (kerasrl.callbacks.StopAt("val_episode_return", 1), "Pass `validation_env`"),
        (kerasrl.callbacks.StopAt("score", 1), 'monitors "score"'),
        (callbacks.EarlyStopping("episode_length"), "cannot tell whether more"),
    ],
)
@pytest.mark.slow
def test_a_monitor_that_cannot_work_is_refused_before_training(callback, message):
    agent = small(kerasrl.PPO)
    with pytest.raises(ValueError, match=message):
        fit(agent, Random, callbacks=[callback])
    assert agent.steps == 0


def test_the_end_of_fit_removes_only_the_backup(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    best = callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True)
    backups = [callbacks.BackupAndRestore(folder, double_checkpoint=True) for folder in (tmp_path, tmp_path / "own")]
    agent = recording(kerasrl.A2C)
    fit(agent, Steady, 32, callbacks=[best, *backups])
    assert sorted(os.listdir(tmp_path)) == ["last.weights.h5", "notes.txt"] and backups[0].delete_checkpoint
    same = callbacks.ModelCheckpoint(tmp_path / "latest.weights.h5", save_weights_only=True)
    with pytest.raises(ValueError, match="backup's own file"):
        fit(agent, Steady, callbacks=[same, *backups])


@pytest.mark.parametrize(
    "make",
    [
        lambda more: kerasrl.callbacks.StopAt("steps", 32 + 16 * more),
        lambda more: kerasrl.callbacks.StopAt("val_episode_return", -2 - more, "min"),
        lambda more: callbacks.EarlyStopping("val_episode_return", patience=1 + more),
    ],
)
def test_a_run_that_was_stopped_resumes_only_for_a_further_goal(make, tmp_path):
    steps = []
    for more, scores in ((0, [-1, -2]), (0, [-3, -4]), (1, [-3, -4])):
        agent, backup = recording(kerasrl.A2C), callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        scored(agent, scores, backup, make(more), epochs=5)
        steps.append(agent.steps)
    assert steps == [32, 32, 48]


@pytest.mark.parametrize(
    ("monitor", "mode"),
    [("val_a_loss_rate", "min"), ("val_a_b_win_rate", "max"), ("red_critic_loss", "min"), ("val_win_rate", "max")],
)
def test_a_prefix_does_not_change_the_mode(monitor, mode):
    used = [kerasrl.callbacks.StopAt(monitor, 1), callbacks.EarlyStopping(monitor)]
    monitors.choose_modes(used, {})
    assert [callback.mode for callback in used] == [mode, mode]


@pytest.mark.parametrize(
    ("key", "callback", "message"),
    [
        ("profit_and_loss", callbacks.EarlyStopping("val_a_profit_and_loss"), "cannot tell whether more"),
        ("rival_win_rate", kerasrl.callbacks.StopAt("rival_win_rate", 1), "cannot tell whether more"),
        ("epoch", callbacks.CSVLogger("unused.csv"), 'has a "epoch" of its own'),
        ("learning_rate", callbacks.LearningRateScheduler(lambda epoch: 0.1), 'has a "learning_rate" of its own'),
        ("episode_returns", callbacks.Callback(), "no other log has"),
    ],
)
def test_an_info_key_is_not_taken_for_one_of_ours(key, callback, message):
    agent = recording(kerasrl.A2C)
    with pytest.raises(ValueError, match=message):
        fit(agent, Steady, info_keys=[key], validation_env={"a": Steady}, callbacks=[callback])
    assert agent.steps == 0


@pytest.mark.parametrize("eager", [False, True])
def test_a_log_of_train_step_cannot_hide_one_of_ours(eager):
    class Hiding(kerasrl.A2C):
        def train_step(self, data):
            return {"loss": keras.ops.zeros(()), "episode_return": keras.ops.ones(())}

    with pytest.raises(ValueError, match="Two logs would be `episode_return`"):
        fit(small(Hiding, compile_with={"run_eagerly": eager}), Steady)


@pytest.mark.parametrize(
    ("outcomes", "monitor", "value", "refused"),
    [
        ([(1, -1), (0, 0)], "val_episode_return", 0, True),
        ([(1, -1), (-1, 1)], "val_easy_reward_per_step", 0, True),
        ([(1, 0), (0, 1)], "episode_return", 0.5, True),
        ([(1, -1), (0, 0)], "val_red_episode_return", 0, False),
        ([(1, -1), (0, 0)], "val_versus_episode_return", 0, False),
        ([(1, -1), (0, 0), (1, 1)], "val_episode_return", 0, False),
        ([(-1, -3), (-1, -3)], "val_episode_return", -2, False),
    ],
)
def test_a_monitor_that_averages_winners_with_losers_is_refused(outcomes, monitor, value, refused):
    watch = ZeroSumWatch(["red"], has_opponent=False)
    watch.add([SimpleNamespace(total=(a + b) / 2, players={"a": a, "b": b}) for a, b in outcomes])
    with pytest.raises(ValueError, match="Versus") if refused else contextlib.nullcontext():
        watch.check([None, monitor], {monitor: value, "val_versus_win_rate": 0.5})


def test_a_callback_may_supply_the_monitored_log():
    supply = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(profit=-epoch))
    stop = callbacks.EarlyStopping("profit", mode="max", patience=1)
    assert fit(small(kerasrl.A2C), Random, epochs=4, callbacks=[supply, stop])["profit"] == [0, -1]


def test_acting_follows_weights_that_a_callback_sets():
    def prefer(batch, logs):
        agent.actor.layers[-1].bias.assign(np.float32([-99, 99] if batch % 2 else [99, -99]))

    agent = recording(kerasrl.A2C, observation_space=VECTOR, action_space=Random().action_space)
    fit(agent, Random, epochs=1, callbacks=[callbacks.LambdaCallback(on_train_batch_begin=prefer)])
    assert [data["action"].mean() for data in agent.seen] == [0, 1, 0, 1]


@pytest.mark.parametrize("source", ["environment", "callback", "ctrl-c"])
def test_an_interrupted_agent_saves_and_goes_on(source, tmp_path):
    class Failing(Counter):
        def step(self, action):
            if source == "environment" and self.state[0] == 12:
                raise KeyboardInterrupt
            return super().step(action)

    def fail(epoch, logs):
        if source == "callback":
            raise KeyboardInterrupt

    class Interrupted(kerasrl.DQN):
        def sample_batch(self):
            if source == "ctrl-c" and self.steps == 32 and not sent:
                sent.append(signal.raise_signal(signal.SIGINT))
            return super().sample_batch()

    agent, sent, handler = small(Interrupted), [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(agent, Failing, callbacks=[callbacks.LambdaCallback(on_epoch_end=fail)])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (agent.steps, len(agent.replay), agent.updates) == (32, 32, 4)
    agent.save_weights(tmp_path / "agent.weights.h5")
    assert fit(agent, Counter)["steps"] == [64, 96]


@pytest.mark.tensorflow
def test_without_steps_our_tensorboard_counts_epochs(tmp_path):
    agent = small(kerasrl.A2C, observation_space=VECTOR, action_space=Random().action_space)
    rows = {"observation": np.zeros((8, 3)), "action": np.zeros(8, int)}
    agent.imitate(rows, epochs=3, callbacks=[kerasrl.callbacks.TensorBoard(tmp_path)], verbose=0)
    assert [event.step for event in EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_loss")] == [
        0,
        1,
        2,
    ]
