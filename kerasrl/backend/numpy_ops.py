"""NumPy twins of the TensorFlow ops that small networks and policies trace to."""

from collections.abc import Callable
from typing import Any

import numpy as np


class Untranslatable(Exception):
    """The graph holds something that has no NumPy twin."""


def translate(op: Any) -> Callable[..., Any]:
    if op.type in _PLAIN:
        return _PLAIN[op.type]
    if op.type in _REDUCTIONS:
        reduce, keep, dtype = _REDUCTIONS[op.type], op.get_attr("keep_dims"), _dtype(op)
        return lambda x, axes: reduce(x, axis=tuple(axes.ravel().tolist()), keepdims=keep).astype(dtype, copy=False)
    if op.type in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[op.type](op)
    raise Untranslatable(op.type)


def _dtype(op: Any) -> Any:
    return op.outputs[0].dtype.as_numpy_dtype


def _only(op: Any, function: Callable[..., Any], **attributes: Any) -> Callable[..., Any]:
    if any(op.get_attr(name) != value for name, value in attributes.items()):
        raise Untranslatable(f"{op.type} with these attributes")
    return function


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _arg_max(op: Any) -> Callable[..., Any]:
    dtype = _dtype(op)
    return lambda x, axis: x.argmax(int(axis)).astype(dtype)


def _cast(op: Any) -> Callable[..., Any]:
    dtype = _dtype(op)
    return lambda x: x.astype(dtype)


def _shape(op: Any) -> Callable[..., Any]:
    dtype = _dtype(op)
    return lambda x: np.array(x.shape, dtype)


def _leaky_relu(op: Any) -> Callable[..., Any]:
    slope = op.get_attr("alpha")
    return lambda x: np.where(x > 0, x, x * slope)


def _pack(op: Any) -> Callable[..., Any]:
    axis = op.get_attr("axis")
    return lambda *parts: np.stack(parts, axis)


def _unpack(op: Any) -> Callable[..., Any]:
    axis = op.get_attr("axis")
    return lambda x: np.moveaxis(x, axis, 0)


def _split(op: Any) -> Callable[..., Any]:
    parts = op.get_attr("num_split")
    return lambda axis, x: np.split(x, parts, int(axis))


def _split_sizes(op: Any) -> Callable[..., Any]:
    axis = [i for i, size in enumerate(op.inputs[0].shape) if size != op.outputs[0].shape[i]]
    if len(axis) != 1 or None in (sizes := [tensor.shape[axis[0]] for tensor in op.outputs]):
        raise Untranslatable("SplitV of unknown sizes")
    return lambda x, _, axis: np.split(x, np.cumsum(sizes[:-1]), int(axis))


def _squeeze(op: Any) -> Callable[..., Any]:
    axes = tuple(op.get_attr("squeeze_dims")) or None
    return lambda x: x.squeeze(axes)


def _strided_slice(op: Any) -> Callable[..., Any]:
    open_start, open_stop, ellipsis, new_axis, shrink = (
        op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )

    def index(bit: int, start: int, stop: int, stride: int) -> Any:
        if (ellipsis | new_axis | shrink) & bit:
            return ... if ellipsis & bit else None if new_axis & bit else start
        return slice(None if open_start & bit else start, None if open_stop & bit else stop, stride)

    def key(*bounds: np.ndarray) -> tuple[Any, ...]:
        return tuple(index(1 << i, *row) for i, row in enumerate(zip(*(bound.tolist() for bound in bounds))))

    if all(tensor.op.type == "Const" for tensor in op.inputs[1:]):
        keys: list[Any] = []

        def fixed(x: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
            if not keys:
                keys.append(key(*bounds))
            return x[keys[0]]

        return fixed
    return lambda x, *bounds: x[key(*bounds)]


_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_ZERO = np.float32(0)

_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "AddV2": np.add,
    "BroadcastTo": lambda x, shape: np.broadcast_to(x, shape.tolist()),
    "ConcatV2": lambda *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "Cos": np.cos,
    "Elu": lambda x: np.maximum(x, _ZERO) + np.expm1(np.minimum(x, _ZERO)),
    "Equal": np.equal,
    "Exp": np.exp,
    "ExpandDims": lambda x, axis: x[(slice(None),) * (int(axis) % (x.ndim + 1)) + (None,)],
    "Fill": lambda shape, value: np.full(shape.tolist(), value),
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "IsNan": np.isnan,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogSoftmax": _log_softmax,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "OnesLike": np.ones_like,
    "Pow": np.power,
    "Range": lambda start, stop, step: np.arange(start, stop, step, dtype=start.dtype),
    "RealDiv": np.divide,
    "Relu": lambda x: np.maximum(x, _ZERO),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
    "Round": np.rint,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "SelectV2": np.where,
    "Selu": lambda x: _SELU_SCALE * (np.maximum(x, _ZERO) + _SELU_ALPHA * np.expm1(np.minimum(x, _ZERO))),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(-x, _ZERO)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Softmax": lambda x: np.exp(_log_softmax(x)),
    "Softplus": lambda x: np.logaddexp(x, _ZERO),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Transpose": lambda x, axes: x.transpose(axes.tolist()),
    "ZerosLike": np.zeros_like,
}

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "All": np.logical_and.reduce,
    "Any": np.logical_or.reduce,
    "Max": np.maximum.reduce,
    # `np.mean` takes four times as long on small arrays.
    "Mean": lambda x, **options: (total := np.add.reduce(x, **options)) / (x.size // max(total.size, 1)),
    "Min": np.minimum.reduce,
    "Prod": np.multiply.reduce,
    "Sum": np.add.reduce,
}

_WITH_ATTRIBUTES: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "ArgMax": _arg_max,
    "BatchMatMulV2": lambda op: _only(op, np.matmul, adj_x=False, adj_y=False),
    "BiasAdd": lambda op: _only(op, np.add, data_format=b"NHWC"),
    "Cast": _cast,
    "GatherV2": lambda op: _only(op, lambda x, index, axis: x.take(index, int(axis)), batch_dims=0),
    "LeakyRelu": _leaky_relu,
    "MatMul": lambda op: _only(op, np.dot, transpose_a=False, transpose_b=False),
    "OneHot": lambda op: _only(
        op,
        lambda index, depth, on, off: np.where(index[..., None] == np.arange(depth), on, off),
        axis=-1 if op.get_attr("axis") == -1 else op.inputs[0].shape.rank,
    ),
    "Pack": _pack,
    "Shape": _shape,
    "Split": _split,
    "SplitV": _split_sizes,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Unpack": _unpack,
}
