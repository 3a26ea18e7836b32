"""Changing which layers a built layer holds, for which Keras has only private names."""
# ruff: noqa: SLF001

import contextlib
from collections.abc import Callable, Iterator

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


@contextlib.contextmanager
def noting_additions(owner: keras.Layer) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Gives a context that takes out what this block adds to a layer, and in which the layer takes new state."""
    tracker, before = owner._tracker, dict(vars(owner))
    held = {id(item) for _, store in tracker.config.values() for item in store}

    @contextlib.contextmanager
    def removed() -> Iterator[None]:
        for item in added:
            tracker.untrack(item)
        for name in changed:
            vars(owner).pop(name, None)
        vars(owner).update(replaced)
        tracker.unlock()
        yield
        tracker.lock()

    yield removed
    added = [item for _, store in tracker.config.values() for item in store if id(item) not in held]
    changed = [name for name, value in vars(owner).items() if before.get(name, ...) is not value]
    replaced = {name: before[name] for name in changed if name in before}
