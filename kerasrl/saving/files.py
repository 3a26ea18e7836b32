"""Writes that either happen whole or leave the old file, on a disk or at a URL."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kerasrl import _checks


def is_url(path: Any) -> bool:
    return "://" in str(path)


def file_system(url: str) -> Any:
    return _checks.require("fsspec", "remote", "Saving to a URL").core.url_to_fs(url)[0]


def exists(path: str) -> bool:
    if not is_url(path):
        return os.path.exists(path)
    system = file_system(path)
    system.invalidate_cache()
    return bool(system.exists(path))


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    """The file at `path`, or a local copy of it."""
    if not exists(path):
        raise FileNotFoundError(f"There is no file at {path}.")
    if not is_url(path):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, path.rsplit("/", 1)[1])
        file_system(path).get_file(path, str(local))
        yield local


@contextlib.contextmanager
def writing(path: str, make_parents: bool = False) -> Iterator[Path]:
    """A place to write a file or a folder. It becomes `path` if the block ends without an error."""
    if is_url(path):
        system = file_system(path)
        with tempfile.TemporaryDirectory() as folder:
            staged = Path(folder, path.rstrip("/").rsplit("/", 1)[1])
            yield staged
            _upload(system, staged, path.rstrip("/"))
        return
    target = Path(os.path.realpath(path))
    if make_parents:
        target.parent.mkdir(parents=True, exist_ok=True)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    # A fixed name, so that the next write clears away what a killed one left.
    stage = target.with_name(f".{target.name}.partial")
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    try:
        staged = stage / Path(path).absolute().name
        yield staged
        _commit(staged, target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _commit(staged: Path, target: Path) -> None:
    if staged.is_dir() and target.is_dir():
        # The folder may hold the user's own files, so only ours are replaced.
        for entry in _graph_last(staged.iterdir()):
            if entry.is_dir() and (target / entry.name).exists():
                (target / entry.name).rename(staged.with_name(f"{staged.name}.old.{entry.name}"))
            os.replace(entry, target / entry.name)
        return
    if staged.is_file():
        with open(staged, "rb+") as file:
            os.fsync(file.fileno())
    os.replace(staged, target)


def _upload(system: Any, staged: Path, url: str) -> None:
    # An object store shows an object only once all of it has arrived.
    if staged.is_file():
        system.put_file(str(staged), url)
        return
    for entry in _graph_last(staged.iterdir()):
        _upload(system, entry, f"{url}/{entry.name}")


def _graph_last(entries: Iterator[Path]) -> list[Path]:
    """Servers take a SavedModel to be complete when its graph appears."""
    return sorted(entries, key=lambda entry: entry.name == "saved_model.pb")
