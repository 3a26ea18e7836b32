"""What an agent puts in a `.keras` or `.weights.h5` file, and takes from one.

The agent's own variables carry the training state. `container` has the files' layout.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from kerasrl.saving import container, files, hub, state
from kerasrl.saving.state import Contents, Freezing, Header, Store
from kerasrl.spaces.config import to_config

# Where a SavedModel's folder holds the agent. TensorFlow leaves `assets.extra` to others.
AGENT_IN_FOLDER = "assets.extra/agent.keras"


class SavedPosition(NamedTuple):
    """Where a call of `fit` stood, as JSON, and the best weights of each `EarlyStopping`."""

    progress: dict[str, Any]
    best_weights: dict[str, list[np.ndarray]]


class Position(Protocol):
    def describe(self) -> SavedPosition: ...


class RunFiles:
    """What `fit` shares with the files of an agent or a team.

    Attributes:
        position: Of the running `fit`, which files then hold.
        loaded_position: What the last file that was loaded held, for `fit` to take.
        stand_ins: Local folders, and the URLs that they stand for.
    """

    def __init__(self) -> None:
        self.position: Position | None = None
        self.loaded_position: SavedPosition | None = None
        self.stand_ins: dict[str, str] = {}

    def locate(self, path: str | os.PathLike[str]) -> str:
        for folder, url in self.stand_ins.items():
            if str(path).startswith(folder):
                return url + str(path).removeprefix(folder).replace("\\", "/")
        return str(path)

    def write_position(self, store: Store) -> Header:
        """Returns its part of the header."""
        progress, best_weights = self.position.describe() if self.position else (None, {})
        for number, weights in enumerate(best_weights.values()):
            state.write_arrays(store, f"best.{number}", weights)
        return {"position": progress, "best_weights": list(best_weights)}

    def read_position(self, store: Store, header: Header) -> None:
        if not header.get("position"):
            self.loaded_position = None
            return
        names, count = enumerate(header["best_weights"]), len(header["weights"])
        best_weights = {name: state.read_arrays(store, f"best.{number}", count) for number, name in names}
        self.loaded_position = SavedPosition(header["position"], best_weights)


def write_state(model: keras.Model, contents: Contents, store: Store, with_data: bool) -> Header:
    """Puts a built agent's training state, but for the replay, into the store. Returns its part of the header."""
    optimizers = contents.learner.current_optimizers()
    for name, optimizer in optimizers.items():
        state.write_arrays(store, f"optimizer.{name}", optimizer.variables)
    for number, weights in enumerate(contents.past.copies):
        state.write_arrays(store, f"past.{number}", weights)
    state.write_arrays(store, "seeds", state.seed_states(model))
    rehearsal, arrays = contents.regularizer.describe()
    if not with_data:
        rehearsal, arrays = {"imitated": rehearsal["imitated"]}, []
    state.write_arrays(store, "rehearsal", arrays)
    parts = [*contents.of_training, *contents.of_weights]
    return {
        "spaces": [to_config(space) for space in contents.spec.all_spaces],
        "trainable": Freezing.of(model),
        "readings": contents.readings,
        "normalizers": [model.normalize_observations, model.normalize_rewards],
        "state": {key: value for part in parts for key, value in part.get_state().items()},
        "compile": _compile_config(model) if optimizers else None,
        "optimizers": state.describe(optimizers),
        "past": [len(contents.past.copies), contents.past.taken_at],
        "rehearsal": [rehearsal, len(arrays)],
    }


def read_state(model: keras.Model, contents: Contents, store: Store, header: Header) -> None:
    """What training needs, besides the weights and the replay."""
    seeds = state.seed_states(model)
    state.assign(seeds, state.read_arrays(store, "seeds", len(seeds)))
    state.restore_optimizers(contents.learner.current_optimizers(), store, header)
    state.restore_parts(contents.of_training, header)
    copies, contents.past.taken_at = header.get("past", (0, 0))
    count = len(header["weights"])
    contents.past.copies = [state.read_arrays(store, f"past.{number}", count) for number in range(copies)]
    rehearsal, count = header.get("rehearsal", ({}, 0))
    contents.regularizer.restore(rehearsal, state.read_arrays(store, "rehearsal", count))


