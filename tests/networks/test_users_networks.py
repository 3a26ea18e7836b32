import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import Input, Model, Sequential, layers
from keras.optimizers import SGD, Adam

import kerasrl
from tests.toys import VECTOR, Bandit, Random, Steady, assert_same_weights, fit, random_for, small

TWO = spaces.Discrete(2)


@keras.saving.register_keras_serializable("tests")
class Subclassed(Model):
    def __init__(self, width, activation=None, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.out = layers.Dense(8, "relu"), layers.Dense(width)
        self.activation = keras.activations.get(activation)

    def get_config(self):
        return {"width": self.out.units}

    def call(self, inputs):
        inputs = keras.ops.concatenate(inputs, axis=1) if isinstance(inputs, list) else inputs
        return self.activation(self.out(self.hidden(inputs)))


def functional(width, activation=None, size=3):
    observation = Input((size,))
    return Model(observation, layers.Dense(width, activation)(layers.Dense(8, "relu")(observation)))


def two_inputs(first, second, names=(None, None)):
    inputs = [Input((first,), name=names[0]), Input((second,), name=names[1])]
    return Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: functional(2, "softmax", 1),
        lambda: Sequential([layers.Dense(2), layers.Softmax()]),
        lambda: Sequential([Input((1,)), layers.Dense(4), Sequential([layers.Dense(2, "softmax")])]),
        lambda: Subclassed(2, "softmax"),
    ],
)
@pytest.mark.slow
def test_a_softmax_actor_is_read_as_probabilities(make):
    agent = small(kerasrl.A2C, Adam(0.05), actor=make())
    fit(agent, Bandit(TWO, lambda action: action), 2000)
    assert agent.action_probabilities([1.0])[1] > 0.99


@pytest.mark.parametrize(
    ("cls", "networks", "message"),
    [
        (kerasrl.DQN, lambda: {"network": Sequential([Input((1, 3)), layers.Flatten(), layers.Dense(2)])},
         r"shape \(3,\). Received: \(1, 3\). Observations have no window axis. Use `keras.Input\(\(3,\)\)`"),
        (kerasrl.DQN, lambda: {"network": functional(5)}, r"shape \(2,\).*Received: \(5,\).*Dense\(2\)"),
        (kerasrl.DQN, lambda: {"network": functional(2, "softmax")}, "ends in a softmax. Remove"),
        (kerasrl.DQN, lambda: {"network": functional(2), "quantiles": 5}, "`quantiles`.*as `encoder` instead"),
        (kerasrl.PPO, lambda: {"critic": functional(2)}, r"`critic` to return a value"),
        (kerasrl.PPO, lambda: {"network": functional(2)}, "two outputs"),
        (kerasrl.PPO, lambda: {"actor": functional(2), "recurrent_units": 4}, "`recurrent_units`"),
        (kerasrl.PPO, lambda: {"encoder": Sequential([layers.Conv2D(4, 3)])}, "`encoder` failed on a batch of two"),
        (kerasrl.SAC, lambda: {"actor": functional(1)}, r"\[mean, log_std\]"),
        (kerasrl.TD3, lambda: {"critic": functional(1)}, r"\[observation, action\]"),
        (kerasrl.TD3, lambda: {"actor": functional(1, "relu")}, "like relu"),
    ],
)  # fmt: skip
def test_wrong_networks_are_refused_before_training(cls, networks, message):
    with pytest.raises(ValueError, match=message):
        fit(small(cls, **networks()), random_for(cls))


@pytest.mark.parametrize(
    ("sizes", "names"), [((10, 10), ("action_input", "observation_input")), ((10, 10), ("u", "state")), ((10, 4), None)]
)
def test_critic_inputs_are_matched_by_name_and_then_by_shape(sizes, names):
    critic = two_inputs(*sizes, names or (None, None))
    critic.set_weights([np.float32([1] * sizes[0] + [100] * sizes[1])[:, None], np.zeros(1)])
    given = {"observation_space": spaces.Box(-1, 1, sizes[1:]), "action_space": spaces.Box(-1, 1, (10,))}
    agent = kerasrl.DDPG(critic=critic, **given)
    observation = np.ones(sizes[1])
    assert agent.value(observation) == pytest.approx(100 * sizes[1] + agent.act(observation).sum())


