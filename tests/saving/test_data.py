"""Which files hold the user's rows: the replay, and the demonstrations that are being rehearsed."""

import zipfile

import fsspec
import keras
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from gymnasium import spaces

import kerasrl
from tests.toys import VECTOR, Random, fit, small

SHOWN, LOGGED = np.random.default_rng(0).uniform(-1, 1, (2, 16, 3)).astype("float32")


@pytest.fixture(scope="module")
def agent():
    agent = small(kerasrl.DQN, observation_space=VECTOR, action_space=spaces.Discrete(2))
    agent.imitate({"observation": SHOWN, "action": np.arange(16) % 2}, 1, verbose=0)
    steps = {"action": np.zeros(16, int), "reward": np.ones(16), "terminated": np.ones(16, bool)}
    agent.replay.extend({"observation": LOGGED, "next_observation": LOGGED, **steps})
    return agent


def rows_in(folder):
    """Whether any file has a demonstrated row, and whether any has a logged one."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    for path in filter(zipfile.is_zipfile, paths):
        with zipfile.ZipFile(path) as archive:
            assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
    content = b"".join(path.read_bytes() for path in paths)
    return [rows[7].tobytes() in content for rows in (SHOWN, LOGGED)]


@pytest.mark.parametrize("in_team", [False, True])
@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
@pytest.mark.parametrize(
    ("persist", "include_data", "expected"),
    [(True, None, True), (True, False, False), (False, None, False), (False, True, True)],
)
def test_a_file(agent, in_team, name, persist, include_data, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(agent.replay, "persist", persist)
    model = kerasrl.Team({"a": agent}) if in_team else agent
    (model.save if name == "a.keras" else model.save_weights)(tmp_path / name, include_data=include_data)
    assert rows_in(tmp_path) == [expected] * 2


def test_a_folder_has_none_and_trains_on(agent, tmp_path):
    agent.save(tmp_path / "ours")
    keras.saving.save_model(agent, tmp_path / "keras", zipped=False)
    assert rows_in(tmp_path) == [False, False]
    loaded = kerasrl.load_agent(tmp_path / "ours")
    assert np.isfinite(fit(loaded, Random, 48, epochs=1)["loss"]).all() and loaded.updates > 0


def test_a_file_in_a_repository_has_none(agent, tmp_path, monkeypatch):
    class Hub(MemoryFileSystem):
        def put_file(self, source, target):
            with open(source, "rb") as file:
                (tmp_path / target.rpartition("/")[2]).write_bytes(file.read())

    Hub.protocol = "hf"
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url: (Hub(), url.removeprefix("hf:/")))
    agent.save("hf://someone/name/a.keras")
    agent.save_weights("hf://someone/name/a.weights.h5")
    assert len(list(tmp_path.iterdir())) == 2 and rows_in(tmp_path) == [False, False]
