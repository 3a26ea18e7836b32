import json
import shutil

import keras
import numpy as np
import pytest
from keras import callbacks

import kerasrl
from tests.toys import (
    AGENTS,
    OFF_POLICY,
    Random,
    Scores,
    Steady,
    assert_same_weights,
    fit,
    random_for,
    run_python,
    small,
)

RESUME = """
import sys, keras, numpy as np, kerasrl
from tests.toys import AGENTS, fit, random_for, small
from tests.saving.test_resume import make
for cls in AGENTS:
    path = f"{sys.argv[1]}/{cls.__name__}"
    if AGENTS.index(cls) % 2:
        agent = keras.saving.load_model(path + ".keras")
    else:
        agent = make(cls, seed=99)
        agent.load_weights(path + ".weights.h5")
    fit(agent, random_for(cls), num_envs=2)
    np.savez(path + ".npz", *agent.get_weights())
"""


def make(cls, seed=0):
    """An agent with every kind of state: normalisers, a replay that has wrapped, Dropout, a fractional debt."""
    options = {"normalize_observations": True, "normalize_rewards": True, "seed": seed}
    if cls in OFF_POLICY:
        encoder = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.3)])
        replay = kerasrl.PrioritizedReplayBuffer(50)
        options |= {"replay": replay, "n_step": 2, "updates_per_step": 0.3, "encoder": encoder}
    elif cls is kerasrl.PPO:
        options["recurrent_units"] = 4
    return small(cls, compile_with={"jit_compile": "auto" if cls is kerasrl.DQN else False}, **options)


@pytest.mark.long
def test_every_agent_resumes_bit_for_bit_in_a_new_process(tmp_path):
    agents = {cls: make(cls) for cls in AGENTS}
    for cls, agent in agents.items():
        fit(agent, random_for(cls), num_envs=4)
        agent.save(tmp_path / f"{cls.__name__}.keras")
        agent.save_weights(tmp_path / f"{cls.__name__}.weights.h5")
        fit(agent, random_for(cls), num_envs=2)
    run_python(RESUME, tmp_path)
    for cls, agent in agents.items():
        np.testing.assert_equal(list(np.load(tmp_path / f"{cls.__name__}.npz").values()), agent.get_weights(), str(cls))


def test_a_loaded_sac_updates_like_the_original(tmp_path):
    agent = small(kerasrl.SAC)
    fit(agent, random_for(kerasrl.SAC))
    agent.save(tmp_path / "agent.keras")
    loaded, before = keras.saving.load_model(tmp_path / "agent.keras"), float(agent.log_entropy_weight)
    data = keras.tree.map_structure(keras.ops.convert_to_tensor, agent.replay.sample(16))
    for each in (agent, loaded):
        each.train_step(data)
    assert_same_weights(agent, loaded)
    assert float(loaded.log_entropy_weight) != before


def test_load_weights_before_any_fit_or_compile(tmp_path):
    agent = small(kerasrl.DQN, keras.optimizers.RMSprop(0.02))
    fit(agent, Random)
    agent.epsilon = 0.3
    agent.save_weights(tmp_path / "agent.weights.h5")
    whole, bare = kerasrl.DQN(hidden_units=(16,)), small(kerasrl.DQN, "adam")
    whole.load_weights(tmp_path / "agent.weights.h5")
    assert (whole.steps, len(whole.replay), whole.epsilon, int(whole.optimizer.iterations)) == (64, 64, 0.3, 12)
    with pytest.raises(ValueError, match=r"RMSprop.*Adam.*training_state=False"):
        bare.load_weights(tmp_path / "agent.weights.h5")
    bare.load_weights(tmp_path / "agent.weights.h5", training_state=False)
    assert (bare.steps, len(bare.replay), int(bare.optimizer.iterations)) == (0, 0, 0)
    assert_same_weights(agent, bare)


def test_a_replay_that_is_not_saved_fills_again_without_random_actions(tmp_path):
    agent = small(kerasrl.DQN, replay=kerasrl.ReplayBuffer(100, persist=False), warmup_steps=32, epsilon=0.0)
    fit(agent, Steady())
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    fit(loaded, Steady(), 32)
    assert loaded.updates == agent.updates
    assert set(loaded.replay.get(np.arange(32))["action"]) == {agent.act([1.0])}


class Killed(BaseException):
    pass


def run_script(folder, scores, kill_after=None):
    """The same script each time. The kill comes after the best file is written, and before the backup."""

    def kill(epoch, logs):
        weights[epoch] = agent.get_weights()
        if epoch == kill_after:
            raise Killed

    agent, weights = small(kerasrl.DQN), {}
    used = [
        callbacks.BackupAndRestore(folder / "backup"),
        callbacks.ModelCheckpoint(folder / "best.keras", "val_episode_return", save_best_only=True),
        callbacks.EarlyStopping("val_episode_return", patience=9, restore_best_weights=True),
        callbacks.LambdaCallback(on_epoch_end=kill),
    ]
    options = {"validation_env": Scores(scores), "validation_episodes": 1, "callbacks": used, "verbose": 0}
    return agent, agent.fit(Steady(), 160, epochs=5, **options)


