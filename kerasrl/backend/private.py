"""Every private name of Keras and TensorFlow that kerasrl uses. `test_private.py` pins each one."""

import contextlib
import copy
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from kerasrl._types import Nest, Tensor
from kerasrl.backend.newer import ScheduleFreeAdamW

DirectCall = Callable[[Sequence[np.ndarray]], list[Tensor]]

# The files in a `BackupAndRestore` folder.
BACKUP_WEIGHTS = "latest.weights.h5"
BACKUP_EPOCH = "training_metadata.json"
LEARNING_RATE_SOURCE = "_learning_rate"
# Whether each variable decays. It is a new object after each change.
DECAY_TABLE = "_weight_decay_by_var_key"


def learning_rate_source(optimizer: keras.Optimizer) -> object:
    """An optimizer's schedule, where `learning_rate` gives only its present value."""
    return getattr(optimizer, LEARNING_RATE_SOURCE)


def metric_direction(metric: keras.Metric) -> str:
    return "max" if getattr(metric, "_direction", None) == "up" else "min"


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """What `Model.layers` gives, for any layer."""
    return layer._flatten_layers(include_self=False, recursive=False)


def producer(tensor: keras.KerasTensor) -> tuple[keras.Operation, Sequence[Nest], dict[str, Nest], int]:
    """The layer or op that made a symbolic tensor, its arguments, and which of its outputs the tensor is."""
    operation, node, index = tensor._keras_history
    arguments = operation._inbound_nodes[node].arguments
    return operation, arguments.args, arguments.kwargs, index


def is_in_archive(store: object) -> bool:
    """Whether the store that Keras gave a saving hook is a member of a `.keras` file."""
    return getattr(store, "archive", None) is not None


def undo_changes(layer: keras.Layer) -> Callable[[], None]:
    """A function that gives a layer back the attributes, layers and variables that it has now."""
    attributes, tracker, was_locked = dict(vars(layer)), layer._tracker, layer._tracker.locked
    tracked = {name: list(store) for name, (_, store) in tracker.config.items()}

    def undo() -> None:
        vars(layer).clear()
        vars(layer).update(attributes)
        for name, (_, store) in tracker.config.items():
            store[:] = tracked[name]
            tracker.stored_ids[name] = set(map(id, store))
        tracker.locked = was_locked

    return undo


def replace_jax_value(variable: keras.Variable, value: Tensor) -> None:
    """`variable.assign` without its checks, which for a small agent outlast the update itself."""
    variable._value = value
    if variable.value is not value:
        variable.assign(value)


class Registered:
    """Definitions of functions, which TensorFlow knows by name for as long as this lives. `name` is the last one's."""

    def __init__(self, definitions: Iterable[Any]) -> None:
        from tensorflow.python.eager import context

        eager = context.context()
        for definition in definitions:
            eager.add_function_def(definition)
            self.name: str = definition.signature.name
            weakref.finalize(self, eager.remove_function, self.name).atexit = False


@functools.cache
def can_register() -> bool:
    """Whether `Registered` and `has_own_state` work. If not, each agent compiles for itself."""
    with contextlib.suppress(Exception):
        known = _known_function()
        definition = copy.deepcopy(known.function_def)
        definition.signature.name = "kerasrl_known"
        return _gives_known_answer(_private_call(known, Registered([definition]))) and has_own_state("RandomUniform")
    return False


@functools.cache
def has_own_state(op: str) -> bool:
    """Whether this kind of op keeps a state, other than in a resource that it is given."""
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(op)
    return definition.is_stateful and all(given.type != tf.resource.as_datatype_enum for given in definition.input_arg)


def direct_call(concrete: Any, program: Registered | None = None) -> DirectCall:
    """Runs a concrete `tf.function`, or an equal `program`, on arrays of its exact dtypes, in a fifth of the time.

    Where TensorFlow's private names are missing or act otherwise, it is the public call.
    """
    import tensorflow as tf

    with contextlib.suppress(Exception):
        if _gives_known_answer(_private_call(_known_function())):
            return _private_call(concrete, program)
    _warn_of_fallback()
    return lambda arrays: list(concrete(*map(tf.constant, arrays)))


