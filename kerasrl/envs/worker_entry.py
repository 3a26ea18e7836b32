"""The script that a worker process runs. It reaches `kerasrl.envs` without `import kerasrl`, which loads Keras."""

import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
from pathlib import Path


def defer_package() -> None:
    """Lets modules of `kerasrl` be imported, and runs its `__init__.py` only when one of its names is asked for."""
    folder = Path(__file__).parent.parent
    spec = importlib.util.spec_from_file_location("kerasrl", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    loader = spec.loader
    package = sys.modules["kerasrl"] = importlib.util.module_from_spec(spec)

    def load(name: str) -> object:
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)
        if (folder / name).is_dir():
            return importlib.import_module(f"kerasrl.{name}")
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = load


def main() -> None:
    # Ctrl-C reaches the whole process group, and it is the learner's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Read before the handshake, which shows that the learner was still alive.
    parent = os.getppid()
    address, key, learner, sys.path[:] = pickle.load(sys.stdin.buffer)
    client = socket.create_connection(address)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection = multiprocessing.connection.Connection(client.detach())
    multiprocessing.connection.answer_challenge(connection, key)
    defer_package()
    importlib.import_module("kerasrl.envs.worker_loop").WorkerLoop(learner, parent).run(connection)


if __name__ == "__main__":
    main()