@contextlib.contextmanager
def kept_on_failure(model: keras.Model, contents: Contents) -> Iterator[None]:
    """If the block fails, undoes what it did to variables and frozen layers, and what `read_state` did."""
    learner, past, parts = contents.learner, contents.past, [*contents.of_training, *contents.of_weights]
    had_optimizers = bool(learner.current_optimizers())
    variables, freezing = learner.variables(), Freezing.of(model)
    values, states = [variable.numpy() for variable in variables], [part.get_state() for part in parts]
    copies, rehearsal = (past.copies, past.taken_at), contents.regularizer.describe()
    try:
        yield
    except BaseException:
        freezing.apply(model)
        # Freezing gives an optimizer new variables.
        learner.current_optimizers()
        state.assign(learner.variables() if had_optimizers else variables, values)
        for part, before in zip(parts, states):
            part.set_state(before)
        past.copies, past.taken_at = copies
        contents.regularizer.restore(*rehearsal)
        raise


def _compile_config(model: keras.Model) -> dict[str, Any] | None:
    """None if a schedule, loss or metric has no config, which a `.weights.h5` file does not need."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
            return dict(model.get_compile_config())
    except (NotImplementedError, TypeError):
        return None


def compile_as_saved(model: keras.Model, header: Header) -> None:
    try:
        arguments = keras.saving.deserialize_keras_object(header["compile"])
    except (TypeError, ValueError):
        arguments = None
    if arguments is None:
        raise ValueError(
            "The saved agent was compiled with objects of your own, which the file cannot make. Call `compile` as "
            "before, and then `load_weights`. Or pass `training_state=False` to load the weights alone."
        )
    model.compile_from_config(header["compile"])


def require_writable(
    model: keras.Model, path: str, overwrite: bool, exists: Callable[[str], bool] = files.exists
) -> None:
    if not exists(path):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists, and `overwrite` is False.")
    floats = (weight.numpy() for weight in model.weights if "float" in weight.dtype)
    if not all(np.isfinite(weight).all() for weight in floats):
        raise FloatingPointError(
            f"The agent's weights are not finite, so {path} was left as it was. Lower the learning rate and go on "
            "from that file. To keep these weights too, save them under a new name."
        )


@contextlib.contextmanager
def opened(path: str, with_data: bool) -> Iterator[container.File]:
    """The file at `path`, or the one in the folder or the repository there."""
    with contextlib.ExitStack() as stack:
        if repository := hub.repository_of(path):
            path = stack.enter_context(hub.downloaded(repository))
        elif not path.endswith((".keras", ".weights.h5")):
            folder, path = path, f"{path.rstrip('/')}/{AGENT_IN_FOLDER}"
            if not files.exists(path):
                raise ValueError(
                    "Expected a .keras file, a .weights.h5 file, or a folder that `save` wrote, and not `export`. "
                    f"Received: {folder}."
                )
        yield stack.enter_context(container.opened(path, with_data))


def load_agent(
    path: str | os.PathLike[str], custom_objects: Mapping[str, object] | None = None, **options: object
) -> Any:
    """Opens what `save` wrote: a `.keras` file, a folder, or a repository on the Hugging Face Hub.

    Unlike `keras.saving.load_model`, it takes any URL that fsspec knows, and names the cause when a file is damaged,
    from a newer kerasrl, or not an agent.

    Args:
        path: A path, a URL, or "hf://user/name".
        custom_objects: Your own classes, by name, unless they are registered with Keras.
        **options: Passed to `keras.saving.load_model`.
    """
    if str(path).endswith(".weights.h5"):
        raise ValueError(f"Expected a .keras file. Received: {path}. Use `agent.load_weights` for a .weights.h5 file.")
    with opened(str(path), with_data=True) as file:
        return file.load_model(custom_objects, **options)


def read_header(path: str) -> state.Header:
    with container.opened(path, with_data=False) as file:
        return file.header
