"""Workers as processes on this machine.

A worker is a fresh interpreter, never a fork, which would hang under TensorFlow. It does not import the
user's script, so that needs no `__main__` guard: environments arrive by cloudpickle.
"""

import contextlib
import math
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from kerasrl.envs.host import Answer, encode
from kerasrl.envs.worker_group import WorkerFailed, WorkerHandle
from kerasrl.envs.worker_loop import ArrayLayout, map_frame
from kerasrl.spaces.spec import Spec

_ENTRY = Path(__file__).with_name("worker_entry.py")
# How long a worker has to close its environments: when it was idle, and when it had to be interrupted.
_CLOSING_SECONDS, _INTERRUPTED_SECONDS = 5, 2


class Worker(WorkerHandle):
    def __init__(self, environ: Mapping[str, str] | None = None) -> None:
        key = secrets.token_bytes(32)
        with socket.create_server(("127.0.0.1", 0)) as server:
            # -P keeps this folder, whose `spaces` and `pool` would shadow the user's modules, off the path.
            self._process = subprocess.Popen(
                [sys.executable, "-P", _ENTRY], stdin=subprocess.PIPE, bufsize=0, env=environ
            )
            assert self._process.stdin is not None
            try:
                with self._process.stdin as pipe:
                    pipe.write(pickle.dumps((server.getsockname(), key, os.getpid(), sys.path)))
                self.connection = self._accept(server, key)
            except BaseException:
                self._kill()
                raise

    def request(self, method: str, *arguments: object) -> None:
        message = encode(method, *arguments)
        with contextlib.suppress(OSError):
            self.connection.send_bytes(message)

    def result(self, timeout: float) -> Answer | None:
        deadline = time.monotonic() + timeout
        try:
            # A process that the environment started may keep the socket open after the worker is gone.
            while not self.connection.poll(min(timeout, 1.0)):
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    return None
            return self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
            raise WorkerFailed(f"Its process ended with exit code {self._process.returncode}.") from None

    def share(self, spec: Spec, rows: int) -> list[np.ndarray] | None:
        if spec.sets or not any(leaf.is_image for leaf in spec.leaves):
            return None
        arrays = spec.zeros((rows,), spec.actions.mask_width > 0).arrays
        layout = [ArrayLayout(array.shape, array.dtype) for array in arrays]
        # The files go as soon as both sides have mapped them, so not even a kill leaves one behind.
        place = "/dev/shm" if os.path.isdir("/dev/shm") else None
        with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as folder:
            frame = map_frame(folder, layout, "w+")
            self.request("share", folder, layout)
            self.result(math.inf)
        return frame

    def stop(self, gently: bool) -> None:
        self.connection.close()
        if not gently:
            self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS if gently else _INTERRUPTED_SECONDS)
        self._kill()

    @classmethod
    def wait(cls, workers: Sequence[Self], timeout: float) -> list[Self]:
        ready = multiprocessing.connection.wait([worker.connection for worker in workers], timeout)
        return [worker for worker in workers if worker.connection in ready]

    def _accept(self, server: socket.socket, key: bytes) -> multiprocessing.connection.Connection:
        server.settimeout(0.5)
        while self._process.poll() is None:
            with contextlib.suppress(TimeoutError):
                client, _ = server.accept()
                client.setblocking(True)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = multiprocessing.connection.Connection(client.detach())
                # Nothing is unpickled from a peer that does not know the key.
                multiprocessing.connection.deliver_challenge(connection, key)
                return connection
        raise WorkerFailed(f"A worker ended with exit code {self._process.returncode} as it started.")

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
