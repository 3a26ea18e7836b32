"""Keeps Ctrl-C out of the moments in which an agent is half changed."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """While this is open and `held` is set, Ctrl-C waits for `release`. A second one does not wait."""

    def __init__(self) -> None:
        self.held = self._waiting = False
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous = signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def release(self) -> None:
        self.held = False
        if self._waiting:
            self._waiting = False
            self._previous(signal.SIGINT, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.held and not self._waiting:
            self._waiting = True
        else:
            self._previous(number, frame)
