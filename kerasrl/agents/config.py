"""An agent's config: its constructor's arguments, and what else a new agent needs to become this one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from kerasrl.agents.assignments import deserialize, serialize
from kerasrl.networks.given import Readings
from kerasrl.networks.layers import all_layers
from kerasrl.saving import sharing, state


class Config(NamedTuple):
    """With objects for values. `to_dict` gives Keras's form.

    Attributes:
        assigned: Attributes to set once the constructor has run.
        readings: Of the user's networks, or None to read them anew.
    """

    arguments: dict[str, object]
    assigned: dict[str, object]
    readings: Readings | None

    def to_dict(self) -> dict[str, Any]:
        assigned = {name: value for name, value in self.assigned.items() if self.arguments.get(name, ...) is not value}
        return {
            **sharing.unlink_graph_layers({name: serialize(name, value) for name, value in self.arguments.items()}),
            "assigned": {name: serialize(name, value) for name, value in assigned.items()},
            "shared_layers": sharing.find_shared_layers(self.arguments),
            "readings": self.readings,
            "format_version": state.FORMAT_VERSION,
        }

    @classmethod
    def from_dict(cls, config: Mapping[str, Any], custom_objects: Mapping[str, object] | None) -> "Config":
        config = dict(config)
        version = config.pop("format_version", state.FORMAT_VERSION)
        state.require_known_version(version)
        readings, shared = config.pop("readings", {} if version == 1 else None), config.pop("shared_layers", [])
        assigned, arguments = (
            {name: deserialize(name, value, custom_objects) for name, value in values.items()}
            for values in (config.pop("assigned", {}), config)
        )
        arguments = sharing.share_layers(arguments, shared)
        for network in (*arguments.values(), *assigned.values()):
            _connect_sequentials(network)
        return cls(arguments, assigned, readings)


def _connect_sequentials(network: object) -> None:
    """Keras builds these only once the agent is made, and until then they take no batch of a known size."""
    for layer in reversed(list(all_layers(network))) if isinstance(network, keras.Layer) else ():
        if isinstance(layer, keras.Sequential) and not layer.built and layer.layers:
            layer.add(layer.pop(rebuild=False))
