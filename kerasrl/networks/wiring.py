"""Which of the observation's leaves, or the action, goes into each input of a user's model."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers, ops

from kerasrl.envs.interface import Interface
from kerasrl.envs.observations import Leaf
from kerasrl.networks.normalizers import Coding, coded_shape

_ACTION = -1


class Wiring:
    """Matches a model's inputs by name, then by shape, then by position, and checks their shapes.

    A model that declares no inputs gets the observation nested like the space, and a critic of that kind
    gets `[observation, action]`.

    Attributes:
        codings: For each leaf that the model reads, by index, how it wants it.
    """

    def __init__(self, role: str, model: keras.Model, interface: Interface, takes_action: bool = False) -> None:
        self._role, self._interface = role, interface
        leaves = interface.leaves
        self._inputs = _declared_inputs(model)
        if not self._inputs:
            first = _first_layer(model) if len(leaves) == 1 else None
            self.codings = {index: _coding(leaf, "float32", first) for index, leaf in enumerate(leaves)}
            return
        self._structure = self._inputs[0] if isinstance(model, keras.Sequential) else model.input
        paths = [path for path, _ in keras.tree.flatten_with_path(self._structure)]
        self._names = [
            {"_".join(key for key in path if isinstance(key, str)), tensor.name}
            for path, tensor in zip(paths, self._inputs)
        ]
        self._firsts = [_first_layer(model, tensor) for tensor in self._inputs]
        self._sources = self._match(takes_action)
        self.codings = {}
        for position, source in enumerate(self._sources):
            if source != _ACTION:
                self.codings[source] = self._coding(position, source)
            if not self._fits(position, source):
                raise self._wrong_shape(position, source)

    def inputs(self, observation: Any, action: Any = None) -> Any:
        """What to call the model with."""
        if not self._inputs:
            return observation if action is None else [observation, action]
        values = [*self._interface.observations.flatten(observation), action]
        arranged = []
        for tensor, source in zip(self._inputs, self._sources):
            value, shape = values[source], tensor.shape[1:]
            arranged.append(value if len(value.shape) == len(shape) + 1 else ops.reshape(value, (-1, *shape)))
        return keras.tree.pack_sequence_as(self._structure, arranged)

    def _match(self, takes_action: bool) -> list[int]:
        leaves = self._interface.leaves
        sources: dict[int, int] = {}
        for position, names in enumerate(self._names):
            named = [index for index, leaf in enumerate(leaves) if leaf.path and names & _names(leaf)]
            if len(named) == 1:
                sources[position] = named[0]
        if takes_action:
            sources[self._action_position([p for p in range(len(self._inputs)) if p not in sources])] = _ACTION
        positions = [position for position in range(len(self._inputs)) if position not in sources]
        free = [index for index in range(len(leaves)) if index not in sources.values()]
        ordered = all(isinstance(key, int) for index in free for key in leaves[index].path)
        for rank, position in enumerate(positions):
            fitting = [index for index in free if self._fits(position, index)]
            if len(positions) == len(free) and len(fitting) == 1 and fitting[0] not in sources.values():
                sources[position] = fitting[0]
            elif len(positions) == len(free) and (ordered or len(free) == 1):
                sources[position] = free[rank]
            else:
                wanted = ", ".join("_".join(map(str, leaf.path)) or "observation" for leaf in leaves)
                raise ValueError(
                    f"Expected `{self._role}` to have inputs for: {wanted}{', action' if takes_action else ''}. "
                    f"Received: {[tensor.name for tensor in self._inputs]}. Name each `keras.Input` after "
                    "what it takes."
                )
        return [sources[position] for position in range(len(self._inputs))]

    def _action_position(self, positions: list[int]) -> int:
        if len(self._inputs) < 2 or not positions:
            raise ValueError(
                f"Expected `{self._role}` to take [observation, action]. Received the inputs "
                f"{[tensor.name for tensor in self._inputs]}. Give it a `keras.Input` for each."
            )

        def named(pattern: str) -> list[int]:
            return [p for p in positions if any(re.search(pattern, name.lower()) for name in self._names[p])]

        for candidates in (
            named(r"(^|[^a-z])(action|acts?($|[^a-z]))"),
            [position for position in positions if position not in named("obs|state")],
        ):
            if len(candidates) == 1:
                return candidates[0]
        fitting = [position for position in positions if self._fits(position, _ACTION)]
        return (fitting or positions)[-1]

    def _coding(self, position: int, source: int) -> Coding:
        return _coding(self._interface.leaves[source], self._inputs[position].dtype, self._firsts[position])

    def _shape(self, position: int, source: int) -> tuple[int, ...]:
        if source == _ACTION:
            return tuple(self._interface.actions.space.shape)
        return coded_shape(self._interface.leaves[source], self._coding(position, source))

    def _fits(self, position: int, source: int) -> bool:
        declared, shape = self._inputs[position].shape[1:], self._shape(position, source)
        if (math.prod(shape) == 1 and declared in ((), (1,))) or (
            source == _ACTION and declared == (math.prod(shape),)
        ):
            return True
        return len(declared) == len(shape) and all(size in (None, ours) for size, ours in zip(declared, shape))

    def _wrong_shape(self, position: int, source: int) -> ValueError:
        tensor, shape = self._inputs[position], self._shape(position, source)
        what, hint = "action", ""
        if source != _ACTION:
            leaf = self._interface.leaves[source]
            what = leaf.label
            if leaf.sizes is not None:
                hint = ' Categories arrive one-hot, unless the input has dtype="int32".'
            elif tensor.shape[1:] == (1, *shape):
                hint = " Observations have no window axis."
        return ValueError(
            f"Expected the input of `{self._role}` for the {what} to have shape {shape}. "
            f"Received: {tensor.shape[1:]}.{hint} Use `keras.Input({shape})`."
        )


def agree_on_codings(wirings: dict[str, Wiring], leaves: Sequence[Leaf]) -> list[Coding]:
    """One coding for each leaf, since all of an agent's networks get the same observation."""
    codings: list[Coding] = []
    for index, leaf in enumerate(leaves):
        wishes = {role: wiring.codings[index] for role, wiring in wirings.items() if index in wiring.codings}
        if len(set(wishes.values())) > 1:
            raise ValueError(
                f"The networks take the {leaf.label} in different forms: {wishes}. Give them the same "
                "input dtype, and start all of them or none with Rescaling."
            )
        codings.append(next(iter(wishes.values()), "coded"))
    return codings


