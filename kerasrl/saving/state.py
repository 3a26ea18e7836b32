"""All that training needs besides weights and replay, and its form in a file."""

import json
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import h5py
import keras
import numpy as np
from numpy.typing import ArrayLike

from kerasrl.experience.past import PastSelves
from kerasrl.networks.given import Readings
from kerasrl.networks.layers import all_layers
from kerasrl.networks.replica import Replica
from kerasrl.saving.errors import DamagedFile
from kerasrl.spaces.config import from_config
from kerasrl.spaces.spec import Spec

FORMAT_VERSION = 3
HEADER = "kerasrl"
# A `LossScaleOptimizer` lists this many variables of its own before those of its inner optimizer.
_LOSS_SCALE_VARIABLES = 4

Header = dict[str, Any]
Store = MutableMapping[str, ArrayLike]
Optimizers = Mapping[str, keras.Optimizer]


class Stateful(Protocol):
    """A part of an agent. Its state is JSON, under keys that no other part uses."""

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any]) -> None: ...


class HasArrays(Protocol):
    """A part whose state is JSON and a list of arrays."""

    def describe(self) -> tuple[dict[str, Any], list[np.ndarray]]: ...

    def restore(self, header: dict[str, Any], arrays: Sequence[np.ndarray]) -> None: ...


class Learner(Protocol):
    def current_optimizers(self) -> Optimizers: ...

    def variables(self) -> list[keras.Variable]: ...


class Contents(NamedTuple):
    """What a built agent saves, besides its weights and its replay.

    Attributes:
        of_training: The parts that `training_state=False` leaves as they are.
        of_weights: Those that belong with the weights.
    """

    spec: Spec
    readings: Readings
    learner: Learner
    past: PastSelves
    regularizer: HasArrays
    of_training: Sequence[Stateful]
    of_weights: Sequence[Stateful]


def require_known_version(version: object) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"This file has format version {version}, and this kerasrl reads up to {FORMAT_VERSION}. Upgrade kerasrl."
        )


def read_header(store: Mapping[str, ArrayLike]) -> Header:
    if HEADER not in store:
        raise ValueError(
            "This file was not saved by a kerasrl agent. To load a plain Keras model's weights, load them "
            "into that network, as in `agent.actor.load_weights(path)`."
        )
    header: Header = json.loads(np.asarray(store[HEADER]).tobytes())
    require_known_version(header.get("format_version"))
    if missing := [key for key in header.get("arrays", ()) if key not in store]:
        raise DamagedFile(f'This file is damaged: it should hold "{missing[0]}", and does not. Use another copy.')
    return _from_format_1(header) if header["format_version"] == 1 else header


def normalizers(header: Header, variables: h5py.Group | None) -> tuple[bool | str, bool]:
    """The saved agent's `normalize_observations` and `normalize_rewards`. Before format 3, only its layers tell."""
    if "normalizers" in header:
        observations, rewards = header["normalizers"]
        return observations, rewards
    layers = {} if variables is None else variables.parent.get("layers", {})
    means = [moments["vars/1"].shape for moments in layers.get("observation_coder/moments", {}).values()]
    # An image has one mean for all of its pixels.
    scalars = sum(leaf.is_box and not leaf.shape for leaf in Spec(*map(from_config, header["spaces"])).leaves)
    return "all" if means.count(()) > scalars else bool(means), "reward_scaler" in layers


def write_header(store: Store, header: Header) -> None:
    """Last, since it lists what else the store holds."""
    header = {"format_version": FORMAT_VERSION, **header, "arrays": list(store.keys())}
    store[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)


def write_arrays(store: Store, prefix: str, arrays: Sequence[object]) -> None:
    for index, array in enumerate(arrays):
        store[f"{prefix}.{index}"] = keras.ops.convert_to_numpy(array)


def read_arrays(store: Store, prefix: str, count: int) -> list[np.ndarray]:
    return [np.asarray(store[f"{prefix}.{index}"]) for index in range(count)]


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    for variable, array in zip(variables, arrays):
        # The backends count and seed in different integer types.
        variable.assign(array.astype(variable.dtype))


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The states of the model's `SeedGenerator` and its layers', which Keras leaves out of files."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


def shapes(model: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in model.weights]


