"""Looking through a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import keras

from kerasrl._types import Tensor
from kerasrl.backend import private


def all_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The model, and its layers at any depth, each once. Those in custom layers, wrappers and cells count."""
    seen, waiting = set(), [model]
    while waiting:
        layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield layer
            waiting += reversed(layer.layers if isinstance(layer, keras.Model) else private.inner_layers(layer))


def is_stock(layer: keras.Layer) -> bool:
    """Whether a layer computes as Keras wrote it, so that its class says what it does."""
    return type(layer).call.__module__.startswith("keras.")


@contextmanager
def intercepted(layers: Iterable[keras.Layer], stand_in: Callable[..., Tensor]) -> Iterator[None]:
    """Within it, each of these layers runs `stand_in(layer, its_own_call, *args, **kwargs)`."""
    before = [(layer, vars(layer).get("call")) for layer in layers]
    try:
        for layer, _ in before:
            vars(layer)["call"] = partial(stand_in, layer, layer.call)
        yield
    finally:
        for layer, call in before:
            vars(layer).pop("call", None)
            if call is not None:
                vars(layer)["call"] = call
