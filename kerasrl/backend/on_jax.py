"""The JAX backend. Variables live in a `keras.StatelessScope` while a function is traced."""

import contextlib
import sys
from collections.abc import Callable, Sequence

import jax
import keras
import numpy as np

from kerasrl._types import Nest, Tensor
from kerasrl.backend import private
from kerasrl.backend.jax_copies import Copies
from kerasrl.backend.jax_traces import SharedJit
from kerasrl.backend.padding import on_powers_of_two

# Keras's LossScaleOptimizer assigns variables inside `ops.cond`, which JAX does not allow.
SCALES_LOSS = False
QUICKEST_TO_COMPILE = True
copies = Copies
# Its jitted functions, such as `where`, and its `cond` take only arrays and such nodes.
register_container = jax.tree_util.register_pytree_node
Arrays = list[np.ndarray]


class Devices:
    """One device. Sharding is TensorFlow's alone."""

    distributed = False

    def __init__(self) -> None:
        if "tensorflow" in sys.modules and sys.modules["tensorflow"].distribute.has_strategy():
            raise ValueError("A `tf.distribute` strategy needs the TensorFlow backend. Set KERAS_BACKEND=tensorflow.")

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def require_own(self, variables: Sequence[keras.Variable]) -> None:
        pass

    def run(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        return step(data)


def replica() -> tuple[int, int]:
    return 0, 1


def own_rows(rows: Tensor) -> Tensor:
    return rows


def total(value: Tensor) -> Tensor:
    return value


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def require_usual_settings() -> None:
    pass


def reader(variables: Sequence[keras.Variable]) -> Callable[[], Arrays]:
    return lambda: [np.asarray(variable.value) for variable in variables]


def read(variable: keras.Variable) -> np.ndarray:
    return np.asarray(variable.value)


def write(variable: keras.Variable, array: np.ndarray) -> None:
    private.replace_jax_value(variable, jax.device_put(array))


def argmax(values: Tensor) -> Tensor:
    return jax.numpy.argmax(values, axis=-1)


def gradients(
    fn: Callable[[], Nest], variables: Sequence[keras.Variable], state: Sequence[keras.Variable]
) -> tuple[Nest, list[Tensor]]:
    """For `loss, aux = fn()`: `aux`, and the gradients of `loss`."""
    chosen = {id(variable) for variable in variables}
    others = [variable for variable in state if id(variable) not in chosen]
    fixed = _values(others)

    def loss_of(values: list[Tensor]) -> Nest:
        (loss, aux), after = _run(fn, [*others, *variables], fixed + values)
        return loss, (aux, _changes(fixed, after))

    grads, (aux, changes) = jax.grad(loss_of, has_aux=True)(_values(variables))
    for index, value in changes.items():
        others[index].assign(value)
    return aux, grads


def apply(optimizer: keras.Optimizer, grads: Sequence[Tensor], variables: Sequence[keras.Variable]) -> None:
    optimizer.apply(grads, variables)


def loop(goes_on: Callable[..., Nest], body: Callable[..., Nest], carry: Nest, state: Sequence[keras.Variable]) -> Nest:
    if not isinstance(goes_on(*carry), jax.core.Tracer):
        while goes_on(*carry):
            carry = body(*carry)
        return carry
    carry, values = jax.lax.while_loop(
        lambda both: goes_on(*both[0]),
        lambda both: _run(lambda: body(*both[0]), state, both[1]),
        (carry, _values(state)),
    )
    _assign(state, values)
    return carry


def when(
    condition: Tensor, fn: Callable[[], Nest], otherwise: Callable[[], Nest], state: Sequence[keras.Variable]
) -> Nest:
    if not isinstance(condition, jax.core.Tracer):
        return fn() if condition else otherwise()
    before = _values(state)
    # Traced first and alone, to learn what it changes: only that passes through the branches.
    changed: list[int] = []

    def probe() -> None:
        changed.extend(_changes(before, _run(fn, state, before)[1]))

    jax.eval_shape(probe)

    def branch(function: Callable[[], Nest]) -> Nest:
        result, after = _run(function, state, before)
        return result, [after[index] for index in changed]

    result, values = jax.lax.cond(condition, lambda: branch(fn), lambda: branch(otherwise))
    _assign([state[index] for index in changed], values)
    return result


def branch(condition: Tensor, fn: Callable[[], Nest], otherwise: Nest, state: Sequence[keras.Variable]) -> Nest:
    before = _values(state)
    result, values = jax.lax.cond(condition, lambda: _run(fn, state, before), lambda: (otherwise, before))
    _assign(state, values)
    return result


def scan(
    body: Callable[[Nest, Tensor], tuple[Nest, Nest]], carry: Nest, rows: Tensor, state: Sequence[keras.Variable]
) -> tuple[Nest, Nest]:
    def turn(both: Nest, row: Tensor) -> Nest:
        (following, output), values = _run(lambda: body(both[0], row), state, both[1])
        return (following, values), output

    (carry, values), outputs = jax.lax.scan(turn, (carry, _values(state)), rows)
    _assign(state, values)
    return carry, outputs


def recur(
    body: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], first: Tensor, length: int, state: Sequence[keras.Variable]
) -> tuple[Tensor, Tensor]:
    return scan(body, first, jax.numpy.arange(length), state)


