import h5py
import numpy as np
import pytest

from tests.compat.parts import ddpg, dqn, linear


@pytest.mark.parametrize("name", ["dqn.h5f", "dqn.h5", "dqn.weights.h5", "dqn"])
def test_any_name_round_trips_into_the_model_and_its_target(name, tmp_path):
    dqn(linear([[7, 8]])).save_weights(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    agent = dqn()
    agent.load_weights(str(tmp_path / name))
    assert agent.compute_q_values([[1.0]]).tolist() == [7, 8]
    assert agent._learner.target_network.get_weights()[0].tolist() == [[7, 8]]


def test_ddpg_reads_both_networks(tmp_path):
    agent = ddpg()
    agent.save_weights(tmp_path / "ddpg.h5f")
    for model in (agent.actor, agent.critic):
        model.set_weights([0 * model.get_weights()[0]])
    agent.load_weights(tmp_path / "ddpg.h5f")
    assert agent.forward([1.0]).tolist() == [5]
    assert agent.critic.get_weights()[0].tolist() == [[2], [3]]


def test_keras_2_hdf5_loads(tmp_path):
    with h5py.File(tmp_path / "old.h5f", "w") as file:
        file.attrs.update(layer_names=[b"flatten_1", b"dense_1"], keras_version="2.3.0", backend="tensorflow")
        file.create_group("flatten_1").attrs["weight_names"] = []
        file.create_group("dense_1").attrs["weight_names"] = [b"dense_1/kernel:0"]
        file["dense_1/dense_1/kernel:0"] = np.array([[7, 8]], np.float32)
    agent = dqn()
    agent.load_weights(tmp_path / "old.h5f")
    assert agent.compute_q_values([[1.0]]).tolist() == [7, 8]


def test_a_tensorflow_checkpoint_is_refused_by_name(tmp_path):
    (tmp_path / "old.h5f.index").touch()
    with pytest.raises(ValueError, match="TensorFlow checkpoint"):
        dqn().load_weights(tmp_path / "old.h5f")


def test_a_file_is_replaced_only_with_consent(tmp_path, monkeypatch):
    agent, path = dqn(), tmp_path / "dqn.h5f"

    def replaces(answer, **options):
        path.write_text("precious")
        monkeypatch.setattr("builtins.input", lambda _: answer())
        agent.save_weights(path, **options)
        return h5py.is_hdf5(path)

    def nobody():
        raise EOFError

    assert not replaces(lambda: "n")
    assert replaces(lambda: "y")
    assert replaces(nobody, overwrite=True)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        replaces(nobody)
