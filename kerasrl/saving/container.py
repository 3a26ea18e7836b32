"""Writes and opens `.keras` and `.weights.h5` files: Keras's own formats, with data added.

The data is an agent's replay, or a team's agents. It is never held in memory, and is kept from Keras, which would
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
from typing import NamedTuple

import h5py
import keras

from kerasrl.backend.private_stores import archive_of, group_of
from kerasrl.saving import files, hdf5, staging, state
from kerasrl.saving.errors import DamagedFile
from kerasrl.saving.replay_file import GROUP

# Each takes the parent of the data's group.
WriteData = Callable[[h5py.Group], None]
ReadData = WriteData

_WEIGHTS_MEMBER = "model.weights.h5"
_DATA_ASSET = "replay.h5"
DATA_MEMBER = f"assets/{_DATA_ASSET}"
# The attribute by which a `.weights.h5` file of format 2 says that it holds data. Others say so in their header.
_HAS_DATA = "kerasrl_has_replay"
_MISSING = "should hold a replay, and has none. Use another copy, or `load_weights(path, training_state=False)`."
# Keras loads a model's attributes in the order of their names, so the second comes after all others.
_ALARM, _LAST = "_missing_replay_alarm", "~after_loading"
_ASSET_WRITER = "_asset_writer"


class _Call(NamedTuple):
    """A call of Keras by this module, which then sees to the data itself."""

    include_data: bool | None = False
    weights_only: bool = False
    data: h5py.Group | None = None


_own_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("own_call", default=None)


def write(model: keras.Model, path: str, include_data: bool | None, write_data: WriteData | None) -> None:
    """Replaces the file at `path` whole, or raises and leaves it."""
    with files.writing_large(path) as (staged, scratch):
        with _calling_keras(_Call(include_data)), _InMemory(path) as memory:
            if path.endswith(".keras"):
                keras.saving.save_model(model, memory)
            else:
                keras.saving.save_weights(model, memory)
            staged.write_bytes(memory.getvalue())
        if write_data is None:
            return
        with hdf5.appending(scratch if path.endswith(".keras") else staged) as file:
            write_data(file)
        if path.endswith(".keras"):
            with zipfile.ZipFile(staged, "a", strict_timestamps=False) as archive:
                archive.write(scratch, DATA_MEMBER)


def write_group(model: keras.Model, group: h5py.Group, include_data: bool | None, write_data: WriteData | None) -> None:
    """Fills a group as `write` does a `.weights.h5` file."""
    with _calling_keras(_Call(include_data)), _InMemory(_WEIGHTS_MEMBER) as memory:
        keras.saving.save_weights(model, memory)
        with h5py.File(io.BytesIO(memory.getvalue()), "r") as weights:
            for name in weights:
                weights.copy(name, group)
    if write_data is not None:
        write_data(group)


def read_group(group: h5py.Group, path: str, with_data: bool) -> "File":
    """What `write_group` wrote, in the file at `path`."""
    header = state.read_header(group.get("vars", {}))
    return File(path, header, group["vars"], _data_in(group, header, path) if with_data else None, group, None)


@dataclass
class File:
    """An open file.

    Attributes:
        store: The model's own variables.
        data: The parent of the data's group, if there is one and it was asked for.
    """

    path: str
    header: state.Header
    store: h5py.Group
    data: h5py.Group | None
    _weights: h5py.Group
    _archive: zipfile.ZipFile | None

    def load_weights(self, model: keras.Model) -> None:
        with _InMemory(_WEIGHTS_MEMBER) as memory:
            with blame(self.path), h5py.File(memory, "w") as copy:
                for name in self._weights.keys() - {GROUP}:
                    self._weights.copy(name, copy)
            with _calling_keras(_Call(weights_only=True)):
                keras.saving.load_weights(model, memory)

    def load_model(self, custom_objects: object, **options: object) -> keras.Model:
        """The model of a `.keras` file."""
        assert self._archive is not None
        # On a disk, since Keras 3.13 opens no buffer.
        with staging.folder() as stage, blame(self.path):
            with zipfile.ZipFile(stage / "model.keras", "w") as copy:
                for name in self._archive.namelist():
                    if name != DATA_MEMBER:
                        copy.writestr(name, self._archive.read(name))
            with _calling_keras(_Call()):
                model = keras.saving.load_model(stage / "model.keras", custom_objects, **options)
        with _calling_keras(_Call(data=self.data)):
            model.load_assets(None)
        return model


@contextlib.contextmanager
def opened(path: str, with_data: bool) -> Iterator[File]:
    """Opens a file, and checks that it has the parts that it says it has, and no links."""
    if not path.endswith((".keras", ".weights.h5")):
        raise ValueError(f"Expected a file named *.keras or *.weights.h5. Received: {path}.")
    with contextlib.ExitStack() as stack:
        source, archive, data = stack.enter_context(files.opened(path)), None, None
        with blame(path):
            if path.endswith(".keras"):
                archive = stack.enter_context(zipfile.ZipFile(source))
                _refuse_bomb(archive, path)
            weights = stack.enter_context(
                hdf5.reading(io.BytesIO(archive.read(_WEIGHTS_MEMBER)) if archive else source)
            )
            header = state.read_header(weights.get("vars", {}))
            if with_data:
                has_asset = archive is not None and DATA_MEMBER in archive.namelist() and _may_have_data(header)
                holder = stack.enter_context(_asset(archive, DATA_MEMBER)) if archive and has_asset else weights
                data = _data_in(holder, header, path, expected=has_asset)
        yield File(path, header, weights["vars"], data, weights, archive)


def _may_have_data(header: state.Header) -> bool:
    """If not, an asset of that name is an earlier agent's. Before format 3, a header did not always tell."""
    return bool(header.get("replay_asset")) or header["format_version"] < 3


