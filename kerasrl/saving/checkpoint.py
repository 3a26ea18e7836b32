"""What an agent puts in a `.keras` or `.weights.h5` file, and takes from one.

The agent's own variables carry the training state. `container` has the files' layout.
"""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import h5py
import keras
import numpy as np

from kerasrl.backend import private
from kerasrl.envs.interface import Interface
from kerasrl.envs.spaces import from_config, to_config
from kerasrl.memory.replay import ReplayBuffer
from kerasrl.networks.given import Readings
from kerasrl.saving import container, files, hub, replay_file, state
from kerasrl.saving.state import Contents, Freezing, Header, Store

_AS_IT_WAS = (
    "Compile the agent as it was, with the same layers frozen and the same kind of learning rate, or call "
    "`agent.load_weights(path, training_state=False)` to load the weights alone."
)


class SavedPosition(NamedTuple):
    """Where a call of `fit` stood, as JSON, and the best weights of each `EarlyStopping`."""

    progress: dict[str, Any]
    best_weights: dict[str, list[np.ndarray]]


class Position(Protocol):
    def describe(self) -> SavedPosition: ...


class SavingHooks(NamedTuple):
    """The agent's bound methods.

    Attributes:
        contents: Gives None if it is not built.
        build_for: Builds it for a file's spaces, or checks them, and has it take the file's readings.
    """

    contents: Callable[[], Contents | None]
    optimizers: Callable[[], state.Optimizers]
    variables: Callable[[], list[keras.Variable]]
    build_for: Callable[[Interface, str, Readings], None]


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
        names, count = enumerate(header["best_weights"]), len(header["weights"])
        best_weights = {name: state.read_arrays(store, f"best.{number}", count) for number, name in names}
        self.loaded_position = SavedPosition(header["position"], best_weights) if header["position"] else None


