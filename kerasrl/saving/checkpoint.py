"""`.keras` and `.weights.h5` files.

Both are Keras's own formats. The agent's own variables carry the training state. The replay is an extra
group of a `.weights.h5` file, and an asset of a `.keras` file, whose weights Keras handles in memory.
"""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from kerasrl.envs.interface import Interface
from kerasrl.envs.spaces import from_config
from kerasrl.saving import files, replay_file, state
from kerasrl.saving.state import DamagedFile

_WEIGHTS_MEMBER = "model.weights.h5"
_REPLAY_ASSET = "replay.h5"


def save(agent: keras.Model, path: str, overwrite: bool) -> None:
    require_writable(agent, path, overwrite)
    with files.writing(path) as staged:
        if path.endswith(".keras"):
            keras.saving.save_model(agent, str(staged))
            return
        keras.saving.save_weights(agent, str(staged))
        if replay_file.is_kept(agent._replay()):
            with h5py.File(staged, "a") as file:
                replay_file.write_replay(agent._replay(), file)


def require_writable(agent: keras.Model, path: str, overwrite: bool) -> None:
    if not files.exists(path):
        return
    if not overwrite:
        raise FileExistsError(f"{path} exists, and `overwrite` is False.")
    floats = (weight.numpy() for weight in agent.weights if "float" in weight.dtype)
    if not all(np.isfinite(weight).all() for weight in floats):
        raise FloatingPointError(
            f"The agent's weights are not finite, so {path} was left as it was. Lower the learning rate and go on "
            "from that file. To keep these weights too, save them under a new name."
        )


def save_assets(agent: keras.Model, folder: str) -> None:
    if replay_file.is_kept(agent._replay()):
        with h5py.File(Path(folder, _REPLAY_ASSET), "w") as file:
            replay_file.write_replay(agent._replay(), file)


def load_assets(agent: keras.Model, folder: str | None) -> None:
    if folder and Path(folder, _REPLAY_ASSET).exists():
        with h5py.File(Path(folder, _REPLAY_ASSET), "r") as file:
            replay_file.verify_replay(agent._replay(), file)
            replay_file.read_replay(agent._replay(), file)


def load_own_variables(agent: keras.Model, store: Mapping[str, Any]) -> None:
    header = state.read_header(store)
    keras.Model.load_own_variables(agent, {key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
    if not agent._runtime.loads_weights_only:
        if agent._runtime.optimizers:
            state.require_same_optimizers(agent, header)
        state.restore_state(agent, store, header)


def load_agent(path: Any, custom_objects: dict[str, Any] | None = None, **options: Any) -> Any:
    """Opens a `.keras` file as `keras.saving.load_model` does, and also from any URL that fsspec knows.

    It names the cause when a file is damaged, from a newer kerasrl, or not an agent.

    Args:
        path: A path or a URL.
        custom_objects: Your own classes, by name, unless they are registered with Keras.
        **options: Passed to `keras.saving.load_model`.
    """
    if not str(path).endswith(".keras"):
        raise ValueError(f"Expected a .keras file. Received: {path}. Use `agent.load_weights` for a .weights.h5 file.")
    with files.reading(str(path)) as local:
        read_header(str(local))
        with _blame(path):
            return keras.saving.load_model(local, custom_objects, **options)


def read_header(path: str) -> dict[str, Any]:
    with _opened(path, with_replay=False) as (_, store, _):
        return state.read_header(store)


def load_weights(agent: keras.Model, path: str, training_state: bool) -> None:
    """Checks all that it can first, and undoes its changes if Keras fails all the same."""
    with _opened(path, with_replay=training_state) as (weights_path, store, replay):
        header = state.read_header(store)
        interface = Interface(*map(from_config, header["spaces"]))
        if training_state and header["class_name"] not in (base.__name__ for base in type(agent).__mro__):
            raise ValueError(
                f"{path} holds a {header['class_name']}, and this agent is a {type(agent).__name__}. "
                "Pass `training_state=False` to load the weights alone."
            )
        was_compiled = agent.compiled
        agent._meet(interface, f"the agent in {path}")
        state.require_same_weights(agent, header)
        if training_state:
            if replay is not None:
                replay_file.verify_replay(agent._replay(), replay)
            if was_compiled:
                state.require_same_optimizers(agent, header)
        before = [(variable, variable.numpy()) for variable in agent._all_variables()]
        agent._runtime.loads_weights_only = True
        try:
            keras.saving.load_weights(agent, weights_path)
            if training_state:
                if not was_compiled and header["compile"]:
                    agent.compile_from_config(header["compile"])
                state.restore_state(agent, store, header)
                if replay is not None:
                    replay_file.read_replay(agent._replay(), replay)
            elif agent._state.masked is None:
                agent._state.masked = header["state"]["masked"]
        except BaseException:
            for variable, value in before:
                variable.assign(value)
            raise
        finally:
            agent._runtime.loads_weights_only = False


@contextlib.contextmanager
def _opened(path: str, with_replay: bool) -> Iterator[tuple[str, Mapping[str, Any], h5py.File | None]]:
    """A local `.weights.h5` path, the agent's own variables in it, and the file with the replay if any."""
    if not path.endswith((".keras", ".weights.h5")):
        raise ValueError(f"Expected a file named *.keras or *.weights.h5. Received: {path}.")
    with contextlib.ExitStack() as stack:
        weights = replay = stack.enter_context(files.reading(path))
        with _blame(path):
            if path.endswith(".keras"):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                with zipfile.ZipFile(weights) as archive:
                    weights = replay = Path(archive.extract(_WEIGHTS_MEMBER, folder))
                    if with_replay and (member := f"assets/{_REPLAY_ASSET}") in archive.namelist():
                        replay = Path(archive.extract(member, folder))
            store = stack.enter_context(h5py.File(weights, "r")).get("vars", {})
            holder = stack.enter_context(h5py.File(replay, "r"))
        yield str(weights), store, holder if with_replay and replay_file.GROUP in holder else None


@contextlib.contextmanager
def _blame(path: Any) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        # The system's own errors, such as a full disk, have a number and say enough.
        if getattr(error, "errno", None):
            raise
        raise DamagedFile(f"{path} is truncated, damaged or not a Keras file ({error}). Nothing was loaded.") from error