def _names(leaf: Leaf) -> set[str]:
    names = {"_".join(map(str, leaf.path)), str(leaf.path[-1]), leaf.name}
    return names | {f"{name}_input" for name in names}


def _declared_inputs(model: keras.Model) -> list[Any]:
    if isinstance(model, keras.Sequential | keras.Function) and model.built:
        return list(getattr(model, "inputs", None) or [])
    return []


def _first_layer(model: keras.Model, tensor: Any = None) -> Any:
    """The first layer that computes on the input `tensor`, or on the model's only input."""
    only = tensor is None or len(_declared_inputs(model)) == 1
    for layer in model.layers:
        if isinstance(layer, layers.InputLayer) or not (only or getattr(layer, "input", None) is tensor):
            continue
        if isinstance(layer, layers.Permute | layers.Reshape | layers.Flatten):
            tensor = None if only else layer.output
        else:
            return _first_layer(layer) if isinstance(layer, keras.Model) else layer
    return None


def _coding(leaf: Leaf, dtype: str, first: Any) -> Coding:
    if leaf.dtype.kind == "f":
        return "coded"
    if "int" in dtype or isinstance(first, layers.Embedding | layers.CategoryEncoding):
        return "integer"
    return "unscaled" if leaf.is_image and isinstance(first, layers.Rescaling | layers.Normalization) else "coded"
