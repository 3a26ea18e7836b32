"""The TensorFlow backend."""

import contextlib
import contextvars
import gc
import warnings
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasrl._types import Nest, Tensor
from kerasrl.backend import distribute, floats, private
from kerasrl.backend.nests import arrays_of, filled, outline
from kerasrl.backend.numpy_program import NumpyProgram, Untranslatable
from kerasrl.backend.padding import on_powers_of_two
from kerasrl.backend.tensorflow_adam import adam_in_one_op
from kerasrl.backend.tensorflow_graphs import shared_call

SCALES_LOSS = True
# The `jit` for a small function that is called a few thousand times.
QUICKEST_TO_COMPILE = False
Arrays = list[np.ndarray]
Devices = distribute.Devices
replica: Callable[[], tuple[Tensor, int]] = distribute.replica
total: Callable[[Tensor], Tensor] = distribute.total
own_rows: Callable[[Tensor], Tensor] = distribute.own_rows
_XLA_REFUSALS = tf.errors.InvalidArgumentError, tf.errors.UnimplementedError
# Up to this many, XLA runs a CNN up to four times as fast. Beyond, it gains nothing.
_FEW_ROWS = 16
_fuses_optimizers = contextvars.ContextVar("fuses_optimizers", default=False)


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def require_usual_settings() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "kerasrl needs eager execution, as Keras 3 does. Remove the call of `tf.compat.v1.disable_eager_execution` "
            "or `disable_v2_behavior`, and do not make or fit an agent inside a `tf.function`."
        )


def reader(variables: Sequence[keras.Variable]) -> Callable[[], Arrays]:
    """A quick way to read these variables' present values."""
    values = [variable.value for variable in variables]
    if tf.distribute.has_strategy():
        return lambda: [value.numpy() for value in values]
    return private.direct_read([(value.handle, value.dtype) for value in values])


def read(variable: keras.Variable) -> np.ndarray:
    """`variable.numpy()`, in a third of the time."""
    if isinstance(value := variable.value, tf.distribute.DistributedValues):
        return np.asarray(value.numpy())
    return np.asarray(tf.raw_ops.ReadVariableOp(resource=value.handle, dtype=value.dtype))


def write(variable: keras.Variable, array: np.ndarray) -> None:
    """`variable.assign`, in a seventh of the time, for an array of its exact shape and dtype."""
    if isinstance(value := variable.value, tf.distribute.DistributedValues):
        variable.assign(array)
    else:
        tf.raw_ops.AssignVariableOp(resource=value.handle, value=array, validate_shape=True)


def argmax(values: Tensor) -> Tensor:
    """Along the last axis. Keras's adds six ops to rank -0.0 below 0.0, which LiteRT and ONNX do not have."""
    return tf.argmax(values, axis=-1, output_type=tf.int32)


