"""What an agent holds between calls and does not save. A plain object, so that Keras does not track it."""

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerasrl import backend


@dataclass
class Runtime:
    # From the constructor.
    constructed: bool = False
    devices: Any = field(default_factory=backend.Devices)
    arguments: dict[str, Any] = field(default_factory=dict)
    given_networks: dict[str, Any] = field(default_factory=dict)

    # From building. Wirings are keyed by the `id` of a user's model.
    wirings: dict[int, Any] = field(default_factory=dict)
    factory: Any = None

    # From `compile`.
    given_optimizers: dict[str, Any] = field(default_factory=dict)
    optimizers: Any = None
    loss: Any = None
    metrics: list[Any] = field(default_factory=list)
    compile_options: dict[str, Any] = field(default_factory=dict)
    jit_compile: bool | str = "auto"

    # Compiled functions, and the tensors that stand for live values while one is traced.
    functions: dict[Any, Any] = field(default_factory=dict)
    _thread: threading.local = field(default_factory=threading.local)
    scalars: tuple[Any, np.ndarray] | None = None

    # Behind `act` and `observe`. `draws` holds exploring actions that the Box clipped, by their observation.
    explorer: Any = None
    streams: Any = None
    draws: dict[int, np.ndarray] = field(default_factory=dict)

    # Between `fit` and checkpoints. `stand_ins` maps local folders to the URLs that they stand for.
    position: Any = None
    loaded_position: Any = None
    loads_weights_only: bool = False
    stand_ins: dict[str, str] = field(default_factory=dict)

    large_values: dict[str, str] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)

    @property
    def traced(self) -> dict[str, Any] | None:
        # By thread, since one may act while another traces or runs an update.
        return getattr(self._thread, "traced", None)

    @traced.setter
    def traced(self, tensors: dict[str, Any] | None) -> None:
        self._thread.traced = tensors

    def locate(self, path: Any) -> str:
        for folder, url in self.stand_ins.items():
            if str(path).startswith(folder):
                return url + str(path).removeprefix(folder).replace("\\", "/")
        return str(path)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)
