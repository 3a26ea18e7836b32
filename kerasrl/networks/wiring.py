"""Which of the observation's leaves, or the action, goes into each input of a user's model."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np
from keras import layers, ops

from kerasrl._types import Tensor
from kerasrl.networks.inputs import InputProbe, has_lookup
from kerasrl.networks.normalizers import Coding, coded_shape
from kerasrl.networks.signature import ACTION_NAME, Signature
from kerasrl.spaces.observations import Leaf
from kerasrl.spaces.spec import Spec

_ACTION = -1


class Wiring:
    """Matches a model's inputs by name, then by shape, then by position, and checks their shapes.

    A model that declares no inputs gets the observation nested like the space, and a critic of that kind
    gets `[observation, action]`, unless its `call` has a parameter for each. Such a model is built here if
    it takes images or categories, to see what it does with them.

    Args:
        version: 1 judges each input by its first layer alone, as the agents in format-1 files were trained.

    Attributes:
        codings: For each leaf that the model reads, by index, how it wants it.
        open_axes: For each Box that it takes in any length, how many of its first axes are left open.
        doubts: A sentence for each thing that had to be assumed.
    """

    def __init__(self, role: str, model: keras.Model, spec: Spec, takes_action: bool = False, version: int = 2) -> None:
        self._role, self._spec = role, spec
        self.doubts: list[str] = []
        self.open_axes: dict[int, int] = {}
        leaves = spec.leaves
        self._inputs = _declared_inputs(model)
        if not self._inputs:
            self._signature = Signature(role, model, spec.observations.space, takes_action)
            self.doubts += self._signature.doubts
            first = _first_layer(model) if len(leaves) == 1 else None
            self.codings = {index: _coding(leaf, "float32", first) for index, leaf in enumerate(leaves)}
            if version > 1:
                self._read_undeclared(model, takes_action)
            return
        self._structure = self._inputs[0] if isinstance(model, keras.Sequential) else model.input
        paths = [path for path, _ in keras.tree.flatten_with_path(self._structure)]
        self._names = [
            {"_".join(key for key in path if isinstance(key, str)), tensor.name}
            for path, tensor in zip(paths, self._inputs)
        ]
        self._firsts = [_first_layer(model, tensor) for tensor in self._inputs]
        self._looked_up = self._find_lookups(model) if version > 1 and has_lookup(model) else []
        self._sources = self._match(takes_action)
        self.codings = {}
        for position, source in enumerate(self._sources):
            if source != _ACTION:
                self.codings[source] = self._coding(position, source)
            if not self._fits(position, source):
                raise self._wrong_shape(position, source)
            if source != _ACTION and (axes := _open_axes(leaves[source], self._inputs[position].shape[1:])):
                self.open_axes[source] = axes
        if version > 1:
            self._read_images(self._probe(model, takes_action))

    def arguments(self, observation: Tensor, action: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The first argument to call the model with, and further ones by keyword."""
        if self._inputs:
            return self.inputs(observation, action), {}
        return self._signature.arguments(observation, action)

    def inputs(self, observation: Any, action: Any = None) -> Any:
        """What to call the model with."""
        if not self._inputs:
            return observation if action is None else [observation, action]
        values = [*self._spec.observations.flatten(observation), action]
        arranged = []
        for tensor, source in zip(self._inputs, self._sources):
            value, shape = values[source], tensor.shape[1:]
            arranged.append(value if len(value.shape) == len(shape) + 1 else ops.reshape(value, (-1, *shape)))
        return keras.tree.pack_sequence_as(self._structure, arranged)

    def _probe(self, model: keras.Model, takes_action: bool) -> InputProbe:
        """A probe whose inputs are the leaves, in their present codings."""
        leaves, actions = self._spec.leaves, self._spec.actions
        codings = [self.codings.get(index, "coded") for index in range(len(leaves))]
        blanks = [
            np.full(coded_shape(leaf, coding, 2), leaf.is_set_mask, leaf.dtype if coding == "integer" else "float32")
            for leaf, coding in zip(leaves, codings)
        ]

        def call(values: list[Tensor]) -> Tensor:
            action = ops.zeros((values[0].shape[0], actions.width), "float32") if takes_action else None
            inputs, keywords = self.arguments(self._spec.observations.nest(values), action)
            if isinstance(model, keras.Sequential) and not model.built and ops.is_tensor(inputs):
                # A call would fix its batch size.
                model.build((None, *inputs.shape[1:]))
            return model(inputs, **keywords, training=False)

        return InputProbe(model, call, blanks)

    def _read_undeclared(self, model: keras.Model, takes_action: bool) -> None:
        leaves = self._spec.leaves
        categories = [index for index, leaf in enumerate(leaves) if leaf.sizes is not None]
        # Their form sets the shapes of the weights, so it must be chosen before the model can be run.
        indices = has_lookup(model)
        self.codings |= dict.fromkeys(categories, "integer" if indices else "coded")
        self.codings |= {index: "coded" for index, leaf in enumerate(leaves) if leaf.is_image}
        probe = self._probe(model, takes_action)
        for index in categories:
            if probe.runs and (indices or has_lookup(model)) and probe.looks_up(index) != indices:
                self.doubts.append(
                    f"Assumed that `{self._role}` takes the {leaves[index].label} "
                    f"{'as indices' if indices else 'one-hot'}, which its Embedding or CategoryEncoding layers do "
                    'not bear out. Wrap it in a Functional model, whose `keras.Input` has dtype="int32" for indices.'
                )
        for index, leaf in enumerate(leaves):
            if (
                indices
                and leaf.sizes is None
                and leaf.dtype.kind != "f"
                and not leaf.is_set_mask
                and probe.looks_up(index)
            ):
                self.codings[index] = "integer"
        self._read_images(probe)

    def _read_images(self, probe: InputProbe) -> None:
        for index, coding in self.codings.items():
            leaf = self._spec.leaves[index]
            if leaf.is_image and coding != "integer":
                self.codings[index], reason = probe.image_coding(index, float(leaf.space.high.max()))
                if reason:
                    form = "scaled to [0, 1]" if self.codings[index] == "coded" else "unscaled"
                    self.doubts.append(
                        f"Assumed that `{self._role}` takes the pixels of the {leaf.label} {form}, but {reason}. Pass "
                        "`scale_images=True` to have the agent scale them, or `scale_images=False` if the network does."
                    )

    def _find_lookups(self, model: keras.Model) -> list[int]:
        """The positions of the declared inputs that are used as indices."""
        blanks = []
        for tensor in self._inputs:
            declared = tensor.shape[1:]
            fitting = [leaf.shape for leaf in self._spec.leaves if _allows(declared, leaf.shape)]
            blanks.append(np.zeros(fitting[0] if fitting else [size or 1 for size in declared], tensor.dtype))
        probe = InputProbe(
            model, lambda values: model(keras.tree.pack_sequence_as(self._structure, values), training=False), blanks
        )
        return [position for position in range(len(blanks)) if probe.looks_up(position)]

    def _match(self, takes_action: bool) -> list[int]:
        leaves = self._spec.leaves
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
                wanted = ", ".join(leaf.name.removeprefix("observation_") for leaf in leaves)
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
            named(ACTION_NAME),
            [position for position in positions if position not in named("obs|state")],
        ):
            if len(candidates) == 1:
                return candidates[0]
        fitting = [position for position in positions if self._fits(position, _ACTION)]
        return (fitting or positions)[-1]

    def _coding(self, position: int, source: int) -> Coding:
        leaf, tensor = self._spec.leaves[source], self._inputs[position]
        # A model may also take categories one-hot, and find their indices itself.
        one_hot = leaf.sizes is not None and tensor.shape[1:] == coded_shape(leaf, "coded")
        if position in self._looked_up and leaf.dtype.kind != "f" and not (one_hot or leaf.is_set_mask):
            return "integer"
        return _coding(leaf, tensor.dtype, self._firsts[position])

    def _shape(self, position: int, source: int) -> tuple[int, ...]:
        if source == _ACTION:
            actions = self._spec.actions
            return actions.shape if actions.space.shape is None else tuple(actions.space.shape)
        return coded_shape(self._spec.leaves[source], self._coding(position, source))

    def _fits(self, position: int, source: int) -> bool:
        declared, shape = self._inputs[position].shape[1:], self._shape(position, source)
        if None in shape:
            return _allows(declared, shape)
        if (math.prod(shape) == 1 and declared in ((), (1,))) or (
            source == _ACTION and declared == (math.prod(shape),)
        ):
            return True
        return _allows(declared, shape)

    def _wrong_shape(self, position: int, source: int) -> ValueError:
        tensor, shape = self._inputs[position], self._shape(position, source)
        what, hint = "action", ""
        if source != _ACTION:
            leaf = self._spec.leaves[source]
            what = leaf.label
            if leaf.sizes is not None:
                hint = ' Categories arrive one-hot, unless the input has dtype="int32".'
            elif tensor.shape[1:] == (1, *shape):
                hint = " Observations have no window axis."
        return ValueError(
            f"Expected the input of `{self._role}` for the {what} to have shape {shape}. "
            f"Received: {tensor.shape[1:]}.{hint} Use `keras.Input({shape})`."
        )