def gradients(
    fn: Callable[[], Nest], variables: Sequence[keras.Variable], state: Sequence[keras.Variable]
) -> tuple[Nest, list[Tensor]]:
    """For `loss, aux = fn()`: `aux`, and the gradients of `loss`."""
    watched = [variable.value for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(watched)
        loss, aux = fn()
        if (replicas := replica()[1]) > 1:
            loss /= replicas
    return aux, tape.gradient(loss, watched)


def apply(optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Sequence[keras.Variable]) -> None:
    """`optimizer.apply`. Where a `Function` leaves convolutions to TensorFlow, XLA still fuses this step."""
    is_dense = all(isinstance(grad, tf.Tensor) for grad in grads)
    with adam_in_one_op(optimizer) if is_dense else contextlib.nullcontext():
        if _fuses_optimizers.get() and is_dense:
            tf.function(lambda flat: optimizer.apply(flat, variables), jit_compile=True, autograph=False)(list(grads))
        else:
            optimizer.apply(grads, variables)


def loop(goes_on: Callable[..., Nest], body: Callable[..., Nest], carry: Nest, state: Sequence[keras.Variable]) -> Nest:
    """Runs `carry = body(*carry)` while `goes_on(*carry)`."""
    return tf.while_loop(goes_on, body, tuple(carry), parallel_iterations=1)


def when(
    condition: Tensor, fn: Callable[[], Nest], otherwise: Callable[[], Nest], state: Sequence[keras.Variable]
) -> Nest:
    if replica()[1] > 1:
        return distribute.keep_if(condition, fn, otherwise, state)
    return tf.cond(tf.convert_to_tensor(condition), fn, otherwise)


def branch(condition: Tensor, fn: Callable[[], Nest], otherwise: Nest, state: Sequence[keras.Variable]) -> Nest:
    """`fn()` if the condition holds, and else the tensors `otherwise`. Unlike `when`, it is for few variables."""
    return filled(otherwise, arrays_of(tf.cond(condition, lambda: arrays_of(fn()), lambda: arrays_of(otherwise))))


def scan(
    body: Callable[[Nest, Tensor], tuple[Nest, Nest]], carry: Nest, rows: Tensor, state: Sequence[keras.Variable]
) -> tuple[Nest, Nest]:
    """Runs `carry, output = body(carry, row)` for each row. Returns the last carry, and the outputs stacked."""
    return scan_while(lambda now, index: (*body(now, gather(rows, index)), None), carry, rows.shape[0], state)


def recur(
    body: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], first: Tensor, length: int, state: Sequence[keras.Variable]
) -> tuple[Tensor, Tensor]:
    """`scan` over the numbers below `length`, with outputs like the one tensor that it carries. It has a gradient."""

    def step(time: Tensor, carry: Tensor, outputs: tf.TensorArray) -> Nest:
        carry, output = body(carry, time)
        return time + 1, carry, outputs.write(time, output)

    start = tf.constant(0), first, tf.TensorArray(first.dtype, length, element_shape=first.shape)
    _, last, outputs = tf.while_loop(
        lambda time, *_: time < length, step, start, parallel_iterations=1, maximum_iterations=length
    )
    return last, outputs.stack()


