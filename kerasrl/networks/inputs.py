"""What a user's model does to an input before its first weights: whether it scales pixels, or looks up indices."""

from collections.abc import Callable, Sequence
from functools import cached_property

import keras
import numpy as np
from keras import layers, ops

from kerasrl._types import Tensor
from kerasrl.networks.layers import all_layers, intercepted, is_stock
from kerasrl.networks.normalizers import Coding

_LOOKUPS = (layers.Embedding, layers.CategoryEncoding)
_SCALERS = (layers.Rescaling, layers.Normalization)
# No image that is ready to be learned from has a value beyond this.
_LARGEST_SCALED = 8

# The layer that a value reached, or None for the model's output, and the value.
_Arrival = tuple[keras.Layer | None, np.ndarray]


def has_lookup(model: keras.Model) -> bool:
    return any(isinstance(layer, _LOOKUPS) for layer in all_layers(model))


class InputProbe:
    """Varies one input, and watches what arrives at the layers with weights.

    Those layers return zeros meanwhile, so only the first on each path sees a change, whatever its weights.

    Args:
        call: Runs the model on a batch for each input.
        blanks: Zeros for each input, without a batch axis.
    """

    def __init__(
        self, model: keras.Model, call: Callable[[list[Tensor]], Tensor], blanks: Sequence[np.ndarray]
    ) -> None:
        self._model, self._call, self._blanks = model, call, blanks

    @cached_property
    def runs(self) -> bool:
        """Builds the model. If it fails, the agent's own first call reports why."""
        try:
            if not all(layer.built for layer in all_layers(self._model)):
                self._call([ops.convert_to_tensor(np.stack([blank, blank])) for blank in self._blanks])
        except Exception:
            return False
        return True

    def looks_up(self, index: int) -> bool:
        """Whether this input reaches an Embedding or a CategoryEncoding."""
        return any(isinstance(layer, _LOOKUPS) for layer, _ in self._changes(index, [0, 1]))

    def image_coding(self, index: int, white: float) -> tuple[Coding, str | None]:
        """How the model wants this image, and why that is unsure, if it is."""
        if white <= 1:
            return "coded", None
        grey = white // 2
        changes = self._changes(index, [0, grey, white])
        if not changes:
            # The difference of two frames is blind to a plain image.
            spots = np.random.default_rng(0).integers(2, size=self._blanks[index].shape)
            changes = self._changes(index, [0, grey * spots, white * spots])
        readings = [_judge(layer, values, grey, white) for layer, values in changes]
        if not readings:
            scales = any(isinstance(layer, _SCALERS) for layer in all_layers(self._model))
            return "unscaled" if scales else "coded", "they could not be followed through it"
        if len({coding for coding, _ in readings}) > 1:
            return "unscaled", "only some of its branches scale them"
        return max(readings, key=lambda reading: reading[1] is not None)

    def _changes(self, index: int, fills: Sequence[float | np.ndarray]) -> list[_Arrival]:
        """Each place that the input reaches, with a row of values for each fill."""
        if not self.runs:
            return []
        try:
            places = zip(*(self._arrivals(index, fill) for fill in fills), strict=True)
            stacked = [(place[0][0], np.stack([value for _, value in place])) for place in places]
        except Exception:
            # Code that compiles itself, for one, has no values to watch.
            return []
        return [(layer, rows) for layer, rows in stacked if (np.abs(rows - rows[0]) > 0).any()]

    def _arrivals(self, index: int, fill: float | np.ndarray) -> list[_Arrival]:
        arrivals: list[_Arrival] = []

        def note(layer: keras.Layer | None, values: Tensor) -> None:
            for value in filter(ops.is_tensor, keras.tree.flatten(values)):
                arrivals.append((layer, ops.convert_to_numpy(ops.cast(value, "float32")).ravel()))

        def watch(layer: keras.Layer, call: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
            if isinstance(layer, layers.TimeDistributed):
                # Its own loop may be compiled.
                return ops.stack([layer.layer(step) for step in ops.unstack(args[0], axis=1)], axis=1)
            note(layer, args or kwargs)
            # Zeros are valid indices.
            args = keras.tree.map_structure(_zeros, args)
            return keras.tree.map_structure(_zeros, call(*args, **kwargs))

        found = list(all_layers(self._model))
        ends = [layer for layer in found if _ends_preparation(layer)]
        inner = {id(part) for layer in ends for part in all_layers(layer) if part is not layer}
        watched = ends + [layer for layer in found if isinstance(layer, layers.TimeDistributed)]
        values = [np.full_like(blank, fill if i == index else 0)[None] for i, blank in enumerate(self._blanks)]
        with keras.StatelessScope(), intercepted([layer for layer in watched if id(layer) not in inner], watch):
            outputs = self._call([ops.convert_to_tensor(value) for value in values])
        note(self._model if any(map(_learns, found)) and not arrivals else None, outputs)
        return arrivals


def _zeros(value: Tensor) -> Tensor:
    return ops.zeros_like(value) if ops.is_tensor(value) else value


def _learns(layer: keras.Layer) -> bool:
    return bool(layer.trainable_weights if layer.trainable else layer.weights)


def _ends_preparation(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.Normalization):
        # Until it is adapted, it shows nothing of what it will do.
        return layer.input_mean is None and not (layer.built and layer.adapt_mean.numpy().any())
    if not is_stock(layer):
        return _learns(layer) and len(list(all_layers(layer))) == 1
    containers = (keras.Model, layers.TimeDistributed, layers.Pipeline)
    return isinstance(layer, _LOOKUPS) or (bool(layer.weights) and not isinstance(layer, containers))


def _judge(layer: keras.Layer | None, values: np.ndarray, grey: float, white: float) -> tuple[Coding, str | None]:
    """From what a black, a grey and a white image have become when they reach `layer`."""
    black, half, full = values[0], values[1] - values[0], values[2] - values[0]
    span = np.abs(full).max()
    gain = span / white
    if isinstance(layer, _LOOKUPS):
        return "integer", None
    if not np.abs(half - full * grey / white).max() <= 0.05 * span:
        return "coded", "what it does to them is not a plain scaling"
    # Some `preprocess_input` functions only subtract the mean byte.
    centred = np.abs(black[full != 0]).max() > max(_LARGEST_SCALED, 0.2 * span)
    if centred or gain < 0.2 or (gain < 0.9 and span <= _LARGEST_SCALED):
        return "unscaled", None
    if isinstance(layer, layers.Normalization):
        return "unscaled", "its Normalization layer is not adapted yet"
    if layer is not None and not is_stock(layer):
        return "coded", f"`{type(layer).__name__}` may scale them in its own code"
    return "coded", f"it multiplies them by {gain:.2g}" if gain < 0.9 else None