def direct_read(variables: Sequence[tuple[Tensor, Any]]) -> Callable[[], list[np.ndarray]]:
    """Reads variables, given as handles and dtypes, in one op and without copying. It falls back likewise."""
    import tensorflow as tf

    def public() -> list[np.ndarray]:
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy() for handle, dtype in variables]

    if not variables:
        return public
    with contextlib.suppress(Exception):
        read = _private_read(variables)
        if all(ours.tobytes() == theirs.tobytes() for ours, theirs in zip(read(), public(), strict=True)):
            return read
    _warn_of_fallback()
    return public


def _private_call(concrete: Any, program: Registered | None = None) -> DirectCall:
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework.ops import EagerTensor

    # Named in full, or each tensor takes an op to place it.
    eager, host = context.context(), "/job:localhost/replica:0/task:0/device:CPU:0"
    name, captured, outputs = (program or concrete).name, concrete.captured_inputs, len(concrete.outputs)

    # The default argument keeps the function alive, and so registered.
    def call(arrays: Sequence[np.ndarray], _function: object = program or concrete) -> list[Tensor]:
        tensors = [EagerTensor(array, host) for array in arrays]
        return execute.quick_execute(name, outputs, tensors + captured, None, eager)

    return call


def _private_read(variables: Sequence[tuple[Tensor, Any]]) -> Callable[[], list[np.ndarray]]:
    from tensorflow.python.eager import context, execute

    eager, handles = context.context(), [handle for handle, _ in variables]
    attributes = ("N", len(handles), "dtypes", [dtype.as_datatype_enum for _, dtype in variables])

    def read() -> list[np.ndarray]:
        tensors = execute.quick_execute("_ReadVariablesOp", len(handles), handles, attributes, eager)
        return [tensor._numpy() for tensor in tensors]

    return read


@functools.cache
def _known_function() -> Any:
    """`[x + 3, x * 3]`, where 3 is captured, as an agent's variables are."""
    import tensorflow as tf

    three = tf.constant(3.0)
    return tf.function(lambda x: [x + three, x * three], autograph=False).get_concrete_function(tf.TensorSpec(()))


def _gives_known_answer(call: DirectCall) -> bool:
    return [float(output) for output in call([np.array(2, np.float32)])] == [5, 6]


def _warn_of_fallback() -> None:
    message = (
        "This TensorFlow has changed the calls that make short cycles quick. kerasrl uses its slower, public ones."
    )
    warnings.warn(message, stacklevel=1)


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that an optimizer was built for, in the order of its slots."""
    return list(optimizer._trainable_variables)


def adam_slots(optimizer: keras.Optimizer, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    """The running mean of a variable's gradient, and of its square."""
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable, with the average that `use_ema` keeps of it."""
    slots = getattr(optimizer, "_model_variables_moving_average", ()) if optimizer.use_ema else ()
    return [(variable, slot) for variable, slot in zip(trained_by(optimizer), slots) if slot is not None]


def schedule_free_copies(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each variable, with the copy that `ScheduleFreeAdamW` made of it when it was built."""
    slots = getattr(optimizer, "_momentums", ()) if isinstance(optimizer, ScheduleFreeAdamW) else ()
    return [(variable, slot) for variable, slot in zip(trained_by(optimizer), slots) if slot is not None]


def optimizer_map(optimizer: keras.Optimizer) -> Callable[[keras.Variable], keras.Optimizer]:
    """What a `MultiOptimizer` was made with."""
    return optimizer._optimizer_map


def variable_key(optimizer: keras.Optimizer, variable: keras.Variable) -> Hashable:
    """What an optimizer knows a variable by."""
    return optimizer._var_key(variable)


def decay_exclusions(optimizer: keras.Optimizer) -> tuple[set[Hashable], re.Pattern[str] | None]:
    """What `exclude_from_weight_decay` was told: the keys of variables, and a pattern of names."""
    own = vars(optimizer)
    return set(own.get("_exclude_from_weight_decay", ())), own.get("_exclude_from_weight_decay_pattern")


def set_decay_exclusions(optimizer: keras.Optimizer, keys: set[Hashable], pattern: re.Pattern[str] | None) -> None:
    """`exclude_from_weight_decay`, also for an optimizer that is built."""
    own = vars(optimizer)
    own["_exclude_from_weight_decay"], own["_exclude_from_weight_decay_pattern"] = keys, pattern
    if DECAY_TABLE in own:
        excluded = optimizer._is_excluded_from_weight_decay
        own[DECAY_TABLE] = {variable_key(optimizer, v): not excluded(v) for v in trained_by(optimizer)}
