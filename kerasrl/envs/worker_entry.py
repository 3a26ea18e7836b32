"""The script that a worker process runs. It reaches `kerasrl.envs` without `import kerasrl`, which loads Keras."""

import importlib.util
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any


def defer_package() -> None:
    """Stands in for `kerasrl` until an environment asks for one of its names."""
    folder = Path(__file__).parent.parent
    spec = importlib.util.spec_from_file_location("kerasrl", folder / "__init__.py")
    assert spec is not None
    package = sys.modules["kerasrl"] = importlib.util.module_from_spec(spec)

    def load(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        del package.__getattr__
        spec.loader.exec_module(package)  # type: ignore[union-attr]
        return getattr(package, name)

    package.__getattr__ = load  # type: ignore[method-assign]


def exit_with_learner() -> None:
    """The learner holds the other end of stdin, so this returns when it is gone, even if it was killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    # Ctrl-C reaches the whole process group, and it is the learner's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    address, key, sys.path[:] = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_learner, daemon=True).start()
    client = socket.create_connection(address)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection = multiprocessing.connection.Connection(client.detach())
    multiprocessing.connection.answer_challenge(connection, key)
    defer_package()
    importlib.import_module("kerasrl.envs.workers").serve(connection)


if __name__ == "__main__":
    main()
