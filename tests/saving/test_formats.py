"""LiteRT and ONNX models, in their own runtimes, against `act`."""

import sys

import gymnasium
import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl
from tests.agents.test_every_space import BOXES, CHOICES, NESTED, OBSERVATIONS, stack
from tests.agents.test_masks import Masked
from tests.toys import AGENTS, CONTINUOUS, VECTOR, Random, fit, small


def run_litert(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(path)).get_signature_runner("serving_default")(**inputs)


def run_onnx(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))


RUNTIMES = {"litert": run_litert, "onnx": run_onnx}


@pytest.mark.tensorflow
@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.slow
def test_every_agent_in_both_formats(cls, tmp_path):
    index = AGENTS.index(cls)
    observation_space = [NESTED, *OBSERVATIONS.values()][index % 5]
    env = Random(observation_space, (BOXES if cls in CONTINUOUS else CHOICES[::-1])[index % 3])
    agent = small(cls, normalize_observations=True)
    fit(agent, env, 32)
    observations = [env.reset(seed=seed)[0] for seed in range(7)]
    paths = keras.tree.flatten_with_path(stack(observations))
    inputs = {"_".join(map(str, ("observation", *path))): value for path, value in paths}
    for format, run in RUNTIMES.items():
        agent.export(tmp_path / format, format)
        served = run(tmp_path / format, inputs)["action"]
        np.testing.assert_allclose(served, [agent.act(o) for o in observations], rtol=1e-4, atol=1e-5)


@pytest.mark.tensorflow
def test_masks_and_recurrent_state(tmp_path):
    agent, rng = small(kerasrl.PPO, recurrent_units=3), np.random.default_rng(0)
    fit(agent, Masked, 16)
    inputs = {"observation": rng.random((3, 3), "f"), "action_mask": np.eye(3) < 1, "state": rng.random((3, 6), "f")}
    action, state = agent.predict(inputs["observation"], action_mask=inputs["action_mask"], state=inputs["state"])
    for format, run in RUNTIMES.items():
        agent.export(tmp_path / format, format)
        served = run(tmp_path / format, inputs)
        np.testing.assert_array_equal(served["action"], action)
        np.testing.assert_allclose(served["next_state"], state, atol=1e-5)


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("tf2onnx.convert", "onnx", lambda agent, path: agent.export(path, "onnx")),
        ("fsspec", "remote", lambda agent, path: agent.save("memory://agent.keras")),
        ("imageio.v2", "video", lambda agent, path: kerasrl.callbacks.RecordVideo("CartPole-v1", path)),
        ("matplotlib.pyplot", "plot", lambda agent, path: kerasrl.plot_history({})),
    ],
)
def test_a_missing_extra_gives_its_command(module, extra, use, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        use(kerasrl.PPO(observation_space=VECTOR, action_space=spaces.Discrete(2)), tmp_path / "out")


@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_mixed_precision_is_refused_with_the_way_round(format, tmp_path):
    actor = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="mixed_bfloat16")])
    agent = kerasrl.PPO(actor=actor, observation_space=VECTOR, action_space=spaces.Discrete(2))
    with pytest.raises(ValueError, match="again in float32"):
        agent.export(tmp_path / "policy", format)


def run_saved_model(path, inputs):
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return loaded.signatures["serving_default"](**{name: tf.constant(value) for name, value in inputs.items()})


@pytest.mark.parametrize(
    ("cls", "format"),
    [
        (kerasrl.DQN, "tf_saved_model"),
        pytest.param(kerasrl.PPO, "onnx", marks=pytest.mark.tensorflow),
        pytest.param(kerasrl.DQN, "litert", marks=pytest.mark.tensorflow),
    ],
)
@pytest.mark.slow
def test_further_outputs_of_a_recurrent_agent_with_nested_actions(cls, format, tmp_path):
    actions = spaces.Dict(what=spaces.Discrete(3), where=spaces.Discrete(2))
    env = gymnasium.wrappers.TransformAction(Random(), lambda action: int(action["where"]), actions)
    agent = small(cls, recurrent_units=4, normalize_rewards=True)
    fit(agent, env)
    agent.export(tmp_path / "policy", format, outputs=("action", "value", "probabilities"))
    observation, state = env.reset(seed=0)[0], np.zeros_like(agent.initial_state(1))
    run = RUNTIMES.get(format, run_saved_model)
    served = run(tmp_path / "policy", {"observation": observation[None], "state": state})
    assert served.keys() == {"action_what", "action_where", "value", "probabilities", "next_state"}
    np.testing.assert_allclose(served["value"], [agent.value(observation)], atol=1e-5)
    np.testing.assert_allclose(served["probabilities"], [agent.action_probabilities(observation)], atol=1e-5)
    assert int(served["action_what"][0]) == agent.act(observation)["what"]


