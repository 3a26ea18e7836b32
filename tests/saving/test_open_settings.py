"""Files of agents whose defaults were others. Real ones take megabytes, so these are made with the same settings."""

import json

import h5py
import keras
import numpy as np
import pytest

import kerasrl
from kerasrl.saving import replay_file
from tests.toys import VECTOR, action_space_for, assert_same_weights, fit, random_for

PROBE = np.float32([0.1, -0.5, 0.9])
WIDE = {"hidden_units": (256, 256), "activation": "relu"}
CASES = {
    "DQN": (kerasrl.DQN, None, {**WIDE, "dueling": False}),
    "SAC": (kerasrl.SAC, None, WIDE),
    "SAC, fast": (kerasrl.SAC, "fast", {"hidden_units": (128, 128), "activation": "silu"}),
}


def new(cls, preset=None, built=True, **options):
    options |= {"observation_space": VECTOR, "action_space": action_space_for(cls)} if built else {}
    agent = cls.from_preset(preset, warmup_steps=8, **options) if preset else cls(warmup_steps=8, **options)
    agent.compile(jit_compile=False)
    return agent


def save_as_format_2(cls, settings, path):
    agent = new(cls, rollout_steps=16, **settings)
    agent.compile(keras.optimizers.Adam(1e-3))
    fit(agent, random_for(cls), 32)
    agent.save_weights(path)
    with h5py.File(path, "r+") as file:
        header = json.loads(file["vars"].pop("kerasrl")[()].tobytes())
        del header["shaping"]
        file["vars/kerasrl"] = np.frombuffer(json.dumps(header | {"format_version": 2}).encode(), np.uint8)
    return agent


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "DQN")) for name in CASES])
def test_the_same_call_opens_it_and_the_next_file_too(name, tmp_path):
    cls, preset, settings = CASES[name]
    saved = save_as_format_2(cls, settings, tmp_path / "old.weights.h5")
    for built in (False, True):
        agent = new(cls, preset, built)
        agent.load_weights(tmp_path / "old.weights.h5")
        assert agent.value(PROBE) == saved.value(PROBE)
        np.testing.assert_equal(*([v.numpy() for v in each.optimizer.variables] for each in (agent, saved)))
    fit(agent, random_for(cls), 128, epochs=1)
    assert agent.updates > saved.updates
    agent.save(tmp_path / "new.keras")
    (again := new(cls, preset)).load_weights(tmp_path / "new.keras")
    for each in (again, kerasrl.load_agent(tmp_path / "new.keras")):
        assert (each.value(PROBE), each.batch_size) == (agent.value(PROBE), agent.batch_size)


def test_a_choice_stands_and_a_failure_changes_nothing(tmp_path, monkeypatch):
    save_as_format_2(kerasrl.DQN, CASES["DQN"][2], path := tmp_path / "old.weights.h5")
    with pytest.raises(ValueError, match="weights of shapes"):
        new(kerasrl.DQN, dueling=True).load_weights(path)
    agent, twin = new(kerasrl.DQN, seed=0), new(kerasrl.DQN, seed=0)
    network, config = agent.network, agent.get_config()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(replay_file, "read_replay", lambda *_: (_ for _ in ()).throw(MemoryError()))
        agent.load_weights(path)
    assert agent.network is network and agent.get_config() == config
    for each in (agent, twin):
        fit(each, random_for(kerasrl.DQN), 128, epochs=1)
    assert_same_weights(agent, twin)
