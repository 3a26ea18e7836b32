"""Every private name of Keras and TensorFlow that kerasrl uses. `test_private.py` pins each one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# The files in a `BackupAndRestore` folder.
BACKUP_WEIGHTS = "latest.weights.h5"
BACKUP_EPOCH = "training_metadata.json"


def learning_rate_source(optimizer: Any) -> Any:
    """An optimizer's schedule, where `learning_rate` gives only its present value."""
    return optimizer._learning_rate


def metric_direction(metric: Any) -> str:
    return "max" if getattr(metric, "_direction", None) == "up" else "min"


def inner_layers(layer: Any) -> list[Any]:
    """What `Model.layers` gives, for any layer."""
    return layer._flatten_layers(include_self=False, recursive=False)


def producer(tensor: Any) -> tuple[Any, Sequence[Any], dict[str, Any], int]:
    """The layer or op that made a symbolic tensor, its arguments, and which of its outputs the tensor is."""
    operation, node, index = tensor._keras_history
    arguments = operation._inbound_nodes[node].arguments
    return operation, arguments.args, arguments.kwargs, index


def replace_jax_value(variable: Any, value: Any) -> None:
    """`variable.assign` without its checks, which for a small agent outlast the update itself."""
    variable._value = value


def direct_call(concrete: Any) -> Callable[[Sequence[np.ndarray]], list[Any]]:
    """Runs a concrete `tf.function` on arrays of its exact dtypes, in a fifth of the public call's time."""
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework.ops import EagerTensor

    # Named in full, or each tensor takes an op to place it.
    eager, host = context.context(), "/job:localhost/replica:0/task:0/device:CPU:0"
    name, captured, outputs = concrete.name, concrete.captured_inputs, len(concrete.outputs)

    # The default argument keeps the function alive, and so registered.
    def call(arrays: Sequence[np.ndarray], _function: Any = concrete) -> list[Any]:
        tensors = [EagerTensor(array, host) for array in arrays]
        return execute.quick_execute(name, outputs, tensors + captured, None, eager)

    return call


def direct_read(handles: list[Any], dtypes: list[Any]) -> Callable[[], list[np.ndarray]]:
    """Reads variables in one op and without copying, in a fifth of the time of a function that does so."""
    from tensorflow.python.eager import context, execute

    eager, attributes = context.context(), ("N", len(handles), "dtypes", [dtype.as_datatype_enum for dtype in dtypes])

    def read() -> list[np.ndarray]:
        tensors = execute.quick_execute("_ReadVariablesOp", len(handles), handles, attributes, eager)
        return [tensor._numpy() for tensor in tensors]

    return read
