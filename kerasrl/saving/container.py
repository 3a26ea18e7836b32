"""Writes and opens `.keras` and `.weights.h5` files: Keras's own formats, with a replay added.

Keras's part is small, and may be copied. The replay is never held in memory, and is kept from Keras, which would
copy it to the temporary folder. It is a group of a `.weights.h5` file, and an asset of a `.keras` file.
"""

import contextlib
import contextvars
import io
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import h5py
import keras

from kerasrl.backend import private
from kerasrl.saving import files, hdf5, staging, state
from kerasrl.saving.errors import DamagedFile
from kerasrl.saving.replay_file import GROUP

WriteReplay = Callable[[h5py.File], None]

_WEIGHTS_MEMBER = "model.weights.h5"
_REPLAY_ASSET = "replay.h5"
_REPLAY_MEMBER = f"assets/{_REPLAY_ASSET}"
# The attribute by which a `.weights.h5` file says that it holds a replay. A `.keras` file says so in its header.
_HAS_REPLAY = "kerasrl_has_replay"
_MISSING = "should hold a replay, and has none. Use another copy, or `load_weights(path, training_state=False)`."
# Keras loads a model's attributes in the order of their names, so the second comes after all others.
_ALARM, _LAST = "_missing_replay_alarm", "~after_loading"

# True while this module calls Keras, and so sees to the replay itself.
_calling_keras = contextvars.ContextVar("calling_keras", default=False)
_open_asset: contextvars.ContextVar[h5py.File | None] = contextvars.ContextVar("open_asset", default=None)


def write(model: keras.Model, path: str, write_replay: WriteReplay | None) -> None:
    """Replaces the file at `path` whole, or raises and leaves it."""
    with files.writing_large(path) as (staged, scratch):
        with _without_replay(), _InMemory(path) as memory:
            if path.endswith(".keras"):
                keras.saving.save_model(model, memory)
            else:
                keras.saving.save_weights(model, memory)
            staged.write_bytes(memory.getvalue())
        if write_replay is None:
            return
        if path.endswith(".keras"):
            with hdf5.appending(scratch) as file:
                write_replay(file)
            with zipfile.ZipFile(staged, "a", strict_timestamps=False) as archive:
                archive.write(scratch, _REPLAY_MEMBER)
        else:
            with hdf5.appending(staged) as file:
                file.attrs[_HAS_REPLAY] = True
                write_replay(file)


def write_group(model: keras.Model, group: h5py.Group, write_replay: WriteReplay | None) -> None:
    """Fills a group as `write` does a `.weights.h5` file."""
    with _without_replay(), _InMemory(_WEIGHTS_MEMBER) as memory:
        keras.saving.save_weights(model, memory)
        with h5py.File(io.BytesIO(memory.getvalue()), "r") as weights:
            for name in weights:
                weights.copy(name, group)
    if write_replay is not None:
        group.attrs[_HAS_REPLAY] = True
        write_replay(group)


def read_group(group: h5py.Group, path: str, with_replay: bool) -> "Contents":
    """What `write_group` wrote, in the file at `path`."""
    if with_replay and group.attrs.get(_HAS_REPLAY) and GROUP not in group:
        raise DamagedFile(f"{path} {_MISSING}")
    replay = group if with_replay and GROUP in group else None
    return Contents(path, state.read_header(group.get("vars", {})), group["vars"], replay, group, None)


@dataclass
class Contents:
    """An open file.

    Attributes:
        store: The agent's own variables.
        replay: The file that has the replay's group, if there is one and it was asked for.
    """

    path: str
    header: state.Header
    store: h5py.Group
    replay: h5py.File | None
    _weights: h5py.File
    _archive: zipfile.ZipFile | None

    def load_weights(self, model: keras.Model) -> None:
        with _InMemory(_WEIGHTS_MEMBER) as memory:
            with blame(self.path), h5py.File(memory, "w") as copy:
                for name in self._weights.keys() - {GROUP}:
                    self._weights.copy(name, copy)
            with _without_replay():
                keras.saving.load_weights(model, memory)

    def load_model(self, custom_objects: object, **options: object) -> keras.Model:
        """The model of a `.keras` file, without its replay."""
        assert self._archive is not None
        # On a disk, since Keras 3.13 opens no buffer.
        with staging.folder() as stage, blame(self.path):
            with zipfile.ZipFile(stage / "model.keras", "w") as copy:
                for name in self._archive.namelist():
                    if name != _REPLAY_MEMBER:
                        copy.writestr(name, self._archive.read(name))
            with _without_replay():
                return keras.saving.load_model(stage / "model.keras", custom_objects, **options)


