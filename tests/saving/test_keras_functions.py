"""The functions of `keras.saving` lose nothing, though they pass by the agent's own methods."""

import pickle

import keras
import pytest

import kerasrl
from tests.games import Guess
from tests.toys import Random, assert_same_weights, fit, small


def make(in_team, seed):
    agent = small(kerasrl.DQN, seed=seed)
    model = kerasrl.Team({"left": agent, "right": "random"}) if in_team else agent
    if in_team:
        model.compile()
    model.evaluate(Guess if in_team else Random, 1, verbose=0)
    return model


def assert_whole(loaded, model):
    assert_same_weights(loaded, model)
    ours, theirs = (each.agents["left"] if isinstance(each, kerasrl.Team) else each for each in (loaded, model))
    assert (ours.steps, len(ours.replay)) == (theirs.steps, len(theirs.replay)) != (0, 0)


@pytest.mark.parametrize("in_team", [False, True])
def test_each_writer_with_each_reader(in_team, tmp_path):
    model = make(in_team, 0)
    fit(model, Guess if in_team else Random, 32)
    keras.saving.save_model(model, tmp_path / "a.keras")
    keras.saving.save_weights(model, tmp_path / "model.weights.h5")
    model.save(tmp_path / "b.keras")
    model.save_weights(tmp_path / "b.weights.h5")
    for path in tmp_path.iterdir():
        for load in (type(model).load_weights, keras.saving.load_weights):
            load(loaded := make(in_team, 1), path)
            assert_whole(loaded, model)
    for load in (keras.saving.load_model, kerasrl.load_agent):
        assert_whole(load(tmp_path / "a.keras"), model)
    assert_whole(pickle.loads(pickle.dumps(model)), model)
    keras.saving.save_model(model, tmp_path / "folder", zipped=False)
    assert_same_weights(keras.saving.load_model(tmp_path / "folder"), model)


def test_an_agent_among_a_models_layers(tmp_path):
    def wrapped(agent):
        raw = keras.Input((3,))
        return keras.Model(raw, agent(raw))

    agent, other = make(False, 0), make(False, 1)
    fit(agent, Random, 32)
    wrapped(agent).save(tmp_path / "a.keras")
    wrapped(agent).save_weights(tmp_path / "a.weights.h5")
    wrapped(other).load_weights(tmp_path / "a.weights.h5")
    for loaded in (keras.saving.load_model(tmp_path / "a.keras").layers[1], other):
        assert_whole(loaded, agent)
