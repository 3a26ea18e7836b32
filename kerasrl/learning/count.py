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

from kerasrl import backend
from kerasrl._types import Tensor

_BASE = 1 << 30
# Larger whole numbers are treated as any float is, since their digits would overflow.
_LARGEST = 1 << 53
# Up to this divisor, `high * (_BASE % divisor)` fits an int32 for 2^40 steps.
_SMALL_DIVISOR = 1 << 20


def digits(count: int) -> tuple[int, int]:
    """`count = high * _BASE + low`. `low` is centred on 0, so that small numbers of either sign have no `high`."""
    high, low = divmod(count + _BASE // 2, _BASE)
    return high, low - _BASE // 2


def _whole(value: Tensor) -> int | None:
    """A Python or NumPy number as an int, if it is whole."""
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole and abs(int(value)) < _LARGEST else None


def _comparison(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[["Count", Tensor], Tensor]:
    def method(count: "Count", other: Tensor) -> Tensor:
        exact = other if isinstance(other, Count) else _whole(other)
        return compare(count.real(), other) if exact is None else compare((count - exact).real(), 0.0)

    return method


def _arithmetic(apply: Callable[[Tensor, Tensor], Tensor], reflected: bool = False) -> Callable[..., Tensor]:
    def method(count: "Count", other: Tensor) -> Tensor:
        if isinstance(other, Count):
            other = other.tensor() if other._dtype == count._dtype and apply is not operator.truediv else other.real()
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
        """An int32 stops at its largest value, where it would turn negative."""
        if self._dtype == "float32":
            return self.real()
        return ops.where(self.real() < 2.0**31, self.high * _BASE + self.low, 2**31 - 1)

    def __add__(self, other: Tensor) -> Tensor:
        if isinstance(other, Count):
            return self.advanced(other.low, other.high)
        if (whole := self._exact(other)) is None:
            return _arithmetic(operator.add)(self, other)
        high, low = digits(whole)
        return self.advanced(low, high)

    def __neg__(self) -> "Count":
        return Count(-self.high, -self.low, self._dtype)

    def __sub__(self, other: Tensor) -> Tensor:
        return self + -other

    def __rsub__(self, other: Tensor) -> Tensor:
        return -self + other

    def __abs__(self) -> Tensor:
        return ops.abs(self.tensor())

    def __pos__(self) -> "Count":
        return self

    def __mod__(self, other: Tensor) -> Tensor:
        if not 0 < (divisor := self._exact(other) or 0) <= _BASE:
            return _arithmetic(operator.mod)(self, other)
        return ops.cast(self._reduced(divisor)[1] % divisor, self._dtype)

    def __floordiv__(self, other: Tensor) -> Tensor:
        if not 0 < (divisor := self._exact(other) or 0) <= _BASE:
            return _arithmetic(operator.floordiv)(self, other)
        if divisor == 1:
            return self
        taken, rest = self._reduced(divisor)
        return ops.cast(self.high, self._dtype) * (_BASE // divisor) + ops.cast(taken + rest // divisor, self._dtype)

    def _exact(self, other: Tensor) -> int | None:
        """`other` as an int, if it is whole and leaves the result's dtype as ours."""
        return None if isinstance(other, float) and self._dtype != "float32" else _whole(other)

    def _reduced(self, divisor: int) -> tuple[Tensor, Tensor]:
        """`taken` and `rest`, where the count is `(high * (_BASE // divisor) + taken) * divisor + rest`."""
        remainder = _BASE % divisor
        if divisor <= _SMALL_DIVISOR:
            return 0, self.high * remainder + self.low
        # The two products may wrap around, but their difference is small, so it is right.
        taken = ops.cast(ops.cast(self.high, "float32") * (remainder / divisor), "int32")
        return taken, self.high * remainder - taken * divisor + self.low

    __radd__ = __add__
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __rmod__, __rfloordiv__ = _arithmetic(operator.mod, reflected=True), _arithmetic(operator.floordiv, reflected=True)
    __lt__, __le__ = _comparison(ops.less), _comparison(ops.less_equal)
    __gt__, __ge__ = _comparison(ops.greater), _comparison(ops.greater_equal)
    __eq__, __ne__ = _comparison(ops.equal), _comparison(ops.not_equal)  # type: ignore[assignment]
    __and__ = __rand__ = _arithmetic(operator.and_)

    def __getitem__(self, index: object) -> Tensor:
        return self.tensor()[index]

    # Or `__getitem__` would make it look like a sequence.
    __iter__ = None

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


backend.register_container(
    Count, lambda count: ((count.high, count.low), count._dtype), lambda dtype, pair: Count(pair[0], pair[1], dtype)
)