def scan_while(
    body: Callable[[Nest, Tensor], tuple[Nest, Nest, Tensor]], carry: Nest, most: int, state: Sequence[keras.Variable]
) -> tuple[Nest, Nest]:
    """Runs `carry, output, goes_on = body(carry, index)` up to `most` times. Outputs that it did not reach are 0."""
    outlines = []

    def flat(index: Tensor, arrays: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        following, output, goes_on = body(filled(carry, arrays), index)
        outlines.append(outline(output))
        return arrays_of(following), arrays_of(output), goes_on

    # Traced by itself, since the loop needs the shapes of the outputs before it starts.
    first = [tf.convert_to_tensor(array) for array in arrays_of(carry)]
    turn = tf.function(flat, autograph=False).get_concrete_function(tf.constant(0), first)
    _, outputs, may_stop = turn.structured_outputs
    stacks = [tf.zeros((most, *output.shape), output.dtype) for output in outputs]

    def step(index: Tensor, goes_on: Tensor, arrays: list[Tensor], stacks: list[Tensor]) -> Nest:
        arrays, outputs, wants_more = turn(index, arrays)
        place, rows = tf.reshape(index, (1, 1)), [tf.raw_ops.Pack(values=[row]) for row in outputs]
        stacks = [tf.tensor_scatter_nd_update(stack, place, row) for stack, row in zip(stacks, rows)]
        return index + 1, goes_on if may_stop is None else wants_more, arrays, stacks

    def is_due(index: Tensor, goes_on: Tensor, *_: object) -> Tensor:
        return index < most if may_stop is None else tf.logical_and(index < most, goes_on)

    _, _, last, stacks = tf.while_loop(is_due, step, (0, True, first, stacks), parallel_iterations=1)
    return filled(carry, last), filled(outlines[0], stacks)


def scatter(variable: keras.Variable, index: Tensor, rows: Tensor) -> None:
    """Writes rows of a variable in place."""
    variable.value.scatter_nd_update(tf.expand_dims(index, 1), rows)


def gather(value: Tensor, index: Tensor) -> Tensor:
    """Reads rows of a tensor, or of a variable's `value` without a copy of the rest. No index is negative."""
    return tf.gather(value, index)


def register_container(kind: type, flatten: Callable[..., Nest], unflatten: Callable[..., Nest]) -> None:
    """TensorFlow needs no telling of a class that holds tensors."""


def copies(*_: object) -> Nest:
    raise ValueError("This environment needs the JAX backend.")


class Function:
    """Compiles `fn`, which maps a nest of tensors to a list of tensors and may change variables.

    It is called with arrays and returns arrays. With `jit="auto"` it uses XLA unless that fails, and with
    `jit="convolutions"` likewise, but for optimizer steps alone.
    """

    def __init__(
        self,
        fn: Callable[[Nest], Nest],
        state: Sequence[keras.Variable],
        jit: bool | str,
        eager: bool,
        buffers: Sequence[keras.Variable] = (),
    ) -> None:
        self._fn, self._jit, self._eager = fn, jit, eager
        self._traces: dict[object, private.DirectCall] = {}
        self._proven = isinstance(jit, bool)

    def trace(self, inputs: Nest) -> None:
        self._traced(inputs, arrays_of(inputs))

    def __call__(self, inputs: Nest) -> Arrays:
        arrays = arrays_of(inputs)
        if self._eager:
            return [np.asarray(tensor) for tensor in self._fn(filled(inputs, map(tf.constant, arrays)))]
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

    def _traced(self, inputs: Nest, arrays: Arrays) -> private.DirectCall:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if key not in self._traces:
            fn, structure = self._fn, outline(inputs)
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
            context, whole = contextvars.copy_context(), self._jit in (True, "auto")
            context.run(_fuses_optimizers.set, self._jit == "convolutions")
            concrete = context.run(_trace, lambda *flat: fn(filled(structure, flat)), specs, whole)
            self._traces[key] = shared_call(concrete)
        return self._traces[key]


class Inference:
    """Compiles `fn(fixed, batches)`, which changes no variable, once for batches of every size.

    A small network runs as a `NumpyProgram`, since calling TensorFlow would take ten times as long. Any other
    runs with XLA on a few rows, where `jit` and its ops allow, and otherwise as a plain graph.
    """

    def __init__(
        self,
        fn: Callable[..., Nest],
        fixed: Sequence[np.ndarray],
        example: Arrays,
        state: Sequence[keras.Variable],
        jit: bool | str,
        eager: bool,
    ) -> None:
        self._fn, self._eager = fn, eager
        self.program: NumpyProgram | None = None
        self._fused: private.DirectCall | None = None
        if eager:
            return
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in fixed]
        # An empty axis in the example is a set's, which has any size.
        specs += [tf.TensorSpec((None, *(size or None for size in batch.shape[1:])), batch.dtype) for batch in example]

        def flat(*tensors: Tensor) -> list[Tensor]:
            return fn(tensors[: len(fixed)], tensors[len(fixed) :])

        concrete = _trace(flat, specs, jit=False)
        self._call = shared_call(concrete)
        try:
            self.program = NumpyProgram(concrete, len(fixed))
        except (Untranslatable, AttributeError):
            # The second, if a graph is no longer made as the translator expects.
            if jit and all(batch.size for batch in example):
                self._fused = shared_call(_trace(flat, specs, jit=True))
                try:
                    self._fused([*fixed, *example])
                except _XLA_REFUSALS:
                    self._fused = None
            return
        self._read = private.direct_read(self.program.handles)

    def bind(self, get_fixed: Callable[[], Sequence[np.ndarray]]) -> Callable[..., Arrays]:
        """A function of the batches alone, good until a variable changes."""
        if self.program is not None:
            return self.program.bind(get_fixed() if self.program.reads_fixed else (), self._read())
        fixed = get_fixed()
        if self._eager:
            constants = list(map(tf.constant, fixed))
            return lambda *batches: [np.asarray(t) for t in self._fn(constants, list(map(tf.constant, batches)))]

        def on_arrays(call: private.DirectCall) -> Callable[..., Arrays]:
            return lambda *batches: [tensor.numpy() for tensor in call((*fixed, *batches))]

        plain = on_arrays(self._call)
        few = on_powers_of_two(on_arrays(self._fused)) if self._fused else plain
        return lambda *batches: (few if len(batches[0]) <= _FEW_ROWS else plain)(*batches)


def _trace(
    fn: Callable[..., Nest], specs: Sequence[tf.TensorSpec], jit: bool
) -> tf.types.experimental.ConcreteFunction:
    def flat(*tensors: Tensor) -> list[Tensor]:
        return [tf.convert_to_tensor(output) for output in fn(*tensors)]

    # Tracing makes enough objects to start full garbage collections, which take a third of its time and free little.
    collects = gc.isenabled()
    gc.disable()
    try:
        with floats.as_arguments():
            return tf.function(flat, jit_compile=jit, autograph=False).get_concrete_function(*specs)
    finally:
        if collects:
            gc.enable()
