"""Writes that either happen whole or leave the old file, on a disk or at a URL."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kerasrl.saving import staging
from kerasrl.saving.remote import RemoteFile, without_caches


def is_url(path: object) -> bool:
    return "://" in str(path)


def exists(path: str) -> bool:
    """Raises where it cannot tell, since a wrong False would start a run afresh and overwrite its backup."""
    if (local := _on_disk(path)) is None:
        return RemoteFile(path).kind() is not None
    try:
        local.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def remove(path: str) -> None:
    if (local := _on_disk(path)) is None:
        RemoteFile(path).remove()
    else:
        local.unlink(missing_ok=True)


def require_usable(path: str) -> None:
    """Raises now what writing a file at `path` would raise later. Its folders need not exist yet."""
    try:
        if (local := _on_disk(path)) is None:
            remote = RemoteFile(path)
            if remote.kind() == "directory":
                raise IsADirectoryError("it is a folder")
            remote.try_writing()
            return
        target = Path(os.path.realpath(local))
        if target.is_dir():
            raise IsADirectoryError("it is a folder")
        nearest = next(parent for parent in target.parents if parent.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is a file, where a folder should be")
        with staging.folder(nearest) as stage:
            (stage / target.name).write_bytes(b"\n")
    except (OSError, ValueError) as error:
        error.add_note(f"Cannot write {path}. Choose another path, or make this one writable.")
        if len(error.args) == 1:
            error.args = (f"Cannot write {path}: {error}.",)
        raise


@contextlib.contextmanager
def reading(path: str) -> Iterator[Path]:
    """The file at `path`, or a local copy of it under the same name."""
    _require_file(path)
    if (local := _on_disk(path)) is not None:
        yield local
        return
    with staging.folder() as stage:
        RemoteFile(path).download(stage / _name(path))
        yield stage / _name(path)


@contextlib.contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """The file at `path`, open for reading. It stays the same file if a writer replaces it meanwhile."""
    _require_file(path)
    with contextlib.ExitStack() as stack:
        if (local := _on_disk(path)) is None:
            local = stack.enter_context(staging.nameless_file())
            RemoteFile(path).download(local)
        yield stack.enter_context(open(local, "rb"))


@contextlib.contextmanager
def writing(path: str, make_parents: bool = False) -> Iterator[Path]:
    """A place to write a file or a folder. It becomes `path` if the block ends without an error."""
    if (local := _on_disk(path)) is None:
        with staging.folder() as stage:
            yield stage / _name(path)
            _upload(stage / _name(path), path.rstrip("/"))
        return
    target = Path(os.path.realpath(local))
    if make_parents or is_url(path):
        target.parent.mkdir(parents=True, exist_ok=True)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
    # Where kerasrl 0.1 staged its writes.
    shutil.rmtree(target.with_name(f".{target.name}.partial"), ignore_errors=True)
    with staging.folder(target.parent) as stage:
        staged = stage / local.absolute().name
        yield staged
        _commit(staged, target)


@contextlib.contextmanager
def writing_large(path: str) -> Iterator[tuple[Path, Path]]:
    """As `writing`, for one file that a kill must not leave in the temporary folder. Also gives a scratch file."""
    if _on_disk(path) is not None:
        with writing(path) as staged:
            yield staged, staged.with_name("scratch")
        return
    remote = RemoteFile(path)
    with staging.nameless_file() as staged:
        with staging.nameless_file() as scratch:
            yield staged, scratch
        remote.upload(staged)


def _on_disk(path: str) -> Path | None:
    """The local path that `path` names, or None if it is remote."""
    if not is_url(path):
        return Path(path)
    scheme, rest = without_caches(path).split("://", 1)
    return Path(rest).expanduser() if scheme in ("file", "local") else None


def _name(url: str) -> str:
    return url.rstrip("/").rsplit("/", 1)[1]


def _require_file(path: str) -> None:
    if not exists(path):
        raise FileNotFoundError(f"There is no file at {path}.")


def _commit(staged: Path, target: Path) -> None:
    # A folder takes several steps, and two writers' steps must not mix.
    with staging.turn(target.parent):
        if staged.is_file():
            with open(staged, "rb+") as file:
                os.fsync(file.fileno())
        if not (staged.is_dir() and target.is_dir()):
            os.replace(staged, target)
            return
        # The folder may hold the user's own files, so only ours are replaced.
        for entry in _graph_last(staged.iterdir()):
            if entry.is_dir() and (target / entry.name).exists():
                (target / entry.name).rename(staged.with_name(f"{staged.name}.old.{entry.name}"))
            os.replace(entry, target / entry.name)


def _upload(staged: Path, url: str) -> None:
    if staged.is_file():
        RemoteFile(url).upload(staged)
        return
    for entry in _graph_last(staged.iterdir()):
        _upload(entry, f"{url}/{entry.name}")


def _graph_last(entries: Iterator[Path]) -> list[Path]:
    """Servers take a SavedModel to be complete when its graph appears."""
    return sorted(entries, key=lambda entry: entry.name == "saved_model.pb")
