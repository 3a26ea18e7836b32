import errno
import json
import os
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasrl
from kerasrl.saving import replay_file, state
from tests.toys import VECTOR, Random, assert_same_weights, fit, run_python, small


@pytest.fixture(scope="module")
def agent():
    agent = small(kerasrl.DQN, normalize_observations=True)
    fit(agent, Random)
    return agent


def write(agent, path):
    (agent.save if path.suffix == ".keras" else agent.save_weights)(path)
    return path


@pytest.mark.parametrize("name", ["agent.keras", "agent.weights.h5"])
def test_a_failed_write_keeps_the_old_file(agent, name, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = write(agent, tmp_path / name).read_bytes()
    monkeypatch.setattr(replay_file, "write_replay", full_disk)
    with pytest.raises(OSError, match="No space"):
        write(agent, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    assert os.listdir(tmp_path) == [name]
    with pytest.raises(FileNotFoundError, match=r"does not exist. Create it"):
        write(agent, tmp_path / "missing" / name)


@pytest.mark.parametrize("name", ["agent.keras", "agent.weights.h5"])
@pytest.mark.parametrize("fault", ["truncated", "newer", "foreign", "other shape", "other class"])
def test_a_bad_file_is_named_and_changes_nothing(agent, name, fault, tmp_path, monkeypatch):
    path, given = tmp_path / name, {"observation_space": VECTOR, "action_space": agent.action_space}
    with monkeypatch.context() as patch:
        if fault == "newer":
            patch.setattr(state, "FORMAT_VERSION", 99)
        others = {
            "foreign": lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]),
            "other shape": lambda: kerasrl.DQN(**given),
            "other class": lambda: kerasrl.PPO(**given),
        }
        write(others.get(fault, lambda: agent)(), path)
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-3000])
    message = {
        "truncated": "truncated",
        "newer": "version 99.*Upgrade",
        "foreign": "not saved by a kerasrl agent",
        "other shape": "weights of shapes",
        "other class": "holds a PPO",
    }[fault]
    before = agent.get_weights()
    with pytest.raises(ValueError, match=message):
        agent.load_weights(path)
    np.testing.assert_equal(agent.get_weights(), before)
    assert (agent.steps, len(agent.replay)) == (64, 64)
    if name == "agent.keras" and not fault.startswith("other"):
        with pytest.raises(ValueError, match=message):
            kerasrl.load_agent(path)


def test_a_damaged_replay_is_found_before_it_is_loaded(agent, tmp_path):
    path = write(agent, tmp_path / "agent.weights.h5")
    with h5py.File(path, "a") as file:
        file[replay_file.GROUP]["reward"][3] = 1e9
    with pytest.raises(ValueError, match="checksum"):
        agent.load_weights(path)
    assert agent.replay.get([3])["reward"][0] < 100


def test_files_hold_json_and_plain_arrays_only(agent, tmp_path):
    kinds = set()
    with zipfile.ZipFile(write(agent, tmp_path / "agent.keras")) as archive:
        assert sorted(archive.namelist()) == ["assets/replay.h5", "config.json", "metadata.json", "model.weights.h5"]
        assert json.loads(archive.read("config.json"))["config"]["format_version"] == 3
        for member in ("assets/replay.h5", "model.weights.h5"):
            with h5py.File(archive.extract(member, tmp_path)) as file:
                file.visititems(lambda _, item: kinds.add(item.dtype.kind) if hasattr(item, "dtype") else None)
    assert kinds <= set("fiub")


def test_a_folder_serves_and_trains_on(agent, tmp_path):
    folder = tmp_path / "models" / "1"
    agent.save(folder)
    served = tf.saved_model.load(folder).signatures["serving_default"](observation=tf.ones((1, 3)))
    loaded = kerasrl.load_agent(folder)
    assert served["action"][0] == agent.act(np.ones(3))
    assert_same_weights(agent, loaded)
    assert (loaded.steps, len(loaded.replay), int(loaded.optimizer.iterations)) == (64, 0, agent.updates)
    fit(loaded, Random)
    assert loaded.updates > agent.updates

    agent.save(f"{folder}/", include_data=True)
    loaded.load_weights(folder)
    assert (loaded.steps, len(loaded.replay)) == (64, 64)
    with pytest.raises(FileExistsError, match="holds a saved agent"):
        agent.export(folder)
    with pytest.raises(ValueError, match="a folder that `save` wrote"):
        kerasrl.load_agent(tmp_path / "models")
    with pytest.raises(ValueError, match=r"ends in \.keras"):
        agent.save(tmp_path / "agent.zip")
    with pytest.raises(ValueError, match="applies to a repository"):
        agent.save(tmp_path / "agent.keras", private=True)


def test_a_folder_keeps_the_users_files(agent, tmp_path):
    mine = [tmp_path / name for name in ("a.txt", "assets/b/c.txt", "assets.extra/warmup", "variables/notes.txt")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    agent.export(tmp_path)
    agent.save(tmp_path)
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert_same_weights(agent, kerasrl.load_agent(tmp_path))


SERVE = """
import json, sys
import numpy as np, tensorflow as tf
policy = tf.saved_model.load(sys.argv[1])
observation = tf.constant(np.load(sys.argv[2]))
actions = [policy.signatures[name](observation=observation)["action"] for name in ("serving_default", "sample")]
assert "kerasrl" not in sys.modules
print(json.dumps([action.numpy().tolist() for action in actions]))
"""


@pytest.mark.slow
def test_the_export_needs_neither_kerasrl_nor_keras(agent, tmp_path):
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    np.save(tmp_path / "observations.npy", observations)
    agent.export(tmp_path / "policy")
    # TensorFlow imports Keras by itself if it can, so the script makes that impossible.
    blocked = "import sys; sys.modules['keras'] = None\n" + SERVE
    runs = [json.loads(run_python(blocked, tmp_path / "policy", tmp_path / "observations.npy")) for _ in range(2)]
    assert runs[0][0] == [agent.act(observation) for observation in observations]
    assert runs[0][1] != runs[1][1]


@pytest.mark.tensorflow
def test_the_export_holds_the_policy_alone(agent, tmp_path):
    agent.export(tmp_path / "policy")
    assert len(tf.saved_model.load(tmp_path / "policy").policy_variables) == len(agent.network.weights) + 3


@pytest.fixture
def bucket(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    # With keys at hand and this flag, the client never asks a metadata service for any.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "k", "secret": "s"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    system = fsspec.filesystem("s3")
    system.mkdir("runs")
    yield system
    server.stop()


@pytest.mark.slow
def test_checkpoints_and_exports_by_url(bucket, tmp_path):
    def run(*extra):
        agent = small(kerasrl.DQN)
        savers = [keras.callbacks.BackupAndRestore("s3://runs/backup"), keras.callbacks.ModelCheckpoint(url)]
        return agent, fit(agent, Random, 96, epochs=3, callbacks=[*savers, *extra])

    url = "s3://runs/a/last.keras"
    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (epoch - 2)))
    agent, logs = run()
    assert logs["steps"] == [96]
    loaded = kerasrl.load_agent(url)
    assert_same_weights(agent, loaded)
    assert len(loaded.replay) == 96
    bucket.invalidate_cache()
    assert bucket.find("runs") == ["runs/a/last.keras"]

    agent.export("s3://runs/policy")
    bucket.get("runs/policy", str(tmp_path / "policy"), recursive=True)
    served = tf.saved_model.load(tmp_path / "policy").signatures["serving_default"](observation=tf.ones((1, 3)))
    assert served["action"][0] == agent.act(np.ones(3))