def scan_while(
    body: Callable[[Nest, Tensor], tuple[Nest, Nest, Tensor]], carry: Nest, most: int, state: Sequence[keras.Variable]
) -> tuple[Nest, Nest]:
    # Traced by itself, since the loop needs the shapes of the outputs before it starts.
    turn = jax.jit(lambda now, index, values: _run(lambda: body(now, index), state, values), inline=True)
    first = carry, jax.numpy.zeros((), "int32"), _values(state)
    (_, shapes, _), _ = turn.eval_shape(*first)
    stacks = jax.tree.map(lambda row: jax.numpy.zeros((most, *row.shape), row.dtype), shapes)

    def step(both: Nest) -> Nest:
        (now, index, values), stacks, _ = both
        (now, output, goes_on), values = turn(now, index, values)
        return (
            (now, index + 1, values),
            jax.tree.map(lambda stack, row: stack.at[index].set(row), stacks, output),
            goes_on,
        )

    (carry, _, values), stacks, _ = jax.lax.while_loop(
        lambda both: both[2] & (both[0][1] < most), step, (first, stacks, True)
    )
    _assign(state, values)
    return carry, stacks


def scatter(variable: keras.Variable, index: Tensor, rows: Tensor) -> None:
    variable.assign(
        jax.numpy.asarray(variable.value).at[index].set(rows, mode="promise_in_bounds", wrap_negative_indices=False)
    )


def gather(value: Tensor, index: Tensor) -> Tensor:
    return jax.numpy.asarray(value).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Function:
    """Compiles `fn`, which maps a nest of tensors to a list of tensors and may change variables.

    It is called with arrays and returns arrays. JAX always compiles with XLA. On a CPU, a `jit` of False
    or "convolutions" only leaves the loops over convolutions to Python. `buffers` are changed in place.
    """

    def __init__(
        self,
        fn: Callable[[Nest], Nest],
        state: Sequence[keras.Variable],
        jit: bool | str,
        eager: bool,
        buffers: Sequence[keras.Variable] = (),
    ) -> None:
        large = {id(variable) for variable in buffers}
        self._others, self._buffers = [variable for variable in state if id(variable) not in large], buffers
        self._state = state = [*buffers, *self._others]

        def pure(given_up: list[Tensor], values: list[Tensor], inputs: Nest) -> Nest:
            outputs, after = _run(lambda: fn(inputs), state, given_up + values)
            return outputs, _changes(given_up + values, after) | dict(enumerate(after[: len(given_up)]))

        self._fn, self._eager = fn, eager
        plain = jit in (True, "auto") or has_accelerator() or buffers
        self._pure = SharedJit(pure, donated=len(buffers), host_flow=not plain)

    def trace(self, inputs: Nest) -> None:
        self._pure.trace(_values(self._buffers), _values(self._others), inputs)

    def __call__(self, inputs: Nest) -> Arrays:
        if self._eager:
            return [np.asarray(tensor) for tensor in self._fn(jax.tree.map(jax.numpy.asarray, inputs))]
        outputs, changes = self._pure(_values(self._buffers), _values(self._others), inputs)
        for index, value in changes.items():
            private.replace_jax_value(self._state[index], value)
        return [np.asarray(tensor) for tensor in outputs]


class Inference:
    """Compiles `fn(fixed, batches)`, which changes no weight. Batches are padded to a power of two."""

    def __init__(
        self,
        fn: Callable[..., Nest],
        fixed: Sequence[np.ndarray],
        example: Arrays,
        state: Sequence[keras.Variable],
        jit: bool | str,
        eager: bool,
    ) -> None:
        def pure(values: list[Tensor], fixed: Sequence[Tensor], batches: Sequence[Tensor]) -> Nest:
            outputs, after = _run(lambda: fn(fixed, batches), state, values)
            return outputs, _changes(values, after)

        self._state, self._pure = state, pure if eager else SharedJit(pure)

    def bind(self, get_fixed: Callable[[], Sequence[np.ndarray]]) -> Callable[..., Arrays]:
        """A function of the batches alone, good until a variable changes."""
        values, fixed = _values(self._state), tuple(get_fixed())

        def call(*batches: np.ndarray) -> Arrays:
            outputs, changes = self._pure(values, fixed, batches)
            # The seeds of layers that draw noise in every call.
            for index, value in changes.items():
                values[index] = value
                private.replace_jax_value(self._state[index], value)
            return [np.array(tensor) for tensor in outputs]

        return on_powers_of_two(call)


def _values(variables: Sequence[keras.Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)


def _run(
    fn: Callable[[], Nest], variables: Sequence[keras.Variable], values: Sequence[Tensor]
) -> tuple[Nest, list[Tensor]]:
    """The result of `fn` with the variables at these values, and their values afterwards."""
    with keras.StatelessScope(list(zip(variables, values))) as scope:
        start = [scope.get_current_value(variable) for variable in variables]
        result = fn()
    after = [scope.get_current_value(variable) for variable in variables]
    return result, [given if new is old else new for given, old, new in zip(values, start, after)]


def _changes(before: Sequence[Tensor], after: Sequence[Tensor]) -> dict[int, Nest]:
    return {index: new for index, (old, new) in enumerate(zip(before, after)) if new is not old}