class Checkpoints(RunFiles):
    """Writes and reads one agent's files."""

    def __init__(self, hooks: SavingHooks) -> None:
        super().__init__()
        self._hooks, self._in_load_weights = hooks, False

    def save(self, model: keras.Model, path: str, overwrite: bool) -> None:
        require_writable(model, path, overwrite)
        container.write(model, path, replay_file.writer(self._replay()))

    def save_into(self, model: keras.Model, group: h5py.Group) -> None:
        """Puts what a `.weights.h5` file would hold into a group of another."""
        container.write_group(model, group, replay_file.writer(self._replay()))

    def check(self, model: keras.Model, file: container.Contents, training_state: bool) -> None:
        """Refuses a file that does not fit, as far as that can be told before `load`. It builds the agent."""
        header = file.header
        if "members" in header:
            raise ValueError(f"{file.path} holds a team. Open it with `kerasrl.load_agent`, and take `team.agents`.")
        if training_state and header["class_name"] not in (base.__name__ for base in type(model).__mro__):
            raise ValueError(
                f"{file.path} holds a {header['class_name']}, and this agent is a {type(model).__name__}. "
                "Pass `training_state=False` to load the weights alone."
            )
        _adopt_normalizers(model, header, file.store)
        if (ours := self._hooks.contents()) is not None:
            state.require_same_twins(model, ours.readings, header)
            state.require_same_weights(model, header)
        contents = self._build_for(header, f"the agent in {file.path}")
        state.require_same_weights(model, header)
        if file.replay is not None:
            replay_file.verify_replay(contents.replay, file.replay)

    def load(self, model: keras.Model, file: container.Contents, training_state: bool, warn: bool = True) -> None:
        """From a file that has passed `check`. It undoes its changes if Keras fails all the same."""
        header, contents = file.header, self._hooks.contents()
        assert contents is not None
        before, freezing = [(v, v.numpy()) for v in self._hooks.variables()], Freezing.of(model)
        self._in_load_weights = True
        try:
            if training_state:
                state.restore_freezing(model, header, warn)
                state.require_same_optimizers(self._hooks.optimizers(), header, _AS_IT_WAS)
            file.load_weights(model)
            if training_state:
                if not model.compiled and header["optimizers"]:
                    _compile_as_saved(model, header)
                self._restore(model, contents, file.store, header)
                if file.replay is not None:
                    replay_file.read_replay(contents.replay, file.replay)
            state.restore_parts(contents.of_weights, header)
        except BaseException:
            freezing.apply(model)
            for variable, value in before:
                variable.assign(value)
            raise
        finally:
            self._in_load_weights = False

    # Behind the hooks that Keras calls.

    def write_state(self, model: keras.Model, store: Store) -> None:
        header: Header = {"class_name": type(model).__name__, "spaces": None}
        if (contents := self._hooks.contents()) is None:
            state.write_header(store, header)
            return
        optimizers = self._hooks.optimizers()
        for name, optimizer in optimizers.items():
            state.write_arrays(store, f"optimizer.{name}", optimizer.variables)
        for number, weights in enumerate(contents.past.copies):
            state.write_arrays(store, f"past.{number}", weights)
        state.write_arrays(store, "seeds", state.seed_states(model))
        rehearsal, arrays = contents.rehearsal.describe()
        state.write_arrays(store, "rehearsal", arrays)
        parts = [*contents.of_training, *contents.of_weights]
        header |= {
            "spaces": [to_config(space) for space in contents.interface.all_spaces],
            "weights": state.shapes(model),
            "trainable": Freezing.of(model),
            "readings": contents.readings,
            "normalizers": [model.normalize_observations, model.normalize_rewards],
            "state": {key: value for part in parts for key, value in part.get_state().items()},
            "compile": _compile_config(model) if optimizers else None,
            "optimizers": state.describe(optimizers),
            **self.write_position(store),
            "past": [len(contents.past.copies), contents.past.taken_at],
            "rehearsal": [rehearsal, len(arrays)],
            "replay_asset": private.is_in_archive(store) and replay_file.is_kept(contents.replay),
        }
        state.write_header(store, header)

    def read_state(self, model: keras.Model, store: Store) -> None:
        header = state.read_header(store)
        keras.Model.load_own_variables(model, {key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
        if self._in_load_weights or header["spaces"] is None:
            return
        _adopt_normalizers(model, header, getattr(store, "_h5_entry_group", store))
        contents = self._build_for(header, "the file")
        state.restore_freezing(model, header, warn=False)
        fix = "Open it with `compile=False`, and then compile the agent yourself."
        state.require_same_optimizers(
            self._hooks.optimizers(), header, fix if private.is_in_archive(store) else _AS_IT_WAS
        )
        self._restore(model, contents, store, header)
        container.expect_asset(model, store, header)
        container.after_loading(model, functools.partial(state.restore_parts, contents.of_weights, header))

    def save_assets(self, folder: str) -> None:
        container.save_asset(folder, replay_file.writer(self._replay()))

    def load_assets(self, model: keras.Model, folder: str | None) -> None:
        container.load_asset(model, folder, functools.partial(replay_file.load_replay, self._replay()))

    def _replay(self) -> ReplayBuffer | None:
        contents = self._hooks.contents()
        return None if contents is None else contents.replay

    def _build_for(self, header: Header, source: str) -> Contents:
        if header["spaces"] is None:
            raise ValueError("The file holds an agent that was not built, and so has no weights.")
        self._hooks.build_for(Interface(*map(from_config, header["spaces"])), source, header["readings"])
        contents = self._hooks.contents()
        assert contents is not None
        return contents

    def _restore(self, model: keras.Model, contents: Contents, store: Store, header: Header) -> None:
        """What training needs, besides the weights and the replay."""
        seeds = state.seed_states(model)
        state.assign(seeds, state.read_arrays(store, "seeds", len(seeds)))
        state.restore_optimizers(self._hooks.optimizers(), store, header)
        state.restore_parts(contents.of_training, header)
        copies, contents.past.taken_at = header.get("past", (0, 0))
        count = len(header["weights"])
        contents.past.copies = [state.read_arrays(store, f"past.{number}", count) for number in range(copies)]
        rehearsal, count = header.get("rehearsal", ({}, 0))
        contents.rehearsal.restore(rehearsal, state.read_arrays(store, "rehearsal", count))
        self.read_position(store, header)


def _adopt_normalizers(model: keras.Model, header: Header, variables: h5py.Group) -> None:
    if header["spaces"] is not None and (adopt := getattr(model, "_adopt_normalizers", None)):
        adopt(*state.normalizers(header, variables))


def _compile_config(model: keras.Model) -> dict[str, Any] | None:
    """None if a schedule, loss or metric has no config, which a `.weights.h5` file does not need."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
            return dict(model.get_compile_config())
    except (NotImplementedError, TypeError):
        return None


def _compile_as_saved(model: keras.Model, header: Header) -> None:
    try:
        arguments = keras.saving.deserialize_keras_object(header["compile"])
    except (TypeError, ValueError):
        arguments = None
    if arguments is not None:
        model.compile_from_config(header["compile"])
        return
    warnings.warn(
        "The agent was compiled with objects of your own, which the file cannot make. So it is left uncompiled, and "
        "its optimizers' state was not loaded. To train on, call `compile` as before, and then `load_weights`.",
        stacklevel=2,
    )


def require_writable(model: keras.Model, path: str, overwrite: bool) -> None:
    if not files.exists(path):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists, and `overwrite` is False.")
    floats = (weight.numpy() for weight in model.weights if "float" in weight.dtype)
    if not all(np.isfinite(weight).all() for weight in floats):
        raise FloatingPointError(
            f"The agent's weights are not finite, so {path} was left as it was. Lower the learning rate and go on "
            "from that file. To keep these weights too, save them under a new name."
        )


def load_agent(
    path: str | os.PathLike[str], custom_objects: Mapping[str, object] | None = None, **options: object
) -> Any:
    """Opens a `.keras` file as `keras.saving.load_model` does, and also from any URL that fsspec knows.

    It names the cause when a file is damaged, from a newer kerasrl, or not an agent.

    Args:
        path: A path, a URL, or "hf://user/name".
        custom_objects: Your own classes, by name, unless they are registered with Keras.
        **options: Passed to `keras.saving.load_model`.
    """
    if repository := hub.repository_of(str(path)):
        with hub.downloaded(repository) as file:
            return load_agent(file, custom_objects, **options)
    if not str(path).endswith(".keras"):
        raise ValueError(f"Expected a .keras file. Received: {path}. Use `agent.load_weights` for a .weights.h5 file.")
    with container.opened(str(path), with_replay=True) as contents:
        agent = contents.load_model(custom_objects, **options)
        if "members" in contents.header:
            # What stands in the replay's place is all that a team has.
            with container.as_assets(contents):
                agent.load_assets(None)
        elif contents.replay is not None:
            replay_file.load_replay(agent.replay, contents.replay)
        return agent


def read_header(path: str) -> state.Header:
    with container.opened(path, with_replay=False) as contents:
        return contents.header