def test_outputs_that_an_agent_lacks_are_refused(tmp_path):
    agent = small(kerasrl.SAC, observation_space=VECTOR, action_space=VECTOR)
    for outputs, message in (("probabilities", "Only discrete"), (["values"], "one of"), ([], "one of")):
        with pytest.raises(ValueError, match=message):
            agent.export(tmp_path / "policy", outputs=outputs)
    agent.export(tmp_path / "policy", outputs="value")
    assert run_saved_model(tmp_path / "policy", {"observation": np.zeros((2, 3), "float32")}).keys() == {"value"}


FORMATS = ["tf_saved_model", *(pytest.param(name, marks=pytest.mark.tensorflow) for name in RUNTIMES)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_an_export_refuses_what_act_does(format, tmp_path):
    seen = spaces.Dict(price=spaces.Box(-1, 1, (2,), np.float64), kind=spaces.Discrete(3, start=1))
    actions = spaces.Dict(mask=spaces.Discrete(2), other=spaces.Discrete(3), size=spaces.Box(-1, 1, (1,)))
    agent = small(
        kerasrl.A2C, observation_space=seen, action_space=actions, recurrent_units=2, normalize_observations=False
    )
    observation, mask = {"price": np.zeros(2), "kind": 3}, np.array([0, 1, 0, 0, 1], bool)
    agent.observe(observation, agent.act(observation, action_mask=mask), 0.0, observation, True, action_mask=mask)
    agent.export(tmp_path / "policy", format, outputs=("action", "value"))
    good = {"observation_price": np.zeros((2, 2)), "observation_kind": np.int64([1, 3])}
    good |= {"action_mask": np.stack([mask, mask]), "state": np.zeros((2, 4), "float32")}
    run = RUNTIMES.get(format, run_saved_model)
    served = run(tmp_path / "policy", good)
    assert list(served["action_mask_2" if format == "onnx" else "action_mask"]) == [1, 1]
    assert list(served["action_other"]) == [2, 2]
    faults = [("observation_price", value) for value in (np.nan, -np.inf, 1e300)]
    faults += [("observation_kind", value) for value in (0, 4, 2**32 + 1)] + [("state", np.nan), ("action_mask", False)]
    for name, value in faults:
        bad = good[name].copy()
        bad.flat[-1] = value
        with pytest.raises(Exception, match=f"`{name}`" if format == "tf_saved_model" else "out of .*bounds"):
            run(tmp_path / "policy", good | {name: bad})


@pytest.mark.parametrize("cls", [kerasrl.DQN, kerasrl.PPO])
def test_tensors_that_go_unchecked_never_break_a_mask(cls):
    agent = small(cls, observation_space=VECTOR, action_space=spaces.MultiDiscrete([2, 3]))
    agent.set_weights([weight * np.nan for weight in agent.get_weights()])
    masks = np.array([[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]], bool)
    np.testing.assert_array_equal(agent(np.full((2, 3), np.nan, "float32"), action_mask=masks), [[1, 2], [0, 1]])


@pytest.mark.tensorflow
def test_a_model_around_an_agent_exports(tmp_path):
    agent = small(kerasrl.PPO, observation_space=spaces.Tuple([VECTOR, VECTOR]), action_space=VECTOR)
    raw = keras.Input((3,), name="raw")
    keras.Model(raw, agent((keras.layers.Rescaling(0.5)(raw), raw))).export(tmp_path, verbose=False)
    rows = np.ones((1, 3), "float32")
    (served,) = run_saved_model(tmp_path, {"raw": rows}).values()
    np.testing.assert_allclose(served, agent.predict((rows / 2, rows)), atol=1e-6)