def require_same_weights(model: keras.Model, header: Header) -> None:
    if header["weights"] != shapes(model):
        raise ValueError(
            f"The file holds a {header['class_name']} with weights of shapes {header['weights']}, but this "
            f"{type(model).__name__} has {shapes(model)}. Make the agent with the same networks and "
            "normalisers, or open a .keras file with `keras.saving.load_model`."
        )


def require_same_twins(model: keras.Model, readings: Readings, header: Header) -> None:
    """Keras stores a twin's frozen weights after its others, as they were when it was made."""
    twins = [layer for layer in all_layers(model) if isinstance(layer, Replica) and layer.is_twin]
    copied = {id(source) for twin in twins for _, source in twin.link.followed}
    for role, theirs in header.get("readings", {}).get("trainable", {}).items():
        if (ours := readings["trainable"].get(role)) is None or len(ours) != len(theirs):
            continue
        positions = [i for i, weight in enumerate(getattr(model, role).weights) if id(weight) in copied]
        if sorted(positions, key=lambda i: not ours[i]) != sorted(positions, key=lambda i: not theirs[i]):
            raise ValueError(
                f"The file's agent was built with other layers of `{role}` frozen than this one, so their twins "
                "differ. Load it into an agent that was made without spaces, or freeze layers after loading."
            )


def restore_parts(parts: Sequence[Stateful], header: Header) -> None:
    for part in parts:
        part.set_state(header["state"])


class Freezing(NamedTuple):
    """Which of a model's layers and weights are trainable."""

    layers: list[bool]
    weights: list[bool]

    @classmethod
    def of(cls, model: keras.Model) -> "Freezing":
        return cls([bool(layer.trainable) for layer in all_layers(model)], [w.trainable for w in model.weights])

    def apply(self, model: keras.Model) -> None:
        layers = list(all_layers(model))
        # Outer layers first, since each sets all within it.
        for layer, flag in zip(layers, self.layers) if len(layers) == len(self.layers) else ():
            if layer.trainable != flag:
                layer.trainable = flag
        for weight, flag in zip(model.weights, self.weights):
            weight.trainable = flag


def remember_freezing(layers: Sequence[keras.Layer]) -> Callable[[], None]:
    """A function that freezes or thaws these layers, outer ones first, and their weights, as they are now."""
    flags = [(layer, layer.trainable) for layer in layers]
    flags += [(weight, weight.trainable) for layer in layers[:1] for weight in layer.weights]

    def restore() -> None:
        for owner, flag in flags:
            if owner.trainable != flag:
                owner.trainable = flag

    return restore


def describe(optimizers: Optimizers) -> dict[str, list[str | int]]:
    return {name: [type(optimizer).__name__, len(optimizer.variables)] for name, optimizer in optimizers.items()}


def require_same_optimizers(optimizers: Optimizers, header: Header, fix: str) -> None:
    ours, theirs = describe(optimizers), header["optimizers"]
    if ours and theirs and (ours.keys() != theirs.keys() or not all(_fit(ours[name], theirs[name]) for name in ours)):
        raise ValueError(
            f"The file's optimizers are {theirs}, but the agent's are {ours} (class, and number of variables). {fix}"
        )


def restore_optimizers(optimizers: Optimizers, store: Store, header: Header) -> None:
    for name, optimizer in optimizers.items() if header["optimizers"] else ():
        arrays = read_arrays(store, f"optimizer.{name}", header["optimizers"][name][1])
        # From the end, in case only one of the two scales its loss.
        assign(optimizer.variables[::-1], arrays[::-1])


def _fit(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """Only TensorFlow scales float16 losses, so a file may cross between an optimizer and its scaling wrapper."""
    scaled = [name == keras.optimizers.LossScaleOptimizer.__name__ for name, _ in (ours, theirs)]
    if scaled[0] == scaled[1]:
        return list(ours) == list(theirs)
    return bool(ours[1] - theirs[1] == (_LOSS_SCALE_VARIABLES if scaled[0] else -_LOSS_SCALE_VARIABLES))


def _from_format_1(header: Header) -> Header:
    """It kept two parts beside the others, and neither what was frozen nor how networks were read."""
    state = {**header["state"], "random": header["random"], "assigned": header["assigned"]}
    return {**header, "state": state, "readings": {}, "trainable": None}
