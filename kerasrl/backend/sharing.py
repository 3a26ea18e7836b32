"""The compiled programs of this process. Traces that are the same get the same one."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Program = TypeVar("Program")
# An agent needs two to five. One that it still uses outlives its place here.
MOST_PROGRAMS = 64
_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.RLock()


def shared(key: Hashable, make: Callable[[], Program]) -> Program:
    """`key` stands for all that a trace computes. The program must hold none of an agent's variables."""
    with _lock:
        program = _programs.pop(key, None)
        _programs[key] = program = make() if program is None else program
        if len(_programs) > MOST_PROGRAMS:
            _programs.popitem(last=False)
        return program
