"""A file at a URL, through fsspec."""

import contextlib
import errno
import glob
import posixpath
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kerasrl import _checks
from kerasrl.saving import staging

T = TypeVar("T")

# These have no folders, and show an object only once all of it has arrived.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "hf", "http", "https"}
# A cache would answer with an older checkpoint, and keep a copy of the replay.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
_STAGED = re.compile(rf"{re.escape(staging.PREFIX)}(\d+)-\w+{re.escape(staging.SUFFIX)}")
_PAUSES = (0.2, 1.0, 2.0)


def without_caches(url: str) -> str:
    return _CACHES.sub("", url)


class RemoteFile:
    """Each method tries again briefly after an error that may pass, such as a timeout, and then raises it."""

    def __init__(self, url: str) -> None:
        fsspec = _checks.require("fsspec", "remote", "Saving to a URL")
        self._system, path = fsspec.core.url_to_fs(without_caches(url))
        self._path: str = path.rstrip("/")
        protocols = self._system.protocol
        self._is_object = bool(_OBJECT_STORES & ({protocols} if isinstance(protocols, str) else set(protocols)))
        # fsspec's own `mv` reads brackets as a pattern, as its `rm` does. A wrapper may hand over to that.
        self._moves_by_pattern = type(self._system).mv is fsspec.AbstractFileSystem.mv or hasattr(self._system, "fs")

    def kind(self) -> str | None:
        """Either "file" or "directory", or None if nothing is there."""
        return _retried(lambda: self._kind(self._path))

    def download(self, local: Path) -> None:
        _retried(lambda: self._system.get_file(self._path, str(local)))

    def upload(self, local: Path) -> None:
        if self._is_object:
            _retried(lambda: self._system.put_file(str(local), self._path))
        else:
            _retried(lambda: self._upload_and_rename(local))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            _retried(lambda: self._system.rm_file(self._path))

    def try_writing(self) -> None:
        """Writes a small file beside this one, and removes it."""
        with staging.nameless_file() as local:
            local.write_bytes(b"\n")
            staged = _retried(self._stage)
            _retried(lambda: self._system.put_file(str(local), staged))
            self._discard(staged)

    def _kind(self, path: str) -> str | None:
        # Not `exists`, which turns every error into False.
        self._system.invalidate_cache()
        try:
            return str(self._system.info(path)["type"])
        except FileNotFoundError as error:
            # Some file systems report a lost connection as a missing file.
            cause = error.__cause__ or error.__context__
            if isinstance(cause, TimeoutError | ConnectionError):
                raise cause from None
            return None

    def _upload_and_rename(self, local: Path) -> None:
        staged = self._stage()
        try:
            self._system.put_file(str(local), staged)
            if not self._rename(staged, self._path):
                aside = staged + ".old"
                self._move(self._path, aside)
                try:
                    self._move(staged, self._path)
                except BaseException:
                    self._move(aside, self._path)
                    raise
                self._discard(aside)
        except NotImplementedError:
            self._system.put_file(str(local), self._path)
        finally:
            self._discard(staged)

    def _rename(self, source: str, target: str) -> bool:
        """False if the file system will not rename over a file, as SMB and HDFS will not."""
        try:
            self._move(source, target)
        except OSError as error:
            if isinstance(error, FileExistsError) or error.errno == errno.EEXIST:
                return False
            raise
        return _retried(lambda: self._kind(source)) is None

    def _move(self, source: str, target: str) -> None:
        if not (self._moves_by_pattern and glob.has_magic(source + target)):
            self._system.mv(source, target)
            return
        self._system.cp_file(source, target)
        self._system.rm_file(source)

    def _stage(self) -> str:
        """A path of this writer's own, in the file's folder. There are no locks here, so its name holds its age."""
        parent, now = posixpath.dirname(self._path), int(time.time())
        if not self._is_object:
            if parent and self._kind(parent) is None:
                self._system.makedirs(parent, exist_ok=True)
            with contextlib.suppress(OSError, NotImplementedError):
                for path in self._system.ls(parent, detail=False):
                    match = _STAGED.fullmatch(posixpath.basename(path))
                    if match and now - int(match[1]) > staging.STALE_SECONDS:
                        self._discard(path)
        return posixpath.join(parent, f"{staging.PREFIX}{now}-{uuid.uuid4().hex}{staging.SUFFIX}")

    def _discard(self, path: str) -> None:
        with contextlib.suppress(OSError, NotImplementedError):
            self._system.rm_file(path)


def _retried(action: Callable[[], T]) -> T:
    for pause in _PAUSES:
        try:
            return action()
        except (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, ValueError):
            raise
        # Each file system's client has errors of its own.
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG, errno.EROFS):
                raise
            time.sleep(pause)
    return action()
