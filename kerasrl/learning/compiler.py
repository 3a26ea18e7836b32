"""An agent's compiled functions, and how they are compiled."""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import keras
from keras import layers

from kerasrl import backend

Made = TypeVar("Made")
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv2D, layers.SeparableConv2D)


class Compiler:
    """Keeps each function until something that it took as a constant changes.

    Args:
        all_layers: Gives the agent's layers, at any depth.

    Attributes:
        lock: Held while anything is traced, and while weights or memory change.
        constants: The names of the agent's attributes that traced code has read.
    """

    def __init__(self, all_layers: Callable[[], Iterable[keras.Layer]]) -> None:
        self.all_layers = all_layers
        self.devices = backend.Devices()
        self.jit_compile: bool | str = "auto"
        self.run_eagerly = False
        self.lock = threading.RLock()
        self.constants: set[str] = set()
        self.functions: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[[], Made]) -> Made:
        with self.lock:
            if key not in self.functions:
                self.functions[key] = make()
            return self.functions[key]

    def forget(self) -> None:
        with self.lock:
            self.functions.clear()

    def jit(self) -> bool | str:
        """What `compile` asked for, or else False, "auto" or "convolutions", as `backend.Function` takes them."""
        if self.jit_compile != "auto":
            return bool(self.jit_compile)
        found = list(self.all_layers())
        if self.devices.distributed or not all(layer.supports_jit for layer in found):
            return False
        # On a CPU, XLA's convolution gradients are slower than TensorFlow's own.
        slower = not backend.has_accelerator() and any(isinstance(layer, _CONVOLUTIONS) for layer in found)
        return "convolutions" if slower else "auto"
