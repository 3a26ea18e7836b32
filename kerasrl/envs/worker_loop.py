"""What a worker process does: it answers requests, and closes its environments however the run ends."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from kerasrl.envs.host import EnvHost

_POLL_SECONDS = 0.2
# With the learner gone: how long a step has to give way, and how long the environments have to close.
_UNWIND_SECONDS, _CLOSING_SECONDS = 1.0, 10.0


class ArrayLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def map_frame(folder: str, layout: list[ArrayLayout], mode: Literal["w+", "r+"]) -> list[np.ndarray]:
    return [
        np.asarray(np.memmap(Path(folder, str(i)), dtype, mode, shape=shape)) for i, (shape, dtype) in enumerate(layout)
    ]


class _Terminated(BaseException):
    """Unwinds whatever the worker was doing."""


class WorkerLoop(EnvHost):
    def __init__(self, learner: int, parent: int) -> None:
        super().__init__()
        self._learner, self._parent = learner, parent
        # Taken, for good, by whichever thread closes the environments.
        self._closing = threading.Lock()

    def share(self, folder: str, layout: list[ArrayLayout]) -> None:
        self.shared = map_frame(folder, layout, "r+")

    def run_function(self, function: Callable[..., object], *arguments: object) -> object:
        """For `search`, whose workers train whole agents."""
        return function(*arguments)

    def run(self, connection: Connection) -> None:
        """Ends when the learner closes the connection or dies, or on SIGTERM."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if sys.platform != "win32":
            # A process that an environment forks is no worker.
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        threading.Thread(target=self._end_with_learner, daemon=True).start()
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    connection.send_bytes(self.answer(connection.recv_bytes()))
            self._close_once()
        except _Terminated:
            self._close_once()
            sys.exit(128 + signal.SIGTERM)

    def _on_sigterm(self, *_: object) -> None:
        if not self._closing.locked():
            raise _Terminated

    def _close_once(self) -> None:
        if self._closing.acquire(blocking=False):
            self.close()

    def _close_and_exit(self) -> None:
        if self._closing.acquire(blocking=False):
            self.close()
            os._exit(1)

    def _end_with_learner(self) -> None:
        """A worker in the middle of a step does not see its connection close."""
        self._wait_for_learner()
        if sys.platform == "win32":
            _thread.interrupt_main(signal.SIGTERM)
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_UNWIND_SECONDS)
        # A step that is stuck in native code never sees the signal either.
        threading.Thread(target=self._close_and_exit).start()
        time.sleep(_CLOSING_SECONDS)
        os._exit(1)

    def _wait_for_learner(self) -> None:
        # Not by reading a pipe: on Windows, a thread that blocks on stdin hangs the import of NumPy.
        if sys.platform == "win32":
            import _winapi

            with contextlib.suppress(OSError):
                handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, self._learner)
                _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        else:
            while os.getppid() == self._parent:
                time.sleep(_POLL_SECONDS)