def _data_in(holder: h5py.Group, header: state.Header, path: str, expected: bool = False) -> h5py.Group | None:
    if GROUP in holder:
        return holder
    if expected or header.get("replay_asset") or holder.attrs.get(_HAS_DATA):
        raise DamagedFile(f"{path} {_MISSING}")
    return None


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


# Behind the hooks that Keras calls. The functions of `keras.saving` reach the data only through these.


def includes_data(store: object) -> bool | None:
    """For the file that Keras is writing. A folder has none, since that is also what Keras uploads to the hub."""
    if (call := _own_call.get()) is not None:
        return call.include_data if _is_root(store) else False
    return False if (group := group_of(store)) is None or _is_in_folder(group) else None


def save_data(model: keras.Model, store: object, write_data: WriteData | None) -> None:
    """Called last in `save_own_variables`. A `.keras` file gets it in `save_asset`, which Keras calls next."""
    if write_data is None or _own_call.get() is not None:
        return
    if archive_of(store) is not None:
        vars(model)[_ASSET_WRITER] = write_data
    elif (group := group_of(store)) is not None:
        write_data(group.parent)


def save_asset(model: keras.Model, folder: str) -> None:
    if (write_data := vars(model).pop(_ASSET_WRITER, None)) is not None:
        with hdf5.appending(Path(folder, _DATA_ASSET)) as file:
            write_data(file)


def is_loading_weights(store: object) -> bool:
    """Whether `File.load_weights` is reading this model's weights, and nothing more."""
    return (call := _own_call.get()) is not None and call.weights_only and _is_root(store)


def is_loading_model(store: object) -> bool:
    """Whether Keras has just made the model from this file, as `load_model` does."""
    group = group_of(store)
    return group is not None and archive_of(store) is None and (group.file.driver == "fileobj" or _is_in_folder(group))


def load_data(model: keras.Model, store: object, header: state.Header, read_data: ReadData) -> None:
    """Called last in `load_own_variables`. Reads the data, or has Keras fail unless `load_asset` then finds it."""
    if _own_call.get() is not None or (group := group_of(store)) is None:
        return
    archive, member = archive_of(store), f"assets{group.parent.name.rstrip('/')}/{_DATA_ASSET}"
    if GROUP in group.parent:
        hdf5.refuse_links(group.file)
        read_data(group.parent)
    elif archive is not None and member in archive.namelist():
        # Keras's `load_weights` never loads assets.
        with blame("This file"), _asset(archive, member) as file:
            read_data(file)
    elif header.get("replay_asset") or group.parent.attrs.get(_HAS_DATA):
        # Keras does not call `load_assets` for a file with no assets. It does load the model's attributes next.
        vars(model)[_ALARM] = _Hook(model, _ALARM, _report_missing_replay)


def load_asset(model: keras.Model, folder: str | None, read_data: ReadData) -> None:
    if (call := _own_call.get()) is not None and call.data is not None:
        read_data(call.data)
    elif folder and Path(folder, _DATA_ASSET).exists():
        vars(model).pop(_ALARM, None)
        with blame("This file"), hdf5.reading(Path(folder, _DATA_ASSET)) as file:
            read_data(file)


def after_loading(model: keras.Model, action: Callable[[], None]) -> None:
    """Called in `load_own_variables`. Runs `action` once Keras has loaded the model's layers too."""
    vars(model)[_LAST] = _Hook(model, _LAST, action)


def _is_root(store: object) -> bool:
    """Whether the store is that of the file's model, and not of an agent among its layers."""
    return (group := group_of(store)) is not None and group.name == "/vars"


def _is_in_folder(group: h5py.Group) -> bool:
    """Whether this is the weights file of a model that Keras saves with `zipped=False`."""
    path = Path(group.file.filename)
    return path.name == _WEIGHTS_MEMBER and all(path.with_name(n).exists() for n in ("config.json", "metadata.json"))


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
def _calling_keras(call: _Call) -> Iterator[None]:
    token = _own_call.set(call)
    try:
        yield
    finally:
        _own_call.reset(token)


@contextlib.contextmanager
def _asset(archive: zipfile.ZipFile, name: str) -> Iterator[h5py.File]:
    """Copied to a file with no name, which not even a kill leaves behind."""
    with tempfile.TemporaryFile() as copy:
        with archive.open(name) as member:
            shutil.copyfileobj(member, copy)
        copy.flush()
        with hdf5.reading(copy) as file:
            yield file


def _refuse_bomb(archive: zipfile.ZipFile, path: str) -> None:
    """Keras's own limits, which it cannot apply to members that we unpack."""
    if sum(info.file_size for info in archive.infolist() if info.file_size > 100 * info.compress_size) > 1 << 26:
        raise ValueError(f"Not allowed: {path} unpacks to over 100 times its size. Load it as kerasrl saved it.")
