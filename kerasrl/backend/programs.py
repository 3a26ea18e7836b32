"""What a function compiles to, so that two traces of it can be compared."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import keras

from kerasrl._types import Nest, Tensor

Traced = Callable[[Nest], list[Tensor]]


@dataclass
class Program:
    """Equal for two traces with the same operations, constants and variables, whatever the variables hold.

    Attributes:
        variables: Those that a compiled function of it must be given.
        captured: The objects that it reads, kept so that no other takes the `identities`.
    """

    digest: bytes
    identities: list[int]
    variables: list[keras.Variable] = field(compare=False)
    captured: Sequence[object] = field(compare=False)


def program_of(fn: Traced, example: Nest, variables: Sequence[keras.Variable]) -> Program:
    """Traces `fn` for inputs like `example`. `variables` are the function's own, and count by their position alone."""
    return (_on_jax if keras.backend.backend() == "jax" else _on_tensorflow)(fn, example, list(variables))


class _Recording(keras.StatelessScope):
    """Notes each variable that is read or assigned, wherever it is kept."""

    def __init__(self, mapping: Iterable[tuple[keras.Variable, Tensor]]) -> None:
        self.seen: dict[int, keras.Variable] = {}
        super().__init__(list(mapping))

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.seen[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.seen[id(update[0])] = update[0]
        super().add_update(update)


def _on_jax(fn: Traced, example: Nest, own: list[keras.Variable]) -> Program:
    import jax

    def lower(variables: list[keras.Variable]) -> tuple[str, list[keras.Variable]]:
        known, found = set(map(id, variables)), list[keras.Variable]()

        def pure(values: list[Tensor], inputs: Nest) -> list[Tensor]:
            with _Recording(zip(variables, values)) as scope:
                outputs = fn(inputs)
            found.extend(variable for key, variable in scope.seen.items() if key not in known)
            return outputs

        specs = [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in variables]
        return jax.jit(pure).lower(specs, example).as_text(), found

    text, found = lower(own)
    if found:
        # Their values were constants in the first trace.
        text, _ = lower(own + found)
    return Program(hashlib.sha256(text.encode()).digest(), list(map(id, found)), own + found, found)


def _on_tensorflow(fn: Traced, example: Nest, own: list[keras.Variable]) -> Program:
    import tensorflow as tf

    from kerasrl.backend.tensorflow_graphs import Graph

    specs = keras.tree.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), example)
    concrete = tf.function(lambda inputs: fn(inputs), autograph=False).get_concrete_function(specs)
    digest = hashlib.sha256(Graph(concrete).name.encode())
    handles, own_handles = [], {id(variable.value.handle) for variable in own}
    for tensor in concrete.captured_inputs:
        if tensor.dtype != tf.resource:
            digest.update(tf.io.serialize_tensor(tensor).numpy())
        elif id(tensor) not in own_handles:
            handles.append(tensor)
    return Program(digest.digest(), list(map(id, handles)), own, handles)
