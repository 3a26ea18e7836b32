"""Encoders for images."""

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers

from kerasrl._types import Tensor
from kerasrl.spaces.observations import Leaf

# Gives a new seeded initializer each time.
Initializers = Callable[[], keras.Initializer]

# The Nature network's three convolutions leave nothing of a smaller image.
_NATURE_MIN_SIDE = 36


def nature_cnn(shape: Sequence[int], *, units: int = 512, seed: int | None = None) -> keras.Model:
    """The convolutional network of DQN (Mnih et al., 2015), as an `encoder`. It is the default for images.

    Below 36 pixels a side, it is one 3x3 convolution and at most 128 units, which suits small grids.

    Args:
        shape: The observation's: `(height, width)`, with channels first or last, or a stack of colour images.
        units: The number of features.
        seed: Seeds the initial weights.
    """
    image = keras.Input(shape)
    return keras.Model(image, convolve(image, _initializers(seed), units), name="nature_cnn")


def impala_resnet(
    shape: Sequence[int], *, channels: Sequence[int] = (16, 32, 32), units: int = 256, seed: int | None = None
) -> keras.Model:
    """The residual network of IMPALA (Espeholt et al., 2018), as an `encoder`.

    Example:

    ```python
    agent = kerasrl.PPO(encoder=kerasrl.networks.impala_resnet((96, 96, 3)))
    ```

    Args:
        shape: As for `nature_cnn`.
        channels: The width of each stage. A stage halves the image.
        units: The number of features.
        seed: Seeds the initial weights.
    """
    initializer = _initializers(seed, gain=1.0)

    def convolution(x: Tensor, width: int) -> Tensor:
        return layers.Conv2D(width, 3, padding="same", kernel_initializer=initializer(), **_LAST)(x)

    image = keras.Input(shape)
    x = _channels_last(image)
    for width in channels:
        x = layers.MaxPooling2D(3, 2, padding="same", **_LAST)(convolution(x, width))
        for _ in range(2):
            x = layers.Add()([x, convolution(layers.ReLU()(convolution(layers.ReLU()(x), width)), width)])
    x = layers.Dense(units, "relu", kernel_initializer=initializer())(layers.Flatten(**_LAST)(layers.ReLU()(x)))
    return keras.Model(image, x, name="impala_resnet")


_LAST = {"data_format": "channels_last"}


def wants_convolution(leaf: Leaf) -> bool:
    """Whether a leaf is an image or a grid. A 2-D float array is more often a table, such as price bars."""
    if leaf.set_path is not None:
        return False
    if leaf.sizes is not None or not (len(leaf.shape) in (3, 4) or (len(leaf.shape) == 2 and leaf.is_image)):
        return False
    return min(_sides(leaf.shape)) >= 5


def convolve(image: Tensor, initializer: Initializers, units: int = 512) -> Tensor:
    x = _channels_last(image)
    large = min(x.shape[1:3]) >= _NATURE_MIN_SIDE
    for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((16, 3, 1),):
        x = layers.Conv2D(filters, size, stride, activation="relu", kernel_initializer=initializer(), **_LAST)(x)
    dense = layers.Dense(units if large else min(units, 128), "relu", kernel_initializer=initializer())
    return dense(layers.Flatten(**_LAST)(x))


def _initializers(seed: int | None, gain: float = math.sqrt(2)) -> Initializers:
    rng = np.random.default_rng(seed)
    return lambda: keras.initializers.VarianceScaling(gain**2, seed=None if seed is None else int(rng.integers(2**31)))


def _channels_first(shape: Sequence[int]) -> bool:
    # A square grid with many planes, such as (7, 7, 20), has its channels last.
    return shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < min(shape[1:]))


def _sides(shape: Sequence[int]) -> Sequence[int]:
    if len(shape) == 4:
        return _sides(shape[1:])
    return shape[1:] if len(shape) == 3 and _channels_first(shape) else shape[:2]


def _channels_last(image: Tensor) -> Tensor:
    shape = image.shape[1:]
    if len(shape) not in (2, 3, 4):
        raise ValueError(f"Expected the shape of an image, such as (96, 96, 3). Received: {shape}.")
    if len(shape) == 4:
        image = layers.Permute((3, 4, 1, 2) if _channels_first(shape[1:]) else (2, 3, 1, 4))(image)
    elif len(shape) == 3:
        return layers.Permute((2, 3, 1))(image) if _channels_first(shape) else image
    return layers.Reshape((*_sides(shape), -1))(image)
