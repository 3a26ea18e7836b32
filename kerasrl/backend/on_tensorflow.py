"""The TensorFlow backend."""

import contextvars
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl.backend import distribute, private
from kerasrl.backend.numpy_program import NumpyProgram, Untranslatable
from kerasrl.backend.padding import on_powers_of_two

SCALES_LOSS = True
Arrays = list[np.ndarray]
Devices, replica, total = distribute.Devices, distribute.replica, distribute.total
_XLA_REFUSALS = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
# Up to this many, XLA runs a CNN up to four times as fast. Beyond, it gains nothing.
_FEW_ROWS = 16
_fuses_optimizers = contextvars.ContextVar("fuses_optimizers", default=False)


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def argmax(values: Any) -> Any:
    """Along the last axis. Keras's adds six ops to rank -0.0 below 0.0, which LiteRT and ONNX do not have."""
    return tf.argmax(values, axis=-1, output_type=tf.int32)


def gradients(fn: Callable[[], Any], variables: Sequence[Any], state: Sequence[Any]) -> tuple[Any, list[Any]]:
    """For `loss, aux = fn()`: `aux`, and the gradients of `loss`."""
    watched = [variable.value for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(watched)
        loss, aux = fn()
        if (replicas := replica()[1]) > 1:
            loss /= replicas
    return aux, tape.gradient(loss, watched)


def apply(optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    """`optimizer.apply`. Where a `Function` leaves convolutions to TensorFlow, XLA still fuses this step."""
    if _fuses_optimizers.get() and all(isinstance(grad, tf.Tensor) for grad in grads):
        tf.function(lambda flat: optimizer.apply(flat, variables), jit_compile=True, autograph=False)(list(grads))
    else:
        optimizer.apply(grads, variables)


def loop(goes_on: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, state: Sequence[Any]) -> Any:
    return tf.while_loop(goes_on, lambda value: [body(value)], [carry], parallel_iterations=1)[0]


def when(condition: Any, fn: Callable[[], Any], otherwise: Callable[[], Any], state: Sequence[Any]) -> Any:
    if replica()[1] > 1:
        return distribute.keep_if(condition, fn, otherwise, state)
    return tf.cond(tf.convert_to_tensor(condition), fn, otherwise)


class Function:
    """Compiles `fn`, which maps a nest of tensors to a list of tensors and may change variables.

    It is called with arrays and returns arrays. With `jit="auto"` it uses XLA unless that fails, and with
    `jit="convolutions"` likewise, but for optimizer steps alone.
    """

    def __init__(self, fn: Callable[[Any], Any], state: Sequence[Any], jit: bool | str, eager: bool) -> None:
        self._fn, self._jit, self._eager = fn, jit, eager
        self._traces: dict[Any, Any] = {}
        self._proven = isinstance(jit, bool)

    def trace(self, inputs: Any) -> None:
        self._traced(inputs, keras.tree.flatten(inputs))

    def __call__(self, inputs: Any) -> Arrays:
        if self._eager:
            return [np.asarray(tensor) for tensor in self._fn(keras.tree.map_structure(tf.constant, inputs))]
        arrays = keras.tree.flatten(inputs)
        call = self._traced(inputs, arrays)
        try:
            outputs = call(arrays)
        except _XLA_REFUSALS:
            # XLA refuses a graph before it runs any of it, so the refused step has changed no weight.
            if self._proven:
                raise
            warnings.warn("XLA cannot compile this agent. It runs as with `jit_compile=False`.", stacklevel=2)
            self._jit, self._proven, self._traces = False, True, {}
            return self(inputs)
        self._proven = True
        return [tensor.numpy() for tensor in outputs]

    def _traced(self, inputs: Any, arrays: Arrays) -> Any:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if key not in self._traces:
            structure = keras.tree.map_structure(lambda _: 0, inputs)
            fn = self._fn
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
            context, whole = contextvars.copy_context(), self._jit in (True, "auto")
            context.run(_fuses_optimizers.set, self._jit == "convolutions")
            concrete = context.run(_trace, lambda *flat: fn(keras.tree.pack_sequence_as(structure, flat)), specs, whole)
            self._traces[key] = private.direct_call(concrete)
        return self._traces[key]


class Inference:
    """Compiles `fn(scalars, *batches)`, which changes no variable, once for batches of every size.

    A small network runs as a `NumpyProgram`, since calling TensorFlow would take ten times as long. Any other
    runs with XLA on a few rows, where `jit` and its ops allow, and otherwise as a plain graph.
    """

    def __init__(
        self, fn: Callable[..., Any], example: Arrays, state: Sequence[Any], jit: bool | str, eager: bool
    ) -> None:
        self._fn, self._eager = fn, eager
        self.program: NumpyProgram | None = None
        self._fused: Any = None
        if eager:
            return
        scalars, *batches = example
        specs = [tf.TensorSpec(scalars.shape, scalars.dtype)]
        specs += [tf.TensorSpec((None, *batch.shape[1:]), batch.dtype) for batch in batches]
        concrete = _trace(fn, specs, jit=False)
        self._call = private.direct_call(concrete)
        try:
            self.program = NumpyProgram(concrete)
        except Untranslatable:
            if jit:
                self._fused = private.direct_call(_trace(fn, specs, jit=True))
                try:
                    self._fused(example)
                except _XLA_REFUSALS:
                    self._fused = None
            return
        handles = self.program.handles
        self._read = private.direct_read(*map(list, zip(*handles))) if handles else list

    def bind(self, scalars: np.ndarray) -> Callable[..., Arrays]:
        """A function of the batches alone, good until a variable changes."""
        if self._eager:
            return lambda *batches: [np.asarray(t) for t in self._fn(*map(tf.constant, (scalars, *batches)))]
        if self.program is not None:
            return self.program.bind(scalars, self._read())

        def on_arrays(call: Any) -> Callable[..., Arrays]:
            return lambda *batches: [tensor.numpy() for tensor in call((scalars, *batches))]

        plain = on_arrays(self._call)
        few = on_powers_of_two(on_arrays(self._fused)) if self._fused else plain
        return lambda *batches: (few if len(batches[0]) <= _FEW_ROWS else plain)(*batches)


def _trace(fn: Callable[..., Any], specs: Sequence[tf.TensorSpec], jit: bool) -> Any:
    def flat(*tensors: Any) -> list[Any]:
        return [tf.convert_to_tensor(output) for output in fn(*tensors)]

    return tf.function(flat, jit_compile=jit, autograph=False).get_concrete_function(*specs)
