"""Floats that reach compiled code as arguments, so that agents that differ only in them share a program."""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasrl._types import Tensor

_tracing = contextvars.ContextVar("tracing", default=False)
# TensorFlow writes a captured tensor of up to 128 elements into the graph, and passes a larger one in.
_PASSED_IN = 129


@contextlib.contextmanager
def as_arguments() -> Iterator[None]:
    """Around the trace of a function whose program may be shared."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def as_argument(value: float) -> float:
    return Argument(value) if _tracing.get() else value


def _arithmetic(apply: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(ours: float, other: object) -> Any:
        if type(other) not in (int, float, bool, Argument):
            return NotImplemented
        pair = float(ours), float(other)  # type: ignore[arg-type]
        result = apply(*reversed(pair)) if reflected else apply(*pair)
        return Argument(result) if isinstance(result, float) else result

    return method


class Argument(float):
    """A float in every way, until TensorFlow or JAX asks for it as a float32 tensor.

    Any other use, such as an `if` or `math.log`, shapes the trace as a plain float does. That trace is then shared
    with fewer agents, and is still right.
    """

    # So that Keras and JAX promote it as they do a Python float.
    dtype, weak_type = float, True

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)

    def __neg__(self) -> float:
        return Argument(-float(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> Any:
        # NumPy would take a subclass for a float64, and widen a float32 array.
        return getattr(ufunc, method)(*(float(x) if isinstance(x, Argument) else x for x in inputs), **options)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        import tensorflow as tf

        if not _tracing.get() or dtype not in (None, tf.float32):
            return tf.convert_to_tensor(float(self), dtype)
        with tf.init_scope():
            held = tf.constant(np.full(_PASSED_IN, float(self), np.float32))
        return tf.raw_ops.GatherV2(params=held, indices=0, axis=0)

    def __jax_array__(self) -> Tensor:
        import jax

        if not _tracing.get() or keras.config.floatx() != "float32":
            return jax.numpy.asarray(float(self))
        with jax.ensure_compile_time_eval():
            # Weakly typed, and no scalar, which JAX would write into the program.
            held = jax.numpy.full((1,), float(self))
        return held[0]
