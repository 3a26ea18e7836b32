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
        moves = list(_moves(staged, target))
        for source, destination in moves:
            if source.is_file():
                with open(source, "rb+") as file:
                    os.fsync(file.fileno())
            if destination.exists():
                _take_place(source, destination)
        for source, destination in moves:
            os.replace(source, destination)


def _moves(staged: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """A folder that exists may hold the user's own files at any depth, so ours go in one by one."""
    if not (staged.is_dir() and target.is_dir()):
        yield staged, target
        return
    for entry in _graph_last(staged.iterdir()):
        yield from _moves(entry, target / entry.name)


def _take_place(new: Path, old: Path) -> None:
    """Gives `new` the permissions of the file that it will replace, as writing in place would keep them."""
    if new.is_dir() or old.is_dir():
        kind = IsADirectoryError if old.is_dir() else NotADirectoryError
        raise kind(f"Cannot write {old}: it is a {'folder' if old.is_dir() else 'file'}. Choose another path.")
    if not os.access(old, os.W_OK):
        raise PermissionError(f"Cannot write {old}: it is read-only. Choose another path, or make this one writable.")
    theirs = old.stat()
    # The owner is root's to give, and a group its members'.
    for owner in (theirs.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, theirs.st_gid)
    # With its access control list. Some file systems have no permissions, and refuse.
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != theirs.st_gid:
            new.chmod(theirs.st_mode & 0o707)


def _upload(staged: Path, url: str) -> None:
    if staged.is_file():
        RemoteFile(url).upload(staged)
        return
    for entry in _graph_last(staged.iterdir()):
        _upload(entry, f"{url}/{entry.name}")


def _graph_last(entries: Iterator[Path]) -> list[Path]:
    """Servers take a SavedModel to be complete when its graph appears."""
    return sorted(entries, key=lambda entry: entry.name == "saved_model.pb")
