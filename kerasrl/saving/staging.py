"""Folders to write in before publishing. Each writer has its own, and clears those of writers that were killed."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

PREFIX, SUFFIX = ".kerasrl-", ".partial"
# Where there are no locks, a writer is taken for dead after this long.
STALE_SECONDS = 24 * 3600
_TURN_SECONDS = 2
_LOCK = ".lock"


@contextlib.contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in the temporary folder. The system frees its lock when the process ends."""
    parent = parent or Path(tempfile.gettempdir())
    _clear_stale(parent)
    with contextlib.ExitStack() as stack:
        while True:
            stage = Path(tempfile.mkdtemp(SUFFIX, PREFIX, parent))
            stack.callback(shutil.rmtree, stage, ignore_errors=True)
            # Until it is locked, another writer may take it for stale.
            with contextlib.suppress(FileNotFoundError):
                held = stack.enter_context(open(stage / _LOCK, "ab"))
                lock(held.fileno(), wait=True)
                if os.path.samestat(os.fstat(held.fileno()), os.stat(stage / _LOCK)):
                    break
        yield stage


@contextlib.contextmanager
def nameless_file() -> Iterator[Path]:
    """A path to a temporary file. On Linux the file is in no folder, so not even a kill leaves it behind."""
    with tempfile.TemporaryFile() as file:
        if (path := Path(f"/proc/self/fd/{file.fileno()}")).exists():
            yield path
            return
    with folder() as stage:
        yield stage / "file"


@contextlib.contextmanager
def turn(parent: Path) -> Iterator[None]:
    """Lets one writer at a time into the block, where the system can lock a folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PermissionError):
            descriptor = os.open(parent, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            # Not for ever: the lock may be the user's own, as under `flock folder command`.
            deadline = time.monotonic() + _TURN_SECONDS
            while time.monotonic() < deadline:
                try:
                    lock(descriptor, wait=False)
                    break
                except BlockingIOError:
                    time.sleep(0.01)
        yield


def _clear_stale(parent: Path) -> None:
    for stage in parent.glob(f"{PREFIX}*{SUFFIX}"):
        # An error means that its writer is alive, or that it is another user's.
        with contextlib.suppress(OSError):
            if not stage.is_symlink():
                with open(stage / _LOCK, "ab") as held:
                    if lock(held.fileno(), wait=False):
                        shutil.rmtree(stage)
                if time.time() - stage.stat().st_mtime > STALE_SECONDS:
                    shutil.rmtree(stage)


def lock(descriptor: int, wait: bool) -> bool:
    """False where there are no locks. Without `wait`, raises BlockingIOError if someone else holds it."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
