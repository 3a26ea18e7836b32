"""Calls Keras's callbacks, and the two hooks that only agents have."""

from collections.abc import Callable

import keras
from keras.callbacks import BackupAndRestore, Callback, ModelCheckpoint, SwapEMAWeights

from kerasrl.fitting.averages import SwapAverages


class Hooks:
    """In place of `CallbackList`'s own dispatch, which hands every batch to a thread pool."""

    def __init__(self, model: keras.Model, callbacks: object, params: dict[str, object], history: bool = False) -> None:
        for callback in as_list(callbacks):
            if not isinstance(callback, Callback):
                raise TypeError(f"Expected `callbacks` to list Keras callbacks. Received: {callback!r}.")
        run = [SwapAverages(c.swap_on_epoch) if type(c) is SwapEMAWeights else c for c in as_list(callbacks)]
        listed = keras.callbacks.CallbackList(run, add_history=history, model=model, **params)
        self.callbacks: list[Callback] = listed.callbacks

    def each(self, hook: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)

    def undo_swaps(self) -> None:
        """Puts the trained weights back, if their averages stand in for them."""
        for callback in self.callbacks:
            if isinstance(callback, SwapAverages):
                callback.swap(False)

    def extra(self, hook: str) -> list[Callable[..., None]]:
        return [getattr(callback, hook) for callback in self.callbacks if hasattr(callback, hook)]

    def watching(self, *hooks: str) -> list[Callback]:
        """The callbacks that override one of these batch hooks, and do something in it."""
        return [
            callback
            for callback in self.callbacks
            if not _waits_for_epochs(callback)
            and any(getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook) for hook in hooks)
        ]


def _waits_for_epochs(callback: Callback) -> bool:
    return type(callback) in (BackupAndRestore, ModelCheckpoint) and callback.save_freq == "epoch"


def as_list(callbacks: object) -> list[Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return [] if callbacks is None else keras.tree.flatten(callbacks)
