"""Changing which layers a built layer holds, for which Keras has only private names."""
# ruff: noqa: SLF001

import keras

from kerasrl._types import Nest


def replace_layers(owner: keras.Layer, name: str, value: Nest, position: int) -> None:
    """Sets an attribute that holds a layer, a list of them or None. They take this place among the owner's layers."""
    tracker, was_locked = owner._tracker, owner._tracker.locked
    for layer in filter(None, keras.tree.flatten(getattr(owner, name, None))):
        tracker.untrack(layer)
    count = len(owner._layers)
    tracker.unlock()
    try:
        keras.Layer.__setattr__(owner, name, value)
    finally:
        tracker.locked = was_locked
    kept, added = owner._layers[:count], owner._layers[count:]
    owner._layers[:] = kept[:position] + added + kept[position:]
