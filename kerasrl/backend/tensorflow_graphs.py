"""A traced TensorFlow function, named by its contents and apart from what it captured. Equal traces then share one."""

import copy
import hashlib
import re
from typing import Any

import tensorflow as tf

from kerasrl.backend import private
from kerasrl.backend.sharing import shared

# These only name things.
_NAMING = ("_class", "_gradient_op_type", "_user_specified_name")
# Other ops with a state, such as `tf.random.uniform` or a call of Python, keep it in the program itself.
_HARMLESS = {"Assert", "Case", "If", "PrintV2", "StatefulPartitionedCall", "While"}
# Keras numbers its layers through the life of the process.
_NUMBERING = re.compile(r"_\d+")


class Graph:
    """The definitions of a concrete function, and of those that it calls.

    Attributes:
        definitions: By name, each after those that it calls.
        name: Equal for traces with the same operations, constants and shapes.
    """

    def __init__(self, concrete: Any) -> None:
        self._library = {each.signature.name: each for each in concrete.graph.as_graph_def().library.function}
        self._names: dict[str, str] = {}
        self._kinds: set[str] = set()
        self.definitions: dict[str, Any] = {}
        self.name = self._add(copy.deepcopy(concrete.function_def))

    @property
    def has_own_state(self) -> bool:
        return any(map(private.has_own_state, self._kinds - _HARMLESS))

    def _new_name(self, name: str) -> str:
        if name not in self._names:
            self._names[name] = self._add(self._library[name])
        return self._names[name]

    def _add(self, function: Any) -> str:
        _number_nodes(function)
        for node in function.node_def:
            if node.op in self._library:
                node.op = self._new_name(node.op)
            else:
                self._kinds.add(node.op)
            for value in node.attr.values():
                kind = value.WhichOneof("value")
                for called in [value.func] if kind == "func" else value.list.func if kind == "list" else ():
                    called.name = self._new_name(called.name)
        function.signature.name = ""
        digest = hashlib.sha256(function.SerializeToString(deterministic=True))
        function.signature.name = name = f"kerasrl_{digest.hexdigest()}"
        self.definitions[name] = function
        return name


def shared_call(concrete: Any) -> private.DirectCall:
    """Runs the program of the first equal trace, on this one's variables. So nothing is compiled twice."""
    if tf.distribute.has_strategy() or not private.can_register() or (graph := Graph(concrete)).has_own_state:
        return private.direct_call(concrete)
    program = shared(graph.name, lambda: private.Registered(graph.definitions.values()))
    return private.direct_call(concrete, program)


def _number_nodes(function: Any) -> None:
    """Names its arguments, nodes and results by their positions. Nodes keep their words, for errors."""
    signature, nodes = function.signature, function.node_def
    names = {given.name: f"input{index}" for index, given in enumerate(signature.input_arg)}
    names |= {node.name: f"{_NUMBERING.sub('', node.name)}.{index}" for index, node in enumerate(nodes)}

    def renamed(tensor: str) -> str:
        node, colon, output = tensor.partition(":")
        return names[node] + colon + output

    for each in (*signature.input_arg, *nodes):
        each.name = names[each.name]
    for each in (*function.arg_attr.values(), *nodes):
        for name in _NAMING:
            if name in each.attr:
                del each.attr[name]
    for node in nodes:
        node.ClearField("experimental_debug_info")
        data = [renamed(tensor) for tensor in node.input if tensor[0] != "^"]
        node.input[:] = data + sorted("^" + names[other[1:]] for other in node.input if other[0] == "^")
    results = [renamed(function.ret[result.name]) for result in signature.output_arg]
    effects = sorted(names[node] for node in function.control_ret.values())
    function.ClearField("ret")
    function.ClearField("control_ret")
    for index, (result, tensor) in enumerate(zip(signature.output_arg, results)):
        result.name = f"output{index}"
        function.ret[result.name] = tensor
    signature.control_output[:] = effects
    function.control_ret.update(zip(effects, effects))
