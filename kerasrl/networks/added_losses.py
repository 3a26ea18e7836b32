"""Gathering what layers pass to `add_loss`, as activity regularisers do too.

`Layer.losses` would not do: it forgets all but a model's last call, and a stateless scope drops them.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Set

import keras
from keras import ops

from kerasrl._types import Nest, Tensor


class _Current(threading.local):
    # The ids of the layers that count, and their losses so far.
    counted: tuple[Set[int], list[Tensor]] | None = None


_current, _lock = _Current(), threading.Lock()
# How many blocks watch each layer, by its id. Replicas run theirs at once.
_watchers: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def added_losses(layers: Iterable[keras.Layer]) -> Iterator[list[Tensor]]:
    """A list that fills with the scalars that these layers add in this thread. An outer block gets none of them."""
    watched, outer = {id(layer): layer for layer in layers}, _current.counted
    _current.counted = watched.keys(), []
    with _lock:
        for key, layer in watched.items():
            _watchers[key] += 1
            vars(layer)["add_loss"] = functools.partial(_add_loss, layer)
    try:
        yield _current.counted[1]
    finally:
        _current.counted = outer
        with _lock:
            for key, layer in watched.items():
                _watchers[key] -= 1
                if not _watchers[key]:
                    del _watchers[key], vars(layer)["add_loss"]


def _add_loss(layer: keras.Layer, loss: Nest) -> None:
    if _current.counted is None:
        type(layer).add_loss(layer, loss)
    elif id(layer) in _current.counted[0]:
        _current.counted[1].extend(ops.sum(ops.cast(part, "float32")) for part in keras.tree.flatten(loss))
