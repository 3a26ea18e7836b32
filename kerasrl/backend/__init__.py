"""Gradients, compilation and devices: all that differs between Keras's backends.

Functions that may change variables take `state`, every Keras variable that they can touch. JAX needs it
to carry the changes out; TensorFlow ignores it.
"""

from typing import TYPE_CHECKING

import keras

if keras.backend.backend() not in ("tensorflow", "jax"):
    raise ImportError(
        f"kerasrl runs on Keras's tensorflow and jax backends. Received: {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow before you import Keras."
    )

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from kerasrl.backend import on_tensorflow as _active
else:
    from kerasrl.backend import on_jax as _active

Devices = _active.Devices
Function = _active.Function
Inference = _active.Inference
apply = _active.apply
argmax = _active.argmax
gradients = _active.gradients
loop = _active.loop
reader = _active.reader
replica = _active.replica
require_usual_settings = _active.require_usual_settings
total = _active.total
when = _active.when
has_accelerator = _active.has_accelerator
scales_loss = _active.SCALES_LOSS
