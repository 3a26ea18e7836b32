"""Layers that two of an agent's networks share. Keras alone would load them as two copies."""

import itertools
from typing import Any

import keras


def find_shared_layers(arguments: dict[str, Any]) -> list[list[str]]:
    """For each, the argument that has it first, the one that has it again, and its name."""
    models = {name: value for name, value in arguments.items() if isinstance(value, keras.Model)}
    return [
        [first, second, layer.name]
        for first, second in itertools.combinations(models, 2)
        if isinstance(models[second], keras.Sequential | keras.Function)
        for layer in models[second].layers
        if layer.weights and any(layer is other for other in models[first].layers)
    ]


def share_layers(arguments: dict[str, Any], shared: list[list[str]]) -> dict[str, Any]:
    arguments = dict(arguments)
    for first, second, name in shared:
        layer = arguments[first].get_layer(name)
        arguments[second] = keras.models.clone_model(
            arguments[second], clone_function=lambda own, layer=layer: layer if own.name == layer.name else own
        )
    return arguments
