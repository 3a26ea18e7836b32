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
from types import ModuleType


class DeferredPackage(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for `kerasrl` until something asks for one of its names, or for a module outside `envs`."""

    def __init__(self) -> None:
        path = Path(__file__).parent.parent / "__init__.py"
        spec = importlib.util.spec_from_file_location("kerasrl", path)
        assert spec is not None and spec.loader is not None
        self._loader, self._package = spec.loader, importlib.util.module_from_spec(spec)

    def install(self) -> None:
        sys.modules["kerasrl"] = self._package
        importlib.import_module("kerasrl.envs")
        vars(self._package)["__getattr__"] = self._attribute
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        # Unpickling an agent imports its module, which works only in the order that the package sets.
        if name.startswith("kerasrl.") and not name.startswith("kerasrl.envs."):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Puts the real module in the place of this empty one."""
        del sys.modules[module.__name__]
        self._load()
        importlib.import_module(module.__name__)

    def _attribute(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        self._load()
        return getattr(self._package, name)

    def _load(self) -> None:
        sys.meta_path.remove(self)
        del vars(self._package)["__getattr__"]
        self._loader.exec_module(self._package)


def defer_package() -> None:
    DeferredPackage().install()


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
