"""The user's own arguments, of which each candidate gets a copy."""

import inspect
import pickle
from collections.abc import Mapping
from typing import Any

import keras

from kerasrl.backend import private
from kerasrl.searching.task import pickled


class FixedArguments:
    """It can be sent to a worker, with the classes and functions that Keras will look for by name."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        models = [value for value in arguments.values() if isinstance(value, keras.Layer)]
        layers = [layer for model in models for layer in _with_inner(model)]
        held = [value for layer in layers for name, value in vars(layer).items() if name not in ("call", "build")]
        parts = [*arguments.values(), *layers, *held]
        named = [part if inspect.isfunction(part) else type(part) for part in parts]
        self.custom_objects = {
            keras.saving.get_registered_name(each): each
            for each in named
            if (inspect.isfunction(each) or hasattr(each, "get_config"))
            and not str(each.__module__).startswith(("keras.", "kerasrl."))
        }
        self._pickles = {name: pickled(name, value) for name, value in arguments.items()}

    def copy(self) -> dict[str, Any]:
        with keras.saving.custom_object_scope(self.custom_objects):
            return {name: pickle.loads(value) for name, value in self._pickles.items()}


def _with_inner(layer: keras.Layer) -> list[keras.Layer]:
    return [layer, *(each for inner in private.inner_layers(layer) for each in _with_inner(inner))]
