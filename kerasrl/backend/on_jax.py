"""The JAX backend. Variables live in a `keras.StatelessScope` while a function is traced."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np

from kerasrl.backend import private
from kerasrl.backend.jax_host_flow import HostFlow
from kerasrl.backend.padding import on_powers_of_two

# Keras's LossScaleOptimizer assigns variables inside `ops.cond`, which JAX does not allow.
SCALES_LOSS = False
Arrays = list[np.ndarray]


class Devices:
    """One device. Sharding is TensorFlow's alone."""

    distributed = False

    def __init__(self) -> None:
        if "tensorflow" in sys.modules and sys.modules["tensorflow"].distribute.has_strategy():
            raise ValueError("A `tf.distribute` strategy needs the TensorFlow backend. Set KERAS_BACKEND=tensorflow.")

    def scope(self) -> Any:
        return contextlib.nullcontext()

    def require_own(self, variables: Sequence[Any]) -> None:
        pass

    def run(self, step: Callable[[Any], Any], data: Any) -> Any:
        return step(data)


def replica() -> tuple[int, int]:
    return 0, 1


def total(value: Any) -> Any:
    return value


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def argmax(values: Any) -> Any:
    return jax.numpy.argmax(values, axis=-1)


def gradients(fn: Callable[[], Any], variables: Sequence[Any], state: Sequence[Any]) -> tuple[Any, list[Any]]:
    """For `loss, aux = fn()`: `aux`, and the gradients of `loss`."""
    chosen = {id(variable) for variable in variables}
    others = [variable for variable in state if id(variable) not in chosen]
    fixed = _values(others)

    def loss_of(values: list[Any]) -> Any:
        (loss, aux), after = _run(fn, [*others, *variables], fixed + values)
        return loss, (aux, _changes(fixed, after))

    grads, (aux, changes) = jax.grad(loss_of, has_aux=True)(_values(variables))
    for index, value in changes.items():
        others[index].assign(value)
    return aux, grads


def apply(optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
    optimizer.apply(grads, variables)


def loop(goes_on: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, state: Sequence[Any]) -> Any:
    if not isinstance(goes_on(carry), jax.core.Tracer):
        while goes_on(carry):
            carry = body(carry)
        return carry
    carry, values = jax.lax.while_loop(
        lambda both: goes_on(both[0]),
        lambda both: _run(lambda: body(both[0]), state, both[1]),
        (carry, _values(state)),
    )
    _assign(state, values)
    return carry


def when(condition: Any, fn: Callable[[], Any], otherwise: Callable[[], Any], state: Sequence[Any]) -> Any:
    if not isinstance(condition, jax.core.Tracer):
        return fn() if condition else otherwise()
    before = _values(state)
    # Traced first and alone, to learn what it changes: only that passes through the branches.
    changed: list[int] = []

    def probe() -> None:
        changed.extend(_changes(before, _run(fn, state, before)[1]))

    jax.eval_shape(probe)

    def branch(function: Callable[[], Any]) -> Any:
        result, after = _run(function, state, before)
        return result, [after[index] for index in changed]

    result, values = jax.lax.cond(condition, lambda: branch(fn), lambda: branch(otherwise))
    _assign([state[index] for index in changed], values)
    return result


class Function:
    """Compiles `fn`, which maps a nest of tensors to a list of tensors and may change variables.

    It is called with arrays and returns arrays. JAX always compiles with XLA. On a CPU, a `jit` of False
    or "convolutions" only leaves the loops over convolutions to Python.
    """

    def __init__(self, fn: Callable[[Any], Any], state: Sequence[Any], jit: bool | str, eager: bool) -> None:
        def pure(values: list[Any], inputs: Any) -> Any:
            outputs, after = _run(lambda: fn(inputs), state, values)
            return outputs, _changes(values, after)

        self._fn, self._state, self._eager = fn, state, eager
        self._pure: Any = jax.jit(pure) if jit in (True, "auto") or has_accelerator() else HostFlow(pure)

    def trace(self, inputs: Any) -> None:
        self._pure.trace(_values(self._state), inputs)

    def __call__(self, inputs: Any) -> Arrays:
        if self._eager:
            return [np.asarray(tensor) for tensor in self._fn(jax.tree.map(jax.numpy.asarray, inputs))]
        outputs, changes = self._pure(_values(self._state), inputs)
        for index, value in changes.items():
            private.replace_jax_value(self._state[index], value)
        return [np.asarray(tensor) for tensor in outputs]


class Inference:
    """Compiles `fn(scalars, *batches)`, which changes no variable. Batches are padded to a power of two."""

    def __init__(
        self, fn: Callable[..., Any], example: Arrays, state: Sequence[Any], jit: bool | str, eager: bool
    ) -> None:
        def pure(values: list[Any], *inputs: Any) -> Any:
            return _run(lambda: fn(*inputs), state, values)[0]

        self._state, self._pure = state, pure if eager else jax.jit(pure)

    def bind(self, scalars: np.ndarray) -> Callable[..., Arrays]:
        """A function of the batches alone, good until a variable changes."""
        values = _values(self._state)
        return on_powers_of_two(lambda *batches: [np.array(t) for t in self._pure(values, scalars, *batches)])


def _values(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


def _run(fn: Callable[[], Any], variables: Sequence[Any], values: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The result of `fn` with the variables at these values, and their values afterwards."""
    with keras.StatelessScope(list(zip(variables, values))) as scope:
        start = [scope.get_current_value(variable) for variable in variables]
        result = fn()
    after = [scope.get_current_value(variable) for variable in variables]
    return result, [given if new is old else new for given, old, new in zip(values, start, after)]


def _changes(before: Sequence[Any], after: Sequence[Any]) -> dict[int, Any]:
    return {index: new for index, (old, new) in enumerate(zip(before, after)) if new is not old}