def agree_on_codings(
    wirings: dict[str, Wiring], leaves: Sequence[Leaf], scale_images: bool | Literal["auto"] = "auto"
) -> list[Coding]:
    """One coding for each leaf, since all of an agent's networks get the same observation.

    Args:
        scale_images: True or False overrules what was read from the networks.
    """
    codings: list[Coding] = []
    for index, leaf in enumerate(leaves):
        wishes = {role: wiring.codings[index] for role, wiring in wirings.items() if index in wiring.codings}
        if leaf.is_image and scale_images != "auto":
            integers = [role for role, wish in wishes.items() if wish == "integer"]
            if scale_images and integers:
                raise ValueError(
                    f"`scale_images=True` gives floats in [0, 1], but `{integers[0]}` takes the {leaf.label} as "
                    "integers. Give it a float input, or leave `scale_images` out."
                )
            if not integers or len(integers) < len(wishes):
                codings.append("coded" if scale_images else "unscaled")
                continue
        if len(set(wishes.values())) > 1:
            raise ValueError(
                f"The networks take the {leaf.label} in different forms: {wishes}. Give them the same "
                "input dtype, and start all of them or none with Rescaling."
            )
        codings.append(next(iter(wishes.values()), "coded"))
    return codings


def _allows(declared: Sequence[int | None], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(size in (None, ours) for size, ours in zip(declared, shape))


def _open_axes(leaf: Leaf, declared: Sequence[int | None]) -> int:
    """The last one holds the features."""
    if leaf.is_image or leaf.set_path is not None:
        return 0
    return len(list(itertools.takewhile(lambda size: size is None, declared[:-1])))


def _names(leaf: Leaf) -> set[str]:
    names = {"_".join(map(str, leaf.path)), str(leaf.path[-1]), leaf.name, leaf.name.removeprefix("observation_")}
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
    if leaf.dtype.kind == "f" or leaf.is_set_mask:
        return "coded"
    if "int" in dtype or isinstance(first, layers.Embedding | layers.CategoryEncoding):
        return "integer"
    return "unscaled" if leaf.is_image and isinstance(first, layers.Rescaling | layers.Normalization) else "coded"
