"""Layers that an agent's networks share. Keras alone would load them as copies.

A layer's place is the name of an argument, and then a step for each level down: a layer's name in a
Sequential or Functional model, and elsewhere the attribute that holds it.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import keras

Place = list[str]
T = TypeVar("T")


def find_shared_layers(arguments: Mapping[str, object]) -> list[dict[str, Place]]:
    """For each repeat of a layer, its place and the place of the layer that it is."""
    found: dict[int, list[tuple[Place, keras.Layer | None, keras.Layer]]] = {}

    def visit(place: Place, parent: keras.Layer | None, layer: keras.Layer) -> None:
        if layer.variables or not layer.built:
            found.setdefault(id(layer), []).append((place, parent, layer))
            if len(found[id(layer)]) == 1:
                for step, child in _children(layer).items():
                    visit([*place, step], layer, child)

    for name, layer in _held(arguments):
        if name in arguments:
            visit([name], None, layer)
    shared = []
    # Inner layers first, so that a layer is whole by the time it is put in another place.
    for uses in sorted((uses for uses in found.values() if len(uses) > 1), key=lambda uses: _height(uses[0][2])):
        # A parent that makes the layer itself cannot be given another, so its own is the one to share.
        first, *others = sorted(uses, key=lambda use: _is_given(use[1], use[2]))
        shared += [{"layer": first[0], "also": place} for place, _, _ in others]
    return shared


def share_layers(
    arguments: dict[str, keras.Layer], shared: list[dict[str, Place] | list[str]]
) -> dict[str, keras.Layer]:
    arguments = dict(arguments)
    for entry in shared:
        # Format 1 has two arguments, and the name of a layer directly in both.
        source, target = (entry["layer"], entry["also"]) if isinstance(entry, dict) else (entry[::2], entry[1:])
        layer = arguments[source[0]]
        for step in source[1:]:
            layer = _children(layer)[step] if isinstance(entry, dict) else layer.get_layer(step)
        arguments[target[0]] = _with_layer(arguments[target[0]], target[1:], layer)
    return arguments


def unlink_graph_layers(config: T) -> T:
    """Takes Keras's own marks of sharing off the layers of Functional models in a serialized config, in place.

    Keras marks a layer from its second use on, and cannot load one that is marked in two Functional models.
    """
    if isinstance(config, dict) and "inbound_nodes" in config:
        config.pop("shared_object_id", None)
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list | tuple) else ():
        unlink_graph_layers(item)
    return config


def _with_layer(parent: keras.Layer, steps: Place, layer: keras.Layer) -> keras.Layer:
    """`parent`, made again with `layer` at the end of `steps`, and with its other layers as they are."""
    if not steps:
        return layer
    old = _children(parent).get(steps[0])
    new = _with_layer(old, steps[1:], layer)
    if new is old:
        return parent
    if _is_graph(parent):
        return keras.models.clone_model(parent, clone_function=lambda own: new if own is old else own)
    if old is not None and _is_given(parent, old):
        return _from_config(parent, {own.name: new if own is old else own for own in _children(parent).values()})
    if "/" in steps[0]:
        raise ValueError(
            f'{type(parent).__name__} shares a layer in "{steps[0]}", and its config leaves that layer out. '
            "Pass the layer to its constructor, and return it from `get_config`."
        )
    if old is not None:
        delattr(parent, steps[0])
    setattr(parent, steps[0], new)
    return parent


def _from_config(parent: keras.Layer, layers: dict[str, keras.Layer]) -> keras.Layer:
    """A new `parent`, whose `from_config` gets these layers where it deserializes those of their names."""

    class Existing:
        @staticmethod
        def from_config(config: dict[str, str]) -> keras.Layer:
            return layers[config["name"]]

    def refer(value: object) -> object:
        if (name := _layer_name(value)) in layers:
            return {"module": None, "class_name": "Existing", "registered_name": "Existing", "config": {"name": name}}
        if isinstance(value, dict):
            return {key: refer(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(refer, value))
        return value

    with keras.saving.custom_object_scope({"Existing": Existing}):
        return type(parent).from_config(refer(keras.saving.serialize_keras_object(parent.get_config())))


def _is_given(parent: keras.Layer | None, layer: keras.Layer) -> bool:
    """Whether the parent is made from the layer, where others make their layers themselves."""

    def mentions(value: object) -> bool:
        if value is layer or _layer_name(value) == layer.name:
            return True
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return any(map(mentions, items))

    return parent is None or _is_graph(parent) or mentions(parent.get_config())


def _layer_name(value: object) -> str | None:
    if isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict):
        return value["config"].get("name")
    return None


def _is_graph(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def _height(layer: keras.Layer) -> int:
    return 1 + max(map(_height, _children(layer).values()), default=0)


def _children(layer: keras.Layer) -> dict[str, keras.Layer]:
    if _is_graph(layer):
        return {child.name: child for child in layer.layers}
    # Keras also lists each layer under private attributes of its own, so public ones and plain ones come first.
    steps: dict[int, tuple[str, keras.Layer]] = {}
    for step, child in sorted(_held(vars(layer)), key=lambda held: (held[0].startswith("_"), "/" in held[0])):
        steps.setdefault(id(child), (step, child))
    return dict(steps.values())


def _held(values: Mapping[str, object]) -> Iterator[tuple[str, keras.Layer]]:
    """The layers among these values, and in their lists and dicts, as "blocks/0"."""
    for name, value in values.items():
        if isinstance(value, keras.Layer):
            yield name, value
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _held({f"{name}/{key}": item for key, item in items})
