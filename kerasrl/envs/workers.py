"""Actors in worker processes on this machine.

A worker is a fresh interpreter, never a fork, which would hang under TensorFlow. It does not import the
user's script, so that needs no `__main__` guard: environments arrive by cloudpickle.
"""

import contextlib
import multiprocessing.connection
import os
import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from kerasrl.envs.actors import Actor, ActorFailed, Server
from kerasrl.envs.interface import Frame, Interface

_ENTRY = Path(__file__).with_name("worker_entry.py")
_CLOSING_SECONDS = 5


class Worker(Actor):
    def __init__(self) -> None:
        key = secrets.token_bytes(32)
        with socket.create_server(("127.0.0.1", 0)) as server:
            # -P keeps this folder, whose `spaces` and `pool` would shadow the user's modules, off the path.
            self._process = subprocess.Popen([sys.executable, "-P", _ENTRY], stdin=subprocess.PIPE, bufsize=0)
            assert self._process.stdin is not None
            try:
                self._process.stdin.write(pickle.dumps((server.getsockname(), key, sys.path)))
                self.connection = self._accept(server, key)
            except BaseException:
                self._kill()
                raise

    def request(self, method: str, *arguments: Any) -> None:
        try:
            message = (pickle if method == "step" else cloudpickle).dumps((method, *arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The `env` function cannot be sent to a worker: {error}. Let it open files and connections "
                "itself, in place of using ones made outside it."
            ) from error
        with contextlib.suppress(OSError):
            self.connection.send_bytes(message)

    def result(self) -> tuple[str, Any]:
        try:
            # A process that the environment started may keep the socket open after the worker is gone.
            while not self.connection.poll(1.0):
                if self._process.poll() is not None:
                    raise EOFError
            return self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
            raise ActorFailed(f"Its process ended with exit code {self._process.returncode}.") from None

    def share(self, interface: Interface, rows: int) -> Frame | None:
        if not any(leaf.is_image for leaf in interface.leaves):
            return None
        layout = [(array.shape, array.dtype) for array in interface.zeros((rows,), interface.actions.discrete)]
        # The files go as soon as both sides have mapped them, so not even a kill leaves one behind.
        place = "/dev/shm" if os.path.isdir("/dev/shm") else None
        with tempfile.TemporaryDirectory(dir=place, ignore_cleanup_errors=True) as folder:
            frame = _map(folder, layout, "w+")
            self.request("share", folder, layout)
            self.result()
        return frame

    def stop(self, gently: bool) -> None:
        self.connection.close()
        if gently:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
        self._kill()

    @staticmethod
    def wait(actors: Sequence[Any], timeout: float) -> list[Any]:
        ready = multiprocessing.connection.wait([actor.connection for actor in actors], timeout)
        return [actor for actor in actors if actor.connection in ready]

    def _accept(self, server: socket.socket, key: bytes) -> Any:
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
        raise ActorFailed(f"A worker ended with exit code {self._process.returncode} as it started.")

    def _kill(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()


class _WorkerServer(Server):
    def receive(self, message: bytes) -> tuple[str, Any]:
        # Through `handle`, so that an environment that fails to unpickle reports its traceback too.
        outcome, request = self.handle("decode", message)
        return self.handle(*request) if outcome == "done" else (outcome, request)

    def decode(self, message: bytes) -> Any:
        return pickle.loads(message)

    def share(self, folder: str, layout: list[Any]) -> None:
        self.shared = _map(folder, layout, "r+")


def serve(connection: Any) -> None:
    """A worker's main loop, which ends when the learner closes the connection."""
    server = _WorkerServer()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = server.receive(connection.recv_bytes())
            try:
                message = cloudpickle.dumps(reply)
            except (TypeError, pickle.PicklingError) as error:
                message = pickle.dumps(("failed", f"An info cannot be sent from the worker: {error}"))
            connection.send_bytes(message)
    server.close()


def _map(folder: str, layout: list[Any], mode: Any) -> Frame:
    return [
        np.asarray(np.memmap(Path(folder, str(i)), dtype, mode, shape=shape)) for i, (shape, dtype) in enumerate(layout)
    ]
