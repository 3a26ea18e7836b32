"""All that training needs besides weights and replay, and its form in a file."""

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from kerasrl.envs.spaces import to_config
from kerasrl.saving.errors import DamagedFile
from kerasrl.saving.replay_file import is_kept

FORMAT_VERSION = 1
HEADER = "kerasrl"

Header = dict[str, Any]


@dataclass
class TrainingState:
    """Counters and random streams.

    Attributes:
        rng: For training's environments, exploration and sampling.
        user_rng: For `act` and `evaluate`, which therefore never disturb training.
        debt: The updates that are due, with the fraction that carries over.
        masked: Whether training has used action masks. None before it has seen a step.
        open_returns: The reward scaler's discounted return for each stream.
        assigned: Scheduled settings that changed after construction, and so belong to the run.
    """

    seed: int
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    debt: float = 0.0
    masked: bool | None = None
    open_returns: dict[int, float] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.rng, self.user_rng = self.stream(0), self.stream(1)

    def stream(self, number: int) -> np.random.Generator:
        return np.random.default_rng([number, self.seed])

    @property
    def validation_seed(self) -> int:
        return int(self.stream(2).integers(2**30))


_PLAIN = ("seed", "steps", "episodes", "updates", "debt", "masked")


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
    return header


def is_in_archive(store: object) -> bool:
    """Whether the store that Keras gave a hook is a member of a `.keras` file."""
    return getattr(store, "archive", None) is not None


def write_state(agent: keras.Model, store: MutableMapping[str, ArrayLike]) -> None:
    state, runtime = agent._state, agent._runtime
    position, best_weights = runtime.position.describe() if runtime.position else (None, {})
    optimizers = runtime.optimizers.named if runtime.optimizers else {}
    arrays = {f"optimizer.{name}": optimizer.variables for name, optimizer in optimizers.items()}
    arrays |= {f"best.{index}": weights for index, weights in enumerate(best_weights.values())}
    arrays["seeds"] = _seed_states(agent)
    for prefix, values in arrays.items():
        for index, value in enumerate(values):
            store[f"{prefix}.{index}"] = keras.ops.convert_to_numpy(value)
    header = {
        "format_version": FORMAT_VERSION,
        "class_name": type(agent).__name__,
        "spaces": [to_config(space) for space in agent._spaces()],
        "weights": _shapes(agent.weights),
        "state": {name: getattr(state, name) for name in _PLAIN},
        "random": [rng.bit_generator.state for rng in (state.rng, state.user_rng)],
        "assigned": {name: keras.saving.serialize_keras_object(vars(agent)[name]) for name in agent._assigned()},
        "compile": agent.get_compile_config() if optimizers else None,
        "optimizers": _describe(optimizers),
        "position": position,
        "best_weights": list(best_weights),
        "arrays": list(store.keys()),
        "replay_asset": is_in_archive(store) and is_kept(agent._replay()),
    }
    store[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)


def require_same_weights(agent: keras.Model, header: Header) -> None:
    if header["weights"] != _shapes(agent.weights):
        raise ValueError(
            f"The file holds a {header['class_name']} with weights of shapes {header['weights']}, but this "
            f"{type(agent).__name__} has {_shapes(agent.weights)}. Make the agent with the same networks and "
            "normalisers, or open a .keras file with `keras.saving.load_model`."
        )


def require_same_optimizers(agent: keras.Model, header: Header) -> None:
    ours, theirs = _describe(agent._runtime.optimizers.named), header["optimizers"]
    if theirs and ours != theirs:
        raise ValueError(
            f"The file's optimizers are {theirs}, but the agent's are {ours} (class, and number of variables). "
            "Compile the agent as it was, with the same layers frozen and the same kind of learning rate, or "
            "pass `training_state=False` to load the weights alone."
        )


def restore_state(agent: keras.Model, store: Mapping[str, ArrayLike], header: Header) -> None:
    """Everything in the store but the agent's own weights."""
    state, runtime = agent._state, agent._runtime
    variables = {"seeds": _seed_states(agent)}
    if runtime.optimizers and header["optimizers"]:
        variables |= {f"optimizer.{name}": o.variables for name, o in runtime.optimizers.named.items()}
    for prefix, group in variables.items():
        for index, variable in enumerate(group):
            # The backends count and seed in different integer types.
            variable.assign(np.asarray(store[f"{prefix}.{index}"]).astype(variable.dtype))
    best = {
        key: [np.asarray(store[f"best.{number}.{index}"]) for index in range(len(header["weights"]))]
        for number, key in enumerate(header["best_weights"])
    }
    for name, value in header["assigned"].items():
        setattr(agent, name, keras.saving.deserialize_keras_object(value))
    for name in _PLAIN:
        setattr(state, name, header["state"][name])
    state.rng.bit_generator.state, state.user_rng.bit_generator.state = header["random"]
    runtime.streams = None
    runtime.loaded_position = header["position"] and (header["position"], best)


def _seed_states(agent: keras.Model) -> list[keras.Variable]:
    """The states of the agent's `SeedGenerator` and its layers', which Keras leaves out of files."""
    weights = {id(weight) for weight in agent.weights}
    return [variable for variable in agent.variables if id(variable) not in weights]


def _shapes(variables: list[keras.Variable]) -> list[list[int]]:
    return [list(variable.shape) for variable in variables]


def _describe(optimizers: Mapping[str, keras.Optimizer]) -> dict[str, list[str | int]]:
    return {name: [type(optimizer).__name__, len(optimizer.variables)] for name, optimizer in optimizers.items()}