@contextlib.contextmanager
def opened(path: str, with_replay: bool) -> Iterator[Contents]:
    """Opens a file, and checks that it has the parts that it says it has, and no links."""
    if not path.endswith((".keras", ".weights.h5")):
        raise ValueError(f"Expected a file named *.keras or *.weights.h5. Received: {path}.")
    with contextlib.ExitStack() as stack:
        source, archive = stack.enter_context(files.opened(path)), None
        with blame(path):
            if path.endswith(".keras"):
                archive = stack.enter_context(zipfile.ZipFile(source))
                _refuse_bomb(archive, path)
            weights = holder = stack.enter_context(
                hdf5.reading(io.BytesIO(archive.read(_WEIGHTS_MEMBER)) if archive else source)
            )
            header = state.read_header(weights.get("vars", {}))
            expected = header.get("replay_asset") if archive else weights.attrs.get(_HAS_REPLAY)
            if archive and with_replay and _REPLAY_MEMBER in archive.namelist():
                holder, expected = stack.enter_context(hdf5.reading(_extract(archive, stack))), True
            if with_replay and expected and GROUP not in holder:
                raise DamagedFile(f"{path} {_MISSING}")
        replay = holder if with_replay and GROUP in holder else None
        yield Contents(path, header, weights["vars"], replay, weights, archive)


@contextlib.contextmanager
def blame(path: str) -> Iterator[None]:
    """Turns the errors of reading a broken file into one that says so."""
    try:
        yield
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        # The system's own errors, such as a full disk, have a number and say enough.
        if isinstance(error, DamagedFile) or getattr(error, "errno", None):
            raise
        raise DamagedFile(f"{path} is truncated, damaged or not a Keras file ({error}). Nothing was loaded.") from error


# For `keras.saving.save_model` and `load_model` called directly, which reach the replay through a model's hooks.


def save_asset(folder: str, write_replay: WriteReplay | None) -> None:
    if write_replay is not None and not _calling_keras.get():
        Path(folder, _REPLAY_ASSET).unlink(missing_ok=True)
        with hdf5.appending(Path(folder, _REPLAY_ASSET)) as file:
            write_replay(file)


def expect_asset(model: keras.Model, store: object, header: state.Header) -> None:
    """Called in `load_own_variables`. Makes `load_model` fail unless `load_asset` then finds the replay.

    Keras does not call `load_assets` for a file with no assets. It does load the model's attributes next.
    """
    # Keras's `load_weights` reads straight from the archive, and never loads assets.
    if header.get("replay_asset") and not _calling_keras.get() and not private.is_in_archive(store):
        vars(model)[_ALARM] = _Hook(model, _ALARM, _report_missing_replay)


@contextlib.contextmanager
def as_assets(contents: Contents) -> Iterator[None]:
    """Meanwhile `load_asset` reads from this open file, and needs no folder."""
    token = _open_asset.set(contents.replay)
    try:
        yield
    finally:
        _open_asset.reset(token)


def after_loading(model: keras.Model, action: Callable[[], None]) -> None:
    """Called in `load_own_variables`. Runs `action` once Keras has loaded the model's layers too."""
    vars(model)[_LAST] = _Hook(model, _LAST, action)


def load_asset(model: keras.Model, folder: str | None, read_replay: Callable[[h5py.File], None]) -> None:
    if (asset := _open_asset.get()) is not None:
        read_replay(asset)
    elif folder and Path(folder, _REPLAY_ASSET).exists():
        vars(model).pop(_ALARM, None)
        with blame("This file"), hdf5.reading(Path(folder, _REPLAY_ASSET)) as file:
            read_replay(file)


class _Hook(keras.Layer):
    """An attribute of a model that, when Keras comes to load it, removes itself and runs an action."""

    def __init__(self, model: keras.Model, attribute: str, action: Callable[[], None]) -> None:
        super().__init__(name="replay")
        self.detach, self.action = lambda: vars(model).pop(attribute), action

    def load_own_variables(self, store: object) -> None:
        self.detach()
        self.action()


def _report_missing_replay() -> None:
    raise DamagedFile(f"This file {_MISSING}")


class _InMemory(io.BytesIO):
    """Keras takes a buffer in place of a path, but reads the format from its `str`."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._label = "model.keras" if path.endswith(".keras") else _WEIGHTS_MEMBER

    def __str__(self) -> str:
        return self._label


@contextlib.contextmanager
def _without_replay() -> Iterator[None]:
    token = _calling_keras.set(True)
    try:
        yield
    finally:
        _calling_keras.reset(token)


def _extract(archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> IO[bytes]:
    """The replay, in a file with no name, which not even a kill leaves behind."""
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with archive.open(_REPLAY_MEMBER) as member:
        shutil.copyfileobj(member, copy)
    copy.flush()
    return copy


def _refuse_bomb(archive: zipfile.ZipFile, path: str) -> None:
    """Keras's own limits, which it cannot apply to members that we unpack."""
    if sum(info.file_size for info in archive.infolist() if info.file_size > 100 * info.compress_size) > 1 << 26:
        raise ValueError(f"Not allowed: {path} unpacks to over 100 times its size. Load it as kerasrl saved it.")
