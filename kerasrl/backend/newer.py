"""What only newer versions of Keras have."""

from typing import Any

import keras

from kerasrl._types import Nest


class _Absent:
    """Stands for a class that this Keras lacks, and has no instances."""


MultiOptimizer: Any = getattr(keras.optimizers, "MultiOptimizer", _Absent)
OptimizerMap: Any = getattr(keras.optimizers, "OptimizerMap", _Absent)
ScheduleFreeAdamW: Any = getattr(keras.optimizers, "ScheduleFreeAdamW", _Absent)
OrbaxCheckpoint: Any = getattr(keras.callbacks, "OrbaxCheckpoint", _Absent)


def with_all_inputs(outputs: Nest, inputs: Nest) -> Nest:
    """The outputs, in a form that Keras takes for a model even if an encoder has left one of the inputs unused."""
    try:
        keras.Function(inputs, outputs)
    except ValueError:
        return _Ignoring()(outputs, inputs)
    return outputs


class _Ignoring(keras.Operation):
    def call(self, outputs: Nest, inputs: Nest) -> Nest:
        return outputs

    def compute_output_spec(self, outputs: Nest, inputs: Nest) -> Nest:
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), outputs)
