"""`hf://user/name`, against a stand-in for the hub's client that keeps repositories in a folder."""

import inspect
import shutil
import types

import huggingface_hub
import keras
import pytest

import kerasrl
from tests.players.games import Guess
from tests.toys import Random, assert_same_weights, fit, small


@pytest.fixture
def hub(tmp_path, monkeypatch):
    real, download = huggingface_hub.HfApi, huggingface_hub.snapshot_download

    class Client:
        def __init__(self, **options):
            inspect.signature(real).bind(**options)

        def create_repo(self, repo_id, **options):
            inspect.signature(real.create_repo).bind(self, repo_id, **options)
            (tmp_path / repo_id).mkdir(parents=True, exist_ok=options["exist_ok"])
            return types.SimpleNamespace(repo_id=repo_id)

        def upload_folder(self, **options):
            inspect.signature(real.upload_folder).bind(self, **options)
            for stale in (tmp_path / options["repo_id"]).glob(options["delete_patterns"]):
                stale.unlink()
            shutil.copytree(options["folder_path"], tmp_path / options["repo_id"], dirs_exist_ok=True)

    def snapshot(**options):
        inspect.signature(download).bind(**options)
        return str(tmp_path / options["repo_id"])

    monkeypatch.setattr(huggingface_hub, "HfApi", Client)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return tmp_path


def test_an_agent_comes_back_whole_with_either_loader(hub):
    agent = small(kerasrl.DQN, normalize_observations=True)
    fit(agent, Random)
    agent.save("hf://someone/dqn-v1.2")
    card = huggingface_hub.ModelCard.load(hub / "someone/dqn-v1.2/README.md")
    assert card.data.library_name == "keras" and "Steps: 64" in card.text and "hf://someone/dqn-v1.2" in card.text
    fit(agent, Random)
    for load in (kerasrl.load_agent, keras.saving.load_model):
        loaded = load("hf://someone/dqn-v1.2")
        assert len(loaded.replay) == 64
        fit(loaded, Random)
        assert_same_weights(agent, loaded)

    with pytest.raises(FileExistsError):
        agent.save("hf://someone/dqn-v1.2", overwrite=False)
    light = small(kerasrl.DQN, replay=kerasrl.ReplayBuffer(persist=False))
    fit(light, Random)
    light.save("hf://someone/dqn-v1.2")
    assert len(kerasrl.load_agent("hf://someone/dqn-v1.2").replay) == 0


def test_a_team(hub):
    team = kerasrl.Team({"left": small(kerasrl.DQN), "right": "random"})
    team.compile()
    fit(team, Guess)
    team.save("hf://someone/team")
    loaded = kerasrl.load_agent("hf://someone/team")
    assert_same_weights(team, loaded)
    assert len(loaded.agents["left"].replay) == len(team.agents["left"].replay) > 0


def test_an_agent_that_cannot_be_saved_makes_no_repository(hub):
    with pytest.raises(ValueError, match="does not know its spaces"):
        kerasrl.PPO().save("hf://someone/empty")
    assert not any(hub.iterdir())