@pytest.mark.parametrize(
    "last", ["tanh", "sigmoid", "softmax", None, lambda x: 2 * keras.ops.tanh(x)], ids=lambda f: str(f)[:9]
)
def test_any_actor_range_reaches_the_whole_box(last):
    actor = Sequential([Input((3,)), layers.Dense(2), layers.Lambda(keras.activations.get(last))])
    space = spaces.Box(np.float32([-1, 0]), np.float32([3, 1000]))
    agent = kerasrl.DDPG(actor=actor, observation_space=VECTOR, action_space=space)
    for bias, corner in (([50, -50], [3, 0]), ([-50, 50], [-1, 1000]), ([0, 0], [1, 500])):
        actor.set_weights([np.zeros((3, 2)), np.float32(bias)])
        assert agent.act(np.zeros(3)) == pytest.approx(corner, abs=1e-3)


def test_batch_normalization_reaches_the_target_and_acting_changes_nothing():
    network = Sequential([Input((3,)), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)])
    agent = small(kerasrl.DQN, network=network, target_update_period=4)
    fit(agent, Random(spaces.Box(4, 6, (3,))))
    assert (network.layers[0].moving_mean.numpy() > 0.3).all()
    assert_same_weights(network, agent.target_network)
    before = [variable.numpy() for variable in agent.variables]
    assert len({agent.value(np.ones(3)) for _ in range(5)}) == 1
    agent.act(np.ones(3), deterministic=False)
    np.testing.assert_equal([variable.numpy() for variable in agent.variables], before)


def test_dropout_in_an_on_policy_actor_is_off():
    actor = Sequential([layers.Dense(8), layers.Dropout(0.5), layers.Dense(2)])
    with pytest.warns(UserWarning, match="Dropout is off"):
        logs = fit(small(kerasrl.PPO, SGD(0.0), actor=actor), Random)
    assert max(logs["approx_kl"]) < 1e-7


@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.DQN, kerasrl.TD3, kerasrl.SAC])
@pytest.mark.slow
def test_subclassed_and_unbuilt_networks_train_and_reload(cls, tmp_path):
    width = 1 if cls is kerasrl.TD3 else 2
    networks = {"actor": Sequential([layers.Dense(width)]), "critic": Subclassed(1)}
    agent = small(cls, **{"network": Subclassed(2)} if cls is kerasrl.DQN else networks)
    fit(agent, random_for(cls))
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    for each in (agent, loaded):
        fit(each, random_for(cls))
    assert_same_weights(agent, loaded)


@pytest.mark.parametrize("cls", [kerasrl.A2C, kerasrl.DQN, kerasrl.SAC])
def test_a_frozen_encoder_stays_frozen(cls):
    encoder = functional(4)
    encoder.trainable = False
    before = encoder.get_weights()
    agent = small(cls, encoder=encoder)
    fit(agent, random_for(cls))
    np.testing.assert_equal(encoder.get_weights(), before)
    for target in getattr(agent, "_targets", ()):
        assert not {id(v) for v in target.variables} & {id(v) for v in encoder.variables}


def test_a_twin_is_drawn_afresh():
    critic = two_inputs(3, 1)
    agent = kerasrl.TD3(critic=critic, observation_space=VECTOR, action_space=spaces.Box(-1, 1))
    inputs = [np.float32([[1, 2, 3]]), np.float32([[4]])]
    assert float(agent.twin_critic(inputs)[0, 0]) != float(critic(inputs)[0, 0])
    assert len(agent.twin_critic.trainable_variables) == 2


