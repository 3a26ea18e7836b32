"""Looking through a model."""

from collections.abc import Iterator

import keras


def all_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The model, and its layers at any depth."""
    yield model
    for layer in getattr(model, "layers", ()):
        yield from all_layers(layer)
