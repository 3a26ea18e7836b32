"""From a table to a policy, an estimate and an export, on tasks whose answers are known."""

import json
import zipfile

import gymnasium
import keras
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import kerasrl
from kerasrl import Dataset
from tests.toys import CONTINUOUS, JIT_COMPILE, assert_same_weights, fit, small

ROLES = {"observation": ["Town name", "income", "step"], "action": "offer", "reward": "margin", "propensity": "p"}
ROLES |= {"episode": "customer", "time": "step", "terminated": True}
ROWS = pd.DataFrame({"Town name": ["Ayr", "Bath", None, "Crewe"], "income": [5e4, np.nan, 4e4, 4e4], "step": 1})


def shop(customers=600, seed=0):
    """Two random offers each. First "wait" costs 100. Then "sell" earns 300 in Ayr, and costs 100 elsewhere."""
    rng, tables = np.random.default_rng(seed), []
    town, offers = rng.choice(["Ayr", "Bath", ""], customers), rng.choice(["sell", "wait"], (2, customers))
    margins = -100.0 * (offers[0] == "wait"), (offers[1] == "sell") * np.where(town == "Ayr", 300, -100)
    income = np.where(rng.random(customers) < 0.2, np.nan, rng.normal(4e4, 1e4, customers))
    for step in (0, 1):
        columns = {"customer": np.arange(customers), "Town name": town, "income": income, "step": step, "p": 0.5}
        tables.append(
            pd.DataFrame(columns | {"offer": offers[step], "margin": margins[step] + rng.normal(0, 10, customers)})
        )
    return pd.concat(tables)


def logs_of(table):
    return Dataset.from_table(table, **ROLES)


@pytest.fixture(scope="module")
def trained():
    agent = kerasrl.IQL(seed=0, hidden_units=(32,), batch_size=128, target_update_rate=0.05)
    agent.compile(jit_compile=JIT_COMPILE)
    return agent, fit(agent, logs_of(shop()), 800, validation_split=0.3)


def test_raw_rows_give_the_tables_labels_and_an_unseen_label_is_missing(trained, tmp_path):
    agent, _ = trained
    agent.save(tmp_path / "agent.keras")
    for each in (agent, kerasrl.load_agent(tmp_path / "agent.keras")):
        assert each.predict(ROWS).tolist() == ["sell", "wait", "wait", "wait"]
        assert each.value(ROWS.iloc[2]) == each.value(dict(ROWS.iloc[3]))
        assert {each.act(ROWS.iloc[0], deterministic=False) for _ in range(100)} == {"sell"}
        assert each.predict(ROWS.to_dict("records")).tolist() == each.predict(ROWS.to_dict("list")).tolist()
        assert len(each.replay) == 0
    with pytest.raises(ValueError, match='no column named "income"'):
        agent.predict(ROWS.drop(columns="income"))


def test_the_estimate_holds_the_known_gain(trained):
    agent, logs = trained
    found = agent.evaluate(logs_of(shop(2000, seed=1)), verbose=0)
    # The logs earn -50 + (300 - 100 - 100) / 6, and the best policy 300 / 3.
    assert found["episode_return_low"] < 100 < found["episode_return_high"] < 125
    assert 100 < found["gain_low"] < 133.3 < found["gain_high"] and found["coverage"] > 0.95
    assert logs["val_gain_low"][-1] > 0 and {f"val_{key}" for key in found} <= logs.keys()
    with pytest.warns(UserWarning, match="no propensities"):
        guessed = agent.evaluate(Dataset.from_table(shop(2000, 1), **ROLES | {"propensity": None}), verbose=0)
    assert guessed["gain"] == pytest.approx(found["gain"], abs=5)


def test_logs_that_never_tried_its_actions_are_refused(trained):
    table = shop(seed=1)
    table = table.assign(offer=np.where(trained[0].predict(table) == "sell", "wait", "sell"), p=1.0)
    with pytest.raises(ValueError, match="The logs support only"):
        trained[0].evaluate(logs_of(table), verbose=0)


