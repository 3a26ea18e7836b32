"""`hf://user/name`, against a stand-in for the hub's client that keeps repositories in a folder."""

import inspect
import shutil
import types
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import pytest

import kerasrl
from tests.games import Guess
from tests.toys import VECTOR, Random, assert_same_weights, fit, small


@pytest.fixture
def hub(tmp_path, monkeypatch):
    real, download = huggingface_hub.HfApi, huggingface_hub.snapshot_download
    hub = types.SimpleNamespace(root=tmp_path, private={}, is_down=False)

    def as_in_the_client(method):
        def checked(self, *args, **options):
            inspect.signature(getattr(real, method.__name__)).bind(self, *args, **options)
            return method(self, *args, **options)

        return checked

    class Client:
        def __init__(self, **options):
            inspect.signature(real).bind(**options)

        @as_in_the_client
        def create_repo(self, repo_id, private=False, exist_ok=False):
            (tmp_path / repo_id).mkdir(parents=True, exist_ok=exist_ok)
            hub.private.setdefault(repo_id, private)
            return types.SimpleNamespace(repo_id=repo_id)

        @as_in_the_client
        def repo_exists(self, repo_id):
            return repo_id in hub.private

        @as_in_the_client
        def repo_info(self, repo_id):
            return types.SimpleNamespace(private=hub.private[repo_id])

        @as_in_the_client
        def file_exists(self, repo_id, filename):
            return (tmp_path / repo_id / filename).exists()

        @as_in_the_client
        def upload_folder(self, *, repo_id, folder_path, delete_patterns, commit_message):
            for stale in (tmp_path / repo_id).glob(delete_patterns):
                stale.unlink()
            shutil.copytree(folder_path, tmp_path / repo_id, dirs_exist_ok=True)

    def snapshot(**options):
        """As the client does, it answers from its cache when it cannot reach the hub."""
        inspect.signature(download).bind(**options)
        cached = Path(options.get("cache_dir", tmp_path / "cache"), options["repo_id"])
        if not hub.is_down:
            shutil.copytree(tmp_path / options["repo_id"], cached, dirs_exist_ok=True)
        if not cached.exists():
            raise ConnectionError
        return str(cached)

    monkeypatch.setattr(huggingface_hub, "HfApi", Client)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return hub


@pytest.fixture
def agent():
    return small(kerasrl.A2C, observation_space=VECTOR, action_space=Random().action_space)


def test_an_agent_comes_back_whole_with_either_loader(hub):
    agent = small(kerasrl.DQN)
    fit(agent, Random)
    agent.save("hf://someone/dqn-v1.2", include_data=True)
    card = huggingface_hub.ModelCard.load(hub.root / "someone/dqn-v1.2/README.md")
    assert card.data.library_name == "keras" and "Steps: 64" in card.text and "hf://someone/dqn-v1.2" in card.text
    fit(agent, Random)
    for load in (kerasrl.load_agent, keras.saving.load_model):
        loaded = load("hf://someone/dqn-v1.2")
        assert len(loaded.replay) == 64
        fit(loaded, Random)
        assert_same_weights(agent, loaded)

    with pytest.raises(FileExistsError):
        agent.save("hf://someone/dqn-v1.2", overwrite=False)
    agent.save("hf://someone/dqn-v1.2")
    assert not (hub.root / "someone/dqn-v1.2/assets/replay.h5").exists()
    assert len(kerasrl.load_agent("hf://someone/dqn-v1.2").replay) == 0
    assert "Steps: 128" in (hub.root / "someone/dqn-v1.2/README.md").read_text()


def test_a_team(hub):
    team = kerasrl.Team({"left": small(kerasrl.DQN), "right": "random"})
    team.compile()
    fit(team, Guess)
    for options, rows in (({}, 0), ({"include_data": True}, len(team.agents["left"].replay))):
        team.save("hf://someone/team", **options)
        loaded = kerasrl.load_agent("hf://someone/team")
        assert_same_weights(team, loaded)
        assert len(loaded.agents["left"].replay) == rows


def test_a_repository_is_private_unless_asked(hub, agent):
    agent.save("hf://someone/a")
    agent.save("hf://someone/b", private=False)
    agent.save("hf://someone/b")
    assert hub.private == {"someone/a": True, "someone/b": False}
    with pytest.raises(ValueError, match="exists and is public"):
        agent.save("hf://someone/b", private=True)


def test_what_the_owner_wrote_stays(hub, agent):
    agent.save("hf://someone/a")
    card, asset = hub.root / "someone/a/README.md", hub.root / "someone/a/assets/my_replay.h5"
    card.write_text(text := card.read_text().replace("tags:", "license: mit\ntags:"))
    asset.parent.mkdir(exist_ok=True)
    asset.write_text("mine")
    agent.save("hf://someone/a")
    assert (card.read_text(), asset.read_text()) == (text, "mine")


def test_weights_that_are_not_finite_replace_nothing(hub, agent):
    agent.save("hf://someone/a")
    good = agent.get_weights()
    agent.set_weights([weight * np.nan for weight in good])
    with pytest.raises(FloatingPointError):
        agent.save("hf://someone/a")
    agent.load_weights("hf://someone/a")
    np.testing.assert_equal(agent.get_weights(), good)


def test_a_hub_that_is_down_never_gives_an_older_agent(hub, agent):
    agent.save("hf://someone/a")
    kerasrl.load_agent("hf://someone/a")
    hub.is_down = True
    with pytest.raises(ConnectionError):
        kerasrl.load_agent("hf://someone/a")


def test_an_agent_that_cannot_be_saved_makes_no_repository(hub):
    with pytest.raises(ValueError, match="does not know its spaces"):
        kerasrl.PPO().save("hf://someone/empty")
    assert not hub.private
