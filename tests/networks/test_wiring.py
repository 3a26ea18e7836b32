import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import applications, layers, ops

from kerasrl.networks.layers import all_layers
from kerasrl.networks.wiring import Wiring, agree_on_codings
from kerasrl.spaces.spec import Spec

IMAGE, VECTOR = spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(-1, 1, (2,))


class Block(keras.Layer):
    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x


class Subclassed(keras.Model):
    def __init__(self, *steps):
        super().__init__()
        self.block = Block(*steps)

    def call(self, x):
        return self.block(x)


class OwnWeights(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 2))

    def call(self, x):
        return ops.matmul(x, self.w)


def wire(model, space=IMAGE, **kwargs):
    return Wiring("network", model, Spec(space, VECTOR), **kwargs)


def network(start, form="functional", shape=IMAGE.shape):
    steps = [start, layers.Flatten(), layers.Dense(2, kernel_initializer="zeros")]
    if form != "functional":
        return Subclassed(*steps) if form == "subclassed" else keras.Sequential([Block(*steps)])
    x = keras.Input(shape)
    return keras.Model(x, steps[2](steps[1](start(x))))


def normalization(mean, variance):
    layer = layers.Normalization(mean=mean, variance=variance)
    layer.build((None, *IMAGE.shape))
    return layer


STARTS = {
    "plain": (lambda: layers.Conv2D(2, 3), "coded"),
    "batch norm": (layers.BatchNormalization, "coded"),
    "recurrent": (lambda: Block(layers.Reshape((8, 24)), layers.LSTM(2)), "coded"),
    "to [-1, 1]": (lambda: layers.Rescaling(2.0, -1), "coded"),
    "unit statistics": (lambda: normalization(0.45, 0.05), "coded"),
    "scaled after weights": (lambda: Block(layers.Conv2D(2, 3), layers.Rescaling(1 / 255)), "coded"),
    "byte statistics": (lambda: normalization(120.0, 3600.0), "unscaled"),
    "division": (lambda: lambda x: x / 255, "unscaled"),
    "augmented": (lambda: Block(layers.RandomFlip(), layers.Resizing(4, 4), layers.Rescaling(1 / 255)), "unscaled"),
    "mean byte": (lambda: applications.resnet50.preprocess_input, "unscaled"),
    "frame difference": (lambda: lambda x: (x[..., 0] - x[..., 1]) / 255, "unscaled"),
    "each step": (
        lambda: layers.TimeDistributed(keras.Sequential([layers.Rescaling(1 / 255), layers.Dense(2)])),
        "unscaled",
    ),
    "tiles": (lambda: Block(layers.Cropping2D(1), layers.Embedding(256, 1)), "integer"),
}


@pytest.mark.parametrize("form", ["functional", "sequential", "subclassed"])
@pytest.mark.parametrize("name", STARTS)
@pytest.mark.slow
def test_pixels_are_scaled_once(name, form):
    start, coding = STARTS[name]
    wiring = wire(network(start(), form))
    assert (wiring.codings, wiring.doubts) == ({0: coding}, [])


@pytest.mark.parametrize(
    ("start", "coding"), [(OwnWeights, "coded"), (lambda: ops.tanh, "coded"), (layers.Normalization, "unscaled")]
)
def test_unclear_scaling_is_doubted(start, coding):
    wiring = wire(network(start()))
    assert wiring.codings == {0: coding} and "`scale_images=False`" in wiring.doubts[0]


def test_version_1_goes_by_the_first_layer():
    assert wire(network(lambda x: x / 255), version=1).codings == {0: "coded"}
    assert wire(network(layers.Rescaling(2.0, -1)), version=1).codings == {0: "unscaled"}


def test_each_leaf_of_a_subclassed_model_is_read():
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.table = layers.Dense(2), layers.Embedding(5, 2)

        def call(self, a, b, c):
            return self.head(ops.concatenate([a[:, 0, 0], b[:, 0, 0] / 255, self.table(c)], axis=1))

    wiring = wire(Network(), spaces.Dict(a=IMAGE, b=IMAGE, c=spaces.Discrete(5)))
    assert (wiring.codings, wiring.doubts) == ({0: "coded", 1: "unscaled", 2: "integer"}, [])


@pytest.mark.parametrize("form", ["functional", "sequential", "subclassed"])
@pytest.mark.parametrize("space", [spaces.MultiDiscrete([5, 5]), spaces.Box(0, 4, (2,), np.int32)])
def test_a_hidden_embedding_gets_indices(space, form):
    model = network(Block(layers.Identity(), layers.Embedding(5, 2)), form, shape=(2,))
    wiring = wire(model, space)
    assert (wiring.codings, wiring.doubts) == ({0: "integer"}, [])


def test_scale_images_overrules_the_reading():
    leaves = Spec(IMAGE, VECTOR).leaves
    wirings = {"actor": wire(network(lambda x: x / 255)), "critic": wire(network(layers.Identity()))}
    with pytest.raises(ValueError, match="different forms"):
        agree_on_codings(wirings, leaves)
    assert agree_on_codings(wirings, leaves, True) == ["coded"]
    assert agree_on_codings(wirings, leaves, False) == agree_on_codings({}, leaves, False) == ["unscaled"]
    with pytest.raises(ValueError, match="as integers"):
        agree_on_codings({"actor": wire(network(layers.Embedding(256, 1)))}, leaves, True)


@pytest.mark.parametrize(
    ("call", "expected", "doubts"),
    [
        (lambda self, inputs, action_mask=None: 0, (["O", "A"], {}), 0),
        (lambda self, state, action, training=False: 0, ("O", {"action": "A"}), 0),
        (lambda self, obs, actions=None: 0, ("O", {"actions": "A"}), 0),
        (lambda self, a, s: 0, ("A", {"s": "O"}), 0),
        (lambda self, left, right: 0, ("O", {"right": "A"}), 1),
    ],
)
def test_a_critics_parameters(call, expected, doubts):
    wiring = wire(type("Critic", (keras.Model,), {"call": call})(), VECTOR, takes_action=True)
    assert (wiring.arguments("O", "A"), len(wiring.doubts)) == (expected, doubts)


def test_all_layers_looks_inside_and_lists_each_once():
    shared, cell = layers.Dropout(0.1), layers.GRUCell(2)
    model = Subclassed(shared, layers.TimeDistributed(shared), layers.Bidirectional(layers.RNN(cell)))
    found = list(all_layers(model))
    assert found.count(shared) == 1 and sum(isinstance(layer, layers.GRUCell) for layer in found) == 2
