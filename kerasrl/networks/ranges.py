"""Reading the range of a user's model from its last layers.

A layer with weights can give its activation any number. So the range is settled by the last such layers'
activations and by the weightless steps after them, which are evaluated at extreme values. A graph shows those
steps. A model without one is run whole, with the same values put in at its layers.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from kerasrl._types import Tensor
from kerasrl.backend import private
from kerasrl.networks.layers import all_layers, intercepted, is_stock
from kerasrl.networks.outputs import Range, flat

# A bound stays where it is from the first size to the second.
_FAR, _FARTHER = 1e6, 1e9
_GRAPH_ROWS, _PROBE_RUNS = 128, 12
# These hold other layers or constants, so their weights do not free their outputs.
_TRANSPARENT = (keras.Model, layers.Wrapper, layers.Bidirectional, layers.Pipeline, layers.Normalization)
_REMEDY = 'To make the range visible, end it in a Keras layer such as `Dense(units, "tanh")` or `Dense(units)`.'


class RangeReading(NamedTuple):
    """A range, and a sentence on what was assumed if it is unsure."""

    range: Range
    doubt: str | None


def read_range(model: keras.Model, run: Callable[[], Tensor], output: int = 0) -> RangeReading:
    """The range that one of a built model's outputs can take, whatever it learns. The model stays as it is.

    Args:
        run: Calls the model on a small batch, and returns that output as `[batch, width]`.
        output: Its index among the flattened outputs.
    """
    width = run().shape[1]
    for sample in (partial(_sample_graph, model, output), partial(_sample_runs, model, run)):
        try:
            found, sure = _read(sample)
        except Exception:
            # There is no graph, or the user's code cannot take such values.
            continue
        doubt = f"Could not tell the range of the outputs of `{model.name}`, and assumed {found}. {_REMEDY}"
        return RangeReading(found, None if sure else doubt)
    doubt = f"Could not look into `{model.name}`, and assumed that its outputs have no bounds. {_REMEDY}"
    return RangeReading(Range.of(-math.inf, math.inf, width), doubt)


def read_scaled_range(model: keras.Model, run: Callable[[], Tensor]) -> Range | None:
    """The range while custom layers' trainable scales and shifts are as now. None if it has none, or is unsure."""
    stock = {id(weight) for layer in all_layers(model) if _is_free(layer) for weight in layer.weights}
    scales = {id(w) for w in model.trainable_weights if id(w) not in stock and math.prod(w.shape[:-1]) == 1}
    try:
        found, sure = _read(partial(_sample_runs, model, run, held=scales)) if scales else (None, False)
    except Exception:
        return None
    return replace(found, clips=True) if found is not None and sure else None


class _Extremes:
    """Draws huge values of either sign. The first rows are all positive, all negative and zero."""

    def __init__(self, size: float, vary_inputs: bool) -> None:
        self.size, self.first_row = size, 0
        self._vary_inputs, self._rng = vary_inputs, np.random.default_rng(0)

    def draw(self, shape: Sequence[int], dtype: str, power: float = 1) -> Tensor:
        signs = self._rng.integers(2, size=shape) * 2 - 1
        for row, sign in enumerate([1, -1, 0][self.first_row :][: shape[0]]):
            signs[row] = sign
        sizes = (self.size * 100 ** self._rng.random(shape)) ** min(power, 0.4 if dtype == "float16" else 1)
        return ops.cast((signs * sizes).astype(np.float32), dtype)

    def input(self, shape: Sequence[int], dtype: str) -> Tensor:
        # Ones leave every action of a mask allowed.
        return self.draw(shape, dtype) if self._vary_inputs and "float" in dtype else ops.ones(shape, dtype)

    def output(self, layer: keras.Layer, index: int, shape: Sequence[int]) -> Tensor:
        values = self.draw(shape, layer.compute_dtype)
        activation = getattr(getattr(layer, "cell", layer), "activation", None)
        learned = isinstance(activation, keras.Layer) and activation.weights
        return activation(values) if activation and index == 0 and not learned else values


def _is_free(layer: keras.Operation) -> bool:
    """Whether this is one of Keras's layers with weights, which can give its activation any number."""
    if not isinstance(layer, keras.Layer) or isinstance(layer, _TRANSPARENT):
        return False
    return bool(layer.weights) and all(map(is_stock, all_layers(layer)))


def _sample_graph(model: keras.Model, output: int, extremes: _Extremes) -> np.ndarray:
    def evaluate(graph: keras.Model, index: int, feed: Callable[[int], Tensor]) -> Tensor:
        if not is_stock(graph):
            raise LookupError("A subclassed model has no graph.")
        positions = {id(tensor): position for position, tensor in enumerate(graph.inputs)}
        known: dict[int, Tensor] = {}

        def value(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, keras.KerasTensor):
                return tensor
            if id(tensor) not in known:
                known[id(tensor)] = feed(positions[id(tensor)]) if id(tensor) in positions else compute(tensor)
            return known[id(tensor)]

        def compute(tensor: keras.KerasTensor) -> Tensor:
            step, args, kwargs, place = private.producer(tensor)
            if _is_free(step):
                return extremes.output(step, place, (_GRAPH_ROWS, *tensor.shape[1:]))
            if isinstance(step, keras.Model):
                return evaluate(step, place, lambda position: value(keras.tree.flatten(args[0])[position]))
            if getattr(step, "weights", None):
                raise LookupError("A custom layer with weights has no graph.")
            args, kwargs = keras.tree.map_structure(value, (args, kwargs))
            return keras.tree.flatten(step(*args, **kwargs))[place]

        return value(graph.outputs[index])

    def observation(position: int) -> Tensor:
        tensor = model.inputs[position]
        return extremes.input((_GRAPH_ROWS, *tensor.shape[1:]), tensor.dtype)

    with keras.StatelessScope():
        return ops.convert_to_numpy(flat(evaluate(model, output, observation)))


