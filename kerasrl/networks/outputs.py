"""What a user's model returns: its shapes, and the range of its values."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

from kerasrl._types import Nest, Tensor

# In each set that a user's network is first called with. Few heads have this width by chance.
PROBED_ITEMS = 7
_DRAWS = 20
_LARGEST_REDRAWN = 2**18


def require_width(role: str, output: Nest, width: int | None, meaning: str) -> None:
    """Checks an output for a batch of observations. Any shape with `width` values will do. None is one an item."""
    shape = [tuple(part.shape[1:]) for part in keras.tree.flatten(output)]
    if width is None and shape not in ([(PROBED_ITEMS,)], [(PROBED_ITEMS, 1)]):
        raise ValueError(
            f"Expected `{role}` to return {meaning}, and the choices are the items of `choose_from`. For "
            f"{PROBED_ITEMS} items, received the shape {shape}. End it with `keras.layers.Dense(1)` on each item."
        )
    if width is not None and (len(shape) != 1 or math.prod(shape[0]) != width):
        raise ValueError(
            f"Expected `{role}` to return {meaning}: shape ({width},) for each observation. Received: "
            f"{shape[0] if len(shape) == 1 else shape}. End it with `keras.layers.Dense({width})`."
        )


def flat(output: Nest) -> Tensor:
    """A model's only output as float32 `[batch, values]`."""
    output = ops.cast(keras.tree.flatten(output)[0], "float32")
    if len(output.shape) == 3 and output.shape[2] == 1 and not isinstance(output.shape[1], int):
        return output[..., 0]
    return output if len(output.shape) == 2 else ops.reshape(output, (-1, math.prod(output.shape[1:])))


@dataclass(frozen=True)
class Range:
    """The bounds of each output, infinite where it has none.

    Attributes:
        softmax: Whether the outputs are probabilities with a fixed sum.
        clips: Whether the bounds come from a trainable scale, so that outputs must be held within them.
        as_trained: Whether the network was trained under older rules, which must go on applying to it.
    """

    low: np.ndarray
    high: np.ndarray
    softmax: bool = False
    clips: bool = False
    as_trained: bool = False

    @classmethod
    def of(cls, low: float, high: float, width: int, softmax: bool = False) -> "Range":
        return cls(np.full(width, low, np.float32), np.full(width, high, np.float32), softmax)

    @classmethod
    def joined(cls, parts: Sequence["Range"]) -> "Range":
        low, high = np.concatenate([part.low for part in parts]), np.concatenate([part.high for part in parts])
        return cls(low, high, as_trained=parts[0].as_trained)

    @property
    def is_bounded(self) -> np.ndarray:
        """For each output."""
        return np.isfinite(self.high - self.low)

    @property
    def bounded(self) -> bool:
        return bool(self.is_bounded.all())

    def where_bounded(self) -> "Range":
        """With [-1, 1] for each output that lacks a bound, or that cannot vary."""
        usable = self.is_bounded & (self.high > self.low)
        return Range(np.where(usable, self.low, np.float32(-1)), np.where(usable, self.high, np.float32(1)))

    def equals(self, other: "Range") -> bool:
        return bool(np.allclose([self.low, self.high], [other.low, other.high], rtol=1e-2, atol=1e-2))

    @property
    def one_sided(self) -> bool:
        return bool((np.isfinite(self.low) != np.isfinite(self.high)).any())

    @property
    def free(self) -> bool:
        """Whether no output has a bound on either side."""
        return self.spans(-math.inf, math.inf)

    def __getitem__(self, outputs: slice) -> "Range":
        return replace(self, low=self.low[outputs], high=self.high[outputs])

    def __str__(self) -> str:
        if self.softmax:
            return "probabilities from a softmax"
        return "values in " + " and ".join(dict.fromkeys(f"[{a:g}, {b:g}]" for a, b in zip(self.low, self.high)))

    def spans(self, low: float, high: float) -> bool:
        return bool((self.low == low).all() and (self.high == high).all())

    def to_unit(self, values: Tensor) -> Tensor:
        """From this range to [-1, 1]."""
        return values if self.spans(-1, 1) else (values - self.low) * (2 / (self.high - self.low)) - 1

    def from_unit(self, values: Tensor) -> Tensor:
        return values if self.spans(-1, 1) else (values + 1) * ((self.high - self.low) / 2) + self.low


def find_range(run: Callable[[], Tensor], variables: Sequence[keras.Variable]) -> Range:
    """The range of `run()`, a batch of a model's outputs.

    A final activation can hide in a nested or subclassed model, a Lambda or a bare op, and may be scaled
    afterwards. So this does not read the layers. It runs them with huge random weights, which drive a
    bounded output to its bounds. The model's own weights stay as they are.
    """
    rng = np.random.default_rng(0)
    redrawn = [
        variable
        for variable in variables
        if "float" in variable.dtype
        and math.prod(variable.shape) <= _LARGEST_REDRAWN
        and (variable.trainable or variable.name in ("kernel", "bias"))
    ]
    scales = [200 if len(v.shape) < 2 else 2 / math.sqrt(math.prod(v.shape[:-1])) for v in redrawn]
    outputs = []
    for _ in range(_DRAWS):
        values = [scale * rng.standard_normal(v.shape, np.float32) for v, scale in zip(redrawn, scales)]
        with keras.StatelessScope(list(zip(redrawn, values))):
            outputs.append(ops.convert_to_numpy(run())[0])
    samples = np.array([row for row in outputs if np.isfinite(row).all()]).reshape(-1, len(outputs[0]))
    width = samples.shape[1]
    if len(samples) < 2 or (samples == samples[0]).all():
        return Range.of(-np.inf, np.inf, width)

    low, high, sums = samples.min(axis=0), samples.max(axis=0), samples.sum(axis=1)
    if low.min() >= 0 and sums[0] > 0.5 and np.allclose(sums, np.rint(sums[0]), atol=0.02):
        return Range.of(0, 1, width, softmax=True)
    near = 0.01 * (high - low)
    at_low, at_high = samples <= low + near, samples >= high - near
    if (at_low | at_high).mean() > 0.8 and min(at_low.mean(), at_high.mean()) > 0.1:
        # An output that missed one of its bounds in every draw takes the bounds of the others.
        missed = high - low < 1e-3 * np.maximum(np.abs(high), np.abs(low)) + 1e-6
        low, high = np.where(missed, low.min(), low), np.where(missed, high.max(), high)
        low, high = (np.where(np.abs(end) < 1e-6, 0, end).astype(np.float32) for end in (low, high))
        return Range(low, high)
    return Range.of(0 if low.min() >= 0 else -np.inf, np.inf, width)


def require_unbounded(role: str, found: Range, meaning: str) -> None:
    if found.softmax:
        raise ValueError(
            f"Expected `{role}` to return {meaning}, which can be any number. Received a model that ends in a "
            "softmax. Remove the last activation."
        )


def require_free(role: str, found: Range, meaning: str, fix: str = "Remove the last activation.") -> None:
    """Call it as the network learns and not as it is built, so that an older file can still be loaded into it."""
    if found.free:
        return
    message = f"`{role}` should give {meaning}, which can be any number, but it gives only {found}. {fix}"
    if not found.as_trained:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)