def test_a_saved_model_takes_raw_columns_and_gives_true_propensities(trained, tmp_path):
    import tensorflow as tf

    inputs = {"Town_name": ["Ayr ", "Bath", "", "Crewe"], "income": np.float32(ROWS.income), "step": np.ones(4, "f")}
    trained[0].export(tmp_path / "plain")
    serve = tf.saved_model.load(tmp_path / "plain").signatures["serving_default"]
    assert (
        serve(**{k: tf.constant(v) for k, v in inputs.items()})["action"].numpy().tolist() == [b"sell"] + [b"wait"] * 3
    )
    trained[0].export(tmp_path / "exploring", explore=0.4)
    serve = tf.saved_model.load(tmp_path / "exploring").signatures["serving_default"]
    served = serve(**{key: tf.repeat(tf.constant(values[:1]), 20_000) for key, values in inputs.items()})
    sells = served["action"].numpy() == b"sell"
    assert sells.mean() == pytest.approx(0.8, abs=0.02)
    np.testing.assert_allclose(served["propensity"], np.where(sells, 0.8, 0.2), rtol=1e-5)


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_the_other_formats_take_codes_and_carry_the_vocabulary(format, trained, tmp_path):
    trained[0].export(path := tmp_path / f"policy.{format}", format)
    inputs = {"Town_name": np.float32([0, 1, np.nan, -1]), "income": np.float32(ROWS.income), "step": np.ones(4, "f")}
    if format == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        vocabulary, action = (
            session.get_modelmeta().custom_metadata_map["vocabulary"],
            session.run(["action"], inputs)[0],
        )
    else:
        runner = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path)).get_signature_runner()
        vocabulary, action = zipfile.ZipFile(path).read("vocabulary.json"), runner(**inputs)["action"]
    assert json.loads(vocabulary) == {"inputs": {"Town_name": ["Ayr", "Bath"]}, "action": ["sell", "wait"]}
    assert action.tolist() == [0, 1, 1, 1]


def test_shuffled_rows_and_a_restart_change_nothing(tmp_path):
    def run(table, dies_in=None):
        def die(epoch, _):
            if epoch == dies_in:
                raise OSError("killed")

        agent, backup = small(kerasrl.IQL), keras.callbacks.BackupAndRestore(tmp_path)
        fit(agent, logs_of(table), callbacks=[backup, keras.callbacks.LambdaCallback(on_epoch_begin=die)])
        return agent

    whole = run(shop(50))
    with pytest.raises(OSError, match="killed"):
        run(shop(50), dies_in=1)
    assert_same_weights(whole, run(shop(50).sample(frac=1, random_state=0)))


def test_no_file_holds_a_row_even_in_the_middle_of_fit(tmp_path):
    table, path = (
        shop(50).assign(income=lambda t: t.income.mask(t.customer == 7, 123456.789)),
        tmp_path / "a.weights.h5",
    )
    fit(small(kerasrl.DQN), logs_of(table), callbacks=[keras.callbacks.ModelCheckpoint(path, save_weights_only=True)])
    assert np.float32(123456.789).tobytes() not in path.read_bytes()


class Shop(gymnasium.Env):
    def __init__(self, agent):
        self.observation_space, self.action_space = agent.observation_space, agent.action_space

    def reset(self, *, seed=None, options=None):
        return dict(ROWS.iloc[0]), {}

    def step(self, action):
        return dict(ROWS.iloc[1]), {"sell": 1.0, "wait": 0.0}[action], True, False, {}