def _sample_runs(
    model: keras.Model, run: Callable[[], Tensor], extremes: _Extremes, held: Collection[int] = ()
) -> np.ndarray:
    free = [layer for layer in all_layers(model) if _is_free(layer)]
    inner = {id(part) for layer in free for part in all_layers(layer) if part is not layer}
    replaced = {id(weight) for layer in free for weight in layer.weights} | set(held)
    # Other weights that never learn are constants, such as the bounds of the actions.
    redrawn = [
        weight
        for weight in model.weights
        if id(weight) not in replaced and "float" in weight.dtype
        if weight.trainable or weight.name in ("kernel", "bias")
    ]

    reached: list[keras.Layer] = []

    def observation(value: Tensor) -> Tensor:
        if not ops.is_tensor(value):
            return value
        return extremes.input(value.shape, keras.backend.standardize_dtype(value.dtype))

    def stand_in(layer: keras.Layer, call: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        if layer is model:
            return call(*keras.tree.map_structure(observation, args), **kwargs)
        if isinstance(layer, layers.TimeDistributed):
            return ops.stack([layer.layer(step) for step in ops.unstack(args[0], axis=1)], axis=1)
        reached.append(layer)
        outputs = call(*(map(ops.zeros_like, args) if isinstance(layer, layers.Embedding) else args), **kwargs)
        # This fails inside code that compiles itself, which would otherwise keep the values put in here.
        shapes = [ops.convert_to_numpy(part).shape for part in keras.tree.flatten(outputs)]
        return keras.tree.pack_sequence_as(outputs, [extremes.output(layer, *part) for part in enumerate(shapes)])

    loops = [layer for layer in all_layers(model) if isinstance(layer, layers.TimeDistributed)]
    samples = []
    with intercepted([model, *loops, *(layer for layer in free if id(layer) not in inner)], stand_in):
        for _ in range(_PROBE_RUNS):
            # Smaller, since several may be multiplied together.
            values = [extremes.draw((1, *weight.shape), weight.dtype, power=1 / 3)[0] for weight in redrawn]
            with keras.StatelessScope(list(zip(redrawn, values))):
                samples.append(ops.convert_to_numpy(run()))
            extremes.first_row += len(samples[-1])
    if free and not reached:
        raise LookupError("The model ran code that it had compiled before.")
    return np.concatenate(samples)


def _read(sample: Callable[[_Extremes], np.ndarray]) -> tuple[Range, bool]:
    """The range, and whether it is sure."""
    fixed, sure = _bounds(sample(_Extremes(_FAR, False)), sample(_Extremes(_FARTHER, False)))
    if sure and (fixed.softmax or fixed.free):
        return fixed, True
    varied, sure_varied = _bounds(sample(_Extremes(_FAR, True)), sample(_Extremes(_FARTHER, True)))
    # Bounds that move with the observation are not the model's own.
    same = np.allclose([fixed.low, fixed.high], [varied.low, varied.high], rtol=0.02)
    return varied, sure_varied and (same or not sure)


def _bounds(far: np.ndarray, farther: np.ndarray) -> tuple[Range, bool]:
    rows = farther[~np.isnan(farther).any(axis=1)]
    if len(rows) and rows.min() >= 0 and rows.max() <= 1.001:
        sums = rows.sum(axis=1)
        varies = rows.shape[1] == 1 or (rows != rows[0]).any()
        if varies and sums[0] > 0.5 and np.allclose(sums, np.rint(sums[0]), rtol=0.02):
            return Range.of(0, 1, rows.shape[1], softmax=True), True
    low, high = -_upper_bound(-far, -farther), _upper_bound(far, farther)
    sure = low < high
    # Adding zero turns -0 into 0.
    low, high = np.where(sure, low, -np.inf) + 0, np.where(sure, high, np.inf) + 0
    return Range(low.astype(np.float32), high.astype(np.float32)), bool(sure.all())


def _upper_bound(far: np.ndarray, farther: np.ndarray) -> np.ndarray:
    """For each output: its bound, infinity if it keeps growing, or NaN if it does neither."""
    first, second = np.fmax.reduce(far).astype(np.float64), np.fmax.reduce(farther).astype(np.float64)
    settled = np.isclose(first, second, rtol=0.02, atol=1e-4)
    # Some activations, like softsign, only come near their bounds.
    whole = np.rint(second)
    bound = np.where(np.isclose(second, whole, rtol=1e-3, atol=1e-6), whole, second)
    return np.select([settled, second > 2 * np.abs(first)], [bound, np.inf], np.nan)