@pytest.mark.parametrize("form", ["one graph", "two inputs", "sequential"])
def test_a_shared_trunk_stays_shared(form, tmp_path):
    trunk, separate = layers.Dense(8, "tanh"), form != "one graph"
    if form == "one graph":
        features = trunk(observation := Input((3,)))
        actor, critic = (Model(observation, layers.Dense(width)(features)) for width in (2, 1))
    elif form == "two inputs":
        actor, critic = (Model(x, layers.Dense(width)(trunk(x))) for width, x in ((2, Input((3,))), (1, Input((3,)))))
    else:
        actor, critic = (Sequential([Input((3,)), trunk, layers.Dense(width)]) for width in (2, 1))
    rates = {"actor_optimizer": SGD(0.1), "critic_optimizer": SGD(0.0)} if separate else {}
    agent, before = small(kerasrl.PPO, actor=actor, critic=critic, compile_with=rates), critic.get_weights()
    fit(agent, Random)
    assert not np.array_equal(critic.get_weights()[0], before[0])
    assert np.array_equal(critic.get_weights()[2], before[2]) == separate
    agent.save(tmp_path / "agent.keras")
    loaded = keras.saving.load_model(tmp_path / "agent.keras")
    assert loaded.actor.weights[0] is loaded.critic.weights[0]
    assert_same_weights(agent, loaded)


def test_one_network_may_give_the_value_first():
    observation = Input((1,))
    network = Model(observation, [layers.Dense(1)(observation), layers.Dense(2, "softmax")(observation)])
    agent = small(kerasrl.PPO, Adam(0.05), network=network)
    fit(agent, Bandit(TWO, lambda action: 3 * action), 1000)
    assert (agent.act([1.0]), agent.value([1.0])) == pytest.approx((1, 3), abs=0.2)


def test_inputs_are_coded_as_the_model_wants_them():
    space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Discrete(3), c=spaces.Box(0, 255, (2, 2), np.uint8))
    space["d"] = space["c"]
    a, b = Input((), dtype="int32", name="a"), Input((3,), name="b")
    c, d = Input((2, 2), name="c"), Input((2, 2), name="d")
    parts = [layers.Embedding(3, 1, weights=[np.float32([[5], [6], [7]])])(a), b]
    parts += [layers.Flatten()(c)[:, :1], layers.Flatten()(layers.Rescaling(0.1)(d))[:, :1]]
    network = Model([d, c, b, a], layers.Concatenate()(parts))
    agent = kerasrl.DQN(network=network, observation_space=space, action_space=spaces.Discrete(6))
    observation = {"a": 1, "b": 1, "c": np.full((2, 2), 51), "d": np.full((2, 2), 51)}
    np.testing.assert_allclose(agent.action_values(observation), [7, 0, 1, 0, 0.2, 5.1], rtol=1e-6)


def test_unnamed_inputs_of_one_shape_are_not_guessed():
    space = spaces.Dict(a=VECTOR, b=VECTOR)
    with pytest.raises(ValueError, match=r"Name each `keras\.Input`"):
        kerasrl.PPO(critic=two_inputs(3, 3), observation_space=space, action_space=TWO)


def test_regularisers_count():
    network = Sequential([Input((3,)), layers.Dense(2, kernel_regularizer=keras.regularizers.L2(100.0))])
    fit(small(kerasrl.DQN, SGD(0.002), network=network), Random)
    assert np.abs(network.get_weights()[0]).max() < 0.01


class Fee(layers.Layer):
    def call(self, x):
        self.add_loss(1e4 + 0 * keras.ops.sum(x))
        return x


@pytest.mark.parametrize(
    ("cls", "role", "fees"),
    [
        (kerasrl.DQN, "encoder", {"loss": 1}),
        (kerasrl.PPO, "encoder", {"loss": 1}),
        (kerasrl.SAC, "critic", {"critic_loss": 2, "actor_loss": 0}),
        (kerasrl.DDPG, "actor", {"critic_loss": 0, "actor_loss": 1}),
    ],
)
def test_add_loss_counts_once_for_each_network_that_is_trained(cls, role, fees):
    inputs = [Input((3,)), Input((1,))] if role == "critic" else Input((3,))
    network = keras.Model(inputs, layers.Dense(1)(Fee()(layers.Concatenate()(inputs) if role == "critic" else inputs)))
    logs = fit(small(cls, SGD(0.0), **{role: network}), random_for(cls), 32, epochs=1)
    assert {name: logs[name][-1] / 1e4 for name in fees} == pytest.approx(fees, abs=0.01)
    assert not any("add_loss" in vars(layer) for layer in network.layers)


