"""The fast path for acting: a traced TensorFlow graph, run op by op in NumPy.

For a small network, dispatching to TensorFlow costs ten times the arithmetic. The program is made from
the very graph that TensorFlow would run, so it serves any layer or `policy` that traces to the ops in
`numpy_ops`, and nothing above the backend knows of it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasrl.backend.numpy_ops import Untranslatable, translate

# With more weights than this, arithmetic is the cost, and TensorFlow does it better.
_MAX_WEIGHTS = 500_000
_PASSED_THROUGH = ("Identity", "IdentityN", "StopGradient", "EnsureShape")

# A function, the slots of its arguments, and the slot of its result.
Instruction = tuple[Callable[..., Any], list[int], int]


class NumpyProgram:
    """A concrete function of `fixed` arrays that `bind` takes, and then of batches.

    Raises `Untranslatable` if NumPy cannot stand in for it.

    Attributes:
        handles: The handle and dtype of each variable whose value `bind` needs.
        reads_fixed: Whether the outputs depend on the fixed arrays.
    """

    def __init__(self, concrete: Any, fixed: int) -> None:
        graph = concrete.graph
        count = len(graph.inputs) - len(concrete.captured_inputs)
        self.handles: list[tuple[Any, Any]] = []
        self._values: list[Any] = []
        self._weights: list[int] = []
        # Work is split by when its inputs are known: now (0), in `bind` (1), or in each call (2).
        self._stages: list[int] = []
        self._code: tuple[list[Instruction], ...] = ([], [], [])
        self._captured = {t.name: c for t, c in zip(graph.inputs[count:], concrete.captured_inputs)}
        self._slots = {t.name: self._slot(None, 1 if i < fixed else 2) for i, t in enumerate(graph.inputs[:count])}
        self._seen: dict[Any, int] = {}
        self._size = 0
        needed, names = _needed(graph), {tensor.op.name for tensor in graph.inputs[:fixed]}
        self.reads_fixed = any(op.name in names for op in needed)
        for op in needed:
            self._add(op)
        self._outputs = [self._slots[tensor.name] for tensor in graph.outputs]
        self._batches = slice(fixed, count)
        _execute(self._code[0], self._values)
        del self._captured, self._slots, self._seen

    def bind(self, fixed: Sequence[np.ndarray], weights: list[np.ndarray]) -> Callable[..., list[np.ndarray]]:
        values, code, outputs, batches = self._values.copy(), self._code[2], self._outputs, self._batches
        values[: len(fixed)] = fixed
        for slot, weight in zip(self._weights, weights):
            values[slot] = weight
        _execute(self._code[1], values)

        def call(*arrays: np.ndarray) -> list[np.ndarray]:
            values[batches] = arrays
            _execute(code, values)
            return [values[slot] for slot in outputs]

        return call

    def _slot(self, value: Any, stage: int) -> int:
        self._values.append(value)
        self._stages.append(stage)
        return len(self._values) - 1

    def _add(self, op: Any) -> None:
        name = op.outputs[0].name
        if name in self._slots or op.outputs[0].dtype == tf.resource:
            return
        if any(tensor.dtype in (tf.float16, tf.bfloat16, tf.string) for tensor in op.outputs):
            raise Untranslatable(op.outputs[0].dtype.name)
        if op.type == "Const":
            self._slots[name] = self._slot(tf.make_ndarray(op.get_attr("value")), 0)
        elif name in self._captured:
            self._slots[name] = self._slot(np.asarray(self._captured[name]), 0)
        elif op.type == "ReadVariableOp" and op.inputs[0].name in self._captured:
            self._slots[name] = self._read(op)
        elif op.type in _PASSED_THROUGH and all(tensor.name in self._slots for tensor in op.inputs):
            self._slots |= {output.name: self._slots[given.name] for output, given in zip(op.outputs, op.inputs)}
        else:
            function = translate(op)
            arguments = [self._slots[tensor.name] for tensor in op.inputs]
            attributes = tuple(sorted((k, v.SerializeToString()) for k, v in op.node_def.attr.items()))
            result = self._emit((op.type, attributes), function, arguments)
            if op.type not in ("Split", "SplitV", "Unpack"):
                self._slots[name] = result
                return
            for index, tensor in enumerate(op.outputs):
                self._slots[tensor.name] = self._emit(index, lambda parts, i=index: parts[i], [result])

    def _read(self, op: Any) -> int:
        key = op.inputs[0].name
        if key not in self._seen:
            self._size += math.prod(op.outputs[0].shape)
            if self._size > _MAX_WEIGHTS:
                raise Untranslatable("a network this large")
            self.handles.append((self._captured[key], op.outputs[0].dtype))
            self._seen[key] = self._slot(None, 1)
            self._weights.append(self._seen[key])
        return self._seen[key]

    def _emit(self, kind: Any, function: Callable[..., Any], arguments: list[int]) -> int:
        key = (kind, *arguments)
        if key not in self._seen:
            stage = max(self._stages[slot] for slot in arguments)
            self._seen[key] = self._slot(None, stage)
            self._code[stage].append((function, arguments, self._seen[key]))
        return self._seen[key]


def _execute(code: list[Instruction], values: list[Any]) -> None:
    for function, arguments, result in code:
        if len(arguments) == 2:
            values[result] = function(values[arguments[0]], values[arguments[1]])
        elif len(arguments) == 1:
            values[result] = function(values[arguments[0]])
        else:
            values[result] = function(*[values[slot] for slot in arguments])


def _needed(graph: Any) -> list[Any]:
    """The ops that the outputs depend on, in order."""
    ops = graph.get_operations()
    for op in ops:
        if op.op_def.is_stateful and op.type != "ReadVariableOp":
            raise Untranslatable(op.type)
    needed = {tensor.op.name for tensor in graph.outputs}
    for op in reversed(ops):
        if op.name in needed:
            needed.update(tensor.op.name for tensor in op.inputs)
    return [op for op in ops if op.name in needed]
