"""What an agent puts in a `.keras` or `.weights.h5` file, and takes from one.

The agent's own variables carry the training state. `container` has the files' layout.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from kerasrl.envs.interface import Interface
from kerasrl.envs.spaces import from_config
from kerasrl.saving import container, files, replay_file, state


def save(agent: keras.Model, path: str, overwrite: bool) -> None:
    require_writable(agent, path, overwrite)
    container.write(agent, path, replay_file.writer(agent._replay()))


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
    container.save_asset(folder, replay_file.writer(agent._replay()))


def load_assets(agent: keras.Model, folder: str | None) -> None:
    container.load_asset(agent, folder, functools.partial(replay_file.load_replay, agent._replay()))


def load_own_variables(agent: keras.Model, store: Mapping[str, ArrayLike]) -> None:
    header = state.read_header(store)
    keras.Model.load_own_variables(agent, {key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
    if not agent._runtime.loads_weights_only:
        if agent._runtime.optimizers:
            state.require_same_optimizers(agent, header)
        state.restore_state(agent, store, header)
        container.expect_asset(agent, store, header)


def load_agent(
    path: str | os.PathLike[str], custom_objects: Mapping[str, object] | None = None, **options: object
) -> Any:
    """Opens a `.keras` file as `keras.saving.load_model` does, and also from any URL that fsspec knows.

    It names the cause when a file is damaged, from a newer kerasrl, or not an agent.

    Args:
        path: A path or a URL.
        custom_objects: Your own classes, by name, unless they are registered with Keras.
        **options: Passed to `keras.saving.load_model`.
    """
    if not str(path).endswith(".keras"):
        raise ValueError(f"Expected a .keras file. Received: {path}. Use `agent.load_weights` for a .weights.h5 file.")
    with container.opened(str(path), with_replay=True) as contents:
        agent = contents.load_model(custom_objects, **options)
        if contents.replay is not None:
            replay_file.load_replay(agent._replay(), contents.replay)
        return agent


def read_header(path: str) -> state.Header:
    with container.opened(path, with_replay=False) as contents:
        return contents.header


def load_weights(agent: keras.Model, path: str, training_state: bool) -> None:
    """Checks all that it can first, and undoes its changes if Keras fails all the same."""
    with container.opened(path, with_replay=training_state) as contents:
        header, store, replay = contents.header, contents.store, contents.replay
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
            contents.load_weights(agent)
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
