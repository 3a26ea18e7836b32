"""A lifetime count inside compiled code.

float32 cannot count past 2^24, and JAX has no int64. Yet formulas such as `1 - steps * 1e-5` need a float,
since TensorFlow does not mix types. So a count is two int32 digits that turn into a tensor when they must.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerasrl._types import Tensor

_BASE = 1 << 30


def digits(count: int) -> tuple[int, int]:
    """`count = high * _BASE + low`. `low` is centred on 0, so that small numbers of either sign have no `high`."""
    high, low = divmod(count + _BASE // 2, _BASE)
    return high, low - _BASE // 2


def _is_whole(value: object) -> bool:
    if isinstance(value, Count | numbers.Integral):
        return True
    return isinstance(value, float) and value.is_integer()


def _comparison(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Count", Tensor], Tensor]:
    def method(count: "Count", other: Tensor) -> Tensor:
        return compare((count - other).real(), 0.0) if _is_whole(other) else compare(count.real(), other)

    return method


def _arithmetic(apply: Callable[[Tensor, Tensor], Tensor], reflected: bool = False) -> Callable[..., Tensor]:
    def method(count: "Count", other: Tensor) -> Tensor:
        if isinstance(other, Count):
            other = other.real()
        integral = isinstance(other, numbers.Integral) or "int" in str(getattr(other, "dtype", ""))
        ours = count.tensor() if integral and apply not in (operator.truediv, operator.pow) else count.real()
        return apply(other, ours) if reflected else apply(ours, other)

    return method


class Count:
    """Exact under `+`, `-`, `%`, `//` and comparisons with whole numbers. Otherwise it acts as a scalar of `dtype`."""

    shape = ()
    # Makes NumPy leave `array * count` to us.
    __array_ufunc__ = None

    def __init__(self, high: Tensor, low: Tensor, dtype: str) -> None:
        self.high, self.low, self._dtype = high, low, dtype

    def advanced(self, low: Tensor, high: Tensor = 0) -> "Count":
        """This count plus another's digits."""
        low = self.low + low
        carry = ops.cast(low >= _BASE // 2, "int32") - ops.cast(low < -_BASE // 2, "int32")
        return Count(self.high + high + carry, low - carry * _BASE, self._dtype)

    def real(self) -> Tensor:
        return ops.cast(self.high, "float32") * float(_BASE) + ops.cast(self.low, "float32")

    def tensor(self) -> Tensor:
        return self.real() if self._dtype == "float32" else self.high * _BASE + self.low

    def __add__(self, other: Tensor) -> Tensor:
        if isinstance(other, Count):
            return self.advanced(other.low, other.high)
        if not isinstance(other, numbers.Integral) and not (_is_whole(other) and self._dtype == "float32"):
            return _arithmetic(operator.add)(self, other)
        high, low = digits(int(other))
        return self.advanced(low, high)

    def __neg__(self) -> "Count":
        return Count(-self.high, -self.low, self._dtype)

    def __sub__(self, other: Tensor) -> Tensor:
        return self + -other

    def __rsub__(self, other: Tensor) -> Tensor:
        return -self + other

    def __mod__(self, other: Tensor) -> Tensor:
        if isinstance(other, Count) or not _is_whole(other):
            return _arithmetic(operator.mod)(self, other)
        return ops.cast(self._divided(int(other))[1], self._dtype)

    def __floordiv__(self, other: Tensor) -> Tensor:
        if isinstance(other, Count) or not _is_whole(other):
            return _arithmetic(operator.floordiv)(self, other)
        return ops.cast(self._divided(int(other))[0], self._dtype)

    def _divided(self, divisor: int) -> tuple[Tensor, Tensor]:
        quotient, remainder = divmod(_BASE, divisor)
        rest = self.high * remainder + self.low
        return self.high * quotient + rest // divisor, rest % divisor

    __radd__ = __add__
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __rmod__, __rfloordiv__ = _arithmetic(operator.mod, reflected=True), _arithmetic(operator.floordiv, reflected=True)
    __lt__, __le__ = _comparison(ops.less), _comparison(ops.less_equal)
    __gt__, __ge__ = _comparison(ops.greater), _comparison(ops.greater_equal)
    __eq__, __ne__ = _comparison(ops.equal), _comparison(ops.not_equal)  # type: ignore[assignment]

    # How TensorFlow, JAX, and under `run_eagerly` Python and NumPy, take it.

    def __tf_tensor__(self, dtype: object = None, name: str | None = None) -> Tensor:
        return self.tensor() if dtype is None else ops.cast(self.tensor(), dtype)

    def __jax_array__(self) -> Tensor:
        return self.tensor()

    def __int__(self) -> int:
        return int(self.high) * _BASE + int(self.low)

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(int(self))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype or self._dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)
