import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl
from kerasrl.saving.input_names import input_names
from tests.saving.test_formats import RUNTIMES

NAMES = {
    "Adj Close": "observation_Adj_Close_2",
    "Adj_Close": "observation_Adj_Close",
    "P/E (ttm)": "observation_P_E__ttm_",
    "Volume": "observation_Volume",
    "volume": "observation_volume_2",
    "价": "observation__",
    "量": "observation___2",
}


def test_names():
    assert input_names(["a b", "a-c", "a_b_2", "a:b", "x", "x"]) == ["a_b", "a-c", "a_b_2", "a_b_3", "x", "x_2"]


def run_saved_model(path, inputs):
    return tf.saved_model.load(path).signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})


@pytest.mark.parametrize("format", ["tf_saved_model", *RUNTIMES])
def test_any_key_has_one_name_in_every_format(format, tmp_path):
    if format in RUNTIMES and keras.backend.backend() != "tensorflow":
        pytest.skip("Needs the TensorFlow backend.")
    box, rng = spaces.Box(-1, 1, (2,)), np.random.default_rng(0)
    agent = kerasrl.A2C(hidden_units=(8,), observation_space=spaces.Dict(dict.fromkeys(NAMES, box)), action_space=box)
    observations = {key: rng.random((3, 2), "f") for key in NAMES}
    agent.export(tmp_path / "policy", format)
    served = RUNTIMES.get(format, run_saved_model)(tmp_path / "policy", {NAMES[k]: v for k, v in observations.items()})
    np.testing.assert_allclose(served["action"], agent.predict(observations), atol=1e-6)
