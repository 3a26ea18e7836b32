"""A script's Keras models: checks of their shapes, and their inputs in the form that a learner expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from gymnasium import spaces

from kerasrl import _checks
from kerasrl._types import Nest


def check_model(name: str, model: keras.Model, width: int) -> keras.Model:
    _checks.refuse_legacy_keras(name, model)
    _checks.instance_of(keras.Model, "keras.Sequential([...])")(name, model)
    if not getattr(model, "inputs", None):
        raise ValueError(f"Expected `{name}` to declare its input. Start it with a `keras.Input`.")
    if (shapes := [tuple(output.shape[1:]) for output in model.outputs]) != [(width,)]:
        raise ValueError(f"Expected `{name}` to have one output, of shape ({width},). Received: {shapes}.")
    if stateful := [layer.name for layer in model.layers if getattr(layer, "stateful", False)]:
        raise ValueError(
            f"kerasrl.compat does not support `stateful=True`, which {stateful} of `{name}` have: replayed steps "
            "do not follow each other. Use a longer `window_length`, or kerasrl.PPO with `recurrent_units`."
        )
    return model


class StateInputs:
    """The inputs through which a model takes a processed state. A learner sees them as a Tuple of Boxes.

    Float Boxes, so that the learner neither scales pixels nor one-hot codes anything: keras-rl leaves
    that to the processor.
    """

    def __init__(self, name: str, inputs: Sequence[keras.KerasTensor], window_length: int) -> None:
        self._name, self._keys = name, [tensor.name for tensor in inputs]
        self.shapes = [_fill_window(tuple(tensor.shape[1:]), window_length) for tensor in inputs]
        if any(None in shape for shape in self.shapes):
            raise ValueError(f"Expected the inputs of `{name}` to have fixed shapes. Received: {self.shapes}.")
        self.space = spaces.Tuple(spaces.Box(-np.inf, np.inf, shape) for shape in self.shapes)

    def adapt(self, model: keras.Model, action_input: keras.KerasTensor | None = None) -> keras.Model:
        """The model behind inputs whose names tell a learner which is which, whatever the script called them."""
        inputs = [keras.Input(shape, name=f"observation_{index}") for index, shape in enumerate(self.shapes)]
        if action_input is not None:
            position = [tensor is action_input for tensor in model.inputs].index(True)
            inputs.insert(position, keras.Input(action_input.shape[1:], name="action"))
        cast = [keras.ops.cast(ours, theirs.dtype) for ours, theirs in zip(inputs, model.inputs)]
        arranged = cast[0] if isinstance(model, keras.Sequential) else keras.tree.pack_sequence_as(model.input, cast)
        return keras.Model(inputs, model(arranged))

    def convert(self, batch: Nest) -> tuple[np.ndarray, ...]:
        """An array for each input, from what `process_state_batch` returned."""
        if isinstance(batch, Mapping):
            if set(batch) != set(self._keys):
                raise ValueError(f"Expected `process_state_batch` to give {self._keys}. Received: {list(batch)}.")
            batch = [batch[key] for key in self._keys]
        elif len(self.shapes) == 1 or isinstance(batch, np.ndarray):
            batch = [batch]
        arrays = [np.asarray(part, np.float32) for part in batch]
        received = [array.shape[1:] for array in arrays]
        if received != self.shapes and list(map(_squeezed, received)) != list(map(_squeezed, self.shapes)):
            raise ValueError(
                f"Expected states that fit the inputs of `{self._name}`, {self.shapes}. Received: {received}. A state "
                "has the shape (window_length, *observation.shape), unless `process_state_batch` changes it."
            )
        return tuple(array.reshape(-1, *shape) for array, shape in zip(arrays, self.shapes))


def _fill_window(shape: tuple[Any, ...], window_length: int) -> tuple[Any, ...]:
    return (window_length, *shape[1:]) if shape[:1] == (None,) else shape


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