@pytest.mark.parametrize("epoch_file", ["whole", "empty", "behind"])
def test_backup_and_restore_after_the_peak(epoch_file, tmp_path):
    with pytest.raises(Killed):
        run_script(tmp_path, [1, 9, 2, 3], kill_after=3)
    if epoch_file != "whole":
        text = "" if epoch_file == "empty" else json.dumps({"epoch": 2, "batch": 0})
        (tmp_path / "backup" / "training_metadata.json").write_text(text)
    agent, history = run_script(tmp_path, [4, 5])
    assert (history.epoch, agent.steps, len(agent.replay), agent.updates) == ([3, 4], 160, 160, 36)
    best = keras.saving.load_model(tmp_path / "best.keras")
    assert best.steps == 64
    assert_same_weights(agent, best)
    assert not (tmp_path / "backup").exists()
    assert len(agent.fit(Steady(), 32, epochs=2, verbose=0).epoch) == 2


def test_a_kill_between_the_best_file_and_the_backup(tmp_path):
    with pytest.raises(Killed):
        run_script(tmp_path, [1, 9], kill_after=1)
    kept = shutil.copy(tmp_path / "best.keras", tmp_path / "kept.keras")
    assert run_script(tmp_path, [5, 6, 7, 8])[1].epoch == [1, 2, 3, 4]
    assert (tmp_path / "best.keras").read_bytes() == kept.read_bytes()


def test_a_kept_backup_goes_on_with_a_larger_budget(tmp_path):
    def script(steps):
        agent = small(kerasrl.A2C)
        backup = callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        return agent.fit(Random, steps, epochs=4, callbacks=[backup], verbose=0)

    assert script(64).epoch == [0, 1, 2, 3]
    longer = script(128)
    assert (longer.epoch, longer.history["steps"]) == ([4, 5], [96, 128])
    assert script(128).epoch == []


def test_weights_keep_an_assigned_noise_scale(tmp_path):
    agent, fresh = small(kerasrl.DDPG), small(kerasrl.DDPG)
    fit(agent, random_for(kerasrl.DDPG), 16)
    agent.noise.stddev = 0.5
    agent.save_weights(tmp_path / "a.weights.h5")
    fresh.load_weights(tmp_path / "a.weights.h5")
    assert fresh.noise.stddev == 0.5


def with_encoder(trainable):
    encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])
    encoder.trainable = trainable
    return small(kerasrl.A2C, encoder=encoder)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("load", [kerasrl.Agent.load_weights, keras.saving.load_weights])
def test_loading_weights_leaves_what_the_user_froze_or_thawed(load, trainable, tmp_path):
    saved, agent = with_encoder(not trainable), with_encoder(trainable)
    fit(saved, Random, 16, epochs=1)
    saved.save_weights(tmp_path / "model.weights.h5")
    agent.evaluate(Random, 1, verbose=0)
    load(agent, tmp_path / "model.weights.h5")
    assert int(agent.optimizer.iterations) == int(saved.optimizer.iterations) > 0
    assert_same_weights(saved, agent)
    fit(agent, Random, 16, epochs=1)
    assert (agent.encoder.get_weights()[0] != saved.encoder.get_weights()[0]).any() == trainable


def test_a_backup_goes_on_with_what_its_run_had_thawed(tmp_path):
    first, second = with_encoder(False), with_encoder(False)
    thaw = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: setattr(first.encoder, "trainable", True))
    for agent, others in ((first, [thaw]), (second, [])):
        backup = callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        fit(agent, Random, 16, epochs=1, callbacks=[backup, *others])
    assert second.encoder.trainable


def test_a_load_that_fails_at_its_last_step_changes_nothing(tmp_path, monkeypatch):
    def describe():
        slots = [variable.numpy() for variable in agent.optimizer.variables]
        return [agent.get_weights(), slots, [w.trainable for w in agent.weights], agent.steps, agent.gamma]

    saved, agent, bare = with_encoder(False), with_encoder(True), kerasrl.A2C(encoder=with_encoder(True).encoder)
    bare.hidden_units, saved.gamma = (16,), 0.5
    fit(saved, Random, 16, epochs=1)
    fit(agent, Random, 32, epochs=1)
    bare.evaluate(Random, 1, verbose=0)
    saved.save(tmp_path / "a.keras")
    before = describe()
    monkeypatch.setattr(kerasrl.Agent, "_load_replay", lambda *_: 1 / 0)
    for each in (agent, bare):
        with pytest.raises(ZeroDivisionError):
            each.load_weights(tmp_path / "a.keras")
    np.testing.assert_equal(describe(), before)
    assert (bare.compiled, bare.optimizer, bare.steps, bare.gamma) == (False, None, 0, 0.99)
