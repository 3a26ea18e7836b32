"""HDF5 files that survive a full disk, and that cannot make us read other files."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import h5py


@contextlib.contextmanager
def appending(path: Path) -> Iterator[h5py.File]:
    """Opens or creates a file. A failed write raises its OSError once the file is closed."""
    path.touch()
    with _DeferringFile(path, "r+") as raw:
        try:
            with h5py.File(raw, "r+" if path.stat().st_size else "w") as file:
                yield file
        finally:
            if raw.error is not None:
                raise raw.error


@contextlib.contextmanager
def reading(source: Path | IO[bytes]) -> Iterator[h5py.File]:
    with h5py.File(source, "r") as file:
        refuse_links(file)
        yield file


def refuse_links(file: h5py.File) -> None:
    """Those that Keras refuses, wherever they are."""
    names: list[str] = []
    try:
        file.visit_links(names.append)
    except RuntimeError as error:
        # h5py raises OSError for other damage.
        raise OSError(str(error)) from error
    for name in names:
        if link := _link_kind(file, name):
            raise ValueError(
                f'Not allowed: "{name}" in this file is {link}, which could read other files. '
                "Load a file as kerasrl saved it."
            )


def _link_kind(file: h5py.File, name: str) -> str | None:
    if not isinstance(link := file.get(name, getlink=True), h5py.HardLink):
        return f"a link ({type(link).__name__})"
    if isinstance(item := file[name], h5py.Dataset) and (item.external or item.is_virtual):
        return "an external dataset" if item.external else "a virtual dataset"
    return None


class _DeferringFile(io.FileIO):
    """Keeps errors from HDF5, which cannot close a file after a failed write, and later crashes on it."""

    error: BaseException | None = None

    def write(self, data: bytes) -> int:  # type: ignore[override]
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except BaseException as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0
