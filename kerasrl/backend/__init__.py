"""Gradients, compilation and devices: all that differs between Keras's backends.

Functions that may change variables take `state`, every Keras variable that they can touch. JAX needs it
to carry the changes out; TensorFlow ignores it.
"""

import importlib

import keras

if keras.backend.backend() not in ("tensorflow", "jax"):
    raise ImportError(
        f"kerasrl runs on Keras's tensorflow and jax backends. Received: {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow before you import Keras."
    )

_active = importlib.import_module(f"kerasrl.backend.on_{keras.backend.backend()}")

Devices = _active.Devices
Function = _active.Function
Inference = _active.Inference
apply = _active.apply
argmax = _active.argmax
gradients = _active.gradients
loop = _active.loop
replica = _active.replica
total = _active.total
when = _active.when
has_accelerator = _active.has_accelerator
scales_loss = _active.SCALES_LOSS
