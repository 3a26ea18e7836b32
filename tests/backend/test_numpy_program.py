"""The NumPy path against TensorFlow running the same graph."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers, ops

import kerasrl
from kerasrl import backend
from kerasrl.acting.policy import Mode
from kerasrl.backend import numpy_ops
from kerasrl.spaces.observations import concatenate
from tests.agents.test_every_space import BOXES, CHOICES, OBSERVATIONS
from tests.toys import AGENTS, CONTINUOUS, ON_POLICY, Random, fit, small

pytestmark = pytest.mark.tensorflow

ACTIVATIONS = "relu relu6 leaky_relu elu selu tanh sigmoid softplus softmax log_softmax silu mish exponential"


def everything(x):
    """Uses each op that has a twin."""
    import tensorflow as tf

    positive, flag = ops.abs(x) + 0.1, x > 0
    results = [keras.activations.get(name)(x) for name in ACTIVATIONS.split()]
    results += [f(positive) for f in (ops.log, ops.log1p, ops.sqrt, ops.rsqrt, ops.sin, ops.cos, ops.round, ops.sign)]
    results += [f(x, axis=1, keepdims=True) for f in (ops.sum, ops.mean, ops.max, ops.min, ops.prod)]
    results += [f(x, 0.3) for f in (tf.less, tf.less_equal, tf.greater_equal, tf.equal, tf.not_equal, tf.minimum)]
    results += [tf.reduce_all(flag, 1), tf.reduce_any(~flag | (flag & flag), 1), positive**x, -x / positive, x * x]
    results += [*tf.split(x, 2, 1), *tf.split(x, [1, 3], 1), *tf.unstack(x, axis=1), tf.stack([x, x], 1), tf.square(x)]
    results += [x[:, None, ::-2], x[..., 1], tf.squeeze(x[:, :1], 1), tf.transpose(x[:, None], (0, 2, 1)) @ x[:, None]]
    results += [tf.one_hot(tf.argmax(x, 1), 5), tf.gather(x, [3, 0], axis=1), tf.where(flag, x, 2.0), tf.maximum(x, 0)]
    results += [tf.zeros_like(x), tf.ones_like(x), tf.fill(tf.shape(x), 2.0), tf.broadcast_to(x[:, :1], tf.shape(x))]
    results += [tf.math.squared_difference(x, positive), tf.reshape(x, (-1, 2, 2)), tf.concat([x, x - 1], 1)]
    results += [
        tf.math.is_nan(x),
        tf.range(tf.shape(x)[0]),
        tf.nn.bias_add(x @ tf.ones((4, 2)), [1.0, 2.0]),
        tf.expand_dims(tf.cast(flag, "int32"), 1),
    ]
    return [*results, tf.raw_ops.ZerosLike(x=x), tf.raw_ops.OnesLike(x=x), tf.nn.softmax(x), tf.nn.log_softmax(x)]


def test_each_op_equals_tensorflow(monkeypatch):
    from kerasrl.backend import numpy_program

    used = set()
    monkeypatch.setattr(numpy_program, "translate", lambda op: used.add(op.type) or numpy_ops.translate(op))
    scalars, x = np.zeros(1, np.float32), np.random.default_rng(0).normal(0, 3, (9, 4)).astype(np.float32)
    function = backend.Inference(lambda _, batches: everything(*batches), [scalars], [x], [], jit=False, eager=False)
    assert used == {*numpy_ops._PLAIN, *numpy_ops._REDUCTIONS, *numpy_ops._WITH_ATTRIBUTES}
    for ours, theirs in zip(function.bind(lambda: [scalars])(x), everything(ops.convert_to_tensor(x)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.numpy().dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)


def assert_paths_agree(agent, translated=True):
    rng = np.random.default_rng(0)
    env = Random(agent.observation_space, agent.action_space)
    observation = env.reset(seed=0)[0]
    mask = None if isinstance(agent.action_space, spaces.Box) else np.arange(agent.action_layout.width) % 3 > 0
    for deterministic in (False, True):
        agent.act(observation, deterministic=deterministic, action_mask=mask)
    agent.value(observation, action_mask=mask)
    frames = [agent._spec.convert(env.reset(seed=seed)[0], mask) for seed in range(50)]
    inferences = {key: made for key, made in agent._compiler.functions.items() if isinstance(made, backend.Inference)}
    assert len(inferences) == 3
    for (mode, _), function in inferences.items():
        assert (function.program is not None) == translated
        arrays = list(concatenate(frames).arrays)
        if (state := agent.initial_state(50)) is not None:
            arrays.append(rng.standard_normal(state.shape, np.float32))
        arrays += [agent.action_layout.noise(rng, (50,))] if mode is Mode.EXPLORE else []
        fast, function.program = function.bind(agent._clock.now)(*arrays), None
        for ours, theirs in zip(fast, function.bind(agent._clock.now)(*arrays), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cls", AGENTS)
@pytest.mark.parametrize("index", range(2))
@pytest.mark.slow
def test_every_agent_acts_alike_on_both_paths(cls, index):
    options = {"recurrent_units": 3} if cls in ON_POLICY and index else {}
    options |= {} if cls in ON_POLICY else {"warmup_steps": 0}
    options |= {"epsilon": 0.5, "dueling": True, "quantiles": 3} if cls is kerasrl.DQN else {}
    action_space = (BOXES if cls in CONTINUOUS else CHOICES)[index]
    observation_space = OBSERVATIONS[("table", "tuple")[index]]
    agent = small(cls, observation_space=observation_space, action_space=action_space, **options)
    assert_paths_agree(agent)


@pytest.mark.parametrize(
    ("layer", "translated"),
    [
        (layers.LayerNormalization, True),
        (layers.BatchNormalization, True),
        (lambda: layers.Lambda(lambda x: x * ops.sigmoid(x)), True),
        (lambda: layers.Lambda(ops.erf), False),
        (lambda: layers.Dense(70_000), False),
    ],
)
@pytest.mark.slow
def test_users_layers_are_translated_or_left_to_tensorflow(layer, translated):
    encoder = keras.Sequential([layers.Dense(8), layer()])
    agent = small(kerasrl.A2C, encoder=encoder, hidden_units=(), normalize_observations=True)
    fit(agent, Random, 32)
    agent._compiler.forget()
    assert_paths_agree(agent, translated)


def test_act_follows_every_way_of_changing_weights():
    network = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    agent = kerasrl.DQN(network=network, observation_space=Random().observation_space, action_space=spaces.Discrete(2))
    observation = np.zeros(3, np.float32)
    network.layers[0].bias.assign([1, 0])
    assert agent.act(observation) == 0
    network.compile(keras.optimizers.SGD(1.0), "mse")
    network.fit(observation[None], np.float32([[0, 9]]), verbose=0)
    assert agent.act(observation) == 1


def test_a_layer_that_xla_cannot_compile_falls_back():
    import tensorflow as tf

    def outside(x):
        return tf.ensure_shape(tf.numpy_function(np.sin, [x], tf.float32), x.shape)

    encoder = keras.Sequential([layers.Lambda(outside)])
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        logs = fit(small(kerasrl.A2C, encoder=encoder, compile_with={"jit_compile": "auto"}), Random)
    assert np.isfinite(logs["loss"]).all()