def test_it_goes_on_in_an_environment_and_on_logs_with_other_labels():
    agent = small(kerasrl.DQN)
    fit(agent, logs_of(shop(50)))
    assert agent.is_offline and agent.epsilon == pytest.approx(0.05)
    assert np.isfinite(fit(agent, Shop(agent))["loss"][-1]) and not agent.is_offline and len(agent.replay) == 64
    assert np.isfinite(fit(agent, logs_of(shop(50).replace("Ayr", "Alton")))["loss"]).all()
    boxed = Shop(agent)
    boxed.observation_space = spaces.Box(0, 1, (3,))
    with pytest.raises(ValueError, match="Give it the agent's `observation_space`"):
        fit(agent, boxed)
    with pytest.raises(ValueError, match=r"use `kerasrl\.IQL"):
        fit(small(kerasrl.PPO), logs_of(shop(50)))


@pytest.mark.parametrize("cls", [kerasrl.IQL, kerasrl.DQN])
def test_an_action_that_was_never_tried_or_is_masked_is_not_taken(cls):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=600), "a": rng.integers(2, size=600), "all": True})
    table = table.assign(r=table.a - 2.0, second=(table.a == 1) | (table.x > 0))
    roles = {"observation": "x", "action": "a", "reward": "r", "action_mask": ["all", "second", "all"]}
    agent = small(cls, keras.optimizers.Adam(0.01), batch_size=64, target_update_period=1, target_update_rate=0.1)
    fit(agent, Dataset.from_table(table, **roles, action_space=[0, 1, 2]), 400)
    assert (agent.predict(table, action_mask=np.ones((600, 3)))[table.x > 0] == 1).all()
    assert not agent.predict(table, action_mask=np.tile([1, 0, 1], (600, 1))).any()


@pytest.mark.parametrize("cls", [kerasrl.IQL, *CONTINUOUS])
def test_a_quantity_moves_towards_the_better_ones_and_stays_among_the_logged(cls, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000), "price": rng.normal(40, 3, 2000)})
    logs = Dataset.from_table(
        table.assign(r=table.price), observation="x", action="price", reward="r", action_space=spaces.Box(0, 100, ())
    )
    agent = small(cls, keras.optimizers.Adam(0.003), batch_size=128, target_update_rate=0.1)
    fit(agent, logs, 700)
    assert 40.4 < agent.predict(table).mean() < 50


def test_the_density_of_an_explored_quantity_is_true(tmp_path):
    import tensorflow as tf

    agent = small(
        kerasrl.IQL,
        observation_space=spaces.Box(0, 1, (1,)),
        action_space=spaces.Box(np.float32([0, -1]), np.float32([100, 1])),
    )
    agent.export(tmp_path / "policy", explore=0.5)
    served = tf.saved_model.load(tmp_path / "policy").signatures["serving_default"](observation=tf.zeros((20_000, 1)))
    assert np.mean(1 / served["propensity"]) == pytest.approx(200, rel=0.02)
    assert np.mean((served["action"].numpy()[:, 0] < 10) / served["propensity"].numpy()) == pytest.approx(20, rel=0.1)


@pytest.mark.filterwarnings("ignore:These logs have no propensities")
@pytest.mark.parametrize("options", [{}, {"recurrent_units": 2}])
def test_an_agent_from_a_simulator_is_judged_on_what_collect_gave(options):
    class Tolls(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return 0, {}

        def step(self, action):
            self.t += 1
            return self.t, action * self.t, self.t == 3, False, {}

    logs = Dataset(small(kerasrl.A2C).collect(Tolls, 400, deterministic=False, seed=0))
    agent = small(kerasrl.PPO, seed=1, **options)
    truth = agent.evaluate(Tolls, 1, verbose=0)["episode_return"]
    assert agent.evaluate(logs, verbose=0)["episode_return"] == pytest.approx(truth, abs=0.1)


def test_logs_are_learned_from_one_step_at_a_time_unless_asked(tmp_path):
    for options, expected in (({}, 1), ({"n_step": 3}, 3)):
        agent = small(kerasrl.DQN, **options)
        agent.evaluate(logs_of(shop(200)), verbose=0)
        agent.save(tmp_path / "agent.keras")
        fit(agent := kerasrl.load_agent(tmp_path / "agent.keras"), logs_of(shop(50)), 4)
        assert (agent.n_step, agent._memory.horizon().n_step) == (3, expected)
