import keras
import numpy as np
import pytest
from keras import layers, ops

from kerasrl.networks.outputs import flat
from kerasrl.networks.ranges import read_range

INF = np.inf


class Wrapped(keras.Model):
    """Hides a graph."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


class Head(keras.Layer):
    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 2), initializer="zeros")
        self.limit = self.add_weight(shape=(2,), initializer=keras.initializers.Constant(3), trainable=False)

    def call(self, x):
        return self.finish(ops.matmul(x, self.w)) * self.limit


def dense(x, activation=None, units=2, **kwargs):
    return layers.Dense(units, activation, use_bias=False, kernel_initializer="zeros", **kwargs)(x)


def steps(x):
    return layers.Reshape((2, 2))(x)


def read(head, hidden=False, output=0):
    x = keras.Input((4,))
    model = keras.Model(x, head(x))
    model = Wrapped(model) if hidden else model
    return read_range(model, lambda: flat(keras.tree.flatten(model(ops.zeros((2, 4))))[output]), output)


HEADS = {
    "linear after tanh": (lambda x: dense(dense(x, "tanh")), -INF, INF),
    "slow tanh": (lambda x: ops.tanh(1e-3 * dense(x)), -1, 1),
    "softsign": (lambda x: dense(x, "softsign"), -1, 1),
    "hard sigmoid, dropout": (lambda x: layers.Dropout(0.5)(dense(x, "hard_sigmoid")), 0, 1),
    "capped relu": (lambda x: layers.ReLU(6)(dense(x)), 0, 6),
    "exp": (lambda x: ops.exp(dense(x)), 0, INF),
    "log_softmax": (lambda x: dense(x, "log_softmax"), -INF, 0),
    "PReLU": (lambda x: layers.PReLU()(dense(x)), -INF, INF),
    "uneven": (lambda x: dense(x, "tanh") * np.float32([2, -0.5]) + 1, [-1, 0.5], [3, 1.5]),
    "lambda": (lambda x: layers.Lambda(lambda y: ops.clip(y, -20, 2))(dense(x)), -20, 2),
    "joined": (lambda x: ops.concatenate([dense(x, "sigmoid", 1), dense(x, None, 1)], 1), [0, -INF], [1, INF]),
    "nested": (lambda x: keras.Sequential([layers.Rescaling(2.0)])(dense(x, "tanh")), -2, 2),
    "convolution": (lambda x: layers.Conv1D(1, 1, activation="sigmoid")(steps(x)), 0, 1),
    "recurrent": (lambda x: layers.GRU(2)(steps(x)), -1, 1),
    "each step": (lambda x: layers.TimeDistributed(layers.Dense(1, "tanh"))(steps(x)), -1, 1),
    "normalised after tanh": (lambda x: layers.BatchNormalization()(dense(x, "tanh")), -INF, INF),
    "float16": (lambda x: dense(x, "tanh", dtype="mixed_float16"), -1, 1),
    "linear float16": (lambda x: dense(x, dtype="mixed_float16"), -INF, INF),
    "own weights, tanh": (lambda x: Head(ops.tanh)(x), -3, 3),
    "own weights, linear": (lambda x: Head(lambda y: y)(dense(x, "tanh")), -INF, INF),
}


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow
def test_bounds(name, hidden):
    head, low, high = HEADS[name]
    found, doubt = read(head, hidden)
    np.testing.assert_array_equal(found.low, np.broadcast_to(low, 2))
    np.testing.assert_array_equal(found.high, np.broadcast_to(high, 2))
    assert doubt is None and not found.softmax


@pytest.mark.parametrize("hidden", [False, True])
def test_softmax_is_read_wide_masked_or_as_the_second_output(hidden):
    for head in (lambda x: dense(x, "softmax", 300), lambda x: dense(x, "softmax", 4) * x):
        found, doubt = read(lambda x, head=head: [dense(x), head(x)], hidden, output=1)
        assert found.softmax and doubt is None
        assert str(found) == "probabilities from a softmax"


@pytest.mark.parametrize("head", [lambda x: dense(x, "tanh", 4) + x, lambda x: 0 * dense(x)])
def test_an_unclear_range_is_doubted(head):
    found, doubt = read(head)
    assert found.free and "assumed values in [-inf, inf]" in doubt


def test_a_graph_is_read_without_running_its_trunk():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dense(2, "tanh")])
    assert read_range(model, lambda: np.zeros((2, 2))).range.spans(-1, 1)


def test_reading_changes_nothing():
    model = Wrapped(keras.Sequential([layers.Dense(3), layers.BatchNormalization(), Head(ops.tanh), layers.Dense(2)]))
    x = ops.ones((2, 4))
    before, weights, state = np.asarray(model(x)), model.get_weights(), np.random.get_state()[1].copy()
    read_range(model, lambda: model(x))
    np.testing.assert_equal([np.asarray(model(x)), model.get_weights()], [before, weights])
    np.testing.assert_equal(np.random.get_state()[1], state)


@pytest.mark.tensorflow
def test_a_call_that_compiles_itself_is_doubted_and_left_alone():
    import tensorflow as tf

    class Compiled(Wrapped):
        @tf.function
        def call(self, x):
            return self.inner(x)

    model, x = Compiled(keras.Sequential([layers.Dense(3, "tanh"), layers.Dense(2)])), ops.ones((2, 4))
    before = np.asarray(model(x))
    found, doubt = read_range(model, lambda: model(x))
    assert found.free and "Could not look into" in doubt
    np.testing.assert_array_equal(model(x), before)
