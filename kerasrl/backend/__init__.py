"""Gradients, compilation and devices: all that differs between Keras's backends.

Functions that may change variables take `state`, every Keras variable that they can touch. JAX needs it
to carry the changes out; TensorFlow ignores it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import keras

from kerasrl._types import Nest, Tensor
from kerasrl.backend import floats, nests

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
as_argument = floats.as_argument
apply = _active.apply
argmax = _active.argmax
gradients = _active.gradients
loop = _active.loop
own_rows = _active.own_rows
read = _active.read
reader = _active.reader
recur = _active.recur
register_container = _active.register_container
replica = _active.replica
require_usual_settings = _active.require_usual_settings
branch = _active.branch
copies = _active.copies
gather = _active.gather
scan = _active.scan
scan_while = _active.scan_while
scatter = _active.scatter
QUICKEST_TO_COMPILE = _active.QUICKEST_TO_COMPILE
total = _active.total
when = _active.when
write = _active.write
has_accelerator = _active.has_accelerator
scales_loss = _active.SCALES_LOSS


class NestFunction:
    """A `Function` that returns a nest of arrays, in place of a list."""

    def __init__(
        self,
        fn: Callable[[Nest], Nest],
        state: Sequence[keras.Variable],
        jit: bool | str,
        buffers: Sequence[keras.Variable] = (),
    ) -> None:
        def flat(inputs: Nest) -> list[Tensor]:
            outputs = fn(inputs)
            self._outline = nests.outline(outputs)
            return nests.arrays_of(outputs)

        self._function = Function(flat, state, jit, eager=False, buffers=buffers)
        self.trace = self._function.trace

    def __call__(self, inputs: Nest) -> Nest:
        arrays = self._function(inputs)
        return nests.filled(self._outline, arrays)
