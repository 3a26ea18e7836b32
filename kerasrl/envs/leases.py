"""Which open pools hold which environment objects, so that one pool cannot move another's unnoticed."""

import contextlib
import threading
import weakref
from collections.abc import Sequence

from kerasrl.envs.environment import Env, layers

_lock = threading.RLock()
_open: "weakref.WeakSet[EnvLease]" = weakref.WeakSet()


class EnvLease:
    """A pool's hold on its environments. Pools of one thread take turns, so they may share them.

    Attributes:
        disturbed: Whether another pool has had a turn since this one's.
    """

    def __init__(self, envs: Sequence[Env]) -> None:
        # The objects are kept, so that no other gets their ids.
        self.objects = {id(layer): layer for env in envs for layer in layers(env)}
        self.thread = threading.get_ident()
        self.disturbed = False
        with _lock:
            if any(other.thread != self.thread for other in self._sharers()):
                raise ValueError(
                    "This environment is in use by a `fit` or `evaluate` in another thread, and each would break "
                    "into the other's episodes. Pass a second one, or a function that makes a new one in each call."
                )
            _open.add(self)

    def take_turn(self) -> None:
        """Called before the environments are reset."""
        for other in self._sharers():
            other.disturbed = True
        self.disturbed = False

    def release(self) -> None:
        with _lock:
            _open.discard(self)

    def _sharers(self) -> list["EnvLease"]:
        with _lock:
            return [other for other in _open if other is not self and other.objects.keys() & self.objects.keys()]


def close_unleased(envs: Sequence[Env]) -> None:
    """Closes the environments that no open pool holds, all of them even if one raises."""
    with _lock:
        held = {key for claim in _open for key in claim.objects}
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            if hasattr(env, "close") and held.isdisjoint(map(id, layers(env))):
                stack.callback(env.close)