def test_an_activity_regulariser_pulls_as_in_keras():
    """The gradients of (bias - 1)^2 / 2 and of 2 bias^2 cancel at 0.2."""
    network = Sequential([Input((1,)), layers.Dense(1, activity_regularizer=keras.regularizers.L2(2.0))])
    agent = small(kerasrl.DQN, SGD(0.05), network=network, gamma=0.0, updates_per_step=2)
    fit(agent, Steady(spaces.Discrete(1)), 48, epochs=1)
    assert agent.value([1.0]) == pytest.approx(0.2, abs=1e-3)


def test_attention_without_dropout_gives_no_warning(recwarn):
    items = Input((2, 2))
    actor = keras.Model(items, layers.Dense(1)(layers.MultiHeadAttention(1, 2)(items, items))[..., 0])
    kerasrl.PPO(actor=actor, observation_space=spaces.Box(0, 1, (2, 2)), action_space=TWO)
    assert not [warning for warning in recwarn if "Dropout" in str(warning.message)]


@pytest.mark.tensorflow
def test_tensorflow_keras_works_and_legacy_keras_is_named():
    from tensorflow import keras as tf_keras

    agent = small(kerasrl.DQN, tf_keras.optimizers.Adam(), network=tf_keras.Sequential([tf_keras.layers.Dense(2)]))
    assert np.isfinite(fit(agent, Random)["loss"][-1])
    legacy = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()
    with pytest.raises(TypeError, match=r"tf_keras \(Keras 2\)"):
        kerasrl.DQN(network=legacy)
    with pytest.raises(TypeError, match=r"tf_keras \(Keras 2\)"):
        agent.compile(legacy)


@pytest.mark.parametrize("shape", [(40, 40), (3, 40, 44), (40, 44, 3), (2, 40, 40, 3), (7, 7, 20), (4, 10, 10)])
def test_the_default_encoder_finds_the_channels(shape):
    agent = kerasrl.PPO(observation_space=spaces.Box(0, 255, shape, np.uint8), action_space=TWO)
    first = next(layer for layer in agent.encoder.layers if isinstance(layer, layers.Conv2D))
    assert first.input.shape[1] in (40, 7, 10)
    assert first.input.shape[2] in (40, 44, 7, 10)
    assert agent.actor.weights[0] is agent.critic.weights[0]


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("cls", [kerasrl.PPO, kerasrl.SAC])
@pytest.mark.slow
def test_mixed_precision(cls, policy, tmp_path):
    if policy == "mixed_float16" and keras.backend.backend() == "jax":
        pytest.skip("Only TensorFlow scales float16 losses.")
    space = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 1), np.uint8), money=spaces.Box(1e6, 2e6, (1,)))
    keras.config.set_dtype_policy(policy)
    try:
        agent = small(cls, normalize_observations=True)
        logs = fit(agent, random_for(cls, observation_space=space))
        agent.save(tmp_path / "agent.keras")
        assert keras.saving.load_model(tmp_path / "agent.keras").steps == 64
    finally:
        keras.config.set_dtype_policy("float32")
    assert np.isfinite(logs["loss"]).all()
    assert agent.encoder.layers[-2].compute_dtype == policy.removeprefix("mixed_")


def test_the_ready_encoders():
    for make in (kerasrl.networks.impala_resnet, kerasrl.networks.nature_cnn):
        agent = small(kerasrl.A2C, encoder=make((2, 36, 36), units=8, seed=0))
        assert np.isfinite(fit(agent, Random(spaces.Box(0, 255, (2, 36, 36), np.uint8)), 32)["loss"]).all()
